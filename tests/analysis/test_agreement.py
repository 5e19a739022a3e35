"""`tevent check`, whose rule decides as the steps come, and `tevent explain` judge alike."""

import json

import numpy as np
import pytest

from tests.analysis.runs import FINE, INF, write
from tests.analysis.test_commands import run
from tests.analysis.test_nonfinite import MASKED, scaled, step
from tests.rules.verdicts import steps_of
from tevent.analysis._masks import Masks
from tevent.analysis._nonfinite import examine

CASES = {
    "five skips at the end": ([scaled(0)] + [scaled(1, INF)] * 5, False),
    "a scale below 1": ([scaled(0)] + [scaled(1, INF, 0.5)] * 5, True),
    "32 skips at the end": ([scaled(0)] + [scaled(1, INF)] * 32, True),
    "an overflow after which losses stay finite": ([step(gradient=INF), step()[:-1]], False),
    "an overflow at the last step": ([step(), step(gradient=INF)], True),
    "an overflow that was not skipped": ([scaled(0, INF), step()[:-1]], True),
    "three overflows": ([step(gradient=INF)] * 3 + [step()[:-1]], True),
    "a mask saved by hand": ([[("scores", "custom", MASKED)]] * 2, False),
    "a gradient saved by hand": ([[("w_grad", "custom", MASKED)]] * 2, True),
    "a weight that turns -inf": ([step(weight=FINE), step(weight=[1, -np.inf])], True),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_rule_and_the_search_agree(out_dir, case):
    steps, is_fault = CASES[case]
    trial = write(out_dir, steps)
    assert bool(steps_of("ExplodingTensor:allow_overflow=true", trial)) == is_fault
    assert bool(examine(trial).first) == is_fault


@pytest.mark.parametrize("command", ["check", "explain"])
def test_five_skipped_updates_at_the_end_are_told_of_and_not_blamed(out_dir, command):
    write(out_dir, CASES["five skips at the end"][0])
    code, output = run(command, out_dir)
    assert (code, "skipped its last 5 updates, from step 1 on" in output) == (0, True)
    assert json.loads(run("explain", out_dir, "--json")[1])["overflow_steps"] == [1, 2, 3, 4, 5]


def test_a_mask_is_from_the_start_whichever_step_is_heard_of_first():
    masks = Masks()
    masks.saw("a", 3, masked=True)
    assert masks.from_start("a")
    masks.saw("a", 2)
    assert not masks.from_start("a")


def test_the_decisions_without_rows_load_nothing_heavy(run_python):
    script = "import sys, tevent.analysis._masks; print({'numpy', 'pyarrow'} & set(sys.modules))"
    assert run_python(script).stdout.strip() == "set()"
