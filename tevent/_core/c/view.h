/* A borrowed, strided tensor, and a cursor that reads its elements. */
#ifndef TE_VIEW_H
#define TE_VIEW_H

#include <stddef.h>
#include <stdint.h>

#define TE_MAX_DIMS 64

/* The first four have vector kernels, and index te_kernels.reduce. */
typedef enum {
    TE_F32, TE_F64, TE_F16, TE_BF16,
    TE_I8, TE_I16, TE_I32, TE_I64, TE_U8, TE_U16, TE_U32, TE_U64,
    TE_BOOL, TE_C64, TE_C128, TE_F8
} te_encoding;

typedef struct {
    te_encoding encoding;
    int size;            /* bytes per element */
    const double *table; /* TE_F8 only: the value of each of the 256 codes */
} te_dtype;

typedef struct {
    const char *data; /* the first element; any alignment */
    te_dtype dtype;
    int big_endian;
    int ndim;
    int64_t numel;
    int64_t shape[TE_MAX_DIMS];
    int64_t strides[TE_MAX_DIMS]; /* in bytes; may be zero or negative */
} te_view;

typedef struct {
    const char *next;
    int64_t remaining;
    int size;
    int swap_size; /* bytes per unit to reverse, or 0 */
    int ndim;      /* at least 1; the innermost axis comes first */
    int64_t shape[TE_MAX_DIMS], strides[TE_MAX_DIMS], index[TE_MAX_DIMS];
} te_cursor;

/* Reads in C order, or with `any_order` in whichever order follows memory best. */
void te_cursor_open(te_cursor *cursor, const te_view *view, int any_order);

static inline void te_cursor_open_dense(te_cursor *cursor, const char *data, int64_t count, int size) {
    cursor->next = data;
    cursor->remaining = cursor->shape[0] = count;
    cursor->strides[0] = cursor->size = size;
    cursor->swap_size = 0;
    cursor->ndim = 1;
}

/* The next `count` elements, packed and little-endian: in place where they already are so, else
   gathered into `scratch`. `count` is at most `remaining`. */
const char *te_cursor_read(te_cursor *cursor, int64_t count, char *scratch);

/* Whether te_cursor_read never needs its scratch. */
static inline int te_cursor_is_dense(const te_cursor *cursor) {
    return cursor->ndim == 1 && cursor->strides[0] == cursor->size && !cursor->swap_size;
}

#endif
