//! What the allocator tells the trace, and running out of memory again.

use crate::programs::{Mlp, plain};
use crate::tape::Tape;
use gradtape_debugger::Node;
use gradtape_debugger::diagnose::Verdict;
use gradtape_debugger::memory::{Cause, Chart, Column, Inventory, Kind};
use gradtape_debugger::replay::Fidelity;
use gradtape_engine::{DType, Device, ErrorKind, Flags, Result, Tensor};
use gradtape_recorder::format::{AllocatorAction, Event, EventId, Summary};
use gradtape_recorder::write::add_postscript;
use std::collections::HashMap;

fn mebibytes(count: i64, device: &Device) -> Result<Tensor> {
    Tensor::ones(&[count << 17], DType::F64, device)
}

/// Keeps 1 MiB more at each step, under a limit that is set once the run is under way.
fn leak(device: &Device) -> Result<Vec<f64>> {
    let (model, mut kept) = (Mlp::small(device)?, Vec::new());
    mebibytes(2, device)?;
    device.set_memory_limit(6 << 20);
    model.train(100, |x, _| {
        device.release_cache();
        kept.push(mebibytes(1, device)?);
        model.loss(x)
    })
}

fn out_of_memory() -> Tape {
    let (tape, outcome) = Tape::record_with(Flags::default(), leak);
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::OutOfMemory);
    tape
}

#[test]
fn running_out_of_memory_reproduces_at_its_op() {
    let tape = out_of_memory();
    let place = tape.failure().place;
    assert_eq!((place.step, place.op.as_deref()), (5, Some("aten.ones.default")));
    tape.assert_reproduces();
    let run = tape.open();
    let faults = run.ranks[0].summary.iter().filter_map(|record| match record {
        Summary::Error(raised) => raised.memory.as_ref().map(|fault| (fault.requested_bytes, fault.capacity_bytes)),
        _ => None,
    });
    assert_eq!(Vec::from_iter(faults), [(1 << 20, Some(6 << 20))]);
}

#[test]
fn a_refusal_that_the_limit_does_not_explain_is_not_reproduced() {
    let tape = out_of_memory();
    tape.edit::<Event>(|_, event| {
        if let Event::Allocator(step) = event {
            step.capacity_bytes = step.capacity_bytes.map(|bytes| 2 * bytes);
        }
        true
    });
    let replay = tape.replay(None).unwrap();
    assert_eq!((replay.result, replay.reproduced), (Fidelity::Diverged, Some(false)));
}

#[test]
fn a_search_for_the_largest_size_that_fits_replays() {
    let mut flags = Flags::default();
    flags.memory_limit = Some(16 << 20);
    let (tape, outcome) = Tape::record_with(flags, |device| {
        let model = Mlp::small(device)?;
        model.train(3, |x, _| {
            let fits = |size: &i64| mebibytes(*size, device).is_ok();
            assert_eq!([1 << 20, 2, 1].into_iter().find(fits), Some(1));
            model.loss(x)
        })
    });
    outcome.unwrap();
    let diagnosis = tape.diagnose();
    assert_eq!((diagnosis.verdict, diagnosis.failures.len()), (Verdict::Oom, 6));
    tape.assert_reproduces();
    assert_eq!(tape.assert_identical(2).reproduced, None);
}

#[test]
fn a_census_stands_in_for_the_events_that_were_cut() {
    let tape = out_of_memory();
    let (run, whole) = (tape.open(), tape.failure());
    let rank = &run.ranks[0];
    let first = rank.steps.events_in(5).unwrap().start;
    let (census, expected) =
        (Inventory::at(rank, first).census(), Inventory::at(rank, rank.end_event()).segments(None));
    tape.edit::<Event>(|id, _| id >= first.0);
    assert!(tape.replay(None).unwrap_err().to_string().contains("some are not in the trace"));

    add_postscript(&run.trace.path, rank, &Summary::Census(census)).unwrap();
    tape.assert_reproduces();
    let (run, cut) = (tape.open(), tape.failure());
    assert_eq!(Inventory::at(&run.ranks[0], run.ranks[0].end_event()).segments(None), expected);
    assert_eq!((cut.cause, whole.cause), (Some(Cause::Leak), Some(Cause::Leak)));
    let [cut, whole] = [cut, whole].map(|failure| failure.holders.unwrap().remove(0));
    assert_eq!((cut.place.line, cut.bytes), (whole.place.line, whole.bytes));
}

