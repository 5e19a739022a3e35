"""Ten scalars a step, until the files are closed."""

from __future__ import annotations

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

import tevent
from benchmarks.harness import Settings, in_turn, scratch, seconds
from benchmarks.results import Report, verify

NAMES = [f"metric{index}" for index in range(10)]


def with_tevent(steps: int, out: str | None) -> float:
    with scratch(out) as folder:
        hook = tevent.Hook(folder)

        def work() -> None:
            for step in range(steps):
                hook.begin_step()
                for name in NAMES:
                    hook.save_scalar(name, step / 4)
            hook.close()

        time = seconds(work)
        _, values = tevent.create_trial(folder).tensor(f"scalar/{NAMES[-1]}").series()
        verify(values.tolist() == [step / 4 for step in range(steps)], "every scalar came back")
    return 1e6 * time / steps / len(NAMES)


def with_tensorboard(steps: int, out: str | None) -> float:
    with scratch(out) as folder:
        writer = SummaryWriter(folder)

        def work() -> None:
            for step in range(steps):
                for name in NAMES:
                    writer.add_scalar(name, step / 4, step)
            writer.close()

        time = seconds(work)
        events = EventAccumulator(folder).Reload().Scalars(NAMES[-1])
        verify(len(events) == steps, "TensorBoard stored every scalar")
    return 1e6 * time / steps / len(NAMES)


def run(settings: Settings) -> Report:
    contenders = {
        "tevent": lambda: with_tevent(settings.size(20_000, 5), settings.local_out),
        "TensorBoard's add_scalar": lambda: with_tensorboard(
            settings.size(500, 5), settings.local_out
        ),
    }
    report = Report()
    cost = report.figure("One scalar", "µs", in_turn(contenders, settings.size(7, 1)))
    report.target("times faster", cost["TensorBoard's add_scalar"] / cost["tevent"], at_least=30)
    return report
