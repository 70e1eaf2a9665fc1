//! Traces that are not as the engine wrote them.

use crate::programs::{batch, plain};
use crate::tape::Tape;
use gradtape_debugger::Node;
use gradtape_debugger::diagnose::{Question, diagnose};
use gradtape_debugger::diff::{Tolerance, diff};
use gradtape_debugger::export::{Excerpt, memory_viz, perfetto};
use gradtape_debugger::replay::{Backend, EngineBackend, Fidelity};
use gradtape_engine::nn::{Attention, BatchNorm, Conv2d, Embedding, Lstm, Mask, Module};
use gradtape_engine::optim::{Adam, GradScaler, Optimizer, clip_grad_norm};
use gradtape_engine::{Device, Gelu, Reduction, Result, Tensor, Window};
use gradtape_kernels::{DType, Layout};
use gradtape_recorder::format::*;
use std::collections::HashSet;
use std::sync::Arc;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Changes the last digit of one value in the batch of step 2.
fn tampered() -> Tape {
    let tape = Tape::record(|device| plain(5, device));
    let values = batch(2, &Device::cpu()).unwrap().to_vec::<f32>().unwrap();
    let bytes: Vec<_> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    tape.edit::<Block>(|_, block| {
        if block.0 == bytes {
            block.0[0] ^= 4;
        }
        true
    });
    tape
}

#[test]
fn a_changed_value_diverges_at_its_first_op_also_on_the_way_to_a_later_step() {
    let tape = tampered();
    tape.assert_identical(1);
    for step in [2, 4] {
        let replay = tape.replay(step).unwrap();
        assert_eq!(replay.result, Fidelity::Diverged);
        let place = replay.first_difference.unwrap().place;
        assert_eq!((place.step, place.module.as_deref()), (2, Some("up")));
    }
}

#[test]
fn other_kernels_are_told_of_and_may_give_other_bits() {
    let tape = tampered();
    tape.edit::<Summary>(|_, record| {
        if let Summary::Environment(facts) = record {
            facts.insert("engine.kernels".to_owned(), "9999".to_owned());
        }
        true
    });
    let replay = tape.replay(2).unwrap();
    assert_eq!(replay.result, Fidelity::Close);
    assert!(replay.notes[0].starts_with("The recording's kernels were version 9999, and"), "{:?}", replay.notes);
}

#[test]
fn an_op_that_the_engine_lacks_is_named() {
    let tape = Tape::record(|device| plain(1, device));
    tape.edit::<Name>(|_, name| {
        if let Name::Op(def) = name {
            def.name = def.name.replace("aten.tanh.", "aten.from_file.");
        }
        true
    });
    let replay = tape.replay(0).unwrap();
    assert!(replay.ops > 0 && replay.skipped > 0);
    assert!(replay.notes.contains(&"1 op did not run: the engine has no aten.from_file.default.".to_owned()));
}

#[test]
fn sizes_and_offsets_past_all_memory_are_an_error() {
    let (storages, values) = (Tape::record(|device| plain(1, device)), Tape::record(|device| plain(1, device)));
    storages.edit::<Event>(|_, event| {
        if let Event::Storage { bytes, .. } = event {
            *bytes = 1 << 50;
        }
        true
    });
    values.edit::<KeyframeRecord>(|_, record| {
        if let KeyframeRecord::Value(value) = record {
            value.offset = u64::MAX - 1;
        }
        true
    });
    for tape in [storages, values] {
        let error = tape.replay(0).unwrap_err().to_string();
        assert!(error.starts_with("cannot hold a tensor of the trace: "), "{error}");
    }
}

fn many_ops(device: &Device) -> Result<()> {
    let root = Module::root(device);
    let conv = Conv2d::new(root.child("conv"), 1, 2, Window::square(2).padding(1))?;
    let (norm, table) = (BatchNorm::new(root.child("norm"), 2)?, Embedding::new(root.child("table"), 5, 4)?);
    let (attention, lstm) = (Attention::new(root.child("attention"), 4, 2)?, Lstm::new(root.child("lstm"), 4, 4, 1)?);
    let tokens = Tensor::randint(0, 4, &[2, 3], device)?;
    let x =
        attention.forward(&table.forward(&tokens)?.dropout(0.1)?, Mask::Causal)?.layer_norm(&[4], None, None, 1e-5)?;
    let x = lstm.forward(&x.gelu(Gelu::Tanh)?, None)?.0;
    let images = norm.forward(&conv.forward(&x.unsqueeze(1)?)?)?.relu()?;
    let pooled = images.max_pool2d(Window::square(2))?.add(images.avg_pool2d(Window::square(2))?)?;
    let rows = x.flatten(0, 1)?.index_select(0, &Tensor::randperm(6, device)?)?;
    let moved = Tensor::cat(&[rows.pad(&[1, 1], 0)?.flip(&[0])?.tril(1)?, rows.repeat(&[1, 2])?.cumsum(1)?], 1)?;
    let loss = rows.cross_entropy(&tokens.view(&[6])?, Reduction::Mean)?;
    let loss = loss.add(pooled.var(&[1], 1, false)?.sum()?)?.add(moved.topk(2, 1)?[0].logsumexp(&[0], true)?.max()?)?;
    let (mut optimizer, mut scaler) = (Adam::new(root.parameters(), 0.1), GradScaler::new(device, 2.0)?);
    scaler.scale(&loss)?.backward()?;
    clip_grad_norm(&root.parameters(), 1.0)?;
    scaler.step(&mut optimizer)?;
    optimizer.zero_grad();
    scaler.update()
}

