import dataclasses
import threading
import types
from typing import NamedTuple

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import tevent
from tests.in_process import run_example, run_page
from tests.runs import every_step, stored
from tevent.exceptions import TeventWarning

pytestmark = pytest.mark.slow


class Moments(NamedTuple):
    count: jax.Array
    mean: dict


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class TrainState:
    params: dict
    optimizer: tuple


def test_leaves_are_named_by_the_paths_that_jax_gives_them(out_dir, rng):
    def draw(*shape):
        return jnp.asarray(rng.standard_normal(shape, np.float32))

    params = {"layers": [{"kernel": draw(3, 2), "bias": None}, {"kernel": draw(2, 1)}]}
    grads = jax.grad(lambda p: (p["layers"][0]["kernel"] @ p["layers"][1]["kernel"]).sum())(params)
    tree = {"state": TrainState(params, (Moments(jnp.int32(3), grads), ())), "gradient": grads}
    with every_step(out_dir) as hook:
        hook.begin_step()
        hook.save_tensors(tree)

    trial = tevent.create_trial(out_dir)
    leaves = jax.tree.leaves_with_path(tree)
    own = {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
    assert trial.tensor_names() == sorted(own)
    for name, leaf in own.items():
        np.testing.assert_array_equal(trial.tensor(name).value(0), np.asarray(leaf), strict=True)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, bool, np.complex64])
def test_dtypes_come_back(out_dir, dtype):
    array = np.array([[0, 1.5], [-2, 3]]).astype(dtype)
    found = stored(out_dir, jnp.asarray(array)).value(0)
    assert (found.dtype, found.tobytes()) == (array.dtype, array.tobytes())


def test_a_buffer_may_be_donated_once_it_is_saved(out_dir):
    weight = jnp.arange(100_000.0)
    with every_step(out_dir) as hook:
        hook.begin_step()
        hook.save_tensor("weight", weight)
        jax.jit(jnp.negative, donate_argnums=0)(weight).block_until_ready()
    assert weight.is_deleted()
    assert (tevent.create_trial(out_dir).tensor("weight").value(0) == np.arange(100_000)).all()


def test_tracers_and_keys_are_skipped_by_name(out_dir):
    with every_step(out_dir) as hook:
        hook.begin_step()
        with pytest.warns(TeventWarning, match="'traced' is not recorded"):
            jax.jit(lambda x: hook.save_tensor("traced", x))(1.0)
        with pytest.warns(TeventWarning, match="'key' is not recorded"):
            hook.save_tensors({"key": jax.random.key(0), "weight": jnp.ones(2)})
    assert tevent.create_trial(out_dir).tensor_names() == ["weight"]


def test_the_example(out_dir, seed):
    run_example("jax_regression.py", out_dir)
    trial = tevent.create_trial(out_dir)
    assert trial.tensor("gradient/net.head.weight").steps() == [0, 25, 50, 75, 100]
    losses = trial.tensor("scalar/loss").series()[1]
    assert losses[-1] < losses[0]


def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page("jax.md")


def test_training_does_not_wait_for_a_loss_on_an_accelerator(out_dir, monkeypatch):
    """Real arrays, which claim to lie on a TPU."""
    kind, readers = type(jnp.ones(1)), set()
    read = np.ascontiguousarray
    monkeypatch.setattr(kind, "devices", lambda _: [types.SimpleNamespace(platform="tpu")])
    monkeypatch.setattr(
        np, "ascontiguousarray", lambda a: readers.add(threading.current_thread().name) or read(a)
    )
    with tevent.Hook(out_dir, on_error="raise") as hook:
        for step in range(6):
            hook.begin_step()
            loss = jnp.asarray(np.nan if step >= 3 else 0.5, jnp.bfloat16)
            hook.save_tensor("loss", loss)
            loss.delete()
    steps, means = tevent.create_trial(out_dir).tensor("loss").series()
    np.testing.assert_equal([steps, means], [[0, 3], [0.5, np.nan]])
    assert readers == {"tevent-devices"}


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("donated", [False, True])
def test_an_array_that_is_gone_is_skipped(out_dir, dtype, donated):
    array = jnp.ones(1 << 20, dtype) * 2
    jax.jit(lambda x: x + 1, donate_argnums=0)(array) if donated else array.delete()
    with pytest.warns(TeventWarning, match="is not recorded: .*deleted") as caught:
        tevent.Hook(out_dir).save_tensors({"alone": array})
    assert len(caught) == 1 and tevent.create_trial(out_dir).tensor_names() == []


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Dense:
    weight: jax.Array
    width: int = dataclasses.field(metadata={"static": True})
    scale: float = 0.5


@jax.tree_util.register_pytree_node_class
class Unnamed:
    def __init__(self, width, weight, bias):
        self.width, self.weight, self.bias = width, weight, bias

    def tree_flatten(self):
        return (self.weight, self.bias, (self.bias + 1,)), self.width

    @classmethod
    def tree_unflatten(cls, width, children):
        return cls(width, *children[:2])


class Table(dict):
    pass


jax.tree_util.register_pytree_node(Table, lambda t: ([t["rows"]], t["size"]), dict)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Settings:
    depth: int = 3


def test_only_the_leaves_of_registered_classes_are_saved(out_dir):
    one = jnp.ones(1)
    tree = {
        "dense": Dense(one, 64),
        "unnamed": Unnamed(64, one, one),
        "table": Table(size=9, rows=one * 3),
        "settings": Settings(),
    }
    with every_step(out_dir) as hook:
        hook.save_tensors(tree)
    trial = tevent.create_trial(out_dir)
    found = {name: trial.tensor(name).value(0).item() for name in trial.tensor_names()}
    assert found == {"dense.weight": 1, "dense.scale": 0.5, "table.rows": 3} | {
        "unnamed.weight": 1,
        "unnamed.bias": 1,
        "unnamed.2.0": 2,
    }
    assert len(found) == len(jax.tree.leaves(tree))


def test_the_indices_of_a_sparse_array_are_no_gradient(out_dir):
    from jax.experimental.sparse import BCOO

    with every_step(out_dir) as hook, pytest.warns(TeventWarning, match="'gradient' is not rec"):
        hook.save_tensors({"gradient": BCOO.fromdense(jnp.eye(2))})
