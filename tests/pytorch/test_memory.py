"""A tensor whose memory is elsewhere is recorded rightly, and one that has none is skipped."""

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only
from torch.utils.dlpack import to_dlpack

import tevent
import tevent.pytorch
from tests.runs import every_step, stored
from tevent.exceptions import TeventWarning

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*(nested tensors|Sparse|quantize).*:UserWarning"),
]
HOOKS = pytest.mark.parametrize("hook_class", [tevent.Hook, tevent.pytorch.Hook])
LARGE = 1 << 20  # reading so far past an allocation ends the process


class Doubled(torch.Tensor):
    """Stores half of each value, as a quantised weight stores something else than it means."""

    def __new__(cls, half):
        layout = {"strides": half.stride(), "storage_offset": half.storage_offset()}
        wrapper = torch.Tensor._make_wrapper_subclass(cls, half.shape, dtype=half.dtype, **layout)
        wrapper.half_of = half
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return function(*tree_map_only(cls, lambda x: x.half_of * 2, args), **kwargs or {})


class Idle(Doubled):
    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return args[0]


class Refusing(Doubled):
    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError(function)


class Tagged(torch.Tensor):
    pass


def resized(tensor, size, holder=None):
    (tensor if holder is None else holder).untyped_storage().resize_(size)
    return tensor


def ones():
    return torch.ones(LARGE)


def sparse_without_values(layout):
    tensor = torch.ones(512, 512).to_sparse(layout=layout)
    return resized(tensor, 4, tensor.values())


def nested(layout):
    return torch.nested.nested_tensor([torch.ones(1), torch.zeros(2)], layout=layout)


def quantised(tensor, dtype=torch.qint8):
    return torch.quantize_per_tensor(tensor, 0.5, 0, dtype)


