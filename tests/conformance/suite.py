"""What every adapter must do, checked on its real framework.

An adapter's test file describes one small job as a `Job`, and subclasses `Conformance` with a
`make_job` fixture. The framework's own values come from a twin of the job that has no hook.
"""

import abc

import numpy as np
import pytest

import tevent
from tests.runs import every_step
from tevent import modes

LEARNING_RATE = 0.125
SHAPES = {"fc1.weight": (5, 3), "fc1.bias": (5,), "fc2.weight": (2, 5), "fc2.bias": (2,)}
PHASES = [(modes.TRAIN, 3), (modes.EVAL, 2), (modes.TRAIN, 2)]
STEP_MODES = [mode for mode, count in PHASES for _ in range(count)]
EVEN_STEPS = [0, 2, 3, 6]  # counted within their modes

PARAMETERS = [f"Net_{path}" for path in SHAPES]
GRADIENTS = [f"gradient/{name}" for name in PARAMETERS]
LOSS = "MSELoss_output_0"


def forward_values(x, y, hidden, activated, prediction, loss):
    """The tensors of one forward pass, under PyTorch's names for them."""
    return {
        "Net_input_0": x,
        "fc1_input_0": x,
        "fc1_output_0": hidden,
        "act_input_0": hidden,
        "act_output_0": activated,
        "fc2_input_0": activated,
        "fc2_output_0": prediction,
        "Net_output_0": prediction,
        "MSELoss_input_0": prediction,
        "MSELoss_input_1": y,
        LOSS: loss,
    }


def by_formula(weights, x, y):
    """Every tensor of a training step, in the arguments' own precision."""
    w1, b1, w2, b2 = (weights[path] for path in SHAPES)
    hidden = x @ w1.T + b1
    activated = np.tanh(hidden)
    prediction = activated @ w2.T + b2
    outer = 2 * (prediction - y) / y.size
    inner = (outer @ w2) * (1 - activated**2)
    gradients = inner.T @ x, inner.sum(0), outer.T @ activated, outer.sum(0)
    loss = np.asarray(((prediction - y) ** 2).mean())
    return {
        **dict(zip(PARAMETERS, (w1, b1, w2, b2), strict=True)),
        **dict(zip(GRADIENTS, gradients, strict=True)),
        **forward_values(x, y, hidden, activated, prediction, loss),
    }


class Job(abc.ABC):
    """`Net` is fc1, act (tanh) and fc2, trained by plain SGD on the mean squared error.

    It is built from `{path: array}`. Arrays are NumPy's, in and out.
    """

    hook_class: type
    finds_tensors = True
    """False where the script saves each tensor by name, which is then recorded whenever it is due,
    and is of the kind `custom`."""
    further_names = frozenset()
    """What the adapter records beyond the tensors that all do."""

    def stored_name(self, name):
        """For a framework that spells names differently from PyTorch."""
        return name

    @abc.abstractmethod
    def attach(self, hook):
        """Does what the manual tells a user to."""

    @abc.abstractmethod
    def run(self, mode, batches):
        """Trains or evaluates on each (x, y), with the hook if there is one."""

    @abc.abstractmethod
    def observe(self, x, y):
        """The framework's own result for each name of `by_formula`. It updates nothing."""

    @abc.abstractmethod
    def weights(self):
        """Copies, by path."""

    @abc.abstractmethod
    def traces(self):
        """Something comparable that shows whatever a hook may put on the framework."""


def kind_of(name):
    if name in PARAMETERS:
        return "parameter"
    if name in GRADIENTS:
        return "gradient"
    return "loss" if name == LOSS else name.split("_")[-2]


