"""Runs a rule over a stored run, in every way that must give one result."""

import numpy as np

import tevent
from tests.runs import every_step
from tevent.rules._driver import Driver
from tevent.rules._specs import rule_from


class Collecting(Driver):
    """Notes every firing, of which a ledger keeps only some. It neither stores nor logs."""

    def __init__(self, spec, trial):
        self.rule, self.found = rule_from(spec, trial), []
        self.rule._ledger.stores, self.rule._ledger.announce = False, lambda firing: None
        super().__init__(trial, [self.rule])

    def _record(self, rule, verdicts):
        super()._record(rule, verdicts)
        self.found += [firing for verdict in verdicts for firing in verdict.firings]


def _in_chunks(spec, trial, size):
    driver, steps = Collecting(spec, trial), trial.steps(show_incomplete_steps=True)
    for at in range(0, len(steps), size):
        driver.feed(steps[at : at + size])
    driver.finish()
    return driver.found, driver.rule.report


def firings(spec, trial):
    """Also checks that the verdicts and the report do not depend on how the steps are cut up."""
    whole, report = _in_chunks(spec, trial, 10**9)
    for size in (1, 7):
        found, same_report = _in_chunks(spec, trial, size)
        assert list(map(repr, found)) == list(map(repr, whole))
        assert same_report == report
    return whole


def steps_of(spec, trial):
    return sorted({firing.step for firing in firings(spec, trial)})


def recorded(out_dir, steps, **arguments):
    """A finished run. Each step is a dict of values by name, and may have a "mode"."""
    with every_step(out_dir, **arguments) as hook:
        record(hook, steps)
    return tevent.create_trial(out_dir)


def record(hook, steps):
    for values in steps:
        hook.set_mode(values.get("mode", tevent.modes.GLOBAL))
        hook.begin_step()
        for name, value in values.items():
            for one in value if isinstance(value, tuple) else [value] * (name != "mode"):
                if name.startswith("scalar/"):
                    hook.save_scalar(name.removeprefix("scalar/"), one)
                else:
                    hook.save_tensor(name, np.asarray(one))
    return hook


def losses(values, mode=tevent.modes.GLOBAL, name="scalar/loss"):
    return [{name: value, "mode": mode} for value in values]
