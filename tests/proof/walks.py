"""Seeded walks through the machine's rules. Run `python -m tests.proof.walks FIRST_SEED COUNT`.

What Hypothesis draws changes with the constants in the source. A walk stays the same, and each of
its laps takes every rule, in a new order.
"""

import logging
import random
import sys
import traceback
from contextlib import contextmanager

import pytest

from tests.proof.machine import ACTS, Machine

_AGAIN = (  # the rules that keep a robot at work, and those that need a second turn
    *("record", "import_a_log", "sync", "grant", "train") * 2,
    *("image_or_put_back", "clone_or_change_machines", "hold_or_release", "enrol_again"),
)


@contextmanager
def started():
    """A machine that must be sound when it has come to rest."""
    machine = Machine()
    try:
        yield machine
        machine.check()
        machine.come_to_rest()
        machine.check()
    finally:
        machine.teardown()


def walk(seed, laps=1, share=1.0):
    """Gives the steps taken. With a `share` of the rules, their rarer orders come up sooner."""
    chance, steps = random.Random(seed), []
    names = [name for name in ACTS if chance.random() < share]
    names += [name for name in _AGAIN if name in names or _AGAIN.count(name) > 1]
    try:
        with started() as machine:
            for name in [name for _ in range(laps) for name in chance.sample(names, len(names))]:
                arguments = {key: chance.choice(values) for key, values in ACTS[name].items()}
                steps.append((name, arguments))
                getattr(machine, name)(**arguments)
                machine.check()
    except BaseException as error:
        error.add_note("\n".join(f"{name}(**{arguments})" for name, arguments in steps))
        raise
    return steps


def main(first, count):
    steps = failures = 0
    logging.disable(logging.WARNING)
    for seed in range(first, first + count):
        try:
            steps += len(walk(seed, laps=2, share=0.5))
        except (Exception, pytest.fail.Exception):
            failures += 1
            print(f"Seed {seed} fails:\n{traceback.format_exc(limit=-3)}", flush=True)
    print(f"{count - failures} of {count} walks passed, in {steps} steps: {dict(Machine.seen)}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
