// The functions of `kernels/src/math`, operation for operation. This is included once for each precision, with REAL,
// its signed and unsigned integers BITS and WORD, FRACTION_BITS and BIAS defined. The host writes the constants.

#define OF(name) JOIN(JOIN(name, _), REAL)
#define BITS_OF(x) JOIN(REAL, _bits)(x)
#define FROM_BITS(bits) JOIN(REAL, _from_bits)(bits)
#define R(x) ((REAL)(x))
#define SIGN ((WORD)1 << (8 * sizeof(WORD) - 1))
#define FRACTION (((WORD)1 << FRACTION_BITS) - 1)
#define INF FROM_BITS(~SIGN & ~FRACTION)
#define NOT_A_NUMBER FROM_BITS(~SIGN)
// Adding it to a small number rounds that to an integer, which then stands in the low bits of the sum.
#define ROUNDER R((WORD)3 << (FRACTION_BITS - 1))

// A value, and what its rounding lost.
typedef struct {
    REAL high, low;
} OF(Pair);
#define Pair OF(Pair)

INLINE bool OF(is_negative)(REAL x) { return (BITS_OF(x) & SIGN) != 0; }
INLINE REAL OF(size)(REAL x) { return FROM_BITS(BITS_OF(x) & ~SIGN); }
INLINE REAL OF(with_sign)(REAL x, REAL sign) { return FROM_BITS((BITS_OF(x) & ~SIGN) | (BITS_OF(sign) & SIGN)); }
INLINE BITS OF(rounded_integer)(REAL x) { return (BITS)(BITS_OF(x) & FRACTION) - (BITS)(BITS_OF(ROUNDER) & FRACTION); }
INLINE REAL OF(power_of_two)(BITS exponent) { return FROM_BITS((WORD)(exponent + BIAS) << FRACTION_BITS); }
INLINE REAL OF(at_most)(REAL x, REAL limit) { return limit < x ? limit : x; }

INLINE REAL OF(least)(REAL a, REAL b) {
    return a < b ? a : b < a ? b : a == b ? FROM_BITS(BITS_OF(a) | BITS_OF(b)) : NOT_A_NUMBER;
}

INLINE REAL OF(greatest)(REAL a, REAL b) {
    return a > b ? a : b > a ? b : a == b ? FROM_BITS(BITS_OF(a) & BITS_OF(b)) : NOT_A_NUMBER;
}

INLINE Pair OF(exact_sum)(REAL a, REAL b) {
    REAL sum = a + b, from_b = sum - a;
    Pair pair = {sum, (a - (sum - from_b)) + (b - from_b)};
    return pair;
}

INLINE Pair OF(ordered_sum)(REAL large, REAL small) {
    REAL sum = large + small;
    Pair pair = {sum, small - (sum - large)};
    return pair;
}

INLINE Pair OF(exact_product)(REAL a, REAL b) {
    REAL product = a * b;
    Pair pair = {product, fma(a, b, -product)};
    return pair;
}

// Gives the small r, and sets n, for which x = n ln 2 + r.
INLINE REAL OF(reduce)(REAL x, BITS* n) {
    REAL shifted = fma(x, OF(LOG2_E), ROUNDER), whole = shifted - ROUNDER;
    *n = OF(rounded_integer)(shifted);
    return fma(whole, -OF(LN_2_1), fma(whole, -OF(LN_2_0), x));
}

INLINE REAL OF(exp_near_zero)(REAL r) { return fma(fma(OF(exp_series)(r), r, R(1)), r, R(1)); }

INLINE REAL OF(moderate_exp)(REAL x) {
    BITS n;
    REAL r = OF(reduce)(x, &n);
    return OF(exp_near_zero)(r) * OF(power_of_two)(n);
}

INLINE REAL OF(scale)(REAL x, BITS exponent) {
    BITS part = exponent >> 1;
    return x * OF(power_of_two)(part) * OF(power_of_two)(exponent - part);
}

INLINE REAL OF(exp)(REAL x) {
    if (x < OF(EXP_RANGE_0)) return R(0);
    BITS n;
    REAL r = OF(reduce)(OF(at_most)(x, OF(EXP_RANGE_1)), &n);
    return OF(scale)(OF(exp_near_zero)(r), n);
}

INLINE REAL OF(exp_of_pair)(REAL high, REAL low) {
    if (high < OF(EXP_RANGE_0)) return R(0);
    if (high > OF(EXP_RANGE_1)) return INF;
    BITS n;
    REAL r = OF(reduce)(high, &n);
    return OF(scale)(OF(exp_near_zero)(r + low), n);
}

