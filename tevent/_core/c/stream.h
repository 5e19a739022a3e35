/* Copies into memory that this thread will not read again, and into a slab that it will. */
#ifndef TE_STREAM_H
#define TE_STREAM_H

#include <stdint.h>
#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>

/* Whole cache lines, by stores that pass the cache by. An ordinary store first reads its line from
   memory, and pushes the model's data out. */
#define TE_DEFINE_STREAM(isa, vector, load, store, stream)                                        \
    __attribute__((target(#isa))) static void te_stream_##isa(char *target, char *slab,           \
                                                              const char *source, size_t size) {  \
        for (size_t line = 0; line < size; line += 64) {                                          \
            __builtin_prefetch((const void *)((uintptr_t)source + line + 2048), 0, 2);            \
            for (size_t at = line; at < line + 64; at += sizeof(vector)) {                        \
                vector bytes = load((const void *)(source + at));                                 \
                store((void *)(slab + at), bytes);                                                \
                stream((void *)(target + at), bytes);                                             \
            }                                                                                     \
        }                                                                                         \
        _mm_sfence();                                                                             \
    }

TE_DEFINE_STREAM(sse2, __m128i, _mm_loadu_si128, _mm_storeu_si128, _mm_stream_si128)
TE_DEFINE_STREAM(avx, __m256i, _mm256_loadu_si256, _mm256_storeu_si256, _mm256_stream_si256)
#endif

/* Each byte of `source` is read once, so the two copies agree. `source` may be `slab`. */
static inline void te_stream(char *target, char *slab, const char *source, size_t size) {
    size_t done = 0;
#ifdef __x86_64__
    done = -(uintptr_t)target % 64;
    if (done > size) done = size;
    memcpy(target, memmove(slab, source, done), done);
    size_t lines = (size - done) / 64 * 64;
    if (__builtin_cpu_supports("avx")) te_stream_avx(target + done, slab + done, source + done, lines);
    else te_stream_sse2(target + done, slab + done, source + done, lines);
    done += lines;
#endif
    memcpy(target + done, memmove(slab + done, source + done, size - done), size - done);
}

#endif
