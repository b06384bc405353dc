"""A thousand robots enrol, check in and upload to one server, on SQLite. It has no peer.

Each has its own keys and its own open connection, and 64 call at once from this process. Each sends
three clips of two seconds. Halfway through, the gateway is killed. Then every clip that was
acknowledged is read back.
"""

import os
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar

import numpy as np

from benchmarks.deployment import CONTRACT, Deployment, episode
from benchmarks.sample_clips import clip_of
from covey.client.directory import Pass
from covey.client.settings import ClipSettings
from covey.client.uplink.remote import GatewayClient
from covey.core.events import Event
from covey.core.protocol import tls
from covey.core.protocol.gateway import CHECK_IN, UPLOAD_CLIP, CheckIn, ClipChunk
from covey.core.protocol.identity import Identity
from covey.core.protocol.token import Token
from covey.core.values import sha256
from covey.server.clips import data_engine, inventory

T = TypeVar("T")
CLIPS, AT_ONCE = 3, 64


def compare(*, quick: bool) -> dict[str, Any]:
    robots, seconds = 8 if quick else 1000, {}
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with Deployment() as deployment, ThreadPoolExecutor(AT_ONCE) as pool:

        def everyone(label: str, work: Callable[[int], T]) -> list[T]:
            print(label, file=sys.stderr)
            began = time.perf_counter()
            results = list(pool.map(work, range(robots)))
            seconds[label] = time.perf_counter() - began
            return results

        def upload(number: int) -> list[tuple[str, bytes]]:
            if number == robots // 2:
                next(
                    child
                    for child in server.children()
                    if "gateway" in " ".join(child.cmdline()[:4])
                ).kill()
            sent = [_clip(CLIPS * number + index) for index in range(CLIPS)]
            for clip in sent:
                _send(remotes[number], clip)
            return [(f"robot-{number}", clip) for clip in sent]

        fleet, server = deployment.start().fleet, deployment.server
        tokens = everyone("invite", deployment.invite)
        remotes = everyone("enrol", lambda number: _enrol(Token.read(tokens[number])))
        everyone("check_in", lambda number: remotes[number].call(CHECK_IN, CheckIn(ready=True)))
        memory = sum(process.memory_info().rss for process in (server, *server.children()))
        acknowledged = [pair for sent in everyone("upload", upload) for pair in sent]
        held = {(clip.robot, clip.sha256) for clip in data_engine.usable_clips(fleet)}
        whole = sum(
            (robot, sha256(clip)) in held
            and inventory.read(fleet, robot, sha256(clip)).to_bytes() == clip
            for robot, clip in acknowledged
        )
        return {
            "robots": robots,
            "acknowledged": len(acknowledged),
            "lost": len(acknowledged) - whole,
            "in_ledger": fleet.verify_ledger().kinds["clip.received"],
            "clip_bytes": int(np.mean([len(clip) for _, clip in acknowledged])),
            "seconds": seconds,
            "server_mb": memory / 1e6,
        }


def _enrol(token: Token) -> GatewayClient:
    identity = Identity(robot=token.robot, signing_key=os.urandom(32), wrapping_key=os.urandom(32))
    secret, invited = (
        tls.new_secret(),
        Pass(authority=token.authority, certificate=token.certificate),
    )
    with closing(GatewayClient(token.address, invited, token.secret)) as remote:
        certificate = remote.enrol(identity, secret).certificate
    return GatewayClient(
        token.address, Pass(authority=token.authority, certificate=certificate), secret
    )


def _clip(seed: int) -> bytes:
    fall = Event(kind="fall", priority="critical", start_s=1, end_s=1, onset_s=1)
    return clip_of(episode(seed, 100), fall, CONTRACT, ClipSettings()).to_bytes()


def _send(remote: GatewayClient, clip: bytes) -> None:
    """In two chunks, after asking where to begin."""
    question = ClipChunk(sha256=sha256(clip), size=len(clip))
    for _ in range(120):
        try:
            held = remote.call(UPLOAD_CLIP, question).held
            while held < len(clip):
                chunk = {"offset": held, "data": clip[held : held + len(clip) // 2 + 1]}
                held = remote.call(UPLOAD_CLIP, question.model_copy(update=chunk)).held
        except ConnectionError:
            time.sleep(1)
        else:
            return
    raise TimeoutError
