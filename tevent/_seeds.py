"""Seeds every global random generator for the length of a block."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import random
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from types import ModuleType, TracebackType
from typing import Any, TypeVar, cast, overload

from tevent.config import _validators
from tevent.exceptions import SMDebugTypeError

__all__ = ["current_seed", "seeded"]

_VARIABLE = "TEVENT_SEED"
_SEED_BITS = 32  # NumPy's global generator takes no more

_F = TypeVar("_F", bound=Callable[..., Any])
_Restore = Callable[[], None]


def _seed_python(module: Any, seed: int) -> _Restore:
    state = module.getstate()
    module.seed(seed)
    return lambda: module.setstate(state)


def _seed_numpy(numpy: Any, seed: int) -> _Restore:
    state = numpy.random.get_state(legacy=False)
    numpy.random.seed(seed)
    return lambda: numpy.random.set_state(state)


def _seed_torch(torch: Any, seed: int) -> _Restore:
    earlier_seed, state = torch.initial_seed(), torch.get_rng_state()
    # Asking for these would start CUDA, which a job that forks cannot afford.
    cuda_states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    torch.manual_seed(seed)

    def restore() -> None:
        torch.manual_seed(earlier_seed)  # for the devices that had not been started
        torch.set_rng_state(state)
        torch.cuda.set_rng_state_all(cuda_states)

    return restore


def _seed_mxnet(mxnet: Any, seed: int) -> _Restore:
    mxnet.random.seed(seed)
    return lambda: None  # its state cannot be read


def _seed_mindspore(mindspore: Any, seed: int) -> _Restore:
    """It has a generator, a seed for datasets, and one for initialisers and the older operators."""
    datasets = importlib.import_module("mindspore.dataset").config
    seeds = vars(importlib.import_module("mindspore.common.seed"))  # set_seed cannot unset it
    earlier = {"_GLOBAL_SEED": seeds["_GLOBAL_SEED"], "_KERNEL_SEED": dict(seeds["_KERNEL_SEED"])}
    dataset_seed, state = datasets.get_seed(), mindspore.get_rng_state()
    # set_seed rewinds these two, which the block may have drawn from before it imported MindSpore.
    others = [_SEEDERS[name](sys.modules[name], seed) for name in ("random", "numpy")]
    mindspore.set_seed(seed)
    mindspore.manual_seed(seed)
    for restore_other in others:
        restore_other()

    def restore() -> None:
        mindspore.set_rng_state(state)
        datasets.set_seed(dataset_seed)
        seeds.update(earlier)

    return restore


# Restored in the opposite order, which matters since MindSpore seeds Python and NumPy too.
_SEEDERS = {
    "random": _seed_python,
    "numpy": _seed_numpy,
    "torch": _seed_torch,
    "mxnet": _seed_mxnet,
    "mindspore": _seed_mindspore,
}


@dataclass(eq=False)
class _Block:
    seed: int
    root_seed: int
    """What a user gives to get `seed` again. An inner block's may follow from an outer one's."""
    advice: str | None
    inner_blocks: int = 0
    restores: list[_Restore] = field(default_factory=list)

    def seed_library(self, name: str) -> None:
        self.restores.append(_SEEDERS[name](sys.modules[name], self.seed))


_blocks: list[_Block] = []


def current_seed() -> int | None:
    """The seed that repeats the present block. None outside any."""
    return _blocks[-1].root_seed if _blocks else None


class _SeedOnImport:
    """On `sys.meta_path` while a block is open, for the frameworks that are imported inside it."""

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _SEEDERS:
            return None
        others = (finder for finder in sys.meta_path if finder is not cls)
        spec = next(filter(None, (other.find_spec(name, path, target) for other in others)), None)
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_seed(module: ModuleType) -> None:
                loader.exec_module = execute
                execute(module)
                for block in _blocks:
                    block.seed_library(name)

            loader.exec_module = execute_and_seed
        return spec


def _new_block(seed: int | None) -> _Block:
    if seed is not None:
        return _Block(seed, seed, f"to repeat this run, keep tevent.seeded({seed})")
    if _blocks:
        outer = _blocks[-1]
        outer.inner_blocks += 1
        derived = random.Random(f"{outer.seed}/{outer.inner_blocks}").getrandbits(_SEED_BITS)
        return _Block(derived, outer.root_seed, advice=None)
    if text := os.environ.get(_VARIABLE, "").strip():
        seed = _validators.seed(text, _VARIABLE)
    else:
        seed = random.SystemRandom().getrandbits(_SEED_BITS)
    return _Block(seed, seed, f"to repeat this run, set {_VARIABLE}={seed}")


def _enter(block: _Block) -> None:
    if not _blocks:
        sys.meta_path.insert(0, _SeedOnImport)
    _blocks.append(block)
    try:
        for name in _SEEDERS:
            if sys.modules.get(name):
                block.seed_library(name)
    except BaseException:
        _leave(block)
        raise


def _leave(block: _Block) -> None:
    _blocks.remove(block)
    if not _blocks and _SeedOnImport in sys.meta_path:
        sys.meta_path.remove(_SeedOnImport)
    for restore in reversed(block.restores):
        restore()


def _is_failure(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        return bool(error.code)
    return error is not None and not isinstance(error, GeneratorExit)


class _Seeded:
    def __init__(self, seed: int | None) -> None:
        self._seed = seed
        self._entered: list[_Block] = []

    def __enter__(self) -> int:
        block = _new_block(self._seed)
        _enter(block)
        self._entered.append(block)
        return block.seed

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        block = self._entered.pop()
        if block.advice and _is_failure(error):
            print(f"tevent: {block.advice}", file=sys.stderr, flush=True)
        _leave(block)

    def __call__(self, function: _F) -> _F:
        if (
            inspect.isclass(function)
            or inspect.isgeneratorfunction(function)
            or inspect.iscoroutinefunction(function)
            or inspect.isasyncgenfunction(function)
        ):
            raise SMDebugTypeError(
                f"seeded cannot decorate {function!r}, whose work happens after its call has "
                "returned; put `with tevent.seeded():` around that work"
            )

        @functools.wraps(function)
        def call_seeded(*args: Any, **kwargs: Any) -> Any:
            with _Seeded(self._seed):
                return function(*args, **kwargs)

        return cast("_F", call_seeded)


@overload
def seeded(seed: int | None = None) -> _Seeded: ...
@overload
def seeded(seed: _F) -> _F: ...
def seeded(seed: Any = None) -> Any:
    """A context manager and decorator that seeds Python, NumPy and the frameworks in use.

    Without `seed` it takes `TEVENT_SEED`, or else draws one. `with seeded() as seed` gives it.
    """
    if callable(seed):
        return _Seeded(None)(seed)
    return _Seeded(None if seed is None else _validators.seed(seed, "seed"))
