/* What the host and the CUDA kernel share. NVRTC reads it too, so it includes nothing. */
#ifndef TE_LAUNCH_H
#define TE_LAUNCH_H

enum {
    TE_THREADS = 256,
    TE_MOST_TENSORS = 126, /* a launch's parameters may take 4 KiB */
    TE_MOST_BLOCKS = 16384,
    TE_PART_FIELDS = 13,
    /* A finite value's bin is twice its key, and one more if it is negative. The key is 0 for zero,
       and else floor(log2 abs x) + TE_KEY_OF_ONE. The bins fill whole results. */
    TE_KEY_OF_ONE = 150,
    TE_BINS = 560
};

typedef enum { TE_SUMMARIZE, TE_SUMMARIZE_WITH_HISTOGRAM, TE_COPY } te_operation;

typedef struct {
    const char *data; /* dense, and aligned to its elements */
    unsigned long long count; /* of elements, or for a copy of bytes */
    /* For a copy, the target. For elements of one byte, the doubles that their 256 codes stand for.
       Else NULL, or elements to subtract. A target and such elements are placed within 16 bytes as
       `data` is. */
    char *other;
    unsigned end_block;    /* its blocks begin where those of the tensor before it end */
    unsigned short result; /* its index in the launch's results */
    unsigned char encoding, operation; /* a te_encoding, and a te_operation */
} te_operand;

/* It lies in pinned host memory, where the host has zeroed `ended`. A histogram follows it. */
typedef struct {
    double part[TE_PART_FIELDS]; /* a te_part */
    unsigned long long began;    /* the device's nanoseconds; only in a launch's first result */
    unsigned long long ended;    /* written last, so that the host needs no event */
    unsigned long long unused;
} te_result;

/* One for each stream. All before `parts` is zero before a launch, and after it. */
typedef struct {
    unsigned finished[TE_MOST_TENSORS]; /* counts of blocks */
    unsigned long long bins[TE_MOST_TENSORS][TE_BINS];
    double parts[TE_MOST_BLOCKS][TE_PART_FIELDS];
} te_workspace;

typedef struct {
    te_result *results;
    te_workspace *workspace;
    const float *scale; /* NULL, or a loss scale to take out of float32 elements */
    unsigned long long count;
    te_operand operands[TE_MOST_TENSORS];
} te_launch;

#endif
