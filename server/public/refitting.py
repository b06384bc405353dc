"""Fit a fresh policy to the public episodes that remain, as after an erasure."""

from pathlib import Path

from covey.core.errors import InputError, see
from covey.core.model.onnx_file import to_onnx
from covey.core.system.files import refuse_existing, write_atomically
from covey.core.values import Value, sha256
from covey.server.fleet import Fleet
from covey.server.public import datasets, lineage, ranges


class Refitted(Value):
    policy_sha256: str
    episodes: int


def refit(fleet: Fleet, out: Path) -> Refitted:
    """Fit a fresh perceptron to the public episodes, and write it into the new ONNX file `out`.

    It descends from no earlier policy; validate and release it as a file. Raises `InputError` if no
    public episode may be fitted to, or the fleet's contract has cameras or choices.

        refit(fleet, Path("fresh.onnx")).policy_sha256
    """
    from covey.strategies.first_policy import fit_first_policy  # which loads torch

    refuse_existing(out)
    if fleet.contract.cameras or fleet.contract.choices:
        raise InputError(
            "a fresh fit is a perceptron, which can neither see this fleet's cameras nor make its "
            "choices; train a policy without that data yourself, and validate its ONNX file"
        )
    episodes = datasets.usable(fleet).train
    if not episodes:
        raise InputError(
            "the fleet has no public episodes that may be fitted to", see("public add")
        )
    policy = fit_first_policy(fleet.contract, episodes)
    onnx = to_onnx(ranges.limited_to(policy, episodes))
    with fleet.transaction() as ledger:
        lineage.record_use(ledger, sha256(onnx), [episode.id for episode in episodes], "fitted")
    write_atomically(out, onnx)
    return Refitted(policy_sha256=sha256(onnx), episodes=len(episodes))
