"""Everything that may leave a robot, field by field, with the consent that it needs.

The robot's exit (`client.door`) enforces this table. Consent receipts, the record of processing and
the threat model are generated from it, so they cannot say less than what leaves.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from covey.core.protocol.consent import JOB_PURPOSES, Purpose

_MONITORING, _CLIPS = frozenset({Purpose.MONITORING}), frozenset({Purpose.CLIPS})
_TRANSCRIPTS = frozenset({Purpose.TRANSCRIPTS})
_NO_CONSENT: frozenset[Purpose] = frozenset()


@dataclass(frozen=True)
class DeclaredField:
    """Some fields of a message, and what they tell, in words for the person whom they concern."""

    fields: str  # separated by spaces; a nested one is written `outer.inner`
    text: str
    needs: frozenset[Purpose] = _NO_CONSENT  # one of these, besides what the message needs


class DeclaredMessage:
    """A kind of message. Where it needs `train` or `statistics`, its job's purpose says which."""

    def __init__(
        self,
        needs: frozenset[Purpose],  # one of these
        protection: str,
        *items: DeclaredField,
        routine: bool = False,  # an exact repeat is logged only once an hour
        log_content: bool = True,  # of a call; otherwise the log has only its kind and size
    ) -> None:
        self.needs, self.protection, self.items = needs, protection, items
        self.routine, self.log_content = routine, log_content

    def fields(self) -> set[str]:
        return {name for item in self.items for name in item.fields.split()}

    def allowed_fields(self, consent: Collection[Purpose]) -> set[str]:
        """The message's own fields that may be filled in under this consent."""
        return {
            name.partition(".")[0]
            for item in self.items
            if not item.needs or not item.needs.isdisjoint(consent)
            for name in item.fields.split()
        }


_EXACT = "Exact, and outside the epsilon"
_SECURE_SUM = "Made at random, without any log"
_UPDATE = "sums computed from the robot's logs: model updates with losses and counts, or statistics"
_CHARGES = "how many of a job's sums the robot has answered, with or without logs"

