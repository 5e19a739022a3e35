"""first_divergence on real training runs."""

import pytest
import torch

from tests.analysis.training import Job, in_middle, with_gradient
from tevent.analysis import first_divergence

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("run"), digest=True).train()


def test_a_repeated_run_is_equal(original, out_dir):
    assert first_divergence(original, Job(out_dir, digest=True).train()) is None


@pytest.mark.parametrize(
    ("fault", "name"),
    [
        (lambda job: setattr(job, "inputs", job.inputs.flip(0)), "Net_input_0"),
        (in_middle(torch.nn.functional.dropout), "middle_output_0"),
        (in_middle(with_gradient(lambda gradient: gradient * 1.000001)), "gradient/Net_fc1."),
    ],
    ids=["order of the batch", "dropout", "backward"],
)
def test_the_cause_is_named_before_its_effects(original, out_dir, fault, name):
    found = first_divergence(original, Job(out_dir, digest=True).train({5: fault}))
    assert found.step == 5
    assert found.name.startswith(name)


def test_a_sparser_run_differs_at_its_next_record(original, out_dir):
    sparse = Job(out_dir, interval=3).train({4: in_middle(torch.sin)})
    found = first_divergence(original, sparse)
    assert (found.step, found.kind) == (6, "parameter")
