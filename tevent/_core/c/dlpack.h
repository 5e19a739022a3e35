/* The part of the DLPack ABI that a consumer reads. */
#ifndef TE_DLPACK_H
#define TE_DLPACK_H

#include <stdint.h>

typedef struct {
    void *data;
    int32_t device_type, device_id;
    int32_t ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides; /* strides count elements; NULL means C order */
    uint64_t byte_offset;
} te_dl_tensor; /* also the start of what a "dltensor" capsule holds */

typedef struct {
    uint32_t major, minor;
    void *context, *deleter;
    uint64_t flags;
    te_dl_tensor tensor;
} te_dl_versioned;

/* What a type's `__dlpack_c_exchange_api__` capsule holds. */
typedef struct {
    uint32_t major, minor;
    void *earlier_version, *allocate, *export_owned, *import_owned;
    int (*describe)(void *object, te_dl_tensor *out); /* borrows; may be NULL */
    int (*current_stream)(int32_t device_type, int32_t device_id, void **out);
} te_dl_exchange;

#endif
