use gradtape_kernels::{Builder, Class, DType, Device, Fold, Layout};

use crate::Subject;
use crate::arena::{Arena, devices, for_each_seed};
use crate::formulas;
use crate::samples::Dice;
use crate::value::Value;

fn fold_block(fold: Fold, class: Class, block: &[Value]) -> Value {
    let mut lanes = [Value::identity(fold, class); 64];
    for (at, value) in block.iter().enumerate() {
        lanes[at % 64] = lanes[at % 64].fold(fold, value.cast(class));
    }
    for half in [32, 16, 8, 4, 2, 1] {
        (0..half).for_each(|lane| lanes[lane] = lanes[lane].fold(fold, lanes[lane + half]));
    }
    lanes[0]
}

fn folded(fold: Fold, class: Class, values: &[Value]) -> Value {
    if let Fold::ArgMin | Fold::ArgMax = fold {
        let beats = |at: usize, best: usize| match fold {
            Fold::ArgMin => values[at] < values[best],
            _ => values[at] > values[best],
        };
        let best = (0..values.len()).fold(0, |best, at| if beats(at, best) { at } else { best });
        return Value::I64(values.iter().position(|value| value.is_nan()).unwrap_or(best) as i64);
    }
    if values.len() <= 4096 {
        return fold_block(fold, class, values);
    }
    folded(fold, class, &values.chunks(4096).map(|block| fold_block(fold, class, block)).collect::<Vec<_>>())
}

fn random_case(dice: &mut Dice, devices: &mut [Subject], most_elements: u64) {
    let (mut arena, builder, rank) = (Arena::default(), Builder::default(), dice.below(5));
    let shape = dice.shape(rank, most_elements);
    let (kept, folded_dims) = shape.split_at(dice.below(rank + 1) as usize);
    let (totals, count) = (kept.iter().product::<u64>() as usize, folded_dims.iter().product::<u64>() as usize);
    let mut inputs = Vec::new();
    for _ in 0..dice.pick(&[0, 1, 1, 1, 2, 3]) {
        let dtype = dice.dtype();
        inputs.push(arena.input(dice, dtype, &shape));
    }
    let result_count = dice.pick(&[1, 1, 2, 3]);
    let results = formulas::results(dice, &builder, (&arena, &inputs), &shape, result_count);
    let mut outputs = Vec::new();
    for result in &results {
        let folds = [Fold::Sum, Fold::Sum, Fold::Sum, Fold::Product, Fold::Min, Fold::Max, Fold::ArgMin, Fold::ArgMax];
        let (fold, class) = (dice.pick(&folds[..if count == 0 { 6 } else { 8 }]), result.expr.class().max(Class::I64));
        let own_dtype = [DType::I64, DType::I64, DType::F32, DType::F64][class as usize];
        let dtype = if dice.one_in(3) { dice.dtype() } else { own_dtype };
        let output = arena.output(dice, dtype, kept);
        let values: Vec<_> = (0..totals).map(|at| folded(fold, class, &result.values[at * count..][..count])).collect();
        arena.expect(&output, &values);
        outputs.push((fold, output));
    }
    let program = builder.finish(&results.iter().map(|result| result.expr).collect::<Vec<_>>());
    println!("{program:?} over {shape:?} into {outputs:?}");
    arena.check(devices, |device| device.reduce(&program, &shape, &inputs, &outputs));
}

#[test]
fn random_programs_on_small_tensors() {
    for_each_seed(500, |dice, devices| random_case(dice, devices, 3000));
}

#[test]
fn random_programs_on_many_blocks() {
    for_each_seed(60, |dice, devices| random_case(dice, devices, 60_000));
}

#[test]
fn sums_of_rows_and_columns_of_all_lengths() {
    let mut devices = devices();
    let sizes = (1..=130).map(|count| (19, count)).chain([(600, 70), (5, 1025), (70, 4097), (3, 12_289)]);
    for ((totals, count), transposed) in sizes.flat_map(|size| [(size, false), (size, true)]) {
        let (mut arena, builder) = (Arena::default(), Builder::default());
        let mut inputs = [arena.contiguous(DType::F32, &[totals, count])];
        if transposed {
            inputs[0].layout.strides = [1, totals][..].into();
        }
        let (values, outputs) = (arena.values(&inputs[0]), [(Fold::Sum, arena.contiguous(DType::F32, &[totals]))]);
        let sums: Vec<_> = values.chunks(count as usize).map(|row| folded(Fold::Sum, Class::F32, row)).collect();
        arena.expect(&outputs[0].1, &sums);
        let program = builder.finish(&[builder.input(0, Class::F32)]);
        arena.check(&mut devices, |device| device.reduce(&program, &[totals, count], &inputs, &outputs));
    }
}

#[test]
fn a_tree_of_three_levels() {
    let (mut arena, builder, shape) = (Arena::default(), Builder::default(), [4098, 4096]);
    let mut inputs = [arena.contiguous(DType::F32, &[4096])];
    let block = folded(Fold::Sum, Class::F32, &arena.values(&inputs[0]));
    inputs[0].layout = Layout { strides: [0, 1][..].into(), ..Layout::contiguous(DType::F32, &shape) };
    let outputs = [(Fold::Sum, arena.contiguous(DType::F32, &[]))];
    arena.expect(&outputs[0].1, &[folded(Fold::Sum, Class::F32, &[block; 4098])]);
    let program = builder.finish(&[builder.input(0, Class::F32)]);
    arena.check(&mut devices(), |device| device.reduce(&program, &shape, &inputs, &outputs));
}
