use std::ops::Add;

use gradtape_kernels::{DType, Device, Layout, Operand};

use crate::Subject;
use crate::arena::{Arena, devices, for_each_seed};
use crate::samples::{Contents, Dice};
use crate::value::Value;

fn products<T: Copy + Default + Add<Output = T>>(
    (left, right): (&[T], &[T]),
    [batch, m, k, n]: [usize; 4],
    mul_add: impl Fn(T, T, T) -> T,
) -> Vec<T> {
    let product = |at: usize| {
        let (row, column) = (at / n * k, at / (m * n) * k * n + at % n);
        let step = |sum, term| mul_add(left[row + term], right[column + term * n], sum);
        let chain = |first| (first..k.min(first + 1024)).fold(T::default(), step);
        (0..k).step_by(1024).map(chain).reduce(T::add).unwrap_or_default()
    };
    (0..batch * m * n).map(product).collect()
}

fn check(devices: &mut [Subject], mut arena: Arena, [left, right, output]: [&Operand; 3], addend: Option<&Operand>) {
    let (&[batch, m, k], &[_, _, n]) = (&left.layout.shape[..], &right.layout.shape[..]) else { panic!("not 3-D") };
    let sizes = [batch, m, k, n].map(|size| size as usize);
    let mut values: Vec<Value> = if left.layout.dtype == DType::F64 {
        let [a, b]: [Vec<f64>; 2] =
            [left, right].map(|x| arena.bits(x).iter().map(|&x| f64::from_bits(x as u64)).collect());
        products((&a, &b), sizes, f64::mul_add).into_iter().map(Value::F64).collect()
    } else {
        let single = |value: &Value| f32::from_bits(value.to_bits(DType::F32) as u32);
        let [a, b]: [Vec<f32>; 2] = [left, right].map(|x| arena.values(x).iter().map(single).collect());
        products((&a, &b), sizes, f32::mul_add).into_iter().map(Value::F32).collect()
    };
    for (value, addend) in values.iter_mut().zip(addend.map_or(Vec::new(), |addend| arena.values(addend))) {
        *value = value.fold(gradtape_kernels::Fold::Sum, addend);
    }
    arena.expect(output, &values);
    arena.check(devices, |device| device.matmul(left, right, addend, output));
}

fn random_case(dice: &mut Dice, devices: &mut [Subject], [batch, m, k, n]: [u64; 4]) {
    let (mut arena, dtype) =
        (Arena::default(), dice.pick(&[DType::F32, DType::F32, DType::F64, DType::F16, DType::BF16]));
    let output_dtype = if dtype != DType::F64 && dice.one_in(2) { DType::F32 } else { dtype };
    let [left, right] = [[batch, m, k], [batch, k, n]].map(|shape| {
        let contents = if k > 8 && !dice.one_in(6) { Contents::Ordinary } else { dice.contents() };
        let layout = dice.input_layout(dtype, &shape);
        arena.add(dice, layout, contents)
    });
    let addend = dice.one_in(2).then(|| arena.input(dice, output_dtype, &[batch, m, n]));
    let output = arena.output(dice, output_dtype, &[batch, m, n]);
    check(devices, arena, [&left, &right, &output], addend.as_ref());
}

#[test]
fn random_shapes_and_strides() {
    for_each_seed(500, |dice, devices| {
        let (batch, sizes) = (dice.pick(&[1, 1, 1, 1, 1, 2, 2, 3, 7, 0]), dice.shape(3, 20_000));
        random_case(dice, devices, [batch, sizes[0], sizes[1], sizes[2]]);
    });
}

#[test]
fn several_pieces_and_several_blocks() {
    let shapes = [
        [1, 15, 2049, 67],
        [2, 7, 1025, 18],
        [1, 1, 3100, 130],
        [1, 131, 2050, 1],
        [1, 1, 5000, 1],
        [1, 1100, 9, 70],
        [1, 33, 20, 2100],
        [1, 300, 1, 300],
        [1, 70, 530, 75],
        [9, 40, 24, 40],
    ];
    for_each_seed(5, |dice, devices| shapes.into_iter().for_each(|shape| random_case(dice, devices, shape)));
}

#[test]
fn every_ragged_edge_of_a_tile() {
    let mut devices = devices();
    for (m, n) in (1..=17).flat_map(|m| (m % 3..=67).step_by(3).map(move |n| (m, n))) {
        let mut arena = Arena::default();
        let [left, right, addend, output] =
            [[1, m, 5], [1, 5, n], [1, m, n], [1, m, n]].map(|shape| arena.contiguous(DType::F32, &shape));
        check(&mut devices, arena, [&left, &right, &output], Some(&addend));
    }
}

#[test]
fn thin_products_of_large_matrices() {
    let mut devices = devices();
    for (m, k, n) in [(1, 16, 16), (1, 1061, 83), (1, 50, 1700), (5, 1030, 70), (2, 21, 1100)] {
        for transposed in [false, true] {
            let mut arena = Arena::default();
            let [left, mut right, addend, output] =
                [[1, m, k], [1, k, n], [1, m, n], [1, m, n]].map(|shape| arena.contiguous(DType::F32, &shape));
            if transposed {
                right.layout.strides = [0, 1, k][..].into();
            }
            check(&mut devices, arena, [&left, &right, &output], Some(&addend));
        }
    }
}

#[test]
fn a_large_transposed_left_operand() {
    let mut devices = devices();
    for (dtype, [m, k, n]) in
        [(DType::F32, [530, 1030, 17]), (DType::F64, [63, 300, 140]), (DType::BF16, [530, 9, 530])]
    {
        let mut arena = Arena::default();
        let [mut left, right, output] = [[1, m, k], [1, k, n], [1, m, n]].map(|shape| arena.contiguous(dtype, &shape));
        left.layout.strides = [0, 1, m][..].into();
        check(&mut devices, arena, [&left, &right, &output], None);
    }
}

/// A product that underflows leaves -0 in the chain, which a term of zeros would turn into +0.
#[test]
fn k_is_never_padded() {
    let mut devices = devices();
    for (m, k, n) in [(1, 1, 1), (1, 7, 40), (40, 7, 1), (20, 3, 70), (9, 1027, 9)] {
        let mut arena = Arena::default();
        let [left, right] = [([1, m, k], -1e-30f32), ([1, k, n], 1e-30)]
            .map(|(shape, value)| arena.add_with(Layout::contiguous(DType::F32, &shape), || value.to_bits().into()));
        let output = arena.contiguous(DType::F32, &[1, m, n]);
        arena.expect(&output, &vec![Value::F32(-0.0); (m * n) as usize]);
        arena.check(&mut devices, |device| device.matmul(&left, &right, None, &output));
    }
}
