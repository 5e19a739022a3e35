/* The kernel, written once. The including file gives it an instruction set:

   KERNELS, KERNELS_NAME   the te_kernels to define
   TARGET                  the attribute that enables the instructions
   VECTOR_BYTES            the register width
   MIN_, MAX_, FMA_ F32 and F64, WIDEN_LOW, WIDEN_HIGH
   and, where an instruction beats the generic code, LOAD_F16, MIN_ABS_F32, LANE_BITS, ONE_HOT and BY_TABLE */
#include "kernel.h"
#include "widen.h"

typedef float f32s __attribute__((vector_size(VECTOR_BYTES)));
typedef double f64s __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t i32s __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t u32s __attribute__((vector_size(VECTOR_BYTES)));
typedef int64_t i64s __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t u64s __attribute__((vector_size(VECTOR_BYTES)));

#define INLINE TARGET static inline __attribute__((always_inline))
#ifdef __SANITIZE_ADDRESS__
#define UNROLLED /* with a check at every access, it would take long to compile */
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif

/* Below, `encoding` is always a constant, so each choice by it is made when compiling. */
#define SIZE_OF(encoding) ((encoding) == TE_F64 ? 8 : (encoding) == TE_F32 ? 4 : 2)

INLINE u32s load_bits(const char *data, int vector) {
    u32s bits;
    memcpy(&bits, data + vector * VECTOR_BYTES, VECTOR_BYTES);
    return bits;
}

/* Each load gives vector `v` of an even number. Lanes need not keep the elements' order. */
INLINE f32s load_bf16(const char *data, int v) {
    u32s pairs = load_bits(data, v / 2);
    return (f32s)(v % 2 ? pairs & 0xffff0000u : pairs << 16);
}

INLINE f32s load_f16(const char *data, int v) {
#ifdef LOAD_F16
    return LOAD_F16(data + v * VECTOR_BYTES / 2);
#else
    u32s half = (u32s)load_bf16(data, v);
    u32s bits = (half & 0x80000000u) | (half & 0x7fff0000u) >> 3;
    bits |= (u32s)((half & 0x7c000000u) == 0x7c000000u) & 0x7f800000u;
    return (f32s)bits * 0x1p112f;
#endif
}

INLINE f32s load_F32(te_encoding encoding, const char *data, int v) {
    if (encoding == TE_F32) return (f32s)load_bits(data, v);
    return encoding == TE_F16 ? load_f16(data, v) : load_bf16(data, v);
}

INLINE f64s load_F64(te_encoding encoding, const char *data, int v) {
    (void)encoding;
    return (f64s)load_bits(data, v);
}

INLINE double element_at(te_encoding encoding, const char *data, size_t i) {
    if (encoding == TE_F64) return te_f64_at(data, i);
    if (encoding == TE_F32) return te_f32_at(data, i);
    return encoding == TE_F16 ? te_f16_at(data, i) : te_bf16_at(data, i);
}

/* Bit i says whether a comparison held in lane i. */
INLINE uint32_t lane_bits(i32s held) {
#ifdef LANE_BITS
    return (uint32_t)LANE_BITS(held);
#else
    static const int32_t powers[] = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
    u32s each = (u32s)held & load_bits((const char *)powers, 0);
    uint32_t bits = 0;
    for (int i = 0; i < VECTOR_BYTES / 4; i++) bits += each[i];
    return bits;
#endif
}

INLINE f32s abs_F32(f32s x) { return (f32s)((i32s)x & INT32_MAX); }
INLINE f64s abs_F64(f64s x) { return (f64s)((i64s)x & INT64_MAX); }
INLINE f64s flush_F32(f32s x) { return WIDEN_LOW(x) + WIDEN_HIGH(x); }
INLINE f64s flush_F64(f64s x) { return x; }

#ifndef MIN_ABS_F32
#define MIN_ABS_F32 MIN_F32
#endif
#define MIN_ABS_F64 MIN_F64

#define OF_LANE(name) name##_F32
#define lane float
#define reals f32s
#define integers i32s
#include "kernel_reduce.h"

#define OF_LANE(name) name##_F64
#define lane double
#define reals f64s
#define integers i64s
#include "kernel_reduce.h"

#include "kernel_histogram.h"

#define DEFINE_KERNELS(DTYPE, LANE)                                                                \
    TARGET static void reduce_##DTYPE(const char *data, size_t count, double shift, double scale,  \
                                      te_block *out) {                                             \
        if (scale) reduce_in_##LANE(DTYPE, data, count, shift, scale, 1, out);                     \
        else if (shift) reduce_in_##LANE(DTYPE, data, count, shift, 0, 0, out);                    \
        else reduce_in_##LANE(DTYPE, data, count, 0, 0, 0, out);                                   \
    }                                                                                              \
    TARGET static void count_##DTYPE(const char *data, size_t count, const te_block *block,        \
                                     int64_t *histogram) {                                         \
        count_binades(DTYPE, data, count, block, histogram);                                       \
    }

DEFINE_KERNELS(TE_F32, F32)
DEFINE_KERNELS(TE_F64, F64)
DEFINE_KERNELS(TE_F16, F32)
DEFINE_KERNELS(TE_BF16, F32)

const te_kernels KERNELS = {
    KERNELS_NAME,
    {reduce_TE_F32, reduce_TE_F64, reduce_TE_F16, reduce_TE_BF16},
    {count_TE_F32, count_TE_F64, count_TE_F16, count_TE_BF16},
};
