"""Sign and assign the toy robot's policies."""

from covey.core.values import sha256
from covey.server import releases
from covey.server.releases import assignments
from covey.simulation.evidence.verdicts import Gate, Validation
from tests.support import toy_policy


def verdict(onnx, **fields):
    """That it passed its gates against release 1."""
    hashes = {"candidate_sha256": sha256(onnx), "current_sha256": sha256(toy_policy())}
    return Validation(**hashes, gates=(Gate(name="only", passed=True, detail="secret"),), **fields)


def sign(world, scale=1, **options):
    return releases.create(world.fleet, toy_policy(scale), None, override="test", **options).version


def assign(world, robot, version=None, **options):
    version = version or sign(world)
    with world.fleet.transaction() as ledger:
        assignments.assign(world.fleet, ledger, [robot.name], version, **options)
    return version


def install(world, robot, version=None, **options):
    assign(world, robot, version, **options)
    world.sync([robot])


def holds(robot):
    """The versions in its active and its fallback slot."""
    index = robot.slots.index
    return tuple(manifest and manifest.version for manifest in (index.active, index.previous))
