#include "rows.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define FIXED_ROW_BYTES 256

/* id, name, Arrow format, nullable, children */
#define EVENT_FIELDS(X)                        \
    X(ROOT, "", "+s", 0, 36)                   \
    X(WORKER, "worker", "u", 0, 0)             \
    X(ATTEMPT, "attempt", "i", 0, 0)           \
    X(WRITER, "writer", "u", 0, 0)             \
    X(SEQ, "seq", "l", 0, 0)                   \
    X(STEP, "step", "l", 0, 0)                 \
    X(MODE, "mode", "u", 0, 0)                 \
    X(MODE_STEP, "mode_step", "l", 0, 0)       \
    X(TIME, "time", "tsu:UTC", 0, 0)           \
    X(NAME, "name", "u", 0, 0)                 \
    X(KIND, "kind", "u", 0, 0)                 \
    X(DTYPE, "dtype", "u", 0, 0)               \
    X(SHAPE, "shape", "+l", 0, 1)              \
    X(SHAPE_ITEM, "element", "l", 1, 0)        \
    X(NUMEL, "numel", "l", 0, 0)               \
    X(NAN_COUNT, "nan_count", "l", 1, 0)       \
    X(POSINF_COUNT, "posinf_count", "l", 1, 0) \
    X(NEGINF_COUNT, "neginf_count", "l", 1, 0) \
    X(ZERO_COUNT, "zero_count", "l", 1, 0)     \
    X(MIN, "min", "g", 1, 0)                   \
    X(MAX, "max", "g", 1, 0)                   \
    X(MEAN, "mean", "g", 1, 0)                 \
    X(STD, "std", "g", 1, 0)                   \
    X(ABS_MIN, "abs_min", "g", 1, 0)           \
    X(ABS_MAX, "abs_max", "g", 1, 0)           \
    X(ABS_MEAN, "abs_mean", "g", 1, 0)         \
    X(L2, "l2", "g", 1, 0)                     \
    X(REDUCTIONS, "reductions", "+l", 0, 1)    \
    X(REDUCTION, "element", "u", 1, 0)         \
    X(EXTRA, "extra", "+m", 1, 1)              \
    X(EXTRA_ENTRY, "entries", "+s", 0, 2)      \
    X(EXTRA_KEY, "key", "u", 0, 0)             \
    X(EXTRA_VALUE, "value", "g", 1, 0)         \
    X(HISTOGRAM, "histogram", "+m", 1, 1)      \
    X(BIN, "entries", "+s", 0, 2)              \
    X(BIN_KEY, "key", "i", 0, 0)               \
    X(BIN_COUNT, "value", "l", 1, 0)           \
    X(DIGEST, "digest", "l", 1, 0)             \
    X(SHARD, "shard", "+s", 1, 2)              \
    X(SHARD_SHAPE, "global_shape", "+l", 1, 1) \
    X(SHARD_LENGTH, "element", "l", 1, 0)      \
    X(SHARD_OFFSETS, "offsets", "+l", 1, 1)    \
    X(SHARD_OFFSET, "element", "l", 1, 0)      \
    X(DATA, "data", "z", 1, 0)                 \
    X(BLOB, "blob", "u", 1, 0)                 \
    X(PARTS, "blob_parts", "+l", 1, 1)         \
    X(PART, "element", "+s", 1, 4)             \
    X(PART_FILE, "file", "u", 1, 0)            \
    X(PART_GROUP, "row_group", "i", 1, 0)      \
    X(PART_FIRST_ROW, "first_row", "i", 1, 0)  \
    X(PART_ROWS, "rows", "i", 1, 0)            \
    X(TRAIN_STEP, "train_step", "l", 1, 0)     \
    X(LAYER, "layer", "u", 1, 0)               \
    X(LAYER_TYPE, "layer_type", "u", 1, 0)

#define AS_ID(id, ...) id,
#define AS_FIELD(id, ...) {__VA_ARGS__},
enum { EVENT_FIELDS(AS_ID) COLUMN_COUNT };
static const te_field fields[] = {EVENT_FIELDS(AS_FIELD)};

/* A row touches only the columns that it has a value for. Nulls, and what is the same in every
   row, are filled in later and in bulk. */

int te_rows_open(te_rows *rows) {
    *rows = (te_rows){calloc(COLUMN_COUNT, sizeof(te_column)), 0, 0};
    return rows->columns != NULL;
}

void te_rows_free(te_rows *rows) {
    if (rows->columns) te_free_columns(rows->columns, COLUMN_COUNT);
    free(rows->columns);
    rows->columns = NULL;
}

