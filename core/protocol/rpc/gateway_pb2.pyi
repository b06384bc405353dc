from collections.abc import Iterable as _Iterable
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar
from typing import Optional as _Optional
from typing import Union as _Union

from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from google.protobuf.internal import containers as _containers

DESCRIPTOR: _descriptor.FileDescriptor

class Nothing(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Identity(_message.Message):
    __slots__ = ("robot", "signing_key", "wrapping_key")
    ROBOT_FIELD_NUMBER: _ClassVar[int]
    SIGNING_KEY_FIELD_NUMBER: _ClassVar[int]
    WRAPPING_KEY_FIELD_NUMBER: _ClassVar[int]
    robot: str
    signing_key: bytes
    wrapping_key: bytes
    def __init__(
        self,
        robot: _Optional[str] = ...,
        signing_key: _Optional[bytes] = ...,
        wrapping_key: _Optional[bytes] = ...,
    ) -> None: ...

class EnrolRequest(_message.Message):
    __slots__ = ("identity", "signing_request")
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    SIGNING_REQUEST_FIELD_NUMBER: _ClassVar[int]
    identity: Identity
    signing_request: bytes
    def __init__(
        self,
        identity: _Optional[_Union[Identity, _Mapping]] = ...,
        signing_request: _Optional[bytes] = ...,
    ) -> None: ...

class EnrolReply(_message.Message):
    __slots__ = ("certificate", "enrolment", "hardware")
    ENROLMENT_FIELD_NUMBER: _ClassVar[int]
    CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    HARDWARE_FIELD_NUMBER: _ClassVar[int]
    enrolment: bytes
    certificate: bytes
    hardware: str
    def __init__(
        self,
        enrolment: _Optional[bytes] = ...,
        certificate: _Optional[bytes] = ...,
        hardware: _Optional[str] = ...,
    ) -> None: ...

class TlsCertificate(_message.Message):
    __slots__ = ("certificate",)
    CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    certificate: bytes
    def __init__(self, certificate: _Optional[bytes] = ...) -> None: ...

class CheckInRequest(_message.Message):
    __slots__ = ("budget_tenths", "epsilon_left", "folder", "hindrance", "protocol", "ready")
    READY_FIELD_NUMBER: _ClassVar[int]
    HINDRANCE_FIELD_NUMBER: _ClassVar[int]
    BUDGET_TENTHS_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    EPSILON_LEFT_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    ready: bool
    hindrance: str
    budget_tenths: int
    protocol: int
    epsilon_left: float
    folder: FolderReport
    def __init__(
        self,
        ready: _Optional[bool] = ...,
        hindrance: _Optional[str] = ...,
        budget_tenths: _Optional[int] = ...,
        protocol: _Optional[int] = ...,
        epsilon_left: _Optional[float] = ...,
        folder: _Optional[_Union[FolderReport, _Mapping]] = ...,
    ) -> None: ...

class FolderReport(_message.Message):
    __slots__ = ("charges", "erasures", "faults", "follows", "start")
    START_FIELD_NUMBER: _ClassVar[int]
    FOLLOWS_FIELD_NUMBER: _ClassVar[int]
    CHARGES_FIELD_NUMBER: _ClassVar[int]
    ERASURES_FIELD_NUMBER: _ClassVar[int]
    FAULTS_FIELD_NUMBER: _ClassVar[int]
    start: str
    follows: str
    charges: int
    erasures: _containers.RepeatedScalarFieldContainer[str]
    faults: _containers.RepeatedScalarFieldContainer[str]
    def __init__(
        self,
        start: _Optional[str] = ...,
        follows: _Optional[str] = ...,
        charges: _Optional[int] = ...,
        erasures: _Optional[_Iterable[str]] = ...,
        faults: _Optional[_Iterable[str]] = ...,
    ) -> None: ...

class Charges(_message.Message):
    __slots__ = ("count", "erasures", "start")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    ERASURES_FIELD_NUMBER: _ClassVar[int]
    count: int
    start: str
    erasures: _containers.RepeatedScalarFieldContainer[str]
    def __init__(
        self,
        count: _Optional[int] = ...,
        start: _Optional[str] = ...,
        erasures: _Optional[_Iterable[str]] = ...,
    ) -> None: ...

class Period(_message.Message):
    __slots__ = ("since", "until")
    SINCE_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    since: str
    until: str
    def __init__(self, since: _Optional[str] = ..., until: _Optional[str] = ...) -> None: ...

class ErasureOrder(_message.Message):
    __slots__ = ("clips", "ended", "id", "periods", "visits")
    ID_FIELD_NUMBER: _ClassVar[int]
    PERIODS_FIELD_NUMBER: _ClassVar[int]
    VISITS_FIELD_NUMBER: _ClassVar[int]
    CLIPS_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    id: str
    periods: _containers.RepeatedCompositeFieldContainer[Period]
    visits: _containers.RepeatedCompositeFieldContainer[Period]
    clips: _containers.RepeatedScalarFieldContainer[str]
    ended: str
    def __init__(
        self,
        id: _Optional[str] = ...,
        periods: _Optional[_Iterable[_Union[Period, _Mapping]]] = ...,
        visits: _Optional[_Iterable[_Union[Period, _Mapping]]] = ...,
        clips: _Optional[_Iterable[str]] = ...,
        ended: _Optional[str] = ...,
    ) -> None: ...

class Restraint(_message.Message):
    __slots__ = ("hold", "period")
    PERIOD_FIELD_NUMBER: _ClassVar[int]
    HOLD_FIELD_NUMBER: _ClassVar[int]
    period: Period
    hold: bool
    def __init__(
        self, period: _Optional[_Union[Period, _Mapping]] = ..., hold: _Optional[bool] = ...
    ) -> None: ...

class Orders(_message.Message):
    __slots__ = (
        "charges",
        "check_in_s",
        "consent",
        "consent_since",
        "copied",
        "directions",
        "dismissal",
        "erasures",
        "gaps",
        "grants",
        "hardware",
        "isolated",
        "release",
        "restraints",
        "restricted",
        "start_heard",
        "time",
        "train",
        "withdrawal_heard",
    )
    TIME_FIELD_NUMBER: _ClassVar[int]
    CHECK_IN_S_FIELD_NUMBER: _ClassVar[int]
    CONSENT_FIELD_NUMBER: _ClassVar[int]
    CONSENT_SINCE_FIELD_NUMBER: _ClassVar[int]
    ERASURES_FIELD_NUMBER: _ClassVar[int]
    RESTRAINTS_FIELD_NUMBER: _ClassVar[int]
    HARDWARE_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    TRAIN_FIELD_NUMBER: _ClassVar[int]
    ISOLATED_FIELD_NUMBER: _ClassVar[int]
    DISMISSAL_FIELD_NUMBER: _ClassVar[int]
    DIRECTIONS_FIELD_NUMBER: _ClassVar[int]
    GRANTS_FIELD_NUMBER: _ClassVar[int]
    RESTRICTED_FIELD_NUMBER: _ClassVar[int]
    WITHDRAWAL_HEARD_FIELD_NUMBER: _ClassVar[int]
    GAPS_FIELD_NUMBER: _ClassVar[int]
    START_HEARD_FIELD_NUMBER: _ClassVar[int]
    CHARGES_FIELD_NUMBER: _ClassVar[int]
    COPIED_FIELD_NUMBER: _ClassVar[int]
    time: str
    check_in_s: float
    consent: _containers.RepeatedScalarFieldContainer[str]
    consent_since: str
    erasures: _containers.RepeatedCompositeFieldContainer[ErasureOrder]
    restraints: _containers.RepeatedCompositeFieldContainer[Restraint]
    hardware: str
    release: int
    train: bool
    isolated: bool
    dismissal: str
    directions: int
    grants: _containers.RepeatedCompositeFieldContainer[Grant]
    restricted: bool
    withdrawal_heard: str
    gaps: _containers.RepeatedCompositeFieldContainer[Gap]
    start_heard: str
    charges: int
    copied: bool
    def __init__(
        self,
        time: _Optional[str] = ...,
        check_in_s: _Optional[float] = ...,
        consent: _Optional[_Iterable[str]] = ...,
        consent_since: _Optional[str] = ...,
        erasures: _Optional[_Iterable[_Union[ErasureOrder, _Mapping]]] = ...,
        restraints: _Optional[_Iterable[_Union[Restraint, _Mapping]]] = ...,
        hardware: _Optional[str] = ...,
        release: _Optional[int] = ...,
        train: _Optional[bool] = ...,
        isolated: _Optional[bool] = ...,
        dismissal: _Optional[str] = ...,
        directions: _Optional[int] = ...,
        grants: _Optional[_Iterable[_Union[Grant, _Mapping]]] = ...,
        restricted: _Optional[bool] = ...,
        withdrawal_heard: _Optional[str] = ...,
        gaps: _Optional[_Iterable[_Union[Gap, _Mapping]]] = ...,
        start_heard: _Optional[str] = ...,
        charges: _Optional[int] = ...,
        copied: _Optional[bool] = ...,
    ) -> None: ...

class ErasureReceipt(_message.Message):
    __slots__ = ("clips", "episodes", "erasure", "held", "signature")
    ERASURE_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    CLIPS_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    erasure: str
    signature: bytes
    clips: _containers.RepeatedScalarFieldContainer[str]
    held: bool
    episodes: int
    def __init__(
        self,
        erasure: _Optional[str] = ...,
        signature: _Optional[bytes] = ...,
        clips: _Optional[_Iterable[str]] = ...,
        held: _Optional[bool] = ...,
        episodes: _Optional[int] = ...,
    ) -> None: ...

class Grant(_message.Message):
    __slots__ = ("purpose", "until")
    PURPOSE_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    purpose: str
    until: str
    def __init__(self, purpose: _Optional[str] = ..., until: _Optional[str] = ...) -> None: ...

class Gap(_message.Message):
    __slots__ = ("purpose", "since", "until")
    PURPOSE_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    purpose: str
    since: str
    until: str
    def __init__(
        self,
        purpose: _Optional[str] = ...,
        since: _Optional[str] = ...,
        until: _Optional[str] = ...,
    ) -> None: ...

class Withdrawal(_message.Message):
    __slots__ = ("id", "purposes", "signature", "time")
    ID_FIELD_NUMBER: _ClassVar[int]
    PURPOSES_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    id: str
    purposes: _containers.RepeatedScalarFieldContainer[str]
    time: str
    signature: bytes
    def __init__(
        self,
        id: _Optional[str] = ...,
        purposes: _Optional[_Iterable[str]] = ...,
        time: _Optional[str] = ...,
        signature: _Optional[bytes] = ...,
    ) -> None: ...

class HealthReport(_message.Message):
    __slots__ = (
        "day",
        "energy_j",
        "episodes",
        "failures",
        "falls",
        "interventions",
        "policy_sha256",
        "shadow",
        "successes",
    )
    DAY_FIELD_NUMBER: _ClassVar[int]
    POLICY_SHA256_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    SUCCESSES_FIELD_NUMBER: _ClassVar[int]
    FALLS_FIELD_NUMBER: _ClassVar[int]
    INTERVENTIONS_FIELD_NUMBER: _ClassVar[int]
    ENERGY_J_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    SHADOW_FIELD_NUMBER: _ClassVar[int]
    day: str
    policy_sha256: str
    episodes: int
    successes: int
    falls: int
    interventions: int
    energy_j: float
    failures: _containers.RepeatedCompositeFieldContainer[Failure]
    shadow: Shadowing
    def __init__(
        self,
        day: _Optional[str] = ...,
        policy_sha256: _Optional[str] = ...,
        episodes: _Optional[int] = ...,
        successes: _Optional[int] = ...,
        falls: _Optional[int] = ...,
        interventions: _Optional[int] = ...,
        energy_j: _Optional[float] = ...,
        failures: _Optional[_Iterable[_Union[Failure, _Mapping]]] = ...,
        shadow: _Optional[_Union[Shadowing, _Mapping]] = ...,
    ) -> None: ...

class Failure(_message.Message):
    __slots__ = ("episodes", "kind")
    KIND_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    kind: str
    episodes: int
    def __init__(self, kind: _Optional[str] = ..., episodes: _Optional[int] = ...) -> None: ...

class Shadowing(_message.Message):
    __slots__ = ("agreed", "closer", "episodes", "faults", "further", "policy_sha256", "steps")
    POLICY_SHA256_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    AGREED_FIELD_NUMBER: _ClassVar[int]
    FAULTS_FIELD_NUMBER: _ClassVar[int]
    CLOSER_FIELD_NUMBER: _ClassVar[int]
    FURTHER_FIELD_NUMBER: _ClassVar[int]
    policy_sha256: str
    episodes: int
    steps: int
    agreed: int
    faults: int
    closer: int
    further: int
    def __init__(
        self,
        policy_sha256: _Optional[str] = ...,
        episodes: _Optional[int] = ...,
        steps: _Optional[int] = ...,
        agreed: _Optional[int] = ...,
        faults: _Optional[int] = ...,
        closer: _Optional[int] = ...,
        further: _Optional[int] = ...,
    ) -> None: ...

class Incident(_message.Message):
    __slots__ = ("day", "kind", "policy_sha256")
    DAY_FIELD_NUMBER: _ClassVar[int]
    POLICY_SHA256_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    day: str
    policy_sha256: str
    kind: str
    def __init__(
        self,
        day: _Optional[str] = ...,
        policy_sha256: _Optional[str] = ...,
        kind: _Optional[str] = ...,
    ) -> None: ...

class ClipChunk(_message.Message):
    __slots__ = ("data", "offset", "sha256", "size")
    SHA256_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    sha256: str
    size: int
    offset: int
    data: bytes
    def __init__(
        self,
        sha256: _Optional[str] = ...,
        size: _Optional[int] = ...,
        offset: _Optional[int] = ...,
        data: _Optional[bytes] = ...,
    ) -> None: ...

class UploadState(_message.Message):
    __slots__ = ("held",)
    HELD_FIELD_NUMBER: _ClassVar[int]
    held: int
    def __init__(self, held: _Optional[int] = ...) -> None: ...

class DownloadRequest(_message.Message):
    __slots__ = ("offset", "path")
    PATH_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    path: str
    offset: int
    def __init__(self, path: _Optional[str] = ..., offset: _Optional[int] = ...) -> None: ...

class FileChunk(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class FlowerRequest(_message.Message):
    __slots__ = ("body", "route", "signature", "timestamp")
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    TIMESTAMP_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    route: str
    body: bytes
    timestamp: str
    signature: bytes
    def __init__(
        self,
        route: _Optional[str] = ...,
        body: _Optional[bytes] = ...,
        timestamp: _Optional[str] = ...,
        signature: _Optional[bytes] = ...,
    ) -> None: ...

class FlowerReply(_message.Message):
    __slots__ = ("body",)
    BODY_FIELD_NUMBER: _ClassVar[int]
    body: bytes
    def __init__(self, body: _Optional[bytes] = ...) -> None: ...
