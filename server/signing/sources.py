"""Release a policy that is named by its run, or by its file."""

import re
from pathlib import Path

from covey.core.errors import InputError
from covey.core.policy.manifest import Manifest
from covey.core.release_file.bundle import MAX_POLICY_BYTES
from covey.core.values import sha256
from covey.server import candidates, dossiers, releases, runs
from covey.server.fleet import Fleet
from covey.server.fleet_policy import for_fleet
from covey.server.robots.selection import EVERYONE
from covey.server.signing.keys import Keyring


def release(
    fleet: Fleet,
    source: str,
    *,
    override: str | None = None,
    shadow_only: bool = False,
    keys: Keyring | None = None,
) -> Manifest:
    """Asking again changes nothing, unless its release was revoked or production has moved on."""
    if re.fullmatch(r"[0-9]{1,9}", source):
        if not shadow_only:
            return candidates.release(fleet, int(source), override=override, keys=keys)
        run = runs.find(fleet, int(source))
        onnx, selection = runs.candidate(fleet, run), run.selection
    else:
        with Path(source).open("rb") as file:
            onnx, selection = file.read(MAX_POLICY_BYTES + 1), EVERYONE
    if len(onnx) > MAX_POLICY_BYTES:
        raise InputError(f"{source}: larger than {MAX_POLICY_BYTES:,} bytes")
    onnx = for_fleet(fleet, onnx, source)
    digest = sha256(onnx)
    with fleet.reading() as connection:
        known = releases.reusable(connection, digest, selection, shadow_only=shadow_only)
        validation = dossiers.latest(connection, digest, selection)
    return known or releases.create(
        fleet,
        onnx,
        validation,
        selection=selection,
        override=override,
        shadow_only=shadow_only,
        keys=keys,
    )
