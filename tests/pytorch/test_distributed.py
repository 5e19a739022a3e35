"""Real processes: two ranks of gloo, and a DataLoader's workers."""

import numpy as np
import pytest
import torch

import tevent

pytestmark = pytest.mark.slow

TWO_RANKS = """
    import multiprocessing, sys
    import torch, torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel
    from torch.utils.checkpoint import checkpoint
    import tevent.pytorch
    from tests.runs import every_step

    class Net(torch.nn.Module):
        def __init__(self, reentrant):
            super().__init__()
            self.a, self.b = torch.nn.Linear(3, 3), torch.nn.Linear(3, 1)
            self.reentrant = reentrant

        def forward(self, x):
            if self.reentrant:
                return checkpoint(self.b, self.a(x), use_reentrant=True)
            return self.b(self.a(x))

    def train(rank, case, hook):
        model = DistributedDataParallel(Net(case == "reentrant"))
        if hook:
            hook.register_module(model)
        for step in range(2):
            model.zero_grad()
            if case == "no_sync":
                hook.begin_step()
                with model.no_sync():
                    model(torch.randn(4, 3)).square().sum().backward()
            model(torch.randn(4, 3)).square().sum().backward()
        gradients = {name: p.grad for name, p in model.module.named_parameters()}
        torch.save(gradients, f"{case}-{rank}.pt")
        if hook:
            hook.close()

    def main(rank):
        torch.manual_seed(rank)
        def build(case, workers="all"):
            return every_step(
                case, tevent.pytorch.Hook, include_collections="gradients", include_workers=workers
            )
        early = build("early"), build("early_one", "one")
        dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
        train(rank, "early", early[0])
        train(rank, "early_one", early[1])
        for case in ("plain", "reentrant", "no_sync"):
            train(rank, case, build(case))
        train(rank, "alone", None if rank else build("alone", "one"))
        dist.destroy_process_group()

    ranks = [multiprocessing.get_context("fork").Process(target=main, args=[r]) for r in (0, 1)]
    for process in ranks:
        process.daemon = True
        process.start()
    for process in ranks:
        process.join(45)
    assert [process.exitcode for process in ranks] == [0, 0]
"""


def test_ddp_records_the_averaged_gradients_of_each_writing_rank(run_python, tmp_path):
    env = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    result = run_python(TWO_RANKS, tmp_path / "rendezvous", env=env)
    assert "TeventWarning" not in result.stderr
    writers = {"plain": 2, "reentrant": 2, "no_sync": 2, "early": 2, "early_one": 1, "alone": 1}
    for case, count in writers.items():
        trial = tevent.create_trial(tmp_path / case)
        assert (trial.status, trial.steps()) == ("finished", [0, 1]), case
        assert trial.workers() == [f"worker_{rank}" for rank in range(count)], case
        expected = {
            f"gradient/Net_{k}": v for k, v in torch.load(tmp_path / f"{case}-0.pt").items()
        }
        assert trial.tensor_names() == sorted(expected), case
        for name, gradient in expected.items():
            for worker in trial.workers():
                found = trial.tensor(name).value(1, worker=worker)
                assert np.array_equal(found, gradient.numpy()), (case, name, worker)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_dataloader_workers_leave_the_run_alone(run_python, out_dir, method):
    script = """
        import os, sys
        import torch
        import tevent.pytorch
        from tests.runs import every_step, record_steps

        class Meddling(torch.utils.data.Dataset):
            def __init__(self, hook):
                self.hook = hook

            def __len__(self):
                return 3

            def __getitem__(self, index):
                self.hook.save_tensor("child", torch.ones(5000))
                self.hook.flush()
                return index

        if __name__ == "__main__":
            out_dir, method = sys.argv[1:]
            hook = record_steps(every_step(out_dir, tevent.pytorch.Hook, flush_seconds=600), 1)
            for _ in torch.utils.data.DataLoader(
                Meddling(hook), num_workers=1, multiprocessing_context=method
            ):
                record_steps(hook, 1)
            assert not os.listdir(out_dir + "/live") and not tevent.has_training_ended(out_dir)
    """
    run_python(script, out_dir, method)
    trial = tevent.create_trial(out_dir)
    assert (trial.status, trial.steps(), trial.tensor_names()) == ("finished", [0, 1, 2, 3], ["x"])