READABLE = {
    "wrapper": (lambda: Doubled(torch.tensor([1.0, torch.nan])), [2, np.nan]),
    "wrapper at an offset": (lambda: Doubled(torch.arange(6.0)[3::2]), [6, 10]),
    "wrapper of one number": (lambda: Doubled(torch.tensor(2.0)), 4),
    "wrapper in a list": (lambda: [Doubled(torch.arange(3.0)[1:])], [[2, 4]]),
    "plain subclass": (lambda: torch.arange(3.0)[1:].as_subclass(Tagged), [1, 2]),
    "zero tensor": (lambda: torch._efficientzerotensor(3)[1:], [0, 0]),
    "nested": (lambda: nested(torch.strided), [1, 0, 0]),
    "jagged": (lambda: nested(torch.jagged), [1, 0, 0]),
    "compressed": (lambda: torch.eye(2).to_sparse_csr(), [[1, 0], [0, 1]]),
    "quantised": (lambda: quantised(torch.tensor([1.5, -1])), [1.5, -1]),
    "packed": (lambda: quantised(torch.ones(6), torch.quint4x2), [1] * 6),
    "what is left of a storage": (lambda: resized(ones()[1:3], 12), [1, 1]),
    "empty and freed": (lambda: resized(ones()[9:9], 0), []),
}
HOLLOW = {
    "meta": lambda: torch.ones(4, device="meta")[1:],
    "fake": lambda: FakeTensorMode().from_tensor(ones()[9:]),
    "functional": lambda: torch._to_functional_tensor(ones()[9:]),
    "freed": lambda: resized(ones(), 0),
    "freed view": lambda: resized(ones()[LARGE // 2 :], 0),
    "shrunk": lambda: resized(ones(), 16),
    "one byte short": lambda: resized(ones()[1:3], 11),
    "shrunk under strides": lambda: resized(ones()[:: LARGE // 2], 16),
    "shrunk and negated": lambda: resized(ones(), 16)._neg_view(),
    "shrunk subclass": lambda: resized(ones().as_subclass(Tagged), 16),
    "shrunk in a list": lambda: [resized(ones(), 16)],
    "shrunk in a wrapper": lambda: Doubled(resized(ones(), 16)),
    "shrunk quantised": lambda: resized(quantised(ones()), 16),
    "shrunk nested": lambda: resized(torch.nested.nested_tensor([ones(), ones()]), 16),
    "shrunk sparse": lambda: sparse_without_values(torch.sparse_coo),
    "shrunk compressed": lambda: sparse_without_values(torch.sparse_csr),
    "index out of range": lambda: torch.sparse_coo_tensor(
        [[1 << 40]], [1.0], (2,), check_invariants=False
    ),
    "idle wrapper": lambda: Idle(ones()[9:]),
    "refusing wrapper": lambda: Refusing(ones()[9:]),
    "a wrapper's capsule": lambda: to_dlpack(Doubled(ones()[9:])),
}


@pytest.mark.slow
@HOOKS
@pytest.mark.parametrize("case", READABLE)
def test_values_are_found(out_dir, case, hook_class):
    make, expected = READABLE[case]
    np.testing.assert_equal(
        stored(out_dir, make(), hook_class=hook_class).value(0).tolist(), expected
    )


@pytest.mark.slow
@HOOKS
@pytest.mark.parametrize("case", HOLLOW)
def test_a_tensor_without_memory_is_skipped_with_one_warning(out_dir, case, hook_class):
    if case == "a wrapper's capsule" and torch.__version__ < "2.7":
        pytest.skip("PyTorch refuses to make it")
    hook = hook_class(out_dir)
    with pytest.warns(TeventWarning, match="'hollow' is not recorded") as caught:
        for _ in range(2):
            hook.save_tensor("hollow", HOLLOW[case]())
    assert [each.category for each in caught].count(TeventWarning) == 1
    assert tevent.create_trial(out_dir).tensor_names() == []


def test_a_scalar_without_memory_is_skipped_too(hook):
    with pytest.warns(TeventWarning, match="'scalar/loss' is not recorded: .*has been freed"):
        hook.save_scalar("loss", resized(ones()[9], 0))


def test_outputs_are_recorded_under_grad_and_skipped_under_vmap(hook):
    hook.register_module(net := nn.ReLU())
    x = torch.tensor([[-1.0, 2], [3, -4]])
    assert torch.func.grad(lambda x: net(x[1:]).sum())(x).tolist() == [[0, 0], [1, 0]]
    with pytest.warns(TeventWarning, match="as under vmap"):
        torch.func.vmap(lambda row: net(row[1:]))(x)
    hook.close()
    outputs = tevent.create_trial(hook.out_dir).tensor("ReLU_output_0")
    assert (outputs.steps(), outputs.value(0).tolist()) == ([0], [[3, 0]])


class Offloading(nn.Module):
    """The script may shrink `large`, `table` and their like while the model does not use them."""

    def __init__(self):
        super().__init__()
        self.small, self.large = nn.Parameter(torch.ones(1)), nn.Parameter(ones())
        self.table = nn.Buffer(ones())

    def forward(self, x, unused=None):
        return x * self.small


def test_a_parameter_that_shrinks_in_place_between_steps(hook, monkeypatch):
    """The allocator may give the smaller storage the address of the larger."""
    monkeypatch.setattr(torch.Tensor, "data_ptr", lambda tensor: 64)
    hook.register_module(net := Offloading())
    net(torch.ones(1))
    resized(net.large, 16)
    with pytest.warns(TeventWarning, match="'Offloading_large' .* holds 16 of the 4194304 bytes"):
        net(torch.ones(1))
    hook.close()
    assert tevent.create_trial(hook.out_dir).tensor("Offloading_large").steps() == [0]


@pytest.mark.parametrize("size", [0, 16])
def test_the_hooks_own_operations_leave_out_what_was_shrunk(out_dir, size):
    kinds = ["gradients", "updates", "optimizer_state", "buffers"]
    hook = every_step(out_dir, tevent.pytorch.Hook, include_collections=kinds)
    net, scaler = Offloading(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(net.parameters(), 0.5, momentum=0.9)

    def offload(*_):
        net.large.grad = None
        for tensor in (net.large, net.table, optimizer.state[net.large]["momentum_buffer"]):
            resized(tensor, size)

    optimizer.register_step_post_hook(offload)
    hook.register_module(net)
    hook.register_optimizer(optimizer, scaler)
    with pytest.warns(TeventWarning, match="its storage") as caught, hook:
        for step in range(2):
            loss = net(torch.ones(1)).sum() + (0 if step else net.large.sum())
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert sorted(str(each.message).split("'")[1] for each in caught) == [
        "buffer/Offloading_table",
        "optimizer_state/Offloading_large/momentum_buffer",
        "update/Offloading_large",
    ]
    assert tevent.create_trial(out_dir).tensor("update/Offloading_small").steps() == [0, 1]


def test_a_scaled_gradient_that_was_shrunk(hook):
    net, scaler = Offloading(), torch.amp.GradScaler("cpu")
    net.large.register_post_accumulate_grad_hook(lambda p: resized(p.grad, 16) is None or None)
    hook.register_module(net)
    hook.register_optimizer(torch.optim.SGD(net.parameters(), 0.5), scaler)
    with pytest.warns(TeventWarning, match="'gradient/Offloading_large' is not recorded"):
        scaler.scale(net(torch.ones(1)).sum() + net.large.sum()).backward()
    hook.close()
    assert tevent.create_trial(hook.out_dir).tensor("gradient/Offloading_small").value(0) == 1


@pytest.mark.parametrize("part", ["table", "large", "input"])
def test_a_capture_copies_nothing_that_was_shrunk(out_dir, part):
    net, unused = Offloading(), ones()
    resized(getattr(net, part, unused), 16)
    hook = tevent.pytorch.Hook(out_dir, capture_on_nonfinite=True)
    hook.register_module(net)
    with pytest.warns(TeventWarning, match="'capture/Offloading.*its storage holds"), hook:
        net(torch.tensor([torch.nan]), unused)
    assert tevent.create_trial(out_dir).has_tensor("capture/offender")
