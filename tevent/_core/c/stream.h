/* Copies into memory that this thread will not read again, and into a slab that it will. */
#ifndef TE_STREAM_H
#define TE_STREAM_H

#include <stdint.h>
#include <string.h>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

/* Each byte of `source` is read once, so the two copies agree. `source` may be `slab`. */
static inline void te_stream(char *target, char *slab, const char *source, size_t size) {
    size_t done = 0;
#ifdef __x86_64__
    /* An ordinary store first reads its cache line from memory, and pushes the model's data out. */
    done = -(uintptr_t)target % 64;
    if (done > size) done = size;
    memcpy(target, memmove(slab, source, done), done);
    for (; done + 64 <= size; done += 64) {
        for (size_t at = done; at < done + 64; at += 16) {
            __m128i bytes = _mm_loadu_si128((const void *)(source + at));
            _mm_storeu_si128((void *)(slab + at), bytes);
            _mm_stream_si128((void *)(target + at), bytes);
        }
    }
    _mm_sfence();
#endif
    memcpy(target + done, memmove(slab + done, source + done, size - done), size - done);
}

#endif
