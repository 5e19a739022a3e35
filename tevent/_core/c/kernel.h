/* The vector kernels: one read of a short block gives its sums, extremes and zero count.

   A kernel tests nothing. A NaN or Inf in the block, or an overflow, shows as a sum that is not
   finite; summary.c judges each result and redoes the blocks that it cannot trust. No float32 sum
   is more than 13 roundings deep before it moves to float64. */
#ifndef TE_KERNEL_H
#define TE_KERNEL_H

#include "view.h"

#define TE_BLOCK 8192 /* the most elements in one call */

typedef struct {
    double sum, sum_squares; /* of x - shift */
    double sum_abs, min, max, abs_min;
    int64_t zeros;
} te_block;

/* `count` is 1 to TE_BLOCK. Below float64, `shift` must be a float32 value. */
typedef void te_kernel(const char *data, size_t count, double shift, te_block *out);

typedef struct {
    const char *name;
    te_kernel *reduce[TE_BF16 + 1];
} te_kernels;

/* Those that this processor runs, widest first; NULL past the last. */
const te_kernels *te_supported_kernels(int index);

#endif
