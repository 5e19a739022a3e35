# The C sources in c/, as Cython sees them.
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t


cdef extern from "view.h" nogil:
    enum: TE_MAX_DIMS

    ctypedef enum te_encoding:
        TE_F32, TE_F64, TE_F16, TE_BF16, TE_I8, TE_I16, TE_I32, TE_I64
        TE_U8, TE_U16, TE_U32, TE_U64, TE_BOOL, TE_C64, TE_C128, TE_F8

    ctypedef struct te_dtype:
        te_encoding encoding
        int size
        const double *table

    ctypedef struct te_view:
        const char *data
        te_dtype dtype
        int big_endian
        int ndim
        int64_t numel
        int64_t *shape
        int64_t *strides

    ctypedef struct te_cursor:
        const char *next
        int64_t remaining

    void te_cursor_open(te_cursor *, const te_view *, int any_order)
    void te_cursor_open_dense(te_cursor *, const char *data, int64_t count, int size)
    int te_cursor_is_dense(const te_cursor *)
    const char *te_cursor_read(te_cursor *, int64_t count, char *scratch)


cdef extern from "float_mode.h" nogil:
    uint64_t te_honour_subnormals()
    void te_restore_float_mode(uint64_t mode)


cdef extern from "stream.h" nogil:
    void te_stream(char *target, char *slab, const char *source, size_t size)


cdef extern from "widen.h" nogil:
    void te_widen(const te_dtype *, const char *data, size_t count, double *out)


cdef extern from "summary.h" nogil:
    enum: TE_HISTOGRAM_ZERO, TE_HISTOGRAM_BINS

    ctypedef struct te_kernels:
        const char *name

    ctypedef struct te_summary:
        pass

    ctypedef struct te_part:
        double nan_count, posinf_count, neginf_count, zero_count, count

    ctypedef struct te_statistics:
        int64_t counts[4]
        int has_finite
        double statistics[8]

    const te_kernels *te_supported_kernels(int index)
    void te_summary_open(te_summary *, const te_kernels *, int64_t *histogram)
    void te_summary_add(te_summary *, const te_dtype *, te_cursor *, int64_t count, char *copy)
    void te_summary_add_part(te_summary *, const te_part *)
    void te_summary_finish(const te_summary *, te_statistics *)


cdef extern from "parallel.h" nogil:
    ctypedef void (*te_pool_run)(void (*)(void *), void *, unsigned, unsigned)

    ctypedef struct te_pool:
        te_pool_run run
        int threads

    ctypedef struct te_task:
        te_summary *summary
        const te_dtype *dtype
        te_cursor *cursor
        const char *minus

    bint te_can_subtract(const te_dtype *)
    void te_run_tasks(const te_task *, int count, te_pool)
    void te_summary_add_all(te_summary *, const te_dtype *, te_cursor *, te_pool)


cdef extern from "copies.h" nogil:
    ctypedef struct te_copy:
        char *target
        const char *source
        size_t size, numel

    void te_copy_all(const te_copy *, size_t count, te_pool)


cdef extern from "rows.h" nogil:
    struct ArrowSchema:
        void (*release)(ArrowSchema *) noexcept

    struct ArrowArray:
        void (*release)(ArrowArray *) noexcept

    ctypedef struct te_text:
        const char *data
        size_t size

    ctypedef struct te_position:
        te_text worker, writer, mode
        int32_t attempt
        int64_t step, mode_step, train_step

    ctypedef struct te_row:
        int64_t seq
        const int64_t *time
        te_text name, kind, layer, layer_type, dtype, data, blob
        int ndim, reduction_count
        const int64_t *shape
        int64_t numel
        const te_statistics *statistics
        te_text reductions
        const int32_t *reduction_ends
        const int64_t *histogram
        const int64_t *digest
        const int64_t *shard
        int shard_ndim
        bint is_loss

    ctypedef struct te_rows:
        size_t bytes

    int te_rows_open(te_rows *)
    void te_rows_free(te_rows *)
    void te_rows_add_extra(te_rows *, te_text name, double value)
    void te_rows_add_part(te_rows *, te_text file, int32_t row_group, int32_t first_row, int32_t count)
    void te_rows_append(te_rows *, const te_position *, const te_row *)
    int te_rows_export(te_rows *, const te_position *, ArrowSchema *, ArrowArray *)


cdef extern from "dlpack.h" nogil:
    ctypedef struct te_dl_tensor:
        void *data
        int32_t device_type, device_id, ndim
        uint8_t code, bits
        uint16_t lanes
        int64_t *shape
        int64_t *strides
        uint64_t byte_offset

    ctypedef struct te_dl_versioned:
        uint32_t major
        te_dl_tensor tensor

    ctypedef struct te_dl_exchange:
        uint32_t major
        int (*describe)(void *object, te_dl_tensor *) except -1
        int (*current_stream)(int32_t device_type, int32_t device_id, void **out) except -1


cdef extern from "readable.h" nogil:
    bint te_is_readable(size_t start, size_t end)
