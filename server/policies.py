"""Trained policies in the object store, each by its hash and under a key from the vault."""

from contextlib import suppress

from covey.compliance.requests import records
from covey.core.errors import StorageError
from covey.core.values import sha256
from covey.server.fleet import Fleet
from covey.server.storage.vault import ErasedError

KEY = "fleet/policies"  # the migration makes it, so no two writers make it at once


def place_of(policy_sha256: str) -> str:
    return f"policies/{policy_sha256}.onnx"


def keep(fleet: Fleet, policy: bytes) -> None:
    fleet.store.put(place_of(sha256(policy)), fleet.vault.seal(KEY, policy))


def read(fleet: Fleet, policy_sha256: str) -> bytes:
    """Raises `FileNotFoundError` if there is none."""
    place = place_of(policy_sha256)
    policy = fleet.store.get(place)
    if sha256(policy) != policy_sha256:  # Covey 0.1.0 stored it in the clear
        with suppress(ErasedError, StorageError):
            policy = fleet.vault.unseal(KEY, policy)
        if sha256(policy) != policy_sha256:
            raise StorageError(f"{place}: damaged, or not this vault's; restore it from a backup")
    return policy


def seal_plain(fleet: Fleet) -> None:
    """Encrypt the policies that Covey 0.1.0 stored. Once that is done, it reads only one row."""
    with fleet.reading() as connection:
        if records.marked(connection, "policies sealed"):
            return
    for place in fleet.store.keys("policies"):
        with suppress(FileNotFoundError):
            policy = fleet.store.get(place)
            if place == place_of(sha256(policy)):
                keep(fleet, policy)
    with fleet.database.writing() as connection:
        records.mark(connection, "policies sealed", fleet.clock.now())
