"""What the portable path must do in every framework."""

import numpy as np
import pytest

from tests.core.inputs import DISTRIBUTIONS, draw
from tests.core.reference import assert_within_bound, random_bits
from tevent._core.scan import summarize_parts


def summaries(device, tensors):
    work = device.reduce(tensors)
    (results,) = device.fetch([work])()
    return [summarize_parts(p, tensor.numel) for p, tensor in zip(results, tensors, strict=True)]


class PortableProperties:
    """A subclass has the fixtures `dtype`, `portable`, and `describe` for a DeviceTensor."""

    @pytest.fixture
    def check(self, portable, describe):
        def check(arrays):
            found = summaries(portable, [describe(values) for values in arrays.values()])
            for (label, values), summary in zip(arrays.items(), found, strict=True):
                assert_within_bound(summary, values, label)

        return check

    @pytest.mark.slow
    def test_bound_for_tensors_reduced_together(self, check, rng, dtype):
        sizes = 1, 2, 17, int(rng.integers(1000, 9000))
        check({(d, n): draw(rng, d, dtype, n) for d in DISTRIBUTIONS for n in sizes})

    def test_bound_for_random_bits(self, check, rng, dtype):
        check({size: random_bits(rng, dtype, size) for size in (1, 5, 3000)})

    @pytest.mark.parametrize("wide", ["float32", "float64"])
    def test_bound_for_tensors_cut_into_pieces(self, check, portable, rng, monkeypatch, wide):
        monkeypatch.setattr("tevent._devices.portable.PIECE_ELEMENTS", 1000)
        dtype = wide if portable.reduces(wide) else "float16"
        sizes = [400, 400, 400, 1000, 1001, 2000, 2700]
        check({d: draw(rng, d, dtype, rng.choice(sizes)) for d in DISTRIBUTIONS})

    @pytest.mark.slow
    def test_error_does_not_grow_with_the_size(self, check, rng):
        shapes = "mean_1e6", "outlier_first", "sorted", "two_values"
        check({shape: draw(rng, shape, "float32", 300_003) for shape in shapes})

    def test_several_works_come_back_in_one_fetch(self, portable, describe):
        arrays = [[np.full(n, n + k, np.float32) for n in (3, 9, 3)] for k in (0, 100)]
        works = [portable.reduce(list(map(describe, some))) for some in arrays]
        minima = [[parts[0, 4] for parts in work] for work in portable.fetch(works)()]
        assert minima == [[3, 9, 3], [103, 109, 103]]

    def test_values_are_read_in_c_order_from_any_element_on(self, portable, describe, rng, dtype):
        values = random_bits(rng, dtype, (7, 5))
        memory, read = portable.pin(512), portable.reader(describe(values))
        for first, count in [(0, 35), (4, 9), (34, 1)]:
            target = memory[64 : 64 + count * values.itemsize]
            read(first, target)()
            assert target.tobytes() == values.ravel()[first : first + count].tobytes()
