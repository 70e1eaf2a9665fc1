// What a launch is told. `job.rs` writes these structs as 64-bit words.

// An operand. Stream number n lies in buffer n. A counter lies in none, and its offsets are its values.
typedef struct {
    u64 offset;
    u64 dtype;
    // Bytes between neighbours along a line, for the kernels that work along one.
    u64 pitch;
    u64 strides[MOST_DIMS];
} Stream;

// Its streams follow it, and then its instructions.
typedef struct {
    u64 elements;
    u64 rank;
    u64 shape[MOST_DIMS];
    u64 streams;
    u64 instructions;
    // Each kernel says what these are.
    u64 settings[MOST_SETTINGS];
} Job;

// An OpenCL buffer is a handle and no address, so each must be an argument.
#define ARGUMENTS                                                                                                     \
    GLOBAL const Job* job, Bytes b0, Bytes b1, Bytes b2, Bytes b3, Bytes b4, Bytes b5, Bytes b6, Bytes b7, Bytes b8, \
        Bytes b9, Bytes b10, Bytes b11, Bytes b12, Bytes b13, Bytes b14, Bytes b15
#define ALL_BUFFERS {b0, b1, b2, b3, b4, b5, b6, b7, b8, b9, b10, b11, b12, b13, b14, b15}

// An element's coordinates in the job's shape.
typedef struct {
    u64 at[MOST_DIMS];
} Place;

INLINE GLOBAL const Stream* stream_of(GLOBAL const Job* job, u64 number) {
    return (GLOBAL const Stream*)(job + 1) + number;
}

INLINE void locate(GLOBAL const Job* job, u64 index, Place* place) {
#pragma unroll 1
    for (u32 dim = (u32)job->rank - 1; dim > 0; dim--) {
        u64 size = job->shape[dim], rest = quotient(index, size);
        place->at[dim] = index - rest * size;
        index = rest;
    }
    place->at[0] = index;
}

INLINE u64 offset_of(GLOBAL const Job* job, u64 number, const Place* place) {
    GLOBAL const Stream* stream = stream_of(job, number);
    u64 offset = stream->offset;
#pragma unroll 1
    for (u32 dim = 0; dim < (u32)job->rank; dim++) offset += place->at[dim] * stream->strides[dim];
    return offset;
}
