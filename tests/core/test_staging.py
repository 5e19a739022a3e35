import concurrent.futures
import contextlib
import ctypes.util
import itertools
import signal
import sys
import threading
from functools import partial

import numpy as np
import pytest

from tests.core.reference import assert_within_bound, random_bits
from tests.core.rows import KIB, MIB, Rig, digest_of, validated
from tevent._core.recorder import Request
from tevent.exceptions import DataLossError

PATIENCE = 20  # seconds; only a hang ever waits this long


@contextlib.contextmanager
def threads(rig):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        try:
            yield pool
        finally:
            rig.staging.stop()  # so that a failed test leaves nobody waiting


@contextlib.contextmanager
def storing(rig):
    """Stores segments in the background, and gives the set of the buffers that they used."""
    buffers = set()

    def store():
        while (segment := rig.sealed.get()) is not None:
            rig.staging.await_turn()
            buffers.add(segment.memory)
            rig.store(segment)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        done = pool.submit(store)
        try:
            yield buffers
        finally:
            rig.sealed.put(None)
        done.result()


@pytest.mark.parametrize("dtype", ["uint8", "float32", "complex128"])
def test_chunks_hold_whole_elements_and_at_most_1_mib(rng, dtype):
    rig, element = Rig(), np.dtype(dtype).itemsize
    for size in (MIB - element, MIB, MIB + element, 2 * MIB + 3 * element):
        values = random_bits(rng, dtype, size // element)
        rig.record(np.ones(4 * KIB + 1, "u1"), f"misaligns {size}", keep=True)
        rig.record(values, keep=True)
        row = rig.rows()[1]
        _, _, offsets, data = zip(*rig.chunks_of(row), strict=True)
        assert [len(chunk) for chunk in data] == [min(MIB, size - at) for at in range(0, size, MIB)]
        assert list(offsets) == list(range(0, values.size, MIB // element))
        assert b"".join(data) == values.tobytes()
        assert row["digest"] == digest_of(values.tobytes())


@pytest.mark.slow
def test_row_groups_are_bounded_and_parts_cover_each_chunk_once(rng):
    rig = Rig()
    sizes = [*rng.integers(4 * KIB + 1, 200 * KIB, 40), 37 * MIB + 5, MIB, 3 * MIB]
    contents = [rng.bytes(size) for size in rng.permutation(sizes)]
    for content in contents:
        rig.record(np.frombuffer(content[: len(content) // 2 * 2], "f2"), keep=True)
    rows = rig.rows()
    for row, content in zip(rows, contents, strict=True):
        assert rig.bytes_of(row) == content[: 2 * row["numel"]]

    groups = list(itertools.chain(*rig.files.values()))
    assert sum(map(len, groups)) == sum(part["rows"] for row in rows for part in row["blob_parts"])
    assert len(rig.files) > 1
    assert any(len({chunk[0] for chunk in group}) > 1 for group in groups)
    for group in groups:
        shared = len({chunk[0] for chunk in group}) > 1
        assert 0 < sum(len(chunk[3]) for chunk in group) <= (256 * KIB if shared else 16 * MIB)


def test_unchanged_tensor_points_at_its_blob(rng):
    rig, values = Rig(), rng.standard_normal((300, 500))
    first = rig.row_of(values, keep=True)
    rig.row_of(values + 1, "another", keep=True)
    sealed = rig.staging.seal()
    for same in (values.copy(), np.asfortranarray(values), values.astype(">f8")):
        row = rig.row_of(same, keep=True)
        assert all(row[column] == first[column] for column in ("blob", "blob_parts", "digest"))
        assert_within_bound(row, values)
    assert rig.staging.seal() == sealed


def flip(index):
    def change(values):
        changed = values.copy()
        changed.view("u1")[index] ^= 1
        return changed

    return change


CHANGES = {
    "first_byte": flip(0),
    "middle_byte": flip(300_000),
    "last_byte": flip(-1),
    "dtype": lambda values: values.view("i4"),
    "length": lambda values: values[:-1],
}


@pytest.mark.parametrize("names", ["aaa", "abc"])
@pytest.mark.parametrize("change", CHANGES)
def test_changed_tensor_gets_a_new_blob(rng, change, names):
    rig, values = Rig(), rng.standard_normal(150_000).astype("f4")
    versions = [values, CHANGES[change](values), values]
    rows = [rig.row_of(*pair, keep=True) for pair in zip(versions, names, strict=True)]
    assert rows[0]["blob"] == rows[2]["blob"] != rows[1]["blob"]
    for row, version in zip(rows, versions, strict=True):
        assert rig.bytes_of(row) == version.tobytes()
        assert_within_bound(row, version)


def test_equal_bytes_share_a_blob_whatever_their_name_shape_and_layout(rng):
    rig, values = Rig(), rng.standard_normal((60, 50, 100)).astype("f4")
    first = rig.row_of(values, "a", keep=True)
    rig.row_of(values + 1, "a", keep=True)
    sealed = rig.staging.seal()
    for name, same in enumerate(
        [values.reshape(60, -1), values.ravel(), np.asfortranarray(values)]
    ):
        row = rig.row_of(same, str(name), keep=True)
        assert row["shape"] == list(same.shape)
        assert all(row[key] == first[key] for key in ("blob", "blob_parts", "digest", "mean", "l2"))
    assert rig.staging.seal() == sealed


def test_one_address_with_other_bytes_is_stored_again(rng):
    rig, values = Rig(), rng.standard_normal(5000)
    before, first = values.tobytes(), rig.row_of(values, "a", keep=True)
    values[-1] += 1
    second = rig.row_of(values, "b", keep=True)
    assert (rig.bytes_of(first), rig.bytes_of(second)) == (before, values.tobytes())


def test_tensors_that_start_alike_are_told_apart_and_read_at_most_twice():
    rig, reads = Rig(), []
    contents = [bytes(8 * KIB) + bytes([number % 50]) for number in range(100)]

    def read(content, index):
        reads.append(index)
        return content[index : index + 4 * KIB]

    recorder = rig.recorder.diverted(rig.recorder.add)
    for name, content in enumerate(contents):
        request = Request(str(name), "custom", keep=True)
        recorder.record_pieces(request, "uint8", (len(content),), partial(read, content), 0)
    rows = rig.rows()
    assert [rig.bytes_of(row) for row in rows] == contents
    assert len({row["blob"] for row in rows}) == 50
    assert reads.count(8 * KIB) <= 2 * 50 + 50  # each new one twice, each repeat once


def test_blobs_are_not_shared_across_a_loss():
    rig, values = Rig(), np.ones(2000)
    rows = [rig.row_of(values, name, keep=True) for name in "ab"]
    rig.staging.forget_blobs()
    rows += [rig.row_of(values, name, keep=True) for name in "ca"]
    assert [row["blob"] for row in rows] == ["w-0", "w-0", "w-1", "w-1"]


@pytest.mark.slow
@pytest.mark.parametrize("cap", [16 * KIB, 100_000, 6 * MIB])
def test_tensor_larger_than_the_cap_goes_through_within_the_cap(rng, cap):
    rig, values = Rig(cap), random_bits(rng, "float64", 3 * cap // 8 + 1)
    with storing(rig) as buffers:
        row = rig.row_of(values, keep=True)
    assert sum(map(len, buffers)) <= cap
    assert rig.bytes_of(row) == values.tobytes()
    assert_within_bound(row, values)


def pooled(rig, threads):
    runtime = ctypes.CDLL(ctypes.util.find_library("gomp") or ctypes.util.find_library("omp"))
    rig.recorder.use_threads(ctypes.cast(runtime.GOMP_parallel, ctypes.c_void_p).value, threads)
    return rig


@pytest.mark.parametrize("dtype", ["float16", "float32", "int8", "complex128"])
def test_a_pool_changes_neither_the_bytes_nor_a_bit_of_the_statistics(rng, dtype):
    values = random_bits(rng, dtype, (MIB + 300 * KIB) // np.dtype(dtype).itemsize + 3)
    rows = []
    for count in (1, 2, 5):
        rig = pooled(Rig(), count)
        rig.record(np.ones(4 * KIB + 1, "u1"), "misaligns", keep=True)
        for name in ("copied", "shared"):
            rig.record(values, name, keep=True, histogram=True)
        for row in rig.rows()[1:]:
            assert rig.bytes_of(row) == values.tobytes()
            rows.append(row | {"name": None, "seq": None, "time": None})
    assert rows == rows[:1] * 6
    assert rows[0]["digest"] == digest_of(values.tobytes())


@pytest.mark.parametrize("count", [1, 2])
def test_digest_fits_the_copy_of_a_tensor_that_is_being_written(count):
    rig, values, done = pooled(Rig(), count), np.zeros(MIB // 4, "i4"), threading.Event()

    def update():
        while not done.is_set():
            np.add(values, 1, out=values)

    with threads(rig) as pool:
        pool.submit(update)
        try:
            for _ in range(20):
                rig.record(values, keep=True)
        finally:
            done.set()
        for row in rig.rows():
            assert digest_of(rig.bytes_of(row)) == row["digest"]


def test_a_burst_on_a_pool_that_outgrows_the_cap_lets_the_writer_have_its_turn(rng):
    rig, values = pooled(Rig(MIB), 2), rng.standard_normal(MIB // 2)
    with storing(rig) as buffers:
        row = rig.row_of(values, keep=True)
    assert sum(map(len, buffers)) <= MIB
    assert rig.bytes_of(row) == values.tobytes()


def fill(rig):
    """Takes the four segments that a recording thread seals before it must wait."""
    return [rig.sealed.get(timeout=PATIENCE) for _ in range(4)]


def test_recording_waits_at_the_cap_until_a_segment_is_recycled(rng):
    rig, content = Rig(64 * KIB), rng.bytes(64 * KIB + 1)
    with threads(rig) as pool:
        recording = pool.submit(rig.record, content, keep=True)
        segments = fill(rig)
        assert concurrent.futures.wait([recording], timeout=0.05).not_done
        assert (rig.staging.seal(), rig.rows()) == (4, [])  # a flush is not held up

        rig.store(segments[2])
        recording.result(PATIENCE)
        for index in (0, 1, 3):
            rig.store(segments[index])
        assert rig.bytes_of(rig.rows()[0]) == content


def test_stopping_releases_everyone_who_waits():
    rig = Rig(64 * KIB)
    with threads(rig) as pool:
        waiting = [pool.submit(rig.record, bytes(MIB), name, keep=True) for name in "abc"]
        fill(rig)
        rig.staging.stop()
        for recording in waiting:
            assert isinstance(recording.exception(PATIENCE), DataLossError)
    assert rig.rows() == []


def test_blob_that_lost_a_part_while_it_was_staged_is_not_reused():
    rig, content = Rig(64 * KIB), bytes(65 * KIB)
    with threads(rig) as pool:
        recording = pool.submit(rig.record, content, keep=True)
        segments = fill(rig)
        rig.staging.forget_blobs()
        for segment in segments:
            rig.store(segment)
        recording.result(PATIENCE)
        with storing(rig):
            rig.record(content, keep=True)
    assert len({row["blob"] for row in rig.rows()}) == 2


def signalled_at_the_cap(rig, content, handler):
    """Records `content`, and runs `handler(segments)` in a signal handler while that waits."""
    segments, handled = [], threading.Event()

    def on_signal(*_):
        if not handled.is_set():
            handled.set()
            handler(segments)

    def send():
        segments.extend(fill(rig))
        # Repeated, since a signal that comes just before the wait does not interrupt it.
        while not handled.wait(0.01):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous, sender = signal.signal(signal.SIGUSR1, on_signal), threading.Thread(target=send)
    sender.start()
    try:
        rig.record(content, "outer", keep=True)
    finally:
        sender.join()
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize("inner_size", [5 * KIB, 20 * KIB])
def test_signal_handler_may_record_while_its_thread_waits(rng, inner_size):
    rig = Rig(64 * KIB)
    contents = {"outer": rng.bytes(70 * KIB), "inner": rng.bytes(inner_size)}

    def handler(segments):
        for segment in segments:
            rig.store(segment)
        rig.record(contents["inner"], "inner", keep=True)

    # Ends the wait of a thread that missed its wake-up.
    watchdog = threading.Timer(PATIENCE, rig.staging.stop)
    watchdog.start()
    try:
        signalled_at_the_cap(rig, contents["outer"], handler)
    finally:
        watchdog.cancel()
    assert {row["name"]: rig.bytes_of(row) for row in rig.rows()} == contents


def test_interrupted_wait_leaves_no_row_and_no_blob_to_reuse(rng):
    rig, content = Rig(64 * KIB), rng.bytes(70 * KIB)

    def handler(segments):
        for segment in segments:
            rig.store(segment)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        signalled_at_the_cap(rig, content, handler)
    with storing(rig):
        row = rig.row_of(content, "outer", keep=True)
    assert rig.bytes_of(row) == content


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.slow
@pytest.mark.usefixtures("frequent_switches")
def test_threads_record_while_another_takes_and_seals(rng):
    rig, batches = Rig(MIB), []
    sizes = [3, 500, 2000, 20_000, 100_000]
    tensors = {
        name: [rng.standard_normal(size).astype("f4") for size in rng.choice(sizes, 60)]
        for name in "abcd"
    }

    def record(name):
        for values in tensors[name]:
            rig.record(values, name, keep=True, histogram=True, reductions=("abs_std",))

    with threads(rig) as pool:
        with storing(rig):
            recordings = [pool.submit(record, name) for name in tensors]
            while concurrent.futures.wait(recordings, timeout=0.0005).not_done:
                batches.append(rig.recorder.take())
                rig.staging.seal()
        rig.flush()
    assert [recording.exception() for recording in recordings] == [None] * 4

    rows = [row for batch in batches for row in validated(batch).to_pylist()] + rig.rows()
    assert [row["seq"] for row in rows] == list(range(4 * 60))
    for name, sequence in tensors.items():
        for row, values in zip([row for row in rows if row["name"] == name], sequence, strict=True):
            assert rig.bytes_of(row) == values.tobytes()
            assert sum(count for _, count in row["histogram"]) == values.size
            assert row["extra"] == [("abs_std", pytest.approx(abs(values.astype(float)).std()))]
            assert_within_bound(row, values)
