// Where a tensor's non-finite elements are, and what an op's inputs held. By the time that the host hears of them, the
// memory may hold something else. All threads of one group call these together.

// An inspection has the positions of each kind, and for each input a sample and a count of each kind.
enum { POSITIONS = 0, SAMPLES = KINDS * MOST_POSITIONS, RECOUNTS = SAMPLES + MOST_INPUTS * KINDS };

// The group searches this far beyond the first element of a kind, and leaves the other positions unknown.
#define MOST_SEARCHED ((u64)1 << 22)

// Of a float: 0 for NaN, 1 for Inf, 2 for -Inf, and otherwise `KINDS`.
INLINE u32 kind_of(u32 dtype, Bytes at) {
    u64 bits = widened(dtype, stored_at(bytes_of(dtype), at)), infinity = (u64)0x7ff << 53;
    if (dtype != DType_F64) {
        bits <<= 32;
        infinity = (u64)0xff << 56;
    }
    return bits << 1 > infinity ? 0 : bits << 1 == infinity ? 1 + (u32)(bits >> 63) : KINDS;
}

INLINE void find_positions(LOCAL const Tensor* tensor, Bytes memory, u32 kind, u64 first, u64 count, LOCAL u64* shared,
                           LOCAL u64* positions) {
    // The threads' flags are summed up in rows, so that the first thread can pass over those that have none.
    enum { FOUND = GROUP, ROWS, ROW = 16 };
    u64 wanted = count < MOST_POSITIONS ? count : MOST_POSITIONS, found = 0, elements = elements_of(tensor);
#pragma unroll 1
    for (u64 start = first; found < wanted && start < elements && start - first < MOST_SEARCHED; start += GROUP) {
        shared[THREAD] = start + THREAD < elements && kind_of(dtype_of(tensor), memory + address_at(tensor, start + THREAD)) == kind;
        BARRIER();
        if (THREAD < GROUP / ROW) {
            u64 any = 0;
#pragma unroll 1
            for (u32 at = 0; at < ROW; at++) any |= shared[THREAD * ROW + at];
            shared[ROWS + THREAD] = any;
        }
        BARRIER();
        if (THREAD == 0) {
#pragma unroll 1
            for (u32 thread = 0; thread < GROUP && found < wanted; thread += shared[ROWS + thread / ROW] ? 1 : ROW) {
                if (shared[thread]) positions[found++] = start + thread;
            }
            shared[FOUND] = found;
        }
        BARRIER();
        found = shared[FOUND];
    }
}

// Its barriers are passed even if it is not wanted, since PoCL 3.1 miscompiles those of a branch in a loop.
INLINE void count_again(bool is_wanted, LOCAL const Tensor* input, Bytes memory, LOCAL u64* shared, LOCAL u64* counts) {
    u32 dtype = dtype_of(input), bytes = bytes_of(dtype), infinity = dtype == DType_F16 ? 0x7c000000 : 0x7f800000;
    u64 elements = is_wanted ? elements_of(input) : 0, runs = has_vectors(input) ? elements * bytes / (16 * RUN * GROUP) : 0;
    u64 own[KINDS] = {0, 0, 0};
    memory += input->address;
#pragma unroll 1
    for (u64 run = 0; run < runs; run++) {
        u32 nans = 0, positive = 0, negative = 0;
#pragma unroll
        for (u32 at = 0; at < RUN; at++) {
            Vector loaded = ((GLOBAL const Vector*)memory)[(run * RUN + at) * GROUP + THREAD];
            u32 words[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
            for (u32 lane = 0; lane < 8; lane++) {
                u32 word = words[lane / 2];
                u32 bits = lane % 2 ? (bytes == 2 ? word & 0xffff0000u : word) : bytes == 2 ? word << 16 : 0;
                nans += (bits & 0x7fffffff) > infinity;
                positive += bits == infinity;
                negative += bits == (infinity | 0x80000000u);
            }
        }
        own[0] += nans;
        own[1] += positive;
        own[2] += negative;
    }
#pragma unroll 1
    for (u64 number = runs * (16 / bytes * RUN * GROUP) + THREAD; number < elements; number += GROUP) {
        u32 found = kind_of(dtype, memory + number * bytes);
#pragma unroll
        for (u32 kind = 0; kind < KINDS; kind++) own[kind] += found == kind;
    }
    BARRIER();
#pragma unroll
    for (u32 kind = 0; kind < KINDS; kind++) shared[kind * GROUP + THREAD] = own[kind];
    BARRIER();
    if (is_wanted && THREAD < KINDS) {
        u64 count = 0;
#pragma unroll 4
        for (u32 thread = 0; thread < GROUP; thread++) count += shared[THREAD * GROUP + thread];
        counts[THREAD] = count;
    }
}

// Adds an inspection to the tally at the start of the report. `kinds` has a bit for each that the tensor holds.
INLINE void inspect(LOCAL const Tensor* tensor, MEMORY_ARGUMENTS, u32 kinds, LOCAL u64* shared, LOCAL u64* report) {
    LOCAL u64* inspection = report + FIELDS;
    if (THREAD < RECOUNTS + MOST_INPUTS * KINDS) inspection[THREAD] = ~(u64)0;
#pragma unroll 1
    for (u32 kind = 0; kind < KINDS; kind++) {
        LOCAL u64* positions = inspection + POSITIONS + kind * MOST_POSITIONS;
        find_positions(tensor, MEMORY(0), kind, report[FIRSTS + kind], report[COUNTS + kind], shared, positions);
    }
    LOCAL const Tensor* input = next_tensor(tensor);
#pragma unroll 1
    for (u32 number = 0; number < inputs_of(tensor); number++, input = next_tensor(input)) {
        Bytes memory = MEMORY(1 + number);
        if (THREAD < KINDS && kinds >> THREAD & 1) {
            u64 stored = stored_at(bytes_of(dtype_of(input)), memory + address_at(input, report[FIRSTS + THREAD]));
            inspection[SAMPLES + number * KINDS + THREAD] = widened(dtype_of(input), stored);
        }
        bool is_wanted = is_countable(input) && (kinds & suspects_of(tensor));
        count_again(is_wanted, input, memory, shared, inspection + RECOUNTS + number * KINDS);
    }
    BARRIER();
}
