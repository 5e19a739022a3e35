/* Frameworks may switch a thread to flush subnormals to zero, which would falsify what we read. */
#ifndef TE_FLOAT_MODE_H
#define TE_FLOAT_MODE_H

#include <stdint.h>

#ifdef __x86_64__
#define TE_FLUSH_BITS 0x8040u
static inline uint64_t te_get_float_mode(void) {
    uint32_t mode;
    __asm__ volatile("stmxcsr %0" : "=m"(mode));
    return mode;
}
static inline void te_set_float_mode(uint64_t mode) {
    uint32_t word = (uint32_t)mode;
    __asm__ volatile("ldmxcsr %0" : : "m"(word) : "memory");
}
#else
#define TE_FLUSH_BITS 0x1080000u
static inline uint64_t te_get_float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static inline void te_set_float_mode(uint64_t mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
#endif

/* Returns the mode to hand to te_restore_float_mode. */
static inline uint64_t te_honour_subnormals(void) {
    uint64_t mode = te_get_float_mode();
    if (mode & TE_FLUSH_BITS) te_set_float_mode(mode & ~(uint64_t)TE_FLUSH_BITS);
    return mode;
}

static inline void te_restore_float_mode(uint64_t mode) {
    if (mode & TE_FLUSH_BITS) te_set_float_mode(mode);
}

#endif
