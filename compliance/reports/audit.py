"""Make a pack for an auditor. `compliance/reports/packs.py` checks one."""

from pathlib import Path

from covey.compliance.ledger.verification import VerifiedLedger
from covey.compliance.reports import packs, processing, request_log
from covey.compliance.reports.deployment import ReportSource
from covey.core.system.files import claim_folder, empty_folder, write_atomically
from covey.core.system.progress import Progress, silent
from covey.core.values import sha256

_GUIDE = """\
Audit pack of the fleet {fleet}, made on {day}

ledger.jsonl     Every leaf of the ledger. Bodies that are about a person are withheld.
key.txt          The Ed25519 public key that signs the ledger, in hexadecimal.
checkpoint.txt   The signed head of the ledger, as a C2SP checkpoint.
processing.html  The record of processing of GDPR Article 30. processing.json is the same.
requests.csv     Subjects' requests of the last 24 months, with no names and no free text.

To check it, with Covey installed and no network:

    covey report verify . --key KEY --checkpoint EARLIER

Get KEY from the controller by another way than this pack. Without it, the check shows only that
the pack agrees with its own key. EARLIER is a checkpoint.txt that you kept from an earlier audit,
and shows that the ledger has only grown since. Leave it out the first time, and keep this one.

Without Covey: the first line of ledger.jsonl has the checkpoint. The "leaf" strings of the other
lines, in order, are the leaves of an RFC 6962 tree with that root. A leaf's commitment is the
SHA-256 of the entry's salt (base64url) followed by its body. The body of the last entry of the
kind "{kind}" has the SHA-256 of each report and of this file.

The pack shows what the controller recorded. It does not show that nothing else was done.
"""


def write(fleet: ReportSource, folder: Path, progress: Progress = silent) -> VerifiedLedger:
    """Raises `RefusedError`, and leaves nothing, if the ledger or consent does not verify."""
    claim_folder(folder, create=False)
    fleet.verify_ledger(progress=progress)
    record = processing.record(fleet, personal=False)
    guide = _GUIDE.format(fleet=record.fleet, day=record.made, kind=packs.KIND)
    reports = {
        "README.txt": guide.encode(),
        "processing.html": processing.html(record).encode(),
        "processing.json": record.model_dump_json(indent=2).encode(),
        "requests.csv": request_log.as_csv(request_log.lines(fleet, personal=False)),
    }
    try:
        for name, data in reports.items():
            write_atomically(folder / name, data)
        with fleet.transaction() as ledger:
            ledger.append(packs.KIND, files={name: sha256(data) for name, data in reports.items()})
        verified = fleet.export_ledger(folder / packs.LEDGER, progress)
        write_atomically(folder / packs.KEY, f"{verified.key}\n".encode())
        write_atomically(folder / packs.CHECKPOINT, packs.checkpoint_of(folder).encode())
    except BaseException:
        empty_folder(folder)
        raise
    return verified
