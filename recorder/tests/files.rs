//! Writing records and reading them back: whole, cut, flipped, rotated and while they grow.

use gradtape_kernels::{DType, Layout, Stats};
use gradtape_recorder::format::*;
use gradtape_recorder::read::{Gap, OpenError, Rank, Trace};
use gradtape_recorder::write::{Launch, Process, RankFolder, Writer, begin_attempt};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

const CHUNKS: u64 = 4;
const EVENTS_IN_CHUNK: u64 = 5;

fn writer(trace: &Path, rank: u32) -> Writer {
    Writer::create(&RankFolder::claim(trace, &Launch { rank, ..Launch::default() }).unwrap()).unwrap()
}

fn files_of(trace: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> =
        fs::read_dir(trace.join("attempt-0/rank-0")).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

fn only_rank(path: &Path) -> Rank {
    Trace::open(path).unwrap().ranks(0).pop().unwrap()
}

fn all_events(rank: &Rank) -> Vec<(u64, Event)> {
    rank.events(EventId(0)..EventId(u64::MAX)).map(|(id, event)| (id.0, (*event).clone())).collect()
}

fn tensor(dtype: DType) -> Tensor {
    let layout = Layout { dtype, shape: [2, 3][..].into(), strides: [1, 4][..].into(), offset: 7 };
    let (device, label) = (Some(NameId(1)), Some(NameId(2)));
    Tensor { storage: EventId(0), writer: Some(EventId(1)), layout, device, label, conjugated: true, negated: true }
}

fn numbered_event(id: u64) -> Event {
    Event::Storage { bytes: id * 1_000_003, device: None }
}

/// A closed trace of several small chunks, as one file's bytes.
fn small_trace(folder: &Path) -> Vec<u8> {
    let mut writer = writer(folder, 0);
    writer.append(&Name::Text("a name".into()));
    for id in 0..CHUNKS * EVENTS_IN_CHUNK {
        writer.append(&numbered_event(id));
        if (id + 1) % EVENTS_IN_CHUNK == 0 {
            writer.flush();
        }
    }
    writer.close(None).unwrap();
    files_of(folder).iter().flat_map(|file| fs::read(file).unwrap()).collect()
}

/// Opens damaged bytes. Returns how many events are left, having checked each, and whether any loss is admitted.
fn survivors(bytes: &[u8], scratch: &Path) -> (u64, bool) {
    fs::write(scratch, bytes).unwrap();
    let trace = Trace::open(scratch).unwrap();
    let Some(rank) = trace.ranks(0).pop() else { return (0, !trace.unreadable.is_empty()) };
    let damaged = rank.verify(|_| {});
    let events = all_events(&rank);
    assert!(events.iter().all(|(id, event)| *event == numbered_event(*id)));
    let lost: u64 =
        rank.gaps().iter().filter(|gap| gap.stream == Stream::Events).map(|gap| gap.ids.end - gap.ids.start).sum();
    assert!(rank.end.is_none() || events.len() as u64 + lost == CHUNKS * EVENTS_IN_CHUNK);
    (events.len() as u64, rank.end.is_none() || !damaged.is_empty() || !trace.unreadable.is_empty())
}

#[test]
fn a_cut_at_any_byte_keeps_all_whole_chunks_and_admits_the_loss() {
    let folder = tempfile::tempdir().unwrap();
    let bytes = small_trace(&folder.path().join("run.tape"));
    let mut most = 0;
    for cut in 1..bytes.len() {
        let (left, admitted) = survivors(&bytes[..cut], &folder.path().join("cut.tape"));
        assert!(left >= most && (admitted || left == CHUNKS * EVENTS_IN_CHUNK), "cut at {cut}");
        most = left;
    }
    assert_eq!(most, CHUNKS * EVENTS_IN_CHUNK);
}

#[test]
fn any_flipped_bit_is_noticed_and_costs_at_most_its_chunk() {
    let folder = tempfile::tempdir().unwrap();
    let mut bytes = small_trace(&folder.path().join("run.tape"));
    let scratch = folder.path().join("flipped.tape");
    for bit in 0..bytes.len() * 8 {
        bytes[bit / 8] ^= 1 << (bit % 8);
        let (left, admitted) = survivors(&bytes, &scratch);
        assert!(admitted && left >= (CHUNKS - 1) * EVENTS_IN_CHUNK, "bit {bit}");
        let rank = only_rank(&scratch);
        assert!(rank.is_complete() && rank.names.text(NameId(0)) == Some("a name"), "bit {bit}");
        bytes[bit / 8] ^= 1 << (bit % 8);
    }
}

#[test]
fn every_kind_of_record_comes_back_as_it_went() {
    let narrow =
        Stats { nan: 1, pos_inf: 2, neg_inf: 3, zeros: 4, min: -0.5, max: 8.0, mean: 0.25, rms: 2.0, digest: u64::MAX };
    let wide = Stats { min: -1e300, max: 0.1, mean: -1e299, rms: 1e299, ..Stats::default() };
    let input = Input {
        tensor: tensor(DType::C64),
        access: Access::Update,
        list_index: Some(3),
        stats: Some(wide),
        sample: Some(f64::INFINITY),
    };
    let output = Output {
        tensor: tensor(DType::F8E5M2),
        effect: Effect::Written,
        list_index: Some(3),
        stats: Some(narrow),
        deliberate: true,
        bad: vec![0, 5],
    };
    let name = NameId(0);
    let args = vec![
        Arg::List(2),
        Arg::Tensor,
        Arg::None,
        Arg::Int(i64::MIN),
        Arg::Keyword(name),
        Arg::Complex(1.0, -0.0),
        Arg::Generator,
    ];
    let op = Op {
        iteration: Some(3),
        inference: true,
        node: true,
        site: name,
        thread: 2,
        grad: true,
        forward: Some(EventId(0)),
        args,
        inputs: vec![input],
        outputs: vec![output],
        result: Some(Arg::Bool(true)),
        error: Some("no".into()),
        collective: Some(Collective { group: name, number: 7 }),
    };
    let block = AllocatorEvent {
        action: AllocatorAction::BlockAlloc,
        device: Some(name),
        address: 1 << 47,
        bytes: 512,
        requested_bytes: Some(4),
        capacity_bytes: None,
        stream: 7,
        op: Some(EventId(2)),
        storage: None,
    };
    let events = [
        numbered_event(0),
        Event::Resize { storage: EventId(0), bytes: 9 },
        Event::Op(op),
        Event::Allocator(block),
        Event::Free { storage: EventId(0) },
    ];
    let memory = MemoryFault {
        outside_bytes: Some(3),
        wanted: None,
        device: Some(name),
        requested_bytes: 1 << 35,
        capacity_bytes: Some(1 << 34),
        free_bytes: Some(5),
    };
    let device = DeviceFault {
        device: Some(name),
        library: "cuda".into(),
        code: 700,
        sticky: true,
        last_finished: Some(EventId(2)),
    };
    let summary = [
        Summary::Error(Raised {
            class: "OutOfMemoryError".into(),
            caught: true,
            memory: Some(Box::new(memory)),
            ..Raised::default()
        }),
        Summary::Error(Raised { before: EventId(4), op: Some(EventId(2)), device: Some(device), ..Raised::default() }),
        Summary::Harm(Harm {
            kind: HarmKind::Loss,
            op: EventId(2),
            site: name,
            value: tensor(DType::BF16),
            origin: Some(EventId(1)),
        }),
        Summary::Skip(Skip {
            lost: None,
            op: EventId(2),
            check: None,
            value: tensor(DType::F16),
            before_backward: true,
            streak: 2,
            loss_scale: Some(0.5),
        }),
        Summary::Mark { before: EventId(1), text: "époque 3".into() },
    ];

    let folder = tempfile::tempdir().unwrap();
    let mut writer = writer(folder.path(), 0);
    events.iter().for_each(|event| _ = writer.append(event));
    summary.iter().for_each(|record| _ = writer.append(record));
    let block = writer.append_block(b"values");
    writer.close(Some("a reason".into())).unwrap();

    let rank = only_rank(folder.path());
    assert_eq!(all_events(&rank), (0..).zip(events).collect::<Vec<_>>());
    assert_eq!(rank.summary, summary);
    assert_eq!(rank.block(block).unwrap(), b"values");
    assert!(!rank.is_complete() && rank.gaps().is_empty());
}

#[test]
fn a_segment_that_rotation_removed_is_told_from_one_that_was_lost() {
    let folder = tempfile::tempdir().unwrap();
    let mut writer = writer(folder.path(), 0);
    (0..9).for_each(|id| _ = writer.append(&numbered_event(id)));
    writer.append(&Name::Text("kept".into()));
    writer.append(&Summary::Dropped { stream: "events".into(), first: 0, end: 9 });
    writer.append_block(b"values");
    writer.close(None).unwrap();
    files_of(folder.path()).iter().take(2).for_each(|segment| fs::remove_file(segment).unwrap());

    let rank = only_rank(folder.path());
    let gap = |stream, end, rotated| Gap { stream, ids: 0..end, rotated, undecodable: false };
    assert_eq!(rank.gaps(), [gap(Stream::Blocks, 1, false), gap(Stream::Events, 9, true)]);
    assert_eq!(rank.names.text(NameId(0)), Some("kept"));
}

#[test]
fn ranks_join_the_newest_attempt_and_a_restart_adds_one() {
    let folder = tempfile::tempdir().unwrap();
    let claim = |rank| RankFolder::claim(folder.path(), &Launch { rank, ..Launch::default() }).unwrap().attempt;
    assert_eq!([1, 0, 0, 1].map(claim), [0, 0, 1, 1]);
    begin_attempt(folder.path(), &Launch::default()).unwrap();
    for rank in [3, 2] {
        writer(folder.path(), rank).close(None).unwrap();
    }
    let trace = Trace::open(folder.path()).unwrap();
    assert_eq!(trace.attempts().collect::<Vec<_>>(), [0, 1, 2]);
    assert_eq!(trace.ranks(2).iter().map(|rank| rank.number).collect::<Vec<_>>(), [2, 3]);
}

fn launch(variables: &str, worker: Option<u32>) -> Launch {
    let pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
    let process = Process { worker: worker.map(|number| (number, 1)), joined: None };
    Launch::described_by(&pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect(), process)
}

#[test]
fn a_rank_comes_from_torchrun_then_the_parent_then_the_scheduler() {
    let place = |variables, worker| Some(launch(variables, worker)).map(|it| (it.rank, it.world_size)).unwrap();
    assert_eq!(place("RANK=5 WORLD_SIZE=8 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2", Some(3)), (5, 8));
    assert_eq!(place("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2", Some(3)), (3, 0));
    assert_eq!(place("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2", None), (1, 2));
    assert_eq!(place("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4", None), (2, 4));
    assert_eq!(launch("SLURM_PROCID=0 SLURM_NTASKS=4 RANK=x", None), Launch::default());
}

#[test]
fn a_rank_never_joins_the_attempt_of_another_launch() {
    let folder = tempfile::tempdir().unwrap();
    let claim = |variables| RankFolder::claim(folder.path(), &launch(variables, None)).unwrap().attempt;
    let in_turn = [
        ("", 0),
        ("RANK=1 WORLD_SIZE=2 SLURM_JOB_ID=7", 1),
        // Rank 0 never got to its first op, and is the first to arrive after the requeue.
        ("RANK=0 WORLD_SIZE=2 SLURM_JOB_ID=7 SLURM_RESTART_COUNT=1", 2),
        ("RANK=1 WORLD_SIZE=2 SLURM_JOB_ID=7 SLURM_RESTART_COUNT=1", 2),
        // A node has been added, and it has seen no restart.
        ("RANK=2 WORLD_SIZE=3 LOCAL_WORLD_SIZE=1 TORCHELASTIC_RESTART_COUNT=0", 3),
        ("RANK=1 WORLD_SIZE=3 LOCAL_WORLD_SIZE=1 TORCHELASTIC_RESTART_COUNT=1", 3),
        ("", 4),
    ];
    assert_eq!(in_turn.map(|(variables, _)| claim(variables)), in_turn.map(|(_, attempt)| attempt));
}

#[test]
fn the_workers_of_two_jobs_keep_apart_from_each_other_and_from_their_parents() {
    let folder = tempfile::tempdir().unwrap();
    let in_turn = [
        ("GRADTAPE_JOB=a", None, 0),
        ("GRADTAPE_JOB=a", Some(1), 1),
        ("GRADTAPE_JOB=b", Some(0), 2),
        ("GRADTAPE_JOB=a", Some(0), 1),
        ("GRADTAPE_JOB=b", Some(1), 2),
        // A rank's own child inherits its variables, and is no second rank 0.
        ("GRADTAPE_JOB=c RANK=0 WORLD_SIZE=2", None, 3),
        ("GRADTAPE_JOB=c RANK=0 WORLD_SIZE=2 GRADTAPE_PARENT_PLACE=0/2", Some(0), 4),
        ("GRADTAPE_JOB=d RANK=1 WORLD_SIZE=2", None, 3),
    ];
    let claim = |(variables, worker, _)| RankFolder::claim(folder.path(), &launch(variables, worker)).unwrap().attempt;
    assert_eq!(in_turn.map(claim), in_turn.map(|(.., attempt)| attempt));
}

#[test]
fn nodes_that_start_together_join_one_attempt_in_any_order() {
    let folder = tempfile::tempdir().unwrap();
    let node = |rank| {
        let launch = launch(&format!("RANK={rank} WORLD_SIZE=16"), None);
        let begun = begin_attempt(folder.path(), &launch).unwrap().0;
        [begun, RankFolder::claim(folder.path(), &launch).unwrap().attempt]
    };
    for attempt in 0..20 {
        std::thread::scope(|scope| {
            let nodes = Vec::from_iter((0..16).map(|rank| scope.spawn(move || node(rank))));
            nodes.into_iter().for_each(|node| assert_eq!(node.join().unwrap(), [attempt; 2]));
        });
    }
}

#[test]
fn records_reach_the_disk_while_the_program_is_idle() {
    let folder = tempfile::tempdir().unwrap();
    let mut writer = writer(folder.path(), 0);
    writer.append(&numbered_event(0));
    let give_up = Instant::now() + Duration::from_secs(120);
    while Trace::open(folder.path()).unwrap().ranks(0).is_empty() && Instant::now() < give_up {
        std::thread::sleep(Duration::from_millis(20));
    }
    let rank = only_rank(folder.path());
    assert_eq!((all_events(&rank).len(), rank.end.is_none()), (1, true));
}

#[test]
fn a_folder_that_vanishes_is_a_failure_and_no_panic() {
    let folder = tempfile::tempdir().unwrap();
    let mut writer = writer(&folder.path().join("run.tape"), 0);
    fs::remove_dir_all(folder.path().join("run.tape")).unwrap();
    // Far more than the queue holds, so this would wait for ever if the failure did not release it.
    (0..40).for_each(|_| _ = writer.append_block(&vec![0; 4 << 20]));
    assert!(writer.close(None).unwrap_err().starts_with("cannot write to"));
    assert!(matches!(Trace::open(folder.path()), Err(OpenError::NotATrace(_))));
}
