"""A small subset of the exam in benchmarks/exam."""

import subprocess
import sys

import pytest

from benchmarks.exam import grading, labels
from tests.conftest import ROOT

pytestmark = pytest.mark.slow

MODELS = ["alder", "elm"]
HEALTHY = ["plain", "warm_up", "unused_head"]
FAULTS = ["no_zero_grad", "no_optimizer_step", "detached", "repeated_batch", "nan_in_a_layer"]


def exam(*arguments):
    command = [sys.executable, "-m", "benchmarks.exam", *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_plain_faults_are_found_and_healthy_runs_left_alone(tmp_path):
    record = "record", "--part", "tuning", "--out", tmp_path, "--seeds", 0
    exam(*record, "--models", *MODELS, "--cases", *HEALTHY, *FAULTS)
    grades = [grade for grade in grading.grade(tmp_path) if grade.label.counts]
    assert {grade.label.case for grade in grades} == {*HEALTHY, *FAULTS}
    table = exam("grade", tmp_path, "--verbose")
    assert all(bool(grade.findings) == grade.label.faulty for grade in grades), table
    # What a budget records depends on the machine's speed.
    assert not any(grade.mistakes for grade in grades if not grade.label.budgeted), table


@pytest.mark.parametrize(
    ("change", "mistakes"),
    [
        ({}, []),
        ({"module": "a", "train_step": 40}, []),
        ({"module": "a.1.b", "train_step": 70}, []),
        ({"module": "a.10"}, ["wrong module"]),
        ({"module": ""}, ["wrong module"]),
        ({"module": None, "train_step": None}, ["wrong module", "wrong step"]),
        ({"kind": "no_update", "train_step": 71}, ["wrong kind", "wrong step"]),
        ({"worker": None}, ["wrong worker"]),
    ],
)
def test_only_the_first_finding_is_graded(tmp_path, change, mistakes):
    truth = {"kinds": ["detached"], "modules": ["a.1"], "worker": "worker_1", "window": (50, 60)}
    label = labels.Label("tuning", "alder", "detached", 0, False, True, True, **truth)
    right = {"kind": "detached", "module": "a.1", "train_step": 50, "worker": "worker_1"}
    findings = [grading.Said(**said, message="") for said in (right | change, right)]
    assert grading.Grade(tmp_path, label, findings).mistakes == mistakes
