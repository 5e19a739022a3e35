import random
import re

import numpy as np
import pytest
import torch

import tevent
import tevent.pytorch
from tests.in_process import run_page
from tests.runs import every_step
from tevent import seeded
from tevent.analysis import first_divergence
from tevent.exceptions import SMDebugTypeError, SMDebugValueError


@pytest.fixture(autouse=True)
def no_seed_is_given(monkeypatch):
    monkeypatch.delenv("TEVENT_SEED", raising=False)


def draws():
    return random.random(), np.random.standard_normal(), torch.rand(1).item()


def test_each_generator_gets_the_seed_itself():
    with seeded(7) as seed:
        found = draws()
    random.seed(7), np.random.seed(7), torch.manual_seed(7)
    assert (seed, found) == (7, draws())


def test_generators_are_restored_after_an_exception_too():
    def around(block):
        with seeded(1):
            draws()  # NumPy now holds the second of a pair of normal numbers
            block()
            return draws(), torch.initial_seed()

    def failing():
        with pytest.raises(KeyError), seeded(2):
            raise KeyError(draws())

    assert around(failing) == around(lambda: None)


def test_the_argument_beats_the_variable_which_beats_a_draw(monkeypatch):
    def seed_of(block):
        with block as seed:
            return seed

    block = seeded()
    assert len({seed_of(block) for _ in range(3)}) > 1
    monkeypatch.setenv("TEVENT_SEED", " 0 ")
    assert (seed_of(block), seed_of(seeded(np.int64(5)))) == (0, 5)


def test_a_decorator_seeds_each_call(monkeypatch):
    monkeypatch.setenv("TEVENT_SEED", "3")
    with seeded():
        expected = draws()
    for function in seeded(draws), seeded()(draws), seeded(3)(draws), seeded(seed=3)(draws):
        assert (function(), function(), function.__name__) == (expected, expected, "draws")


def test_the_printed_seed_repeats_nested_blocks(capsys, monkeypatch):
    inner = seeded(draws)

    @seeded
    def outer():
        with seeded():
            raise ValueError(inner(), inner(), draws())

    def failure():
        with pytest.raises(ValueError) as caught:
            outer()
        return caught.value.args

    first = failure()
    advice = re.fullmatch(r"tevent: .* set TEVENT_SEED=(\d+)\n", capsys.readouterr().err)
    assert len(set(first)) == 3 and failure() != first
    monkeypatch.setenv("TEVENT_SEED", advice[1])
    assert failure() == first


@pytest.mark.parametrize(
    ("error", "is_failure"),
    [(KeyboardInterrupt(), True), (SystemExit(1), True), (SystemExit(0), False)],
    ids=repr,
)
def test_only_a_failure_gets_advice(capsys, error, is_failure):
    with pytest.raises(type(error)), seeded(4):
        raise error
    assert ("tevent.seeded(4)" in capsys.readouterr().err) == is_failure


@pytest.mark.parametrize("bad", ["abc", "-1", "1.5", str(2**32)])
def test_a_bad_seed_is_named(monkeypatch, bad):
    with pytest.raises(SMDebugValueError, match=f"^seed must be.*{bad}"):
        seeded(bad)
    monkeypatch.setenv("TEVENT_SEED", bad)
    with pytest.raises(SMDebugValueError, match=f"^TEVENT_SEED must be.*{bad}"), seeded():
        pass


def test_it_refuses_to_decorate_what_runs_later():
    def generator():
        yield

    async def coroutine():
        pass

    for function in generator, coroutine, dict:
        with pytest.raises(SMDebugTypeError, match="with tevent.seeded"):
            seeded(function)


@pytest.mark.slow
def test_a_framework_imported_inside_the_block_is_seeded(run_python):
    code = """
        import importlib.util, sys, tevent
        with tevent.seeded(1):
            with tevent.seeded(2):
                assert importlib.util.find_spec("torch") and "torch" not in sys.modules
                import torch
                print(torch.rand(1).item())
            print(torch.rand(1).item())
    """
    expected = [seeded(seed)(draws)()[2] for seed in (2, 1)]
    assert list(map(float, run_python(code).stdout.split())) == expected


@pytest.mark.slow
def test_a_library_imported_after_the_block_is_left_alone(run_python):
    code = """
        import sys, tevent
        with tevent.seeded(1):
            assert "numpy" not in sys.modules
        import numpy
        print(numpy.random.random())
    """
    assert float(run_python(code).stdout) != np.random.RandomState(1).random()


def train(out_dir, seed):
    with seeded(seed), every_step(out_dir, tevent.pytorch.Hook, save_all=True) as hook:
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        hook.register_module(model)
        for _ in range(3):
            inputs = torch.tensor(np.random.rand(2, 4) * random.random()).float()
            model(inputs).sum().backward()
            optimizer.step()
    return tevent.create_trial(out_dir)


def test_one_seed_gives_no_divergence_and_two_do(tmp_path):
    first = train(tmp_path / "first", None)
    seed = first.environment["seed"]
    assert first_divergence(first, train(tmp_path / "again", seed)) is None
    assert first_divergence(first, train(tmp_path / "other", seed ^ 1)).step == 0


def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page("seeds.md")
