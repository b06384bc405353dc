"""What write_stored.py runs on the release's code, and test_stored.py on today's."""

import json
from dataclasses import replace

import numpy as np
from typer.testing import CliRunner

from covey.cli.main import app
from covey.client.control import Controller
from covey.core.episode import ACTION, OPERATOR, PROPOSED
from covey.core.values import sha256
from tests import support

FIRST_POLICY = 0.7  # of the right action


def covey(command):
    done = CliRunner().invoke(app, [*command.split(), "--json"], catch_exceptions=False)
    assert done.exit_code == 0, f"{command}: {done.output}"
    return json.loads(done.stdout)


def work(world, count):
    """An operator takes over for the last fifth of each episode, and does the right thing."""
    now = world.clock.now()
    for index, robot in enumerate(world.robots):
        policy = robot.slots.active.policy_sha256
        for number in range(count):
            seed = [int(now.timestamp()), index, number]
            made = support.episode(seed, takeover=slice(40, None), started=now, policy=policy)
            right = made.channels[ACTION]
            done = np.where(made.channels[OPERATOR], right, FIRST_POLICY * right)
            channels = dict(made.channels) | {ACTION: done, PROPOSED: FIRST_POLICY * right}
            robot.episodes.record(replace(made, channels=channels))


def digests(channels):
    return {name: sha256(values.tobytes()) for name, values in channels.items()}


def describe_robot(robot):
    controller = Controller(robot.directory.path)
    return {
        "episodes": {log.id: digests(log.read().channels) for log in robot.episodes.logs()},
        "spent": robot.session.budget.account().episodes,
        "release": controller.begin_episode().version,
        "action": controller(np.ones(3, np.float32)).tolist(),
    }
