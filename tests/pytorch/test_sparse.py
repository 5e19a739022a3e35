"""Sparse tensors of every layout give the rows of dense ones, and are never made dense."""

import pytest
import torch

import tevent
import tevent.pytorch
from tests.core.reference import assert_within_bound
from tests.runs import every_step
from tevent.exceptions import TeventWarning
from tevent.pytorch._sparse import stored_elements

pytestmark = pytest.mark.filterwarnings("ignore:.*Sparse.*:UserWarning")


def checkered(*shape):
    """Each batch has the same number of elements, as the compressed layouts demand."""
    values = torch.randn(shape) + 3
    values[..., :2, :3] = values[..., 2:, 3:] = 0
    return values


def coo(indices, values, shape):
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)


def csr(starts, columns, values):
    return torch.sparse_csr_tensor(starts, columns, values, (2, 3), check_invariants=False)


CASES = {
    "coo": lambda: checkered(2, 4, 6).to_sparse(),
    "rows": lambda: checkered(4, 6).to_sparse(1).requires_grad_(),
    "transposed": lambda: checkered(4, 6).to_sparse().T,
    "repeats": lambda: coo([[3, 0, 3, 0, 2]], [[1, 2], [3, 4], [-1, 5], [1, 1], [0, 0]], (5, 2)),
    "more entries than places": lambda: coo([[1, 0, 1, 1]], [1.0, 2, 3, torch.inf], (2,)),
    "flags": lambda: coo([[1, 1]], [True, True], (3,)),
    "no entries": lambda: torch.zeros(3, 2).to_sparse(),
    "no elements": lambda: torch.zeros(0, 2).to_sparse(),
    "no axes": lambda: torch.tensor(2.0).to_sparse() + torch.tensor(3.0).to_sparse(),
    "csr": lambda: checkered(2, 4, 6).to_sparse_csr(),
    "csc": lambda: checkered(2, 4, 6).to_sparse_csc(),
    "bsr": lambda: checkered(2, 4, 6).to_sparse_bsr((2, 3)),
    "bsc": lambda: checkered(2, 4, 6).to_sparse_bsc((2, 3)),
    "dense axis": lambda: checkered(4, 6, 6).to_sparse_bsc((2, 1), dense_dim=1),
    "empty csr": lambda: torch.zeros(3, 2).to_sparse_csr(),
    "unsorted columns": lambda: csr([0, 0, 2], [2, 0], [1.0, 2]),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_row_and_the_values_are_those_of_the_dense_tensor(out_dir, seed, case):
    tensor = CASES[case]()
    before, dense = repr(tensor), tensor.detach().to_dense().numpy()
    with every_step(out_dir, tevent.pytorch.Hook, on_error="raise") as hook:
        hook.get_collection("statistics").reduction_config = tevent.ReductionConfig()
        hook.save_tensor("kept", tensor)
        hook.save_tensor("reduced", tensor, "statistics")
    trial = tevent.create_trial(out_dir)
    assert trial.tensor("kept").value(0).tobytes() == dense.tobytes()
    for row in trial.events().to_pylist():
        assert tuple(row["shape"]) == dense.shape
        assert_within_bound(row, dense)
    assert repr(tensor) == before

    stored = stored_elements(tensor.detach()).flatten()  # what a GPU would reduce
    assert len(stored) <= dense.size
    assert sorted(stored[stored != 0].tolist()) == sorted(dense[dense != 0].tolist())


def test_repeats_are_summed_in_32_bits():
    tensor = coo([[0] * 1024], torch.ones(1024, dtype=torch.bfloat16), (2,))
    assert stored_elements(tensor).tolist() == [1024, 0]


def test_the_gradient_of_an_embedding_that_no_memory_could_hold(out_dir):
    model = torch.nn.Embedding(1, 4, sparse=True)
    model.weight = torch.nn.Parameter(torch.ones(1, 4).expand(1 << 40, 4))
    reductions = tevent.ReductionConfig(["median"], histogram=True)
    with tevent.pytorch.Hook(
        out_dir, include_collections="gradients", reduction_config=reductions
    ) as hook:
        hook.register_module(model)
        model(torch.tensor([7, 1 << 39, 7])).sum().backward()
    (row,) = tevent.create_trial(out_dir).events().to_pylist()
    assert (row["shape"], row["zero_count"], row["max"]) == ([1 << 40, 4], (4 << 40) - 8, 2)
    assert row["l2"] == pytest.approx(20**0.5)
    assert not model.weight.grad.is_coalesced()


@pytest.mark.parametrize(
    "make",
    [
        lambda: coo([[0], [3]], [1.0], (2, 3)),
        lambda: csr([0, 1, 1], [3], [1.0]),
        lambda: csr([0, 5, 1], [0], [1.0]),
    ],
)
def test_wrong_indices_are_a_gap(out_dir, make):
    with tevent.Hook(out_dir) as hook, pytest.warns(TeventWarning, match="indices are not valid"):
        hook.save_tensor("x", make())


def test_one_sparse_element_is_a_scalar_and_a_list_is_not_made_dense(out_dir):
    with tevent.Hook(out_dir) as hook:
        hook.save_scalar("loss", torch.tensor([2.0]).to_sparse())
        with pytest.warns(TeventWarning, match="save that one by itself"):
            hook.save_tensor("x", [coo([[0]], [1.0], (1 << 40,))])
    assert tevent.create_trial(out_dir).tensor("scalar/loss").value(0).tolist() == [2]
