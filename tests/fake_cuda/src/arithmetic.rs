//! What the rarer arithmetic instructions compute. Floating-point forms that are not exact are left out on purpose.

pub type Formula = fn([u64; 4]) -> u64;

pub fn single(bits: u64) -> f32 {
    f32::from_bits(bits as u32)
}

pub fn double(bits: u64) -> f64 {
    f64::from_bits(bits)
}

pub fn of_single(value: f32) -> u64 {
    if value.is_nan() { 0x7fff_ffff } else { value.to_bits().into() }
}

pub fn of_double(value: f64) -> u64 {
    if value.is_nan() { u64::MAX >> 1 } else { value.to_bits() }
}

/// The bits of a field, whose start and length are taken from their lowest bytes.
fn field(start: u64, length: u64) -> u64 {
    let ones = !u64::MAX.unbounded_shl(u32::from(length as u8));
    ones.unbounded_shl(u32::from(start as u8))
}

/// Each of four digits picks a byte, or with its top bit that byte's sign.
fn permuted(bytes: u64, digits: u64) -> u64 {
    let pick =
        |digit: u64| (bytes.to_le_bytes()[digit as usize & 7].cast_signed() >> (7 * (digit >> 3 & 1))).cast_unsigned();
    u32::from_le_bytes([0, 4, 8, 12].map(|place| pick(digits >> place))).into()
}

macro_rules! integer {
    ($name:expr, $type:ty) => {
        match $name {
            // Division by zero has no defined result, and does not trap.
            "div" => |[a, b, ..]| if b as $type == 0 { u64::MAX } else { (a as $type).wrapping_div(b as $type) as u64 },
            "rem" => |[a, b, ..]| if b as $type == 0 { u64::MAX } else { (a as $type).wrapping_rem(b as $type) as u64 },
            "min" => |[a, b, ..]| (a as $type).min(b as $type) as u64,
            "max" => |[a, b, ..]| (a as $type).max(b as $type) as u64,
            "shr" => |[a, b, ..]| (a as $type).unbounded_shr(b as u32) as u64,
            "abs" => |[a, ..]| (a as $type as i64).unsigned_abs(),
            "neg" => |[a, ..]| a.wrapping_neg(),
            "mad.lo" => |[a, b, c, _]| a.wrapping_mul(b).wrapping_add(c),
            "mul.wide" => |[a, b, ..]| (a as $type as u64).wrapping_mul(b as $type as u64),
            "mul.hi" => |[a, b, ..]| ((a as $type as i128).wrapping_mul(b as $type as i128) >> <$type>::BITS) as u64,
            "cvt.rn.f32" => |[a, ..]| of_single(a as $type as f32),
            "cvt.rn.f64" => |[a, ..]| of_double(a as $type as f64),
            _ => return None,
        }
    };
}

macro_rules! float {
    ($name:expr, $type:literal, $read:ident, $write:ident) => {
        match $name {
            "add.rn" => |[a, b, ..]| $write($read(a) + $read(b)),
            "sub.rn" => |[a, b, ..]| $write($read(a) - $read(b)),
            "mul.rn" => |[a, b, ..]| $write($read(a) * $read(b)),
            "div.rn" => |[a, b, ..]| $write($read(a) / $read(b)),
            "rcp.rn" => |[a, ..]| $write(1.0 / $read(a)),
            "sqrt.rn" => |[a, ..]| $write($read(a).sqrt()),
            "neg" => |[a, ..]| $write(-$read(a)),
            "abs" => |[a, ..]| $write($read(a).abs()),
            // Equal operands differ at most in the sign of a zero, and -0 is the smaller.
            "min" => |[a, b, ..]| if $read(a) == $read(b) { a | b } else { $write($read(a).min($read(b))) },
            "max" => |[a, b, ..]| if $read(a) == $read(b) { a & b } else { $write($read(a).max($read(b))) },
            concat!("cvt.rmi.", $type) => |[a, ..]| $write($read(a).floor()),
            concat!("cvt.rpi.", $type) => |[a, ..]| $write($read(a).ceil()),
            concat!("cvt.rzi.", $type) => |[a, ..]| $write($read(a).trunc()),
            concat!("cvt.rni.", $type) => |[a, ..]| $write($read(a).round_ties_even()),
            // Unlike Rust, PTX does not take NaN to 0 here.
            "cvt.rzi.s64" => |[a, ..]| if $read(a).is_nan() { 1 << 63 } else { $read(a) as i64 as u64 },
            _ => return None,
        }
    };
}

pub fn formula(opcode: &str) -> Option<Formula> {
    Some(match opcode.rsplit_once('.')? {
        ("cvt.f64", "f32") => |[a, ..]| of_double(single(a).into()),
        ("cvt.rn.f32", "f64") => |[a, ..]| of_single(double(a) as f32),
        ("cvt.f32", "f16") => |[a, ..]| of_single(half::f16::from_bits(a as u16).into()),
        ("cvt.rzi.u32", "f32") => |[a, ..]| (single(a) as u32).into(),
        ("set.neu.f32", "f32") => |[a, b, ..]| of_single(f32::from(single(a) != single(b))),
        ("prmt", "b32") => |[a, b, c, _]| permuted(b << 32 | u64::from(a as u32), c),
        ("bfe", "s64") => |[a, b, c, _]| {
            let spare = 64 - u32::from(c as u8).min(64 - u32::from(b as u8).min(63));
            (a.cast_signed().unbounded_shr(u32::from(b as u8)).unbounded_shl(spare).unbounded_shr(spare))
                .cast_unsigned()
        },
        ("clz", "b32") => |[a, ..]| (a as u32).leading_zeros().into(),
        ("clz", "b64") => |[a, ..]| a.leading_zeros().into(),
        ("bfe", "u32") => |[a, b, c, _]| (u64::from(a as u32) & field(b, c)).unbounded_shr(u32::from(b as u8)),
        ("bfe", "u64") => |[a, b, c, _]| (a & field(b, c)).unbounded_shr(u32::from(b as u8)),
        ("bfi", "b32" | "b64") => |[a, b, c, d]| a.unbounded_shl(u32::from(c as u8)) & field(c, d) | b & !field(c, d),
        (name, "u16") => integer!(name, u16),
        (name, "s16") => integer!(name, i16),
        (name, "u32") => integer!(name, u32),
        (name, "s32") => integer!(name, i32),
        (name, "u64") => integer!(name, u64),
        (name, "s64") => integer!(name, i64),
        (name, "f32") => float!(name, "f32", single, of_single),
        (name, "f64") => float!(name, "f64", double, of_double),
        _ => return None,
    })
}
