"""A recorder with its staging, and the way back from its rows to the bytes."""

import queue

import pyarrow as pa
import xxhash

from tevent._core.recorder import Recorder, Request
from tevent._core.staging import Staging

KIB, MIB = 1 << 10, 1 << 20


def digest_of(content):
    return int.from_bytes(xxhash.xxh3_64_digest(content), "big", signed=True)


def validated(batch):
    rows = pa.record_batch(batch)
    rows.validate(full=True)
    assert rows.num_rows == batch.length
    return rows


class Rig:
    """Plays the store's part: `files` maps each file to its row groups, which are lists of
    (blob, dtype, offset, data)."""

    def __init__(self, max_bytes=256 * MIB, file_name="file{}".format):
        self.sealed = queue.SimpleQueue()
        self.staging = Staging(max_bytes, "w", file_name, self.sealed)
        self.recorder = Recorder("worker_3", 2, "w", self.staging, 1 << 40, None)
        self.files = {}

    def record(self, source, name="t", **options):
        self.recorder.record(Request(name, "custom", **options), source)

    def rows(self):
        return validated(self.recorder.take()).to_pylist()

    def row_of(self, source, name="t", **options):
        self.record(source, name, **options)
        (row,) = self.rows()
        return row

    def store(self, segment):
        assert segment.file not in self.files
        data = map(segment.memory.__getitem__, map(slice, segment.bounds, segment.bounds[1:]))
        chunks = list(zip(segment.blobs, segment.dtypes, segment.offsets, data, strict=True))
        ends = [*segment.group_starts[1:], len(chunks)]
        self.files[segment.file] = [chunks[s] for s in map(slice, segment.group_starts, ends)]
        self.staging.recycle(segment)

    def store_sealed(self):
        while not self.sealed.empty():
            self.store(self.sealed.get())

    def flush(self):
        self.staging.seal()
        self.store_sealed()

    def chunks_of(self, row):
        self.flush()
        chunks = []
        for part in row["blob_parts"]:
            group = self.files[part["file"]][part["row_group"]]
            chunks += [group[part["first_row"] + index] for index in range(part["rows"])]
        assert {chunk[:2] for chunk in chunks} == {(row["blob"], row["dtype"])}
        return chunks

    def bytes_of(self, row):
        if row["blob"] is None:
            return row["data"]
        return b"".join(chunk[3] for chunk in self.chunks_of(row))
