from types import SimpleNamespace

import ml_dtypes
import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd
from mxnet.gluon import nn

import tevent.mxnet as tmx
from tests.mxnet.models import batches, finished, hooked, mlp, rows
from tevent._core.recorder import Request
from tevent.exceptions import SMDebugTypeError
from tevent.mxnet import _arrays


def round_trip(out_dir, value):
    hook = hooked(out_dir)
    hook.begin_step()
    hook.save_tensor("x", value)
    return finished(hook).tensor("x").value(0)


def is_blocked(array):
    array.wait_to_read()
    try:
        array.to_dlpack_for_read()
    except mx.MXNetError:
        return True
    return False


@pytest.fixture
def convolution():
    layer = nn.Conv2D(32, 3, in_channels=16)
    layer.initialize()
    return layer


@pytest.fixture
def images(rng):
    return mx.nd.array(rng.standard_normal((2, 16, 9, 9)))


@pytest.mark.parametrize("ctx", [mx.cpu(), mx.cpu(1), mx.Context("cpu_shared", 0)], ids=str)
def test_a_plain_array_is_read_in_place(out_dir, ctx):
    hook = hooked(out_dir)
    hook.begin_step()
    array = mx.nd.zeros((3, 4), ctx)
    source = hook.session.sink.source(array)
    array[:] = 7
    array.wait_to_read()
    hook.session.sink.record(Request("x", "custom", keep=True), source)
    assert (finished(hook).tensor("x").value(0) == 7).all()


def test_recording_a_dense_model_copies_no_array(out_dir, monkeypatch):
    net, x = mlp(), rows()
    net(x)
    hook = hooked(out_dir, net)
    monkeypatch.delattr(mx.nd.NDArray, "asnumpy")
    monkeypatch.delattr(_arrays, "_plain_copy")
    with autograd.record():
        y = net(x)
    y.backward()
    assert len(finished(hook).tensor_names()) == 16


@pytest.mark.parametrize(
    "dtype", ["float16", "float32", "float64", "int8", "uint8", "int32", "int64", "bool"]
)
def test_dtypes_round_trip(out_dir, dtype):
    expected = np.array([[-1, 0, 3], [100, 1, 0]]).astype(dtype)
    value = round_trip(out_dir, mx.np.array(expected, dtype=dtype))
    np.testing.assert_array_equal(value, expected)
    assert value.dtype == dtype


def test_bfloat16_round_trips(out_dir):
    array = mx.nd.amp_cast(mx.nd.array([1.5, -2.0]), dtype="bfloat16")
    for value in round_trip(out_dir, array), _arrays.numpy_copy(array):
        assert (value.dtype, value.tolist()) == (ml_dtypes.bfloat16, [1.5, -2.0])


@pytest.mark.parametrize("shape", [(), (0,), (0, 3)])
def test_empty_and_zero_dimensional_arrays(out_dir, shape):
    with mx.np_shape():
        array = mx.np.ones(shape)
    assert round_trip(out_dir, array).shape == shape


def test_an_empty_legacy_array(out_dir):
    assert round_trip(out_dir, mx.nd.array([])).shape == (0,)


def test_a_slice(out_dir):
    np.testing.assert_array_equal(round_trip(out_dir, rows()[1:3]), rows().asnumpy()[1:3])


@pytest.mark.parametrize("stype", ["row_sparse", "csr"])
@pytest.mark.parametrize("corner", [0, 2])
def test_sparse_arrays_are_recorded_dense(out_dir, stype, corner):
    dense = np.array([[0, 0], [0, corner]], "float32")
    np.testing.assert_array_equal(round_trip(out_dir, mx.nd.array(dense).tostype(stype)), dense)


def test_a_gpu_array_is_left_to_its_device(monkeypatch):
    array = rows()
    monkeypatch.setattr(_arrays, "_HAS_CUDA", True)
    monkeypatch.setattr(mx.nd.NDArray, "ctx", mx.gpu(1))
    monkeypatch.setattr(_arrays, "choice_for", lambda *place: SimpleNamespace(device=place))
    source = _arrays.source_of_array(array)
    assert (source.device, source.shape) == (("gpu", 1), array.shape)
    assert source.handle is array


@pytest.mark.parametrize(
    "part", [lambda y: y, lambda y: y[1], lambda y: y.reshape((2, -1))], ids=["all", "row", "flat"]
)
def test_a_blocked_output_is_read_right_and_stays_blocked(out_dir, convolution, images, part):
    output = convolution(images)
    assert is_blocked(output)
    np.testing.assert_array_equal(round_trip(out_dir, part(output)), part(output.asnumpy()))
    assert is_blocked(output)


def test_a_blocked_output_in_numpy_mode(out_dir, convolution, images):
    output = convolution(images).as_np_ndarray()
    hook = hooked(out_dir)
    hook.begin_step()
    with mx.np_shape():
        hook.save_tensors({"all": output, "one": output[1][2][3][4]})
    trial = finished(hook)
    np.testing.assert_array_equal(trial.tensor("all").value(0), output.asnumpy())
    assert trial.tensor("one").value(0).tolist() == output.asnumpy()[1, 2, 3, 4]


