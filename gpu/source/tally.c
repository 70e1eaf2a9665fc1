// A thread's statistics and digest of its share of a tensor. `report.rs` turns a tally into statistics.

#if HAS_F64
typedef f64 Wide;
#define wide_bits f64_bits
#define wide_from_bits f64_from_bits
#define wide_power_of_two power_of_two_f64
#else
typedef f32 Wide;
#define wide_bits f32_bits
#define wide_from_bits f32_from_bits
#define wide_power_of_two power_of_two_f32
#endif

// NaN, Inf and -Inf.
enum { KINDS = 3 };
// `FIRSTS` are the first position of each kind. Huge values are summed apart, and so are the squares of tiny ones, each
// scaled to fit.
enum { COUNTS, ZEROS = KINDS, DIGEST, GREATEST, LEAST, FIRSTS, SUM = FIRSTS + KINDS, HUGE_SUM };
enum { TINY_SQUARES = HUGE_SUM + 1, SQUARES, HUGE_SQUARES, FIELDS };

// Each thread has a column of the group's shared memory, so the rare fields take no registers.
#define FIELD(field) tally[(field) * GROUP]

// A run is what a thread reads at a time: this many vectors, or elements, that lie a group's width apart.
enum { RUN = 4 };

INLINE u64 empty_field(u32 field) { return field >= LEAST && field < SUM ? ~(u64)0 : 0; }

INLINE u64 merged_field(u32 field, u64 a, u64 b) {
    if (field >= SUM) return wide_bits(wide_from_bits(a) + wide_from_bits(b));
    return field >= LEAST ? (a < b ? a : b) : field == GREATEST ? (a > b ? a : b) : a + b;
}

INLINE void merge_into(LOCAL u64* tally, u32 field, u64 value) { FIELD(field) = merged_field(field, FIELD(field), value); }

#define KEY_FACTOR 0x9E3779B1u

INLINE u32 digest_key(u64 position) { return ((u32)position + 1) * KEY_FACTOR + (u32)(position >> 32) * 0x7FEB352Du; }

INLINE u64 digest_term(u32 word, u32 key, bool is_narrow) {
    u32 x = word ^ key;
    x = (x ^ (is_narrow ? key : x) >> 16) * 0x85EBCA6Bu;
    x = (x ^ x >> 13) * 0xC2B2AE35u;
    return (u64)(x ^ x >> 16) * (key | 0x80000001u);
}

// What the digest takes any NaN for.
INLINE u64 plain_nan(u32 dtype) {
    switch (dtype) {
        case DType_F64: return (u64)0x7ff8 << 48;
        case DType_F32: return 0x7fc00000;
        case DType_BF16: return 0x7fc0;
        case DType_F16: return 0x7e00;
        case DType_F8E4M3Fn:
        case DType_F8E5M2: return 0x7f;
        case DType_F8E8M0Fnu: return 0xff;
        default: return 0x80;
    }
}

// Any value of any dtype. `number` counts the elements in the order of memory.
INLINE void tally_element(LOCAL const Tensor* tensor, Bytes memory, u64 number, LOCAL u64* tally) {
    u32 dtype = dtype_of(tensor), bytes = bytes_of(dtype), rank = rank_of(tensor);
    u64 position = rank ? 0 : number, address = tensor->address + position * bytes;
#pragma unroll 1
    for (u32 at = 0; at < rank; at++) {
        Dim dim = dims_of(tensor)[at];
        u64 rest = (number | dim.size) >> 32 ? number / dim.size : divided((u32)number, dim);
        address += (number - rest * dim.size) * dim.stride;
        position += (number - rest * dim.size) * dim.distance;
        number = rest;
    }
    u64 stored = stored_at(bytes, memory + address), bits = widened(dtype, stored), order;
    Wide value;
    if (!is_float(dtype)) {
        value = dtype == DType_U64 ? (Wide)bits : (Wide)(i64)bits;
        order = dtype == DType_U64 ? bits : bits ^ SIGN_64;
#if HAS_F64
    } else if (dtype == DType_F64) {
        value = f64_from_bits(bits);
        order = key_f64(bits);
#endif
    } else {
        value = (Wide)f32_from_bits(bits);
        order = key_f32(bits);
    }
    Wide size = value < 0 ? -value : value;
    if (size - size != 0) {
        u32 kind = value != value ? 0 : value > 0 ? 1 : 2;
        stored = kind == 0 ? plain_nan(dtype) : stored;
        FIELD(COUNTS + kind)++;
        FIELD(FIRSTS + kind) = merged_field(FIRSTS, FIELD(FIRSTS + kind), position);
    } else {
        bool is_huge = size > wide_power_of_two(ORDINARY_EXPONENT), is_tiny = size < wide_power_of_two(-ORDINARY_EXPONENT);
        Wide scaled = value * wide_power_of_two(is_huge ? -SCALE_EXPONENT : is_tiny ? SCALE_EXPONENT : 0);
        u32 sum = is_huge ? HUGE_SUM : SUM, squares = is_huge ? HUGE_SQUARES : is_tiny ? TINY_SQUARES : SQUARES;
        FIELD(sum) = wide_bits(wide_from_bits(FIELD(sum)) + (is_huge ? scaled : value));
        FIELD(squares) = wide_bits(fma(scaled, scaled, wide_from_bits(FIELD(squares))));
        FIELD(ZEROS) += size == 0;
        merge_into(tally, LEAST, order);
        merge_into(tally, GREATEST, order);
    }
    u64 digest = digest_term((u32)stored, digest_key(bytes < 8 ? position : 2 * position), false);
    FIELD(DIGEST) += bytes < 8 ? digest : digest + digest_term((u32)(stored >> 32), digest_key(2 * position + 1), false);
}

