// The end of every matrix product, kept out of line so that it costs the tiles no registers.

INLINE u64 matrix_offset(GLOBAL const Stream* stream, u64 matrix, u64 row, u64 column) {
    return stream->offset + matrix * stream->strides[0] + row * stream->strides[1] + column * stream->strides[2];
}

OUTLINE void finish_product(GLOBAL const Job* job, Bytes outputs, Bytes addends, u64 matrix, u64 row, u64 column, u64 total) {
    u32 dtype = (u32)stream_of(job, 2)->dtype, kind = class_of(dtype);
    if (job->streams > 3) {
        u64 addend = load(dtype, addends + matrix_offset(stream_of(job, 3), matrix, row, column));
        total = BY_CLASS(kind, 0, binary, Binary_Add, total, addend);
    }
    store(dtype, outputs + matrix_offset(stream_of(job, 2), matrix, row, column), total, kind);
}
