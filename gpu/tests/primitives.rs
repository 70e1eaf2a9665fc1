//! The CPU's own tests of the primitives, on the device that `GRADTAPE_TEST_DEVICE` names.

#![allow(dead_code)]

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
            let bytes: Vec<u8> = arena
                .bits(&tensor)
                .iter()
                .flat_map(|bits| bits.to_le_bytes().into_iter().take(dtype.size_bytes()))
                .collect();
            let expected = View::new(&bytes, &Layout::contiguous(dtype, &shape)).unwrap().stats(&Serial);
            let ((queued, direct), _) = arena.run(&mut devices[0], |gpu| {
                let queued = gpu.outbox().unwrap().measure_later(&tensor).unwrap();
                let direct = gpu.measure(&tensor).unwrap();
                (queued.get().copied(), direct)
            });
            assert_eq!(queued, Some(direct));
            assert_eq!(Stats { mean: expected.mean, rms: expected.rms, ..direct }, expected, "{tensor:?}");
            let is_near = |a: f64, b: f64| (a - b).abs() <= 1e-5 * expected.rms + 1e-320;
            assert!(
                is_near(direct.mean, expected.mean) && is_near(direct.rms, expected.rms),
                "{direct:?} {expected:?}"
            );
        }
    });
}
