#include "summary.h"

#include "float_mode.h"
#include "widen.h"

#define WIDE_BLOCK 1024 /* elements widened at a time, to stay in the first-level cache */
#define GATHER_BYTES 16384
#define SHIFT_TRIES 3
#define MOST_CANCELLATION 2 /* the factor by which it may magnify the rounding of a block's sums */

static inline size_t at_most(size_t count, size_t limit) { return count < limit ? count : limit; }
static inline double lesser(double a, double b) { return a < b ? a : b; }
static inline double greater(double a, double b) { return a > b ? a : b; }
static inline double scaled(double x, int exponent) { return exponent ? ldexp(x, exponent) : x; }

static void rescale(te_moments *moments, int exponent) {
    int by = moments->exponent - exponent;
    moments->origin = ldexp(moments->origin, by);
    moments->offset = ldexp(moments->offset, by);
    moments->sum_abs = ldexp(moments->sum_abs, by);
    moments->squared_deviations = ldexp(moments->squared_deviations, 2 * by);
    moments->exponent = exponent;
}

static inline double mean_gap(const te_moments *from, const te_moments *to) {
    return (to->origin - from->origin) + (to->offset - from->offset);
}

/* What merging `part` adds to the squared deviations of `total` (Chan's formula). */
static inline double added_deviations(const te_moments *total, const te_moments *part) {
    double gap = mean_gap(total, part), share = (double)part->count / (double)(total->count + part->count);
    return part->squared_deviations + gap * gap * (double)total->count * share;
}

static void merge_moments(te_moments *total, te_moments part) {
    if (!total->count) {
        *total = part;
        return;
    }
    if (total->exponent != part.exponent) {
        /* The larger scale wins, but all-zero moments have none. */
        if (part.sum_abs == 0 || (total->sum_abs != 0 && total->exponent > part.exponent))
            rescale(&part, total->exponent);
        else
            rescale(total, part.exponent);
    }
    total->squared_deviations += added_deviations(total, &part);
    total->count += part.count;
    total->offset += mean_gap(total, &part) * ((double)part.count / (double)total->count);
    total->sum_abs += part.sum_abs;
}

static inline int squares_fit_float64(double abs_max) {
    return abs_max == 0 || (abs_max > 0x1p-400 && abs_max < 0x1p400);
}

/* Adds a block of elements in units of 2^exponent, all but its extremes, which it leaves in `block`.
   Returns 0, having added nothing, if the block needs the careful path.

   Deviations come from sums around a shift, and cancel unless the shift is near the mean. The
   running mean nearly always serves; where it does not, the block's own mean is tried. */
static int add_moments(te_summary *summary, te_encoding encoding, const char *data, size_t count,
                       int exponent, te_block *block) {
    static const te_moments nothing;
    const te_moments *total = summary->moments.exponent == exponent ? &summary->moments : &nothing;
    double n = (double)count, shift = total->origin + total->offset;
    te_moments part;
    /* A shift that dwarfs the elements, as after an outlier, would round them away in float32. */
    if (encoding != TE_F64 && n * fabs(shift) > 2 * summary->last_sum_abs) shift = 0;

    for (int tries = 1;; tries++) {
        if (encoding != TE_F64) shift = (float)shift;
        summary->kernels->reduce[encoding](data, count, shift, block);
        if (!isfinite(block->sum_abs + block->sum_squares)) return 0;
        if (encoding == TE_F64 && !squares_fit_float64(greater(-block->min, block->max))) return 0;
        if (block->min == block->max) {
            part = (te_moments){(int64_t)count, exponent, block->min, 0, 0, n * block->abs_min};
            break;
        }
        if (encoding != TE_F64 && block->sum_squares < n * 0x1p-100) return 0; /* underflow */

        double offset = block->sum / n;
        double deviations = greater(block->sum_squares - block->sum * offset, 0);
        part = (te_moments){(int64_t)count, exponent, shift, offset, deviations, block->sum_abs};
        if (block->sum_squares <= MOST_CANCELLATION * added_deviations(total, &part)) break;
        if (tries == SHIFT_TRIES) {
            if (encoding == TE_F64) break; /* with 29 bits to spare */
            return 0;
        }
        shift += offset;
    }
    merge_moments(&summary->moments, part);
    summary->last_sum_abs = part.sum_abs;
    return 1;
}

static inline void add_extremes(te_summary *summary, const te_block *block) {
    summary->min = lesser(summary->min, block->min);
    summary->max = greater(summary->max, block->max);
    summary->abs_min = lesser(summary->abs_min, block->abs_min);
    summary->zero_count += block->zeros;
}

static int add_directly(te_summary *summary, te_encoding encoding, const char *data, size_t count) {
    te_block block;
    if (!add_moments(summary, encoding, data, count, 0, &block)) return 0;
    add_extremes(summary, &block);
    return 1;
}

/* Counts and removes what is not finite, then scales the rest if their squares would not fit. */
static void add_carefully(te_summary *summary, double *values, size_t count) {
    size_t finite = 0;
    int64_t nans = 0, posinfs = 0;
    for (size_t i = 0; i < count; i++) {
        double x = values[i];
        values[finite] = x;
        finite += fabs(x) < INFINITY;
        nans += x != x;
        posinfs += x == INFINITY;
    }
    summary->nan_count += nans;
    summary->posinf_count += posinfs;
    summary->neginf_count += (int64_t)(count - finite) - nans - posinfs;
    if (!finite || add_directly(summary, TE_F64, (const char *)values, finite)) return;

    te_block block; /* its extremes hold even where its sums overflowed */
    int exponent;
    summary->kernels->reduce[TE_F64]((const char *)values, finite, 0, &block);
    add_extremes(summary, &block);
    frexp(greater(-block.min, block.max), &exponent);
    for (size_t i = 0; i < finite; i++) values[i] = ldexp(values[i], -exponent);
    add_moments(summary, TE_F64, (const char *)values, finite, exponent, &block);
}

