"""Each kind of finding in a real training run, and healthy runs that look like one."""

import types

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tevent
from tests.conftest import ROOT
from tevent.analysis._diagnosis.kinds import KINDS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::tevent.exceptions.TeventWarning"),
]
FAULTS, HEALTHY = {}, []


def mlp(activation=nn.ReLU, depth=2):
    hidden = (m for k in range(depth) for m in (nn.Linear(32 if k else 16, 32), activation()))
    return nn.Sequential(*hidden, nn.Dropout(0.1), nn.Linear(32, 4))


def batch(size=32):
    return (x := torch.randn(size, 16)), x[:, :4].argmax(1)


def train(out_dir, change):
    """`change` replaces parts of a sound script. `before` runs as each step begins."""
    torch.manual_seed(0)
    s = types.SimpleNamespace(model=mlp(), batch=batch, loss=F.cross_entropy, step=0, steps=160)
    s.optimizer = lambda: torch.optim.Adam(s.model.parameters(), 3e-3)
    s.rate, s.before, s.scaler = lambda step: 1, lambda: None, torch.amp.GradScaler(enabled=False)
    s.after = lambda: None
    s.clears = s.updates = s.sets_eval = s.sets_train = True
    change(s)
    optimizer, validation = s.optimizer(), [batch(64) for _ in range(3)]
    rate = optimizer.param_groups[0]["lr"]
    with tevent.watch(s.model, out_dir=out_dir, budget=None, on_error="raise"):
        for step in range(s.steps):
            s.step = step
            with torch.no_grad():
                s.before()
            optimizer.param_groups[0]["lr"] = rate * s.rate(s.step)
            if s.clears:
                optimizer.zero_grad()
            x, y = s.batch()
            s.scaler.scale(s.loss(s.model(x), y)).backward()
            if s.updates:
                s.scaler.step(optimizer)
                s.scaler.update()
            if s.step % 30 == 29 and s.loss is F.cross_entropy and x.dtype == torch.float32:
                s.model.train(not s.sets_eval)
                with torch.no_grad():
                    [s.loss(s.model(x), y) for x, y in validation]
                s.model.train(s.sets_train)
        s.after()
    return tevent.diagnose(out_dir)


def fault(kind, module=None, step=0):
    """`step` is a train step, or a range for a gradual fault."""
    return lambda change: FAULTS.setdefault(change, (kind, module, step))


def at(s, step, action):
    s.before = lambda: s.step == step and action()


@fault("gradients_not_cleared")
def no_zero_grad(s):
    s.clears = False


@fault("no_update", step=60)
def no_step(s):
    at(s, 60, lambda: setattr(s, "updates", False))


@fault("not_in_optimizer", "5", 70)
def replaced_head(s):
    at(s, 70, lambda: s.model.__setitem__(5, nn.Linear(32, 4)))


@fault("not_in_optimizer", "2")
def layer_left_out(s):
    s.optimizer = lambda: torch.optim.Adam(nn.ModuleList([s.model[0], s.model[5]]).parameters())


@fault("detached", "0")
def detached(s):
    s.model[1].register_forward_hook(lambda *arguments: arguments[2].detach())


@fault("detached")
def loss_made_anew(s):
    s.loss = lambda *arguments: F.cross_entropy(*arguments).detach().requires_grad_()


@fault("trained_in_eval_mode", step=30)
def no_train_mode(s):
    s.sets_train = False


@fault("trained_in_eval_mode", step=30)
def train_mode_only_at_each_epoch(s):
    s.sets_train, s.before = False, lambda: s.step % 50 == 0 and s.model.train()


@fault("detached", "0", 60)
def detached_under_momentum(s):
    s.clears, s.before = False, lambda: s.model.zero_grad(set_to_none=False)
    s.model[1].register_forward_hook(lambda m, x, y: y.detach() if s.step >= 60 else None)


@fault("no_progress")
def random_labels_beside_a_small_term(s):
    s.batch = lambda: (batch()[0], batch()[1])
    s.loss = lambda output, y: F.cross_entropy(output, y) + F.l1_loss(output, 0 * output) / 100


@fault("validated_in_training_mode", step=30)
def no_eval_mode(s):
    s.sets_eval = False


@fault("learning_rate_too_high")
def rate_of_one(s):
    s.rate = lambda step: 1 / 3e-3


@fault("learning_rate_too_high", step=80)
def rate_jumps(s):
    s.rate = lambda step: 200 if step >= 80 else 1


