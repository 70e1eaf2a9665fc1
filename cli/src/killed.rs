//! Telling a trace that the kernel killed its program for want of memory, which the program itself never learns.

use gradtape_recorder::format::{MemoryFault, Raised, Start, Summary};
use gradtape_recorder::read::Trace;
use gradtape_recorder::write::add_postscript;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

/// The counts of Linux's kills: a container's own, or else the whole machine's.
const COUNTERS: [&str; 2] = ["/sys/fs/cgroup/memory.events", "/proc/vmstat"];
const BETWEEN_LOOKS: Duration = Duration::from_secs(2);
/// A launcher may take this long to stop its other workers. An earlier kill was of something else.
const LONGEST_AFTERMATH: Duration = Duration::from_secs(60);

fn kills(counters: &[PathBuf]) -> Option<u64> {
    counters.iter().find_map(|path| {
        std::fs::read_to_string(path).ok()?.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    })
}

fn watching<T>(counters: &[PathBuf], work: impl FnOnce() -> T) -> (T, bool) {
    let ((running, ended), mut known) = (mpsc::channel::<()>(), kills(counters));
    std::thread::scope(|scope| {
        let watcher = scope.spawn(move || {
            let (mut latest, mut is_running) = (None, true);
            while is_running {
                is_running = ended.recv_timeout(BETWEEN_LOOKS) == Err(RecvTimeoutError::Timeout);
                let now = kills(counters);
                if known.is_some() && now > known {
                    (known, latest) = (now, Some(Instant::now()));
                }
            }
            latest.is_some_and(|kill| kill.elapsed() < LONGEST_AFTERMATH)
        });
        let outcome = work();
        drop(running);
        (outcome, watcher.join().unwrap_or(false))
    })
}

/// Also says whether the kernel killed anything for memory shortly before `work` ended.
pub fn watch<T>(work: impl FnOnce() -> T) -> (T, bool) {
    watching(&COUNTERS.map(PathBuf::from), work)
}

/// Adds the failure to the rank with the most in main memory among those that never closed. Returns whether there is one.
pub fn tell(trace: &Path, is_own: impl Fn(&Start) -> bool) -> anyhow::Result<bool> {
    let opened = Trace::open(trace)?;
    let own = opened.attempts().filter(|&attempt| opened.starts(attempt).any(|start| is_own(&start)));
    let ranks = Vec::from_iter(own.flat_map(|attempt| opened.ranks(attempt)));
    let in_main_memory = |rank: &&gradtape_recorder::read::Rank| {
        let usages = rank.steps.passes().iter().flat_map(|numbered| &numbered.pass.memory);
        usages.filter(|usage| usage.device.is_none()).map(|usage| usage.peak_bytes).max()
    };
    let is_terminated = |record: &Summary| matches!(record, Summary::Terminated { .. } | Summary::Exit(_));
    let killed = ranks.iter().filter(|rank| rank.end.is_none() && !rank.summary.iter().any(is_terminated));
    let Some(rank) = killed.max_by_key(in_main_memory) else {
        return Ok(false);
    };
    let capacity_bytes = rank.environment.get("memory.cpu").and_then(|bytes| bytes.parse().ok());
    let raised = Raised {
        before: rank.end_event(),
        class: Raised::KILLED.to_owned(),
        memory: Some(Box::new(MemoryFault { capacity_bytes, ..MemoryFault::default() })),
        ..Raised::default()
    };
    add_postscript(trace, rank, &Summary::Error(raised))?;
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;
    use gradtape_debugger::Run;
    use gradtape_debugger::diagnose::{Question, Verdict, diagnose};
    use gradtape_debugger::memory::Cause;
    use gradtape_recorder::format::Stream;
    use gradtape_recorder::format::chunk::{HEADER_BYTES, Header};

    #[test]
    fn only_a_kill_during_the_run_counts() {
        let folder = tempfile::tempdir().unwrap();
        let counters = ["absent", "vmstat"].map(|name| folder.path().join(name));
        let count = |kills: u32| std::fs::write(&counters[1], format!("oom 9\noom_kill {kills}\n")).unwrap();
        count(3);
        assert!(!watching(&counters, || count(3)).1);
        assert!(watching(&counters, || count(4)).1);
        assert!(!watching(&counters[..1], || count(5)).1);
    }

    #[test]
    fn a_killed_run_is_diagnosed_from_what_reached_its_trace() {
        use gradtape_engine::{DType, Flags, Tensor};
        let (folder, mut flags) = (tempfile::tempdir().unwrap(), Flags::default());
        flags.record = Some(folder.path().to_owned());
        let device = flags.open().unwrap();
        let kept = Vec::from_iter((0..20).map(|_| Tensor::ones(&[1 << 18], DType::F32, &device).unwrap()));
        let line = line!() - 1;
        device.finish_recording().unwrap();
        drop(kept);
        // The kill came before the writer's last summary chunk.
        for file in std::fs::read_dir(folder.path().join("attempt-0/rank-0")).unwrap().map(|it| it.unwrap().path()) {
            let (bytes, mut chunks) = (std::fs::read(&file).unwrap(), Vec::new());
            let mut rest = bytes.as_slice();
            while let Some(header) = rest.first_chunk().and_then(Header::decode) {
                chunks.push((header.stream(), rest.split_off(..HEADER_BYTES + header.stored_bytes as usize).unwrap()));
            }
            chunks.pop_if(|(stream, _)| *stream == Some(Stream::Summary));
            std::fs::write(file, Vec::from_iter(chunks.into_iter().map(|(_, chunk)| chunk)).concat()).unwrap();
        }
        let judge = || diagnose(&Run::open(folder.path(), None).unwrap(), &Question::default()).unwrap();
        assert_eq!(judge().verdict, Verdict::Healthy);
        assert!(tell(folder.path(), |_| true).unwrap());
        let failure = judge().failure.unwrap();
        assert_eq!((failure.cause, failure.holders.unwrap()[0].place.line), (Some(Cause::Leak), Some(line)));
        assert!(failure.explanation.starts_with("The kernel killed"), "{}", failure.explanation);
    }
}
