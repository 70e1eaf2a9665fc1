//! The CPU's own tests of the primitives, on the device that `GRADTAPE_TEST_DEVICE` names.

#[path = "../../kernels/tests/device"]
mod shared {
    pub mod arena;
    pub mod formulas;
    pub mod generator;
    pub mod lines;
    pub mod map;
    pub mod matmul;
    pub mod misuse;
    pub mod reduce;
    pub mod samples;
    pub mod value;
}

use gradtape_gpu::Gpu;
use gradtape_kernels::{DType, Device, Layout, Serial, Stats, View};
use samples::Contents;
use shared::*;

type Subject = Gpu;

fn subject() -> Gpu {
    let name = std::env::var("GRADTAPE_TEST_DEVICE").unwrap_or("opencl:0".to_owned());
    gradtape_gpu::open_untested(&name).unwrap_or_else(|error| panic!("{error}"))
}

pub fn devices() -> Vec<Gpu> {
    vec![subject()]
}

#[test]
fn the_self_test_passes() {
    assert_eq!(gradtape_gpu::self_test(&mut subject(), 2), Ok(()));
}

#[test]
fn statistics_of_every_dtype_are_those_of_the_cpu() {
    arena::for_each_seed(8, |dice, devices| {
        for dtype in DType::ALL {
            let (mut arena, rank, most) = (arena::Arena::default(), dice.below(4), dice.pick(&[50, 600, 20_000]));
            let shape = dice.shape(rank, most);
            let layout = dice.input_layout(dtype, &shape);
            let contents =
                if gradtape_kernels::Class::of(dtype).is_some() { dice.contents() } else { Contents::AnyBits };
            let tensor = arena.add(dice, layout, contents);
            assert_measured_as_on_the_cpu(&arena, &tensor, &mut devices[0]);
        }
    });
}

/// Rows of whole vectors, in any order and with gaps between, and values that only the exact pass can sum.
#[test]
fn tensors_that_are_read_in_vectors_have_the_statistics_of_the_cpu() {
    arena::for_each_seed(8, |dice, devices| {
        for dtype in [DType::F32, DType::F16, DType::BF16, DType::F8E4M3Fn, DType::I8, DType::Bool] {
            let (mut arena, rows) = (arena::Arena::default(), dice.pick(&[3, 40, 150]));
            let mut layout = Layout::contiguous(dtype, &[rows, 5, 64]);
            match dice.below(4) {
                0 => layout = Layout::contiguous(dtype, &[rows * 320 + 7]),
                1 => layout.shape[2] = 48,
                _ => {
                    let (a, b) = dice.pick(&[(0, 1), (1, 2), (0, 2)]);
                    layout.shape.swap(a, b);
                    layout.strides.swap(a, b);
                }
            }
            // As bits: the least, ordinary ones, and the greatest of the wider floats.
            let (top, bits) = (dice.pick(&[0x00, 0x3c, 0x7b, 0x7e]), 8 * dtype.size_bytes() as u32);
            let tensor = arena.add_with(layout, || match dtype {
                DType::Bool => dice.below(2),
                _ if dice.one_in(5000) => u64::MAX >> (64 - bits),
                _ if dice.one_in(9) => 0,
                _ => (top << 24 | dice.below(1 << 24) | u64::from(dice.one_in(2)) << 31) >> (32 - bits),
            });
            assert_measured_as_on_the_cpu(&arena, &tensor, &mut devices[0]);
        }
    });
}

fn assert_measured_as_on_the_cpu(arena: &arena::Arena, tensor: &gradtape_kernels::Operand, gpu: &mut Gpu) {
    let Layout { dtype, ref shape, .. } = tensor.layout;
    let bytes = |bits: &u128| bits.to_le_bytes().into_iter().take(dtype.size_bytes());
    let bytes = Vec::from_iter(arena.bits(tensor).iter().flat_map(bytes));
    let expected = View::new(&bytes, &Layout::contiguous(dtype, shape)).unwrap().stats(&Serial);
    let ((queued, direct), _) = arena.run(gpu, |gpu| {
        let queued = gpu.outbox().unwrap().measure_later(tensor, &[], [false; 3]).unwrap();
        let direct = gpu.measure(tensor).unwrap();
        (queued.get().map(|it| it.stats), direct)
    });
    // Two requests in one launch may be shared out otherwise, and so be summed in another order.
    for found in [queued.unwrap(), direct] {
        assert_eq!(Stats { mean: expected.mean, rms: expected.rms, ..found }, expected, "{tensor:?}");
        let is_near = |a: f64, b: f64| (a - b).abs() <= 1e-5 * expected.rms + 1e-320;
        assert!(is_near(found.mean, expected.mean) && is_near(found.rms, expected.rms), "{found:?} {expected:?}");
    }
}

#[test]
fn bad_elements_and_their_inputs_are_those_that_the_cpu_finds() {
    let kinds: [fn(f64) -> bool; 3] = [f64::is_nan, |it| it == f64::INFINITY, |it| it == f64::NEG_INFINITY];
    let inspected = std::sync::atomic::AtomicU32::new(0);
    arena::for_each_seed(8, |dice, devices| {
        for dtype in [DType::F32, DType::F16, DType::BF16, DType::F64] {
            let (mut arena, rank, most) = (arena::Arena::default(), 1 + dice.below(3), dice.pick(&[50, 600, 9000]));
            let shape = dice.shape(rank, most);
            let (layout, rarity) = (dice.input_layout(dtype, &shape), dice.pick(&[2, 40]));
            let tensor = arena.add(dice, layout, Contents::Edges(rarity));
            // The second does not broadcast. It is counted in runs of vectors, and its end by elements.
            let [row, other] = [&shape[shape.len() - 1..], &[3, 1, 1, 1, 3000]]
                .map(|shape| arena.add(dice, Layout::contiguous(dtype, shape), Contents::Edges(5)));
            let values = |of: &gradtape_kernels::Operand| {
                Vec::from_iter(arena.values(of).iter().map(|value| f64::from_bits(value.to_bits(DType::F64))))
            };
            let ([own, of_row, of_other], is_suspect) = ([&tensor, &row, &other].map(values), dice.one_in(2));
            let (found, _) = arena.run(&mut devices[0], |gpu| {
                let inputs = [row.clone(), other.clone()];
                let later = gpu.outbox().unwrap().measure_later(&tensor, &inputs, [is_suspect; 3]).unwrap();
                gpu.wait().unwrap();
                later.get().unwrap().inspection.clone()
            });
            assert_eq!(found.is_none(), own.iter().all(|value| value.is_finite()));
            let Some(found) = found else { continue };
            let positions =
                kinds.map(|is| Vec::from_iter((0..own.len() as u64).filter(|&at| is(own[at as usize])).take(8)));
            assert_eq!(found.positions, positions);
            let samples = positions.map(|all| all.first().map(|&at| of_row[at as usize % of_row.len()]));
            assert_eq!(format!("{:?}", found.inputs[0].samples), format!("{samples:?}"));
            let counts = kinds.map(|is| of_other.iter().filter(|value| is(**value)).count() as u64);
            assert_eq!((found.inputs[1].samples, found.inputs[1].counts), ([None; 3], is_suspect.then_some(counts)));
            inspected.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        }
    });
    assert!(inspected.into_inner() > 0);
}
