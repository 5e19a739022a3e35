import pytest

import tevent
from tests.conftest import ROOT


@pytest.mark.slow
def test_the_demo_trains_and_names_its_kernel(run_python, out_dir):
    output = run_python((ROOT / "examples/digits_cnn.py").read_text(), out_dir).stdout
    assert f"the {tevent.instruction_set()} vector kernel" in output
    assert f"{out_dir}/events" in output
    assert tevent.create_trial(out_dir).tensor("scalar/accuracy").series()[1][-1] > 0.85
    assert output.splitlines()[-1] == f"Report: {out_dir}.html"
    assert "gradient/DigitsNet_conv1.weight" in out_dir.with_suffix(".html").read_text("utf-8")
