// The kernels that work along the last dimension. A stream that is indexed along it has a pitch there, and no stride.

#define THIS_ELEMENT(place)                 \
    u64 element = BLOCK * GROUP + THREAD;   \
    if (element >= job->elements) return;   \
    Place place;                            \
    locate(job, element, &place)

typedef struct {
    Bytes start;
    u64 pitch;
    u32 dtype;
} Line;

INLINE Line line_of(GLOBAL const Job* job, u32 number, Bytes buffer, const Place* place) {
    Line line = {buffer + offset_of(job, number, place), stream_of(job, number)->pitch, (u32)stream_of(job, number)->dtype};
    return line;
}

#define AT(line, position) (line.start + (position) * line.pitch)
#define INTEGER_AT(line, position) (*(GLOBAL u64*)AT(line, position))

INLINE void copy_element(Bytes to, Bytes from, u64 bytes) {
    switch (bytes) {
        case 1: *to = *from; break;
        case 2: *(GLOBAL u16*)to = *(GLOBAL u16*)from; break;
        case 4: *(GLOBAL u32*)to = *(GLOBAL u32*)from; break;
        default:
            for (u32 word = 0; word < bytes / 8; word++) ((GLOBAL u64*)to)[word] = ((GLOBAL u64*)from)[word];
    }
}

// A thread for each line, since the order of a running total is fixed.
KERNEL void scan(ARGUMENTS) {
    THIS_ELEMENT(place);
    Line input = line_of(job, 0, b0, &place), output = line_of(job, 1, b1, &place);
    u64 length = job->settings[0], total = job->settings[1];
    u32 op = (u32)job->settings[2], kind = (u32)job->settings[3];
    for (u64 at = 0; at < length; at++) {
        total = binary(op, kind, total, load(input.dtype, AT(input, at)));
        store(output.dtype, AT(output, at), total, kind);
    }
}

// The host has checked the indices.
KERNEL void gather(ARGUMENTS) {
    THIS_ELEMENT(place);
    Line source = line_of(job, 0, b0, &place);
    u64 index = *(GLOBAL u64*)(b1 + offset_of(job, 1, &place));
    copy_element(b2 + offset_of(job, 2, &place), AT(source, index), job->settings[0]);
}

// `order` sorts the indices of each line. The first thread of each run of equal ones does the whole run, in order.
KERNEL void scatter(ARGUMENTS) {
    THIS_ELEMENT(place);
    Line source = line_of(job, 0, b0, &place), index = line_of(job, 1, b1, &place);
    Line order = line_of(job, 2, b2, &place), output = line_of(job, 3, b3, &place);
    u64 at = offset_of(job, 4, &place), length = job->settings[0], bytes = job->settings[1];
    bool adds = job->settings[2];
    u64 target = INTEGER_AT(index, INTEGER_AT(order, at));
    if (at > 0 && INTEGER_AT(index, INTEGER_AT(order, at - 1)) == target) return;
    u32 kind = class_of(output.dtype) == Class_Bool ? Class_I64 : class_of(output.dtype);
    for (; at < length && INTEGER_AT(index, INTEGER_AT(order, at)) == target; at++) {
        Bytes from = AT(source, INTEGER_AT(order, at)), to = AT(output, target);
        if (adds) {
            store(output.dtype, to, binary(Binary_Add, kind, load(output.dtype, to), load(source.dtype, from)), kind);
        } else {
            copy_element(to, from, bytes);
        }
    }
}

// One pass of a merge sort. Each position finds its place among those of the neighbouring run, by bisection.
KERNEL void merge(ARGUMENTS) {
    THIS_ELEMENT(place);
    Line values = line_of(job, 0, b0, &place), runs = line_of(job, 1, b1, &place), merged = line_of(job, 2, b2, &place);
    u64 at = offset_of(job, 3, &place), length = job->settings[0], width = job->settings[1];
    u64 flip = job->settings[2] ? ~(u64)0 : 0;
#define POSITION(at) (width == 1 ? (at) : INTEGER_AT(runs, at))
#define KEY(position) (key(class_of(values.dtype), load(values.dtype, AT(values, position))) ^ flip)
    u64 own_start = at & ~(width - 1), other_start = own_start ^ width, position = POSITION(at), own = KEY(position);
    u64 low = other_start, high = other_start + width < length ? other_start + width : length;
    while (low < high) {
        u64 middle = low + (high - low) / 2, other = KEY(POSITION(middle));
        if (other < own || (other == own && other_start < own_start)) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    INTEGER_AT(merged, (own_start & ~width) + (at - own_start) + (low - other_start)) = position;
#undef POSITION
#undef KEY
}
