"""MXNet's path for GPUs, on CPU arrays."""

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon

import tevent
import tevent.mxnet
from tests.core.reference import assert_within_bound
from tests.devices.portable_properties import PortableProperties
from tests.devices.shim import HostKernel
from tests.runs import every_step
from tevent._devices import paths
from tevent.mxnet import _arrays, _devices, _sink
from tevent.mxnet._device_portable import MXNetPortable


class TestPortable(PortableProperties):
    @pytest.fixture(
        params=["float32", "float64", "float16", "int8", "uint8", "int32", "int64", "bool"]
    )
    def dtype(self, request):
        return request.param

    @pytest.fixture
    def portable(self):
        return MXNetPortable(mx.cpu())

    @pytest.fixture
    def describe(self, portable):
        return lambda values: _devices.described(portable, mx.nd.array(values, dtype=values.dtype))


def train(out_dir, **arguments):
    net = gluon.nn.Sequential(prefix="net_")
    with net.name_scope():
        net.add(gluon.nn.Dense(70, activation="relu", in_units=20), gluon.nn.Dense(1, in_units=70))
    mx.random.seed(1)
    net.initialize()
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
    with every_step(out_dir, tevent.mxnet.Hook, save_all=True, **arguments) as hook:
        hook.register_block(net)
        for _ in range(3):
            with autograd.record():
                loss = net(mx.nd.random.normal(shape=(8, 20))).square().mean()
            loss.backward()
            hook.save_scalar("loss", loss)
            hook.save_tensor("sparse", mx.nd.eye(3).tostype("csr"))
            trainer.step(1)
    return tevent.create_trial(out_dir)


@pytest.fixture(params=[paths.FUSED, paths.PORTABLE])
def pretend(request, monkeypatch):
    """Makes every array count as a GPU's, and gives the path that it takes."""

    def pretend():
        _devices.choice_for.cache_clear()
        for module in (_arrays, _sink):
            monkeypatch.setattr(module, "is_on_gpu", lambda array: True)
        monkeypatch.setattr(paths, "has_cuda_extra", lambda: True)
        monkeypatch.setattr(paths, "kernel_on", lambda index: HostKernel().kernel)
        monkeypatch.setenv("TEVENT_DEVICE_PATH", request.param)
        choice = _devices.choice_for("cpu", 0)
        assert choice.path == request.param
        return choice.device

    return pretend


@pytest.mark.parametrize("keeps", [True, False])
def test_a_run_through_the_device_path_equals_one_on_the_host(tmp_path, pretend, keeps):
    expected, path = train(tmp_path / "host"), pretend()
    reduced, reduce = [], path.reduce
    path.reduce = lambda tensors: reduced.extend(tensors) or reduce(tensors)
    found = train(tmp_path / "device", reduction_config=None if keeps else tevent.ReductionConfig())

    assert bool(reduced) != keeps
    columns = ["step", "name", "dtype", "shape", *(["digest"] if keeps else [])]
    assert found.events(columns=columns) == expected.events(columns=columns)
    for row in found.events().to_pylist():
        assert_within_bound(row, expected.tensor(row["name"]).value(row["step"]), row["name"])


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_numpy_style_arrays(out_dir, pretend, shape):
    pretend()
    values = np.full(shape, 2.5, np.float32)
    with mx.np_shape(), every_step(out_dir, tevent.mxnet.Hook, on_error="raise") as hook:
        hook.get_collection("reduced").reduction_config = tevent.ReductionConfig()
        hook.save_tensor("kept", mx.np.array(values))
        hook.save_tensor("reduced", mx.np.array(values), "reduced")
    kept, reduced = tevent.create_trial(out_dir).events().to_pylist()
    assert (kept["data"], kept["shape"], reduced["data"]) == (values.tobytes(), list(shape), None)
    assert_within_bound(reduced, values)
