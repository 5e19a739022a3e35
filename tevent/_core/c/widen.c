#include "widen.h"

#define EACH(value)                                       \
    for (size_t i = 0; i < count; i++) out[i] = (double)(value); \
    break

static inline double magnitude(double real, double imaginary) {
    double square = real * real + imaginary * imaginary;
    return square > 0x1p-900 && square < 0x1p900 ? sqrt(square) : hypot(real, imaginary);
}

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_ADDRESS__)
__attribute__((target_clones("avx2", "default"))) /* the system chooses as it loads the library */
#endif
void te_widen(const te_dtype *dtype, const char *data, size_t count, double *restrict out) {
    switch (dtype->encoding) {
    case TE_F32: EACH(te_f32_at(data, i));
    case TE_F64: EACH(te_f64_at(data, i));
    case TE_F16: EACH(te_f16_at(data, i));
    case TE_BF16: EACH(te_bf16_at(data, i));
    case TE_I8: EACH((int8_t)data[i]);
    case TE_I16: EACH((int16_t)te_u16_at(data, i));
    case TE_I32: EACH((int32_t)te_u32_at(data, i));
    case TE_I64: EACH((int64_t)te_u64_at(data, i));
    case TE_U8: EACH((uint8_t)data[i]);
    case TE_U16: EACH(te_u16_at(data, i));
    case TE_U32: EACH(te_u32_at(data, i));
    case TE_U64: EACH(te_u64_at(data, i));
    case TE_BOOL: EACH(data[i] != 0);
    case TE_C64: EACH(magnitude(te_f32_at(data, 2 * i), te_f32_at(data, 2 * i + 1)));
    case TE_C128: EACH(magnitude(te_f64_at(data, 2 * i), te_f64_at(data, 2 * i + 1)));
    case TE_F8: EACH(dtype->table[(uint8_t)data[i]]);
    }
}
