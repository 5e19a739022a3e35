"""Every kind of PyTorch tensor is recorded rightly, or skipped by name."""

import dataclasses

import numpy as np
import pytest
import torch

import tevent
import tevent.pytorch
from tests.runs import stored
from tevent._core.scan import summarize
from tevent.exceptions import TeventWarning
from tevent.pytorch._threads import gomp_parallel

HOOKS = pytest.mark.parametrize("hook_class", [tevent.Hook, tevent.pytorch.Hook])


@pytest.mark.slow
@HOOKS
@pytest.mark.parametrize(
    "dtype",
    [
        *(torch.float16, torch.bfloat16, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2),
        *(torch.int8, torch.int16, torch.uint16, torch.uint64, torch.bool, torch.complex64),
    ],
    ids=str,
)
def test_d8_dtypes_come_back_bit_for_bit(out_dir, dtype, hook_class):
    tensor = (torch.rand(40, 70) * 100).to(dtype).T
    value = stored(out_dir, tensor, hook_class=hook_class).value(0)
    assert (f"torch.{value.dtype}", value.shape) == (str(dtype), (70, 40))
    assert value.tobytes() == tensor.contiguous().view(torch.uint8).numpy().tobytes()


COMPLEX = torch.tensor([1 + 2j, 3 - 4j])
VIEWS = {
    "requires grad": (lambda: torch.ones(2, requires_grad=True) * 2, [2, 2]),
    "expanded": (lambda: torch.tensor([[1], [2]]).expand(2, 2), [[1, 1], [2, 2]]),
    "offset": (lambda: torch.arange(6)[3::2], [3, 5]),
    "empty": (lambda: torch.empty(0), []),
    "conjugate": (COMPLEX.conj, [1 - 2j, 3 + 4j]),
    "negated": (lambda: COMPLEX.conj().imag, [-2, 4]),
}
LAYOUTS = {
    "sparse": (lambda: torch.eye(2).to_sparse(), [[1, 0], [0, 1]]),
    "mkldnn": (lambda: torch.eye(2).to_mkldnn(), [[1, 0], [0, 1]]),
    "list of tensors": (lambda: [torch.ones(1, requires_grad=True), torch.zeros(1)], [[1], [0]]),
}


@pytest.mark.slow
@HOOKS
@pytest.mark.parametrize("case", VIEWS | LAYOUTS)
def test_views_and_layouts(out_dir, case, hook_class):
    make, expected = (VIEWS | LAYOUTS)[case]
    assert stored(out_dir, make(), hook_class=hook_class).value(0).tolist() == expected


def test_channels_last(out_dir):
    tensor = torch.randn(2, 8, 20, 20).to(memory_format=torch.channels_last)
    assert np.array_equal(stored(out_dir, tensor, hook_class=tevent.pytorch.Hook).value(0), tensor)


def test_a_scalar_tensor_keeps_its_shape(hook):
    hook.save_scalar("loss", torch.tensor(2.0, requires_grad=True))
    assert tevent.create_trial(hook.out_dir).tensor("scalar/loss").value(0).tolist() == 2


def test_statistics_hold_while_pytorch_flushes_subnormals(out_dir):
    tensor = torch.full((1000,), 1e-42)
    expected = tensor[0].item()
    assert torch.set_flush_denormal(True)
    try:
        stored(out_dir, tensor, hook_class=tevent.pytorch.Hook)
    finally:
        torch.set_flush_denormal(False)
    row = tevent.create_trial(out_dir).events().to_pylist()[0]
    assert (row["zero_count"], row["max"], row["mean"]) == (0, expected, expected)


