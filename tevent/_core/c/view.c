#include "view.h"

#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "tevent needs a little-endian processor"
#endif

void te_cursor_open(te_cursor *cursor, const te_view *view, int any_order) {
    int64_t *shape = cursor->shape, *strides = cursor->strides;
    int size = view->dtype.size, axes = 0;
    int is_complex = view->dtype.encoding == TE_C64 || view->dtype.encoding == TE_C128;

    cursor->next = view->data;
    cursor->remaining = view->numel;
    cursor->size = size;
    cursor->swap_size = view->big_endian ? (is_complex ? size / 2 : size) : 0;

    for (int axis = view->ndim - 1; axis >= 0 && view->numel; axis--) {
        int64_t length = view->shape[axis], stride = view->strides[axis];
        if (length == 1) continue;
        int slot = axes++;
        if (any_order) {
            if (stride < 0) {
                cursor->next += stride * (length - 1);
                stride = -stride;
            }
            /* As unsigned, stride - 1 puts broadcast axes outermost. */
            for (; slot && (uint64_t)(strides[slot - 1] - 1) > (uint64_t)(stride - 1); slot--) {
                shape[slot] = shape[slot - 1];
                strides[slot] = strides[slot - 1];
            }
        }
        shape[slot] = length;
        strides[slot] = stride;
    }
    if (!axes) {
        shape[0] = view->numel;
        strides[0] = size;
    }

    int last = 0;
    for (int axis = 1; axis < axes; axis++) {
        if (strides[axis] == strides[last] * shape[last]) {
            shape[last] *= shape[axis];
        } else {
            last++;
            shape[last] = shape[axis];
            strides[last] = strides[axis];
        }
    }
    cursor->ndim = last + 1;
    memset(cursor->index, 0, sizeof(int64_t) * (size_t)cursor->ndim);
}

static inline void gather_sized(char *out, const char *in, int64_t stride, int64_t count, int size) {
    for (int64_t i = 0; i < count; i++) memcpy(out + i * size, in + i * stride, (size_t)size);
}

static void gather_run(char *out, const char *in, int64_t stride, int64_t count, int size) {
    if (stride == size) {
        memcpy(out, in, (size_t)(count * size));
        return;
    }
    switch (size) { /* a constant size makes each memcpy one move */
    case 1: gather_sized(out, in, stride, count, 1); break;
    case 2: gather_sized(out, in, stride, count, 2); break;
    case 4: gather_sized(out, in, stride, count, 4); break;
    case 8: gather_sized(out, in, stride, count, 8); break;
    default: gather_sized(out, in, stride, count, 16);
    }
}

static void reverse_units(char *bytes, int64_t total, int unit) {
    for (char *start = bytes; start < bytes + total; start += unit) {
        for (char *low = start, *high = start + unit - 1; low < high; low++, high--) {
            char byte = *low;
            *low = *high;
            *high = byte;
        }
    }
}

/* Moves `run` elements along the innermost axis, carrying into the outer ones at its end. */
static void advance(te_cursor *cursor, int64_t run) {
    for (int axis = 0; axis < cursor->ndim; axis++, run = 1) {
        if (cursor->index[axis] + run < cursor->shape[axis]) {
            cursor->index[axis] += run;
            cursor->next += run * cursor->strides[axis];
            return;
        }
        cursor->next -= cursor->index[axis] * cursor->strides[axis];
        cursor->index[axis] = 0;
    }
}

const char *te_cursor_read(te_cursor *cursor, int64_t count, char *scratch) {
    if (!count) return scratch;
    cursor->remaining -= count;
    if (te_cursor_is_dense(cursor)) {
        const char *start = cursor->next;
        cursor->next += count * cursor->size;
        return start;
    }
    for (int64_t done = 0, run; done < count; done += run) {
        run = cursor->shape[0] - cursor->index[0];
        if (run > count - done) run = count - done;
        gather_run(scratch + done * cursor->size, cursor->next, cursor->strides[0], run, cursor->size);
        advance(cursor, run);
    }
    if (cursor->swap_size) reverse_units(scratch, count * cursor->size, cursor->swap_size);
    return scratch;
}
