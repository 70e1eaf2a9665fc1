//! A trace in a temporary folder, and ways to ask it things and to tamper with it.

use gradtape_debugger::diagnose::{Diagnosis, Failure, Question, diagnose, replay_request};
use gradtape_debugger::replay::{EngineBackend, Fidelity, Replay, Request, replay, replayable_steps};
use gradtape_debugger::{Error, Run};
use gradtape_engine::{Device, Flags, Result};
use gradtape_recorder::format::Record;
use gradtape_recorder::format::chunk::{HEADER_BYTES, Header, checksum};
use serde::de::IgnoredAny;
use std::fs;
use std::panic::{UnwindSafe, catch_unwind};
use tempfile::TempDir;

pub struct Tape(TempDir);

impl Tape {
    /// Also gives what the program returned.
    pub fn record_with<T>(mut flags: Flags, program: impl FnOnce(&Device) -> T) -> (Tape, T) {
        let folder = tempfile::tempdir().unwrap();
        flags.record = Some(folder.path().to_owned());
        let outcome = program(&flags.open().unwrap());
        (Tape(folder), outcome)
    }

    pub fn record<T>(program: impl FnOnce(&Device) -> Result<T>) -> Tape {
        let (tape, outcome) = Tape::record_with(Flags::default(), program);
        outcome.unwrap();
        tape
    }

    pub fn record_panic(program: impl FnOnce(&Device) + UnwindSafe) -> Tape {
        let (folder, mut flags) = (tempfile::tempdir().unwrap(), Flags::default());
        flags.record = Some(folder.path().to_owned());
        assert!(catch_unwind(|| program(&flags.open().unwrap())).is_err());
        Tape(folder)
    }

    pub fn open(&self) -> Run {
        Run::open(self.0.path(), None).unwrap()
    }

    pub fn steps(&self) -> Vec<u64> {
        replayable_steps(&self.open().ranks[0])
    }

    pub fn diagnose(&self) -> Diagnosis {
        diagnose(&self.open(), &Question::default()).unwrap()
    }

    pub fn failure(&self) -> Failure {
        self.diagnose().failure.unwrap()
    }

    pub fn replay(&self, step: impl Into<Option<u64>>) -> Result<Replay, Error> {
        let run = self.open();
        let request = Request { step: step.into(), ..replay_request(&run, &Question::default())? };
        replay(&run, &request, &mut EngineBackend::new(None)?, |_, _| {})
    }

    /// Every op ran, and gave the recorded bits.
    #[track_caller]
    pub fn assert_identical(&self, step: impl Into<Option<u64>>) -> Replay {
        let replay = self.replay(step).unwrap();
        assert_eq!((replay.result, replay.skipped, replay.substituted), (Fidelity::Identical, 0, 0), "{replay:#?}");
        replay
    }

    #[track_caller]
    pub fn assert_reproduces(&self) {
        assert_eq!(self.assert_identical(None).reproduced, Some(true));
    }

    /// Rewrites one stream, with good checksums. `edit` gets each record with its id, and says whether it stays.
    pub fn edit<R: Record>(&self, mut edit: impl FnMut(u64, &mut R) -> bool) {
        for entry in fs::read_dir(self.0.path().join("attempt-0/rank-0")).unwrap() {
            let path = entry.unwrap().path();
            let (old, mut new) = (fs::read(&path).unwrap(), Vec::new());
            let mut rest = old.as_slice();
            while let Some(mut header) = rest.first_chunk().and_then(Header::decode) {
                let chunk = rest.split_off(..HEADER_BYTES + header.stored_bytes as usize).unwrap();
                if header.stream() != Some(R::STREAM) {
                    new.extend(chunk);
                    continue;
                }
                let (raw, mut edited) = (zstd::decode_all(&chunk[HEADER_BYTES..]).unwrap(), Vec::new());
                let (mut unread, ids) = (raw.as_slice(), header.first..header.end());
                header.count = 0;
                for id in ids {
                    let whole = unread;
                    rmp_serde::from_read::<_, IgnoredAny>(&mut unread).unwrap();
                    let mut record = R::decode(&whole[..whole.len() - unread.len()]).unwrap();
                    if edit(id, &mut record) {
                        record.encode(&mut edited).unwrap();
                        header.count += 1;
                    } else if header.count == 0 {
                        header.first += 1;
                    }
                }
                let payload = zstd::encode_all(edited.as_slice(), 1).unwrap();
                (header.raw_bytes, header.stored_bytes) = (edited.len() as u32, payload.len() as u32);
                header.payload_checksum = checksum(&payload);
                new.extend(header.encode().into_iter().chain(payload));
            }
            fs::write(path, new).unwrap();
        }
    }
}