def test_statistics_are_the_same_to_the_bit_on_any_number_of_threads(hook):
    tensor = torch.randn(9_000_001) + 3
    tensor[5_000_000], tensor[7] = torch.nan, 0
    threads = torch.get_num_threads()
    hook.reduction_config = tevent.ReductionConfig()
    for count in (1, 2, 5, threads):
        torch.set_num_threads(count)
        hook.begin_step()
        hook.save_tensor("x", tensor)
    expected = summarize(tensor.numpy())
    expected |= {name: float(np.float32(expected[name])) for name in ("std", "abs_mean", "l2")}
    assert gomp_parallel() and (expected["nan_count"], expected["zero_count"] > 0) == (1, True)
    assert (
        tevent.create_trial(hook.out_dir).events(columns=list(expected)).to_pylist()
        == [expected] * 4
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "values",
    [
        *([1, np.nan, np.inf], [np.nan] * 3, [], [7] * 5, [-3, 1], -2.5, [[1, -2], [3, 4]]),
        [1 + k * 1e-6 for k in range(1000)] + [1e30],
    ],
    ids=lambda values: str(values)[:20],
)
def test_any_tensor_gets_a_row_with_counts_and_flat_finite_statistics(hook, values):
    tensor = torch.tensor(values, dtype=torch.float32)
    hook.reduction_config = tevent.ReductionConfig(histogram=True)
    hook.save_tensor("x", tensor)
    (row,) = tevent.create_trial(hook.out_dir).events().to_pylist()
    finite = tensor[tensor.isfinite()].double()
    assert (row["nan_count"], row["posinf_count"]) == (tensor.isnan().sum(), tensor.isinf().sum())
    assert len(row["histogram"]) <= 4 and sum(dict(row["histogram"]).values()) == len(finite)
    found = [row[name] for name in ("min", "mean", "abs_mean", "l2")]
    if len(finite):
        expected = finite.min(), finite.mean(), finite.abs().mean(), finite.norm()
        assert found == pytest.approx([number.item() for number in expected], rel=1e-6)
    else:
        assert found == [None] * 4


@pytest.mark.parametrize("keep", [True, False])
def test_bfloat16_weights_far_outside_float16s_range(hook, keep):
    net = torch.nn.Linear(2, 1, bias=False, dtype=torch.bfloat16)
    net.weight.data = torch.tensor([[1e30, -1e-30]], dtype=torch.bfloat16)
    hook.reduction_config = tevent.ReductionConfig(save_raw_tensor=keep)
    hook.register_module(net)
    hook.begin_step()
    weight = tevent.create_trial(hook.out_dir).tensor("Linear_weight")
    large, small = net.weight[0].tolist()
    assert [weight.reduction_value(0, name) for name in ("max", "min")] == [large, small]
    assert weight.reduction_value(0, "l2") == pytest.approx(large, rel=1e-6)
    assert not keep or weight.value(0).astype(float).tolist() == [[large, small]]


@HOOKS
@pytest.mark.filterwarnings("ignore:.*(MaskedTensor|Sparse):UserWarning")
@pytest.mark.parametrize("layout", [torch.strided, torch.sparse_coo, torch.sparse_csr], ids=str)
def test_a_masked_tensor_gives_its_specified_elements(out_dir, layout, hook_class):
    data, mask = torch.tensor([[1.0, -1000], [0, 3]]), torch.tensor([[True, False], [True, True]])
    if layout is not torch.strided:
        mask = mask.to_sparse(layout=layout)
        data = data.sparse_mask(mask)
    tensor = stored(out_dir, torch.masked.masked_tensor(data, mask), hook_class=hook_class)
    assert tensor.value(0).tolist() == [1, 0, 3]


@pytest.mark.filterwarnings("ignore:.*MaskedTensor:UserWarning")
def test_a_masked_loss_is_no_number(out_dir):
    loss = torch.masked.masked_tensor(torch.ones(2), torch.tensor([False, False])).sum()
    with tevent.pytorch.Hook(out_dir) as hook, pytest.warns(TeventWarning, match="mask hides"):
        hook.save_scalar("loss", loss)
    assert tevent.create_trial(out_dir).tensor_names() == []


def test_only_the_leaves_of_a_registered_class_are_saved(out_dir):
    @dataclasses.dataclass
    class Batch:
        size: int
        images: torch.Tensor

    class Pair:
        def __init__(self, first):
            self.first, self.count = first, 2

    torch.utils._pytree.register_pytree_node(Batch, lambda b: ([b.images], b.size), None)
    torch.utils._pytree.register_pytree_node(Pair, lambda p: ([p.first], None), None)
    with tevent.Hook(out_dir) as hook:
        hook.save_tensors({"pair": Pair(Batch(8, torch.ones(8))), "top": torch.ones(2).max(0)})
    names = tevent.create_trial(out_dir).tensor_names()
    assert names == ["pair.first.images", "top.0", "top.1"]
