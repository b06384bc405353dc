"""A release's policy, as a plain ONNX file."""

from covey.core.runtime import PolicyRuntime
from covey.core.system.files import refuse_existing
from covey.core.values import Digest
from covey.server import releases
from covey.server.access.roles import Scope
from covey.server.api.caller import Caller
from covey.server.api.operation import CliCommand, Form, operation
from covey.server.api.operations.releases import ReleaseId
from covey.server.signing import catalogue


class ExportedPolicy(ReleaseId):
    policy_sha256: Digest
    standing: str  # how the release came to be signed
    scaled: bool  # it takes `clip(value - offset) * scale`, and not the raw values


def _what_it_takes(exported: ExportedPolicy) -> str:
    if exported.scaled:
        return "It takes observations with the contract's offsets, clips and scales applied"
    return "It takes raw observations"


@operation(
    "POST",
    "/releases/policy",
    Scope.TRAINING_WRITE,  # as for a release with its key
    command=CliCommand("policy export", _what_it_takes),
    form=Form(),
    gives_file=True,
)
def export_policy(caller: Caller, request: ReleaseId) -> ExportedPolicy:
    """Write a release's ONNX file, neither signed nor encrypted. The export enters the ledger."""
    fleet, name = caller.fleet, f"release-{request.version}.onnx"
    refuse_existing(caller.output(name))
    onnx = releases.policy(fleet, request.version)
    runtime = PolicyRuntime(onnx)
    with fleet.transaction() as ledger:
        # Outside Covey nothing would stop a revoked or half-signed policy from running.
        catalogue.require_approved(ledger.connection, request.version)
        manifest = catalogue.manifest_of(ledger.connection, request.version)
        ledger.append("policy.exported", version=request.version, policy_sha256=runtime.sha256)
        caller.write(name, onnx)
    return ExportedPolicy(
        version=request.version,
        policy_sha256=runtime.sha256,
        standing=manifest.standing,
        scaled=runtime.signature.scaled,
    )
