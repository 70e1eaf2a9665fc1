// A value is 64 bits with a class beside it: 0 or 1, an integer, or the bits of a float.

#if HAS_F64
#define BY_CLASS(kind, of_integer, name, ...) \
    ((kind) == Class_F32 ? name##_f32(__VA_ARGS__) : (kind) == Class_F64 ? name##_f64(__VA_ARGS__) : (of_integer))
#else
#define BY_CLASS(kind, of_integer, name, ...) ((kind) == Class_F32 ? name##_f32(__VA_ARGS__) : (of_integer))
#endif

INLINE u32 class_of(u32 dtype) {
    bool is_f32 = dtype == DType_F32 || dtype == DType_F16 || dtype == DType_BF16;
    return is_f32 ? Class_F32 : dtype == DType_F64 ? Class_F64 : dtype == DType_Bool ? Class_Bool : Class_I64;
}

INLINE u32 widen_f16(u32 bits) {
    u32 sign = (bits & 0x8000) << 16, size = bits & 0x7fff;
    if (size >= 0x7c00) return sign | 0x7f800000 | size << 13;
    return sign | (size < 0x400 ? f32_bits((f32)size * f32_from_bits(0x33800000)) : (size << 13) + 0x38000000);
}

// Halves go to the even neighbour.
INLINE u32 shift_rounding(u32 bits, u32 shift) { return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift; }

INLINE u32 narrow_f16(u32 bits) {
    u32 sign = bits >> 16 & 0x8000, size = bits & 0x7fffffff;
    if (size > 0x7f800000) return 0x7e00;
    if (size >= 0x47800000) return sign | 0x7c00;
    if (size >= 0x38800000) return sign | shift_rounding(size - 0x38000000, 13);
    return size < 0x33000000 ? sign : sign | shift_rounding((size & 0x7fffff) | 0x800000, 126 - (size >> 23));
}

INLINE u32 narrow_bf16(u32 bits) { return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : shift_rounding(bits, 16); }

INLINE u64 load(u32 dtype, Bytes at) {
    switch (dtype) {
        case DType_F32: return *(GLOBAL u32*)at;
        case DType_F16: return widen_f16(*(GLOBAL u16*)at);
        case DType_BF16: return (u32) * (GLOBAL u16*)at << 16;
        case DType_Bool: return *at != 0;
        case DType_U8: return *at;
        case DType_I8: return (i64) * (GLOBAL i8*)at;
        case DType_I16: return (i64) * (GLOBAL i16*)at;
        case DType_I32: return (i64) * (GLOBAL i32*)at;
        default: return *(GLOBAL u64*)at;
    }
}

INLINE u64 cast(u64 value, u32 from, u32 to) {
    if (from == to) return value;
    switch (to) {
        case Class_Bool: return (from == Class_F32 ? value << 33 : from == Class_F64 ? value << 1 : value) != 0;
        case Class_I64: return BY_CLASS(from, value, to_integer, value);
#if HAS_F64
        case Class_F64: return f64_bits(from == Class_F32 ? (f64)f32_from_bits(value) : (f64)(i64)value);
        default: return f32_bits(from == Class_F64 ? (f32)f64_from_bits(value) : (f32)(i64)value);
#else
        default: return f32_bits((f32)(i64)value);
#endif
    }
}

INLINE void store(u32 dtype, Bytes at, u64 value, u32 kind) {
    value = cast(value, kind, class_of(dtype));
    switch (dtype) {
        case DType_F32:
        case DType_I32: *(GLOBAL u32*)at = (u32)value; break;
        case DType_F16: *(GLOBAL u16*)at = (u16)narrow_f16((u32)value); break;
        case DType_BF16: *(GLOBAL u16*)at = (u16)narrow_bf16((u32)value); break;
        case DType_I16: *(GLOBAL u16*)at = (u16)value; break;
        case DType_F64:
        case DType_I64: *(GLOBAL u64*)at = value; break;
        default: *at = (u8)value;
    }
}

INLINE u64 integer_pow(u64 base, u64 exponent) {
    bool is_negative = (i64)exponent < 0;
    if (is_negative && base != 1 && base != ~(u64)0) return 0;
    u64 power = 1;
    for (u64 rest = is_negative ? 0 - exponent : exponent; rest != 0; rest >>= 1) {
        if (rest & 1) power *= base;
        base *= base;
    }
    return power;
}

INLINE u64 integer_binary(u32 op, u64 a, u64 b) {
    switch (op) {
        case Binary_Add: return a + b;
        case Binary_Sub: return a - b;
        case Binary_Mul: return a * b;
        case Binary_Div: return b == 0 ? 0 : b == ~(u64)0 ? 0 - a : (u64)((i64)a / (i64)b);
        case Binary_Rem: return b == 0 || b == ~(u64)0 ? 0 : (u64)((i64)a % (i64)b);
        case Binary_Pow: return integer_pow(a, b);
        case Binary_Min: return (i64)a < (i64)b ? a : b;
        case Binary_Max: return (i64)a > (i64)b ? a : b;
        case Binary_And: return a & b;
        case Binary_Or: return a | b;
        case Binary_Xor: return a ^ b;
        case Binary_Eq: return a == b;
        case Binary_Lt: return (i64)a < (i64)b;
        default: return (i64)a <= (i64)b;
    }
}

INLINE u64 integer_unary(u32 op, u32 kind, u64 x) {
    if (op == Unary_Not) return kind == Class_Bool ? x ^ 1 : ~x;
    return op == Unary_Neg || (i64)x < 0 ? 0 - x : x;
}

INLINE u64 binary(u32 op, u32 kind, u64 a, u64 b) { return BY_CLASS(kind, integer_binary(op, a, b), binary, op, a, b); }

// Orders values as a sort does.
INLINE u64 key(u32 kind, u64 value) { return BY_CLASS(kind, value ^ SIGN_64, key, value); }
