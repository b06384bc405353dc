"""The process that trains. It lasts while the robot may train and a run wants it.

The service kills it when a condition ends. That is safe at any moment, because the budget is
charged before anything is computed. It runs the installed ClientApp, and none of the server's code.
"""

import sys
from datetime import timedelta
from pathlib import Path

from covey.core.system import processes, service_log


def _train(path: Path, ahead_s: float) -> None:
    processes.give_way()  # before any library makes a thread
    processes.die_with_parent()

    from covey.client.robot import Robot
    from covey.client.training.app import client_app
    from covey.client.uplink.remote import GatewayClient
    from covey.core.protocol.flower.node import SuperNode
    from covey.core.system.clock import SystemClock

    service_log.start("executor", private=True)
    robot = Robot(path, SystemClock())
    remote = GatewayClient.of(robot.directory)
    remote.ahead = timedelta(seconds=ahead_s)
    robot.server = remote
    app = client_app(lambda context, content: robot.answer(content))
    SuperNode(robot.door.relay(remote.relay), robot.directory.tls_key, app).run()


if __name__ == "__main__":
    _train(Path(sys.argv[1]), float(sys.argv[2]))
