"""The summaries that a notebook shows."""

from xml.etree import ElementTree

import numpy as np

import tevent
from tests.runs import every_step, record_steps


def parsed(shown):
    return ElementTree.fromstring(shown._repr_html_())


def rows_of(page):
    return [["".join(cell.itertext()) for cell in row] for row in page.iter("tr")]


def test_a_trial_lists_its_facts_and_the_non_finite_tensors_first(run):
    rows = rows_of(parsed(tevent.create_trial(run)))
    assert ["status", "finished"] in rows
    assert [row[0] for row in rows[-5:-3]] == ["fc2.weight", "scalar/loss"]
    assert rows[-3][:6] == ["fc1.weight", "64x32", "float32", "390", "390", "633.5"]


def test_a_tensor_has_a_chart_with_its_spike_and_its_nan(run):
    page = parsed(tevent.create_trial(run).tensor("scalar/loss"))
    rows = rows_of(page)
    assert ["non-finite", "first at step 333"] in rows
    assert ["value", "between 0.0025 and 5"] in rows
    assert rows[-1] == ["390", "399", "EVAL", "9", "0.0025"]
    points = np.array(
        [p.split(",") for p in page.find("svg/polyline").get("points").split()], float
    )
    (bar,) = page.iter("rect")
    assert abs(points[points[:, 1].argmin(), 0] / 480 * 400 - 170) < 2
    assert abs(float(bar.get("x")) / 480 * 400 - 333) < 2


def test_names_stay_text(odd_run, odd_values):
    trial = tevent.create_trial(odd_run)
    for shown in (trial, *map(trial.tensor, odd_values)):
        page = parsed(shown)
        assert "<b>odd" in "".join(page.itertext())
        assert len(list(page.iter("b"))) == 1
    assert "層</script>$" in [row[0] for row in rows_of(parsed(trial))]


def test_a_live_run_is_shown_as_it_is_now_and_in_bounded_size(out_dir):
    hook = every_step(out_dir)
    trial = tevent.create_trial(out_dir)
    assert ["steps", "none saved"] in rows_of(parsed(trial))
    for layer in range(100):
        record_steps(hook, 1, name=f"layer{layer}")
    hook.flush()
    rows = rows_of(parsed(trial))
    assert ["steps", "100 saved, from 0 to 99"] in rows
    assert len(rows) < 40 and "25 are shown" in rows[5][1]