INLINE REAL OF(expm1)(REAL x) {
    BITS n;
    REAL r = OF(reduce)(x < R(-40) ? R(-40) : OF(at_most)(x, OF(EXP_RANGE_1)), &n);
    REAL near_zero = fma(r * r, OF(exp_series)(r), r), half_power = OF(power_of_two)(n - 1);
    return OF(with_sign)(n == 0 ? near_zero : fma(half_power, near_zero, half_power - R(0.5f)) * R(2), x);
}

INLINE REAL OF(tanh)(REAL x) {
    REAL size = OF(at_most)(OF(size)(x), OF(SATURATED_TANH)), square = size * size;
    if (size < R(0.625f)) return OF(with_sign)(fma(size * square, OF(tanh_series)(square), size), x);
    return OF(with_sign)(R(1) - R(2) / (OF(moderate_exp)(size + size) + R(1)), x);
}

INLINE REAL OF(erf)(REAL x) {
    REAL size = OF(at_most)(OF(size)(x), OF(SATURATED_ERF));
    if (size < R(1)) return OF(with_sign)(fma(size, OF(erf_series)(size * size), size), x);
    return OF(with_sign)(R(1) - OF(moderate_exp)(OF(log_erfc_series)(size - R(1))), x);
}

// Gives f, and sets e, for which |x| = 2^e (1 + f).
INLINE REAL OF(decompose)(REAL x, REAL* e) {
    REAL size = OF(size)(x);
    bool subnormal = size < OF(power_of_two)(1 - BIAS);
    WORD above = BITS_OF(OF(size)(subnormal ? size * OF(power_of_two)(64) : size)) - BITS_OF(OF(SQRT_HALF));
    *e = FROM_BITS(BITS_OF(ROUNDER) + (WORD)((BITS)above >> FRACTION_BITS)) - (subnormal ? ROUNDER + R(64) : ROUNDER);
    return FROM_BITS(BITS_OF(OF(SQRT_HALF)) + (above & FRACTION)) - R(1);
}

INLINE REAL OF(corrected_log)(REAL x, REAL correction) {
    if (!(x > R(0))) return x == R(0) ? -INF : NOT_A_NUMBER;
    if (!(x < INF)) return x;
    REAL e, f = OF(decompose)(x, &e), s = f / (R(2) + f), square = s * s, half_f_squared = R(0.5f) * f * f;
    REAL series = fma(square, OF(log_series)(square), half_f_squared);
    REAL small = fma(s, series, fma(e, OF(LN_2_1), correction)) - half_f_squared;
    return fma(e, OF(LN_2_0), f + small);
}

INLINE REAL OF(log1p)(REAL x) {
    Pair sum = OF(ordered_sum)(x > R(1) ? x : R(1), x > R(1) ? R(1) : x);
    return sum.high == R(1) ? x : OF(corrected_log)(sum.high, sum.low / sum.high);
}

INLINE Pair OF(precise_log)(REAL x) {
    REAL e, f = OF(decompose)(x, &e);
    Pair divisor = OF(ordered_sum)(R(2), f);
    REAL s = f / divisor.high, s_low = fma(-s, divisor.low, fma(-s, divisor.high, f)) / divisor.high;

    Pair square = OF(exact_product)(s, s), cube = OF(exact_product)(square.high, s);
    Pair factor = OF(ordered_sum)(OF(TWO_THIRDS_0), square.high * OF(precise_log_series)(square.high));
    Pair tail = OF(exact_product)(cube.high, factor.high);
    REAL tail_low =
        fma(fma(square.low, s, cube.low), factor.high, fma(cube.high, factor.low + OF(TWO_THIRDS_1), tail.low));
    Pair series = OF(ordered_sum)(s + s, tail.high);
    REAL series_low = fma(s_low + s_low, fma(square.high, square.high, square.high) + R(1), series.low + tail_low);

    Pair octaves = OF(exact_product)(e, OF(LN_2_0)), sum = OF(exact_sum)(octaves.high, series.high);
    return OF(ordered_sum)(sum.high, sum.low + (fma(e, OF(LN_2_1), octaves.low) + series_low));
}