static inline void put_i32(te_column *column, int32_t value) { te_put(column, &value, sizeof value); }
static inline void put_i64(te_column *column, int64_t value) { te_put(column, &value, sizeof value); }

/* The column, brought up to the row that is being made. */
static inline te_column *reached(te_rows *rows, int id) {
    te_column *column = rows->columns + id;
    int64_t row = rows->columns[ROOT].length;
    if (column->length < row) te_fill_nulls(fields + id, column, row);
    return column;
}

void te_rows_add_extra(te_rows *rows, te_text name, double value) {
    te_column *c = rows->columns;
    te_put_text(c + EXTRA_KEY, name);
    if (isnan(value)) te_fill_nulls(fields + EXTRA_VALUE, c + EXTRA_VALUE, c[EXTRA_KEY].length);
    else te_put(c + EXTRA_VALUE, &value, sizeof value);
    c[EXTRA_ENTRY].length++;
    rows->bytes += name.size + 16;
    rows->has_extras = 1;
}

void te_rows_add_part(te_rows *rows, te_text file, int32_t row_group, int32_t first_row, int32_t count) {
    te_column *c = rows->columns;
    c[PART].length++;
    te_put_text(c + PART_FILE, file);
    put_i32(c + PART_GROUP, row_group);
    put_i32(c + PART_FIRST_ROW, first_row);
    put_i32(c + PART_ROWS, count);
    rows->bytes += file.size + 16;
}

static void put_histogram(te_rows *rows, const te_row *row) {
    te_column *c = rows->columns;
    const int64_t *zero_bin = row->histogram + TE_HISTOGRAM_ZERO;
    int highest = TE_HISTOGRAM_ZERO, lowest = 1;
    /* Few bins are in use: from the largest magnitude's down to where every element has been met. */
    if (row->statistics && row->statistics->has_finite) {
        const int64_t *counts = row->statistics->counts;
        int64_t left = row->numel - counts[0] - counts[1] - counts[2] - *zero_bin;
        uint64_t abs_max;
        memcpy(&abs_max, row->statistics->statistics + (ABS_MAX - MIN), sizeof abs_max);
        if (abs_max >> 52 < 0x7ff) highest = (int)(abs_max >> 52) + 52;
        for (lowest = highest + 1; left > 0 && lowest > 1; left -= zero_bin[lowest] + zero_bin[-lowest]) lowest--;
    }
    for (int key = -highest; key <= highest; key = key == -lowest ? 0 : key ? key + 1 : lowest) {
        if (!zero_bin[key]) continue;
        c[BIN].length++;
        put_i32(c + BIN_KEY, key);
        put_i64(c + BIN_COUNT, zero_bin[key]);
        rows->bytes += 12;
    }
    te_put_end(reached(rows, HISTOGRAM), c[BIN].length);
}

static void put_shard(te_rows *rows, const int64_t *shard, int ndim) {
    te_column *c = rows->columns;
    reached(rows, SHARD)->length++;
    for (int axis = 0; axis < ndim; axis++) {
        put_i64(c + SHARD_LENGTH, shard[axis]);
        put_i64(c + SHARD_OFFSET, shard[ndim + axis]);
    }
    te_put_end(c + SHARD_SHAPE, c[SHARD_LENGTH].length);
    te_put_end(c + SHARD_OFFSETS, c[SHARD_OFFSET].length);
    rows->bytes += 16 * (size_t)ndim;
}

static inline int begins(te_text text, const char *start) {
    return text.size >= strlen(start) && !memcmp(text.data, start, strlen(start));
}

static inline int is_narrow_float(te_text dtype) {
    return begins(dtype, "float32") || begins(dtype, "bfloat16") || begins(dtype, "float16") ||
           begins(dtype, "float8");
}

/* Rounds to the 24 bits of a float32, but keeps a double's range. */
static inline void shorten(double *value) {
    uint64_t bits;
    memcpy(&bits, value, sizeof bits);
    bits = (bits + (1u << 28)) >> 29 << 29;
    memcpy(value, &bits, sizeof bits);
}

/* The low bits of sums that were added up in float32 are noise, which no codec can shrink. Rounding
   them away adds 6e-8 to the error. Some are needed all the same: merging parts subtracts their means,
   and for the extra `abs_std` their `abs_mean`; the mean and norm of a parameter or a buffer show its
   slightest move. */
