"""Many tensors in one call, and differences that are stored nowhere."""

import ctypes.util

import ml_dtypes
import numpy as np
import pytest

from tests.core.rows import Rig
from tevent._core.recorder import Request
from tevent._core.view import view_of

SIZES = (0, 1, 255, 32_768, 32_769, 100_003, 700_000)


def rig_with(threads):
    runtime = ctypes.CDLL(ctypes.util.find_library("gomp") or ctypes.util.find_library("omp"))
    rig = Rig()
    rig.recorder.use_threads(ctypes.cast(runtime.GOMP_parallel, ctypes.c_void_p).value, threads)
    return rig


def timeless(rig):
    return [{**row, "time": None} for row in rig.rows()]


def one_by_one(requests, arrays):
    rig = Rig()
    for request, array in zip(requests, arrays, strict=True):
        rig.recorder.record(request, array)
    return timeless(rig)


def fail(name, error):
    raise error


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_each_row_is_that_of_the_tensor_alone_on_one_thread(rng, threads):
    noise = rng.standard_normal(max(SIZES)) * 10.0 ** rng.integers(-9, 3, max(SIZES)) + 0.5
    noise[[200, 40_000]] = np.nan, -np.inf
    single = noise.astype(np.float32)
    # More tensors than one batch holds, and more pieces than one job does.
    arrays = [single[:size] for size in SIZES] * 11
    arrays += [noise, noise.astype(ml_dtypes.bfloat16), single[::-3], np.arange(70_000)]
    requests = [
        Request(f"t{index}", "custom", histogram=index % 3 == 0, digest=index == 70)
        for index in range(len(arrays))
    ]
    rig = rig_with(threads)
    rig.recorder.record_each(requests, list(map(view_of, arrays)), fail)
    rows = timeless(rig)
    assert rows == one_by_one(requests, arrays)
    counted = [row for row in rows if row["histogram"]]
    finite = [row["numel"] - row["nan_count"] - row["neginf_count"] for row in counted]
    assert [sum(count for _, count in row["histogram"]) for row in counted] == finite


def test_a_tensor_that_fails_costs_no_other_its_row():
    rig, failed = Rig(), []
    requests = [Request(name, "custom") for name in "ac"]
    requests[1:1] = Request("b", "custom"), Request("sparse", "custom", dense_shape=(1,))
    sources = [view_of(1.0), object(), view_of(np.ones(2)), view_of(3.0)]
    rig.recorder.record_each(requests, sources, lambda name, error: failed.append(name))
    assert failed == ["b", "sparse"]
    assert [(row["name"], row["max"]) for row in rig.rows()] == [("a", 1), ("c", 3)]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16])
def test_a_difference_has_the_row_of_the_subtracted_array(rng, dtype, threads):
    shapes = [(size,) for size in SIZES] + [(300, 400)]
    pairs = [[rng.standard_normal(shape).astype(dtype).T for _ in "ab"] for shape in shapes]
    requests = [Request(f"t{i}", "update", histogram=i % 2) for i in range(len(pairs))]
    rig = rig_with(threads)
    offers = [(r, view_of(a), view_of(b)) for r, (a, b) in zip(requests, pairs, strict=True)]
    assert rig.recorder.record_differences(offers, fail) == []
    assert timeless(rig) == one_by_one(requests, [a - b for a, b in pairs])


SQUARE = np.arange(9, dtype=np.float32).reshape(3, 3)


@pytest.mark.parametrize(
    ("left", "right", "options"),
    [
        (SQUARE, SQUARE.T, {}),
        (SQUARE, SQUARE[:2], {}),
        (SQUARE, SQUARE.astype(np.float64), {}),
        (SQUARE, SQUARE.astype(">f4"), {}),
        (SQUARE[:, ::2], SQUARE[:, ::2], {}),
        (SQUARE[::-1], SQUARE[::-1], {}),
        (SQUARE.astype(np.float16), SQUARE.astype(np.float16), {}),
        (SQUARE, None, {}),
        (SQUARE, SQUARE, {"keep": True}),
        (SQUARE, SQUARE, {"reductions": ("median",)}),
        (SQUARE, SQUARE * np.nan, {}),
        (np.float32([3e38]), np.float32([-3e38]), {}),
        (np.ones(3, ml_dtypes.bfloat16), np.full(3, np.nan, ml_dtypes.bfloat16), {}),
    ],
)
def test_any_other_difference_is_left_to_the_caller(left, right, options):
    rig, request = Rig(), Request("t", "update", **options)
    offer = request, view_of(left), None if right is None else view_of(right)
    assert rig.recorder.record_differences([offer], fail) == [request]
    assert rig.rows() == []


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_copies_are_whole_and_stay_within_their_targets(rng, threads):
    sources = [rng.standard_normal(size) for size in (*SIZES, 512, 1024, 1025)]
    padded = [np.zeros(len(source) + 2) for source in sources]
    targets = [view_of(array[1:-1]) for array in padded]
    assert rig_with(threads).recorder.copy_each(list(map(view_of, sources)), targets)
    for source, array in zip(sources, padded, strict=True):
        assert np.array_equal(array, [0, *source, 0])


def test_nothing_is_copied_unless_all_pairs_are_alike():
    targets = [np.zeros_like(SQUARE), np.zeros(8, np.float32)]
    recorder, views = Rig().recorder, list(map(view_of, targets))
    assert not recorder.copy_each([view_of(SQUARE)] * 2, views)
    assert not recorder.copy_each([view_of(SQUARE)], views)
    assert not targets[0].any()


@pytest.mark.parametrize(("size", "calls"), [(32_768, 0), (32_769, 3)])
def test_only_a_large_tensor_wakes_the_pool(size, calls):
    """In a forked child the pool may hang, and PyTorch leaves it alone for smaller ones."""
    work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    teams = []

    @ctypes.CFUNCTYPE(None, work, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    def pool(function, argument, threads, flags):
        teams.append(threads)
        function(argument)

    recorder, request = Rig().recorder, Request("t", "update")
    recorder.use_threads(ctypes.cast(pool, ctypes.c_void_p).value, 2)
    sources, targets = ([view_of(np.ones(size)) for _ in range(3)] for _ in "ab")
    recorder.record_each([request] * 3, sources, fail)
    recorder.copy_each(sources, targets)
    recorder.record_differences(zip([request] * 3, sources, targets, strict=True), fail)
    assert teams == [2] * calls
