"""Recording adds no graph break and no recompilation, or says what it cannot see."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch._inductor import config as inductor_config
from torch.utils.checkpoint import checkpoint

import tevent
import tevent.pytorch
from tests.pytorch.models import mlp, same
from tests.runs import every_step
from tevent.exceptions import StopTraining, TeventWarning
from tevent.rules import ExplodingTensor

pytestmark = pytest.mark.slow

STATE = ["weights", "gradients"]


class Net(nn.Module):
    """The compiler treats a user's class and PyTorch's own containers differently."""

    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x):
        return self.body(x)


class Graphs(list):
    """A backend that keeps the graphs which it is given."""

    __name__ = "graphs"
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    def __call__(self, graph, inputs):
        self.append(graph)
        return graph.forward

    def callbacks(self):
        return sum("tevent" in str(node.target) for each in self for node in each.graph.nodes)


@pytest.fixture
def graphs():
    return Graphs()


@pytest.fixture(autouse=True)
def nothing_is_compiled_yet():
    torch.compiler.reset()


def first_weight(net):
    name, weight = next(net.named_parameters())
    return f"{type(net).__name__}_{name}", weight


def train(net, call, steps):
    optimizer, seen = torch.optim.SGD(net.parameters(), 0.1), []
    _, weight = first_weight(net)
    for _ in range(steps):
        optimizer.zero_grad()
        output = call(torch.randn(3))
        output.backward()
        seen.append((weight.clone(), weight.grad.clone(), output))
        optimizer.step()
    return seen


def check_state(hook, net, seen, steps):
    hook.close()
    trial, (name, _) = tevent.create_trial(hook.out_dir), first_weight(net)
    assert trial.tensor(name).steps() == trial.tensor(f"gradient/{name}").steps() == list(steps)
    for step in steps:
        assert same(trial.tensor(name).value(step), seen[step][0])
        assert same(trial.tensor(f"gradient/{name}").value(step), seen[step][1])
    return trial


def compiled_and_registered(hook, net, way, **options):
    if way.endswith("first"):
        hook.register_module(net)
    if way.startswith("method"):
        net.compile(**options)
        call = net
    elif way.startswith("function"):
        call = torch.compile(lambda x: net(x) * 1, **options)
    else:
        call = torch.compile(net, **options)
    if not way.endswith("first"):
        hook.register_module(call if way == "wrapper" else net)
    return call


WAYS = [
    *((Net, way) for way in ("wrapper", "inner", "inner first", "method", "method first")),
    *((mlp, way) for way in ("wrapper", "inner first", "function first")),
]


@pytest.mark.parametrize(("model", "way"), WAYS)
def test_one_whole_graph_serves_due_and_other_steps(out_dir, graphs, model, way):
    hook, net = tevent.pytorch.Hook(out_dir, include_collections=STATE), model()
    hook.save_config = tevent.SaveConfig(save_interval=5)
    call = compiled_and_registered(hook, net, way, backend=graphs, fullgraph=True)
    check_state(hook, net, train(net, call, 20), range(0, 20, 5))
    assert len(graphs) == 1
    # Only where the model's own call is traced does the graph have to announce the step.
    assert graphs.callbacks() == (model is mlp and way != "wrapper")


@pytest.mark.parametrize(("model", "way"), [WAYS[0], WAYS[4], WAYS[6], WAYS[7]])
def test_selected_activations_come_out_of_the_unbroken_graph(out_dir, graphs, model, way):
    hook, net = (
        tevent.pytorch.Hook(out_dir, include_regex="2_output", include_collections=STATE),
        model(),
    )
    hook.save_config = tevent.SaveConfig(save_interval=2)
    call = compiled_and_registered(hook, net, way, backend=graphs, fullgraph=True)
    seen = train(net, call, 5)
    trial = check_state(hook, net, seen, [0, 2, 4])
    (name,) = trial.tensor_names(regex="put_")
    assert same(trial.tensor(name).value(4), seen[4][2])
    assert (len(graphs), graphs.callbacks()) == (1, 1 + (model is mlp))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_real_backend_records_what_eager_does_and_trains_the_same(tmp_path, seed, backend):
    class Block(Net):
        def forward(self, x):
            return {"y": checkpoint(self.body, x, use_reentrant=False), "nothing": None}

    def run(name, compiles):
        torch.manual_seed(seed)
        net = Block()
        net.body[1] = nn.ReLU(inplace=True)
        hook = every_step(tmp_path / name, tevent.pytorch.Hook, save_all=True)
        hook.register_module(net)
        # With or without a hook, PyTorch 2.14's inductor fails on this block for a batch of one.
        step = lambda x: net(x=torch.stack([x, -x]))["y"].sum()  # noqa: E731
        train(net, torch.compile(step, backend=backend, fullgraph=True) if compiles else step, 2)
        hook.close()
        return tevent.create_trial(hook.out_dir)

    eager, compiled = run("eager", False), run("compiled", True)
    names = [sorted(trial.events()["name"].to_pylist()) for trial in (eager, compiled)]
    assert names[0] == names[1] and "body.1_input_0" in names[0]
    for name in eager.tensor_names():
        expected = pytest.approx(eager.tensor(name).value(1), rel=1e-4, abs=1e-5)
        assert compiled.tensor(name).value(1) == expected, name


@pytest.mark.parametrize("model", [Net, mlp])
@pytest.mark.parametrize("wrapper", [True, False])
def test_attaching_after_the_first_call_keeps_the_state_and_warns_once(
    hook, graphs, model, wrapper
):
    net = model()
    compiled = torch.compile(net, backend=graphs)
    train(net, compiled, 1)
    hook.register_module(compiled if wrapper else net)
    with pytest.warns(TeventWarning, match=r"torch.compiler.reset\(\)") as caught:
        seen = train(net, compiled, 3)
    assert len(caught) == len(graphs) == 1
    torch.compiler.reset()
    seen += train(net, compiled, 1)
    trial = check_state(hook, net, seen, range(4))
    (name,) = trial.tensor_names(regex="2_output")
    assert trial.tensor(name).steps() == [3] and same(trial.tensor(name).value(3), seen[3][2])


def test_a_compiled_training_step_with_a_scaler_compiles_only_at_first(out_dir, graphs):
    hook = every_step(out_dir, tevent.pytorch.Hook, include_collections=[*STATE, "updates"])
    net, criterion, scaler = Net(), nn.MSELoss(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    hook.register_module(net)
    hook.register_loss(criterion)
    hook.register_optimizer(optimizer, scaler)

    @functools.partial(torch.compile, backend=graphs)  # Lightning 2.2 breaks the shorter form
    def step(x):
        optimizer.zero_grad()
        loss = criterion(net(x), torch.ones(1))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        hook.save_scalar("loss", loss)

    seen, counts, (_, weight) = [], [], first_weight(net)
    for _ in range(6):
        before = weight.clone()
        step(torch.randn(3))
        seen.append((before, weight.grad.clone()))
        counts.append(len(graphs))
    trial = check_state(hook, net, seen, range(6))
    assert counts[1] == counts[-1]
    losses = [trial.tensor(name).series() for name in ("MSELoss_output_0", "scalar/loss")]
    assert [list(part) for part in losses[0]] == [list(part) for part in losses[1]]


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its graphs depend on the numbers of hooks")
def test_identical_blocks_share_one_graph_and_keep_their_names(hook, graphs):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.relu = nn.ReLU()

        def forward(self, x):
            return self.relu(x) + 1

    net = nn.Sequential(
        *(torch.compile(Block(), backend=graphs, fullgraph=True) for _ in range(10))
    )
    hook.register_module(net)
    net(torch.zeros(1))
    trial = tevent.create_trial(hook.out_dir)
    assert [trial.tensor(f"{k}.relu_output_0").value(0)[0] for k in range(10)] == list(range(10))
    assert len(graphs) == 1


@pytest.mark.parametrize("model", [Net, mlp])
def test_the_graph_of_an_unhooked_copy_does_not_serve_the_model(hook, graphs, model):
    net = model()
    hook.register_module(net)
    compiled = [torch.compile(each, backend=graphs) for each in (copy.deepcopy(net), net)]
    for call in compiled * 3:
        call(torch.ones(3))
    hook.close()
    trial = tevent.create_trial(hook.out_dir)
    (name,) = trial.tensor_names(regex="2_output")
    assert trial.tensor(name).steps() == [0, 1, 2] and len(graphs) == 2
    assert torch._dynamo.config.skip_nnmodule_hook_guards


def test_gradients_of_activations_in_a_graph_get_one_warning(out_dir):
    hook = every_step(out_dir, tevent.pytorch.Hook, include_collections="activation_gradients")
    net = Net()
    compiled = torch.compile(net, backend="eager", fullgraph=True)
    hook.register_module(compiled)
    with pytest.warns(TeventWarning, match="run the layer without torch.compile") as caught:
        train(net, compiled, 2)
    assert len(caught) == 1


@pytest.mark.parametrize("construct", ["cond", "vmap"])
def test_a_layer_that_a_graph_cannot_hand_over_warns_and_trains_on(hook, construct):
    class Enclosing(Net):
        def forward(self, x):
            if construct == "vmap":
                return torch.func.vmap(lambda x: self.body(x))(x[None])[0]
            return torch.cond(x.sum() > 0, lambda x: self.body(x), lambda x: self.body(-x), (x,))

    net = Enclosing()
    compiled = torch.compile(net, backend="aot_eager", fullgraph=True)
    hook.register_module(compiled)
    with pytest.warns(TeventWarning, match="inside a compiled torch.cond|no call of 'body'"):
        check_state(hook, net, train(net, compiled, 2), range(2))


def test_a_rule_stops_training_from_inside_a_graph(out_dir):
    rules = [ExplodingTensor(action_str="stoptraining")]
    hook, net = every_step(out_dir, tevent.pytorch.Hook, save_all=True, rules=rules), mlp()
    hook.register_module(net)
    compiled = torch.compile(net, backend="aot_eager", fullgraph=True)
    with pytest.raises(StopTraining, match="ExplodingTensor"):
        train(net, lambda x: compiled(x / 0), 100)


def test_a_closed_hook_and_an_export_leave_nothing_in_a_graph(hook, graphs):
    net = mlp()
    hook.register_module(net)
    exported = torch.export.export(net, (torch.ones(3),), strict=False)
    assert "tevent." not in exported.graph_module.code
    compiled = torch.compile(net, backend=graphs, fullgraph=True)
    compiled(torch.ones(3))
    hook.close()
    graphs.clear()
    compiled(torch.ones(3))
    assert (hook.step, len(graphs), graphs.callbacks()) == (0, 1, 0)


def test_a_loss_in_the_graph_is_examined_at_every_step_by_one_graph(out_dir, graphs):
    hook, net, criterion = tevent.pytorch.Hook(out_dir), mlp(), nn.MSELoss()
    hook.register_module(net)
    hook.register_loss(criterion)
    step = torch.compile(lambda x: criterion(net(x), torch.ones(1)), backend=graphs, fullgraph=True)
    for value in [1.0] * 4 + [torch.nan] * 3:
        step(torch.full((3,), value)).backward()
    hook.close()
    assert tevent.create_trial(out_dir).tensor("MSELoss_output_0").steps() == [0, 4]
    assert (len(graphs), graphs.callbacks()) == (1, 2)


@pytest.mark.parametrize(
    ("options", "regex", "callbacks"),
    [
        ({}, None, 4),
        ({"triton.cudagraphs": True, "graph_partition": True}, None, 2),
        ({"triton.cudagraphs": True, "graph_partition": True}, "^Net_output", 3),
        ({"triton.cudagraphs": True, "graph_partition": False}, None, 0),
    ],
)
def test_watch_hands_no_tensor_out_of_a_cuda_graph_unasked(
    out_dir, graphs, monkeypatch, options, regex, callbacks
):
    if "graph_partition" in options and not hasattr(inductor_config, "graph_partition"):
        pytest.skip("this PyTorch cannot split a CUDA graph")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    net = Net()
    optimizer, losses = torch.optim.SGD(net.parameters(), lr=0.1), []
    loss_of = torch.compile(lambda x: net(x).square().mean(), backend=graphs, fullgraph=True)
    with (
        pytest.warns(TeventWarning),
        inductor_config.patch(options),
        tevent.watch(net, out_dir=out_dir, budget=None, include_regex=regex),
    ):
        for batch in torch.randn(4, 5, next(net.parameters()).shape[1]):
            (loss := loss_of(batch)).backward()
            optimizer.step()
            losses.append(loss.item())
    trial = tevent.create_trial(out_dir)
    assert (len(graphs), graphs.callbacks()) == (1, callbacks)
    first = 0 if callbacks else 1  # only the first backward pass shows that calls go unseen
    loss = trial.tensor("backward_loss_output_0")
    assert list(map(loss.value, range(first, 4))) == losses[first:]
    assert trial.tensor(f"gradient/{first_weight(net)[0]}").steps() == [0, 1, 2, 3]
    assert ("Net_output_0" in trial.tensor_names()) == (callbacks > 2)
    assert "compiled layers are not recorded" in trial.gaps[0]
