use gradtape_kernels::{DType, Layout, LayoutError, Serial, View};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::reference;
use crate::samples::{contents, layouts, seeded};

fn strided(shape: &[u64], strides: &[u64]) -> Layout {
    Layout { dtype: DType::F32, shape: shape.into(), strides: strides.into(), offset: 0 }
}

#[test]
fn contiguous_strides_are_those_of_pytorch() {
    assert_eq!(Layout::contiguous(DType::F32, &[2, 0, 1, 3]), strided(&[2, 0, 1, 3], &[3, 3, 3, 1]));
    assert_eq!(Layout::contiguous(DType::BF16, &[64, 32]).to_string(), "bf16[64, 32]");
    assert_eq!(Layout::contiguous(DType::I64, &[]).to_string(), "i64[]");
}

#[test]
fn bad_layouts_are_refused() {
    let error = |layout: Layout| View::new(&[0; 15], &layout).err();
    assert_eq!(error(strided(&[2], &[])), Some(LayoutError::RankMismatch { shape: 1, strides: 0 }));
    assert_eq!(error(strided(&[1; 65], &[1; 65])), Some(LayoutError::TooManyDimensions(65)));
    assert_eq!(error(strided(&[1 << 32, 1 << 31], &[0, 0])), Some(LayoutError::TooLarge));
    assert_eq!(error(strided(&[2], &[1 << 61])), Some(LayoutError::TooLarge));
    assert_eq!(error(strided(&[4], &[1])), Some(LayoutError::OutOfBounds { needed_bytes: 16, storage_bytes: 15 }));
    assert_eq!(error(strided(&[u64::MAX, u64::MAX, 0], &[u64::MAX; 3])), None);
}

#[test]
fn a_huge_broadcast_is_searched_but_not_copied() {
    let layout = strided(&[1 << 31, 1 << 31], &[0, 0]);
    let view = View::new(&[0; 4], &layout).unwrap();
    assert_eq!(view.find(2, |value| value == 0.0), [0, 1]);
    assert!(view.to_contiguous().is_empty());
}

#[test]
fn the_search_for_coordinates_ends() {
    assert_eq!(strided(&[2; 60], &[2; 60]).coordinates_of(61), None);
}

fn extremes() -> impl Strategy<Value = u64> {
    prop_oneof![3 => 0..4u64, 1 => (0..64).prop_map(|shift| 1u64 << shift), 1 => (0..64).prop_map(|shift| u64::MAX >> shift)]
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn addressing_matches_enumeration(layout in layouts(200)) {
        let elements = reference::elements(&layout);
        prop_assert_eq!(layout.numel(), elements.len() as u64);
        for (flat, &element) in (0..).zip(&elements) {
            let coordinates = layout.unravel(flat);
            prop_assert_eq!((layout.ravel(&coordinates), layout.element_at(&coordinates)), (flat, element));
        }

        let mut sorted = elements;
        sorted.sort_unstable();
        let held = sorted.last().map_or(0..0, |last| sorted[0]..last + 1);
        let size = layout.dtype.size_bytes() as u64;
        prop_assert_eq!(layout.span(), held.start * size..held.end * size);
        prop_assert_eq!(layout.is_dense(), sorted.iter().copied().eq(held.clone()));
        for element in 0..held.end + 3 {
            let found = layout.coordinates_of(element).map(|at| layout.element_at(&layout.unravel(layout.ravel(&at))));
            prop_assert_eq!(found, sorted.binary_search(&element).ok().map(|_| element));
        }
    }

    #[test]
    fn views_read_in_logical_order(layout in layouts(200), contents in contents(), limit in 0..20usize) {
        let storage = contents.storage(&layout);
        let view = View::new(&storage, &layout).unwrap();
        prop_assert_eq!(view.to_contiguous(), reference::to_contiguous(&storage, &layout));

        let dtype = reference::component(layout.dtype);
        let components: Vec<f64> = reference::bits(&storage, &layout).iter().map(|&bits| reference::decode(dtype, bits)).collect();
        let values: Vec<f64> = components
            .chunks(if layout.dtype.is_complex() { 2 } else { 1 })
            .map(|parts| *parts.iter().find(|part| !part.is_finite()).unwrap_or(&parts[0]))
            .collect();
        let got: Vec<f64> = (0..).map_while(|flat| view.get(flat)).collect();
        prop_assert_eq!(format!("{got:?}"), format!("{values:?}"));
        let negative = (0..).zip(&values).filter(|&(_, &value)| value < 0.0).map(|(flat, _)| flat);
        prop_assert_eq!(view.find(limit, |value| value < 0.0), negative.take(limit).collect::<Vec<u64>>());
    }

    #[test]
    fn no_layout_causes_a_panic(
        dtype in prop::sample::select(&DType::ALL[..]),
        (shape, strides, coordinates) in (vec(extremes(), 0..4), vec(extremes(), 0..4), vec(extremes(), 0..4)),
        (offset, number) in (extremes(), extremes()),
    ) {
        Layout::contiguous(dtype, &shape);
        let layout = Layout { dtype, shape: shape.into(), strides: strides.into(), offset };
        let _ = (layout.to_string(), layout.span(), layout.is_dense(), layout.unravel(number));
        let _ = (layout.ravel(&coordinates), layout.element_at(&coordinates), layout.coordinates_of(number));
        if let Ok(view) = View::new(&[1; 512], &layout) {
            let _ = (view.get(number), view.find(3, |_| true));
            if layout.numel() < 100_000 {
                let _ = (view.stats(&Serial), view.to_contiguous());
            }
        }
    }
}
