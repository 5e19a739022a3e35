/* A copy into memory that this thread will not read again. */
#ifndef TE_STREAM_H
#define TE_STREAM_H

#include <stdint.h>
#include <string.h>

#ifdef __x86_64__
#include <emmintrin.h>

/* An ordinary store first reads its cache line from memory, and pushes the model's data out. */
static inline void te_stream(char *target, const char *source, size_t size) {
    size_t done = -(uintptr_t)target % 64;
    if (done > size) done = size;
    memcpy(target, source, done);
    for (; done + 64 <= size; done += 64)
        for (size_t at = done; at < done + 64; at += 16)
            _mm_stream_si128((void *)(target + at), _mm_loadu_si128((const void *)(source + at)));
    memcpy(target + done, source + done, size - done);
    _mm_sfence();
}
#else
#define te_stream memcpy
#endif

#endif
