// The counts and moments of many tensors, in one launch and one read, to the bound of c/summary.h.
//
// Each block reduces one stretch of one tensor. Whichever of a tensor's blocks finishes last merges
// their results by index, so the schedule changes no bit of the answer.

#include "launch.h"

typedef unsigned int u32;
typedef unsigned long long u64;

constexpr int THREADS = TE_THREADS, WARP = 32, WARPS = THREADS / WARP;
constexpr int VECTOR_BYTES = 16;
constexpr int LOADS = 4;             // vectors that a thread has in flight
constexpr int ROUND = LOADS * WARP;  // consecutive vectors that a warp reads at a time
constexpr int GROUP = 16;            // elements summed in float32 before float64 takes over

// As te_encoding. All elements of one byte count as BYTE, and are looked up in a table.
enum Encoding { F32, F64, F16, BF16, BYTE, I16, I32, I64, U16 = 9, U32, U64 };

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

static __shared__ float byte_values[THREADS];
static __shared__ u32 block_bins[TE_BINS];

#define INLINE static __device__ __forceinline__

INLINE double infinity() { return __longlong_as_double(0x7ff0000000000000LL); }

// Decoding

#ifdef __CUDACC__
INLINE float float_of_half(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE unsigned short half_of_float(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

INLINE u64 nanoseconds() {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}
#endif

template <Encoding E>
constexpr int SIZE = E == F64 || E == I64 || E == U64                ? 8
                     : E == F32 || E == I32 || E == U32              ? 4
                     : E == F16 || E == BF16 || E == I16 || E == U16 ? 2
                                                                     : 1;

// The wider integers are read one by one. They are seldom large, and each quick loop adds to the
// time that a job waits for NVRTC.
template <Encoding E>
constexpr bool IS_QUICK = E <= BYTE;

// Ignores the bits above the element's own.
template <Encoding E>
INLINE auto decode(u64 bits) {
    if constexpr (E == F32) return __uint_as_float((u32)bits);
    else if constexpr (E == F16) return float_of_half((unsigned short)bits);
    else if constexpr (E == BF16) return __uint_as_float((u32)bits << 16);
    else if constexpr (E == BYTE) return byte_values[(unsigned char)bits];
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
INLINE u64 bits_at(const char *address) {
    if constexpr (SIZE<E> == 8) return *(const u64 *)address;
    else if constexpr (SIZE<E> == 4) return *(const u32 *)address;
    else if constexpr (SIZE<E> == 2) return *(const unsigned short *)address;
    else return *(const unsigned char *)address;
}

template <Encoding E>
constexpr bool SUBTRACTS = E <= BF16;

// The bits of a - b, rounded to the encoding as the frameworks round it.
template <Encoding E>
INLINE u64 difference(u64 a, u64 b) {
    if constexpr (E == F64) return __double_as_longlong(decode<E>(a) - decode<E>(b));
    if constexpr (E == F16) return half_of_float(decode<E>(a) - decode<E>(b));
    u32 bits = __float_as_uint(decode<E>(a) - decode<E>(b));
    if constexpr (E == F32) return bits;
    // A GPU's NaN has all its low bits set, so rounding would carry into the sign.
    return (bits << 1 > 0xff000000 ? bits : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// A tensor's elements, less those of an earlier copy or times a factor.
template <Encoding E>
struct Source {
    const char *data, *minus;
    float factor;

    __device__ __forceinline__ auto at(u64 byte) const {
        u64 bits = bits_at<E>(data + byte);
        if constexpr (SUBTRACTS<E>)
            if (minus) bits = difference<E>(bits, bits_at<E>(minus + byte));
        if constexpr (E == F32) return __fmul_rn(decode<E>(bits), factor);
        else return decode<E>(bits);
    }

    // The vector at `byte`, and those that follow at a warp's distance.
    __device__ __forceinline__ void read(u64 byte, u32 (&words)[4 * LOADS]) const {
        load(data + byte, words);
        if constexpr (SUBTRACTS<E>) {
            if (minus) {
                u32 earlier[4 * LOADS];
                load(minus + byte, earlier);
#pragma unroll
                for (int i = 0; i < 4 * LOADS; i += 2) {
                    u64 a = (u64)words[i + 1] << 32 | words[i], b = (u64)earlier[i + 1] << 32 | earlier[i];
                    u64 pair = 0;
#pragma unroll
                    for (int shift = 0; shift < 64; shift += 8 * SIZE<E>)
                        pair |= difference<E>(a >> shift, b >> shift) << shift;
                    words[i] = (u32)pair, words[i + 1] = pair >> 32;
                }
            }
        }
        if (E == F32 && factor != 1) {
#pragma unroll
            for (u32 &word : words) word = __float_as_uint(__fmul_rn(__uint_as_float(word), factor));
        }
    }

    INLINE void load(const char *address, u32 (&words)[4 * LOADS]) {
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            uint4 vector = __ldg((const uint4 *)address + i * WARP);
            words[4 * i] = vector.x, words[4 * i + 1] = vector.y;
            words[4 * i + 2] = vector.z, words[4 * i + 3] = vector.w;
        }
    }
};

// Histograms

INLINE void count_in_bin(double x) {
    u32 top = (u64)__double_as_longlong(x) >> 52;
    int key = x == 0 ? 0 : (int)(top & 0x7ff) - 1023 + TE_KEY_OF_ONE;
    atomicAdd(block_bins + 2 * key + (top >> 11), 1);
}

// Not for a subnormal, whose exponent does not give its key.
INLINE void count_in_bin(float x) {
    u32 bits = __float_as_uint(x), bin = (bits << 1 >> 24) * 2 + (bits >> 31);
    atomicAdd(block_bins + (x == 0 ? 0 : bin + 2 * (TE_KEY_OF_ONE - 127)), 1);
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
    bool has_histogram;  // never for float64, whose keys do not fit the bins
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
        if (E != F64 && has_histogram) count_in_bin(x);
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
    // finite, the squares would overflow or underflow, or a histogram would get a subnormal.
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
        if (has_histogram) {
            if (nearest < 0x1p-126f) {
                bool has_subnormal = false;
#pragma unroll
                for (int i = 0; i < GROUP; i++) has_subnormal |= x[i] != 0 && fabsf(x[i]) < 0x1p-126f;
                if (has_subnormal) return false;
            }
#pragma unroll
            for (int i = 0; i < GROUP; i++) count_in_bin(x[i]);
        }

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
INLINE void add_round(Sums<E> &sums, const Source<E> &source, u64 first, u64 end) {
    constexpr int PER_VECTOR = VECTOR_BYTES / SIZE<E>;
    u32 left = (1 << LOADS) - 1;  // a bit for each vector that is still to be added
    if (IS_QUICK<E> && first + (LOADS - 1) * WARP < end) {
        u32 words[4 * LOADS];
        source.read(first * VECTOR_BYTES, words);
        if constexpr (IS_QUICK<E> && E != F64) {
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
            sums.add(source.at(vector * VECTOR_BYTES + i * SIZE<E>));
    }
}

// A tensor as a head, whole vectors and a tail, with the rounds of one of its blocks.
struct Stretch {
    u64 head, vectors, first, end;

    __device__ __forceinline__ Stretch(const char *data, u64 bytes, u32 block, u32 blocks) {
        head = (0 - (u64)data) % VECTOR_BYTES;
        if (head > bytes) head = bytes;
        vectors = (bytes - head) / VECTOR_BYTES;
        u64 rounds = (vectors + ROUND - 1) / ROUND, each = (rounds + blocks - 1) / blocks;
        first = each * block, end = first + each < rounds ? first + each : rounds;
    }

    // Where this thread's element of the head or the tail lies. Together they are fewer than a warp.
    __device__ __forceinline__ u64 loose(int size) const {
        u64 byte = threadIdx.x * size;
        return byte < head ? byte : byte + vectors * VECTOR_BYTES;
    }
};

// This thread's share of a stretch. Inlined, the eleven versions would spill registers.
template <Encoding E>
static __device__ __noinline__ Part
read_stretch(const te_operand &tensor, const float *scale, u32 block, u32 blocks) {
    const Stretch stretch(tensor.data, tensor.count * SIZE<E>, block, blocks);
    // As GradScaler takes the reciprocal.
    Source<E> source = {tensor.data, tensor.other, E == F32 && scale ? (float)(1.0 / *scale) : 1};
    Sums<E> sums = {tensor.operation == TE_SUMMARIZE_WITH_HISTOGRAM};
    if (u64 byte = stretch.loose(SIZE<E>); block == 0 && byte < tensor.count * SIZE<E>)
        sums.add(source.at(byte));
    source.data += stretch.head;
    if (source.minus) source.minus += stretch.head;
#pragma unroll 1
    for (u64 round = stretch.first + threadIdx.x / WARP; round < stretch.end; round += WARPS)
        add_round(sums, source, round * ROUND + threadIdx.x % WARP, stretch.vectors);
    return sums.part();
}

INLINE void copy_stretch(const te_operand &tensor, u32 block, u32 blocks) {
    const Stretch stretch(tensor.data, tensor.count, block, blocks);
    if (u64 byte = stretch.loose(1); block == 0 && byte < tensor.count)
        tensor.other[byte] = tensor.data[byte];
    const uint4 *source = (const uint4 *)(tensor.data + stretch.head);
    uint4 *target = (uint4 *)(tensor.other + stretch.head);
#pragma unroll 1
    for (u64 round = stretch.first + threadIdx.x / WARP; round < stretch.end; round += WARPS) {
        u64 first = round * ROUND + threadIdx.x % WARP;
        uint4 vectors[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            if (first + i * WARP < stretch.vectors) vectors[i] = __ldg(source + first + i * WARP);
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            if (first + i * WARP < stretch.vectors) target[first + i * WARP] = vectors[i];
    }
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

// Leaves in lane 0 the merged parts of a warp's first `lanes` lanes.
INLINE void merge_lanes(Part &part, int lanes) {
#pragma unroll 1
    for (int distance = lanes / 2; distance; distance /= 2) {
        Part other;
#pragma unroll
        for (int field = 0; field < FIELDS; field++)
            other[field] = __shfl_down_sync(0xffffffff, part[field], distance);
        if (threadIdx.x % WARP < distance) merge(part, other);
    }
}

// Leaves in thread 0 the merged parts of the first `threads` threads; the others' must be empty.
// All threads must call it, and meet at a barrier before they call it again.
INLINE void merge_block(Part &part, u64 threads) {
    static __shared__ Part of_warp[WARPS];
    if (threads > WARP || threadIdx.x < WARP) merge_lanes(part, WARP);
    if (threads <= WARP) return;
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = part;
    __syncthreads();
    if (threadIdx.x < WARP) merge_lanes(part = of_warp[threadIdx.x % WARPS], WARPS);
}

// Whether all the tensor's other blocks have finished. What they wrote before is then visible.
INLINE bool is_last_block(u32 *finished, u32 blocks) {
    static __shared__ bool is_last;
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        is_last = atomicInc(finished, blocks - 1) == blocks - 1;  // wraps to zero
        __threadfence();
    }
    __syncthreads();
    return is_last;
}

extern "C" __global__ void __launch_bounds__(THREADS, 3)
summarize(const __grid_constant__ te_launch launch) {
    if (blockIdx.x == 0 && threadIdx.x == 0) launch.results->began = nanoseconds();
    int index = 0;
    for (int last = (int)launch.count - 1; index < last;) {
        int middle = (index + last) / 2;
        if (blockIdx.x < launch.operands[middle].end_block) last = middle;
        else index = middle + 1;
    }
    const te_operand &tensor = launch.operands[index];
    u32 first_block = index ? launch.operands[index - 1].end_block : 0;
    u32 block = blockIdx.x - first_block, blocks = tensor.end_block - first_block;
    te_workspace &workspace = *launch.workspace;
    te_result &result = launch.results[tensor.result];
    bool has_histogram = tensor.operation == TE_SUMMARIZE_WITH_HISTOGRAM;

    if (tensor.operation == TE_COPY) {
        copy_stretch(tensor, block, blocks);
        if (blocks > 1 && !is_last_block(workspace.finished + index, blocks)) return;
    } else {
        if (tensor.encoding == BYTE) byte_values[threadIdx.x] = ((const double *)tensor.other)[threadIdx.x];
        for (int bin = threadIdx.x; has_histogram && bin < TE_BINS; bin += THREADS) block_bins[bin] = 0;
        __syncthreads();

        Part part = {};
        switch (tensor.encoding) {
#define READ(E) case E: part = read_stretch<E>(tensor, launch.scale, block, blocks); break
            READ(F32); READ(F64); READ(F16); READ(BF16); READ(BYTE);
            READ(I16); READ(I32); READ(I64); READ(U16); READ(U32); READ(U64);
        }
        // So few elements all go to the first warp.
        merge_block(part, tensor.count <= ROUND * VECTOR_BYTES / 8 ? WARP : THREADS);
        u64 *bins = workspace.bins[index];
        if (has_histogram) {
            __syncthreads();
            for (int bin = threadIdx.x; bin < TE_BINS; bin += THREADS)
                if (block_bins[bin]) atomicAdd(bins + bin, (u64)block_bins[bin]);
        }
        if (blocks > 1) {
            Part *parts = (Part *)workspace.parts + first_block;
            if (threadIdx.x == 0) parts[block] = part;
            if (!is_last_block(workspace.finished + index, blocks)) return;
            part = {};
            for (u32 other = threadIdx.x; other < blocks; other += THREADS) {
                const volatile double *written = parts[other].fields;  // not from L1
                Part next;
#pragma unroll
                for (int field = 0; field < FIELDS; field++) next[field] = written[field];
                merge(part, next);
            }
            merge_block(part, blocks);
        }
        for (int bin = threadIdx.x; has_histogram && bin < TE_BINS; bin += THREADS)
            ((u64 *)(&result + 1))[bin] = atomicExch(bins + bin, 0);
        if (threadIdx.x == 0) *(Part *)result.part = part;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence_system();
        *(volatile u64 *)&result.ended = nanoseconds() | 1;
    }
}
