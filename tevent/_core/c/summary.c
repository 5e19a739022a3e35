#include "summary.h"

#include "float_mode.h"
#include "widen.h"

#define WIDE_BLOCK 1024 /* elements widened at a time, to stay in the first-level cache */
#define GATHER_BYTES 16384
#define PROBE 128 /* elements */
#define MOST_TRIES 6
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

static inline int squares_fit_float64(double abs_max) { return abs_max > 0x1p-400 && abs_max < 0x1p400; }

/* The unit that brings `abs_max` to about 1, as far as a double can hold its inverse. */
static int fitting_exponent(double abs_max) {
    int exponent;
    frexp(abs_max, &exponent);
    return exponent < -1022 ? -1022 : exponent > 1022 ? 1022 : exponent;
}

/* The mean, or 0 where that is near enough to it, since the kernel is quicker without a shift. */
static inline double shift_for(double count, double mean, double squared_deviations) {
    return count * mean * mean > 0.7 * squared_deviations ? mean : 0;
}

/* With no earlier block to go by, the first few elements suggest a shift, and whether care is needed. */
static double probe(te_summary *summary, te_encoding encoding, const char *data) {
    te_block block;
    summary->kernels->reduce[encoding](data, PROBE, 0, 0, &block);
    if (isfinite(block.sum_squares))
        return shift_for(PROBE, block.sum / PROBE, block.sum_squares - block.sum * block.sum / PROBE);
    summary->careful = 1;
    return 0;
}

/* Adds a block's moments, and leaves its extremes and counts in `block`. Returns 0, having added nothing,
   if it takes float64 arithmetic to keep the bound.

   Deviations come from sums around a shift, and cancel unless the shift is near the mean. The
   running mean nearly always serves; where it does not, the block's own mean is tried. */
static int add_moments(te_summary *summary, te_encoding encoding, const char *data, size_t count,
                       te_block *block) {
    static const te_moments nothing;
    const int is_single = encoding != TE_F64;
    int exponent = summary->exponent;
    const te_moments *total = summary->moments.exponent == exponent ? &summary->moments : &nothing;
    double shift = shift_for((double)total->count, total->origin + total->offset, total->squared_deviations);
    double abs_max;
    te_moments part;
    if (!total->count && !summary->careful && count >= 16 * PROBE) shift = probe(summary, encoding, data);

    for (int tries = 1, careful = summary->careful;; tries++) {
        if (tries > MOST_TRIES && is_single) return 0;
        int is_last = tries > MOST_TRIES; /* float64 has 29 bits to spare */
        if (is_single) shift = (float)shift;
        double scale = scaled(1, -exponent);
        summary->kernels->reduce[encoding](data, count, shift, careful ? scale : 0, block);
        if (!block->finite) return 1;

        double n = block->finite, offset = block->sum / n;
        double deviations = greater(block->sum_squares - block->sum * offset, 0);
        int is_finite = isfinite(block->sum_abs + block->sum_squares), is_constant = block->min == block->max;
        abs_max = greater(-block->min, block->max);
        part = (te_moments){block->finite, exponent, shift, offset, deviations, block->sum_abs};
        if (is_last) break;

        if (!is_finite && !careful) {
            careful = 1;
        } else if (is_single && !is_constant && !(is_finite && block->sum_squares >= n * 0x1p-100)) {
            return 0; /* overflow or underflow */
        } else if (!is_single && !(is_finite && (abs_max == 0 || squares_fit_float64(abs_max * scale)))) {
            careful = 1;
            exponent = fitting_exponent(abs_max);
            total = summary->moments.exponent == exponent ? &summary->moments : &nothing;
            shift = 0;
        } else if (is_constant) {
            part = (te_moments){block->finite, exponent, block->min * scale, 0, 0, n * (abs_max * scale)};
            break;
        } else if (is_single && n * fabs(shift) > 2 * greater(summary->last_sum_abs, block->sum_abs)) {
            shift = 0; /* One that dwarfs the elements rounds them away. */
        } else if (block->sum_squares > MOST_CANCELLATION * added_deviations(total, &part)) {
            shift += offset;
        } else {
            break;
        }
    }
    merge_moments(&summary->moments, part);
    summary->exponent = squares_fit_float64(abs_max) || abs_max == 0 ? 0 : exponent;
    summary->widens = abs_max != 0 && (abs_max < 0x1p-48 || abs_max > 0x1p60);
    summary->careful = summary->exponent || block->finite < (int)count;
    summary->last_sum_abs = part.sum_abs;
    return 1;
}

static inline void add_extremes(te_summary *summary, double min, double max, double abs_min) {
    summary->min = lesser(summary->min, min);
    summary->max = greater(summary->max, max);
    summary->abs_min = lesser(summary->abs_min, abs_min);
}

static int add_floats(te_summary *summary, te_encoding encoding, const char *data, size_t count) {
    te_block block;
    if (!add_moments(summary, encoding, data, count, &block)) return 0;
    add_extremes(summary, block.min, block.max, block.abs_min);
    summary->zero_count += block.zeros;
    summary->posinf_count += block.posinfs;
    summary->neginf_count += block.neginfs;
    summary->nan_count += (int)count - block.finite - block.posinfs - block.neginfs;
    if (summary->histogram) summary->kernels->count[encoding](data, count, &block, summary->histogram);
    return 1;
}

static void add_block(te_summary *summary, const te_dtype *dtype, const char *data, size_t count) {
    int is_direct = dtype->encoding == TE_F64 || (dtype->encoding <= TE_BF16 && !summary->widens);
    if (is_direct && add_floats(summary, dtype->encoding, data, count)) return;

    double wide[WIDE_BLOCK];
    for (size_t done = 0; done < count; done += WIDE_BLOCK) {
        size_t part = at_most(count - done, WIDE_BLOCK);
        te_widen(dtype, data + done * (size_t)dtype->size, part, wide);
        add_floats(summary, TE_F64, (const char *)wide, part);
    }
}

void te_histogram_clear(int64_t *histogram, te_keys keys) {
    size_t size = (size_t)(keys.highest - keys.lowest + 1) * sizeof *histogram;
    memset(histogram + TE_HISTOGRAM_ZERO - keys.highest, 0, size);
    memset(histogram + TE_HISTOGRAM_ZERO + keys.lowest, 0, size);
    histogram[TE_HISTOGRAM_ZERO] = 0;
}

void te_summary_open(te_summary *summary, const te_kernels *kernels, int64_t *histogram) {
    static const te_summary empty = {.min = INFINITY, .max = -INFINITY, .abs_min = INFINITY};
    memcpy(summary, &empty, sizeof empty);
    summary->kernels = kernels;
    summary->histogram = histogram;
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
        add_extremes(summary, part->min, part->max, part->abs_min);
        if (part->moments.count) merge_moments(&summary->moments, part->moments);
        summary->zero_count += part->zero_count;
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
