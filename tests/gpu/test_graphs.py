"""torch.compile and CUDA graphs."""

import functools
import warnings

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config

import tevent
from tests.core.reference import assert_within_bound
from tests.devices.tensors import as_array
from tests.gpu.jobs import Job, assert_recorded, needs_hardware, rows_of
from tevent.exceptions import TeventWarning

pytestmark = [pytest.mark.gpu, needs_hardware]


@pytest.fixture(autouse=True)
def fresh_compiler(device):
    torch.compiler.reset()
    counters.clear()
    with inductor_config.patch(compile_threads=1):
        yield
    torch.compiler.reset()


@pytest.fixture
def replays(monkeypatch):
    """Gets an entry for each replay of any graph."""
    replayed, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda graph: replayed.append(1) or replay(graph)
    )
    return replayed


def gaps_of(out_dir):
    return "\n".join(tevent.create_trial(out_dir).gaps)


@pytest.mark.parametrize("watched", ["model", "called"])
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model_keeps_its_graphs(out_dir, device, replays, mode, watched):
    compiled = functools.partial(torch.compile, mode=mode, fullgraph=True)
    job, twin = (Job(device, steps=8, wrap=compiled) for _ in range(2))
    truth, unwatched = twin.truth(), len(replays)
    torch.compiler.reset()
    with (
        pytest.warns(TeventWarning, match="compiled layers are not recorded"),
        tevent.watch(getattr(job, watched), out_dir=out_dir, budget=None),
    ):
        job.run()
    rows = assert_recorded(out_dir, truth)
    assert job.results() == twin.results()
    assert (len(replays), counters["inductor"]["cudagraph_skips"]) == (2 * unwatched, 0)
    assert bool(unwatched) == (mode == "reduce-overhead")
    assert [step for step, name in rows if name == "Net_output_0"] == list(range(8))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_selected_layer_is_recorded_at_every_step(out_dir, device, mode):
    job = Job(device, steps=8, wrap=functools.partial(torch.compile, mode=mode), lr=0.0)
    expected = [as_array(job.model.first(batch)) for batch in job.batches]
    with (
        warnings.catch_warnings(action="ignore", category=TeventWarning),
        tevent.watch(job.model, out_dir=out_dir, budget=None, include_regex="^first_output"),
    ):
        job.run()
    rows = rows_of(out_dir, regex="^first_output")
    assert [row["step"] for row in rows] == list(range(8))
    assert [row["l2"] for row in rows] == pytest.approx([(x * x).sum() ** 0.5 for x in expected])


@pytest.mark.parametrize("can_split", [True, False])
def test_a_compiled_step_with_its_loss(out_dir, device, replays, can_split):
    def run(job):
        @torch.compile(options={"triton.cudagraphs": True, "graph_partition": can_split})
        def loss_of(batch):
            return torch.nn.functional.mse_loss(job.model(batch), batch[:, :5])

        for batch in job.batches:
            job.optimizer.zero_grad()
            (loss := loss_of(batch)).backward()
            job.losses.append(loss.detach().clone())
            job.optimizer.step()

    job, twin = (Job(device, steps=8) for _ in range(2))
    run(twin)
    unwatched = len(replays)
    torch.compiler.reset()
    with (
        warnings.catch_warnings(action="ignore", category=TeventWarning),
        tevent.watch(job.model, out_dir=out_dir, budget=None),
    ):
        run(job)
    assert (len(replays), counters["inductor"]["cudagraph_skips"]) == (2 * unwatched, 0)
    losses = [(row["step"], row["mean"]) for row in rows_of(out_dir, regex="loss_output")]
    assert losses == list(enumerate(map(float, job.losses)))[0 if can_split else 1 :]
    assert "compiled layers are not recorded" in gaps_of(out_dir)
    assert job.results() == twin.results()


@pytest.mark.parametrize("watch_first", [False, True])
def test_graphed_callables(out_dir, device, watch_first):
    def graphed(job):
        torch.cuda.make_graphed_callables(job.model, (job.batches[0].clone(),))

    job, twin = Job(device), Job(device)
    graphed(twin)
    if not watch_first:
        graphed(job)
    with (
        pytest.warns(TeventWarning, match="no call of .*'first'.*CUDA graph"),
        tevent.watch(job.model, out_dir=out_dir, budget=None),
    ):
        if watch_first:
            graphed(job)
        job.run()
    assert_recorded(out_dir, twin.truth())
    assert job.results() == twin.results()


@pytest.mark.parametrize("options", [{}, {"budget": None}, {"capture_on_nonfinite": True}], ids=str)
def test_a_whole_step_is_captured_without_any_work_of_the_hooks(out_dir, device, path, options):
    def captured(job):
        batch, side, graph = job.batches[0], torch.cuda.Stream(), torch.cuda.CUDAGraph(True)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            job.run()
        torch.cuda.current_stream().wait_stream(side)
        job.optimizer.zero_grad()
        with torch.cuda.graph(graph):
            job.backward(batch)
            job.update()
        for _ in range(3):
            graph.replay()
        return cu.cuGraphGetNodes(graph.raw_cuda_graph())[2]

    cu = pytest.importorskip("cuda.bindings.driver")
    job, twin = (Job(device, steps=3, capturable=True) for _ in range(2))
    with (
        pytest.warns(TeventWarning, match="graph capture"),
        tevent.watch(job.model, out_dir=out_dir, **options),
    ):
        nodes = captured(job)
    assert nodes == captured(twin) > 0
    assert job.results() == twin.results()
    assert "graph capture" in gaps_of(out_dir)
    for row, loss in zip(rows_of(out_dir, regex="loss_output"), job.losses[:3], strict=True):
        assert_within_bound(row, as_array(loss))
