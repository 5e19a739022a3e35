#ifdef __x86_64__
#include <immintrin.h>

#define KERNELS te_kernels_avx2
#define KERNELS_NAME "avx2"
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define VECTOR_BYTES 32
#define MIN_F32 _mm256_min_ps
#define MAX_F32 _mm256_max_ps
#define FMA_F32 _mm256_fmadd_ps
#define MIN_F64 _mm256_min_pd
#define MAX_F64 _mm256_max_pd
#define FMA_F64 _mm256_fmadd_pd
#define WIDEN_LOW(x) _mm256_cvtps_pd(_mm256_castps256_ps128(x))
#define WIDEN_HIGH(x) _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1))
#define LOAD_F16(data) _mm256_cvtph_ps(_mm_loadu_si128((const void *)(data)))
/* Magnitudes are ordered as their bits are, and more of the processor's units compare integers. */
#define MIN_ABS_F32(a, b) (f32s)_mm256_min_epi32((__m256i)(a), (__m256i)(b))
#define LANE_BITS(held) _mm256_movemask_ps((__m256)(held))
#define ONE_HOT(place) _mm256_sllv_epi32(_mm256_set1_epi32(1), (__m256i)(place))

#include "kernel_body.h"
#endif