OUTLINE REAL OF(pow)(REAL x, REAL y) {
    if (y == R(0)) return R(1);
    REAL size = OF(size)(x);
    bool whole = trunc(y) == y, odd = whole && trunc(y * R(0.5f)) != y * R(0.5f);
    if (x < R(0) && size < INF && !whole) return NOT_A_NUMBER;
    Pair logarithm = OF(precise_log)(size);
    Pair product = OF(exact_product)(size == R(0) ? -INF : size < INF ? logarithm.high : size, y);
    REAL magnitude = size == R(1) ? R(1) : OF(exp_of_pair)(product.high, fma(logarithm.low, y, product.low));
    return odd ? OF(with_sign)(magnitude, x) : magnitude;
}

// Gives m, and sets e, for which a finite |x| = m 2^e.
INLINE u64 OF(integer_parts)(REAL x, i32* e) {
    u64 bits = BITS_OF(x) & ~SIGN, biased = bits >> FRACTION_BITS ? bits >> FRACTION_BITS : 1;
    *e = (i32)biased - BIAS - FRACTION_BITS;
    return bits - ((biased - 1) << FRACTION_BITS);
}

OUTLINE REAL OF(fmod)(REAL x, REAL y) {
    if (!(OF(size)(x) < INF && OF(size)(y) > R(0))) return NOT_A_NUMBER;
    if (OF(size)(x) < OF(size)(y)) return x;
    i32 exponent, unit;
    u64 divisor = OF(integer_parts)(y, &unit), rest = OF(integer_parts)(x, &exponent) % divisor;
    while (exponent > unit) {
        i32 shift = exponent - unit < leading_zeros(divisor) ? exponent - unit : leading_zeros(divisor);
        rest = (rest << shift) % divisor;
        exponent -= shift;
    }
    return OF(with_sign)(R((i64)rest) * OF(power_of_two)(unit / 2) * OF(power_of_two)(unit - unit / 2), x);
}

// Gives the pair, and sets the quadrant, for which |x| = quadrant pi/2 + pair.
INLINE Pair OF(reduce_moderate_angle)(REAL x, BITS* quadrant) {
    REAL shifted = fma(OF(size)(x), OF(TWO_OVER_PI), ROUNDER), n = shifted - ROUNDER;
    *quadrant = OF(rounded_integer)(shifted);
    Pair middle = OF(exact_product)(n, -OF(HALF_PI_1));
    Pair sum = OF(exact_sum)(fma(n, -OF(HALF_PI_0), OF(size)(x)), middle.high);
    return OF(ordered_sum)(sum.high, fma(n, -OF(HALF_PI_2), sum.low + middle.low));
}

INLINE Pair OF(reduce_huge_angle)(REAL x, BITS* quadrant) {
    i32 exponent;
    u64 significand = OF(integer_parts)(x, &exponent), words[3];
    u32 skipped = exponent + 126, shift = skipped % 64;
    for (u32 word = 0; word < 3; word++) {
        u32 at = skipped / 64 + word;
        words[word] = BITS_OF_TWO_OVER_PI[at] << shift | BITS_OF_TWO_OVER_PI[at + 1] >> 1 >> (63 - shift);
    }
    u64 middle = words[1] * significand, low = middle + high_product(words[2], significand);
    u64 high = words[0] * significand + high_product(words[1], significand) + (low < middle);
    *quadrant = (BITS)((high + ((u64)1 << 61)) >> 62);
    high = high << 2 | low >> 62;
    low <<= 2;
    bool negative = high >> 63;
    if (negative) {
        high = ~high + (low == 0);
        low = 0 - low;
    }
    // No float lies within 2^-62 quarter turns of a multiple of pi/2, so the high word is never 0.
    i32 zeros = leading_zeros(high | 1), digits = FRACTION_BITS + 1;
    high = high << zeros | low >> 1 >> (63 - zeros);
    low <<= zeros;
    REAL first = R((i64)(high >> (64 - digits))) * OF(power_of_two)(-zeros - digits);
    REAL second = R((i64)((high << digits | low >> (64 - digits)) >> (64 - digits))) * OF(power_of_two)(-zeros - 2 * digits);
    first = negative ? -first : first;
    second = negative ? -second : second;
    Pair product = OF(exact_product)(first, OF(HALF_PI_0));
    return OF(ordered_sum)(product.high, fma(second, OF(HALF_PI_0), fma(first, OF(HALF_PI_1), product.low)));
}

