"""What `watch` notes about the loop itself, beside the tensors."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import checkpoint

import tevent
from tests.watch.loops import LOOPS, SPARSE, Net, Scoring, batch, run, sgd, states
from tevent.analysis import first_nonfinite

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*neither trained on nor a validation's"),
]
BUDGETS = pytest.mark.parametrize("budget", [None, SPARSE])
# The default budget records some early steps in full, however dear they are.
USUAL_BUDGETS = pytest.mark.parametrize("budget", [None, 0.02])


def watch(models, out_dir, budget=None):
    return tevent.watch(models, out_dir=out_dir, budget=budget, on_error="raise")


def events(out_dir, prefix):
    rows = tevent.create_trial(out_dir).events().sort_by("seq").to_pylist()
    return [row for row in rows if row["name"].startswith(prefix)]


def changes(out_dir, prefix):
    return [(row["train_step"], row["max"]) for row in events(out_dir, prefix)]


def latest(out_dir, prefix):
    return {row["name"].removeprefix(prefix): row["max"] for row in events(out_dir, prefix)}


def loss_of(model):
    x, y = batch()
    return F.cross_entropy(model(x), y)


def play(words, model, optimizer):
    """One iteration, by the names of what it does in turn."""
    done = {
        "forward": lambda: losses.append(loss_of(model)),
        "backward": lambda: losses.pop().backward(),
        "step": optimizer.step,
        "none": optimizer.zero_grad,
        "zero": lambda: optimizer.zero_grad(set_to_none=False),
        "data": lambda: [p.grad.data.zero_() for p in parameters if p.grad is not None],
        "clip": lambda: nn.utils.clip_grad_norm_(parameters, 0.1),
        "assign": lambda: [
            setattr(p, "grad", gradient)
            for p, gradient in zip(
                parameters, torch.autograd.grad(losses.pop(), parameters), strict=True
            )
        ],
        "other": lambda: torch.ones((), requires_grad=True).backward(),
    }
    losses, parameters = [], list(model.parameters())
    for word in words.split():
        done[word]()


def train(out_dir, words_at, budget=None, steps=70):
    optimizer = sgd(model := Net())
    with watch(model, out_dir, budget):
        for step in range(steps):
            play(words_at(step), model, optimizer)


USUAL = "none forward backward step"


@BUDGETS
@pytest.mark.parametrize("words", ["forward backward step", "forward backward " * 2 + "clip step"])
def test_gradients_that_are_never_cleared(out_dir, words, budget):
    train(out_dir, lambda _: words, budget)
    assert changes(out_dir, "uncleared/") == [(0, 0), (1, 1)]
    assert events(out_dir, "uncleared/")[0]["layer_type"] in ("Linear", "BatchNorm1d")


@USUAL_BUDGETS
def test_clearing_that_stops_is_seen_at_the_next_step_with_gradients(out_dir, budget):
    train(out_dir, lambda step: USUAL[5 * (step >= 50) :], budget)
    due = min(r["step"] for r in events(out_dir, "gradient/") if r["step"] >= 50)
    assert changes(out_dir, "uncleared/") == [(0, 0), (due, 1)]


@BUDGETS
@pytest.mark.parametrize(
    "words",
    [
        "zero forward backward step",
        "data forward backward step",
        "forward zero backward step",
        "forward backward step data",
        "forward backward forward backward step none",
        "forward backward zero forward backward step",
        "none forward backward step step",
        "forward assign other step",
    ],
)
def test_gradients_that_are_cleared(out_dir, words, budget):
    train(out_dir, lambda _: words, budget)
    assert changes(out_dir, "uncleared/") == ([] if "assign" in words else [(0, 0)])


@BUDGETS
@pytest.mark.parametrize("loop", LOOPS)
def test_a_healthy_loop_shows_no_fault(out_dir, loop, budget):
    run(loop, "watch", out_dir, budget=budget)
    assert {value for _, value in changes(out_dir, "uncleared/")} == {0}
    assert {value for _, value in changes(out_dir, "orphans/")} == {0}
    assert 0 not in {value for _, value in changes(out_dir, "optimizer/")}
    assert not events(out_dir, "validates_in_training/")


@BUDGETS
@pytest.mark.parametrize("clears", [True, False])
@pytest.mark.parametrize("way", ["LBFGS", "scaler", "in backward"])
def test_other_ways_to_update(out_dir, way, clears, budget):
    model, scaler = nn.Linear(4, 3, bias=False), torch.amp.GradScaler("cpu", growth_interval=3)
    optimizer = torch.optim.LBFGS(model.parameters(), 1e-3, 2) if way == "LBFGS" else sgd(model)

    def clear():
        if clears:
            optimizer.zero_grad(set_to_none=False)

    def closure():
        clear()
        (loss := loss_of(model)).backward()
        return loss

    if way == "in backward":
        model.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step() or clear())
    with watch(model, out_dir, budget):
        for step in range(40):
            if way == "LBFGS":
                optimizer.step(closure)
            elif way == "scaler":
                clear()
                scaler.scale(loss_of(model) * (1e38 if step % 5 == 3 else 1)).backward()
                scaler.step(optimizer)
                scaler.update()
            else:
                loss_of(model).backward()
    faulty = [1] if way == "in backward" else [0, 1]  # its first update comes too early for a look
    assert [value for _, value in changes(out_dir, "uncleared/")] == ([0] if clears else faulty)


@BUDGETS
def test_optimizers_at_different_paces_are_no_fault(out_dir, budget):
    model = Net()
    fast, slow = sgd(model.fc2), sgd(model.fc1)
    with watch(model, out_dir, budget), pytest.warns(match="steps now go on without it"):
        for step in range(100):
            loss_of(model).backward()
            for optimizer in [fast, slow][: 1 + (step % 23 == 22)]:
                optimizer.step()
                optimizer.zero_grad()
    assert {value for _, value in changes(out_dir, "uncleared/")} == {0}
    numbers = latest(out_dir, "optimizer/Net_")
    assert (numbers["fc1.bias"], numbers["fc2.bias"], numbers["gain"]) == (1, 2, 0)


@USUAL_BUDGETS
@pytest.mark.parametrize("fault", ["replaced", "left out", None])
def test_a_layer_that_its_optimizer_loses(out_dir, fault, budget):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with watch(model, out_dir, budget):
        for step in range(40):
            if step == 21 and fault == "left out":
                del optimizer.param_groups[0]["params"][-2:]
            elif step == 21:
                model.fc2 = nn.Linear(6, 3)
                optimizer = optimizer if fault else sgd(model)
            play(USUAL, model, optimizer)
    for prefix in "", "gradient/", "update/":
        steps = [row["step"] for row in events(out_dir, f"{prefix}Net_fc2.bias")]
        assert (32 in steps) == (prefix != "update/" or not fault)
    seen = min(row["step"] for row in events(out_dir, "Net_fc2.bias") if row["step"] >= 21)
    assert states(out_dir, "optimizer/Net_fc2.bias") == {0: 1} | ({seen: 0} if fault else {})
    assert states(out_dir, "optimizer/Net_fc1.bias") == {0: 1}
    assert states(out_dir, "orphans/1") == {0: 0} | ({seen: 2} if fault == "replaced" else {})


def test_the_layers_that_depend_on_training_mode(out_dir):
    modal = [nn.Dropout2d(0.1), nn.BatchNorm1d(2), nn.RReLU(), nn.LSTM(2, 2, 2, dropout=0.1)]
    modal += [nn.InstanceNorm1d(2, track_running_stats=True), nn.MultiheadAttention(2, 1, 0.1)]
    others = [nn.Dropout(0), nn.InstanceNorm1d(2), nn.GRU(2, 2, 2), nn.MultiheadAttention(2, 1)]
    model = nn.Linear(4, 3)
    model.parts = nn.ModuleList(modal + others)
    with watch(model, out_dir), pytest.warns(match="no call of"):
        for _ in range(2):
            loss_of(model).backward()
    assert latest(out_dir, "modal/") == {"Linear": 0} | {f"parts.{k}": 1 for k in range(6)}


@BUDGETS
@pytest.mark.parametrize(
    ("every", "batches", "loss", "first"),
    [
        (20, 1, F.cross_entropy, 20),
        (20, 3, F.nll_loss, 20),
        (1, 1, F.cross_entropy, None),  # as in choosing the hardest examples
        (20, 1, F.nll_loss, None),
        (20, 3, lambda logits, _: logits.argmax(1), None),  # as in self-labelling
    ],
)
def test_a_validation_in_training_mode(out_dir, every, batches, loss, first, budget):
    optimizer = sgd(model := Net())
    with watch(model, out_dir, budget):
        for step in range(1, 45):
            play(USUAL, model, optimizer)
            with torch.no_grad():
                for x, y in [batch()] * batches * (step % every == 0):
                    loss(model(x), y)
    assert changes(out_dir, "validates_in_training/Net") == ([(first, 1)] if first else [])


def test_what_comes_in_every_iteration_is_no_validation_after_all(out_dir):
    optimizer = sgd(model := Net())
    with watch(model, out_dir):
        for _ in range(6):
            play(USUAL, model, optimizer)
            with torch.no_grad():
                [loss_of(model) for _ in range(3)]
    assert changes(out_dir, "validates_in_training/Net") == [(1, 1), (3, 0)]


@pytest.mark.parametrize("is_own_teacher", [True, False])
def test_a_call_that_makes_targets_is_no_validation(out_dir, is_own_teacher):
    optimizer = sgd(model := Net())
    teacher = model if is_own_teacher else copy.deepcopy(model)
    with watch(list({model: 0, teacher: 0}), out_dir):
        for step in range(20):
            x, _ = batch()
            with torch.no_grad():
                target = [teacher(x) for _ in range(3)][-1]
            optimizer.zero_grad()
            F.mse_loss(out := model(x), target).backward()
            optimizer.step()
            if step % 5 == 4:
                F.mse_loss(out.detach(), target)
    assert not events(out_dir, "validates_in_training/")


def test_the_inputs_of_the_model_and_of_the_loss(out_dir):
    optimizer, batches = sgd(model := Net()), [batch(), batch()]
    with watch(model, out_dir):
        for x, y in batches * 2:
            optimizer.zero_grad()
            logits = model(x.T.contiguous().T if x is batches[1][0] else x)
            (F.cross_entropy(logits.softmax(1), y) + nn.L1Loss()(logits, logits * 0)).backward()
            optimizer.step()
    digests = [row["digest"] for row in events(out_dir, "Net_input_0")]
    assert digests[:2] == digests[2:] and len({None, *digests}) == 3
    given = {row["name"]: row for row in events(out_dir, "") if "oss_input" in row["name"]}
    assert {name: (row["kind"], row["shape"]) for name, row in given.items()} == {
        "cross_entropy_loss_input_0": ("input", [8, 3]),
        "cross_entropy_loss_input_1": ("input", [8]),
        "L1Loss_input_0": ("input", [8, 3]),
        "L1Loss_input_1": ("input", [8, 3]),
    }
    assert given["cross_entropy_loss_input_0"]["mean"] == pytest.approx(1 / 3)
    losses = tevent.create_trial(out_dir).tensor_names(collection="losses")
    assert losses == ["L1Loss_output_0", "cross_entropy_loss_output_0"]


@pytest.mark.parametrize("patterns", [[], ["_input_"]])
def test_the_inputs_of_a_loss_within_the_model_are_recorded_once(out_dir, patterns):
    model = Scoring(lambda logits, y: model.loss_fn(logits, y))
    model.loss_fn = nn.CrossEntropyLoss()
    with tevent.watch(model, out_dir=out_dir, include_regex=patterns):
        model(*batch()).backward()
    assert [row["shape"] for row in events(out_dir, "loss_fn_input")] == [[8, 3], [8]]


@pytest.mark.parametrize(
    ("spoilt", "blamed"),
    [("data", "Net_input_0"), ("target", "mse_loss_input_1"), ("masked target", None)],
)
def test_the_inputs_of_a_loss_take_no_blame_from_others(out_dir, spoilt, blamed):
    class MaskedLoss(nn.Module):
        def forward(self, out, target):
            return F.mse_loss(out[~target.isnan()], target[~target.isnan()])

    x, target = torch.randn(8, 4), torch.randn(8, 3)
    (x if spoilt == "data" else target)[0, 0] = torch.nan
    with watch(model := Net(), out_dir):
        (F.mse_loss if blamed else MaskedLoss())(model(x), target).backward()
    found = first_nonfinite(tevent.create_trial(out_dir))
    assert (found and found.name) == blamed


def test_the_strides_of_a_short_run_say_which_steps_have_rows(out_dir):
    train(out_dir, lambda _: USUAL, 0.02, steps=140)
    for kind, name in ("output", "fc1_output_0"), ("gradient", "gradient/Net_gain"):
        strides = states(out_dir, f"stride/{kind}")
        due = [s for s in range(140) if s % strides[max(k for k in strides if k <= s)] == 0]
        assert due == [row["step"] for row in events(out_dir, name)]
        assert {8, 12, 16, 24, 32, 48, 64, 96, 128} <= set(due) and len(due) < 70


def test_parameters_can_be_swapped_and_freed(out_dir):
    optimizer = sgd(model := Attending())
    with watch(model, out_dir):
        for _ in range(3):
            model(torch.randn(5, 2, 8)).sum().backward()
            optimizer.step()
        for parameter in model.parameters():
            torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().clone()))
        references = list(map(weakref.ref, model.parameters()))
        del model, optimizer, parameter
        gc.collect()
        assert not any(reference() is not None for reference in references)


def test_a_state_that_is_a_tensor_is_stored_each_time(out_dir):
    with watch(model := nn.Linear(4, 3), out_dir) as hook:
        for _ in range(2):
            loss_of(model).backward()
            hook.session.record_state("as_on_a_gpu", torch.tensor(2.0).double())
    assert states(out_dir, "as_on_a_gpu") == {0: 2, 1: 2}
    assert tevent.create_trial(out_dir).states(1)["as_on_a_gpu"] == 2


def test_averaged_gradients_in_a_bucket(out_dir):
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        model = nn.parallel.DistributedDataParallel(Net(), gradient_as_bucket_view=True)
        optimizer = sgd(model)
        with watch(model, out_dir):
            for clearing in ["none"] * 3 + ["zero"] * 3 + [""] * 3:
                play(f"{clearing} forward backward step", model, optimizer)
    finally:
        torch.distributed.destroy_process_group()
    assert changes(out_dir, "uncleared/") == [(0, 0), (6, 1)]


class Attending(nn.Module):
    def __init__(self, call=lambda layer, x, keys: layer(x, key=keys, value=keys), **options):
        super().__init__()
        self.attention, self.call = nn.MultiheadAttention(8, 2, **options), call
        nn.init.normal_(self.attention.in_proj_bias)

    def forward(self, x):
        return self.call(self.attention, x, x[..., : self.attention.kdim])[0]


@pytest.mark.parametrize("options", [{}, {"batch_first": True}, {"kdim": 4, "vdim": 4}])
def test_attention_logits(out_dir, options, monkeypatch):
    optimizer, expected, bmm = sgd(model := Attending(**options)), [], torch.bmm

    def note(a, b):
        if a.shape[-1] == 4:  # the scaled queries, by example and then by head
            expected.append(bmm(a, b)[:2, :32, :32].abs().max().item())
        return bmm(a, b)

    monkeypatch.setattr(torch, "bmm", note)
    with watch(model, out_dir):
        for x in torch.randn(20, 40, 40, 8):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    found = states(out_dir, "attention_logit/attention")
    assert found == pytest.approx({step: expected[step] for step in (*range(8), 16)}, rel=1e-4)


@pytest.mark.parametrize("way", ["autocast", "spectral norm", "selective checkpoint"])
def test_attention_logits_leave_training_as_it_is(tmp_path, way):
    def checkpointed(layer, x, keys):
        kept = [torch.ops.aten.addmm.default, torch.ops.aten.bmm.default]
        context = lambda: checkpoint.create_selective_checkpoint_contexts(kept)  # noqa: E731
        return checkpoint.checkpoint(layer, x, x, x, use_reentrant=False, context_fn=context)

    def loop(attach):
        model = Attending(checkpointed) if "checkpoint" in way else Attending(dropout=0.1)
        if way == "spectral norm":
            nn.utils.parametrizations.spectral_norm(model.attention, "in_proj_weight")
        attach([model], [optimizer := sgd(model)])
        for x in torch.randn(3, 5, 2, 8):
            with torch.autocast("cpu", enabled=way == "autocast"):
                model(x).float().square().mean().backward()
            optimizer.step()
        return [model]

    assert run(loop, "watch", tmp_path, budget=None) == run(loop, "bare")


@BUDGETS
@pytest.mark.parametrize("words", ["none forward backward", "forward backward"])
@pytest.mark.parametrize(("updates", "waited"), [(0, 256), (37, 64)])
def test_steps_go_on_without_updates(out_dir, updates, waited, words, budget):
    train(out_dir, lambda step: USUAL if step < updates else words, budget, steps=330)
    losses = events(out_dir, "cross_entropy_loss_output_0")
    later = range(updates + 1, 331 - waited)
    assert [row["step"] for row in losses] == [*range(updates), *[updates] * waited, *later]
    assert losses[-1]["train_step"] == updates
    assert all(row["step"] < updates for row in events(out_dir, ("update/", "scalar/")))
    assert (len(events(out_dir, "gradient/Net_gain")) < 60) == bool(budget)


@pytest.mark.parametrize("group", [lambda *parts: nn.ModuleList(parts), nn.Sequential])
def test_a_model_that_is_made_only_to_be_watched(out_dir, group, recwarn):
    first, second = nn.Linear(4, 4), nn.Linear(4, 1)
    optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], 0.1)
    with watch(group(first, second), out_dir):
        gc.collect()
        for _ in range(3):
            optimizer.zero_grad()
            F.mse_loss(second(first(torch.ones(2, 4))), torch.ones(2, 1)).backward()
            optimizer.step()
    if group is nn.Sequential:
        assert "no longer exists" in str(recwarn[0].message)
    else:
        assert [row["step"] for row in events(out_dir, "gradient/ModuleList_0.bias")] == [0, 1, 2]
