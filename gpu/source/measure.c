// Statistics and digest, for any real dtype. `measure.rs` turns a tally into statistics.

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

// The words of a tally. `FIRSTS` are the first position of each kind of non-finite value. Sums are kept apart for tiny,
// ordinary and huge values, each scaled so that squares fit.
enum { NANS, POSITIVE_INFS, NEGATIVE_INFS, ZEROS, DIGEST, GREATEST, LEAST, FIRSTS, SUMS = FIRSTS + KINDS };
enum { SQUARES = SUMS + 3, FIELDS = SQUARES + 3 };

INLINE u64 digest_term(u32 word, u64 index) {
    u32 salt = ((u32)index + 1) * 0x9E3779B1u + (u32)(index >> 32) * 0x7FEB352Du, x = word ^ salt;
    x = (x ^ x >> 16) * 0x85EBCA6Bu;
    x = (x ^ x >> 13) * 0xC2B2AE35u;
    return (u64)(x ^ x >> 16) * (salt | 0x80000001u);
}

INLINE u64 merge_field(u32 field, u64 a, u64 b) {
    if (field >= SUMS) return wide_bits(wide_from_bits(a) + wide_from_bits(b));
    return field >= LEAST ? (a < b ? a : b) : field == GREATEST ? (a > b ? a : b) : a + b;
}

INLINE void tally_element(GLOBAL const Job* job, Bytes at, u64 index, u64* tally) {
    u32 dtype = (u32)stream_of(job, 0)->dtype, bytes = (u32)job->settings[1], kind = (u32)job->settings[2];
    u64 stored = bytes == 4 ? *(GLOBAL u32*)at : bytes == 2 ? *(GLOBAL u16*)at : bytes == 1 ? *at : *(GLOBAL u64*)at;
    u64 value = stored, order;
    Wide number;
    if (kind == Class_F32) {
        value = bytes == 4 ? stored : bytes == 1 ? widen_f8(dtype, (u32)stored) : dtype == DType_F16 ? widen_f16((u32)stored) : stored << 16;
        number = (Wide)f32_from_bits(value);
        order = key_f32(value);
#if HAS_F64
    } else if (kind == Class_F64) {
        number = f64_from_bits(value);
        order = key_f64(value);
#endif
    } else if (dtype == DType_U16 || dtype == DType_U32 || dtype == DType_U64) {
        number = (Wide)value;
        order = value;
    } else {
        value = load(dtype, at);
        number = (Wide)(i64)value;
        order = value ^ SIGN_64;
    }
    Wide size = number < 0 ? -number : number;
    if (number != number) {
        stored = job->settings[3];
        tally[NANS]++;
        tally[FIRSTS] = merge_field(FIRSTS, tally[FIRSTS], index);
    } else if (size - size != 0) {
        tally[POSITIVE_INFS] += number > 0;
        tally[NEGATIVE_INFS] += number < 0;
        tally[FIRSTS + 1] = merge_field(FIRSTS, tally[FIRSTS + 1], number > 0 ? index : ~(u64)0);
        tally[FIRSTS + 2] = merge_field(FIRSTS, tally[FIRSTS + 2], number < 0 ? index : ~(u64)0);
    } else {
        tally[ZEROS] += size == 0;
        tally[LEAST] = merge_field(LEAST, tally[LEAST], order);
        tally[GREATEST] = merge_field(GREATEST, tally[GREATEST], order);
#define ADD_TO(bin, term)                                                                   \
    tally[SUMS + bin] = wide_bits(wide_from_bits(tally[SUMS + bin]) + term);                \
    tally[SQUARES + bin] = wide_bits(fma(term, term, wide_from_bits(tally[SQUARES + bin])))
        if (size > wide_power_of_two(ORDINARY_EXPONENT)) {
            number *= wide_power_of_two(-SCALE_EXPONENT);
            ADD_TO(2, number);
        } else if (size < wide_power_of_two(-ORDINARY_EXPONENT) && size != 0) {
            number *= wide_power_of_two(SCALE_EXPONENT);
            ADD_TO(0, number);
        } else {
            ADD_TO(1, number);
        }
#undef ADD_TO
    }
    tally[DIGEST] += bytes < 8 ? digest_term((u32)stored, index)
                               : digest_term((u32)stored, 2 * index) + digest_term((u32)(stored >> 32), 2 * index + 1);
}

