// The counts and moments of many tensors, in one launch and one read, to the bound of c/summary.h.
//
// Each block reduces one stretch of one tensor. Whichever of a tensor's blocks finishes last merges
// their results by index, so the schedule changes no bit of the answer.
//
// NVRTC compiles this without headers. _devices/kernel.py lays out `Launch`, and `Part` is
// te_part of c/summary.h.

typedef unsigned int u32;
typedef unsigned long long u64;

constexpr int THREADS = 256, WARP = 32, WARPS = THREADS / WARP;
constexpr int MOST_TENSORS = 160;  // a launch's parameters may take 4 KiB
constexpr int VECTOR_BYTES = 16;
constexpr int LOADS = 4;             // vectors that a thread has in flight
constexpr int ROUND = LOADS * WARP;  // consecutive vectors that a warp reads at a time
constexpr int GROUP = 16;            // elements summed in float32 before float64 takes over

// As te_encoding.
enum Encoding { F32, F64, F16, BF16, I8, I16, I32, I64, U8, U16, U32, U64, BOOL };

// From MIN on, these cover the finite elements. The last four are in units of 2^EXPONENT, so that
// the squares of any float64 fit, and the mean is ORIGIN + OFFSET.
enum Field {
    NANS, POSINFS, NEGINFS, ZEROS, MIN, MAX, ABS_MIN,
    COUNT, EXPONENT, ORIGIN, OFFSET, SQUARED_DEVIATIONS, SUM_ABS, FIELDS
};

struct Part {
    double fields[FIELDS];
    __device__ double &operator[](int field) { return fields[field]; }
};

struct Tensor {
    const char *data;  // dense, and aligned to its elements
    u64 count;
    u32 end_block;  // its blocks begin where those of the tensor before it end
    u32 encoding;
};

struct Launch {
    Part *results;  // one for each tensor
    Part *scratch;  // one for each block
    u32 *finished;  // a count of blocks for each tensor: zero before the launch, and after it
    u64 tensor_count;
    Tensor tensors[MOST_TENSORS];
};

#define INLINE static __device__ __forceinline__

INLINE double infinity() { return __longlong_as_double(0x7ff0000000000000LL); }

// Decoding

