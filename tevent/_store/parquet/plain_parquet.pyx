"""Lays out an uncompressed file of tensors/ around its chunks, which are not copied.

pyarrow would copy each chunk twice on its way to the file. The structures are those of
parquet.thrift, in Thrift's compact protocol, and the numbers before their fields are its ids.
This is compiled because it holds the GIL while training is copying the next segment.
"""

cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy

from tevent._core.staging cimport Segment

from tevent._store.files.seals import BLANK_SEAL, ENDING, MAGIC, SEAL_KEY, seal

CHUNK_RANGES_KEY = b"tevent.chunks"

cdef enum:
    I32 = 5, I64 = 6, BINARY = 8, LIST = 9, STRUCT = 12  # Thrift's types
    INT64 = 2, BYTE_ARRAY = 6  # Parquet's
    PLAIN = 0, RLE = 3, REQUIRED = 0, UTF8 = 0, UNCOMPRESSED = 0, DATA_PAGE = 0
    ELEMENT = 0  # in place of an id, for what is no field
    DEEPEST = 5

cdef list COLUMNS = [(b"blob", BYTE_ARRAY), (b"dtype", BYTE_ARRAY), (b"offset", INT64), (b"data", BYTE_ARRAY)]


@cython.final
cdef class Encoder:
    """Appends Thrift's values, and plain bytes, to a buffer."""

    cdef char *data
    cdef Py_ssize_t size, room, depth
    cdef int last_id[DEEPEST + 1]  # in each open struct

    def __dealloc__(self):
        free(self.data)

    cdef bytes take(self):
        size, self.size = self.size, 0
        return self.data[:size]

    cdef int raw(self, const void *data, Py_ssize_t size) except -1:
        if self.size + size > self.room:
            larger = <char *>realloc(self.data, 2 * (self.size + size))
            if not larger:
                raise MemoryError()
            self.data, self.room = larger, 2 * (self.size + size)
        memcpy(self.data + self.size, data, size)
        self.size += size
        return 0

    cdef int byte(self, unsigned char value) except -1:
        return self.raw(&value, 1)

    cdef int varint(self, uint64_t number) except -1:
        while number > 0x7F:
            self.byte(number & 0x7F | 0x80)
            number >>= 7
        return self.byte(number)

    cdef int field(self, int id, int kind) except -1:
        if id != ELEMENT:
            self.byte(id - self.last_id[self.depth] << 4 | kind)
            self.last_id[self.depth] = id
        return 0

    cdef int integer(self, int id, int kind, int64_t number) except -1:
        self.field(id, kind)
        return self.varint(2 * number)  # zigzag, for a number that is not negative

    cdef int binary(self, int id, bytes data) except -1:
        self.field(id, BINARY)
        self.varint(len(data))
        return self.raw(<const char *>data, len(data))

    cdef int begin_list(self, int id, int kind, Py_ssize_t count) except -1:
        self.field(id, LIST)
        self.byte(min(count, 15) << 4 | kind)
        return self.varint(count) if count >= 15 else 0

    cdef int begin_struct(self, int id) except -1:
        self.field(id, STRUCT)
        self.depth += 1
        self.last_id[self.depth] = 0
        return 0

    cdef int end_struct(self) except -1:
        self.depth -= 1
        return self.byte(0)


cdef int page_header(Encoder out, int64_t size, int64_t values) except -1:
    out.begin_struct(ELEMENT)
    out.integer(1, I32, DATA_PAGE)
    out.integer(2, I32, size)
    out.integer(3, I32, size)
    out.begin_struct(5)
    out.integer(1, I32, values)
    out.integer(2, I32, PLAIN)
    out.integer(3, I32, RLE)
    out.integer(4, I32, RLE)
    out.end_struct()
    return out.end_struct()


