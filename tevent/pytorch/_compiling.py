"""Keeps the hook's own code out of `torch.compile`, and lets a compiled graph call it."""

from __future__ import annotations

import itertools
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
from torch.nn.parallel import DistributedDataParallel

from tevent.exceptions import TeventWarning

_F = TypeVar("_F", bound=Callable[..., Any])
_frames: Any = torch._C._dynamo.eval_frame
IS_2_6 = not hasattr(_frames, "set_code_exec_strategy")


def is_exporting() -> bool:
    """Not `torch.compiler.is_exporting`, which PyTorch 2.7 to 2.11 take for True in all compiled
    code. In 2.6 only an export sets the other flag."""
    return torch.compiler._is_compiling_flag if IS_2_6 else torch.compiler._is_exporting_flag


def never_a_frame(function: _F) -> _F:
    """The compiler may inline the function, but leaves a call from eager code alone, with all
    that it calls. Unlike `torch.compiler.disable`, this costs nothing per call."""
    if IS_2_6:
        _frames.skip_code(function.__code__)
    else:
        skip = _frames._FrameAction.SKIP
        _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    return function


def as_callee(function: _F) -> _F:
    """For what a `never_a_frame` function calls, since PyTorch 2.6 would compile that."""
    return never_compiled(function) if IS_2_6 else function


def never_compiled(function: _F) -> _F:
    """A call from compiled code breaks the graph. Tracing it would recompile at every step."""
    if IS_2_6:
        return torch._disable_dynamo(function)  # type: ignore[attr-defined,return-value]
    vars(function)["_torchdynamo_disable"] = True
    return never_a_frame(function)


def way_out() -> Literal["operator", "break", "none"]:
    """How the graph that is being traced can reach Python from here. The compiler runs this."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    enclosing: list[Any] = []
    tracer = InstructionTranslator.current_tx().output.current_tracer
    while tracer.parent is not None:
        enclosing.append(getattr(tracer, "source_target", tracer.source_fn_stack[-1:]))
        tracer = tracer.parent
    transformed = torch._C._functorch.peek_interpreter_stack() is not None
    if transformed or any("checkpoint" not in str(target) for target in enclosing):
        warnings.warn(
            "calls of a layer inside a compiled torch.cond, torch.func transform, "
            "autograd.Function or the like are not recorded; run that part without torch.compile",
            TeventWarning,
            stacklevel=1,
        )
        return "none"
    # Where DDP splits a graph at its buckets, it mistakes the operator's token for a result.
    splits = torch._dynamo.config.optimize_ddp in (True, "ddp_optimizer")
    return "break" if splits and DistributedDataParallel._get_active_ddp_module() else "operator"  # type: ignore[no-untyped-call]


def cuda_graphs() -> Literal["none", "split", "given up"]:
    """What an operator of ours would do to the CUDA graphs of the code that is being traced. The
    compiler runs this."""
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._inductor import config

    backend = InstructionTranslator.current_tx().output.compiler_fn
    options = getattr(backend, "config", None)
    options = options if isinstance(options, dict) else {}
    has_gpu = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    if not (has_gpu and options.get("triton.cudagraphs", config.triton.cudagraphs)):
        return "none"
    splits = options.get("graph_partition", getattr(config, "graph_partition", False))
    return "split" if splits else "given up"


class Traces:
    count = 0
    """How often the compiler has come across a tap, in any model."""


def count_trace() -> None:
    """The compiler runs this too, and leaves nothing of it in the graph."""
    Traces.count += 1


# As torch.compiler.assume_constant_result does, which would import the compiler.
for _function in way_out, cuda_graphs, count_trace:
    vars(_function)["_dynamo_marked_constant"] = True


_guarded_for: weakref.WeakSet[Any] = weakref.WeakSet()


def guard_module_hooks(owner: object) -> None:
    """By default, the graph of a model without hooks also serves one of its shape that has some,
    so a compiled EMA copy would silence the original. This does not import the compiler."""
    config: Any = sys.modules.get("torch._dynamo.config")
    if config and (_guarded_for or config.skip_nnmodule_hook_guards):
        _guarded_for.add(owner)
        config.skip_nnmodule_hook_guards = False


def stop_guarding_module_hooks(owner: object) -> None:
    if owner in _guarded_for:
        _guarded_for.remove(owner)
        torch._dynamo.config.skip_nnmodule_hook_guards = not _guarded_for


class FromGraph(tuple[torch.Tensor, ...]):
    """Tensors that a compiled graph lends for the length of a call. Autograd does not know them."""


class GraphCallback:
    """An operator in the graph, which calls Python each time the graph runs and breaks nothing."""

    def __init__(self, function: Callable[[FromGraph], None]) -> None:
        self.function = function
        number = next(_numbers)
        _callbacks[number] = self
        # An int would be a constant of the graph, and identical blocks could not share one.
        with torch.inference_mode(False):
            self._number = torch.tensor(number, device="cpu")

    def emit(self, tensors: list[torch.Tensor]) -> None:
        detached = [tensor.detach() for tensor in tensors]
        torch.ops.tevent.call_back(self._number, detached, torch.is_grad_enabled())


_numbers = itertools.count()
_callbacks: weakref.WeakValueDictionary[int, GraphCallback] = weakref.WeakValueDictionary()


@never_compiled
def _call_back(number: torch.Tensor, tensors: list[torch.Tensor], grad_enabled: bool) -> None:
    if callback := _callbacks.get(int(number)):
        with torch.set_grad_enabled(grad_enabled):
            callback.function(FromGraph(tensors))


def _define_operator() -> Any:
    from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

    library: Any = torch.library.Library("tevent", "DEF")  # type: ignore[no-untyped-call]
    library.define("call_back(Tensor number, Tensor[] tensors, bool grad_enabled) -> ()")
    library.impl("call_back", _call_back, "CompositeExplicitAutograd")
    library.impl("call_back", lambda *_: None, "Meta")
    library.impl("call_back", torch.library.fallthrough_kernel, "Autograd")
    # It has no result, so without these the compiler would drop it, or reorder it.
    _register_effectful_op(torch.ops.tevent.call_back.default, _EffectType.ORDERED)
    torch.fx.node.has_side_effect(torch.ops.tevent.call_back.default)
    return library


_library = _define_operator()  # freeing it would remove the operator
