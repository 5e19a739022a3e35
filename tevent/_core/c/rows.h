/* Rows of the events table, appended straight into Arrow columns. docs/format.md defines them. */
#ifndef TE_ROWS_H
#define TE_ROWS_H

#include "columns.h"
#include "summary.h"

typedef struct {
    te_text worker, writer, mode;
    int32_t attempt;
    int64_t step, mode_step;
    int64_t train_step; /* negative if it is not known */
} te_position;

/* Everything is borrowed for the call. A NULL pointer or text gives a null cell. */
typedef struct {
    int64_t seq;
    const int64_t *time; /* microseconds since 1970; NULL means now */
    te_text name, kind, layer, layer_type, dtype, data, blob;
    int ndim, reduction_count;
    const int64_t *shape;
    int64_t numel;
    const te_statistics *statistics;
    te_text reductions; /* their names, joined */
    const int32_t *reduction_ends;
    const int64_t *histogram, *digest;
    const int64_t *shard; /* the global shape, then the offsets: `shard_ndim` numbers each */
    int shard_ndim;
    int is_loss; /* if so, one NaN or Inf makes its mean null */
} te_row;

typedef struct {
    te_column *columns;
    size_t bytes; /* about what the columns hold */
    int has_extras;
} te_rows;

/* Functions that return int give 0 for want of memory. */
int te_rows_open(te_rows *rows);
void te_rows_free(te_rows *rows);

/* These two add to the row that the next te_rows_append ends. A NaN `value` is stored as null. */
void te_rows_add_extra(te_rows *rows, te_text name, double value);
void te_rows_add_part(te_rows *rows, te_text file, int32_t row_group, int32_t first_row, int32_t count);
void te_rows_append(te_rows *rows, const te_position *position, const te_row *row);

/* Leaves `rows` empty, and both structs for the caller to release, even if it fails. */
int te_rows_export(te_rows *rows, const te_position *position, struct ArrowSchema *schema,
                   struct ArrowArray *array);

#endif