class Problem:
    def __init__(self, rng):
        def draw(*shape):
            return rng.standard_normal(shape).astype(np.float32)

        self.weights = {path: draw(*shape) / 2 for path, shape in SHAPES.items()}
        self.batches = [(draw(4, 3), draw(4, 2)) for _ in STEP_MODES]

    def run(self, job):
        batches = iter(self.batches)
        for mode, count in PHASES:
            job.run(mode, [next(batches) for _ in range(count)])
        return job

    def own_values(self, job):
        """Runs the job, and returns what the framework computed at each step."""
        steps = []
        for mode, batch in zip(STEP_MODES, self.batches, strict=True):
            values = job.observe(*batch)
            if mode is modes.EVAL:
                values = {name: values[name] for name in values if name not in GRADIENTS}
            steps.append(values)
            job.run(mode, [batch])
        return steps


def assert_identical(found, expected, name):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), name
    assert found.tobytes() == expected.tobytes(), f"{name}: {found} is not {expected}"


class Conformance:
    @pytest.fixture
    def problem(self, rng):
        return Problem(rng)

    @pytest.fixture
    def job(self, make_job, problem):
        return make_job(problem.weights)

    @pytest.fixture
    def own(self, make_job, problem):
        return problem.own_values(make_job(problem.weights))

    @pytest.fixture
    def record(self, job, problem, out_dir):
        def record(**arguments):
            arguments.setdefault("save_config", tevent.SaveConfig(save_interval=1))
            with job.hook_class(out_dir, on_error="raise", **arguments) as hook:
                job.attach(hook)
                problem.run(job)
            return tevent.create_trial(out_dir)

        return record

    def test_the_job_computes_what_all_do(self, job, problem):
        expected = by_formula(problem.weights, *(a.astype(float) for a in problem.batches[0]))
        found = job.observe(*problem.batches[0])
        assert found.keys() == expected.keys()
        for name in expected:
            np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=1e-4, err_msg=name)

    def test_each_step_has_each_name_once_and_of_its_kind(self, job, record, own):
        rows = record(save_all=True).events(columns=["step", "name", "kind"]).to_pylist()
        assert {row["name"] for row in rows} >= job.further_names
        found = [tuple(row.values()) for row in rows if row["name"] not in job.further_names]
        expected = [
            (step, job.stored_name(name), kind_of(name) if job.finds_tensors else "custom")
            for step, values in enumerate(own)
            for name in values
        ]
        assert sorted(found) == sorted(expected)

    def test_steps_and_modes(self, record):
        trial = record(save_all=True)
        assert trial.status == "finished"
        assert trial.steps() == list(range(len(STEP_MODES)))
        assert [trial.mode(step) for step in trial.steps()] == STEP_MODES
        assert [trial.mode_step(step) for step in trial.steps()] == [0, 1, 2, 0, 1, 3, 4]

    def test_rows_know_their_train_step_and_layer(self, job, record):
        trial = record(save_all=True, config={"rate": LEARNING_RATE})
        rows = trial.events().to_pylist()
        places = sorted({(row["step"], row["train_step"]) for row in rows})
        assert places == list(enumerate([0, 1, 2, 3, 3, 3, 4]))
        assert trial.config["rate"] == LEARNING_RATE
        layers = {row["name"]: (row["layer"], row["layer_type"]) for row in rows}
        names = "Net_fc1.weight", "gradient/Net_fc1.bias", "fc1_input_0", "fc1_output_0"
        (found,) = {layers[job.stored_name(name)] for name in names}
        assert found in (
            [("fc1", "Linear"), ("fc1", "Dense")] if job.finds_tensors else [(None, None)]
        )

    def test_values_are_the_frameworks_own_bit_for_bit(self, job, record, own):
        trial = record(save_all=True)
        for step, values in enumerate(own):
            for name, expected in values.items():
                found = trial.tensor(job.stored_name(name)).value(step)
                assert_identical(found, expected, f"{name} at step {step}")

    def test_statistics_alone_match_float64(self, job, record, own):
        trial = record(save_all=True, reduction_config=tevent.ReductionConfig())
        rows = {(row["step"], row["name"]): row for row in trial.events().to_pylist()}
        for step, values in enumerate(own):
            for name, value in values.items():
                row, wide = rows[step, job.stored_name(name)], value.astype(np.float64)
                assert (row["numel"], row["min"], row["max"]) == (wide.size, wide.min(), wide.max())
                assert row["mean"] == pytest.approx(wide.mean(), abs=1e-6 * abs(wide).mean())
                assert row["l2"] == pytest.approx(np.linalg.norm(wide.ravel()), rel=1e-6)
                assert (row["data"] is None) == (name != LOSS), name

    def test_collections_follow_each_modes_schedule(self, job, record, own):
        schedules = {modes.TRAIN: 2, modes.EVAL: 500}
        trial = record(
            include_collections=["weights", "gradients"],
            save_config={m: tevent.SaveConfigMode(every) for m, every in schedules.items()},
        )
        expected = {
            **dict.fromkeys(("Net_fc1.weight", "Net_fc2.weight", LOSS), EVEN_STEPS),
            **{name: [0, 2, 6] for name in GRADIENTS},
        }
        if not job.finds_tensors:
            expected = {**dict.fromkeys(own[0], EVEN_STEPS), **expected}
        names = set(trial.tensor_names()) - job.further_names
        found = {name: trial.tensor(name).steps() for name in names}
        assert found == {job.stored_name(name): steps for name, steps in expected.items()}

    @pytest.mark.parametrize("fault", [np.nan, np.inf])
    def test_the_first_nonfinite_loss_of_each_mode_is_stored_unasked(
        self, job, problem, out_dir, fault
    ):
        # The first evaluation spoils no weights, so training goes wrong later and by itself.
        for step in (4, 5):
            problem.batches[step][1][0, 0] = fault
        with job.hook_class(out_dir, on_error="raise") as hook, np.errstate(all="ignore"):
            job.attach(hook)
            problem.run(job)
        trial = tevent.create_trial(out_dir)
        rows = [row for row in trial.events().to_pylist() if row["name"] == job.stored_name(LOSS)]
        assert [(row["step"], row["mode"], row["mean"] is None) for row in rows] == [
            (0, "TRAIN", False),
            (3, "EVAL", False),
            (4, "EVAL", True),
            (5, "TRAIN", True),
        ]
        assert len({row["kind"] for row in rows}) == 1
        np.testing.assert_equal(trial.tensor(job.stored_name(LOSS)).value(5).item(), fault)

    def test_training_is_unchanged(self, make_job, problem, job, record):
        record(save_all=True)
        for path, expected in problem.run(make_job(problem.weights)).weights().items():
            assert not np.array_equal(expected, problem.weights[path])
            assert_identical(job.weights()[path], expected, path)

    def test_remove_leaves_no_trace(self, make_job, problem, job, out_dir):
        job.run(modes.TRAIN, problem.batches[:1])  # a framework sets some things up lazily
        before = job.traces()
        hook = every_step(out_dir, job.hook_class, save_all=True)
        job.attach(hook)
        job.run(modes.TRAIN, problem.batches[1:3])
        assert not job.finds_tensors or job.traces() != before, "traces() cannot see the hook"
        hook.remove()
        job.hook = None
        assert job.traces() == before

        job.run(modes.TRAIN, problem.batches[3:])
        trial = tevent.create_trial(out_dir)
        assert (trial.status, trial.steps(show_incomplete_steps=True)) == ("finished", [0, 1])
        twin = make_job(problem.weights)
        twin.run(modes.TRAIN, problem.batches)
        for path, expected in twin.weights().items():
            assert_identical(job.weights()[path], expected, path)

    def test_a_second_hook_records_after_the_first_is_removed(self, job, record, own, tmp_path):
        first = every_step(tmp_path / "first", job.hook_class, save_all=True)
        job.attach(first)
        first.remove()
        found = record(save_all=True).tensor(job.stored_name(GRADIENTS[0])).value(6)
        assert_identical(found, own[6][GRADIENTS[0]], GRADIENTS[0])
