"""`watch` and the tracker in a loop of Accelerate."""

import pytest
import torch

import tevent
from tests.in_process import run_page
from tests.trainers.scripts import accelerate, by_hand
from tests.trainers.ways import WAYS, Way, gradient_norms, loss_names, record, steps, values

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_every_way_gives_the_true_record_and_leaves_training_alone(tmp_path, precision):
    from accelerate import Accelerator

    before = dict(vars(Accelerator))
    seen, state = accelerate(None, mixed_precision=precision)
    for name in WAYS:
        assert accelerate(Way(name, tmp_path / name), mixed_precision=precision)[1] == state
        assert record(tmp_path / name) == record(tmp_path / WAYS[0]), name
    assert steps(run := tmp_path / "callback") == "T0 T1 T2 E3 E3 T3 T4 T5 E6 E6"
    assert loss_names(run) == {"mse_loss_output_0"}
    assert values(run, "mse_loss_output_0") == seen.losses
    assert gradient_norms(run) == pytest.approx(seen.norms) and min(seen.norms) > 0.1
    assert values(run, "scalar/epoch", "EVAL") == [0, 1]
    assert values(run, "scalar/glue.f1", "EVAL") == [1, 1]
    assert tevent.create_trial(run).config == {"width": 6}
    assert dict(vars(Accelerator)) == before


def test_a_loss_by_hand_is_neither_a_share_nor_scaled(out_dir):
    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    seen = accelerate(Way("before", out_dir), by_hand, scaler=scaler)[0]
    assert loss_names(out_dir) == {"backward_loss_output_0"}
    assert values(out_dir, "backward_loss_output_0") == seen.losses
    assert gradient_norms(out_dir) == pytest.approx([norm / 64 for norm in seen.norms])


def test_resuming_continues_the_run_and_loading_the_best_model_hides_nothing(tmp_path, out_dir):
    accelerate(Way("before", out_dir), folder=tmp_path)
    whole = record(out_dir)
    assert steps(out_dir) == "T0 T1 T2 E3 E3 T3 T4 T5 E6 E6 E6"
    accelerate(Way("after", out_dir, resume=True), folder=tmp_path, resume=tmp_path / "0")
    assert record(out_dir) == whole
    found = tevent.create_trial(out_dir).events(regex="^scalar/learning_rate$")
    assert found["attempt"].to_pylist() == [0, 0, 0, 1, 1, 1]
    accelerate(None, resume=tmp_path / "0")  # it needs no tevent


def test_another_models_accelerator_is_left_out(tmp_path, out_dir):
    with tevent.watch(model := torch.nn.Linear(1, 1), out_dir=out_dir):
        model(torch.ones(1)).backward()
        accelerate(None, by_hand, folder=tmp_path)
    assert not tevent.create_trial(out_dir).tensor_names(regex="epoch")
    assert len(values(out_dir, "backward_loss_output_0")) == 1
    assert not (tmp_path / "0" / "tevent.json").exists()


def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page("accelerate.md")
