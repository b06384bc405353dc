"""Give a policy that was trained elsewhere the contract of the fleet that is to run it."""

from covey.core.model.onnx_file import action_range_of, with_action_range
from covey.core.onnx_import import for_contract
from covey.core.values import sha256
from covey.server import lineage
from covey.server.fleet import Fleet
from covey.server.public import datasets, ranges
from covey.server.public.lineage import record_use
from covey.server.signing import catalogue


def for_fleet(fleet: Fleet, onnx: bytes, name: object) -> bytes:
    """Turn a user's ONNX file into the file that the fleet validates, signs and runs.

    It may be any export as it is, the output of `covey policy import`, or a file that
    already has the fleet's contract. A raw export and its import give the same bytes, and they are
    the bytes that `adopt` makes. If the fleet has public episodes, it is given their action range
    unless it has one, so call this outside any transaction. Errors begin with `name`.
    """
    onnx, episodes = for_contract(fleet.contract, onnx, name), datasets.usable(fleet).train
    if not episodes or _is_known(fleet, sha256(onnx)) or action_range_of(onnx):
        return onnx
    clamped = with_action_range(onnx, ranges.action_range(fleet.contract, episodes))
    if clamped != onnx:
        with fleet.transaction() as ledger:
            record_use(ledger, sha256(clamped), [episode.id for episode in episodes], "guided")
    return clamped


def _is_known(fleet: Fleet, policy_sha256: str) -> bool:
    """Under a new hash, a release or a run's candidate would lose its lineage or its revocation."""
    with fleet.reading() as connection:
        run = lineage.run_of(connection, policy_sha256)
        return run is not None or catalogue.of_policy(connection, policy_sha256) is not None
