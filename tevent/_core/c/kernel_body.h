/* The kernel, written once. The including file gives it an instruction set:

   KERNELS, KERNELS_NAME   the te_kernels to define
   TARGET                  the attribute that enables the instructions
   VECTOR_BYTES            the register width
   MIN_, MAX_, FMA_ F32 and F64, WIDEN_LOW, WIDEN_HIGH, and optionally LOAD_F16 */
#include "kernel.h"
#include "widen.h"

typedef float f32s __attribute__((vector_size(VECTOR_BYTES)));
typedef double f64s __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t i32s __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t u32s __attribute__((vector_size(VECTOR_BYTES)));
typedef int64_t i64s __attribute__((vector_size(VECTOR_BYTES)));

#define INLINE TARGET static inline __attribute__((always_inline))
#define ROUND 4            /* vectors loaded together and summed as a tree */
#define ROUNDS_PER_FLUSH 8 /* rounds summed in their own precision before moving to float64 */
#define PREFETCH_BYTES 2048

INLINE u32s load_bits(const char *data, int vector) {
    u32s bits;
    memcpy(&bits, data + vector * VECTOR_BYTES, VECTOR_BYTES);
    return bits;
}

/* Each gives vector `v` of a round. Lanes need not keep the elements' order. */
INLINE f32s load_f32(const char *data, int v) { return (f32s)load_bits(data, v); }
INLINE f64s load_f64(const char *data, int v) { return (f64s)load_bits(data, v); }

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

INLINE f32s abs_F32(f32s x) { return (f32s)((i32s)x & INT32_MAX); }
INLINE f64s abs_F64(f64s x) { return (f64s)((i64s)x & INT64_MAX); }
INLINE f64s flush_F32(f32s x) { return WIDEN_LOW(x) + WIDEN_HIGH(x); }
INLINE f64s flush_F64(f64s x) { return x; }

INLINE void add_extremes(te_block *block, double min, double max, double abs_min) {
    block->min = min < block->min ? min : block->min;
    block->max = max > block->max ? max : block->max;
    block->abs_min = abs_min < block->abs_min ? abs_min : block->abs_min;
}

#define TREE(op, v) op(op(v[0], v[1]), op(v[2], v[3]))
#define ADD(a, b) ((a) + (b))

/* `lane` and `LANE` name the type that the arithmetic is done in. */
#define DEFINE_KERNEL(dtype, element_size, lane, LANE, reals, integers)                           \
    TARGET static void reduce_##dtype(const char *data, size_t count, double shift, te_block *out) { \
        enum { LANES = VECTOR_BYTES / sizeof(lane), ROUND_BYTES = ROUND * LANES * element_size }; \
        const reals zero = {0}, shifts = zero + (lane)shift;                                      \
        reals min = zero + (lane)INFINITY, max = -min, abs_min = min;                             \
        integers zeros = {0};                                                                     \
        f64s sum = {0}, sum_squares = {0}, sum_abs = {0};                                         \
                                                                                                  \
        for (size_t rounds = count / (ROUND * LANES); rounds;) {                                  \
            reals part = zero, part_squares = zero, part_abs = zero;                              \
            size_t batch = rounds < ROUNDS_PER_FLUSH ? rounds : ROUNDS_PER_FLUSH;                 \
            for (rounds -= batch; batch; batch--, data += ROUND_BYTES) {                          \
                reals x[ROUND], a[ROUND], d[ROUND];                                               \
                for (int line = 0; line < ROUND_BYTES; line += 64)                                \
                    __builtin_prefetch((const void *)((uintptr_t)data + PREFETCH_BYTES + line));  \
                _Pragma("GCC unroll 4") for (int v = 0; v < ROUND; v++) {                         \
                    x[v] = load_##dtype(data, v);                                                 \
                    a[v] = abs_##LANE(x[v]);                                                      \
                    d[v] = x[v] - shifts;                                                         \
                    zeros -= (integers)((integers)a[v] == 0);                                     \
                }                                                                                 \
                min = MIN_##LANE(min, TREE(MIN_##LANE, x));                                       \
                max = MAX_##LANE(max, TREE(MAX_##LANE, x));                                       \
                abs_min = MIN_##LANE(abs_min, TREE(MIN_##LANE, a));                               \
                part_abs += TREE(ADD, a);                                                         \
                part += TREE(ADD, d);                                                             \
                reals squares = FMA_##LANE(d[1], d[1], d[0] * d[0]);                              \
                part_squares += FMA_##LANE(d[3], d[3], FMA_##LANE(d[2], d[2], squares));          \
            }                                                                                     \
            sum += flush_##LANE(part);                                                            \
            sum_squares += flush_##LANE(part_squares);                                            \
            sum_abs += flush_##LANE(part_abs);                                                    \
        }                                                                                         \
                                                                                                  \
        te_block block = {0, 0, 0, INFINITY, -INFINITY, INFINITY, 0};                             \
        for (int i = 0; i < LANES; i++) {                                                         \
            add_extremes(&block, min[i], max[i], abs_min[i]);                                     \
            block.zeros += zeros[i];                                                              \
        }                                                                                         \
        for (int i = 0; i < VECTOR_BYTES / 8; i++) {                                              \
            block.sum += sum[i];                                                                  \
            block.sum_squares += sum_squares[i];                                                  \
            block.sum_abs += sum_abs[i];                                                          \
        }                                                                                         \
        for (size_t i = 0; i < count % (ROUND * LANES); i++) {                                    \
            double x = te_##dtype##_at(data, i);                                                  \
            add_extremes(&block, x, x, fabs(x));                                                  \
            block.zeros += x == 0;                                                                \
            block.sum += x - shift;                                                               \
            block.sum_squares += (x - shift) * (x - shift);                                       \
            block.sum_abs += fabs(x);                                                             \
        }                                                                                         \
        *out = block;                                                                             \
    }

DEFINE_KERNEL(f32, 4, float, F32, f32s, i32s)
DEFINE_KERNEL(f64, 8, double, F64, f64s, i64s)
DEFINE_KERNEL(f16, 2, float, F32, f32s, i32s)
DEFINE_KERNEL(bf16, 2, float, F32, f32s, i32s)

const te_kernels KERNELS = {
    KERNELS_NAME,
    {[TE_F32] = reduce_f32, [TE_F64] = reduce_f64, [TE_F16] = reduce_f16, [TE_BF16] = reduce_bf16},
};
