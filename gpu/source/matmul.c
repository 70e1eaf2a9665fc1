// A tile of a matrix product, through shared memory and registers. This is included for each of NAME, REAL, its CLASS,
// and QUADS: a thread has QUADS by QUADS blocks of 4 by 4 outputs.
//
// The streams are left, right, output and addend, each with strides for batch, row and column.

#define SIDE (4 * QUADS)
#define TILE (16 * SIDE)
#define DEPTH 16
#define LOADS (TILE * DEPTH / GROUP)
// A thread's rows or columns come in fours, so that each four is one wide read without bank conflicts.
#define OWN(thread, number) ((number) / 4 * 64 + (thread) * 4 + (number) % 4)

// Where a thread's load of this number lies in a slab. Neighbouring threads follow whichever way memory runs.
#define SLAB_TERM(along_terms, number) ((along_terms) ? THREAD % DEPTH : THREAD / TILE + (number) * (GROUP / TILE))
#define SLAB_LINE(along_terms, number) ((along_terms) ? THREAD / DEPTH + (number) * (GROUP / DEPTH) : THREAD % TILE)

INLINE void JOIN(NAME, _fetch)(REAL* into, Bytes slab, u32 dtype, u64 line_stride, u64 term_stride, u64 lines, u64 terms) {
    bool along_terms = term_stride < line_stride;
#pragma unroll
    for (u32 number = 0; number < LOADS; number++) {
        u32 term = SLAB_TERM(along_terms, number), line = SLAB_LINE(along_terms, number);
        u64 bits = 0;
        if (term < terms && line < lines) {
            Bytes at = slab + line * line_stride + term * term_stride;
            if (CLASS == Class_F64) {
                bits = *(GLOBAL u64*)at;
            } else if (dtype == DType_F32) {
                bits = *(GLOBAL u32*)at;
            } else {
                bits = dtype == DType_F16 ? widen_f16(*(GLOBAL u16*)at) : (u32) * (GLOBAL u16*)at << 16;
            }
        }
        into[number] = JOIN(REAL, _from_bits)(bits);
    }
}

KERNEL void NAME(ARGUMENTS) {
    SHARED REAL left_slab[DEPTH][TILE + 4];
    SHARED REAL right_slab[DEPTH][TILE + 4];
    GLOBAL const Stream *left = stream_of(job, 0), *right = stream_of(job, 1);
    u64 rows = job->settings[0], columns = job->settings[1], terms = job->settings[2];
    u64 across = (columns + TILE - 1) / TILE, down = (rows + TILE - 1) / TILE;
    u64 band = quotient(BLOCK, across), matrix = quotient(band, down);
    u64 top = (band - matrix * down) * TILE, edge = (BLOCK - band * across) * TILE;
    u64 row_stride = left->strides[1], left_step = left->strides[2];
    u64 column_stride = right->strides[2], right_step = right->strides[1];
    Bytes lefts = b0 + left->offset + matrix * left->strides[0] + top * row_stride;
    Bytes rights = b1 + right->offset + matrix * right->strides[0] + edge * column_stride;
    u32 dtype = (u32)left->dtype, y = THREAD / 16, x = THREAD % 16;
    bool has_outputs = top + OWN(y, 0) < rows && edge + OWN(x, 0) < columns;

    // Adding to -0 changes nothing, not even a zero's sign.
    REAL totals[SIDE][SIDE], chains[SIDE][SIDE], next_left[LOADS], next_right[LOADS];
#pragma unroll
    for (u32 at = 0; at < SIDE * SIDE; at++) {
        totals[at / SIDE][at % SIDE] = -(REAL)0;
        chains[at / SIDE][at % SIDE] = (REAL)0;
    }
    JOIN(NAME, _fetch)(next_left, lefts, dtype, row_stride, left_step, rows - top, terms);
    JOIN(NAME, _fetch)(next_right, rights, dtype, column_stride, right_step, columns - edge, terms);
    for (u64 first = 0; first < terms; first += DEPTH) {
        BARRIER();
#pragma unroll
        for (u32 number = 0; number < LOADS; number++) {
            bool left_along = left_step < row_stride, right_along = right_step < column_stride;
            left_slab[SLAB_TERM(left_along, number)][SLAB_LINE(left_along, number)] = next_left[number];
            right_slab[SLAB_TERM(right_along, number)][SLAB_LINE(right_along, number)] = next_right[number];
        }
        BARRIER();
        // The next slabs travel while these are multiplied.
        u64 next = first + DEPTH;
        if (next < terms) {
            JOIN(NAME, _fetch)(next_left, lefts + next * left_step, dtype, row_stride, left_step, rows - top, terms - next);
            JOIN(NAME, _fetch)(next_right, rights + next * right_step, dtype, column_stride, right_step, columns - edge, terms - next);
        }
        // Terms of 0 would change the sign of a zero, so the last slab is cut short.
        u32 depth = !has_outputs ? 0 : next < terms ? DEPTH : (u32)(terms - first);
#pragma unroll 2
        for (u32 term = 0; term < depth; term++) {
            REAL from_left[SIDE], from_right[SIDE];
#pragma unroll
            for (u32 at = 0; at < SIDE; at++) {
                from_left[at] = left_slab[term][OWN(y, at)];
                from_right[at] = right_slab[term][OWN(x, at)];
            }
#pragma unroll
            for (u32 at = 0; at < SIDE * SIDE; at++) {
                chains[at / SIDE][at % SIDE] = fma(from_left[at / SIDE], from_right[at % SIDE], chains[at / SIDE][at % SIDE]);
            }
        }
        if (next % 1024 == 0 && next < terms) {
#pragma unroll
            for (u32 at = 0; at < SIDE * SIDE; at++) {
                totals[at / SIDE][at % SIDE] += chains[at / SIDE][at % SIDE];
                chains[at / SIDE][at % SIDE] = (REAL)0;
            }
        }
    }
    if (!has_outputs) return;
#pragma unroll
    for (u32 at = 0; at < SIDE * SIDE; at++) {
        u64 row = top + OWN(y, at / SIDE), column = edge + OWN(x, at % SIDE);
        REAL total = totals[at / SIDE][at % SIDE] + chains[at / SIDE][at % SIDE];
        if (row < rows && column < columns) finish_product(job, b2, b3, matrix, row, column, JOIN(REAL, _bits)(total));
    }
}

#undef SIDE
#undef TILE
#undef DEPTH
#undef LOADS
#undef OWN
#undef SLAB_TERM
#undef SLAB_LINE
