"""What the console needs to start, and what it leaves behind."""

import ssl
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as pem

from covey.core.errors import InputError
from covey.core.protocol import tls
from covey.server import doctor
from covey.server.api.operation import API
from covey.server.settings.console import Console
from tests.server.console.test_learning import listening
from tests.support import World


@pytest.fixture
def certificate():
    """Its PEM, and its key."""
    key, now = tls.private_key(tls.new_secret()), datetime.now(UTC)
    name, day = x509.Name.from_rfc4514_string("CN=console"), timedelta(days=1)
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    return draft.sign(key, hashes.SHA256()).public_bytes(pem.Encoding.PEM), key


def written(key, passphrase=None):
    lock = pem.BestAvailableEncryption(passphrase) if passphrase else pem.NoEncryption()
    return key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, lock)


def test_a_certificate_that_cannot_serve_is_named_with_its_fault(tmp_path, certificate):
    (chain, key), file = certificate, tmp_path / "console.pem"
    other = tls.private_key(tls.new_secret())
    for text, fault in (
        (None, "No such file"),
        (chain, "not a PEM certificate whose private key is in it"),
        (chain + written(other), "not a PEM certificate whose private key is in it"),
        (chain + written(key, b"words"), "the key has a passphrase"),
    ):
        if text:
            file.write_bytes(text)
        with pytest.raises(InputError, match=f"console.pem: {fault}"):
            Console(certificate=Path(file.name)).check_certificate(tmp_path)
    fleet = World(tmp_path / "fleet", console=Console(certificate=file)).fleet
    assert any("has a passphrase" in str(check) for check in doctor.examine(fleet.path))


def test_the_key_may_lie_in_a_file_of_its_own(world, certificate):
    (world.fleet.path / "keys/console.pem").write_bytes(certificate[0])
    (world.fleet.path / "keys/console.key").write_bytes(written(certificate[1]))
    trust = ssl.create_default_context(cadata=certificate[0].decode())
    trust.check_hostname = False
    with listening(world.fleet, certificate="keys/console.pem", key="keys/console.key"):
        origin = world.fleet.settings.console.origin
        reply = httpx.get(f"{origin}/sign-in", verify=trust, trust_env=False)
    assert origin.startswith("https:") and "Secure" in reply.headers["set-cookie"]


def test_passing_files_lie_in_the_fleet_and_outlive_no_start_or_stop(world, site, monkeypatch):
    world.add_robot()
    officer, scratch = site.user("officer"), world.fleet.scratch
    monkeypatch.setattr(tempfile, "tempdir", str(world.fleet.path / "no such folder"))
    asked = {"subject": "owner-0", "kind": "portability", "verified": True}
    named = {"id": officer.post(f"{API}/requests", json=asked).json()["id"]}
    assert officer.post(f"{API}/requests/export", json=named).content.startswith(b"PK")
    sheet = {"file": ("mine.csv", "subject,train\nowner-0,yes\n")}
    assert officer.post(f"{API}/consent/import", files=sheet, data={"dry_run": True}).is_success
    assert not any(scratch.iterdir())
    (scratch / "cut-short.zip").touch()
    with listening(world.fleet):
        assert not any(scratch.iterdir())
        (scratch / "audit-pack.zip").touch()
    assert not any(scratch.iterdir())
