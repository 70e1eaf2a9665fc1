//! Following a value from one rank to another. Only PyTorch has collectives, so this trace is written record by record.

use crate::window::Window;
use egui::Key;
use gradtape_kernels::{DType, Layout, Stats};
use gradtape_recorder::format::*;
use gradtape_recorder::write::{Launch, RankFolder, Writer};
use gradtape_viewer::Options;
use std::path::Path;
use tempfile::TempDir;

/// Each rank computes a value with the named op, and gets the sum over all three, which has a NaN.
fn write_rank(trace: &Path, rank: u32, op: &str, nans: u64) {
    let mut writer = Writer::create(&RankFolder::claim(trace, &Launch { rank, ..Launch::default() }).unwrap()).unwrap();
    let mut name = |name: Name| NameId(writer.append(&name) as u32);
    let (group, stack) =
        (name(Name::Group(Group { name: "0".into(), ranks: vec![0, 1, 2] })), name(Name::Stack(vec![])));
    let [compute, reduce, receive] = [op, "c10d.allreduce_.default", OpDef::RECEIVED].map(|op| {
        let op = name(Name::Op(OpDef { name: op.to_owned(), ..OpDef::default() }));
        name(Name::Site(Site { op, stack, ..Site::default() }))
    });
    let tensor = |writer| Tensor { writer, ..Tensor::unplaced(Layout::contiguous(DType::F32, &[4])) };
    let stats = |nan| Some(Stats { nan, ..Stats::default() });
    let output = |writer, effect, nan| {
        vec![Output {
            tensor: tensor(writer),
            effect,
            list_index: None,
            stats: stats(nan),
            deliberate: false,
            bad: vec![],
        }]
    };
    let (computed, collective) = (Some(EventId(1)), Some(Collective { group, number: 0 }));
    let input =
        Input { tensor: tensor(computed), access: Access::Read, list_index: None, stats: stats(nans), sample: None };
    for event in [
        Event::Storage { bytes: 16, device: None },
        Event::Op(Op { site: compute, outputs: output(None, Effect::New, nans), ..Op::default() }),
        Event::Op(Op { site: reduce, inputs: vec![input], collective, ..Op::default() }),
        Event::Op(Op { site: receive, outputs: output(computed, Effect::Written, 1), collective, ..Op::default() }),
    ] {
        writer.append(&event);
    }
    writer.append(&Summary::Pass(Pass { end_event: EventId(4), ops_so_far: 2, ..Pass::default() }));
    writer.close(None).unwrap();
}

fn three_ranks() -> TempDir {
    let trace = tempfile::tempdir().unwrap();
    for (rank, op, nans) in [(0, "aten.exp.default", 0), (1, "aten.sin.default", 0), (2, "aten.log.default", 1)] {
        write_rank(trace.path(), rank, op, nans);
    }
    trace
}

#[test]
fn the_second_run_of_a_diff_follows_the_first_to_another_rank() {
    let traces = [three_ranks(), three_ranks()];
    let [trace, other] = traces.each_ref().map(|trace| Some(trace.path().to_owned()));
    let mut window = Window::with(Options { trace, other, ..Options::default() }, [1600.0, 1200.0]);
    [Key::ArrowDown, Key::ArrowDown, Key::P, Key::P].into_iter().for_each(|key| window.press(key));
    assert_eq!(window.selections(), ["aten.log.default, step 0"; 2]);
}

#[test]
fn a_nan_is_followed_through_a_collective_to_the_rank_that_sent_it() {
    let trace = three_ranks();
    let mut window = Window::open(trace.path());
    window.expect("Rank 0 of 3");
    window.press(Key::N);
    assert_eq!(window.selected(), "gradtape.received, step 0");
    window.press(Key::P);
    window.expect("Rank 2 of 3");
    window.press(Key::P);
    assert_eq!(window.selected(), "aten.log.default, step 0");
    window.press(Key::C);
    window.click("On rank 1");
    window.press(Key::P);
    assert_eq!(window.selected(), "aten.sin.default, step 0");
}
