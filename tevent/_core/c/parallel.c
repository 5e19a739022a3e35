#include "parallel.h"

#include <stdatomic.h>

#define PIECE (4 * TE_BLOCK) /* elements */
#define PIECES_AT_ONCE 256

typedef struct {
    const te_kernels *kernels;
    const te_dtype *dtype;
    const char *data;
    int64_t count;
    atomic_int next;
    te_summary pieces[PIECES_AT_ONCE];
} job;

static void reduce_pieces(void *argument) {
    job *shared = argument;
    int size = shared->dtype->size;
    for (int64_t piece; (piece = shared->next++) * PIECE < shared->count;) {
        int64_t left = shared->count - piece * PIECE, count = left < PIECE ? left : PIECE;
        te_cursor cursor;
        te_summary summary; /* not in place: neighbours share cache lines */
        te_cursor_open_dense(&cursor, shared->data + piece * PIECE * size, count, size);
        te_summary_open(&summary, shared->kernels, NULL);
        te_summary_add(&summary, shared->dtype, &cursor, count, NULL);
        shared->pieces[piece] = summary;
    }
}

void te_summary_add_all(te_summary *summary, const te_dtype *dtype, te_cursor *cursor, te_pool pool) {
    if (cursor->remaining < 2 * PIECE || summary->histogram || !te_cursor_is_dense(cursor)) {
        te_summary_add(summary, dtype, cursor, cursor->remaining, NULL);
        return;
    }
    job shared;
    shared.kernels = summary->kernels;
    shared.dtype = dtype;
    while (cursor->remaining) {
        const int64_t most = (int64_t)PIECE * PIECES_AT_ONCE;
        shared.count = cursor->remaining < most ? cursor->remaining : most;
        shared.data = te_cursor_read(cursor, shared.count, NULL);
        shared.next = 0;
        /* Always the framework's own team size, since another would make the pool rebuild itself. */
        if (pool.run && pool.threads > 1) pool.run(reduce_pieces, &shared, (unsigned)pool.threads, 0);
        else reduce_pieces(&shared);
        te_summary_merge(summary, shared.pieces, (int)((shared.count + PIECE - 1) / PIECE));
    }
}
