"""Answer requests on the socket whose descriptor is the first argument.

Isaac Lab, Warp and USD all print, so standard output is only a log.
"""

import os
import shutil
import socket
import sys
import threading
import traceback
from importlib.metadata import version
from pathlib import Path

from . import wire

_PACKAGES = "isaaclab", "newton", "mujoco-warp", "warp-lang"


def main(descriptor: int, device: str, scratch: Path) -> None:
    threading.Thread(target=_end_with_parent, args=[scratch], daemon=True).start()
    stream = socket.socket(fileno=descriptor).makefile("rwb")
    sys.addaudithook(_refuse_network)
    scene = None
    while True:
        try:
            request, arrays = wire.receive(stream)
        except EOFError:
            _end(scratch)
            raise
        try:
            if request["do"] == "greet":
                wire.send(stream, {name: version(name) for name in _PACKAGES})
            elif request["do"] == "build":
                from .scene import Scene

                scene = Scene(request["layout"], request["slots"], device, scratch)
                wire.send(stream, {})
            else:
                assert scene is not None
                scene.tune(arrays)
                states = scene.run(arrays["state"], arrays["targets"], request["hold"])
                wire.send(stream, {}, states)
        except Exception as error:
            traceback.print_exc()
            wire.send(stream, {"error": f"{type(error).__name__}: {error}"})


def _refuse_network(event: str, _: object) -> None:
    """Isaac Lab's default assets are on NVIDIA's servers."""
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        raise PermissionError("Covey's Isaac Lab worker does not use the network")


def _end_with_parent(scratch: Path) -> None:
    """However the parent ends, its end of standard input closes."""
    os.read(sys.stdin.fileno(), 1)
    _end(scratch)


def _end(scratch: Path) -> None:
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
