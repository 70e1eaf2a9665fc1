// What a launch of `measure` is told. `batch.rs` writes these structs as 64-bit words.

// Dimensions of size 1 are left out, and neighbours are merged.
typedef struct {
    u64 size;
    // In bytes.
    u64 stride;
    // In row-major positions.
    u64 distance;
    // 2^64 over the size, rounded up, which divides any 32-bit number exactly.
    u64 inverse;
} Dim;

// The top half of the product with the inverse. PoCL 3.1 crashes on `mul_hi` here.
INLINE u32 divided(u32 number, Dim dim) {
    u64 low = (u64)number * (u32)dim.inverse;
    return (u32)(((u64)number * (u32)(dim.inverse >> 32) + (low >> 32)) >> 32);
}

// Its dimensions follow it, the innermost in memory first. With none it is dense and in row-major order.
typedef struct {
    u64 address;
    u64 facts;
} Tensor;

// A batch begins with these. A word for each item follows, and then the items: a tensor, and its op's inputs.
enum { ITEMS, FIRST_TICKET, REPORTS_AT, PARTS_AT, MERGES, HEAD_WORDS };

// The parts of an item's word, 16 bits each.
enum { FIRST_GROUP, ITEM_GROUPS, FIRST_WORD, ITEM_WORDS };

INLINE u32 part_of(u64 word, u32 part) { return (u32)(word >> 16 * part) & 0xffff; }

INLINE u32 dtype_of(LOCAL const Tensor* tensor) { return (u32)tensor->facts & 63; }
INLINE u32 rank_of(LOCAL const Tensor* tensor) { return (u32)tensor->facts >> 6 & 15; }
INLINE u32 inputs_of(LOCAL const Tensor* tensor) { return (u32)tensor->facts >> 10 & 7; }
// A bit for each kind of non-finite value that calls for a new count of the inputs.
INLINE u32 suspects_of(LOCAL const Tensor* tensor) { return (u32)tensor->facts >> 13 & 7; }
// It consists of aligned runs of 16 bytes, but for a dense one's end.
INLINE bool has_vectors(LOCAL const Tensor* tensor) { return tensor->facts >> 16 & 1; }
// An input's elements fill a range of memory, and are floats.
INLINE bool is_countable(LOCAL const Tensor* tensor) { return tensor->facts >> 17 & 1; }
// Its bytes go to the address in the word that follows, and are not measured.
INLINE bool is_copied(LOCAL const Tensor* tensor) { return tensor->facts >> 18 & 1; }
INLINE u64 elements_of(LOCAL const Tensor* tensor) { return tensor->facts >> 19; }

INLINE LOCAL const Dim* dims_of(LOCAL const Tensor* tensor) { return (LOCAL const Dim*)(tensor + 1); }
INLINE LOCAL const Tensor* next_tensor(LOCAL const Tensor* tensor) {
    return (LOCAL const Tensor*)(dims_of(tensor) + rank_of(tensor));
}

INLINE u32 log_bytes_of(u32 dtype) { return (u32)((u64)LOG_SIZES >> 2 * dtype) & 3; }
INLINE u32 bytes_of(u32 dtype) { return 1 << log_bytes_of(dtype); }

// The address of the element at a row-major position. An input repeats along the dimensions that it lacks.
INLINE u64 address_at(LOCAL const Tensor* tensor, u64 position) {
    u64 address = tensor->address, elements = elements_of(tensor);
    if (rank_of(tensor) == 0) address += (position - quotient(position, elements) * elements) * bytes_of(dtype_of(tensor));
#pragma unroll 1
    for (u32 at = 0; at < rank_of(tensor); at++) {
        Dim dim = dims_of(tensor)[at];
        u64 steps = quotient(position, dim.distance);
        address += (steps - quotient(steps, dim.size) * dim.size) * dim.stride;
    }
    return address;
}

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

INLINE u64 stored_at(u32 bytes, Bytes at) {
    return bytes == 4 ? *(GLOBAL u32*)at : bytes == 2 ? *(GLOBAL u16*)at : bytes == 1 ? *at : *(GLOBAL u64*)at;
}

INLINE bool is_float(u32 dtype) { return FLOATS >> dtype & 1; }

// As the bits of an f32 or an f64, or as a 64-bit integer.
INLINE u64 widened(u32 dtype, u64 stored) {
    switch (dtype) {
        case DType_F16: return widen_f16((u32)stored);
        case DType_BF16: return stored << 16;
        case DType_Bool: return stored != 0;
        case DType_I8: return (i64)(i8)stored;
        case DType_I16: return (i64)(i16)stored;
        case DType_I32: return (i64)(i32)stored;
        default: return is_float(dtype) && bytes_of(dtype) == 1 ? widen_f8(dtype, (u32)stored) : stored;
    }
}
