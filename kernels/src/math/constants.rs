/// The constants of one precision. An array is a sum, the greatest part first. A slice is a polynomial, the constant
/// term first.
#[allow(missing_docs)]
pub struct Table<T: 'static> {
    pub log2_e: T,
    pub ln_2: [T; 2],
    pub sqrt_half: T,
    pub two_thirds: [T; 2],
    pub two_over_pi: T,
    pub half_pi: [T; 3],
    /// Not a sum: `exp` is 0 at the first and infinite at the second.
    pub exp_range: [T; 2],
    /// From here `tanh` rounds to 1.
    pub saturated_tanh: T,
    /// From here `erf` rounds to 1.
    pub saturated_erf: T,
    /// Up to here `half_pi` is precise enough to reduce an angle.
    pub huge_angle: T,
    /// `(exp(r) - 1 - r) / r²` in `r`.
    pub exp: &'static [T],
    /// `2 (atanh(s) - s) / s³` in `s²`.
    pub log: &'static [T],
    /// `2 (atanh(s) - s - s³/3) / s⁵` in `s²`.
    pub precise_log: &'static [T],
    /// `(tanh(x) - x) / x³` in `x²`.
    pub tanh: &'static [T],
    /// `erf(x) / x - 1` in `x²`.
    pub erf: &'static [T],
    /// `log(erfc(x))` in `x - 1`.
    pub log_erfc: &'static [T],
    /// `(sin(x) - x) / x³` in `x²`.
    pub sin: &'static [T],
    /// `(cos(x) - 1 + x²/2) / x⁴` in `x²`.
    pub cos: &'static [T],
    /// `(atan(x) - x) / x³` in `x²`.
    pub atan: &'static [T],
}
