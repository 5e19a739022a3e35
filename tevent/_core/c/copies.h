/* Copies tensors on a pool's threads. */
#ifndef TE_COPIES_H
#define TE_COPIES_H

#include <stdatomic.h>
#include <string.h>

#include "parallel.h"

typedef struct {
    char *target;
    const char *source;
    size_t size, numel;
} te_copy;

typedef struct {
    const te_copy *copies;
    size_t count, shares;
    atomic_size_t next;
} te_copying;

/* A share is the same fraction of every tensor. */
static void te_copy_shares(void *argument) {
    te_copying *job = argument;
    for (size_t share; (share = job->next++) < job->shares;) {
        for (const te_copy *copy = job->copies; copy < job->copies + job->count; copy++) {
            size_t length = (copy->size / job->shares / 4096 + 1) * 4096, start = share * length;
            if (start >= copy->size) continue;
            if (length > copy->size - start) length = copy->size - start;
            memcpy(copy->target + start, copy->source + start, length);
        }
    }
}

static inline void te_copy_all(const te_copy *copies, size_t count, te_pool pool) {
    int has_large = 0;
    for (size_t i = 0; i < count; i++) has_large |= copies[i].numel > TE_PIECE;
    te_copying job = {copies, count, has_large && pool.run && pool.threads > 1 ? (size_t)pool.threads : 1, 0};
    if (job.shares > 1) pool.run(te_copy_shares, &job, (unsigned)pool.threads, 0);
    else te_copy_shares(&job);
}

#endif
