import mindspore as ms
import numpy as np
from mindspore import nn, ops

import tevent
from tevent._seeds import _blocks


def draws():
    shuffled = ms.dataset.NumpySlicesDataset(np.arange(30), shuffle=True)
    return {
        "initialiser": nn.Dense(4, 1).weight.tolist(),
        "operator": ops.standard_normal((4,)).tolist(),
        "dropout": nn.Dropout(p=0.5).set_train()(ops.ones(64)).tolist(),
        "dataset": [int(row[0]) for row in shuffled.create_tuple_iterator(num_epochs=1)],
        "generator": ms.get_rng_state().tolist(),
    }


def seeded_draws(seed):
    with tevent.seeded(seed):
        return draws()


def test_every_source_follows_the_seed():
    first, other = seeded_draws(0), seeded_draws(2**32 - 1)
    assert seeded_draws(0) == first
    assert [name for name in first if first[name] == other[name]] == []


def test_importing_it_inside_a_block_does_not_rewind_numpy():
    with tevent.seeded(3):
        before = np.random.random()
        _blocks[-1].seed_library("mindspore")  # as its import does
        assert [before, np.random.random()] == np.random.RandomState(3).random(2).tolist()


def test_the_seeds_are_restored():
    def state():
        return ms.get_seed(), ms.dataset.config.get_seed(), ms.get_rng_state().tolist()

    before, numpy_state = state(), np.random.get_state()[1].tolist()
    seeded_draws(1)
    assert (state(), np.random.get_state()[1].tolist()) == (before, numpy_state)