def test_a_weight_is_read_right_while_inference_reorders_it(out_dir, convolution, images):
    weight = convolution.weight.data()
    expected = weight.asnumpy()
    hook = hooked(out_dir, convolution, include_collections=["weights"])
    for _ in range(3):
        convolution(images)
    trial = finished(hook)
    assert is_blocked(weight)
    for value in trial.tensor(convolution.weight.name).values().values():
        np.testing.assert_array_equal(value, expected)


@pytest.mark.parametrize("groups", [2, 32])
@pytest.mark.parametrize("keeps_values", [False, True])
def test_a_grouped_weight_is_read_right_after_inference(out_dir, groups, keeps_values):
    layer, images = nn.Conv2D(32, 3, groups=groups, in_channels=32), mx.nd.ones((2, 32, 7, 7))
    layer.initialize()
    weight = layer.weight.data()
    expected = weight.asnumpy()
    layer(images).wait_to_read()
    config = tmx.ReductionConfig(["mean"], save_raw_tensor=keeps_values)
    hook = hooked(out_dir, layer, include_collections=["weights"], reduction_config=config)
    layer(images)
    trial = finished(hook)
    assert is_blocked(weight)
    (row,) = trial.events().to_pylist()
    assert (row["min"], row["max"], row["zero_count"]) == (expected.min(), expected.max(), 0)
    assert row["std"] == pytest.approx(expected.std())
    if keeps_values:
        np.testing.assert_array_equal(trial.tensor(layer.weight.name).value(0), expected)
    mx.nd.waitall()


def test_another_mxnet_version_gets_copies(out_dir, convolution, images, monkeypatch):
    monkeypatch.setattr(mx, "__version__", "1.8.0")
    monkeypatch.setattr(_arrays, "_may_be_blocked", _arrays._layout_test())
    output = convolution(images)
    np.testing.assert_array_equal(round_trip(out_dir, output), output.asnumpy())


def test_queued_work_is_waited_for_and_later_work_is_not_seen(out_dir):
    hook = hooked(out_dir)
    hook.begin_step()
    array, ones = mx.nd.zeros((300, 300)), mx.nd.ones((300, 300))
    for _ in range(10):
        array += mx.nd.dot(ones, ones)
    hook.save_tensor("x", array)
    array[:] = -1
    assert (finished(hook).tensor("x").value(0) == 3000).all()


def test_copies_stay_out_of_the_autograd_graph(out_dir, convolution, images, monkeypatch):
    hook = hooked(out_dir)
    hook.begin_step()
    sparse, recording = rows().tostype("csr"), []
    invoke = mx.base._LIB.MXImperativeInvokeEx

    def spy(*args):
        recording.append(autograd.is_recording())
        return invoke(*args)

    with autograd.record():
        output = convolution(images)
        monkeypatch.setattr(mx.base._LIB, "MXImperativeInvokeEx", spy)
        hook.save_tensors({"blocked": output, "sparse": sparse})
        assert autograd.is_recording() and autograd.is_training()
    assert recording == [False]  # the sparse array needs no copy


@pytest.mark.parametrize("hybridized", [False, True])
def test_an_operators_error_still_reaches_the_script(out_dir, hybridized):
    net = nn.HybridSequential()
    net.add(nn.HybridLambda(lambda F, x: F.take(x, x + 100, mode="raise")), nn.Flatten())
    net.hybridize(hybridized)
    hooked(out_dir, net)
    with pytest.raises((mx.MXNetError, IndexError), match="out of bound"):
        net(rows())


def test_scalars_and_nested_arrays(out_dir):
    hook = hooked(out_dir)
    hook.begin_step()
    hook.save_scalar("legacy", mx.nd.array([2, 3]).sum())
    with mx.np_shape():
        hook.save_scalar("numpy", mx.np.array(4.0))
    hook.save_tensors({"a": [rows(), {"b": mx.np.array([1, 2])}]})
    with pytest.raises(SMDebugTypeError, match="24 elements"):
        hook.save_scalar("many", rows())
    trial = finished(hook)
    assert trial.tensor("scalar/legacy").value(0).tolist() == [5]
    assert trial.tensor("scalar/numpy").value(0).tolist() == 4
    assert trial.tensor("a.0").shape(0) == (4, 6)
    assert trial.tensor("a.1.b").value(0).tolist() == [1, 2]


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
def test_d10_every_reduction_works(out_dir, dtype):
    names = ["min", "max", "mean", "std", "variance", "sum"]
    net = nn.HybridLambda(lambda F, x: x + x, prefix="double_")
    hook = hooked(out_dir, net, reduction_config=tmx.ReductionConfig(names, norms=["l1", "l2"]))
    x = (next(batches(1))[0] * 10).astype(dtype)
    y = net(x).asnumpy().astype(float).ravel()
    tensor = finished(hook).tensor("double_output_0")
    expected = [y.min(), y.max(), y.mean(), y.std(), y.var(), y.sum(), abs(y).sum(), (y @ y) ** 0.5]
    recorded = [tensor.reduction_value(0, name) for name in [*names, "l1", "l2"]]
    np.testing.assert_allclose(np.ravel(recorded), expected, rtol=1e-4)
