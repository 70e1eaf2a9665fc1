//! A forked child has its parent's memory and none of its threads. This test is alone, since another's would hold locks.
#![cfg(unix)]

use gradtape_recorder::format::Summary;
use gradtape_recorder::write::{Launch, RankFolder, Writer};
use std::path::Path;
use std::time::Duration;

/// Enough that a table of waiting threads, if one were shared, would put a child's beside a parent's.
const WRITERS: u32 = 8;
const CHILDREN: u32 = 20;

/// Their threads are waiting for work by the time that this returns.
fn idle_writers(trace: &Path) -> Vec<Writer> {
    let writer = |rank| {
        let mut writer =
            Writer::create(&RankFolder::claim(trace, &Launch { rank, ..Launch::default() }).unwrap()).unwrap();
        writer.append(&Summary::Note { text: "begun".into() });
        writer.flush();
        writer
    };
    let writers = (0..WRITERS).map(writer).collect();
    std::thread::sleep(Duration::from_millis(10));
    writers
}

#[test]
fn a_forked_child_writes_a_trace_while_the_threads_of_its_parent_wait() {
    let folder = tempfile::tempdir().unwrap();
    for child in 0..CHILDREN {
        let _parents = idle_writers(&folder.path().join(format!("parent {child}")));
        let own = folder.path().join(format!("child {child}"));
        let closes = || idle_writers(&own).into_iter().all(|writer| writer.close(None).is_ok());
        let mut status = -1;
        // SAFETY: the child ends without a return to the test harness, and `status` outlives the wait.
        unsafe {
            let process = libc::fork();
            if process == 0 {
                libc::alarm(60);
                libc::_exit(i32::from(!std::panic::catch_unwind(closes).unwrap_or(false)));
            }
            libc::waitpid(process, &mut status, 0);
        }
        assert_eq!(status, 0, "child {child} hung or failed");
    }
}
