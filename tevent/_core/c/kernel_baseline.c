/* The instructions that every processor of the architecture has. */
#define KERNELS te_kernels_baseline
#define TARGET
#define VECTOR_BYTES 16

#if defined(__x86_64__)
#include <emmintrin.h>
#define KERNELS_NAME "sse2"
#define MIN_F32 _mm_min_ps
#define MAX_F32 _mm_max_ps
#define FMA_F32(a, b, c) ((a) * (b) + (c))
#define MIN_F64 _mm_min_pd
#define MAX_F64 _mm_max_pd
#define FMA_F64 FMA_F32
#define WIDEN_LOW _mm_cvtps_pd
#define WIDEN_HIGH(x) _mm_cvtps_pd(_mm_movehl_ps(x, x))
#define LANE_BITS(held) _mm_movemask_ps((__m128)(held))
/* There is no shift by a vector, so 2^place is made as a float. 2^31 converts to the sign bit. */
#define ONE_HOT(place) ((i32s)_mm_cvttps_epi32((__m128)(((place) + 127) << 23)) & ((place) < 32))

#elif defined(__aarch64__)
#include <arm_neon.h>
#define KERNELS_NAME "neon"
#define MIN_F32 vminq_f32
#define MAX_F32 vmaxq_f32
#define FMA_F32(a, b, c) vfmaq_f32(c, a, b)
#define MIN_F64 vminq_f64
#define MAX_F64 vmaxq_f64
#define FMA_F64(a, b, c) vfmaq_f64(c, a, b)
#define WIDEN_LOW(x) vcvt_f64_f32(vget_low_f32(x))
#define WIDEN_HIGH vcvt_high_f64_f32
#define LOAD_F16(data) vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8((const uint8_t *)(data))))

#else
#error "tevent has kernels for x86-64 and AArch64 only"
#endif

#include "kernel_body.h"
