/* Elements of any dtype as doubles. */
#ifndef TE_WIDEN_H
#define TE_WIDEN_H

#include <math.h>
#include <string.h>

#include "view.h"

#define TE_LOADER(name, type)                             \
    static inline type name(const char *data, size_t i) { \
        type value;                                       \
        memcpy(&value, data + i * sizeof value, sizeof value); \
        return value;                                     \
    }
TE_LOADER(te_f32_at, float)
TE_LOADER(te_f64_at, double)
TE_LOADER(te_u16_at, uint16_t)
TE_LOADER(te_u32_at, uint32_t)
TE_LOADER(te_u64_at, uint64_t)

static inline float te_float_of_bits(uint32_t bits) { return te_f32_at((const char *)&bits, 0); }

static inline float te_bf16_at(const char *data, size_t i) {
    return te_float_of_bits((uint32_t)te_u16_at(data, i) << 16);
}

static inline float te_f16_at(const char *data, size_t i) {
    uint32_t half = te_u16_at(data, i);
    uint32_t bits = (half & 0x8000) << 16 | (half & 0x7fff) << 13;
    if ((half & 0x7c00) == 0x7c00) bits |= 0x7f800000;
    return te_float_of_bits(bits) * 0x1p112f; /* corrects the exponent's bias, subnormals too */
}

/* Exact, except that integers above 2^53 round and complex numbers give their magnitude. */
void te_widen(const te_dtype *dtype, const char *data, size_t count, double *restrict out);

#endif