// The value of a byte of this dtype.
INLINE f32 byte_value(u32 dtype, u32 byte) {
    u64 bits = widened(dtype, byte);
    return is_float(dtype) ? f32_from_bits(bits) : (f32)(i32)bits;
}

// Reads runs of vectors from the one that begins at `first`, and sums each in f32. It stops at a run whose squares were
// not finite or too small for that, which it leaves out and returns. `format` is a constant: F32, BF16, F16, or U8 for
// any byte, whose values are in the table.
INLINE u64 tally_vectors(const u32 format, LOCAL const Tensor* tensor, Bytes memory, u64 first, u64 stride,
                         LOCAL const f32* table, LOCAL u64* tally) {
    const u32 bytes = format == DType_F32 ? 4 : format == DType_U8 ? 1 : 2, width = 16 / bytes;
    u32 rank = rank_of(tensor), key_step = (rank ? (u32)dims_of(tensor)->distance : 1) * KEY_FACTOR;
    u64 vectors = elements_of(tensor) / width, all_zeros = 0, all_digest = 0;
    f32 infinity = f32_from_bits(0x7f800000), all_least = infinity, all_greatest = -infinity;
    Wide all_sum = 0, all_squares = 0;
    memory += tensor->address;
#pragma unroll 1
    for (; first < vectors; first += stride) {
        u32 count = vectors - first > (RUN - 1) * GROUP ? RUN : ((u32)(vectors - first) + GROUP - 1) / GROUP, keys[RUN];
        Vector loaded[RUN];
        if (rank == 0) {
#pragma unroll
            for (u32 at = 0; at < RUN; at++) {
                keys[at] = digest_key((first + at * GROUP) * width);
                if (at < count) loaded[at] = ((GLOBAL const Vector*)memory)[first + at * GROUP];
            }
        } else {
            u32 numbers[RUN];
            u64 offsets[RUN];
#pragma unroll
            for (u32 at = 0; at < RUN; at++) {
                numbers[at] = ((u32)first + at * GROUP) * width;
                keys[at] = KEY_FACTOR;
                offsets[at] = 0;
            }
#pragma unroll 1
            for (u32 number = 0; number < rank; number++) {
                Dim dim = dims_of(tensor)[number];
#pragma unroll
                for (u32 at = 0; at < RUN; at++) {
                    u32 rest = divided(numbers[at], dim), steps = numbers[at] - rest * (u32)dim.size;
                    offsets[at] += (u64)steps * (u32)dim.stride;
                    keys[at] += steps * ((u32)dim.distance * KEY_FACTOR);
                    numbers[at] = rest;
                }
            }
#pragma unroll
            for (u32 at = 0; at < RUN; at++) {
                if (at < count) loaded[at] = *(GLOBAL const Vector*)(memory + offsets[at]);
            }
        }
        f32 least = all_least, greatest = all_greatest, sum = 0, squares = 0, nonzeros = 0;
        u64 digest = all_digest;
#pragma unroll
        for (u32 at = 0; at < RUN; at++) {
            if (at > 0 && at >= count) break;
            u32 words[4] = {loaded[at].x, loaded[at].y, loaded[at].z, loaded[at].w};
#pragma unroll
            for (u32 lane = 0; lane < width; lane++) {
                u32 word = words[lane * bytes / 4], shift = lane * bytes % 4 * 8;
                u32 stored = bytes == 4 ? word : word >> shift & (bytes == 2 ? 0xffff : 0xff);
                f32 value = format == DType_U8    ? table[stored]
                            : format == DType_F16 ? f16_value(stored)
                                                  : f32_from_bits(format == DType_F32 ? word : shift ? word & 0xffff0000u : word << 16);
                least = fmin(least, value);
                greatest = fmax(greatest, value);
                sum += value;
                squares = fma(value, value, squares);
                nonzeros += one_unless_zero(value);
                digest += digest_term(stored, keys[at] + lane * key_step, bytes < 4);
            }
        }
        bool fits = squares < power_of_two_f32(SQUARES_EXPONENT) && squares > power_of_two_f32(-SQUARES_EXPONENT);
        if (!fits && nonzeros != 0) break;
        all_least = least;
        all_greatest = greatest;
        all_sum += (Wide)sum;
        all_squares += (Wide)squares;
        all_zeros += count * width - (u32)nonzeros;
        all_digest = digest;
    }
    if (all_least <= all_greatest) {
        bool is_integer = format == DType_U8 && !is_float(dtype_of(tensor));
        merge_into(tally, LEAST, is_integer ? (u64)(i64)all_least ^ SIGN_64 : key_f32(f32_bits(all_least)));
        merge_into(tally, GREATEST, is_integer ? (u64)(i64)all_greatest ^ SIGN_64 : key_f32(f32_bits(all_greatest)));
        merge_into(tally, SUM, wide_bits(all_sum));
        merge_into(tally, SQUARES, wide_bits(all_squares));
        FIELD(ZEROS) += all_zeros;
        FIELD(DIGEST) += all_digest;
    }
    return first;
}

