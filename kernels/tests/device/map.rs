use gradtape_kernels::{Builder, Class, DType, Device, Layout, Operand};

use crate::Subject;
use crate::arena::{Arena, devices, for_each_seed};
use crate::formulas::{self, BINARY, Formula, UNARY};
use crate::samples::{COMPUTED_DTYPES, Contents, Dice};
use crate::value::Value;

fn check(devices: &mut [Subject], mut arena: Arena, inputs: &[Operand], results: &[Formula], outputs: &[Operand]) {
    results.iter().zip(outputs).for_each(|(result, output)| arena.expect(output, &result.values));
    let program = results[0].expr.builder().finish(&results.iter().map(|result| result.expr).collect::<Vec<_>>());
    println!("{program:?}");
    arena.check(devices, |device| device.map(&program, inputs, outputs));
}

fn random_case(dice: &mut Dice, devices: &mut [Subject], most_elements: u64) {
    let (mut arena, builder, rank) = (Arena::default(), Builder::default(), dice.below(5));
    let shape = dice.shape(rank, most_elements);
    let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
    for _ in 0..dice.below(4) {
        let dtype = dice.dtype();
        inputs.push(arena.input(dice, dtype, &shape));
    }
    for _ in 0..dice.pick(&[1, 1, 2, 3]) {
        let (dtype, contents) = (dice.dtype(), dice.contents());
        let layout = dice.output_layout(dtype, &shape);
        outputs.push(arena.add(dice, layout, contents));
        if dice.one_in(3) {
            inputs.extend(outputs.last().cloned());
        }
    }
    let results = formulas::results(dice, &builder, (&arena, &inputs), &shape, outputs.len() as u64);
    check(devices, arena, &inputs, &results, &outputs);
}

#[test]
fn random_programs_on_small_tensors() {
    for_each_seed(600, |dice, devices| random_case(dice, devices, 2500));
}

#[test]
fn random_programs_on_tensors_that_threads_share() {
    for_each_seed(40, |dice, devices| random_case(dice, devices, 70_000));
}

#[test]
fn every_function_of_every_class() {
    const AT_ONCE: usize = gradtape_kernels::contract::MOST_OPERANDS - 2;
    let (mut devices, dice) = (devices(), &mut Dice(1));
    for dtype in [DType::Bool, DType::I64, DType::F32, DType::F64] {
        for contents in [Contents::Edges(2), Contents::AnyBits] {
            for first in (0..UNARY.len() + BINARY.len()).step_by(AT_ONCE) {
                let (mut arena, builder, layout) =
                    (Arena::default(), Builder::default(), Layout::contiguous(dtype, &[999]));
                let inputs = [arena.add(dice, layout.clone(), contents), arena.add(dice, layout, contents)];
                let [a, b] = [0, 1].map(|number| Formula::input(&builder, &arena, &inputs, number));
                let all = UNARY.map(|op| a.unary(op)).into_iter().chain(BINARY.map(|op| a.binary(op, &b)));
                let results: Vec<_> = all.skip(first).take(AT_ONCE).collect();
                let wide = |result: &Formula| if result.expr.class().is_float() { DType::F64 } else { DType::I64 };
                let outputs: Vec<_> = results.iter().map(|result| arena.contiguous(wide(result), &[999])).collect();
                check(&mut devices, arena, &inputs, &results, &outputs);
            }
        }
    }
}

#[test]
fn every_dtype_casts_to_every_other() {
    let (mut devices, dice) = (devices(), &mut Dice(2));
    for dtype in COMPUTED_DTYPES {
        for contents in [Contents::Edges(2), Contents::AnyBits] {
            let (mut arena, builder) = (Arena::default(), Builder::default());
            let inputs = [arena.add(dice, Layout::contiguous(dtype, &[501]), contents)];
            let outputs = COMPUTED_DTYPES.map(|dtype| arena.contiguous(dtype, &[501]));
            let results = vec![Formula::input(&builder, &arena, &inputs, 0); outputs.len()];
            check(&mut devices, arena, &inputs, &results, &outputs);
        }
    }
}

#[test]
fn every_narrow_float_widens_and_every_halfway_point_rounds() {
    let mut devices = devices();
    for dtype in [DType::F16, DType::BF16] {
        let all: Vec<Value> = (0..1 << 16).map(|bits| Value::from_bits(dtype, bits)).collect();
        let around_halfway = all.windows(2).flat_map(|pair| {
            let [low, high] = [0, 1].map(|at| pair[at].to_bits(DType::F32) as u32);
            let halfway = (f32::from_bits(low) / 2.0 + f32::from_bits(high) / 2.0).to_bits();
            [-1, 0, 1].map(|step| Value::F32(f32::from_bits(halfway.wrapping_add_signed(step))))
        });
        let around_halfway = around_halfway.chain([65519.996, 65520.0, f32::MAX].map(Value::F32)).collect();
        for (from, to, values) in [(dtype, DType::F32, &all), (DType::F32, dtype, &around_halfway)] {
            let (mut arena, builder) = (Arena::default(), Builder::default());
            let (inputs, outputs) = ([arena.holding(from, values)], [arena.contiguous(to, &[values.len() as u64])]);
            let results = [Formula { expr: builder.input(0, Class::F32), values: values.clone() }];
            check(&mut devices, arena, &inputs, &results, &outputs);
        }
    }
}

#[test]
fn updates_in_place_with_a_value_for_each_row() {
    for_each_seed(24, |dice, devices| {
        let (mut arena, builder) = (Arena::default(), Builder::default());
        let shape = if dice.one_in(8) { [66, 1000] } else { [3, 384 + dice.below(1200)] };
        let mut inputs = [(); 4].map(|()| arena.contiguous(DType::F32, &shape));
        inputs[0].layout.strides = [1, 0][..].into();
        let results = formulas::results(dice, &builder, (&arena, &inputs), &shape, 3);
        check(devices, arena, &inputs, &results, &inputs[1..]);
    });
}

#[test]
fn two_tensors_can_swap_in_place() {
    let (mut arena, builder) = (Arena::default(), Builder::default());
    let both = [(); 2].map(|()| arena.contiguous(DType::F32, &[3000]));
    let results = [1, 0].map(|number| Formula::input(&builder, &arena, &both, number));
    check(&mut devices(), arena, &both, &results, &both);
}