#[test]
fn the_inventory_agrees_with_the_allocator() {
    let (tape, memory) = Tape::record_with(Flags::default(), |device| plain(3, device).map(|_| device.memory()));
    let (run, memory) = (tape.open(), memory.unwrap());
    let mut peak = 0;
    Inventory::new(&run.ranks[0]).advance(run.ranks[0].end_event(), |inventory, _, _| {
        peak = peak.max(inventory.segments(None).iter().map(|segment| segment.bytes - segment.free_bytes()).sum());
    });
    assert_eq!(peak, memory.peak_allocated);
}

#[test]
fn forged_sizes_and_addresses_make_no_panic() {
    for forged in [0, 1, u64::MAX / 2, u64::MAX] {
        let tape = out_of_memory();
        tape.edit::<Event>(|id, event| {
            match event {
                Event::Storage { bytes, .. } if id % 3 == 0 => *bytes = forged,
                Event::Allocator(step) if id % 2 == 0 => (step.bytes, step.requested_bytes) = (forged, Some(forged)),
                Event::Allocator(step) if id % 3 == 0 => step.address = forged,
                _ => {}
            }
            true
        });
        assert_eq!(tape.diagnose().verdict, Verdict::Oom);
        assert!(tape.replay(None).unwrap().memory.is_some());
    }
}

#[test]
fn every_storage_has_a_block_and_every_block_is_freed() {
    let tape = Tape::record(|device| {
        let unused = [1u8, 2].map(|value| Tensor::from_slice(&[value], &[], device));
        plain(3, device).map(|_| drop(unused))
    });
    let run = tape.open();
    let rank = &run.ranks[0];
    let (mut blocks, mut without_block, mut segments) = (HashMap::new(), HashMap::new(), Vec::new());
    for (id, event) in rank.events(EventId(0)..rank.end_event()) {
        match &*event {
            Event::Storage { bytes, .. } => assert_eq!(without_block.insert(id, *bytes), None),
            Event::Allocator(step) if step.action == AllocatorAction::SegmentAlloc => {
                segments.push(step.address..step.address + step.bytes);
            }
            Event::Allocator(step) if step.action == AllocatorAction::BlockAlloc => {
                assert!(segments.iter().any(|segment| segment.contains(&step.address)));
                assert_eq!(blocks.insert(step.address, (step.bytes, step.storage)), None);
                let op = Node::get(rank, step.op.unwrap()).unwrap();
                if let Some(storage) = step.storage {
                    assert_eq!(without_block.remove(&storage), step.requested_bytes);
                    assert!(op.outputs.iter().any(|output| output.tensor.storage == storage));
                }
            }
            Event::Allocator(step) => {
                assert_eq!(step.action, AllocatorAction::BlockFree);
                assert_eq!(blocks.remove(&step.address), Some((step.bytes, step.storage)));
            }
            _ => {}
        }
    }
    assert_eq!((segments.len(), blocks.len(), without_block.len()), (1, 0, 0));
}

/// The recorder's own figures, in the summary, are what both kinds of column must come to.
#[test]
fn a_long_runs_chart_reads_only_its_last_steps_and_has_every_peak() {
    let tape = Tape::record(|device| {
        let (model, mut kept) = (Mlp::small(device)?, Vec::new());
        model.train(12, |x, _| {
            kept.push(mebibytes(1, device)?);
            (0..12_000).try_for_each(|_| x.neg().map(drop))?;
            model.loss(x)
        })
    });
    let run = tape.open();
    let (rank, passes) = (&run.ranks[0], run.ranks[0].steps.passes());
    let chart = Chart::of_run(rank, 12, |_| true);
    let columns = &chart.devices[&chart.fullest().unwrap()];
    let peaks = passes[..12].iter().map(|numbered| numbered.pass.memory[0].peak_bytes);
    assert_eq!(Vec::from_iter(columns.iter().map(Column::bytes)), Vec::from_iter(peaks));
    assert!(columns[1].unread[0] > 2 << 20 && columns[1].levels == [0; 6], "{:?}", columns[1]);
    assert!(columns[11].unread == [0; 2] && columns[11].levels[Kind::Data.index()] >= 12 << 20, "{:?}", columns[11]);
}
