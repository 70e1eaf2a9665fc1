use gradtape_kernels::{DType, Layout, Pool, Serial, Simd, Stats, View, Workers};
use proptest::prelude::*;

use crate::reference;
use crate::samples::{contents, layouts, seeded};

/// A pool that takes every tensor it is offered.
struct Eager(Pool);

impl Workers for Eager {
    fn run(&self, job: &(dyn Fn() + Sync)) {
        self.0.run(job);
    }

    fn worthwhile_bytes(&self) -> usize {
        0
    }
}

thread_local! {
    static POOLS: [Eager; 3] = [1, 2, 5].map(|threads| Eager(Pool::new(threads)));
}

fn exact_bits(stats: Stats) -> [u64; 9] {
    let Stats { nan, pos_inf, neg_inf, zeros, min, max, mean, rms, digest } = stats;
    [nan, pos_inf, neg_inf, zeros, min.to_bits(), max.to_bits(), mean.to_bits(), rms.to_bits(), digest]
}

/// Compares with the reference, then every level and thread count with each other.
fn check(storage: &[u8], layout: &Layout) -> Stats {
    let (view, expected) = (View::new(storage, layout).unwrap(), reference::stats(storage, layout));
    let stats = view.stats(&Serial);
    assert_eq!(Stats { mean: expected.mean, rms: expected.rms, ..stats }, expected, "{layout:?}");
    let tolerance = 2e-6 * expected.rms + f64::from_bits(1);
    let error = (stats.mean - expected.mean).abs().max((stats.rms - expected.rms).abs());
    assert!(error <= tolerance, "{stats:?} is not {expected:?} for {layout:?}");
    for simd in Simd::available() {
        assert_eq!(exact_bits(view.stats_with(simd, &Serial)), exact_bits(stats), "{simd:?}");
        POOLS.with(|pools| {
            for pool in pools {
                assert_eq!(exact_bits(view.stats_with(simd, pool)), exact_bits(stats), "{simd:?} {}", pool.0.threads());
            }
        });
    }
    stats
}

fn check_values<const SIZE: usize>(dtype: DType, values: impl IntoIterator<Item = [u8; SIZE]>) -> Stats {
    let storage: Vec<u8> = values.into_iter().flatten().collect();
    check(&storage, &Layout::contiguous(dtype, &[(storage.len() / dtype.size_bytes()) as u64]))
}

proptest! {
    #![proptest_config(seeded(4000))]

    #[test]
    fn small_tensors_match_the_reference(layout in layouts(600), contents in contents(), misalignment in 0..8usize) {
        let storage = [vec![0; misalignment], contents.storage(&layout)].concat();
        check(&storage[misalignment..], &layout);
    }
}

proptest! {
    #![proptest_config(seeded(600))]

    #[test]
    fn large_tensors_match_the_reference(layout in layouts(70_000), contents in contents()) {
        check(&contents.storage(&layout), &layout);
    }
}

#[test]
fn known_digests() {
    let f32_digest = |values: &[f32]| check_values(DType::F32, values.iter().map(|value| value.to_le_bytes())).digest;
    assert_eq!(f32_digest(&[]), 0);
    assert_eq!(f32_digest(&[0.0]), 0x0b1e_0db5_b0cd_177b);
    assert_eq!(f32_digest(&[1.0, -0.0, f32::NAN, f32::INFINITY]), 0x2246_124c_316a_28f0);
    assert_eq!(f32_digest(&[1.0, -0.0, f32::from_bits(0xff80_0001), f32::INFINITY]), 0x2246_124c_316a_28f0);
    assert_eq!(check_values(DType::BF16, [0x3f80, 0xffff].map(u16::to_le_bytes)).digest, 0x1c5c_12bb_dd53_6541);
    assert_eq!(check_values(DType::I8, [-1, 2].map(i8::to_le_bytes)).digest, 0xa2cd_d681_85ba_95b2);
    assert_eq!(check_values(DType::F64, [1.0, f64::NAN].map(f64::to_le_bytes)).digest, 0xb135_d887_740e_ca26);
}

#[test]
fn sums_stay_accurate_at_every_magnitude() {
    // Nearly equal terms make rounding errors pile up, since they all lean the same way.
    let nearly_equal = || (0..1100).map(|at| if at == 0 { 0.9 } else { 1.0 });
    for exponent in -45..=38 {
        check_values(DType::F32, nearly_equal().map(|x| ((x * 10f64.powi(exponent)) as f32).to_le_bytes()));
    }
    for exponent in -323..=308 {
        let scale: f64 = format!("1e{exponent}").parse().unwrap();
        check_values(DType::F64, nearly_equal().map(|x| (x * scale).to_le_bytes()));
    }
    assert_eq!(check_values(DType::F64, [f64::MAX.to_le_bytes(); 100]).rms, f64::MAX);
}

#[test]
fn millions_of_values_match_the_reference() {
    let value = |at: u32| if at % 1_000_003 == 7 { f32::NEG_INFINITY } else { (at % 1013) as f32 * 0.1 };
    let storage: Vec<u8> = (0..2100 * 2100).flat_map(|at| value(at).to_le_bytes()).collect();
    check(&storage, &Layout::contiguous(DType::F32, &[2100, 2100]));
}

#[test]
fn zero_has_no_sign_in_min_and_max() {
    let stats = check_values(DType::F32, [(-0f32).to_le_bytes(); 3]);
    assert_eq!([stats.min, stats.max, stats.mean, stats.rms].map(f64::to_bits), [0; 4]);
}

#[test]
fn small_tensors_leave_the_workers_alone() {
    struct Untouchable;
    impl Workers for Untouchable {
        fn run(&self, _: &(dyn Fn() + Sync)) {
            panic!("asked to run")
        }

        fn worthwhile_bytes(&self) -> usize {
            0
        }
    }
    let layout = Layout::contiguous(DType::U8, &[16_384]);
    assert_eq!(View::new(&[0; 16_384], &layout).unwrap().stats(&Untouchable).zeros, 16_384);
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[test]
fn flush_to_zero_changes_nothing_and_is_kept() {
    use std::arch::asm;
    use std::hint::black_box;

    fn flush_to_zero() {
        // SAFETY: this does what a host program may do, on a thread that does no other arithmetic.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("ldmxcsr [{}]", in(reg) &0x9fc0u32);
            #[cfg(target_arch = "aarch64")]
            asm!("msr fpcr, {}", in(reg) 1u64 << 24);
        }
    }

    for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
        let size = dtype.size_bytes();
        let subnormals: Vec<u8> =
            (0..200_000u64).flat_map(|at| (at % 99 + 1).to_le_bytes().into_iter().take(size)).collect();
        let layout = Layout::contiguous(dtype, &[200_000]);
        let view = View::new(&subnormals, &layout).unwrap();
        let expected = (exact_bits(check(&subnormals, &layout)), view.get(0).map(f64::to_bits));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                flush_to_zero();
                // New threads inherit the mode.
                let pool = Eager(Pool::new(3));
                for simd in Simd::available() {
                    assert_eq!((exact_bits(view.stats_with(simd, &pool)), view.get(0).map(f64::to_bits)), expected);
                }
                assert_eq!(view.find(1, |value| value > 0.0), [0]);
                assert_eq!(black_box(black_box(f32::MIN_POSITIVE) / 2.0).to_bits(), 0);
            });
        });
    }
}
