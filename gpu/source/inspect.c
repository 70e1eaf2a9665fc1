// Where a tensor's non-finite elements are, and what an op's inputs held. By the time that the host hears of them, the
// memory may hold something else.

// After a tally, a report has the positions of each kind, and for each input a sample and a count of each kind.
enum { KINDS = 3, POSITIONS = 0, SAMPLES = KINDS * MOST_POSITIONS, COUNTS = SAMPLES + MOST_INPUTS * KINDS };
enum { FIRST_INPUT = 3 };

// One group searches this far beyond the first element of a kind, and leaves the other positions unknown.
#define MOST_SEARCHED ((u64)1 << 22)

// The bits of an f32.
INLINE u32 widen_f8(u32 dtype, u32 bits) {
    bool has_no_negative_zero = dtype == DType_F8E4M3Fnuz || dtype == DType_F8E5M2Fnuz;
    if (dtype == DType_F8E5M2) return widen_f16(bits << 8);
    if (dtype == DType_F8E8M0Fnu) return bits == 0xff ? 0x7fc00000 : bits == 0 ? 0x00400000 : bits << 23;
    if (has_no_negative_zero ? bits == 0x80 : (bits & 0x7f) == 0x7f) return 0x7fc00000;
    u32 digits = dtype == DType_F8E5M2Fnuz ? 2 : 3, bias = (1 << (6 - digits)) - !has_no_negative_zero;
    f32 scaled = f32_from_bits((bits & 0x80) << 24 | (bits & 0x7f) << (23 - digits));
    return f32_bits(scaled * power_of_two_f32(127 - bias));
}

INLINE u32 float_bytes(u32 dtype) {
    return dtype == DType_F64 ? 8 : dtype == DType_F32 ? 4 : dtype == DType_F16 || dtype == DType_BF16 ? 2 : 1;
}

// Of a float: 0 for NaN, 1 for Inf, 2 for -Inf, and otherwise `KINDS`.
INLINE u32 kind_of(u32 dtype, Bytes at) {
    u64 bits = float_bytes(dtype) == 1 ? widen_f8(dtype, *at) : load(dtype, at), infinity = (u64)0x7ff << 53;
    if (dtype != DType_F64) {
        bits <<= 32;
        infinity = (u64)0xff << 56;
    }
    return bits << 1 > infinity ? 0 : bits << 1 == infinity ? 1 + (u32)(bits >> 63) : KINDS;
}

// All threads of a group call this and the next together, and only the first writes to the report.
INLINE void find_positions(GLOBAL const Job* job, Bytes tensor, u32 kind, u64 first, u64 count, LOCAL u64* shared,
                           GLOBAL u64* positions) {
    // The threads' flags are summed up in runs, so that the first thread can pass over those that have none.
    enum { FOUND = GROUP, RUNS, RUN = 16 };
    u64 wanted = count < MOST_POSITIONS ? count : MOST_POSITIONS, found = 0;
#pragma unroll 1
    for (u64 start = first; found < wanted && start < job->elements && start - first < MOST_SEARCHED; start += GROUP) {
        shared[THREAD] = 0;
        if (start + THREAD < job->elements) {
            Place place;
            locate(job, start + THREAD, &place);
            shared[THREAD] = kind_of((u32)stream_of(job, 0)->dtype, tensor + offset_of(job, 0, &place)) == kind;
        }
        BARRIER();
        if (THREAD < GROUP / RUN) {
            u64 any = 0;
#pragma unroll 1
            for (u32 at = 0; at < RUN; at++) any |= shared[THREAD * RUN + at];
            shared[RUNS + THREAD] = any;
        }
        BARRIER();
        if (THREAD == 0) {
#pragma unroll 1
            for (u32 thread = 0; thread < GROUP && found < wanted; thread += shared[RUNS + thread / RUN] ? 1 : RUN) {
                if (shared[thread]) positions[found++] = start + thread;
            }
            shared[FOUND] = found;
        }
        BARRIER();
        found = shared[FOUND];
    }
}

// An input's pitch is the number of its elements, if they are floats that fill a range of memory.
INLINE void count_again(GLOBAL const Stream* input, Bytes buffer, LOCAL u64* shared, GLOBAL u64* counts) {
    u64 nans = 0, positive = 0, negative = 0;
#pragma unroll 1
    for (u64 index = THREAD; index < input->pitch; index += GROUP) {
        u32 kind = kind_of((u32)input->dtype, buffer + input->offset + index * float_bytes((u32)input->dtype));
        nans += kind == 0;
        positive += kind == 1;
        negative += kind == 2;
    }
    BARRIER();
    shared[THREAD] = nans;
    shared[GROUP + THREAD] = positive;
    shared[2 * GROUP + THREAD] = negative;
    BARRIER();
    if (THREAD != 0) return;
#pragma unroll 1
    for (u32 kind = 0; kind < KINDS; kind++) {
        u64 count = 0;
#pragma unroll 1
        for (u32 thread = 0; thread < GROUP; thread++) count += shared[kind * GROUP + thread];
        counts[kind] = count;
    }
}
