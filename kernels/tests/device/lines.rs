//! The primitives that work along the last dimension.

use gradtape_kernels::{Class, Combine, DType, Device, DeviceError, Fold, Layout, Operand};

use crate::arena::{Arena, for_each_seed};
use crate::samples::{Contents, Dice};
use crate::value::Value;

fn shape_and_length(dice: &mut Dice) -> (Vec<u64>, usize) {
    let (rank, most_elements) = (dice.below(4), if dice.one_in(12) { 50_000 } else { 1500 });
    let shape = dice.shape(rank, most_elements);
    let length = shape.last().map_or(1, |&size| size.max(1) as usize);
    (shape, length)
}

#[test]
fn scans() {
    for_each_seed(300, |dice, devices| {
        let (mut arena, dtype, (shape, length)) = (Arena::default(), dice.dtype(), shape_and_length(dice));
        let (input, output) = (arena.input(dice, dtype, &shape), arena.output(dice, dtype, &shape));
        let fold = dice.pick(&[Fold::Sum, Fold::Product, Fold::Min, Fold::Max]);
        let (class, mut values) = (Class::of(dtype).unwrap().max(Class::I64), arena.values(&input));
        for line in values.chunks_mut(length) {
            line.iter_mut().fold(Value::identity(fold, class), |total, value| {
                *value = total.fold(fold, value.cast(class));
                *value
            });
        }
        arena.expect(&output, &values);
        arena.check(devices, |device| device.scan(fold, &input, &output));
    });
}

#[test]
fn sorts() {
    for_each_seed(200, |dice, devices| {
        let (mut arena, dtype, (shape, length)) = (Arena::default(), dice.dtype(), shape_and_length(dice));
        let (input, output) = (arena.input(dice, dtype, &shape), arena.output(dice, DType::I64, &shape));
        let (descending, mut positions) = (dice.one_in(2), Vec::new());
        for line in arena.values(&input).chunks(length) {
            let mut order: Vec<usize> = (0..length).collect();
            order.sort_by(|&a, &b| {
                let (a, b) = if descending { (line[b], line[a]) } else { (line[a], line[b]) };
                a.partial_cmp(&b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
            });
            positions.extend(order.into_iter().map(|at| Value::I64(at as i64)));
        }
        arena.expect(&output, &positions);
        arena.check(devices, |device| device.sort(descending, &input, &output));
    });
}

/// The operands of a gather or a scatter, and for each element of the list its row-major place in the table.
struct Lookup {
    arena: Arena,
    table: Operand,
    index: Operand,
    list: Operand,
    places: Vec<usize>,
}

fn lookup(dice: &mut Dice, dtype: DType, gather: bool) -> Lookup {
    let (mut arena, (shape, length)) = (Arena::default(), shape_and_length(dice));
    let (mut table_shape, size) = (shape.clone(), if shape.is_empty() { 1 } else { 1 + dice.below(2 * length as u64) });
    table_shape.iter_mut().rev().take(1).for_each(|last| *last = size);
    let mut layouts = match gather {
        true => [dice.input_layout(dtype, &table_shape), dice.output_layout(dtype, &shape)],
        false => [dice.output_layout(dtype, &table_shape), dice.input_layout(dtype, &shape)],
    };
    let mut index_layout = dice.input_layout(DType::I64, &shape);
    if shape.len() == 2 && dice.one_in(2) {
        // Whole rows move, as in an embedding.
        layouts.iter_mut().for_each(|layout| layout.strides = [1, shape[0]][..].into());
        index_layout.strides = [0, 1][..].into();
    }
    let contents = dice.contents();
    let [table, list] = layouts.map(|layout| arena.add(dice, layout, contents));
    let index = arena.add_with(index_layout, || dice.below(size));
    let indices = arena.bits(&index).into_iter().enumerate();
    let places = indices.map(|(at, index)| at / length * size as usize + index as usize).collect();
    Lookup { arena, table, index, list, places }
}

#[test]
fn gathers() {
    for_each_seed(300, |dice, devices| {
        let dtype = dice.pick(&DType::ALL);
        let Lookup { mut arena, table, index, list, places } = lookup(dice, dtype, true);
        let source = arena.bits(&table);
        arena.expect_bits(&list, &places.iter().map(|&place| source[place]).collect::<Vec<_>>());
        arena.check(devices, |device| device.gather(&table, &index, &list));
    });
}

#[test]
fn scatters() {
    for_each_seed(400, |dice, devices| {
        let combine = dice.pick(&[Combine::Replace, Combine::Add]);
        let dtype = if combine == Combine::Add { dice.dtype() } else { dice.pick(&DType::ALL) };
        let Lookup { mut arena, table, index, list, places } = lookup(dice, dtype, false);
        let (mut output, value) = (arena.bits(&table), |bits| Value::from_bits(dtype, bits as u64));
        for (place, bits) in places.into_iter().zip(arena.bits(&list)) {
            output[place] = match combine {
                Combine::Replace => bits,
                Combine::Add => value(output[place]).fold(Fold::Sum, value(bits)).to_bits(dtype).into(),
            };
        }
        arena.expect_bits(&table, &output);
        arena.check(devices, |device| device.scatter(combine, &list, &index, &table));
    });
}

#[test]
fn the_first_bad_index_in_row_major_order_is_reported() {
    for bad in [-1, 4, i64::MIN, i64::MAX] {
        let mut arena = Arena::default();
        let mut index = arena.holding(DType::I64, &[0, 99, 1, 2, bad, 3].map(Value::I64));
        index.layout = Layout { strides: [1, 2][..].into(), ..Layout::contiguous(DType::I64, &[2, 3]) };
        let table = arena.add(&mut Dice(0), Layout::contiguous(DType::F32, &[2, 4]), Contents::AnyBits);
        let list = arena.contiguous(DType::F32, &[2, 3]);
        let expected = DeviceError::IndexOutOfBounds { index: bad, size: 4 };
        assert_eq!(arena.refusal(|device| device.gather(&table, &index, &list)), expected);
        assert_eq!(arena.refusal(|device| device.scatter(Combine::Add, &list, &index, &table)), expected);
    }
}