cdef bytes page(Encoder out, list values):
    """Of strings or of integers."""
    cdef uint32_t length
    cdef int64_t number
    for value in values:
        if type(value) is str:
            text = (<str>value).encode()
            length = len(text)
            out.raw(&length, 4)
            out.raw(<const char *>text, length)
        else:
            number = value
            out.raw(&number, 8)
    content = out.take()
    page_header(out, len(content), len(values))
    return out.take() + content


cdef int schema(Encoder out) except -1:
    out.begin_list(2, STRUCT, 1 + len(COLUMNS))
    out.begin_struct(ELEMENT)
    out.binary(4, b"schema")
    out.integer(5, I32, len(COLUMNS))
    out.end_struct()
    for name, kind in COLUMNS:
        out.begin_struct(ELEMENT)
        out.integer(1, I32, kind)
        out.integer(3, I32, REQUIRED)
        out.binary(4, name)
        if name in (b"blob", b"dtype"):
            out.integer(6, I32, UTF8)
        out.end_struct()
    return 0


cdef int row_group(Encoder out, int64_t rows, list bounds) except -1:
    """`bounds` are the positions in the file at which each column begins and the last ends."""
    cdef int64_t start, end
    out.begin_struct(ELEMENT)
    out.begin_list(1, STRUCT, len(COLUMNS))
    for index, (name, kind) in enumerate(COLUMNS):
        start, end = bounds[index], bounds[index + 1]
        out.begin_struct(ELEMENT)
        out.integer(2, I64, start)
        out.begin_struct(3)
        out.integer(1, I32, kind)
        out.begin_list(2, I32, 1)
        out.integer(ELEMENT, I32, PLAIN)
        out.begin_list(3, BINARY, 1)
        out.binary(ELEMENT, name)
        out.integer(4, I32, UNCOMPRESSED)
        out.integer(5, I64, rows)
        out.integer(6, I64, end - start)
        out.integer(7, I64, end - start)
        out.integer(9, I64, start)
        out.end_struct()
        out.end_struct()
    out.integer(2, I64, bounds[len(COLUMNS)] - bounds[0])
    out.integer(3, I64, rows)
    return out.end_struct()


def lay_out(Segment segment not None):
    """The segment's file, as pieces that stay valid for as long as its memory does."""
    cdef Encoder out = Encoder(), footer = Encoder()
    cdef Py_ssize_t first, end, row, position = len(MAGIC), count = len(segment.blobs)
    cdef uint32_t size
    cdef list pieces = [MAGIC], groups = []
    memory = memoryview(segment.memory)

    footer.begin_struct(ELEMENT)
    footer.integer(1, I32, 1)
    schema(footer)
    footer.integer(3, I64, count)
    footer.begin_list(4, STRUCT, len(segment.group_starts))
    for first, end in zip(segment.group_starts, [*segment.group_starts[1:], count]):
        bounds, ranges = [position], []
        for column in (segment.blobs, segment.dtypes, segment.offsets):
            content = page(out, column[first:end])
            pieces.append(content)
            position += len(content)
            bounds.append(position)
        for row in range(first, end):
            start, stop = segment.bounds[row], segment.bounds[row + 1]
            size = stop - start
            page_header(out, 4 + size, 1)
            out.raw(&size, 4)
            position += out.size
            pieces += out.take(), memory[start:stop]
            ranges.append(f"[{position},{size}]")
            position += size
        row_group(footer, end - first, [*bounds, position])
        groups.append(f"[{','.join(ranges)}]")

    footer.begin_list(5, STRUCT, 2)
    for key, text in [(CHUNK_RANGES_KEY, f"[{','.join(groups)}]".encode()), (SEAL_KEY, BLANK_SEAL)]:
        footer.begin_struct(ELEMENT)
        footer.binary(1, key)
        footer.binary(2, text)
        footer.end_struct()
    footer.binary(6, b"tevent version 2")
    footer.end_struct()
    tail = bytearray(footer.take())
    tail += ENDING.pack(len(tail), MAGIC)
    seal(tail, position + len(tail))
    return [*pieces, bytes(tail)]
