// Runs the CUDA kernel's own source on the host.
//
// Blocks run one after another, in an order drawn from a seed. A block's threads are fibers, each of
// which runs as far as the next barrier. They run from the last to the first, so a shuffle down finds
// its source lane's value already in that lane's log.

#undef _FORTIFY_SOURCE  // which forbids jumps between stacks
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

using std::fabs, std::fmax, std::fmin;

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __noinline__
#define __shared__

struct alignas(16) uint4 { unsigned x, y, z, w; };
static struct { unsigned x; } threadIdx, blockIdx;

struct Fiber {
    jmp_buf place;
    bool returned;
    std::vector<double> shuffled;  // since the last barrier
};
static Fiber fibers[1024];
static jmp_buf scheduler;
static const char *fault;

template <class To, class From>
static To from_bits(From bits) {
    To value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
}
static float __uint_as_float(unsigned bits) { return from_bits<float>(bits); }
static unsigned __float_as_uint(float value) { return from_bits<unsigned>(value); }
static double __longlong_as_double(long long bits) { return from_bits<double>(bits); }
static long long __double_as_longlong(double value) { return from_bits<long long>(value); }

static float __fmul_rn(float a, float b) {
    volatile float product = a * b;  // so that it is fused with no addition
    return product;
}

// Each reading takes a microsecond.
static unsigned long long nanoseconds() {
    static unsigned long long time;
    return time += 1000;
}

static float float_of_half(unsigned short half) {
    unsigned bits = (half & 0x8000u) << 16 | (half & 0x7fffu) << 13;
    return __uint_as_float((half & 0x7c00) == 0x7c00 ? bits | 0x7f800000 : bits) * 0x1p112f;
}

static unsigned short half_of_float(float value) {
    float size = fabs(value);
    unsigned short sign = __float_as_uint(value) >> 16 & 0x8000;
    if (!(size < 65520)) return sign | (size == size ? 0x7c00 : 0x7fff);
    int exponent = size < 0x1p-14f ? -14 : std::ilogb(size);
    return sign | (((exponent + 14) << 10) + (int)std::nearbyint(std::ldexp(size, 10 - exponent)));
}

static uint4 __ldg(const uint4 *address) {
    if ((uintptr_t)address % 16 == 0) return *address;
    fault = "a vector load is misaligned";
    return {};
}

static void __threadfence() {}
static void __threadfence_system() {}

template <class T, class U>
static void atomicAdd(T *sum, U term) { *sum += term; }

template <class T, class U>
static T atomicExch(T *place, U value) { return std::exchange(*place, value); }

static unsigned atomicInc(unsigned *counter, unsigned limit) {
    unsigned old = *counter;
    *counter = old >= limit ? 0 : old + 1;
    return old;
}

static void __syncthreads() {
    if (!_setjmp(fibers[threadIdx.x].place)) _longjmp(scheduler, 1);
}

static double __shfl_down_sync(unsigned mask, double value, unsigned distance) {
    std::vector<double> &log = fibers[threadIdx.x].shuffled;
    log.push_back(value);
    if (mask != 0xffffffff) fault = "only whole warps may shuffle here";
    if (threadIdx.x % 32 + distance >= 32) return value;
    const std::vector<double> &source = fibers[threadIdx.x + distance].shuffled;
    return source.size() >= log.size() ? source[log.size() - 1] : NAN;
}

#include "summary.cu"

static te_launch parameter;

static void fiber_main() {
    for (;;) {
        __syncthreads();
        summarize(parameter);
        fibers[threadIdx.x].returned = true;
    }
}

static void resume(unsigned thread) {
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) _longjmp(fibers[thread].place, 1);
}

static void start_fiber(unsigned thread) {
    // Not a power of two, or the tops of all stacks would share a few lines of the cache.
    constexpr size_t STACK_BYTES = (64 << 10) + 1088;
    static char stacks[THREADS][STACK_BYTES];
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[thread], context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, fiber_main, 0);
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) setcontext(&context);
}

static void run_block() {
    for (Fiber *fiber = fibers; fiber < fibers + THREADS; fiber++) fiber->returned = false;
    for (int running = THREADS; running;) {
        for (int thread = THREADS; thread--;) {
            fibers[thread].shuffled.clear();
            if (!fibers[thread].returned) resume(thread);
        }
        running = 0;
        for (int thread = 0; thread < THREADS; thread++) {
            running += !fibers[thread].returned;
            if (fibers[thread].shuffled.size() != fibers[thread / 32 * 32].shuffled.size())
                fault = "some lanes of a warp missed a shuffle";
        }
        if (running % THREADS) fault = "some threads of a block missed a barrier";
    }
}

extern "C" size_t launch_bytes() { return sizeof(te_launch); }

// Returns what went wrong, or NULL. One call at a time.
extern "C" const char *launch(unsigned blocks, unsigned threads, const void *bytes, unsigned seed) {
    for (static unsigned started = 0; started < THREADS; started++) start_fiber(started);
    fault = blocks && threads == THREADS ? nullptr : "the launch has the wrong geometry";
    std::memcpy(&parameter, bytes, sizeof parameter);
    std::vector<unsigned> order(fault ? 0 : blocks);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), std::minstd_rand(seed));
    for (unsigned block : order) blockIdx.x = block, run_block();
    return fault;
}
