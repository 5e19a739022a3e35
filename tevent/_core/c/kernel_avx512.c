#ifdef __x86_64__
#include <immintrin.h>

#define KERNELS te_kernels_avx512
#define KERNELS_NAME "avx512"
#define TARGET __attribute__((target("avx512f,avx512dq")))
#define VECTOR_BYTES 64
#define MIN_F32 _mm512_min_ps
#define MAX_F32 _mm512_max_ps
#define FMA_F32 _mm512_fmadd_ps
#define MIN_F64 _mm512_min_pd
#define MAX_F64 _mm512_max_pd
#define FMA_F64 _mm512_fmadd_pd
#define WIDEN_LOW(x) _mm512_cvtps_pd(_mm512_castps512_ps256(x))
#define WIDEN_HIGH(x) _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1))
#define LOAD_F16(data) _mm512_cvtph_ps(_mm256_loadu_si256((const void *)(data)))
#define LANE_BITS(held) _mm512_movepi32_mask((__m512i)(held))
#define ONE_HOT(place) _mm512_sllv_epi32(_mm512_set1_epi32(1), (__m512i)(place))
#define BY_TABLE(table, a, b, c) _mm512_ternarylogic_epi32((__m512i)(a), (__m512i)(b), (__m512i)(c), table)

#include "kernel_body.h"
#endif
