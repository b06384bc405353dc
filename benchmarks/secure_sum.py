"""The CPU time of all parties, and a robot's upload, for one secure sum with its key exchange.

SecAgg+ gets Covey's number of neighbours and its threshold. Nobody drops out. SecAgg+ has no noise,
so Covey's is timed apart.
"""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from flwr.app import Context, Message, RecordDict
from flwr.client import Client, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

from benchmarks.harness import grid_of, names, run_protocol
from benchmarks.processes import apart
from covey.client.training.app import client_app
from covey.core.protocol import wire
from covey.core.protocol.identity import Identity, certify
from covey.core.values import Array
from covey.lab.grid import node_id
from covey.privacy.dp.messages import SessionInvitation, SumRequest, fingerprint
from covey.privacy.dp.noise import grid_steps, noised, to_words
from covey.privacy.dp.plan import Plan
from covey.privacy.randomness import Keystream
from covey.privacy.secure_sum.graph import shape_for
from covey.privacy.secure_sum.member import Member
from covey.privacy.secure_sum.messages import SessionRoster, UnmaskRequest
from covey.server.training.cohort import Cohort
from covey.server.training.exchange import Steps
from covey.server.training.run_file import RunFile


def compare(*, quick: bool) -> dict[str, Any]:
    size, cases = 2000 if quick else 200_000, []
    for robots in (10,) if quick else (10, 100):
        shape = shape_for(_plan(robots))
        ours = apart(covey, robots, size)
        peer = apart(flower, robots, size, shape.neighbours + 1, shape.threshold)
        cases.append(
            {
                "robots": robots,
                "neighbours": shape.neighbours,
                "threshold": shape.threshold,
                "ours": ours,
                "peer": peer,
                "ratio": peer["cpu_s"] / ours["cpu_s"],
                "upload_share": ours["upload_bytes"] / peer["upload_bytes"],
            }
        )
    closest: Any = min(cases, key=lambda case: case["ratio"])  # type: ignore[arg-type,return-value]
    return {
        "ours": closest["ours"]["cpu_s"],
        "peer": closest["peer"]["cpu_s"],
        "unit": "CPU s",
        "ratio": closest["ratio"],
        "parameters": size,
        "cases": cases,
    }


class _Robots:
    """Delivers messages to nodes that keep their state, and counts what they send."""

    def __init__(self, app: ClientApp, robots: int) -> None:
        self._app, self._robots, self._uploaded = app, robots, 0
        self._contexts = {at: Context(1, at, {}, RecordDict(), {}) for at in names(robots).values()}

    def __call__(self, messages: Sequence[Message]) -> Iterator[Message]:
        for message in messages:
            # Flower's client changes the records that it is given, so each gets its own.
            records: Any = message.content.items()
            message.content = RecordDict(
                {name: type(record)(dict(record)) for name, record in records}
            )
            reply = self._app(message, self._contexts[message.metadata.dst_node_id])
            self._uploaded += wire.size(reply.content)
            yield reply

    def figures(self, began_s: float) -> dict[str, float]:
        return {
            "cpu_s": time.process_time() - began_s,
            "upload_bytes": self._uploaded / self._robots,
        }


def covey(robots: int, size: int) -> dict[str, float]:
    plan, vectors, fleet = _plan(robots), _vectors(robots, size), Ed25519PrivateKey.generate()
    shape, fleet_key, enrolled = shape_for(plan), fleet.public_key().public_bytes_raw(), {}
    for name, node in names(robots).items():
        key = Ed25519PrivateKey.generate()
        public = key.public_key().public_bytes_raw()
        identity = Identity(robot=name, signing_key=public, wrapping_key=public)
        enrolled[node] = certify(identity, fleet), key
    members: dict[int, Member] = {}
    dealers = tuple(sorted(names(robots)))

    def answer(context: Context, content: RecordDict) -> RecordDict:
        node, request = (
            context.node_id,
            wire.decode(content, (SessionInvitation, SessionRoster, SumRequest, UnmaskRequest)),
        )
        if isinstance(request, SessionInvitation):
            members[node] = Member(shape, fingerprint(request), *enrolled[node], fleet_key)
            return wire.encode(members[node].keys)
        if isinstance(request, SessionRoster):
            return wire.encode(members[node].deal(request))
        if isinstance(request, UnmaskRequest):
            return wire.encode(members[node].reveal(request, dealers))
        words = to_words(np.rint(vectors[node] * grid_steps(plan)))
        return wire.encode(members[node].mask(words, 0, dealers, fingerprint(request)))

    def protocol() -> Steps[None]:
        cohort = Cohort(plan, dealers, Keystream())
        yield from cohort.open(fleet_key, dict.fromkeys(dealers, 1))
        totals.append((yield from cohort.sum(SumRequest, size)).vector)

    totals: list[Array] = []
    nodes, began_s = _Robots(client_app(answer), robots), time.process_time()
    run_protocol(protocol(), nodes, robots)
    figures, began_s = nodes.figures(began_s), time.process_time()
    for vector in vectors.values():
        noised(vector, plan.robot_noise, plan, Keystream())
    figures["noise_cpu_s"] = time.process_time() - began_s
    return figures | {"max_error": _error(totals[0] / robots, vectors)}


def flower(robots: int, size: int, shares: int, threshold: int) -> dict[str, float]:
    vectors = _vectors(robots, size)

    class Robot(NumPyClient):
        def __init__(self, node: int) -> None:
            self.node = node

        def fit(self, parameters: Any, config: Any) -> Any:
            return [vectors[self.node]], 1, {}

    def client(context: Context) -> Client:
        return Robot(context.node_id).to_client()

    nodes = _Robots(ClientApp(client_fn=client, mods=[secaggplus_mod]), robots)
    first = ndarrays_to_parameters([np.zeros(size, np.float32)])
    strategy = FedAvg(fraction_evaluate=0, min_available_clients=robots, initial_parameters=first)
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), strategy=strategy)
    workflow = DefaultWorkflow(SecAggPlusWorkflow(shares, threshold, max_weight=1))
    grid, began_s = grid_of(nodes, robots), time.process_time()
    workflow(grid, context)
    figures = nodes.figures(began_s)
    (mean,) = context.state.array_records["parameters"].values()
    return figures | {"max_error": _error(np.frombuffer(mean.data[-8 * size :]), vectors)}


def _plan(robots: int) -> Plan:
    return RunFile(rounds=1, episodes=1).plan(robots)


def _vectors(robots: int, size: int) -> dict[int, Array]:
    rows = np.random.default_rng(0).standard_normal((robots, size), dtype=np.float32) / size**0.5
    return {node_id(at): row for at, row in enumerate(rows)}


def _error(mean: Array, vectors: dict[int, Array]) -> float:
    return float(np.abs(mean - np.mean(list(vectors.values()), axis=0)).max())
