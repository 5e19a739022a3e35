"""What is trained on is always in the record, and nothing else passes for it."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tevent
from tests.watch.loops import SPARSE, Net, Scoring, batch, gan, rows, run, sgd
from tevent.exceptions import TeventWarning

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("long_strides")]
STEPS = 24
CROSS_ENTROPY, TOTAL = "cross_entropy_loss_output_0", "backward_loss_output_0"


def losses(out_dir, mode="TRAIN"):
    found = {}
    for row in rows(out_dir):
        if (row[1], row[5]) == (mode, "loss"):
            found.setdefault(row[4], []).append(row[7])
    return found


def train(out_dir, loss_of=None, model=None, after=lambda model: None, budget=SPARSE):
    """Returns the losses that were trained on. `after` runs once, after step 15."""
    torch.manual_seed(0)
    model, trained = model or Net(), []
    loss_of = loss_of or (lambda model, x, y, step: F.cross_entropy(model(x), y))
    with tevent.watch(model, optimizer := sgd(model), out_dir=out_dir, budget=budget):
        for step in range(STEPS):
            optimizer.zero_grad()
            (loss := loss_of(model.train(), *batch(), step)).backward()
            optimizer.step()
            trained.append(loss.item())
            if step == 15:
                after(model)
    return trained


@pytest.mark.parametrize("first", [0, 15])
@pytest.mark.parametrize("term", [lambda out: out.square().mean(), lambda out: torch.tensor(2.0)])
def test_a_sum_with_a_term_of_the_scripts_own_is_recorded_too(out_dir, term, first):
    def loss_of(model, x, y, step):
        loss = F.cross_entropy(out := model(x), y)
        return loss + term(out) if step >= first else loss

    trained, found = train(out_dir, loss_of), losses(out_dir)
    assert found[TOTAL] == trained[first:] and len(found[CROSS_ENTROPY]) == STEPS


def test_a_weighted_sum_of_recorded_losses_is_not(out_dir):
    def loss_of(model, x, y, step):
        return (F.cross_entropy(out := model(x), y) + 0.1 * F.l1_loss(out, x[:, :3])) / 2

    train(out_dir, loss_of)
    assert list(losses(out_dir)) == [CROSS_ENTROPY, "l1_loss_output_0"]


def test_a_term_that_a_model_returns_keeps_its_own_name(out_dir):
    def loss_of(model, x, y, step):
        out, commitment = model(x, y)
        return F.cross_entropy(out, y) + commitment

    train(out_dir, loss_of, Scoring(lambda out, y: (out, F.mse_loss(out, out.detach().round()))))
    assert list(losses(out_dir)) == ["mse_loss_output_0", CROSS_ENTROPY]


def test_a_loss_with_an_axis_of_length_one_is_a_number(out_dir):
    trained = train(out_dir, lambda model, x, y, step: model(x).square().mean().reshape(1))
    assert losses(out_dir) == {TOTAL: trained}


def test_of_very_many_terms_the_first_and_the_sum_are_recorded(out_dir):
    def loss_of(model, x, y, step):
        out = model(x)
        return torch.stack([F.cross_entropy(out, y) for _ in range(70)]).mean()

    with pytest.warns(TeventWarning, match="only the first 64"):
        trained = train(out_dir, loss_of)
    assert len(found := losses(out_dir)) == 65 and found[TOTAL] == trained


def test_a_generators_loss_has_another_name_than_the_discriminators(out_dir):
    run(gan, "watch", out_dir, budget=SPARSE)
    names = [row[4][-1] for row in rows(out_dir) if row[0] == 20 and row[5] == "loss"]
    assert names == ["0", "0", "1"]


@pytest.mark.parametrize(
    ("prepare", "context", "function", "batches"),
    [
        (nn.Module.eval, contextlib.nullcontext, F.cross_entropy, 1),
        (nn.Module.train, torch.no_grad, F.cross_entropy, 1),
        (nn.Module.train, torch.no_grad, F.nll_loss, 4),
        (lambda model: copy.deepcopy(model).eval(), torch.no_grad, F.cross_entropy, 4),
    ],
    ids=["with gradients", "without eval", "by another function", "of a copy"],
)
def test_a_doubtful_validation_is_a_gap_and_no_training_loss(
    out_dir, prepare, context, function, batches
):
    def validate(model):
        model = prepare(model)
        with context():
            for _ in range(batches):
                function(model(batch()[0]), batch()[1])

    with pytest.warns(TeventWarning, match="under both eval"):
        trained = train(out_dir, after=validate)
    assert losses(out_dir) == {CROSS_ENTROPY: trained}


@pytest.mark.parametrize("function", [F.cross_entropy, lambda out, y: out.square().mean()])
def test_the_end_tells_of_a_validation_without_a_loss(out_dir, capsys, function):
    @torch.no_grad()
    def validate(model):
        function(model.eval()(batch()[0]), batch()[1])

    train(out_dir, after=validate)
    is_told = "no loss was found in the validation" in capsys.readouterr().err
    assert is_told == (function is not F.cross_entropy) == (not losses(out_dir, "EVAL"))


@pytest.mark.parametrize("has_loss", [True, False])
def test_a_validation_that_calls_only_the_parts_has_the_same_steps_when_thinned(tmp_path, has_loss):
    def validate(model):
        model.eval()
        with torch.no_grad():
            for _ in range(3):
                out = model.forward(batch()[0])
                has_loss and F.cross_entropy(out, batch()[1])

    for name, budget in ("full", None), ("thin", SPARSE):
        train(tmp_path / name, after=validate, budget=budget)
    full, thin = ([r for r in rows(tmp_path / name) if r[5] == "loss"] for name in ("full", "thin"))
    assert thin == full and full[-1][0] == STEPS + 2


def test_a_loss_may_be_compiled_in_the_midst_of_a_routine(out_dir):
    compiled = torch.compile(lambda out, y: F.cross_entropy(out, y), backend="aot_eager")
    functions = [F.cross_entropy] * 15 + [compiled] * STEPS
    trained = train(out_dir, lambda model, x, y, step: functions[step](model(x), y))
    assert losses(out_dir) == {CROSS_ENTROPY: trained[:15], TOTAL: trained[15:]}


def test_another_gap_does_not_hide_a_validation_without_a_loss(out_dir, capsys):
    model = Net()
    with tevent.watch(model, out_dir=out_dir) as hook, torch.no_grad():
        with pytest.warns(TeventWarning):
            hook.session.report_gap("other", "'validation_head' is not recorded")
        model.eval()(batch()[0])
    assert "no loss was found in the validation" in capsys.readouterr().err
