"""A released run with firings, a stop request and a capture."""

import torch

import tevent
import tevent.pytorch
from tests.conftest import ROOT
from tevent._store.files.folder import RunFolder
from tevent._store.firings import requested_stop

RUN = ROOT / "tests/fixtures/format-1-stopped"


def test_it_opens_whole():
    trial = tevent.create_trial(RUN)
    assert tevent.verify(RUN).ok and (trial.status, trial.steps()) == ("failed", [0, 1, 2])
    assert {(f.rule, f.step, f.tensor) for f in trial.firings()} == {
        ("ExplodingTensor", 2, "Linear_input_0"),
        ("ExplodingTensor", 2, "Linear_output_0"),
    }
    assert "ExplodingTensor" in requested_stop(RunFolder(RUN), attempt=0)
    assert tevent.pytorch.replay(trial, torch.nn.Linear(2, 1)).tolist() == [[3.5], [torch.inf]]
