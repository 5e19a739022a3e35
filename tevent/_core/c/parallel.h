/* Reduces tensors on the threads of a framework's OpenMP pool, which are idle meanwhile.

   A large tensor is cut into pieces of a fixed size that are merged in order, so its result is the
   same to the bit for any number of threads, and whichever tensors are reduced with it. */
#ifndef TE_PARALLEL_H
#define TE_PARALLEL_H

#include "summary.h"

/* A runtime's GOMP_parallel, which GNU's, LLVM's and Intel's all have. */
typedef void (*te_pool_run)(void (*work)(void *), void *argument, unsigned threads, unsigned flags);

/* The elements in a piece. Only a larger tensor may wake the pool, as in PyTorch's own operators: GNU's
   runtime hangs in a forked child, where a script with small tensors would never have called it. */
#define TE_PIECE (4 * TE_BLOCK)

typedef struct {
    te_pool_run run; /* NULL for the calling thread alone */
    int threads;
} te_pool;

/* Stands for adding to `summary` all that the cursor has left. */
typedef struct {
    te_summary *summary;
    const te_dtype *dtype;
    te_cursor *cursor;
    const char *minus; /* NULL, or elements to subtract from those of a dense cursor */
} te_task;

static inline int te_can_subtract(const te_dtype *dtype) {
    return dtype->encoding == TE_F32 || dtype->encoding == TE_F64 || dtype->encoding == TE_BF16;
}

void te_run_tasks(const te_task *tasks, int count, te_pool pool);

static inline void te_summary_add_all(te_summary *summary, const te_dtype *dtype, te_cursor *cursor,
                                      te_pool pool) {
    te_run_tasks(&(te_task){summary, dtype, cursor, NULL}, 1, pool);
}

#endif
