//! Where releases of PyTorch give different results for one call.

/// The default is for the engine's own programs. It is what the newest release does, but for pooling.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Conventions {
    /// A value beyond the range of `f8e4m3fn` becomes NaN, and not the largest value.
    pub e4m3_overflows_to_nan: bool,
    /// An `f64` rounds twice on its way to an 8-bit float.
    pub float8_casts_through_f32: bool,
    /// All that lies between the two least values of `f8e8m0fnu` rounds to the greater.
    pub e8m0_rounds_subnormals_up: bool,
    /// `linalg.solve` factorises the transpose of a contiguous matrix, and its backward pass counts on that.
    pub solves_by_transpose: bool,
    /// Of several NaNs in a window, max pooling points at the last, as every release does.
    pub pools_last_nan: bool,
}

impl Conventions {
    /// For a version such as `2.11.0+cu128`.
    pub fn of_torch(version: &str) -> Conventions {
        let mut numbers = version.split('.').map_while(|number| number.parse::<u32>().ok());
        let release = numbers.next().zip(numbers.next());
        let is_before = |changed| release.is_some_and(|release| release < changed);
        Conventions {
            e4m3_overflows_to_nan: is_before((2, 13)),
            float8_casts_through_f32: is_before((2, 16)),
            e8m0_rounds_subnormals_up: is_before((2, 16)),
            solves_by_transpose: is_before((2, 11)),
            pools_last_nan: release.is_some(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_is_read_by_its_first_two_numbers() {
        let overflows = |version| Conventions::of_torch(version).e4m3_overflows_to_nan;
        assert_eq!(["2.9.1", "2.12.0+cu128", "2.13.0a0+git1", "3.0.0"].map(overflows), [true, true, false, false]);
        assert_eq!(["", "2", "x.y"].map(Conventions::of_torch), [Conventions::default(); 3]);
    }
}