#ifdef __CUDACC__
INLINE float float_of_half(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
#endif

template <Encoding E>
constexpr int SIZE = E == F64 || E == I64 || E == U64                ? 8
                     : E == F32 || E == I32 || E == U32              ? 4
                     : E == F16 || E == BF16 || E == I16 || E == U16 ? 2
                                                                     : 1;

template <Encoding E>
constexpr bool FITS_FLOAT = E == F32 || SIZE<E> <= 2;

// Ignores the bits above the element's own.
template <Encoding E>
INLINE auto decode(u64 bits) {
    if constexpr (E == F32) return __uint_as_float((u32)bits);
    else if constexpr (E == F16) return float_of_half((unsigned short)bits);
    else if constexpr (E == BF16) return __uint_as_float((u32)bits << 16);
    else if constexpr (E == I8) return (float)(signed char)bits;
    else if constexpr (E == U8) return (float)(unsigned char)bits;
    else if constexpr (E == BOOL) return (unsigned char)bits ? 1.0f : 0.0f;
    else if constexpr (E == I16) return (float)(short)bits;
    else if constexpr (E == U16) return (float)(unsigned short)bits;
    else if constexpr (E == I32) return (double)(int)bits;
    else if constexpr (E == U32) return (double)(u32)bits;
    else if constexpr (E == I64) return (double)(long long)bits;
    else if constexpr (E == U64) return (double)bits;
    else return __longlong_as_double((long long)bits);
}

template <Encoding E>
INLINE auto in_registers(const u32 *words, int index) {
    int byte = index * SIZE<E>;
    if constexpr (SIZE<E> == 8) return decode<E>((u64)words[byte / 4 + 1] << 32 | words[byte / 4]);
    else return decode<E>(words[byte / 4] >> byte % 4 * 8);
}

template <Encoding E>
INLINE double in_memory(const char *data, u64 index) {
    if constexpr (SIZE<E> == 8) return decode<E>(((const u64 *)data)[index]);
    else if constexpr (SIZE<E> == 4) return decode<E>(((const u32 *)data)[index]);
    else if constexpr (SIZE<E> == 2) return decode<E>(((const unsigned short *)data)[index]);
    else return decode<E>(((const unsigned char *)data)[index]);
}

// One thread's sums

// Three scales serve all of float64: one for magnitudes below 2^-400, one from 2^400 on, and none
// in between.
constexpr int EXPONENT_STEP = 600;
constexpr double STEP_DOWN = 0x1p-600, TINY_BELOW = 0x1p-400, HUGE_FROM = 0x1p400;

// Sums are of the distance from `origin`, the thread's first value. They cancel by no more than the
// number of its elements, for which float64 has bits to spare.
template <Encoding E>
struct Sums {
    u32 nans = 0, posinfs = 0, neginfs = 0, zeros = 0, count = 0;
    decltype(decode<E>(0)) min = infinity(), max = -infinity(), abs_min = infinity();
    double origin = 0, sum = 0, squares = 0, sum_abs = 0;
    int exponent = E == F64 ? -EXPONENT_STEP : 0;
    double scale = 1 / STEP_DOWN, limit = TINY_BELOW;

    __device__ __forceinline__ void add(decltype(min) value) {
        double x = value;
        if (!(fabs(x) < infinity())) {
            nans += x != x, posinfs += x > 0, neginfs += x < 0;
            return;
        }
        min = fmin(min, value), max = fmax(max, value), abs_min = fmin(abs_min, fabs(value));
        zeros += value == 0;
        if constexpr (E == F64) {
            while (fabs(x) >= limit) {
                origin *= STEP_DOWN, sum *= STEP_DOWN, sum_abs *= STEP_DOWN, scale *= STEP_DOWN;
                squares = squares * STEP_DOWN * STEP_DOWN;
                exponent += EXPONENT_STEP;
                limit = exponent ? infinity() : HUGE_FROM;
            }
            x *= scale;
        }
        if (!count++) origin = x;
        double distance = x - origin;
        sum += distance, squares += distance * distance, sum_abs += fabs(x);
    }

    // Two passes over registers, in float32. Returns false, having added nothing, if a value is not
    // finite or the squares would overflow or underflow.
    __device__ __forceinline__ bool add_group(const float (&x)[GROUP]) {
        float low = x[0], high = x[0], nearest = fabsf(x[0]);
        float sums[4] = {}, magnitudes[4] = {}, deviations[4] = {}, squared[4] = {};
#pragma unroll
        for (int i = 0; i < GROUP; i++) {
            low = fminf(low, x[i]), high = fmaxf(high, x[i]), nearest = fminf(nearest, fabsf(x[i]));
            sums[i % 4] += x[i], magnitudes[i % 4] += fabsf(x[i]);
        }
        // Clamped, so that equal values have no deviation at all.
        float centre = fminf(fmaxf(total(sums) * (1.0f / GROUP), low), high);
#pragma unroll
        for (int i = 0; i < GROUP; i++) {
            float deviation = x[i] - centre;
            deviations[i % 4] += deviation, squared[i % 4] += deviation * deviation;
        }
        float magnitude = total(magnitudes), square = total(squared);
        if (!(magnitude + square < 0x1p127f) || (square < 0x1p-100f && low != high)) return false;

        min = fminf(min, low), max = fmaxf(max, high), abs_min = fminf(abs_min, nearest);
        if (nearest == 0) {
#pragma unroll
            for (int i = 0; i < GROUP; i++) zeros += x[i] == 0;
        }
        if (!count) origin = centre;
        count += GROUP;
        double gap = centre - origin, rest = total(deviations), distance = rest + GROUP * gap;
        sum += distance, squares += square + gap * (distance + rest), sum_abs += magnitude;
        return true;
    }

    INLINE float total(const float (&x)[4]) { return (x[0] + x[1]) + (x[2] + x[3]); }

    __device__ __forceinline__ Part part() const {
        double offset = count ? sum / count : 0;
        return {{(double)nans, (double)posinfs, (double)neginfs, (double)zeros, min, max, abs_min,
                 (double)count, (double)exponent, origin, offset, fmax(squares - sum * offset, 0.0),
                 sum_abs}};
    }
};

// Adds those of the vectors first, first + WARP, ... that lie before `end`.
template <Encoding E>
INLINE void add_round(Sums<E> &sums, const uint4 *vectors, u64 first, u64 end) {
    constexpr int PER_VECTOR = VECTOR_BYTES / SIZE<E>;
    u32 left = (1 << LOADS) - 1;  // a bit for each vector that is still to be added
    if (first + (LOADS - 1) * WARP < end) {
        u32 words[4 * LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            uint4 vector = __ldg(vectors + first + i * WARP);
            words[4 * i] = vector.x, words[4 * i + 1] = vector.y;
            words[4 * i + 2] = vector.z, words[4 * i + 3] = vector.w;
        }
        if constexpr (FITS_FLOAT<E>) {
            constexpr int SPAN = GROUP / PER_VECTOR;
#pragma unroll
            for (int group = 0; group < LOADS / SPAN; group++) {
                float x[GROUP];
#pragma unroll
                for (int i = 0; i < GROUP; i++) x[i] = in_registers<E>(words, group * GROUP + i);
                if (sums.add_group(x)) left ^= ((1 << SPAN) - 1) << group * SPAN;
            }
        } else {
#pragma unroll
            for (int i = 0; i < LOADS * PER_VECTOR; i++) sums.add(in_registers<E>(words, i));
            left = 0;
        }
    }
#pragma unroll 1
    for (u64 vector = first; left && vector < end; vector += WARP, left >>= 1) {
#pragma unroll 1
        for (int i = 0; left & 1 && i < PER_VECTOR; i++)
            sums.add(in_memory<E>((const char *)(vectors + vector), i));
    }
}

// This thread's share of stretch `block` of `blocks`. Only the first `busy_warps` warps have one.
// Inlined, the thirteen versions would spill registers.
template <Encoding E>
static __device__ __noinline__ Part
read_stretch(const char *data, u64 count, u32 block, u32 blocks, int &busy_warps) {
    constexpr int PER_VECTOR = VECTOR_BYTES / SIZE<E>;
    u64 head = (0 - (u64)data) % VECTOR_BYTES / SIZE<E>;
    if (head > count) head = count;
    u64 vector_count = (count - head) / PER_VECTOR, tail = head + vector_count * PER_VECTOR;
    u64 rounds = (vector_count + ROUND - 1) / ROUND;
    u64 first = rounds * block / blocks, end = rounds * (block + 1) / blocks;
    busy_warps = end - first >= WARPS ? WARPS : end > first ? (int)(end - first) : 1;

    Sums<E> sums;
    const uint4 *vectors = (const uint4 *)(data + head * SIZE<E>);
#pragma unroll 1
    for (u64 round = first + threadIdx.x / WARP; round < end; round += WARPS)
        add_round(sums, vectors, round * ROUND + threadIdx.x % WARP, vector_count);
    // The head and the tail together are fewer than a warp.
    u64 loose = threadIdx.x < head ? threadIdx.x : tail + (threadIdx.x - head);
    if (block == 0 && loose < count) sums.add(in_memory<E>(data, loose));
    return sums.part();
}

// Merging

INLINE void scale_up_to(Part &part, double exponent) {
    for (; part[EXPONENT] < exponent; part[EXPONENT] += EXPONENT_STEP) {
        part[ORIGIN] *= STEP_DOWN, part[OFFSET] *= STEP_DOWN, part[SUM_ABS] *= STEP_DOWN;
        part[SQUARED_DEVIATIONS] = part[SQUARED_DEVIATIONS] * STEP_DOWN * STEP_DOWN;
    }
}

// Chan's formula.
INLINE void merge(Part &total, Part part) {
#pragma unroll
    for (int field = NANS; field <= ZEROS; field++) total[field] += part[field];
    if (part[COUNT] == 0) return;
    if (total[COUNT] == 0) {
#pragma unroll
        for (int field = MIN; field < FIELDS; field++) total[field] = part[field];
        return;
    }
    total[MIN] = fmin(total[MIN], part[MIN]), total[MAX] = fmax(total[MAX], part[MAX]);
    total[ABS_MIN] = fmin(total[ABS_MIN], part[ABS_MIN]);
    scale_up_to(total, part[EXPONENT]);
    scale_up_to(part, total[EXPONENT]);
    double gap = (part[ORIGIN] - total[ORIGIN]) + (part[OFFSET] - total[OFFSET]);
    double share = part[COUNT] / (total[COUNT] + part[COUNT]);
    total[SQUARED_DEVIATIONS] += part[SQUARED_DEVIATIONS] + gap * gap * total[COUNT] * share;
    total[OFFSET] += gap * share, total[COUNT] += part[COUNT], total[SUM_ABS] += part[SUM_ABS];
}

// Leaves in thread 0 the merged parts of the first `warps` warps. All threads must call it, and meet
// at a barrier before they call it again.
INLINE void merge_block(Part &part, int warps) {
    __shared__ Part of_warp[WARPS];
    int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    if (warp < warps) {
#pragma unroll 1
        for (int distance = WARP / 2; distance; distance /= 2) {
            Part other;
#pragma unroll
            for (int field = 0; field < FIELDS; field++)
                other[field] = __shfl_down_sync(0xffffffff, part[field], distance);
            if (lane < distance) merge(part, other);
        }
        if (lane == 0) of_warp[warp] = part;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
#pragma unroll 1
        for (int other = 1; other < warps; other++) merge(part, of_warp[other]);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 3)
summarize(const __grid_constant__ Launch launch) {
    int index = 0;
    for (int last = (int)launch.tensor_count - 1; index < last;) {
        int middle = (index + last) / 2;
        if (blockIdx.x < launch.tensors[middle].end_block) last = middle;
        else index = middle + 1;
    }
    const Tensor tensor = launch.tensors[index];
    u32 first_block = index ? launch.tensors[index - 1].end_block : 0;
    u32 block = blockIdx.x - first_block, blocks = tensor.end_block - first_block;

    Part part = {};
    int warps = 1;
    switch (tensor.encoding) {
#define READ(E) case E: part = read_stretch<E>(tensor.data, tensor.count, block, blocks, warps); break
        READ(F32); READ(F64); READ(F16); READ(BF16); READ(I8); READ(I16); READ(I32); READ(I64);
        READ(U8); READ(U16); READ(U32); READ(U64); READ(BOOL);
    }
    merge_block(part, warps);

    if (blocks > 1) {
        __shared__ bool is_last;
        if (threadIdx.x == 0) {
            launch.scratch[blockIdx.x] = part;
            __threadfence();  // the part is visible before the count says so
            is_last = atomicInc(launch.finished + index, blocks - 1) == blocks - 1;  // wraps to zero
            __threadfence();
        }
        __syncthreads();
        if (!is_last) return;

        part = {};
        for (u32 other = threadIdx.x; other < blocks; other += THREADS) {
            const volatile double *written = launch.scratch[first_block + other].fields;  // not from L1
            Part next;
#pragma unroll
            for (int field = 0; field < FIELDS; field++) next[field] = written[field];
            merge(part, next);
        }
        merge_block(part, blocks >= THREADS ? WARPS : (int)(blocks + WARP - 1) / WARP);
    }
    if (threadIdx.x == 0) launch.results[index] = part;
}
