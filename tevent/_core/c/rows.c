#include "rows.h"

#include <math.h>
#include <stdlib.h>
#include <time.h>

#define FIXED_ROW_BYTES 256

/* id, name, Arrow format, nullable, children */
#define EVENT_FIELDS(X)                        \
    X(ROOT, "", "+s", 0, 33)                   \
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
    X(PART_ROWS, "rows", "i", 1, 0)

#define AS_ID(id, ...) id,
#define AS_FIELD(id, ...) {__VA_ARGS__},
enum { EVENT_FIELDS(AS_ID) COLUMN_COUNT };
static const te_field fields[] = {EVENT_FIELDS(AS_FIELD)};

/* te_mark is left out for the columns that may hold nulls by the schema, but never do. */

int te_rows_open(te_rows *rows) {
    *rows = (te_rows){calloc(COLUMN_COUNT, sizeof(te_column)), 0};
    return rows->columns != NULL;
}

void te_rows_free(te_rows *rows) {
    if (rows->columns) te_free_columns(rows->columns, COLUMN_COUNT);
    free(rows->columns);
    rows->columns = NULL;
}

static inline void put_i32(te_column *column, int32_t value) { te_put(column, &value, sizeof value); }
static inline void put_i64(te_column *column, int64_t value) { te_put(column, &value, sizeof value); }

static inline void put_8_bytes_or_null(te_column *column, const void *value) {
    static const int64_t zero;
    te_mark(column, value != NULL);
    te_put(column, value ? value : &zero, sizeof zero);
}

static inline void put_text_or_null(te_column *column, te_text text) {
    te_mark(column, text.data != NULL);
    te_put_text(column, text);
}

/* Ends a list or map with what its child gained since the last one; null if that is nothing. */
static inline void end_list_or_null(te_column *list) {
    int32_t start = 0;
    if (list->offsets.size) memcpy(&start, list->offsets.data + list->offsets.size - sizeof start, sizeof start);
    te_mark(list, list[1].length > start);
    te_put_end(list, list[1].length);
}

void te_rows_add_extra(te_rows *rows, te_text name, double value) {
    te_column *c = rows->columns;
    c[EXTRA_ENTRY].length++;
    te_put_text(c + EXTRA_KEY, name);
    put_8_bytes_or_null(c + EXTRA_VALUE, isnan(value) ? NULL : &value);
    rows->bytes += name.size + 16;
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

static void put_histogram(te_rows *rows, const int64_t *histogram) {
    te_column *c = rows->columns;
    for (int bin = 0; histogram && bin < TE_HISTOGRAM_BINS; bin++) {
        if (!histogram[bin]) continue;
        c[BIN].length++;
        put_i32(c + BIN_KEY, bin - TE_HISTOGRAM_ZERO);
        put_i64(c + BIN_COUNT, histogram[bin]);
        rows->bytes += 12;
    }
    te_mark(c + HISTOGRAM, histogram != NULL);
    te_put_end(c + HISTOGRAM, c[BIN].length);
}

void te_rows_append(te_rows *rows, const te_position *position, const te_row *row) {
    te_column *c = rows->columns;
    const te_statistics *statistics = row->statistics;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);

    c[ROOT].length++;
    te_put_text(c + WORKER, position->worker);
    put_i32(c + ATTEMPT, position->attempt);
    te_put_text(c + WRITER, position->writer);
    put_i64(c + SEQ, row->seq);
    put_i64(c + STEP, position->step);
    te_put_text(c + MODE, position->mode);
    put_i64(c + MODE_STEP, position->mode_step);
    put_i64(c + TIME, row->time ? *row->time : (int64_t)now.tv_sec * 1000000 + now.tv_nsec / 1000);
    te_put_text(c + NAME, row->name);
    te_put_text(c + KIND, row->kind);
    te_put_text(c + DTYPE, row->dtype);
    for (int axis = 0; axis < row->ndim; axis++) put_i64(c + SHAPE_ITEM, row->shape[axis]);
    te_put_end(c + SHAPE, c[SHAPE_ITEM].length);
    put_i64(c + NUMEL, row->numel);

    for (int i = 0; i <= ZERO_COUNT - NAN_COUNT; i++)
        put_8_bytes_or_null(c + NAN_COUNT + i, statistics ? statistics->counts + i : NULL);
    int has_finite = statistics && statistics->has_finite;
    for (int i = 0; i <= L2 - MIN; i++)
        put_8_bytes_or_null(c + MIN + i, has_finite ? statistics->statistics + i : NULL);

    for (int i = 0; i < row->reduction_count; i++) te_put_text(c + REDUCTION, row->reductions[i]);
    te_put_end(c + REDUCTIONS, c[REDUCTION].length);
    end_list_or_null(c + EXTRA);
    put_histogram(rows, row->histogram);
    put_8_bytes_or_null(c + DIGEST, row->digest);

    te_mark(c + SHARD, 0);
    c[SHARD].length++;
    end_list_or_null(c + SHARD_SHAPE);
    end_list_or_null(c + SHARD_OFFSETS);

    put_text_or_null(c + DATA, row->data);
    put_text_or_null(c + BLOB, row->blob);
    end_list_or_null(c + PARTS);
    rows->bytes += FIXED_ROW_BYTES + row->name.size + row->data.size + row->blob.size +
                   8 * (size_t)row->ndim + 12 * (size_t)row->reduction_count;
}

int te_rows_export(te_rows *rows, struct ArrowSchema *schema, struct ArrowArray *array) {
    int complete = te_export_schema(fields, schema) & te_export_array(fields, rows->columns, array);
    te_free_columns(rows->columns, COLUMN_COUNT); /* whatever a failed export left behind */
    rows->bytes = 0;
    return complete;
}
