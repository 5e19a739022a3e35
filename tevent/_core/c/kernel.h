/* The vector kernels: one read of a short block gives its sums, extremes and counts.

   The quick kernel tests nothing. A NaN or Inf in the block, or an overflow, shows as a sum that is not
   finite; summary.c judges each result, and has the careful kernel redo the blocks that it cannot trust.
   No float32 sum is more than 13 roundings deep before it moves to float64. */
#ifndef TE_KERNEL_H
#define TE_KERNEL_H

#include "view.h"

#define TE_BLOCK 8192 /* the most elements in one call */

/* Bin TE_HISTOGRAM_ZERO + k counts the key k = sign * (floor(log2 |x|) + 1075). */
#define TE_HISTOGRAM_ZERO 2098
#define TE_HISTOGRAM_BINS (2 * TE_HISTOGRAM_ZERO + 1)

typedef struct {
    double sum, sum_squares; /* of x * scale - shift */
    double sum_abs;          /* of x * scale */
    double min, max, abs_min;
    int zeros, finite, posinfs, neginfs;
} te_block;

/* `count` is 1 to TE_BLOCK. A `scale` of 0 chooses the quick kernel, which does not scale. A power of two
   chooses the careful one, which leaves out what is not finite, and whose extremes and counts hold even
   where its sums overflow. Below float64, `shift` must be a float32 value, and `scale` 0 or 1. */
typedef void te_kernel(const char *data, size_t count, double shift, double scale, te_block *out);

/* Adds the finite elements to `histogram`. `block` has their true extremes and counts. */
typedef void te_counter(const char *data, size_t count, const te_block *block, int64_t *histogram);

typedef struct {
    const char *name;
    te_kernel *reduce[TE_BF16 + 1];
    te_counter *count[TE_BF16 + 1];
} te_kernels;

/* Those that this processor runs, widest first; NULL past the last. */
const te_kernels *te_supported_kernels(int index);

#endif
