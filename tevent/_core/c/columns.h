/* Growable Arrow columns, handed over through the Arrow C data interface without a copy. */
#ifndef TE_COLUMNS_H
#define TE_COLUMNS_H

#include <stdint.h>
#include <string.h>

#ifndef ARROW_C_DATA_INTERFACE /* the guard and layouts that Arrow's specification fixes */
#define ARROW_C_DATA_INTERFACE
#define ARROW_FLAG_NULLABLE 2
struct ArrowSchema {
    const char *format, *name, *metadata;
    int64_t flags, n_children;
    struct ArrowSchema **children, *dictionary;
    void (*release)(struct ArrowSchema *);
    void *private_data;
};
struct ArrowArray {
    int64_t length, null_count, offset, n_buffers, n_children;
    const void **buffers;
    struct ArrowArray **children, *dictionary;
    void (*release)(struct ArrowArray *);
    void *private_data;
};
#endif

/* A schema is an array of fields in preorder, and its columns an array beside it. */
typedef struct {
    const char *name, *format;
    int nullable, children;
} te_field;

typedef struct {
    const char *data;
    size_t size;
} te_text;

typedef struct {
    char *data;
    size_t size, capacity;
    size_t expected; /* the last batch's size, to allocate at once */
    int failed; /* an allocation failed, so an append is missing; the export reports it */
} te_buffer;

typedef struct {
    int64_t length, null_count;
    te_buffer valid; /* a byte per element up to the last null, packed at export */
    te_buffer offsets, values;
} te_column;

int te_buffer_grow(te_buffer *buffer, size_t more);

static inline void te_buffer_append(te_buffer *buffer, const void *data, size_t size) {
    if (!size || (buffer->capacity - buffer->size < size && !te_buffer_grow(buffer, size))) return;
    char *end = buffer->data + buffer->size;
    buffer->size += size;
    memcpy(end, data, size);
}

/* Appends nulls until the column has `length` elements. All other appends are of valid ones. */
void te_fill_nulls(const te_field *field, te_column *column, int64_t length);

static inline void te_put(te_column *column, const void *value, size_t size) {
    te_buffer_append(&column->values, value, size);
    column->length++;
}

/* Ends one string, list or map, whose contents reach `end` in the values or in the child. */
static inline void te_put_end(te_column *column, int64_t end) {
    int32_t offsets[2] = {0, (int32_t)end};
    if (column->length++) te_buffer_append(&column->offsets, offsets + 1, sizeof(int32_t));
    else te_buffer_append(&column->offsets, offsets, sizeof offsets);
    column->offsets.failed |= end > INT32_MAX;
}

static inline void te_put_text(te_column *column, te_text text) {
    te_buffer_append(&column->values, text.data, text.size);
    te_put_end(column, (int64_t)column->values.size);
}

/* Both return 0 for want of memory. Either way the caller must release `out`. Exporting an array
   moves the buffers out of `columns`. */
int te_export_schema(const te_field *fields, struct ArrowSchema *out);
int te_export_array(const te_field *fields, te_column *columns, struct ArrowArray *out);

int te_subtree_size(const te_field *field);
void te_free_columns(te_column *columns, int count);

#endif
