use gradtape_kernels::{DType, Layout, Serial, Simd, View};

use crate::reference;

#[test]
fn names_round_trip() {
    for dtype in DType::ALL {
        assert_eq!(DType::from_name(&dtype.to_string()), Some(dtype));
    }
    assert_eq!(DType::from_name("float"), None);
}

#[test]
fn every_narrow_bit_pattern_decodes_right() {
    for dtype in DType::ALL.into_iter().filter(|dtype| dtype.size_bytes() <= 2) {
        let layout = Layout::contiguous(dtype, &[]);
        let (mut largest, mut has_nan) = (0.0f64, false);
        for bits in 0..1u64 << (8 * dtype.size_bytes()) {
            let (bytes, expected) = (bits.to_le_bytes(), reference::decode(dtype, bits));
            let view = View::new(&bytes, &layout).unwrap();
            let value = view.get(0).unwrap();
            assert!(value.total_cmp(&expected).is_eq() || value.is_nan() && expected.is_nan(), "{dtype} {bits:#x}");
            let expected = reference::stats(&bytes, &layout);
            for simd in Simd::available() {
                let stats = view.stats_with(simd, &Serial);
                let exact = gradtape_kernels::Stats { rms: expected.rms, ..stats };
                assert_eq!(exact, expected, "{dtype} {bits:#x} {simd:?}");
            }
            largest = largest.max(expected.max);
            has_nan |= value.is_nan();
        }
        assert_eq!((dtype.largest(), dtype.is_float()), (largest, has_nan), "{dtype}");
    }
}

#[test]
fn the_smallest_normal_has_the_lowest_exponent_and_no_mantissa() {
    use DType::*;
    let fp8 = [(F8E4M3Fn, 1 << 3), (F8E4M3Fnuz, 1 << 3), (F8E5M2, 1 << 2), (F8E5M2Fnuz, 1 << 2), (F8E8M0Fnu, 0)];
    for (dtype, bits) in
        [(I32, 1), (F16, 1 << 10), (BF16, 1 << 7), (F32, 1 << 23), (F64, 1 << 52)].into_iter().chain(fp8)
    {
        assert_eq!(dtype.smallest_normal(), reference::decode(dtype, bits), "{dtype}");
    }
}
