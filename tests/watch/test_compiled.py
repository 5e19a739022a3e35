"""A compiled model is compiled once, trains as it would, and gives all but its inner outputs."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tevent
from tests.watch.loops import SPARSE, STEPS, Net, Scoring, batch, rows, sgd
from tevent.exceptions import TeventWarning

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("long_strides")]


def wrapper_watched(watch, compiled):
    model = Net()
    watch(fast := compiled(model))
    return model, lambda x, y: F.cross_entropy(fast(x), y), "cross_entropy_loss"


def compiled_afterwards(watch, compiled):
    watch(model := Net())
    fast = compiled(model)
    return model, lambda x, y: F.cross_entropy(fast(x), y), "cross_entropy_loss"


def own_loss(watch, compiled):
    watch(model := Scoring(lambda out, y: {"logits": out, "loss": F.cross_entropy(out, y)}))
    fast = compiled(model)
    return model, lambda x, y: fast(x, y)["loss"], "loss"


def with_loss_module(watch, compiled):
    watch(model := Net())
    criterion = nn.CrossEntropyLoss()
    return model, compiled(lambda x, y: criterion(model(x), y)), "backward_loss"


def with_loss_function(watch, compiled):
    watch(model := Net())
    return model, compiled(lambda x, y: F.cross_entropy(model(x), y)), "backward_loss"


def train(script, out_dir=None, **arguments):
    torch.compiler.reset(), torch.manual_seed(0)
    graphs, losses = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    with contextlib.ExitStack() as stack:

        def watch(model):
            if out_dir:
                hook = tevent.watch(model, out_dir=out_dir, on_error="raise", **arguments)
                stack.enter_context(hook)

        def compiled(function):
            return torch.compile(function, backend=backend, fullgraph=True)

        model, loss_of, name = script(watch, compiled)
        optimizer = sgd(model)
        for _ in range(STEPS):
            optimizer.zero_grad()
            (loss := loss_of(*batch())).backward()
            optimizer.step()
            losses.append(loss.item())
    return losses, len(graphs), f"{name}_output_0"


@pytest.mark.parametrize(
    "script", [wrapper_watched, compiled_afterwards, own_loss, with_loss_module, with_loss_function]
)
def test_it_is_compiled_once_and_its_loss_is_found(script, out_dir):
    losses, _, name = train(script)
    with pytest.warns(TeventWarning, match="compiled layers") as caught:
        assert train(script, out_dir, budget=SPARSE)[:2] == (losses, 1)
    assert sum(each.category is TeventWarning for each in caught) == 1
    found = rows(out_dir)
    recorded = [(row[0], row[4], row[7]) for row in found if row[5] == "loss"]
    assert recorded == [(step, name, loss) for step, loss in enumerate(losses)]
    kinds = {row[5] for row in found if row[0] == 3}
    assert kinds >= {"parameter", "gradient", "update", "buffer", "input", "output"}
    assert {row[6] for row in found if row[5] == "output"} == {""}


def test_inner_layers_are_recorded_if_asked_for(out_dir):
    train(wrapper_watched, out_dir, budget=None, include_regex="_output_")
    assert [row[0] for row in rows(out_dir) if row[4] == "act_output_0"] == list(range(STEPS))