// Each group leaves a tally in stream 1: of elements of stream 0, or with the first setting of that many tallies, which
// follow the report there. Stream 2 counts elements in row-major order, and an op's inputs follow it.
//
// A launch of one group makes the report. Its last word is the sum of a ticket and the words that were written, so that
// the host can tell a whole one from what it replaces. The sixth setting has a bit for each kind that calls for a new
// count of the inputs.
KERNEL void measure(ARGUMENTS) {
    SHARED u64 shared[FIELDS * GROUP / 2];
    GLOBAL u64* result = (GLOBAL u64*)(b1 + stream_of(job, 1)->offset) + BLOCK * FIELDS;
    u64 tally[FIELDS], earlier_tallies = job->settings[0];
#pragma unroll
    for (u32 field = 0; field < FIELDS; field++) tally[field] = field >= LEAST && field < SUMS ? ~(u64)0 : 0;
    u64 count = earlier_tallies ? earlier_tallies : job->elements;
#pragma unroll 1
    for (u64 index = BLOCK * GROUP + THREAD; index < count; index += BLOCKS * GROUP) {
        if (earlier_tallies) {
            GLOBAL const u64* earlier = result + REPORT_WORDS + index * FIELDS;
#pragma unroll
            for (u32 field = 0; field < FIELDS; field++) tally[field] = merge_field(field, tally[field], earlier[field]);
        } else {
            Place place;
            locate(job, index, &place);
            tally_element(job, b0 + offset_of(job, 0, &place), offset_of(job, 2, &place), tally);
        }
    }
#pragma unroll 1
    for (u32 span = GROUP / 2; span > 0; span /= 2) {
        if (span >= count) continue;
        if (THREAD >= span && THREAD < 2 * span) {
#pragma unroll
            for (u32 field = 0; field < FIELDS; field++) shared[field * (GROUP / 2) + THREAD - span] = tally[field];
        }
        BARRIER();
        if (THREAD < span) {
#pragma unroll
            for (u32 field = 0; field < FIELDS; field++) {
                tally[field] = merge_field(field, tally[field], shared[field * (GROUP / 2) + THREAD]);
            }
        }
        BARRIER();
    }
    // The functions that inspect leave this part alone.
    LOCAL u64* whole = shared + KINDS * GROUP;
    if (THREAD == 0) {
#pragma unroll
        for (u32 field = 0; field < FIELDS; field++) whole[field] = result[field] = tally[field];
    }
    if (BLOCKS > 1) return;
    BARRIER();
    u32 kinds = (whole[NANS] > 0) | (whole[POSITIVE_INFS] > 0) << 1 | (whole[NEGATIVE_INFS] > 0) << 2;
    u32 words = kinds ? REPORT_WORDS - 1 : FIELDS, inputs = (u32)job->streams - FIRST_INPUT;
#pragma unroll 1
    for (u32 word = FIELDS; word < words && THREAD == 0; word++) result[word] = ~(u64)0;
#pragma unroll 1
    for (u32 kind = 0; kind < KINDS && kinds; kind++) {
        find_positions(job, b0, kind, whole[FIRSTS + kind], whole[kind], shared, result + FIELDS + POSITIONS + kind * MOST_POSITIONS);
    }
#pragma unroll 1
    for (u32 input = 0; input < inputs && kinds; input++) {
        GLOBAL const Stream* stream = stream_of(job, FIRST_INPUT + input);
        Bytes buffer = input == 0 ? b3 : input == 1 ? b4 : input == 2 ? b5 : b6;
#pragma unroll 1
        for (u32 kind = 0; kind < KINDS && THREAD == 0; kind++) {
            if (!(kinds >> kind & 1)) continue;
            Place place;
            locate(job, whole[FIRSTS + kind], &place);
            result[FIELDS + SAMPLES + input * KINDS + kind] = load((u32)stream->dtype, buffer + offset_of(job, FIRST_INPUT + input, &place));
        }
        if (stream->pitch > 0 && (kinds & job->settings[5])) count_again(stream, buffer, shared, result + FIELDS + COUNTS + input * KINDS);
    }
    if (THREAD != 0) return;
    u64 seal = job->settings[4];
#pragma unroll 1
    for (u32 word = 0; word < words; word++) seal += result[word];
    result[REPORT_WORDS - 1] = seal;
}
