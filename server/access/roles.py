"""What each role may do. A token has some of its holder's scopes."""

from collections.abc import Iterable
from enum import StrEnum


class Scope(StrEnum):
    SUBJECTS_READ = "subjects:read"
    SUBJECTS_WRITE = "subjects:write"
    LEDGER_READ = "ledger:read"
    TRAINING_READ = "training:read"
    TRAINING_WRITE = "training:write"
    ROLLOUT_WRITE = "rollout:write"
    CLIPS_VIEW = "clips:view"
    ROBOTS_READ = "robots:read"
    ROBOTS_WRITE = "robots:write"
    USERS_WRITE = "users:write"


class Role(StrEnum):
    OFFICER = "officer"
    ENGINEER = "engineer"
    OPERATOR = "operator"
    CLIP_VIEWER = "clip-viewer"


GRANTS = {
    Role.OFFICER: {Scope.SUBJECTS_READ, Scope.SUBJECTS_WRITE, Scope.LEDGER_READ},
    Role.ENGINEER: {Scope.TRAINING_READ, Scope.TRAINING_WRITE, Scope.ROLLOUT_WRITE},
    Role.OPERATOR: {Scope.ROBOTS_READ, Scope.ROBOTS_WRITE, Scope.USERS_WRITE},
    Role.CLIP_VIEWER: {Scope.CLIPS_VIEW},
}


def scopes_of(roles: Iterable[Role]) -> frozenset[Scope]:
    return frozenset(scope for role in roles for scope in GRANTS[role])
