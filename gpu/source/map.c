// Programs, and the two kernels that run them for each element. All threads follow one program, so they stay together.

typedef struct {
    // A byte each, from the lowest: its kind, its class, its op or its operands' class, and four registers.
    u64 fields;
    // A constant, or the number of a stream.
    u64 immediate;
} Instruction;

// Philox4x32-10.
OUTLINE u64 random_value(u64 seed, u64 draw, u64 index, u32 kind) {
    u64 block = kind == Class_F32 ? index / 4 : index / 2;
    u32 w0 = (u32)block, w1 = (u32)(block >> 32), w2 = (u32)draw, w3 = (u32)(draw >> 32);
    u32 key0 = (u32)seed, key1 = (u32)(seed >> 32);
    for (u32 turn = 0; turn < 10; turn++) {
        u64 first = (u64)0xD2511F53u * w0, second = (u64)0xCD9E8D57u * w2;
        w0 = (u32)(second >> 32) ^ w1 ^ key0;
        w1 = (u32)second;
        w2 = (u32)(first >> 32) ^ w3 ^ key1;
        w3 = (u32)first;
        key0 += 0x9E3779B9u;
        key1 += 0xBB67AE85u;
    }
    u64 pair = (kind == Class_F32 ? index & 2 : index & 1) ? (u64)w3 << 32 | w2 : (u64)w1 << 32 | w0;
    if (kind == Class_F32) return f32_bits((f32)((u32)(index & 1 ? pair >> 32 : pair) >> 8) * power_of_two_f32(-24));
#if HAS_F64
    if (kind == Class_F64) return f64_bits((f64)(i64)(pair >> 11) * power_of_two_f64(-53));
#endif
    return pair;
}

// Gives the value of the last instruction.
INLINE u64 run(GLOBAL const Job* job, Bytes* buffers, const Place* place) {
    GLOBAL const Instruction* code = (GLOBAL const Instruction*)stream_of(job, job->streams);
    u64 registers[REGISTERS], value = 0;
#pragma unroll 1
    for (u32 at = 0, count = (u32)job->instructions; at < count; at++) {
        u64 fields = code[at].fields, immediate = code[at].immediate;
        u32 step = (u8)fields, kind = (u8)(fields >> 8), op = (u8)(fields >> 16), from = (u8)(fields >> 24);
#define A registers[(u8)(fields >> 40)]
#define B registers[(u8)(fields >> 48)]
#define C registers[(u8)(fields >> 56)]
        switch (step) {
            case Step_Constant: value = immediate; break;
            case Step_Count: value = offset_of(job, immediate, place); break;
            case Step_Load: value = load(op, buffers[immediate] + offset_of(job, immediate, place)); break;
            case Step_Store: store(op, buffers[immediate] + offset_of(job, immediate, place), A, from); continue;
            case Step_Random: value = random_value(A, B, C, kind); break;
            case Step_Cast: value = cast(A, from, kind); break;
            case Step_Unary: value = BY_CLASS(kind, integer_unary(op, kind, A), unary, op, A); break;
            case Step_Binary: value = binary(op, from, A, B); break;
            case Step_MulAdd: value = BY_CLASS(kind, 0, mul_add, A, B, C); break;
            default: value = A ? B : C;
        }
#undef A
#undef B
#undef C
        registers[(u8)(fields >> 32)] = value;
    }
    return value;
}

KERNEL void map(ARGUMENTS) {
    Bytes buffers[MOST_BUFFERS] = ALL_BUFFERS;
    u64 index = BLOCK * GROUP + THREAD;
    if (index >= job->elements) return;
    Place place;
    locate(job, index, &place);
    run(job, buffers, &place);
}

// A total so far. The position serves ArgMin and ArgMax, and is all ones while there has been no value.
typedef struct {
    u64 value, position;
} Total;

// `op` is a Binary. With `by_position` it is Min or Max, and the first NaN or else the first extreme value wins.
INLINE Total fold(u32 op, bool by_position, u32 kind, Total a, Total b) {
    if (!by_position) {
        a.value = binary(op, kind, a.value, b.value);
        return a;
    }
    u64 left = key(kind, a.value), right = key(kind, b.value);
    bool has_nan = kind != Class_I64 && (left == ~(u64)0 || right == ~(u64)0);
    bool b_wins = left == right ? b.position < a.position : op == Binary_Max || has_nan ? right > left : right < left;
    return b_wins ? b : a;
}

// One level of the tree: each block of 4096 values becomes a total, in up to 64 lanes.
//
// Stream 0 takes the values of the totals, and stream 1 their positions, each at a pitch from block to block. Stream 2
// holds the values' own positions, if they come from an earlier level.
KERNEL void reduce(ARGUMENTS) {
    SHARED Total totals[GROUP];
    Bytes buffers[MOST_BUFFERS] = ALL_BUFFERS;
    GLOBAL const u64* settings = job->settings;
    u64 lines = settings[0], length = settings[1], blocks = settings[2], identity = settings[3];
    u32 op = (u32)settings[4], kind = (u32)settings[5], lanes = (u32)settings[6], flags = (u32)settings[7];

    // Neighbouring threads read neighbouring memory, whether that lies along a line or across the lines.
    u32 per_group = GROUP / lanes, lane_step = flags & Flag_Across ? per_group : 1;
    u32 lane = flags & Flag_Across ? THREAD / per_group : THREAD % lanes;
    u64 item = BLOCK * per_group + (flags & Flag_Across ? THREAD % per_group : THREAD / lanes);
    u64 block = quotient(item, lines), line = item - block * lines;
    u64 end = block >= blocks ? 0 : length < (block + 1) * 4096 ? length : (block + 1) * 4096;

    Place place;
    Total total = {identity, ~(u64)0};
#pragma unroll 1
    for (u64 at = block * 4096 + lane; at < end; at += lanes) {
        locate(job, line * length + at, &place);
        Total next = {run(job, buffers, &place), at};
        if (flags & Flag_HasPositions) next.position = load(DType_I64, b2 + offset_of(job, 2, &place));
        total = fold(op, flags & Flag_ByPosition, kind, total, next);
    }
    totals[THREAD] = total;
#pragma unroll 1
    for (u32 span = lanes / 2; span > 0; span /= 2) {
        BARRIER();
        if (lane < span) {
            total = fold(op, flags & Flag_ByPosition, kind, total, totals[THREAD + span * lane_step]);
            totals[THREAD] = total;
        }
    }
    if (lane != 0 || block >= blocks) return;
    locate(job, line * (length ? length : 1), &place);
    if (flags & Flag_StoresValues) {
        store((u32)stream_of(job, 0)->dtype, b0 + offset_of(job, 0, &place) + block * stream_of(job, 0)->pitch, total.value, kind);
    }
    if (flags & Flag_ByPosition) {
        store((u32)stream_of(job, 1)->dtype, b1 + offset_of(job, 1, &place) + block * stream_of(job, 1)->pitch, total.position, Class_I64);
    }
}