OUTLINE REAL OF(sine)(REAL x, bool cosine) {
    BITS quadrant;
    bool is_huge = OF(size)(x) > OF(HUGE_ANGLE) && OF(size)(x) < INF;
    Pair angle = is_huge ? OF(reduce_huge_angle)(x, &quadrant) : OF(reduce_moderate_angle)(x, &quadrant);
    REAL high = angle.high, low = angle.low, value;
    Pair square = OF(exact_product)(high, high);
    quadrant += cosine;
    if ((quadrant & 1) == 0) {
        value = high + fma(high * square.high, OF(sin_series)(square.high), fma(R(-0.5f) * square.high, low, low));
    } else {
        Pair head = OF(ordered_sum)(R(1), R(-0.5f) * square.high);
        REAL small = fma(-high, low, fma(R(-0.5f), square.low, head.low));
        value = head.high + fma(square.high * square.high, OF(cos_series)(square.high), small);
    }
    return ((quadrant & 2) != 0) != (!cosine && OF(is_negative)(x)) ? -value : value;
}

OUTLINE REAL OF(atan2)(REAL y, REAL x) {
    REAL rise = OF(size)(y), run = OF(size)(x);
    bool steep = rise > run;
    REAL slope = rise == run ? (rise == R(0) ? R(0) : R(1)) : (steep ? run : rise) / (steep ? rise : run);
    REAL square = slope * slope, angle = fma(slope * square, OF(atan_series)(square), slope);
    REAL quarters = steep ? R(1) : OF(is_negative)(x) ? R(2) : R(0);
    angle = steep != OF(is_negative)(x) ? -angle : angle;
    return OF(with_sign)(fma(quarters, OF(HALF_PI_0), fma(quarters, OF(HALF_PI_1), angle)), y);
}

// From here on a value is its bits, as in a register of a program.

OUTLINE u64 OF(unary)(u32 op, u64 operand) {
    REAL x = FROM_BITS(operand);
    switch (op) {
        case Unary_Neg: return operand ^ SIGN;
        case Unary_Abs: return operand & (WORD)~SIGN;
        case Unary_Sqrt: return BITS_OF(sqrt(x));
        case Unary_Floor: return BITS_OF(floor(x));
        case Unary_Ceil: return BITS_OF(ceil(x));
        case Unary_Trunc: return BITS_OF(trunc(x));
        case Unary_Round: return BITS_OF(rint(x));
        case Unary_Exp: return BITS_OF(OF(exp)(x));
        case Unary_Expm1: return BITS_OF(OF(expm1)(x));
        case Unary_Log: return BITS_OF(OF(corrected_log)(x, R(0)));
        case Unary_Log1p: return BITS_OF(OF(log1p)(x));
        case Unary_Tanh: return BITS_OF(OF(tanh)(x));
        case Unary_Erf: return BITS_OF(OF(erf)(x));
        default: return BITS_OF(OF(sine)(x, op == Unary_Cos));
    }
}

INLINE u64 OF(binary)(u32 op, u64 left, u64 right) {
    REAL a = FROM_BITS(left), b = FROM_BITS(right);
    switch (op) {
        case Binary_Add: return BITS_OF(a + b);
        case Binary_Sub: return BITS_OF(a - b);
        case Binary_Mul: return BITS_OF(a * b);
        case Binary_Div: return BITS_OF(a / b);
        case Binary_Rem: return BITS_OF(OF(fmod)(a, b));
        case Binary_Pow: return BITS_OF(OF(pow)(a, b));
        case Binary_Atan2: return BITS_OF(OF(atan2)(a, b));
        case Binary_Min: return BITS_OF(OF(least)(a, b));
        case Binary_Max: return BITS_OF(OF(greatest)(a, b));
        case Binary_Eq: return a == b;
        case Binary_Lt: return a < b;
        default: return a <= b;
    }
}

INLINE u64 OF(mul_add)(u64 a, u64 b, u64 c) { return BITS_OF(fma(FROM_BITS(a), FROM_BITS(b), FROM_BITS(c))); }

// C leaves the values that do not fit undefined.
INLINE u64 OF(to_integer)(u64 bits) {
    REAL x = FROM_BITS(bits), limit = OF(power_of_two)(63);
    return x >= limit ? SIGN_64 - 1 : x <= -limit ? SIGN_64 : x == x ? (u64)(i64)x : 0;
}

// Grows with the value. Both zeros have one key, and so have all NaNs, which is the greatest.
INLINE u64 OF(key)(u64 bits) {
    u64 size = bits & (WORD)~SIGN;
    return size > BITS_OF(INF) ? ~(u64)0 : bits & SIGN ? SIGN_64 - size : SIGN_64 + size;
}

#undef OF
#undef BITS_OF
#undef FROM_BITS
#undef R
#undef SIGN
#undef FRACTION
#undef INF
#undef NOT_A_NUMBER
#undef ROUNDER
#undef Pair
