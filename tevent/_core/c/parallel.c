#include "parallel.h"

#include <stdatomic.h>
#include <string.h>

#include "float_mode.h"

#define PIECES_AT_ONCE 256

/* Part of a task, or with `is_whole` all of it, which then needs no summary of its own. */
typedef struct {
    const te_task *task;
    const char *data, *minus;
    int64_t count;
    int is_whole;
    atomic_flag is_taken;
    te_summary summary;
} piece;

typedef struct {
    int count, threads;
    atomic_int arrived;
    piece pieces[PIECES_AT_ONCE];
} job;

/* Compiled once more for AVX2 where the system can choose between the two as it loads them. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_ADDRESS__)
__attribute__((target_clones("avx2", "default")))
#endif
static void subtract(te_encoding encoding, const char *left, const char *right, size_t count,
                     char *restrict out) {
#define EACH(type, difference)                            \
    for (size_t i = 0; i < count; i++) {                  \
        type a, b;                                        \
        memcpy(&a, left + i * sizeof a, sizeof a);        \
        memcpy(&b, right + i * sizeof b, sizeof b);       \
        difference;                                       \
        memcpy(out + i * sizeof a, &a, sizeof a);         \
    }
    union { uint32_t bits; float real; } x, y;
    if (encoding == TE_F32) EACH(float, a -= b)
    else if (encoding == TE_F64) EACH(double, a -= b)
    else /* Rounds to even. A NaN stays one, since its low bits are zero. */
        EACH(uint16_t, x.bits = (uint32_t)a << 16; y.bits = (uint32_t)b << 16; x.real -= y.real;
             a = (uint16_t)((x.bits + 0x7fff + (x.bits >> 16 & 1)) >> 16))
#undef EACH
}

static void add_piece(te_summary *summary, const piece *own) {
    const te_dtype *dtype = own->task->dtype;
    te_cursor cursor;
    if (!own->minus) {
        if (!own->is_whole) te_cursor_open_dense(&cursor, own->data, own->count, dtype->size);
        te_summary_add(summary, dtype, own->is_whole ? own->task->cursor : &cursor, own->count, NULL);
        return;
    }
    _Alignas(64) char block[TE_BLOCK * sizeof(double)];
    uint64_t mode = te_honour_subnormals();
    for (int64_t done = 0; done < own->count; done += TE_BLOCK) {
        int64_t count = own->count - done < TE_BLOCK ? own->count - done : TE_BLOCK;
        int64_t at = done * dtype->size;
        subtract(dtype->encoding, own->data + at, own->minus + at, (size_t)count, block);
        te_cursor_open_dense(&cursor, block, count, dtype->size);
        te_summary_add(summary, dtype, &cursor, count, NULL);
    }
    te_restore_float_mode(mode);
}

/* Adds a thread's counts to a task's histogram, which other threads add to as well. */
static void hand_in(const int64_t *counts, const te_task *task) {
    te_keys keys = te_keys_of(task->dtype);
    for (int key = -keys.highest; key <= keys.highest; key = key == -keys.lowest ? 0 : key ? key + 1 : keys.lowest) {
        int bin = TE_HISTOGRAM_ZERO + key;
        if (counts[bin]) __atomic_fetch_add(task->summary->histogram + bin, counts[bin], __ATOMIC_RELAXED);
    }
}

/* Each thread begins at a share of its own, so that it reads memory in order, and most likely what
   it has just written for the framework. Then it takes whatever the others have left. */
static void reduce_pieces(void *argument) {
    job *shared = argument;
    int64_t counts[TE_HISTOGRAM_BINS]; /* only the keys of `counted_for` are set */
    const te_task *counted_for = NULL;
    int first = shared->arrived++ % shared->threads * shared->count / shared->threads;
    for (int turn = 0; turn < shared->count; turn++) {
        piece *own = shared->pieces + (first + turn) % shared->count;
        if (atomic_flag_test_and_set_explicit(&own->is_taken, memory_order_relaxed)) continue;
        te_summary *total = own->task->summary, summary; /* not in place: neighbours share cache lines */
        if (own->is_whole) {
            add_piece(total, own);
            continue;
        }
        if (total->histogram && own->task != counted_for) {
            if (counted_for) hand_in(counts, counted_for);
            counted_for = own->task;
            te_histogram_clear(counts, te_keys_of(counted_for->dtype));
        }
        te_summary_open(&summary, total->kernels, total->histogram ? counts : NULL);
        add_piece(&summary, own);
        own->summary = summary;
    }
    if (counted_for) hand_in(counts, counted_for);
}

static void finish_job(job *shared, te_pool pool) {
    int is_shared = pool.run && pool.threads > 1 && shared->count > 1;
    shared->threads = is_shared ? pool.threads : 1;
    shared->arrived = 0;
    /* Always the framework's own team size, since another would make the pool rebuild itself. */
    if (is_shared) pool.run(reduce_pieces, shared, (unsigned)pool.threads, 0);
    else reduce_pieces(shared);
    for (const piece *own = shared->pieces; own < shared->pieces + shared->count; own++)
        if (!own->is_whole) te_summary_merge(own->task->summary, &own->summary, 1);
    shared->count = 0;
}

void te_run_tasks(const te_task *tasks, int count, te_pool pool) {
    job shared;
    int has_large = 0;
    for (int i = 0; i < count; i++) has_large |= tasks[i].cursor->remaining > TE_PIECE;
    if (!has_large) pool.run = NULL;
    shared.count = 0;
    for (const te_task *task = tasks; task < tasks + count; task++) {
        const char *start = task->cursor->next;
        int64_t left = task->cursor->remaining, done = 0;
        int is_whole = left <= TE_PIECE || !te_cursor_is_dense(task->cursor);
        while (left) {
            if (shared.count == PIECES_AT_ONCE) finish_job(&shared, pool);
            piece *next = shared.pieces + shared.count++;
            next->task = task;
            next->is_whole = is_whole;
            next->count = is_whole || left < TE_PIECE ? left : TE_PIECE;
            next->data = start + done * task->dtype->size;
            next->minus = task->minus ? task->minus + done * task->dtype->size : NULL;
            atomic_flag_clear_explicit(&next->is_taken, memory_order_relaxed);
            done += next->count;
            left -= next->count;
        }
    }
    finish_job(&shared, pool);
}
