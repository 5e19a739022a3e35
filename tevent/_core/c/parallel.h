/* Reduces a large tensor on the threads of a framework's OpenMP pool, which are idle meanwhile.

   The tensor is cut into pieces of a fixed size that are merged in order, so the result is the same
   to the bit for any number of threads. */
#ifndef TE_PARALLEL_H
#define TE_PARALLEL_H

#include "summary.h"

/* A runtime's GOMP_parallel, which GNU's, LLVM's and Intel's all have. */
typedef void (*te_pool_run)(void (*work)(void *), void *argument, unsigned threads, unsigned flags);

typedef struct {
    te_pool_run run; /* NULL for the calling thread alone */
    int threads;
} te_pool;

/* Adds all that the cursor has left. */
void te_summary_add_all(te_summary *summary, const te_dtype *dtype, te_cursor *cursor, te_pool pool);

#endif
