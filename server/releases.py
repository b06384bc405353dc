"""Make a validated policy a release: encrypt it, sign it, and assign it to robots."""

import os
from collections.abc import Collection
from pathlib import Path

from sqlalchemy import Connection, func, select

from covey.compliance.ledger import Ledger
from covey.core import bundle
from covey.core.bundle import Manifest
from covey.core.errors import RefusedError
from covey.core.files import write_atomically
from covey.core.identity import Certificate
from covey.core.runtime import PolicyRuntime
from covey.core.spend import Spend
from covey.server import tables
from covey.server.fleet import Fleet
from covey.server.judge import Stage
from covey.server.repository import Releases
from covey.simulation.verdicts import Validation


def create(
    fleet: Fleet, onnx: bytes, validation: Validation | None, *, override: str | None = None
) -> Manifest:
    """Past the first release, this very file must have passed its gates, or be overridden."""
    runtime = PolicyRuntime(onnx)
    if runtime.header.contract != fleet.contract:
        raise RefusedError("the policy's contract is not the fleet's")
    with fleet.transaction() as ledger:
        connection = ledger.connection
        parent = in_production(connection)
        passed = parent is None or (
            validation is not None
            and validation.passed
            and validation.candidate_sha256 == runtime.sha256
            and validation.current_sha256 == parent.policy_sha256
        )
        if not (passed or override):
            raise RefusedError("this policy has not passed its gates against the one in production")
        trained = select(tables.runs.c.privacy).filter_by(policy_sha256=runtime.sha256)
        privacy = connection.scalars(trained).first()
        manifest = Manifest(
            version=(connection.scalar(select(func.max(tables.releases.c.version))) or 0) + 1,
            parent=parent.version if parent else None,
            day=fleet.clock.now().date(),
            hardware=fleet.contract.hardware,
            policy_sha256=runtime.sha256,
            privacy=Spend.model_validate(privacy) if privacy else None,
            gated_by_clips=bool(parent and parent.gated_by_clips)
            or bool(validation and validation.used_clips),
            overridden=not passed,
        )
        key, fields = os.urandom(32), manifest.model_dump(mode="json")
        write_atomically(_key_file(fleet, manifest.version), key, private=True)
        results = validation.model_dump(mode="json") if validation else None
        row = {"version": manifest.version, "manifest": fields, "validation": results}
        connection.execute(tables.releases.insert(), row)
        ledger.append("release.signed", **fields, override=None if passed else override)
        Releases(fleet).add_bundle(bundle.seal(onnx, key), manifest)
    return manifest


def manifest_of(connection: Connection, version: int) -> Manifest:
    found = connection.scalar(select(tables.releases.c.manifest).filter_by(version=version))
    if found is None:
        raise RefusedError(f"there is no release {version}")
    return Manifest.model_validate(found)


def in_production(connection: Connection) -> Manifest | None:
    stages = tables.stages
    newest = select(stages.c.version).filter_by(stage=Stage.PRODUCTION).order_by(stages.c.id.desc())
    version = connection.scalars(newest).first()
    return manifest_of(connection, version) if version else None


def production_policy(fleet: Fleet) -> bytes:
    with fleet.transaction() as ledger:
        if (manifest := in_production(ledger.connection)) is None:
            raise RefusedError("no release is in production")
        sealed = Releases(fleet).bundle(manifest.version)
    return bundle.unseal(sealed, _key_file(fleet, manifest.version).read_bytes(), manifest)


def assign(fleet: Fleet, ledger: Ledger, robots: Collection[str], version: int) -> None:
    key, files = _key_file(fleet, version).read_bytes(), {}
    for row in ledger.connection.execute(select(tables.robots)).all():
        if row.name in robots and row.version != version:
            identity = Certificate.model_validate_json(row.certificate).identity
            assignment = bundle.assign(row.name, identity.wrapping_key, version, key)
            files[bundle.assignment_target(row.name)] = assignment.to_json()
            assigned = tables.robots.update().filter_by(name=row.name).values(version=version)
            ledger.connection.execute(assigned)
    Releases(fleet).add_assignments(files)


def _key_file(fleet: Fleet, version: int) -> Path:
    return fleet.path / "keys" / f"bundle-{version}.key"
