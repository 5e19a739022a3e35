/* Every count and statistic of a tensor, merged block by block.

   Counts, minima and maxima are exact. The rest are within 1e-6 of a float64 reference: relative,
   and for the mean relative to abs_mean. Statistics cover the finite elements only. */
#ifndef TE_SUMMARY_H
#define TE_SUMMARY_H

#include "kernel.h"

/* In units of 2^exponent, so that the squares of any float64 fit. The mean is origin + offset,
   which keeps its low digits where it is far larger than the deviation. */
typedef struct {
    int64_t count;
    int exponent;
    double origin, offset, squared_deviations, sum_abs;
} te_moments;

typedef struct {
    const te_kernels *kernels;
    int64_t *histogram; /* borrowed and zeroed by the caller, or NULL */
    te_moments moments;
    int careful, widens, exponent; /* how the next block is first tried, going by the latest */
    double last_sum_abs;           /* of the latest block */
    int64_t nan_count, posinf_count, neginf_count, zero_count;
    double min, max, abs_min;
} te_summary;

/* In the order of the events table's columns. */
typedef struct {
    int64_t counts[4];    /* nan, posinf, neginf, zero */
    int has_finite;       /* if not, `statistics` is unset */
    double statistics[8]; /* min, max, mean, std, abs_min, abs_max, abs_mean, l2 */
} te_statistics;

/* What a device reports of some of a tensor's elements. The last six are as in te_moments. */
typedef struct {
    double nan_count, posinf_count, neginf_count, zero_count;
    double min, max, abs_min;
    double count, exponent, origin, offset, squared_deviations, sum_abs;
} te_part;

/* The keys that a dtype's elements can have are 0, and these with either sign. */
typedef struct {
    int lowest, highest;
} te_keys;

static inline te_keys te_keys_of(const te_dtype *dtype) {
    if (dtype->encoding == TE_F64 || dtype->encoding == TE_C128) return (te_keys){1, TE_HISTOGRAM_ZERO};
    return (te_keys){1075 - 149, 1075 + 128};
}

/* Zeroes a histogram that has no other keys. */
void te_histogram_clear(int64_t *histogram, te_keys keys);

void te_summary_open(te_summary *summary, const te_kernels *kernels, int64_t *histogram);

/* Adds the cursor's next `count` elements, and packs them into `copy` unless it is NULL. */
void te_summary_add(te_summary *summary, const te_dtype *dtype, te_cursor *cursor, int64_t count,
                    char *copy);

/* Leaves the histograms alone. */
void te_summary_merge(te_summary *summary, const te_summary *parts, int count);

void te_summary_add_part(te_summary *summary, const te_part *part);

void te_summary_finish(const te_summary *summary, te_statistics *out);

#endif
