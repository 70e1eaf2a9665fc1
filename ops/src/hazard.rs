//! How an op can go non-finite beyond plain overflow, and what helps.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Hazard {
    /// By their parameters. A reciprocal has no numerator.
    Divides {
        numerator: Option<&'static str>,
        divisor: &'static str,
    },
    /// The result is NaN where the parameter lies outside `low` to `high`, and infinite at the poles.
    Domain {
        parameter: &'static str,
        low: f64,
        high: f64,
        poles: &'static [f64],
    },
    Power,
    /// It normalises along a dimension, so it needs a finite entry in each row.
    Softmax,
    Product,
    /// It divides by a count of its inputs.
    Averages,
    /// It divides by one less than that count.
    AveragesDeviations,
    /// It divides by a count of the inputs that are not NaN.
    AveragesNumbers,
    /// It divides by a count of the targets that are not ignored.
    AveragesTargets,
    /// It divides by a spread or a length.
    Normalises,
    Exponential,
    Solves,
    Aligns,
}

impl Hazard {
    /// Whether single finite values set it off.
    pub fn is_singularity(self) -> bool {
        matches!(self, Hazard::Divides { .. } | Hazard::Domain { .. } | Hazard::Power)
    }

    /// Whether an input with this range may meet the singularity.
    pub fn may_strike(self, is_divisor: bool, min: f64, max: f64, has_zeros: bool) -> bool {
        match self {
            Hazard::Divides { .. } => is_divisor && has_zeros,
            Hazard::Domain { low, high, poles, .. } => {
                min < low || max > high || poles.iter().any(|&pole| min <= pole && pole <= max)
            }
            Hazard::Power => min < 0.0,
            _ => false,
        }
    }
}

/// The debugger puts these into words for the framework of a trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Remedy {
    ClampDivisor,
    AddToDivisor,
    ClampBeforeReciprocal,
    ClampBeforeLog,
    ClampLogArgument,
    GiveProbabilities,
    ClampAboveMinusOne,
    ClampBeforeRoot,
    AddBeforeRoot,
    ClampCosine,
    ClampInsideOne,
    ClampAboveOne,
    ClampProbability,
    KeepPositive,
    ClampBase,
    UnmaskOnePosition,
    FillMask,
    SkipEmptyTerm,
    DropSamplesWithoutTarget,
    RaiseEpsilon,
    InitialiseRows,
    StayInLogSpace,
    AddToDiagonal,
    DropLongTargets,
}

impl Remedy {
    /// Whether it changes the op's own line, by keeping a value away from where the op fails.
    pub fn is_a_clamp(self) -> bool {
        use Remedy::*;
        let of_divisors = matches!(self, ClampDivisor | AddToDivisor | ClampBeforeReciprocal);
        let of_logs = matches!(self, ClampBeforeLog | ClampLogArgument | ClampAboveMinusOne | ClampProbability);
        let of_roots = matches!(self, ClampBeforeRoot | AddBeforeRoot | ClampBase | KeepPositive);
        of_divisors || of_logs || of_roots || matches!(self, ClampCosine | ClampInsideOne | ClampAboveOne)
    }
}

/// What a derivative does that can go wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Derivative {
    DividesByResult,
    CubesResult,
    LowersExponent,
    DividesByInput,
    DividesByDivisor,
    InfiniteAtOne,
    DividesByRadius,
    DividesByNorm,
    DividesByDeviation,
    DividesByFactors,
    SubtractsResult,
    DividesByEigengaps,
}
