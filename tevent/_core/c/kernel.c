#include "kernel.h"

extern const te_kernels te_kernels_baseline, te_kernels_avx2, te_kernels_avx512;

const te_kernels *te_supported_kernels(int index) {
#ifdef __x86_64__
    /* Every processor with AVX2 and FMA has F16C, which older compilers cannot ask about. */
    int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    int avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq");
    if (avx2 && avx512 && index-- == 0) return &te_kernels_avx512;
    if (avx2 && index-- == 0) return &te_kernels_avx2;
#endif
    return index == 0 ? &te_kernels_baseline : NULL;
}
