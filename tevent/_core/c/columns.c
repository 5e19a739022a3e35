#include "columns.h"

#include <stdlib.h>

int te_buffer_grow(te_buffer *buffer, size_t more) {
    size_t capacity = 2 * (buffer->size + more) + 256;
    if (capacity < buffer->expected) capacity = buffer->expected + buffer->expected / 8;
    char *data = realloc(buffer->data, capacity);
    if (!data) {
        buffer->failed = 1;
        return 0;
    }
    buffer->data = data;
    buffer->capacity = capacity;
    return 1;
}

void te_free_columns(te_column *columns, int count) {
    for (te_column *column = columns; column < columns + count; column++) {
        free(column->valid.data);
        free(column->offsets.data);
        free(column->values.data);
        *column = (te_column){0};
    }
}

int te_subtree_size(const te_field *field) {
    int size = 1;
    for (int child = 0; child < field->children; child++) size += te_subtree_size(field + size);
    return size;
}

static void fill(te_buffer *buffer, int byte, size_t size) {
    if (!size || (buffer->capacity - buffer->size < size && !te_buffer_grow(buffer, size))) return;
    memset(buffer->data + buffer->size, byte, size);
    buffer->size += size;
}

static void mark_the_rest_valid(te_column *column) {
    fill(&column->valid, 1, (size_t)column->length - column->valid.size);
}

static int has_offsets(const te_field *field) {
    return field->format[0] == '+' ? field->format[1] != 's' : strchr("uz", field->format[0]) != NULL;
}

void te_fill_nulls(const te_field *field, te_column *column, int64_t length) {
    if (column->length >= length) return;
    size_t count = (size_t)(length - column->length);
    mark_the_rest_valid(column);
    fill(&column->valid, 0, count);
    column->null_count += (int64_t)count;
    if (has_offsets(field)) {
        int32_t end = 0;
        if (column->offsets.size) memcpy(&end, column->offsets.data + column->offsets.size - 4, 4);
        while (column->length < length) te_put_end(column, end);
    } else if (field->children) {
        for (int i = 0, at = 1; i < field->children; i++, at += te_subtree_size(field + at))
            te_fill_nulls(field + at, column + at, length);
    } else {
        fill(&column->values, 0, count * (field->format[0] == 'i' ? 4 : 8));
    }
    column->length = length;
}

/* Each node owns one allocation: its children's structs, then the pointers to them. */

static void release_schema(struct ArrowSchema *schema) {
    for (int64_t i = 0; i < schema->n_children; i++)
        if (schema->children[i]->release) schema->children[i]->release(schema->children[i]);
    free(schema->private_data);
    schema->release = NULL;
}

int te_export_schema(const te_field *field, struct ArrowSchema *out) {
    int count = field->children, complete = 1;
    struct ArrowSchema *children = calloc((size_t)count + 1, sizeof *children + sizeof children);
    *out = (struct ArrowSchema){.format = field->format, .name = field->name,
                                .flags = field->nullable ? ARROW_FLAG_NULLABLE : 0,
                                .release = release_schema, .private_data = children};
    if (!children) return 0;
    out->n_children = count;
    out->children = (struct ArrowSchema **)(children + count);
    for (int i = 0, at = 1; i < count; i++, at += te_subtree_size(field + at)) {
        out->children[i] = children + i;
        complete &= te_export_schema(field + at, children + i);
    }
    return complete;
}

typedef struct {
    te_column column;
    const void *buffers[3];
    struct ArrowArray children[];
} exported_column;

static void release_array(struct ArrowArray *array) {
    exported_column *owned = array->private_data;
    for (int64_t i = 0; i < array->n_children; i++)
        if (array->children[i]->release) array->children[i]->release(array->children[i]);
    if (owned) te_free_columns(&owned->column, 1);
    free(owned);
    array->release = NULL;
}

static void pack_in_place(te_buffer *flags) {
    for (size_t start = 0; start < flags->size; start += 8) {
        unsigned bits = 0;
        for (size_t i = start; i < start + 8 && i < flags->size; i++)
            bits |= (unsigned)flags->data[i] << (i - start);
        flags->data[start / 8] = (char)bits;
    }
}

int te_export_array(const te_field *field, te_column *column, struct ArrowArray *out) {
    static const int64_t empty; /* stands for a buffer that nothing was put in */
    int count = field->children;
    exported_column *owned = calloc(1, sizeof *owned + (size_t)count * (sizeof *out + sizeof out));
    *out = (struct ArrowArray){.release = release_array, .private_data = owned};
    if (!owned) return 0;

    if (column->null_count) mark_the_rest_valid(column);
    te_column moved = owned->column = *column;
    *column = (te_column){.offsets.expected = moved.offsets.size, .values.expected = moved.values.size};
    int complete = !(moved.valid.failed | moved.offsets.failed | moved.values.failed);
    int nested = field->format[0] == '+';

    if (moved.null_count) pack_in_place(&moved.valid);
    const void **buffer = out->buffers = owned->buffers;
    *buffer++ = moved.null_count ? moved.valid.data : NULL;
    if (has_offsets(field)) *buffer++ = moved.offsets.data ? moved.offsets.data : (const char *)&empty;
    if (!nested) *buffer++ = moved.values.data ? moved.values.data : (const char *)&empty;
    out->n_buffers = buffer - owned->buffers;
    out->length = moved.length;
    out->null_count = moved.null_count;
    out->n_children = count;
    out->children = (struct ArrowArray **)(owned->children + count);
    for (int i = 0, at = 1; i < count; i++, at += te_subtree_size(field + at)) {
        out->children[i] = owned->children + i;
        complete &= te_export_array(field + at, column + at, owned->children + i);
    }
    return complete;
}