/// The op with one argument or one tensor replaced, in every hostile way.
fn forgeries(op: &Op) -> Vec<Op> {
    let numbers = [i64::MIN, -7, -1, 0, 3, 1 << 45, i64::MAX].map(Arg::Int);
    let tokens = [Arg::None, Arg::Float(f64::NAN), Arg::Tensor, Arg::List(0), Arg::List(2), Arg::List(u32::MAX)];
    let mut all = Vec::new();
    for at in 0..op.args.len() {
        for token in numbers.into_iter().chain(tokens) {
            all.push_mut(op.clone()).args[at] = token;
        }
    }
    for (at, input) in op.inputs.iter().enumerate() {
        let Layout { dtype, ref shape, .. } = input.tensor.layout;
        let shapes: [&[u64]; 6] = [&[], &[0], &[3, 0], &[1; 9], &[2, 3, 1, 5], &[1 << 45]];
        let mut layouts = Vec::from(shapes.map(|shape| Layout::contiguous(dtype, shape)));
        layouts.extend([DType::Bool, DType::I64, DType::F16, DType::C64].map(|dtype| Layout::contiguous(dtype, shape)));
        layouts.push(Layout { strides: shape.iter().map(|_| 0).collect(), ..input.tensor.layout.clone() });
        for layout in layouts {
            all.push_mut(op.clone()).inputs[at].tensor.layout = layout;
        }
    }
    all
}

#[test]
fn no_argument_or_layout_makes_the_engine_panic() {
    let tape = Tape::record(many_ops);
    tape.assert_identical(0);
    let (run, mut backend) = (tape.open(), EngineBackend::new(None).unwrap());
    let (rank, mut names, mut panics) = (&run.ranks[0], HashSet::new(), Vec::new());
    for node in Node::all_in(rank, EventId(0)..rank.end_event()).filter(|node| names.insert(&node.def().name)) {
        for forged in forgeries(&node) {
            let forged = Node::new(rank, node.id, Arc::new(Event::Op(forged))).unwrap();
            if backend.run(&forged, &[]).is_err_and(|error| error.to_string().contains("panic")) {
                let layouts: Vec<_> = forged.inputs.iter().map(|input| input.tensor.layout.to_string()).collect();
                panics.push(format!("{} {:?} {layouts:?}", node.def().name, forged.args));
            }
        }
    }
    assert!(names.len() > 60, "{}", names.len());
    assert!(panics.is_empty(), "{panics:#?}");
}

#[test]
fn no_forgery_makes_a_diff_an_export_or_the_explanation_of_an_error_panic() {
    let sound = Tape::record(many_ops);
    let messages = [
        "index 9 is out of bounds",
        "bad shape",
        "bad dtype",
        "[2] modified by an inplace operation is at version 1 0",
    ];
    let mut differences = 0;
    for seed in 0..24 {
        let (tape, mut ops) = (Tape::record(many_ops), Vec::new());
        let dice = |id: u64, sides: usize| xxh3_64_with_seed(&id.to_le_bytes(), seed) as usize % sides;
        tape.edit::<Event>(|id, event| {
            match (event, dice(id, 97)) {
                (Event::Op(op), 0..4) => *op = forgeries(op).into_iter().cycle().nth(dice(id, 89)).unwrap_or_default(),
                (Event::Op(op), 4) => (op.outputs, op.error) = (Vec::new(), Some(messages[0].to_owned())),
                (Event::Op(op), 5) => op.inputs.clear(),
                (Event::Op(_), 6..12) => ops.push(EventId(id)),
                (Event::Storage { bytes, .. }, 0..8) => *bytes = u64::MAX,
                (Event::Allocator(step), 0..8) => (step.address, step.bytes) = (u64::MAX - 1, u64::MAX),
                _ => {}
            }
            true
        });
        tape.edit::<Summary>(|id, record| {
            let (op, message) = (ops[dice(id, ops.len())], messages[seed as usize % 4].to_owned());
            match record {
                Summary::Pass(pass) if seed % 3 == 0 => (pass.seconds, pass.end_event) = (f64::MAX, EventId(1 << 62)),
                Summary::Environment(_) => {
                    *record = Summary::Error(Raised { before: op, op: Some(op), message, ..Raised::default() });
                }
                _ => {}
            }
            true
        });
        let (a, b) = (sound.open(), tape.open());
        assert!(diagnose(&b, &Question::default()).unwrap().failure.is_some());
        for (a, b, tolerance) in [(&a, &b, None), (&b, &a, Some(Tolerance::Auto))] {
            differences += u32::from(diff(a, b, tolerance, |_, _| {}).is_ok_and(|diff| !diff.identical));
        }
        let (excerpt, mut json) = (Excerpt::new(&b, None, None).unwrap(), Vec::new());
        memory_viz(&excerpt, &mut Vec::new()).and_then(|()| perfetto(&excerpt, &mut json)).unwrap();
        serde_json::from_slice::<serde::de::IgnoredAny>(&json).unwrap();
    }
    assert!(differences > 24, "{differences}");
}