@fault("learning_rate_zero", step=20)
def rate_decays(s):
    s.rate = lambda step: max(0, 1 - step / 20)


@fault("weight_decay_too_high")
def weight_decay(s):
    s.optimizer = lambda: torch.optim.AdamW(s.model.parameters(), 3e-3, weight_decay=20)


@fault("updates_lost")
def bfloat16(s):
    s.model.bfloat16()
    s.batch, s.rate = lambda: (lambda x, y: (x.bfloat16(), y))(*batch()), lambda step: 0.003


@fault("loss_scale_collapsed", step=50)
def scale_collapses(s):
    s.scaler = torch.amp.GradScaler("cpu")
    s.model[0].bias.register_hook(lambda gradient: gradient / (s.step < 50 or s.step % 3 == 0))


@fault("dead_units", "2")
def dead(s):
    s.model[2].bias.data.fill_(-2)


@fault("saturated_units", "1")
def saturated(s):
    s.model = mlp(nn.Tanh)
    s.model[0].register_forward_hook(lambda *arguments: 100 * arguments[2])


@fault("vanishing_gradients", "0")
def deep_sigmoids(s):
    s.model = mlp(nn.Sigmoid, 10)
    s.optimizer = lambda: torch.optim.SGD(s.model.parameters(), 0.1)


@fault("exploding_gradients", "2")
def every_layer_amplifies(s):
    s.model = mlp(depth=10)
    for layer in s.model[:-2:2]:
        layer.weight.data *= 6


@fault("bad_initialization", "2")
def large_layer(s):
    s.model[2].weight.data *= 100


@fault("double_softmax", "6")
def softmax(s):
    s.model.append(nn.Softmax(-1))


@fault("loss_broadcast")
def broadcast(s):
    s.model[5], s.loss = nn.Linear(32, 1), lambda output, y: F.mse_loss(output, y.float())


@fault("growing_attention_logits", "1.self_attn", range(30, 160))
def attention(s):
    block = nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True)
    s.model = nn.Sequential(nn.Unflatten(1, (2, 8)), block, nn.Flatten(), nn.Linear(16, 4))
    queries_and_keys, *rest = s.model.parameters()
    groups = [{"params": queries_and_keys, "lr": 0.025}, {"params": rest}]
    s.optimizer = lambda: torch.optim.Adam(groups, 3e-3)
    queries_and_keys.register_hook(lambda g: torch.cat([-queries_and_keys.detach()[:16], g[16:]]))


@fault("near_overflow", "0", range(20, 40))
def nearing_float16s_end(s):
    s.model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.Linear(32, 4))
    s.model[0].register_forward_hook(lambda m, x, y: (y * min(1.06**s.step, 8000)).half())
    s.model[1].register_forward_pre_hook(lambda m, x: x[0].float())


@fault("inputs_not_normalized")
def raw_inputs(s):
    s.batch = lambda: (lambda x, y: (60 * x + 128, y))(*batch())


@fault("corrupt_batch", step=101)
def one_bad_batch(s):
    s.batch = lambda: (lambda x, y: (x * (1000 if s.step == 101 else 1), y))(*batch())


@fault("repeated_batch")
def one_batch(s):
    only = batch()
    s.batch = lambda: only


@fault("no_progress")
def random_labels(s):
    s.batch = lambda: (batch()[0], batch()[1])


@fault("loss_spike", "2", 105)
def passing_error(s):
    s.model[2].register_forward_hook(lambda m, x, y: y * 4 if 100 <= s.step < 109 else None)
    s.batch = lambda: (lambda x, y: (x, y.roll(1) if 105 <= s.step < 109 else y))(*batch())


@fault("divergence", step=range(80, 95))
def ascent(s):
    s.loss = nn.CrossEntropyLoss()
    s.model.register_full_backward_pre_hook(lambda m, g: (-g[0],) if s.step >= 80 else None)


@fault("overfitting", step=range(30, 150))
def little_data(s):
    x, y = batch(100)
    y[:30], s.steps = y[:30].flip(0), 360
    s.batch = lambda: (x[rows := torch.randperm(100)[:32]], y[rows])


@fault("unexplained_change", "2", 91)
def overwritten(s):
    s.before = lambda: s.step == 91 and s.model[2].weight.mul_(4)


@fault("nonfinite", "2", 50)
def nan(s):
    s.model[2].register_forward_hook(lambda m, x, y: y.log() if s.step == 50 else None)


@HEALTHY.append
def plain(s):
    pass


