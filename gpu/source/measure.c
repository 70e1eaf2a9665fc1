// One launch measures a batch of tensors, each with groups of its own, and writes a report of each.

typedef struct {
    u64 words[BATCH_WORDS];
} JOIN(Batch, BATCH_WORDS);

MEASURING_KERNEL void NAME(const JOIN(Batch, BATCH_WORDS) batch, MEMORY_ARGUMENTS) {
    // Together they are the 32 KiB that every OpenCL device has. The report's place first holds the table of bytes.
    SHARED u64 tallies[FIELDS * GROUP];
    SHARED u64 item[MOST_ITEM_WORDS];
    SHARED u64 report[GROUP / 2];
    u32 number = 0;
#pragma unroll 1
    for (u32 left = (u32)batch.words[ITEMS]; left > 1; left -= left / 2) {
        if (part_of(batch.words[HEAD_WORDS + number + left / 2], FIRST_GROUP) <= BLOCK) number += left / 2;
    }
    u64 entry = batch.words[HEAD_WORDS + number], ticket = batch.words[FIRST_TICKET] + number;
    u32 group = (u32)BLOCK - part_of(entry, FIRST_GROUP), groups = part_of(entry, ITEM_GROUPS);
    if (THREAD < part_of(entry, ITEM_WORDS)) item[THREAD] = batch.words[part_of(entry, FIRST_WORD) + THREAD];
    LOCAL const Tensor* tensor = (LOCAL const Tensor*)item;
    LOCAL u64* tally = tallies + THREAD;
#pragma unroll
    for (u32 field = 0; field < FIELDS; field++) FIELD(field) = empty_field(field);
    BARRIER();

    bool merges = batch.words[MERGES];
    if (is_copied(tensor)) {
        copy_bytes(MEMORY(0) + tensor->address, MEMORY(1 + MOST_INPUTS) + item[2], (u32)elements_of(tensor));
    } else if (!merges) {
        if (bytes_of(dtype_of(tensor)) == 1) ((LOCAL f32*)report)[THREAD] = byte_value(dtype_of(tensor), THREAD);
        BARRIER();
        tally_share(tensor, MEMORY(0), group, groups, (LOCAL const f32*)report, tally);
    }
    if (groups > 1) {
        // A part is a tally, and in an item's first one a count of the groups that are done.
        GLOBAL volatile u64* parts = (GLOBAL u64*)(MEMORY(1 + MOST_INPUTS) + batch.words[PARTS_AT]) + (BLOCK - group) * (FIELDS + 1);
        if (!merges) {
            merge_threads(tallies, report);
            BARRIER();
            if (THREAD < FIELDS) parts[group * (FIELDS + 1) + THREAD] = report[THREAD];
            if (!is_last_group((GLOBAL u32*)(parts + FIELDS), groups, report + FIELDS)) return;
        }
        // Rows of threads take the parts in turn, so that neighbours read neighbouring words.
        u32 field = THREAD % (FIELDS + 1);
        u64 value = empty_field(field);
#pragma unroll 16
        for (u32 word = THREAD; word < groups * (FIELDS + 1); word += GROUP) value = merged_field(field, value, parts[word]);
#pragma unroll
        for (u32 other = 0; other < FIELDS; other++) FIELD(other) = other == field ? value : empty_field(other);
    }
    merge_threads(tallies, report);
    BARRIER();

    u32 kinds = (report[COUNTS] > 0) | (report[COUNTS + 1] > 0) << 1 | (report[COUNTS + 2] > 0) << 2;
    if (kinds) inspect(tensor, ALL_MEMORY, kinds, tallies, report);
    // The first word is the sum of the others and of the ticket's own, by which the host tells a whole report from what
    // it replaces. So the words may arrive in any order.
    u32 words_written = kinds ? REPORT_WORDS : 1 + FIELDS;
    if (THREAD >= words_written) return;
    u64 word = THREAD ? report[THREAD - 1] : ticket * TICKET_FACTOR;
#pragma unroll 5
    for (u32 at = 1; at < words_written && THREAD == 0; at++) word += report[at - 1];
    ((GLOBAL u64*)(MEMORY(1 + MOST_INPUTS) + batch.words[REPORTS_AT]))[number * REPORT_WORDS + THREAD] = word;
}