// Adds this thread's share, as one of so many groups that take turns along the tensor.
INLINE void tally_share(LOCAL const Tensor* tensor, Bytes memory, u32 group, u32 groups, LOCAL const f32* table,
                        LOCAL u64* tally) {
    u32 dtype = dtype_of(tensor), log_width = READS_VECTORS && has_vectors(tensor) ? 4 - log_bytes_of(dtype) : 0;
    u64 units = elements_of(tensor) >> log_width, stride = (u64)groups * RUN * GROUP;
#pragma unroll 1
    for (u64 first = (u64)group * RUN * GROUP + THREAD; first < units; first += stride) {
        if (log_width == 4) first = tally_vectors(DType_U8, tensor, memory, first, stride, table, tally);
        if (log_width == 2) first = tally_vectors(DType_F32, tensor, memory, first, stride, table, tally);
        if (log_width == 3 && dtype == DType_F16) first = tally_vectors(DType_F16, tensor, memory, first, stride, table, tally);
        if (log_width == 3 && dtype == DType_BF16) first = tally_vectors(DType_BF16, tensor, memory, first, stride, table, tally);
#pragma unroll 1
        for (u32 at = 0; at < RUN << log_width; at++) {
            u64 unit = first + (at >> log_width) * GROUP;
            if (unit >= units) break;
            tally_element(tensor, memory, (unit << log_width) + (at & ((1 << log_width) - 1)), tally);
        }
    }
    u64 in_the_end = (units << log_width) + THREAD;
    if (group == 0 && in_the_end < elements_of(tensor)) tally_element(tensor, memory, in_the_end, tally);
}

// Merges the threads' tallies. All threads call it, and after a barrier they can read the result.
INLINE void merge_threads(LOCAL u64* tallies, LOCAL u64* result) {
    enum { SIDE = 16 };
    u32 field = THREAD / SIDE;
    LOCAL u64* own = tallies + field * GROUP + THREAD % SIDE;
    BARRIER();
    if (field < FIELDS) {
        u64 value = *own;
#pragma unroll
        for (u32 at = 1; at < SIDE; at++) value = merged_field(field, value, own[at * SIDE]);
        *own = value;
    }
    BARRIER();
    if (field < FIELDS && THREAD % SIDE == 0) {
        u64 value = *own;
#pragma unroll
        for (u32 at = 1; at < SIDE; at++) value = merged_field(field, value, own[at]);
        result[field] = value;
    }
}
