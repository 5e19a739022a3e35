"""Borrows a tensor's memory, through the buffer protocol or DLPack, and checks its description."""

cimport cython
from cpython.buffer cimport (
    PyBUF_RECORDS_RO, PyBUF_STRIDES, PyBuffer_Release, PyObject_CheckBuffer, PyObject_GetBuffer,
)
from cpython.pycapsule cimport PyCapsule_CheckExact, PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport INT64_MAX, int64_t, uint64_t
from libc.string cimport strchr

from tevent._core.native cimport *

import numpy

from tevent.exceptions import SMDebugTypeError, SMDebugValueError

cdef enum:  # DLPack's type codes and device types
    INT = 0, UINT = 1, FLOAT = 2, BFLOAT = 4, COMPLEX = 5, BOOL = 6, FIRST_FLOAT8 = 7
    CPU = 1, CUDA = 2, CUDA_HOST = 3, ROCM_HOST = 11, CUDA_MANAGED = 13

# In the order of DLPack's codes.
FLOAT8_FORMATS = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")

cdef object NUMPY_SCALAR = numpy.generic, NUMPY_ARRAY = numpy.ndarray
cdef dict by_code = {}
cdef dict by_name = {}


@cython.final
cdef class DType:
    pass


cdef DType define(str name, int code, int size, te_encoding encoding):
    cdef DType dtype = DType()
    dtype.name = name
    dtype.native.encoding, dtype.native.size, dtype.native.table = encoding, size, &dtype.table[0]
    by_code[code << 8 | 8 * size] = by_name[name] = dtype
    return dtype


cdef int define_all() except -1:
    cdef int i
    for i in range(4):
        define(f"int{8 << i}", INT, 1 << i, <te_encoding>(<int>TE_I8 + i))
        define(f"uint{8 << i}", UINT, 1 << i, <te_encoding>(<int>TE_U8 + i))
    define("float16", FLOAT, 2, TE_F16)
    define("float32", FLOAT, 4, TE_F32)
    define("float64", FLOAT, 8, TE_F64)
    define("bfloat16", BFLOAT, 2, TE_BF16)
    define("complex64", COMPLEX, 8, TE_C64)
    define("complex128", COMPLEX, 16, TE_C128)
    by_code[UINT << 8 | 1] = define("bool", BOOL, 1, TE_BOOL)  # MXNet's spelling
    for i, format in enumerate(FLOAT8_FORMATS):
        define(f"float8_{format}", FIRST_FLOAT8 + i, 1, TE_F8)
    return 0


cdef int fill_table(DType dtype) except -1:
    """Runs at first use, since ml_dtypes is slow to import."""
    import ml_dtypes

    codes = numpy.arange(256, dtype=numpy.uint8)
    mode = te_honour_subnormals()
    try:
        with numpy.errstate(invalid="ignore"):
            dtype.table = codes.view(getattr(ml_dtypes, dtype.name)).astype(float).tolist()
    finally:
        te_restore_float_mode(mode)
    dtype.has_table = True
    return 0


define_all()
cdef DType FLOAT64 = by_name["float64"], INT64 = by_name["int64"], BOOLEAN = by_name["bool"]


cdef refuse_dtype(description):
    raise SMDebugTypeError(
        f"dtype {description} is not supported; tevent takes bool, integers of 8 to 64 bits, "
        "float16/32/64, bfloat16, float8, complex64/128 and strings"
    )


cdef DType dtype_of_format(const char *format, Py_ssize_t size):
    """None for a struct format that is not one plain number."""
    cdef int code
    if format[0] and strchr("@=<>!", format[0]):
        format += 1
    if format[0] == b"Z" and format[1] and strchr("fd", format[1]) and not format[2]:
        code = COMPLEX
    elif not format[0] or format[1]:
        return None
    elif format[0] == b"B" and size != 1:  # how ctypes describes a union or a packed structure
        return None
    elif strchr("efd", format[0]):
        code = FLOAT
    elif strchr("bhilqn", format[0]):
        code = INT
    elif strchr("BHILQN", format[0]):
        code = UINT
    elif format[0] == b"?":
        code = BOOL
    else:
        return None
    return by_code.get(code << 8 | 8 * size) if 0 < size <= 16 else None


