"""Seeds every global random generator for the length of a block."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar, overload

import wrapt

from tevent.config import _validators
from tevent.exceptions import SMDebugTypeError

__all__ = ["current_seed", "seeded"]

_VARIABLE = "TEVENT_SEED"
_SEED_BITS = 32

_F = TypeVar("_F", bound=Callable[..., Any])


def _seed_python(module: Any, seed: int, restores: ExitStack) -> None:
    restores.callback(module.setstate, module.getstate())
    module.seed(seed)


def _seed_numpy(numpy: Any, seed: int, restores: ExitStack) -> None:
    restores.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
    numpy.random.seed(seed)


def _seed_torch(torch: Any, seed: int, restores: ExitStack) -> None:
    # Reading these states would initialise CUDA, which breaks a job that forks later.
    if torch.cuda.is_initialized():
        restores.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
    restores.callback(torch.set_rng_state, torch.get_rng_state())
    restores.callback(torch.manual_seed, torch.initial_seed())  # for devices not yet started
    torch.manual_seed(seed)


def _seed_mxnet(mxnet: Any, seed: int, restores: ExitStack) -> None:
    mxnet.random.seed(seed)  # MXNet's state cannot be read, so it is not restored


def _seed_mindspore(mindspore: Any, seed: int, restores: ExitStack) -> None:
    """MindSpore has a generator, a seed for datasets, and one for initialisers and operators."""
    datasets = importlib.import_module("mindspore.dataset").config
    seeds = vars(importlib.import_module("mindspore.common.seed"))  # set_seed cannot unset it
    earlier = {"_GLOBAL_SEED": seeds["_GLOBAL_SEED"], "_KERNEL_SEED": dict(seeds["_KERNEL_SEED"])}
    restores.callback(seeds.update, earlier)
    restores.callback(datasets.set_seed, datasets.get_seed())
    restores.callback(mindspore.set_rng_state, mindspore.get_rng_state())
    # set_seed also reseeds Python and NumPy. The block may have drawn from them, so put them back.
    with ExitStack() as others:
        for name in ("random", "numpy"):
            _SEEDERS[name](sys.modules[name], seed, others)
        mindspore.set_seed(seed)
        mindspore.manual_seed(seed)


# Each seeds a library, and adds the calls that restore it to a stack, which runs them last first.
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
    """The seed that repeats this block: an outer block's, if `seed` was derived from that."""
    advice: str | None
    """What to print if the block fails."""
    inner_blocks: int = 0
    restores: ExitStack = field(default_factory=ExitStack)

    def seed_library(self, name: str) -> None:
        _SEEDERS[name](sys.modules[name], self.seed, self.restores)


_blocks: list[_Block] = []


def current_seed() -> int | None:
    """The seed that repeats the innermost open block, or None if there is none."""
    return _blocks[-1].root_seed if _blocks else None


@functools.cache
def _seed_on_import(name: str) -> None:
    """Arranges that importing the library seeds it, for each block that is open at that moment."""

    def seed_for_each_block(module: object) -> None:
        for block in _blocks:
            block.seed_library(name)

    wrapt.register_post_import_hook(seed_for_each_block, name)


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


@contextmanager
def _opened(seed: int | None) -> Iterator[int]:
    block = _new_block(seed)
    with block.restores:
        _blocks.append(block)
        block.restores.callback(_blocks.remove, block)
        for name in _SEEDERS:
            if sys.modules.get(name):
                block.seed_library(name)
            else:
                _seed_on_import(name)
        try:
            yield block.seed
        except BaseException as error:
            is_clean_exit = isinstance(error, SystemExit) and not error.code
            if block.advice and not (is_clean_exit or isinstance(error, GeneratorExit)):
                print(f"tevent: {block.advice}", file=sys.stderr, flush=True)
            raise


class _Seeded:
    """What `seeded` returns. It may be entered many times, and each time opens a new block."""

    def __init__(self, seed: int | None) -> None:
        self._seed = seed
        self._entered: list[AbstractContextManager[int]] = []

    def __enter__(self) -> int:
        block = _opened(self._seed)
        seed = block.__enter__()
        self._entered.append(block)
        return seed

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(*error)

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
        return _opened(self._seed)(function)


@overload
def seeded(seed: int | None = None) -> _Seeded: ...
@overload
def seeded(seed: _F) -> _F: ...
def seeded(seed: Any = None) -> Any:
    """Seeds Python, NumPy and the frameworks in use, for a `with` block or a decorated function.

    The generators are restored afterwards, except MXNet's. A framework that is imported inside
    the block is seeded then. If an exception passes through, the seed is printed to stderr.

    Args:
        seed: A whole number below 2**32. None derives one from an enclosing block, else takes the
            variable `TEVENT_SEED`, else draws one. In a bare `@seeded`, this is the function.

    Returns:
        A context manager, which gives the seed and is also a decorator.

    Raises:
        SMDebugValueError: The seed is not a whole number in that range.
        SMDebugTypeError: It decorates a class, a generator or a coroutine.

    Example:
        >>> import random
        >>> with seeded() as seed:
        ...     first = random.random()
        >>> with seeded(seed):
        ...     random.random() == first
        True
    """
    if callable(seed):
        return _Seeded(None)(seed)
    return _Seeded(None if seed is None else _validators.seed(seed, "seed"))
