/* The sums, extremes and counts of a block. kernel_body.h includes this once for each type that the
   arithmetic is done in: `lane`, whose vectors are `reals` and whose comparisons give `integers`. */
#define ROUND 4            /* vectors loaded together and summed as a tree */
#define ROUNDS_PER_FLUSH 8 /* rounds summed in their own precision before moving to float64 */
#define PREFETCH_BYTES 4096 /* shared out among the streams */

/* Each cache line of a round comes from its own part of the block. The processor fetches ahead within
   each page that is being read, so several such streams draw more from memory than one. */
#define ROUND_BYTES(encoding) (ROUND * LANES * SIZE_OF(encoding))
#define STREAMS(encoding) GREATER(ROUND_BYTES(encoding) / 64, 1)

#define LANES (VECTOR_BYTES / sizeof(lane))
#define TREE(op, v) op(op(v[0], v[1]), op(v[2], v[3]))
#define ADD(a, b) ((a) + (b))
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))

typedef struct {
    reals sum, sum_squares, sum_abs; /* since the last flush */
    reals min, max, abs_min;
    integers zeros, finite, posinfs, neginfs;
} OF_LANE(lanes);

/* Until a zero has been seen there are none to count, and from then on abs_min is settled. */
INLINE void OF_LANE(add_rounds)(OF_LANE(lanes) *all, te_encoding encoding, const char *data, size_t rounds,
                                size_t stream_bytes, size_t ahead, lane shift, lane scale, int careful,
                                int has_zero) {
    const int streams = STREAMS(encoding), share = ROUND / streams;
    const reals zero = {0}, infinity = zero + (lane)INFINITY;
    all->sum = all->sum_squares = all->sum_abs = zero;

    for (; rounds; rounds--, data += ROUND_BYTES(encoding) / streams) {
        reals low[ROUND], high[ROUND], abs_low[ROUND], a[ROUND], d[ROUND];
        UNROLLED for (int stream = 0; stream < streams; stream++)
            __builtin_prefetch((const void *)((uintptr_t)data + ahead + stream * stream_bytes));
        UNROLLED for (int v = 0; v < ROUND; v++) {
            reals x = low[v] = high[v] = OF_LANE(load)(encoding, data + v / share * stream_bytes, v % share);
            abs_low[v] = a[v] = OF_LANE(abs)(x);
            d[v] = x - shift;
            if (has_zero || careful) all->zeros -= (integers)(x == zero);
            if (!careful) continue;

            integers finite = (integers)(a[v] < infinity);
            integers kept = (integers)x & finite, rest = (integers)infinity & ~finite;
            all->finite -= finite;
            all->posinfs -= (integers)(x == infinity);
            all->neginfs -= (integers)(x == -infinity);
            low[v] = (reals)(kept | rest);
            high[v] = (reals)kept - (reals)rest;
            abs_low[v] = OF_LANE(abs)(low[v]);
            x = encoding == TE_F64 ? (reals)kept * scale : (reals)kept;
            a[v] = OF_LANE(abs)(x);
            d[v] = (reals)((integers)(x - shift) & finite);
        }
        all->min = OF_LANE(MIN)(all->min, TREE(OF_LANE(MIN), low));
        all->max = OF_LANE(MAX)(all->max, TREE(OF_LANE(MAX), high));
        if (!has_zero) all->abs_min = OF_LANE(MIN_ABS)(all->abs_min, TREE(OF_LANE(MIN_ABS), abs_low));
        all->sum_abs += TREE(ADD, a);
        all->sum += TREE(ADD, d);
        reals squares = OF_LANE(FMA)(d[1], d[1], d[0] * d[0]);
        all->sum_squares += OF_LANE(FMA)(d[3], d[3], OF_LANE(FMA)(d[2], d[2], squares));
    }
}

/* A te_kernel, once `encoding` is given. A constant `careful`, or a constant `shift` of 0, saves its work. */
INLINE void OF_LANE(reduce_in)(te_encoding encoding, const char *data, size_t count, double shift,
                               double scale, int careful, te_block *out) {
    const reals zero = {0}, infinity = zero + (lane)INFINITY;
    OF_LANE(lanes) all; /* An initializer would become a string instruction, which is slow to start. */
    all.min = all.abs_min = infinity;
    all.max = -infinity;
    all.zeros = all.finite = all.posinfs = all.neginfs = (integers){0};
    /* Kept in memory, since they would else take the registers from the inner loop's sums. */
    volatile f64s sum = {0}, sum_squares = {0}, sum_abs = {0};
    const size_t tail = count % (ROUND * LANES);
    size_t rounds = count / (ROUND * LANES);
    const size_t streams = STREAMS(encoding), step = ROUND_BYTES(encoding) / streams, stream_bytes = rounds * step;

    UNROLLED for (int has_zero = 0; has_zero < 2 - careful; has_zero++) {
        while (rounds) {
            size_t batch = LESSER(rounds, ROUNDS_PER_FLUSH), ahead = PREFETCH_BYTES / streams;
            if (rounds * step <= ahead) ahead += (streams - 1) * stream_bytes; /* into the next block */
            OF_LANE(add_rounds)(&all, encoding, data, batch, stream_bytes, ahead, (lane)shift, (lane)scale, careful,
                                has_zero);
            if (!has_zero && !careful && lane_bits((i32s)(all.abs_min == zero))) break; /* to redo the batch */
            sum += OF_LANE(flush)(all.sum);
            sum_squares += OF_LANE(flush)(all.sum_squares);
            sum_abs += OF_LANE(flush)(all.sum_abs);
            data += batch * step;
            rounds -= batch;
        }
    }

    data += (streams - 1) * stream_bytes;

    const f64s sums[] = {sum, sum_squares, sum_abs};
    lane min = INFINITY, max = -INFINITY, abs_min = INFINITY;
    int zeros = 0, finite = 0, posinfs = 0, neginfs = 0;
    for (size_t i = 0; i < LANES; i++) {
        min = LESSER(all.min[i], min);
        max = GREATER(all.max[i], max);
        abs_min = LESSER(all.abs_min[i], abs_min);
        zeros += (int)all.zeros[i];
        finite += (int)all.finite[i];
        posinfs += (int)all.posinfs[i];
        neginfs += (int)all.neginfs[i];
    }
    te_block block = {0, 0, 0, min, max, abs_min, zeros, careful ? finite : (int)(count - tail), posinfs, neginfs};
    for (int i = 0; i < VECTOR_BYTES / 8; i++) {
        block.sum += sums[0][i];
        block.sum_squares += sums[1][i];
        block.sum_abs += sums[2][i];
    }
    for (size_t i = 0; i < tail; i++) {
        double x = element_at(encoding, data, i), scaled = careful ? x * scale : x;
        if (!isfinite(x)) {
            block.posinfs += x > 0;
            block.neginfs += x < 0;
            continue;
        }
        block.min = LESSER(x, block.min);
        block.max = GREATER(x, block.max);
        block.abs_min = LESSER(fabs(x), block.abs_min);
        block.zeros += x == 0;
        block.finite++;
        block.sum += scaled - shift;
        block.sum_squares += (scaled - shift) * (scaled - shift);
        block.sum_abs += fabs(scaled);
    }
    *out = block;
}

#undef OF_LANE
#undef lane
#undef reals
#undef integers
#undef LANES
