"""The console's menu. A user starts on the first page in it that they may see."""

from typing import NamedTuple

from covey.server.access.roles import Scope


class Link(NamedTuple):
    group: str
    label: str
    path: str
    needs: Scope
    or_else: tuple[Scope, ...] = ()


_LINKS = (
    Link("Privacy", "Requests", "/requests", Scope.SUBJECTS_READ),
    Link("Privacy", "Subjects", "/subjects", Scope.SUBJECTS_READ),
    Link("Privacy", "Consent import", "/consent/import", Scope.SUBJECTS_WRITE),
    Link("Privacy", "Holds", "/holds", Scope.SUBJECTS_READ),
    Link("Privacy", "Ledger and reports", "/ledger", Scope.LEDGER_READ),
    Link("Learning", "Runs", "/runs", Scope.TRAINING_READ),
    Link("Learning", "Clips", "/clips", Scope.TRAINING_READ),
    Link("Learning", "Releases", "/releases", Scope.TRAINING_READ),
    Link("Learning", "Rollout", "/rollout", Scope.TRAINING_READ),
    Link("Fleet", "Robots", "/robots", Scope.ROBOTS_READ),
    Link(
        "Fleet", "Alerts", "/alerts", Scope.ROBOTS_READ, (Scope.SUBJECTS_READ, Scope.TRAINING_READ)
    ),
    Link("Fleet", "Users", "/users", Scope.USERS_WRITE),
)


def menu(scopes: frozenset[Scope]) -> list[Link]:
    return [link for link in _LINKS if scopes & {link.needs, *link.or_else}]