@HEALTHY.append
def all_the_data_at_once(s):
    everything = batch(4096)
    s.batch, s.steps = lambda: everything, 60


@HEALTHY.append
def backbone_under_no_grad(s):
    backbone, head = mlp()[:4], nn.Linear(32, 4)
    s.model = nn.Sequential(backbone, head)
    s.model.forward = lambda x: head(torch.no_grad()(backbone)(x))
    s.rate = lambda step: 10


@HEALTHY.append
def unused_head(s):
    s.model[3].spare = nn.Linear(32, 4)
    s.model[3].register_forward_hook(lambda m, x, y: (m.spare(y), None)[1])


@HEALTHY.append
def moving_target(s):
    s.model[5], s.steps = nn.Linear(32, 1), 250
    s.loss = lambda output, y: F.mse_loss(output, torch.full_like(output, 1 + s.step // 50))


@HEALTHY.append
def first_update_overshoots(s):
    s.optimizer = lambda: torch.optim.RMSprop(s.model.parameters())


@HEALTHY.append
def attacked_after_training(s):
    def attack():
        x, y = batch()
        s.model.eval()
        for _ in range(200):
            F.cross_entropy(s.model(x.requires_grad_()), y).backward()
            x = x.detach() + 0.1 * x.grad.sign()

    s.after = attack


@HEALTHY.append
def batches_chosen_by_their_loss(s):
    s.before = lambda: [F.cross_entropy(s.model(x), y) for x, y in (batch() for _ in range(4))]
    s.loss = lambda *arguments: F.cross_entropy(*arguments)  # so that nothing is validated


@HEALTHY.append
def weights_clipped(s):
    s.before = lambda: [p.clamp_(-0.2, 0.2) for p in s.model.parameters()]


@HEALTHY.append
def warm_up_and_restarts(s):
    s.rate = lambda step: min((step + 1) / 20, 1 - step % 50 / 50)


@pytest.mark.parametrize("change", FAULTS, ids=lambda change: change.__name__)
def test_a_fault_is_one_finding_with_its_place_and_step(out_dir, change):
    (finding,), (kind, module, step) = train(out_dir, change), FAULTS[change]
    assert (finding.kind, finding.module) == (kind, module), finding
    assert finding.train_step in (step if isinstance(step, range) else [step]), finding
    assert finding.evidence["values"]


@pytest.mark.parametrize("change", HEALTHY, ids=lambda change: change.__name__)
def test_what_is_merely_unusual_is_no_finding(out_dir, change):
    assert train(out_dir, change) == []


RANKS = """
import os, sys, torch, tevent
from torch import distributed as dist, multiprocessing as mp, nn

def main(rank):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    for name in "replicas_differ", "odd_rank":
        torch.manual_seed(rank)
        ddp = nn.parallel.DistributedDataParallel(model := nn.Linear(16, 4))
        optimizer = torch.optim.Adam(model.parameters(), 0.03)
        with tevent.watch(model, out_dir=name, budget=None, include_workers="all"):
            for step in range(80):
                y = (x := torch.randn(32, 16))[:, :4].argmax(1)
                y = y.roll(1) if (name, rank) == ("odd_rank", 1) and step >= 40 else y
                called = model if name == "replicas_differ" and step >= 40 else ddp
                optimizer.zero_grad()
                nn.functional.cross_entropy(called(x), y).backward()
                optimizer.step()

if __name__ == "__main__":
    mp.spawn(main, nprocs=2)
"""


def test_ranks_are_compared_and_one_of_them_tells(run_python, tmp_path):
    (tmp_path / "ranks.py").write_text(RANKS)
    code = "import subprocess, sys; subprocess.run([sys.executable, 'ranks.py'], check=True)"
    errors = run_python(code, env={"GLOO_SOCKET_IFNAME": "lo"}).stderr
    assert errors.count("recording to") == errors.count("recording cost") == 2, errors
    for kind, step in ("replicas_differ", 41), ("odd_rank", 40):
        (finding,) = tevent.diagnose(tmp_path / kind)
        assert (finding.kind, finding.worker, finding.step) == (kind, "worker_1", step)
        assert errors.count(finding.message) == 1


def test_each_kind_is_tested_and_documented():
    tested = {kind for kind, *_ in FAULTS.values()} | {"replicas_differ", "odd_rank"}
    page = (ROOT / "docs/diagnosis.md").read_text()
    assert tested == set(KINDS) == {kind for kind in KINDS if f"| `{kind}` |" in page}
