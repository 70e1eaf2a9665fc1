//! The kernels' source, with the constants that the host and the CPU's functions share with it.

use crate::batch::{CUDA_BATCHES, MOST_ITEM_WORDS, OPENCL_BATCH};
use crate::driver::{GROUP, MOST_BUFFERS};
use crate::fold::Flag;
use crate::job::{MOST_DIMS, MOST_SETTINGS};
use crate::program::{REGISTERS, Step};
use crate::report::{Bins, REPORT_WORDS, TICKET_FACTOR};
use gradtape_kernels::{Binary, Class, DType, F32_TABLE, F64_TABLE, TWO_OVER_PI, Table, Unary};

/// Defines `Enum_Variant` as each variant's number.
macro_rules! numbered {
    ($enum:ident: $($variant:ident)*) => {
        [$(format!("#define {}_{} {}\n", stringify!($enum), stringify!($variant), $enum::$variant as u32)),*].concat()
    };
}

fn constants(has_f64: bool) -> String {
    let Bins { ordinary_exponent, scale_exponent, squares_exponent } = Bins::of(has_f64);
    let real = DType::ALL.into_iter().filter(|dtype| !dtype.is_complex());
    let numbers = [
        ("HAS_F64", u64::from(has_f64)),
        ("GROUP", GROUP),
        ("MOST_BUFFERS", MOST_BUFFERS as u64),
        ("MOST_DIMS", MOST_DIMS as u64),
        ("MOST_SETTINGS", MOST_SETTINGS as u64),
        ("REGISTERS", REGISTERS as u64),
        ("REPORT_WORDS", REPORT_WORDS as u64),
        ("MOST_POSITIONS", gradtape_kernels::MOST_POSITIONS as u64),
        ("MOST_INPUTS", gradtape_kernels::MOST_INSPECTED_INPUTS as u64),
        ("ORDINARY_EXPONENT", ordinary_exponent as u64),
        ("SCALE_EXPONENT", scale_exponent as u64),
        ("SQUARES_EXPONENT", squares_exponent as u64),
        ("MOST_ITEM_WORDS", MOST_ITEM_WORDS as u64),
    ];
    let words = [
        ("TICKET_FACTOR", TICKET_FACTOR),
        ("FLOATS", real.clone().map(|dtype| u64::from(dtype.is_float()) << dtype as u32).sum()),
        ("LOG_SIZES", real.map(|dtype| u64::from(dtype.size_bytes().ilog2()) << (2 * dtype as u32)).sum()),
    ];
    [
        words.map(|(name, value)| format!("#define {name} {value:#x}u\n")).concat(),
        numbers.map(|(name, value)| format!("#define {name} {value}\n")).concat(),
        DType::ALL.map(|dtype| format!("#define DType_{dtype:?} {}\n", dtype as u32)).concat(),
        numbered!(Class: Bool I64 F32 F64),
        numbered!(Unary: Neg Abs Not Sqrt Floor Ceil Trunc Round Exp Expm1 Log Log1p Tanh Erf Sin Cos),
        numbered!(Binary: Add Sub Mul Div Rem Pow Atan2 Min Max And Or Xor Eq Lt Le),
        numbered!(Step: Constant Count Load Store Random Cast Unary Binary MulAdd Select),
        numbered!(Flag: Across HasPositions ByPosition StoresValues),
    ]
    .concat()
}

/// Each number as its bits, and each polynomial as a function by Horner's rule.
fn table<T: Copy>(real: &str, table: Table<T>, bits: fn(T) -> String) -> String {
    let literal = |value: T| format!("{real}_from_bits({})", bits(value));
    let singles = [
        ("LOG2_E", table.log2_e),
        ("SQRT_HALF", table.sqrt_half),
        ("TWO_OVER_PI", table.two_over_pi),
        ("SATURATED_TANH", table.saturated_tanh),
        ("SATURATED_ERF", table.saturated_erf),
        ("HUGE_ANGLE", table.huge_angle),
    ];
    let mut text = singles.map(|(name, value)| format!("#define {name}_{real} {}\n", literal(value))).concat();
    let lists = [
        ("LN_2", &table.ln_2[..]),
        ("TWO_THIRDS", &table.two_thirds),
        ("HALF_PI", &table.half_pi),
        ("EXP_RANGE", &table.exp_range),
    ];
    for (name, parts) in lists {
        text.extend(
            parts.iter().enumerate().map(|(at, &part)| format!("#define {name}_{at}_{real} {}\n", literal(part))),
        );
    }
    let polynomials = [
        ("exp", table.exp),
        ("log", table.log),
        ("precise_log", table.precise_log),
        ("tanh", table.tanh),
        ("erf", table.erf),
        ("log_erfc", table.log_erfc),
        ("sin", table.sin),
        ("cos", table.cos),
        ("atan", table.atan),
    ];
    for (name, coefficients) in polynomials {
        let sum =
            coefficients.iter().rev().map(|&term| literal(term)).reduce(|sum, term| format!("fma({sum}, x, {term})"));
        text += &format!("INLINE {real} {name}_series_{real}({real} x) {{ return {}; }}\n", sum.unwrap_or_default());
    }
    text
}

