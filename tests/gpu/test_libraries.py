"""CuPy's and JAX's arrays."""

import numpy as np
import pytest

import tevent
from tests.core.reference import assert_within_bound
from tests.gpu.jobs import needs_hardware, rows_of
from tests.runs import every_step
from tevent._devices import dlpack

pytestmark = [
    pytest.mark.gpu,
    needs_hardware,
    pytest.mark.parametrize("reduction", [None, tevent.ReductionConfig()]),
]


@pytest.fixture
def hook(out_dir, device, reduction):
    assert dlpack.choice_for(0).check == "passed"
    return every_step(out_dir, save_all=True, on_error="raise", reduction_config=reduction)


def test_cupy_on_its_own_stream(hook, out_dir, rng):
    cupy, expected = pytest.importorskip("cupy"), []
    values = rng.standard_normal((700, 900), np.float32)
    with hook, cupy.cuda.Stream(non_blocking=True):
        array = cupy.asarray(values)
        for _ in range(5):
            hook.begin_step()
            hook.save_tensors({"whole": array, "turned": array.T, "strided": array[::2, 1::3]})
            expected += [values, values.T, values[::2, 1::3]]
            array *= 2
            values = values * 2
    for row, values in zip(rows_of(out_dir), expected, strict=True):
        assert row["shape"] == [*values.shape]
        assert_within_bound(row, values)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "int32"])
def test_jax_with_a_donated_buffer(hook, out_dir, rng, monkeypatch, dtype):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    flip = jax.jit(lambda x: -x, donate_argnums=0)
    values = (9 * rng.standard_normal((700, 900))).astype(jax.numpy.dtype(dtype))
    with hook:
        array = jax.numpy.asarray(values)
        for _ in range(6):
            hook.begin_step()
            hook.save_tensor("x", array)
            array = flip(array)
    for row, signed in zip(rows_of(out_dir), [values, -values] * 3, strict=True):
        assert_within_bound(row, signed)
