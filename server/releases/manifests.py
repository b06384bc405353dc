"""Gather what a release's manifest says."""

from sqlalchemy import Connection

from covey.core.policy.manifest import Evidence, Manifest, Range, Total
from covey.server import lineage
from covey.simulation.evidence.verdicts import Validation, pooled


def ancestry(
    connection: Connection, policy_sha256: str, parent: Manifest | None
) -> dict[str, object]:
    """A file from outside is taken to descend from the release that it replaces."""
    run_id = lineage.run_of(connection, policy_sha256)
    if parent and not run_id and policy_sha256 not in lineage.fitted_policies(connection):
        policy_sha256 = parent.policy_sha256
    ancestors = lineage.of(connection, policy_sha256)
    spent = [ancestor.privacy for ancestor in ancestors.federated]
    own = None
    if run_id and spent and spent[0]:  # a run without privacy stays among the ancestors
        own = spent.pop(0)
    return {
        "privacy": own,
        "ancestors_privacy": spent,
        "refined_by_clips": ancestors.refined_by_clips,
    }


def findings(validation: Validation | None, parent: Manifest | None) -> dict[str, object]:
    """Verdicts and totals only: a scenario's name, or a gate's detail, could point to a home."""
    gated = bool(parent and parent.gated_by_clips) or bool(validation and validation.used_clips)
    if validation is None:
        return {"gated_by_clips": gated}
    groups = dict.fromkeys(comparison.group for comparison in validation.comparisons)
    totals = (pooled(validation.comparisons, group) for group in groups)
    evidence = Evidence(
        basis=validation.basis,
        gates={gate.name: gate.passed for gate in validation.gates},
        totals=tuple(Total.model_validate(total, from_attributes=True) for total in totals),
        commitment=validation.commitment,
        fleet=validation.fleet,
    )
    certified = validation.certified and Range(**dict(validation.certified))
    return {"gated_by_clips": gated, "evidence": evidence, "certified": certified}