static void shorten_sums(const te_rows *rows, const te_row *row, double *statistics) {
    int has_one_magnitude = statistics[ABS_MIN - MIN] == statistics[ABS_MAX - MIN];
    if (has_one_magnitude || row->is_loss || !is_narrow_float(row->dtype)) return;
    if (rows->has_extras) {
        int has_one_sign = statistics[0] >= 0 || statistics[MAX - MIN] <= 0;
        if (has_one_sign) statistics[ABS_MEAN - MIN] = fabs(statistics[MEAN - MIN]); /* the finer sum */
        return;
    }
    shorten(statistics + (STD - MIN));
    shorten(statistics + (ABS_MEAN - MIN));
    int is_state = begins(row->kind, "parameter") || begins(row->kind, "buffer");
    if (!is_state) shorten(statistics + (L2 - MIN));
}

void te_rows_append(te_rows *rows, const te_position *position, const te_row *row) {
    te_column *c = rows->columns;
    const te_statistics *statistics = row->statistics;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);

    put_i64(c + SEQ, row->seq);
    put_i64(c + STEP, position->step);
    te_put_text(c + MODE, position->mode);
    put_i64(c + MODE_STEP, position->mode_step);
    put_i64(c + TIME, row->time ? *row->time : (int64_t)now.tv_sec * 1000000 + now.tv_nsec / 1000);
    te_put_text(c + NAME, row->name);
    te_put_text(c + KIND, row->kind);
    if (position->train_step >= 0) put_i64(reached(rows, TRAIN_STEP), position->train_step);
    if (row->layer.data) te_put_text(reached(rows, LAYER), row->layer);
    if (row->layer_type.data) te_put_text(reached(rows, LAYER_TYPE), row->layer_type);
    te_put_text(c + DTYPE, row->dtype);
    for (int axis = 0; axis < row->ndim; axis++) put_i64(c + SHAPE_ITEM, row->shape[axis]);
    te_put_end(c + SHAPE, c[SHAPE_ITEM].length);
    put_i64(c + NUMEL, row->numel);

    for (int i = 0; statistics && i <= ZERO_COUNT - NAN_COUNT; i++)
        put_i64(reached(rows, NAN_COUNT + i), statistics->counts[i]);
    if (statistics && statistics->has_finite) {
        const int64_t *counts = statistics->counts;
        int has_mean = !(row->is_loss && (counts[0] || counts[1] || counts[2]));
        double values[L2 - MIN + 1];
        memcpy(values, statistics->statistics, sizeof values);
        shorten_sums(rows, row, values);
        for (int id = MIN; id <= L2; id++)
            if (id != MEAN || has_mean) te_put(reached(rows, id), values + (id - MIN), sizeof(double));
    }

    int64_t start = (int64_t)c[REDUCTION].values.size;
    te_buffer_append(&c[REDUCTION].values, row->reductions.data, row->reductions.size);
    for (int i = 0; i < row->reduction_count; i++) te_put_end(c + REDUCTION, start + row->reduction_ends[i]);
    te_put_end(c + REDUCTIONS, c[REDUCTION].length);

    if (rows->has_extras) te_put_end(reached(rows, EXTRA), c[EXTRA_ENTRY].length);
    if (row->histogram) put_histogram(rows, row);
    if (row->digest) put_i64(reached(rows, DIGEST), *row->digest);
    if (row->shard) put_shard(rows, row->shard, row->shard_ndim);
    if (row->data.data) te_put_text(reached(rows, DATA), row->data);
    if (row->blob.data) {
        te_put_text(reached(rows, BLOB), row->blob);
        te_put_end(reached(rows, PARTS), c[PART].length);
    }
    c[ROOT].length++;
    rows->has_extras = 0;
    rows->bytes += FIXED_ROW_BYTES + row->name.size + row->layer.size + row->layer_type.size +
                   row->data.size + row->blob.size + 8 * (size_t)row->ndim + 12 * (size_t)row->reduction_count;
}

int te_rows_export(te_rows *rows, const te_position *position, struct ArrowSchema *schema,
                   struct ArrowArray *array) {
    te_column *c = rows->columns;
    for (int64_t row = 0; row < c[ROOT].length; row++) {
        te_put_text(c + WORKER, position->worker);
        put_i32(c + ATTEMPT, position->attempt);
        te_put_text(c + WRITER, position->writer);
    }
    for (int id = ROOT + 1; id < COLUMN_COUNT; id += te_subtree_size(fields + id)) reached(rows, id);

    int complete = te_export_schema(fields, schema) & te_export_array(fields, c, array);
    if (!complete) te_free_columns(c, COLUMN_COUNT); /* whatever was left behind */
    rows->bytes = 0;
    return complete;
}