static void count_exponents(int64_t *histogram, const double *values, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint64_t bits = te_u64_at((const char *)values, i), magnitude = bits & INT64_MAX;
        int biased = (int)(magnitude >> 52);
        if (biased == 0x7ff) continue;
        int key = biased ? biased + 52 : magnitude ? 64 - __builtin_clzll(magnitude) : 0;
        histogram[TE_HISTOGRAM_ZERO + (bits >> 63 ? -key : key)]++;
    }
}

static void add_block(te_summary *summary, const te_dtype *dtype, const char *data, size_t count) {
    int added = dtype->encoding <= TE_BF16 && add_directly(summary, dtype->encoding, data, count);
    if (added && !summary->histogram) return;

    double wide[WIDE_BLOCK];
    for (size_t done = 0; done < count; done += WIDE_BLOCK) {
        size_t part = at_most(count - done, WIDE_BLOCK);
        te_widen(dtype, data + done * (size_t)dtype->size, part, wide);
        if (summary->histogram) count_exponents(summary->histogram, wide, part);
        if (!added && !add_directly(summary, TE_F64, (const char *)wide, part))
            add_carefully(summary, wide, part);
    }
}

void te_summary_open(te_summary *summary, const te_kernels *kernels, int64_t *histogram) {
    *summary = (te_summary){.kernels = kernels, .histogram = histogram,
                            .min = INFINITY, .max = -INFINITY, .abs_min = INFINITY};
}

void te_summary_add(te_summary *summary, const te_dtype *dtype, te_cursor *cursor, int64_t count,
                    char *copy) {
    char gathered[GATHER_BYTES];
    size_t size = (size_t)dtype->size, block = TE_BLOCK;
    if (!copy && !te_cursor_is_dense(cursor)) block = at_most(GATHER_BYTES / size, TE_BLOCK);
    uint64_t mode = te_honour_subnormals();

    for (size_t done = 0; done < (size_t)count; done += block) {
        size_t part = at_most((size_t)count - done, block);
        char *target = copy ? copy + done * size : gathered;
        const char *data = te_cursor_read(cursor, (int64_t)part, target);
        add_block(summary, dtype, data, part);
        if (copy && data != target) memcpy(target, data, part * size);
    }
    te_restore_float_mode(mode);
}

void te_summary_merge(te_summary *summary, const te_summary *parts, int count) {
    uint64_t mode = te_honour_subnormals();
    for (const te_summary *part = parts; part < parts + count; part++) {
        te_block extremes = {.min = part->min, .max = part->max, .abs_min = part->abs_min,
                             .zeros = part->zero_count};
        add_extremes(summary, &extremes);
        if (part->moments.count) merge_moments(&summary->moments, part->moments);
        summary->nan_count += part->nan_count;
        summary->posinf_count += part->posinf_count;
        summary->neginf_count += part->neginf_count;
    }
    te_restore_float_mode(mode);
}

void te_summary_add_part(te_summary *summary, const te_part *part) {
    te_summary same;
    te_summary_open(&same, NULL, NULL);
    same.nan_count = (int64_t)part->nan_count;
    same.posinf_count = (int64_t)part->posinf_count;
    same.neginf_count = (int64_t)part->neginf_count;
    same.zero_count = (int64_t)part->zero_count;
    if (part->count > 0) {
        same.min = part->min, same.max = part->max, same.abs_min = part->abs_min;
        same.moments = (te_moments){(int64_t)part->count, (int)part->exponent, part->origin,
                                    part->offset, part->squared_deviations, part->sum_abs};
    }
    te_summary_merge(summary, &same, 1);
}

void te_summary_finish(const te_summary *summary, te_statistics *out) {
    const te_moments *moments = &summary->moments;
    out->counts[0] = summary->nan_count;
    out->counts[1] = summary->posinf_count;
    out->counts[2] = summary->neginf_count;
    out->counts[3] = summary->zero_count;
    out->has_finite = moments->count > 0;
    if (!out->has_finite) return;

    uint64_t mode = te_honour_subnormals();
    double n = (double)moments->count, mean = moments->origin + moments->offset;
    double abs_max = greater(fabs(summary->min), fabs(summary->max));
    int exponent = moments->exponent;
    /* Rounding must not carry a mean past the extremes, least of all to infinity. */
    out->statistics[0] = summary->min;
    out->statistics[1] = summary->max;
    out->statistics[2] = greater(summary->min, lesser(scaled(mean, exponent), summary->max));
    out->statistics[3] = lesser(scaled(sqrt(moments->squared_deviations / n), exponent), abs_max);
    out->statistics[4] = summary->abs_min;
    out->statistics[5] = abs_max;
    out->statistics[6] = greater(summary->abs_min, lesser(scaled(moments->sum_abs / n, exponent), abs_max));
    out->statistics[7] = scaled(sqrt(moments->squared_deviations + n * mean * mean), exponent);
    te_restore_float_mode(mode);
}
