/* Asks the operating system about memory that nobody else vouches for. */
#ifndef TE_READABLE_H
#define TE_READABLE_H

#include <errno.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

/* Whether the bytes from `start` up to `end` are all mapped, and the first and last can be read:
   a GPU's memory is mapped too, as is the part of a file that has been cut off. A question that
   the system declines counts as a yes. */
static inline int te_is_readable(uintptr_t start, uintptr_t end) {
    uintptr_t page = start - start % (uintptr_t)sysconf(_SC_PAGESIZE);
    if (msync((void *)page, end - page, MS_ASYNC) && errno == ENOMEM) return 0;
#ifdef __linux__
    char bytes[2];
    struct iovec into = {bytes, 2}, ends[2] = {{(void *)start, 1}, {(void *)(end - 1), 1}};
    ssize_t count = process_vm_readv(getpid(), &into, 1, ends, 2, 0);
    return count == 2 || (count < 0 && errno != EFAULT);
#else
    return 1;
#endif
}

#endif