# By wire name, or by the `logged_as` of a call. The robot's log stores the same names.
MESSAGES: dict[str, DeclaredMessage] = {
    "Identity": DeclaredMessage(
        _NO_CONSENT,
        "None",
        DeclaredField(
            "robot signing_key wrapping_key signing_request", "the robot's name and public keys"
        ),
    ),
    "Renewal": DeclaredMessage(
        _NO_CONSENT,
        "None",
        DeclaredField("", "that the robot renews its certificate"),
        log_content=False,
        routine=True,
    ),
    "CheckIn": DeclaredMessage(
        _NO_CONSENT,
        _EXACT,
        DeclaredField("", "that the robot is online, and its network address"),
        DeclaredField("protocol", "the protocol number of the robot's software"),
        DeclaredField("ready", "whether the robot is ready for a job, which shows when it charges"),
        DeclaredField("folder.start folder.follows", "when the robot's service has started again"),
        DeclaredField("folder.charges", _CHARGES),
        DeclaredField("folder.erasures", "which erasures the robot has carried out"),
        DeclaredField(
            "folder.faults",
            "which of Covey's own files were damaged or put back from a copy, and whether the "
            "ledger was rewritten",
        ),
        DeclaredField("hindrance", "why the robot is not ready", _MONITORING),
        DeclaredField(
            "budget_tenths", "the tenths of its privacy budget that are left", _MONITORING
        ),
        DeclaredField(
            "epsilon_left", "the most epsilon that an episode can still pay", _MONITORING
        ),
        routine=True,
    ),
    "Download": DeclaredMessage(
        _NO_CONSENT,
        "None",
        DeclaredField("path offset", "which releases and ledger proofs the robot fetches"),
        routine=True,
    ),
    "Withdrawal": DeclaredMessage(
        _NO_CONSENT,
        "None",
        DeclaredField(
            "id purposes time signature", "which consent was withdrawn on the robot, and when"
        ),
    ),
    "ErasureReceipt": DeclaredMessage(
        _NO_CONSENT,
        _EXACT,
        DeclaredField(
            "erasure signature held", "that the robot has erased its logs, or holds them"
        ),
        DeclaredField("episodes", "how many episodes an erasure removed"),
        DeclaredField("clips", "which of the robot's clips may overlap a visitor's erasure"),
        log_content=False,
    ),
    "HealthReport": DeclaredMessage(
        _MONITORING,
        _EXACT,
        DeclaredField(
            "day policy_sha256 episodes successes falls",
            "daily counts of episodes, successes and falls under each policy",
        ),
        DeclaredField("interventions", "daily counts of an operator's interventions"),
        DeclaredField("failures.kind failures.episodes", "daily counts of each kind of failure"),
        DeclaredField("energy_j", "the mean energy of a day's episodes"),
        DeclaredField(
            "shadow.policy_sha256 shadow.episodes shadow.steps shadow.agreed shadow.faults "
            "shadow.closer shadow.further",
            "daily shadow statistics: how often a second policy agreed with the running one, "
            "failed, or was nearer to the operator",
        ),
    ),
    "Incident": DeclaredMessage(
        _MONITORING,
        _EXACT,
        DeclaredField(
            "day policy_sha256 kind",
            "safety incidents and reverted releases, sent as they happen",
        ),
    ),
    "ClipOffer": DeclaredMessage(
        _CLIPS, "None", DeclaredField("sha256 size", "the hash and size of a clip"), routine=True
    ),
    "Clip": DeclaredMessage(
        _CLIPS,
        "Redacted, and outside the epsilon",
        DeclaredField(
            "format kind priority also event_s event_row policy_sha256",
            "the kind of event that a clip shows, and the policy that was running",
        ),
        DeclaredField("day dated", "the day"),
        DeclaredField("region", "a coarse place"),
        DeclaredField(
            "channels telemetry",
            "motion and sensor readings, the policy's actions and an operator's commands",
        ),
        DeclaredField("videos video_start_s", "redacted video"),
        DeclaredField(
            "terrain terrain_cell_m terrain_s", "terrain maps of the ground near the robot"
        ),
        DeclaredField(
            "lines.time_s lines.source lines.text",
            "the redacted text of commands and markers",
        ),
        DeclaredField("lines.text", "redacted transcripts of speech", _TRANSCRIPTS),
        DeclaredField(
            "redaction.video redaction.layers redaction.models", "how a clip was redacted"
        ),
    ),
    "Polling": DeclaredMessage(
        JOB_PURPOSES,
        "None",
        DeclaredField(
            "route body timestamp signature", "when the robot is waiting for a job's messages"
        ),
        routine=True,
    ),
    "Charges": DeclaredMessage(
        JOB_PURPOSES, "None", DeclaredField("count start erasures", _CHARGES), routine=True
    ),
    "Ready": DeclaredMessage(
        JOB_PURPOSES, "None", DeclaredField("", "the readiness probes that the robot answered")
    ),
    "Accepted": DeclaredMessage(
        JOB_PURPOSES, "None", DeclaredField("", "the runs and rounds that the robot took part in")
    ),
    "MissingFiles": DeclaredMessage(
        JOB_PURPOSES, _EXACT, DeclaredField("files", "which of a job's policies the robot lacks")
    ),
    "Declined": DeclaredMessage(
        _NO_CONSENT,
        _EXACT,
        DeclaredField("", "that the robot declines a job"),
        DeclaredField("reason", "why the robot declines a job", _MONITORING),
    ),
    "Keys": DeclaredMessage(
        JOB_PURPOSES,
        _SECURE_SUM,
        DeclaredField(
            "certificate.identity.robot certificate.identity.signing_key "
            "certificate.identity.wrapping_key certificate.signature keys signature",
            "the robot's name and keys for a secure sum, which its cohort also gets",
        ),
    ),
    "Boxes": DeclaredMessage(
        JOB_PURPOSES,
        _SECURE_SUM,
        DeclaredField("boxes", "encrypted shares of a secure sum's masks"),
    ),
    "Revealed": DeclaredMessage(
        JOB_PURPOSES, _SECURE_SUM, DeclaredField("shares", "the shares that unmask a secure sum")
    ),
    "Masked": DeclaredMessage(
        JOB_PURPOSES, "Differential privacy, under a secure sum", DeclaredField("words", _UPDATE)
    ),
    "Contribution": DeclaredMessage(
        JOB_PURPOSES,
        "Differential privacy in `local` mode. The server sees it without noise in `central` "
        "mode, and in a run without privacy",
        DeclaredField("values", _UPDATE),
    ),
}


def items() -> Iterator[tuple[str, DeclaredField, frozenset[Purpose]]]:
    """Every item, with the name of its message and the purposes that each let it leave."""
    for name, message in MESSAGES.items():
        for item in message.items:
            yield name, item, item.needs or message.needs


def leaving(purpose: Purpose | None) -> tuple[str, ...]:
    """What consent to a purpose lets leave a robot. With None, what leaves without consent."""
    if purpose is None:
        texts = [item.text for _, item, needs in items() if not needs]
    else:
        texts = [item.text for _, item, needs in items() if purpose in needs]
    return tuple(dict.fromkeys(texts))