cdef const te_dl_tensor *description_in(capsule) except NULL:
    cdef te_dl_versioned *versioned
    if PyCapsule_IsValid(capsule, "dltensor"):
        return <te_dl_tensor *>PyCapsule_GetPointer(capsule, "dltensor")
    if not PyCapsule_IsValid(capsule, "dltensor_versioned"):
        raise SMDebugTypeError(f"{capsule!r} is not an unused DLPack capsule")
    versioned = <te_dl_versioned *>PyCapsule_GetPointer(capsule, "dltensor_versioned")
    if versioned.major != 1:
        raise SMDebugTypeError(f"DLPack version {versioned.major} is not supported")
    return &versioned.tensor


@cython.final
@cython.no_gc
@cython.freelist(64)
cdef class View:
    """Keeps its source's memory alive for as long as it lives itself."""

    def __init__(self):
        raise TypeError("use view_of()")

    def __dealloc__(self):
        PyBuffer_Release(&self.buffer)

    @property
    def numel(self):
        return self.native.numel

    cdef tuple shape(self):
        return tuple([self.native.shape[axis] for axis in range(self.native.ndim)])

    cdef int set_dtype(self, DType dtype, int ndim) except -1:
        if not 0 <= ndim <= TE_MAX_DIMS:
            raise SMDebugValueError(f"a tensor has 0 to {TE_MAX_DIMS} dimensions, not {ndim}")
        if dtype.native.encoding == TE_F8 and not dtype.has_table:
            fill_table(dtype)
        self.dtype = dtype
        self.native.dtype = dtype.native
        self.native.ndim = ndim
        return 0

    cdef int finish(self, bint has_strides) except -1:
        cdef int64_t length, size = self.native.dtype.size
        cdef int axis
        for axis in reversed(range(self.native.ndim)):
            length = self.native.shape[axis]
            if length < 0 or (length and size > INT64_MAX // length):
                raise SMDebugValueError(f"the shape {self.shape()} is not possible")
            if not has_strides:
                self.native.strides[axis] = size
            size *= length
        self.native.numel = size // self.native.dtype.size
        if size and self.native.data == NULL:
            raise SMDebugValueError("its data pointer is NULL, so it has no memory of its own")
        return 0

    cdef bint find_span(self, size_t *start, size_t *end) noexcept:
        """Sets the addresses between which the elements lie. False if there can be none."""
        cdef size_t distance, steps
        cdef int64_t stride
        cdef int axis
        start[0] = <size_t>self.native.data
        end[0] = start[0] + self.native.dtype.size
        for axis in range(self.native.ndim):
            stride, steps = self.native.strides[axis], self.native.shape[axis] - 1
            distance = <size_t>0 - <size_t>stride if stride < 0 else <size_t>stride
            if steps and distance > (start[0] if stride < 0 else <size_t>-1 - end[0]) // steps:
                return False
            if stride < 0:
                start[0] -= distance * steps
            else:
                end[0] += distance * steps
        return self.native.numel != 0

    cdef int from_number(self, number) except -1:
        if type(number) is float:
            self.number.real = number
            self.set_dtype(FLOAT64, 1)
        else:
            try:
                self.number.integer = number
            except OverflowError:
                raise SMDebugValueError(f"the integer {number} does not fit int64") from None
            self.set_dtype(BOOLEAN if type(number) is bool else INT64, 1)
        self.native.data = <const char *>&self.number
        self.native.shape[0] = 1
        return self.finish(False)

    cdef int from_buffer(self, source) except -1:
        cdef DType dtype
        cdef const char *format
        cdef int axis
        if isinstance(source, <type>NUMPY_SCALAR):  # some lend nothing, and a date lends eight uint8
            source = numpy.asarray(source)
        try:
            PyObject_GetBuffer(source, &self.buffer, PyBUF_RECORDS_RO)
        except (ValueError, BufferError):
            # bfloat16 and float8 have no struct format, but NumPy lends their bytes without one.
            if not isinstance(source, numpy.ndarray):
                raise
            dtype = by_name.get(source.dtype.type.__name__)
            if dtype is None:
                refuse_dtype(source.dtype)
            self.native.big_endian = not source.dtype.isnative
            PyObject_GetBuffer(source, &self.buffer, PyBUF_STRIDES)
        else:
            format = self.buffer.format if self.buffer.format else <char *>"B"
            dtype = dtype_of_format(format, self.buffer.itemsize)
            if dtype is None:
                refuse_dtype(getattr(source, "dtype", repr(format.decode("latin-1"))))
            self.native.big_endian = format[0] == b">" or format[0] == b"!"

        self.set_dtype(dtype, self.buffer.ndim)
        self.native.data = <const char *>self.buffer.buf
        for axis in range(self.buffer.ndim):
            self.native.shape[axis] = self.buffer.shape[axis]
            if self.buffer.strides:
                self.native.strides[axis] = self.buffer.strides[axis]
        return self.finish(self.buffer.strides != NULL)

    cdef int from_capsule(self, capsule) except -1:
        # The capsule is held, not consumed, so its own destructor frees the tensor.
        self.owner = capsule
        return self.from_host_description(description_in(capsule))

    cdef int from_host_description(self, const te_dl_tensor *tensor) except -1:
        if tensor.device_type not in (CPU, CUDA_HOST, ROCM_HOST):
            raise SMDebugTypeError(f"it is on DLPack device type {tensor.device_type}, not the CPU")
        return self.from_description(tensor)

    cdef int from_description(self, const te_dl_tensor *tensor) except -1:
        cdef int axis
        dtype = by_code.get(tensor.code << 8 | tensor.bits)
        if dtype is None or tensor.lanes != 1:
            refuse_dtype(f"(DLPack code {tensor.code}, {tensor.lanes} x {tensor.bits} bits)")
        self.set_dtype(dtype, tensor.ndim)
        if tensor.ndim and tensor.shape == NULL:
            raise SMDebugValueError("its shape pointer is NULL")
        self.native.data = <const char *>tensor.data + tensor.byte_offset if tensor.data else NULL
        for axis in range(tensor.ndim):
            self.native.shape[axis] = tensor.shape[axis]
        self.finish(False)
        if tensor.strides and self.native.numel:
            self.set_element_strides(tensor.strides)
        return 0

    cdef int set_element_strides(self, const int64_t *strides) except -1:
        cdef int64_t size = self.native.dtype.size, most = INT64_MAX // size // TE_MAX_DIMS
        cdef int64_t length
        cdef int axis
        for axis in range(self.native.ndim):
            length = self.native.shape[axis]
            if length == 1:  # its stride may be anything
                continue
            if not -most // length <= strides[axis] <= most // length:
                raise SMDebugValueError(f"its strides reach beyond any memory, at axis {axis}")
            self.native.strides[axis] = strides[axis] * size
        return 0


@cython.final
cdef class Lender:
    """Views a framework's ordinary tensors, through DLPack's C exchange API.

    Args:
        types: The exact types of such tensors. Where the first lacks that API, nothing is lent.
        storage_of: Gives the owner of a tensor's memory, which has `data_ptr()` and `nbytes()`.
        is_negated: Whether a tensor's values are the negatives of what its memory holds.
    """

    def __init__(self, tuple types not None, storage_of, is_negated):
        self.types, self.storage_of, self.is_negated = (), storage_of, is_negated
        if exchange := getattr(types[0], "__dlpack_c_exchange_api__", None):
            if PyCapsule_IsValid(exchange, "dlpack_exchange_api"):
                self.api = <te_dl_exchange *>PyCapsule_GetPointer(exchange, "dlpack_exchange_api")
                if self.api.major == 1 and self.api.describe != NULL:
                    self.types = types

    cpdef View view(self, tensor):
        """None for any other value, and for a tensor that is not on the host or reaches outside its
        storage."""
        cdef int index
        return self.view_on(tensor, CPU, &index)

    cdef View cuda_view(self, tensor, int *index):
        """As `view`, but the memory is that of the GPU `index`, so the CPU kernel must not get it."""
        return self.view_on(tensor, CUDA, index)

    cdef size_t cuda_stream(self, int index) except? 0:
        """The stream on which this thread's work for a GPU is being queued."""
        cdef void *stream
        self.api.current_stream(CUDA, index, &stream)
        return <size_t>stream

    cdef View view_on(self, tensor, int device_type, int *index):
        cdef te_dl_tensor description
        cdef size_t start, end, storage_start
        cdef View view
        if type(tensor) not in self.types:
            return None
        try:
            self.api.describe(<void *>tensor, &description)
            # DLPack does not tell whether a complex tensor has yet to be conjugated.
            if description.device_type != device_type or description.code == COMPLEX:
                return None
            view, index[0] = View.__new__(View), description.device_id
            view.from_description(&description)
            view.owner = self.storage_of(tensor)  # another thread may give the tensor a new one
            storage_start = view.owner.data_ptr()
            if not (storage_start and view.find_span(&start, &end)) or self.is_negated(tensor):
                return None
            return view if storage_start <= start < end <= storage_start + <size_t>view.owner.nbytes() else None
        except Exception:
            return None

    def number(self, tensor):
        """The value of a float32 without axes that an operator has just made, or None for any other
        tensor. It is quicker than `view`, since it trusts the tensor's storage."""
        cdef te_dl_tensor description
        if type(tensor) not in self.types:
            return None
        try:
            self.api.describe(<void *>tensor, &description)
        except Exception:
            return None
        if description.ndim or description.device_type != CPU or description.code != FLOAT or description.bits != 32:
            return None
        return (<float *>(<char *>description.data + description.byte_offset))[0] if description.data else None

    def views(self, tensors):
        """One for each tensor, or None if any cannot be lent."""
        cdef list views = []
        for tensor in tensors:
            if (view := self.view(tensor)) is None:
                return None
            views.append(view)
        return views


cdef View view_without_memory(str dtype, tuple shape):
    """In C order. Nothing may read it until `native.data` is set."""
    cdef View view = View.__new__(View)
    if dtype not in by_name:
        refuse_dtype(dtype)
    view.set_dtype(by_name[dtype], len(shape))
    for axis, length in enumerate(shape):
        view.native.shape[axis] = length
    view.native.data = <const char *>&view.number
    view.finish(False)
    return view


def itemsize_of(str dtype):
    """The bytes in one element of the `dtype` with this name, such as 2 for "bfloat16"."""
    return view_without_memory(dtype, ()).native.dtype.size


def locate(capsule, bint on_cuda=False):
    """The address, dtype and shape of a DLPack tensor, and whether it is in C order.

    Args:
        capsule: What `__dlpack__` returned, for a tensor on any device.
        on_cuda: Raises unless the tensor is on a CUDA device.
    """
    cdef View view = View.__new__(View)
    cdef const te_dl_tensor *tensor = description_in(capsule)
    if on_cuda and tensor.device_type not in (CUDA, CUDA_MANAGED):
        raise SMDebugTypeError(f"it is on DLPack device type {tensor.device_type}, not a CUDA device")
    view.from_description(tensor)
    cdef View ordered = view_without_memory(view.dtype.name, view.shape())
    in_order = all([
        view.native.strides[axis] == ordered.native.strides[axis] for axis in range(view.native.ndim)
    ])
    return <size_t>view.native.data, view.dtype.name, view.shape(), in_order


cpdef View view_of(source):
    """`source` is a buffer, a DLPack capsule or exporter, or a Python number (shape `(1,)`)."""
    if type(source) is View:
        return <View>source
    cdef View view = View.__new__(View)
    if PyCapsule_CheckExact(source):
        view.from_capsule(source)
    elif type(source) is float or type(source) is int or type(source) is bool:
        view.from_number(source)
    elif PyObject_CheckBuffer(source):
        view.from_buffer(source)
    elif hasattr(source, "__dlpack__"):
        try:
            capsule = source.__dlpack__(max_version=(1, 1))
        except TypeError:
            capsule = source.__dlpack__()
        view.from_capsule(capsule)
    else:
        raise SMDebugTypeError(f"a {type(source).__name__} is neither a buffer nor a DLPack tensor")
    return view


cdef object array_that_owns(source):
    """The NumPy array that allocated `source`'s memory, or None."""
    while isinstance(source, <type>NUMPY_ARRAY) or type(source).__name__ == "DummyArray":  # as_strided's
        if source.base is None:
            return source if isinstance(source, <type>NUMPY_ARRAY) and source.flags.owndata else None
        source = source.base
    return None


cpdef View checked_view_of(source):
    """`view_of`, for a source whose description of itself may be false. Its elements must lie within
    the array that owns them or, where none is known, within memory that the process can read."""
    cdef View view = view_of(source)
    cdef size_t start, end
    cdef Py_buffer whole
    if not view.native.numel or (owner := array_that_owns(source)) is source:
        return view
    cdef bint fits = view.find_span(&start, &end)
    if fits and owner is not None:
        PyObject_GetBuffer(owner, &whole, PyBUF_STRIDES)
        fits = <size_t>whole.buf <= start < end <= <size_t>whole.buf + <size_t>whole.len
        PyBuffer_Release(&whole)
    elif fits:
        fits = start < end and te_is_readable(start, end)
    if not fits:
        raise SMDebugValueError("its pointer and strides reach outside its memory")
    return view
