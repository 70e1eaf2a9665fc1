// What differs between CUDA and OpenCL in `measure`. Memory 0 has the tensor, the next its op's inputs, and the last
// what the kernel writes.

#ifdef __OPENCL_VERSION__

// PoCL 3.1 loses the address of a kernel's shared memory in a function that stays a call.
#undef INLINE
#define INLINE static inline __attribute__((always_inline))
#define MEASURING_KERNEL KERNEL
#define MEMORY_ARGUMENTS Bytes b0, Bytes b1, Bytes b2, Bytes b3, Bytes b4, Bytes b5
#define ALL_MEMORY b0, b1, b2, b3, b4, b5
#define MEMORY(number) ((number) == 0 ? b0 : (number) == 1 ? b1 : (number) == 2 ? b2 : (number) == 3 ? b3 : (number) == 4 ? b4 : b5)

// PoCL 3.1 crashes as it compiles those loops.
#ifdef POCL_DEVICE_ADDRESS_BITS
#define READS_VECTORS 0
#else
#define READS_VECTORS 1
#endif

INLINE f32 f16_value(u32 bits) { return f32_from_bits(widen_f16(bits)); }
INLINE f32 one_unless_zero(f32 value) { return value != 0 ? 1.0f : 0.0f; }

// Groups cannot see each other's work, so a second launch merges it.
INLINE bool is_last_group(GLOBAL u32* done, u32 groups, LOCAL u64* shared) { return false; }

// A kernel cannot reach main memory, so the host never asks for this.
INLINE void copy_bytes(Bytes from, Bytes to, u32 bytes) {}

#else

// Four groups on a multiprocessor keep enough loads in flight.
#define MEASURING_KERNEL extern "C" __global__ __launch_bounds__(GROUP, 4)
// The origin is null. The compiler knows that what is added to an argument lies in global memory.
#define MEMORY_ARGUMENTS Bytes origin
#define ALL_MEMORY origin
#define MEMORY(number) origin
#define READS_VECTORS 1

INLINE f32 f16_value(u32 bits) {
    f32 value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((u16)bits));
    return value;
}

// One instruction, where the compiler would take two.
INLINE f32 one_unless_zero(f32 value) {
    f32 one;
    asm("set.neu.f32.f32 %0, %1, 0f00000000;" : "=f"(one) : "f"(value));
    return one;
}

// All threads call it, once they have written the group's part. The count goes back to 0 for the next launch.
INLINE bool is_last_group(u32* done, u32 groups, u64* shared) {
    __threadfence();
    BARRIER();
    if (THREAD == 0) *shared = atomicInc(done, groups - 1) == groups - 1;
    __threadfence();
    BARRIER();
    return *shared;
}

// The bytes are in main memory before the report that follows them.
INLINE void copy_bytes(Bytes from, Bytes to, u32 bytes) {
    u32 words = (u64)from % 4 ? 0 : bytes / 4;
#pragma unroll 4
    for (u32 at = THREAD; at < words; at += GROUP) ((u32*)to)[at] = ((u32*)from)[at];
#pragma unroll 1
    for (u32 at = 4 * words + THREAD; at < bytes; at += GROUP) to[at] = from[at];
    __threadfence_system();
}

#endif

typedef uint4 Vector;
