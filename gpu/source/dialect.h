// What differs between CUDA and OpenCL. The host defines HAS_F64 and the constants that both sides must agree on.

#ifdef __OPENCL_VERSION__

#pragma OPENCL FP_CONTRACT OFF
#if HAS_F64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

typedef long i64;
typedef ulong u64;
#define KERNEL __kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
#define INLINE static inline
#define OUTLINE static __attribute__((noinline))
#define GLOBAL __global
#define SHARED __local
#define LOCAL __local
#define TABLE __constant
#define THREAD ((u32)get_local_id(0))
#define BLOCK ((u64)get_group_id(0))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#define f32_from_bits(bits) as_float((uint)(bits))
#define f32_bits(x) as_uint(x)
#define f64_from_bits(bits) as_double((ulong)(bits))
#define f64_bits(x) as_ulong(x)
#define high_product(a, b) mul_hi((ulong)(a), (ulong)(b))
#define leading_zeros(x) ((i32)clz((ulong)(x)))

#else

typedef long long i64;
typedef unsigned long long u64;
#define KERNEL extern "C" __global__ __launch_bounds__(GROUP)
#define INLINE static __device__ __forceinline__
#define OUTLINE static __device__ __noinline__
#define GLOBAL
#define SHARED __shared__ __align__(16)
#define LOCAL
#define TABLE static __constant__
#define THREAD threadIdx.x
#define BLOCK ((u64)blockIdx.x)
#define BARRIER() __syncthreads()
#define f32_from_bits(bits) __uint_as_float((u32)(bits))
#define f32_bits(x) __float_as_uint(x)
#define f64_from_bits(bits) __longlong_as_double((i64)(bits))
#define f64_bits(x) ((u64)__double_as_longlong(x))
#define high_product(a, b) __umul64hi(a, b)
#define leading_zeros(x) __clzll((i64)(x))

#endif

typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned int u32;
typedef float f32;
#if HAS_F64
typedef double f64;
#endif
typedef GLOBAL u8* Bytes;

#define SIGN_64 ((u64)1 << 63)
#define JOINED(a, b) a##b
#define JOIN(a, b) JOINED(a, b)

// A GPU has no 64-bit divider, and most indices are small.
INLINE u64 quotient(u64 dividend, u64 divisor) {
    return (dividend | divisor) >> 32 ? dividend / divisor : (u32)dividend / (u32)divisor;
}