/// A file of the source, with macros that hold for it alone.
fn instance(macros: &[(&str, &str)], file: &str) -> String {
    let defined = macros.iter().map(|(name, value)| format!("#define {name} {value}\n"));
    defined.chain([file.to_owned()]).chain(macros.iter().map(|(name, _)| format!("#undef {name}\n"))).collect()
}

fn with_f64(has_f64: bool, text: String) -> String {
    if has_f64 { text } else { String::new() }
}

/// What every kernel builds on.
fn prelude(has_f64: bool) -> String {
    let math = |values: [&str; 5]| {
        let macros: Vec<_> = ["REAL", "BITS", "WORD", "FRACTION_BITS", "BIAS"].into_iter().zip(values).collect();
        instance(&macros, include_str!("../source/math.h"))
    };
    let two_over_pi = TWO_OVER_PI.map(|word| format!("{word:#x}u")).join(", ");
    [
        constants(has_f64),
        include_str!("../source/dialect.h").to_owned(),
        format!("TABLE u64 BITS_OF_TWO_OVER_PI[] = {{{two_over_pi}}};\n"),
        table("f32", F32_TABLE, |value| format!("{:#x}u", value.to_bits())),
        math(["f32", "i32", "u32", "23", "127"]),
        with_f64(has_f64, table("f64", F64_TABLE, |value| format!("{:#x}u", value.to_bits()))),
        with_f64(has_f64, math(["f64", "i64", "u64", "52", "1023"])),
        include_str!("../source/values.h").to_owned(),
    ]
    .concat()
}

fn primitives(has_f64: bool) -> String {
    let product = |values: [&str; 4]| {
        let macros: Vec<_> = ["NAME", "REAL", "CLASS", "QUADS"].into_iter().zip(values).collect();
        instance(&macros, include_str!("../source/matmul.c"))
    };
    [
        include_str!("../source/job.h"),
        include_str!("../source/map.c"),
        include_str!("../source/lines.c"),
        include_str!("../source/product.h"),
        &product(["small_product", "f32", "Class_F32", "1"]),
        &product(["large_product", "f32", "Class_F32", "2"]),
        &with_f64(has_f64, product(["double_product", "f64", "Class_F64", "1"])),
    ]
    .concat()
}

/// With a kernel of each name, for batches of so many words.
fn measuring(kernels: &[(&str, usize)]) -> String {
    let kernel = |&(name, words): &(&str, usize)| {
        instance(&[("NAME", name), ("BATCH_WORDS", &words.to_string())], include_str!("../source/measure.c"))
    };
    [
        include_str!("../source/measure_dialect.h"),
        include_str!("../source/batch.h"),
        include_str!("../source/tally.c"),
        include_str!("../source/inspect.c"),
        &kernels.iter().map(kernel).collect::<String>(),
    ]
    .concat()
}

/// Git may check the files out with either line end.
fn joined(parts: &[String]) -> String {
    parts.concat().replace('\r', "")
}

pub fn opencl_source(has_f64: bool) -> String {
    joined(&[prelude(has_f64), primitives(has_f64), measuring(&[OPENCL_BATCH])])
}

/// The source of each PTX file. Measuring has its own, since a recording loads no other.
pub fn cuda_sources() -> [(&'static str, String); 2] {
    [("kernels.ptx", primitives(true)), ("measure.ptx", measuring(&CUDA_BATCHES))]
        .map(|(file, kernels)| (file, joined(&[prelude(true), kernels])))
}
