"""Rank clips against each other. Nothing of it is stored, so an erased clip leaves no trace.

- A clip is a duplicate of the first that has its motion.
- A *kind of failure* is an event's kind, with the ground that it happened on.
- The score is half severity, a quarter novelty and a quarter spread, with a half more for a kind
  of failure that first appeared in the last week.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta

import numpy as np
from scipy.spatial import KDTree

from covey.core.values import Array
from covey.server.clips.findings import SAME_MOTION, ClipAnalysis, Tag

NEW_FOR = timedelta(days=7)
_SEVERITY = {"critical": 1.0, "high": 0.6, "normal": 0.4, "low": 0.1}
_AT_LEAST = {"failure": 1.0, "near-fall": 0.8}
_NEIGHBOURS = 3


@dataclass(frozen=True)
class ExaminedClip:
    site: str
    day: date
    finding: ClipAnalysis


@dataclass(frozen=True)
class Rank:
    tags: tuple[Tag, ...]
    duplicate_of: int | None = None
    severity: float = 0.0
    novelty: float = 0.0  # how far it lies from its nearest neighbours
    spread: float = 0.0  # the share of the sites with clips that had this kind of failure
    is_new: bool = False

    @property
    def score(self) -> float:
        return 0.5 * self.severity + 0.25 * (self.novelty + self.spread) + 0.5 * self.is_new


def rank(clips: Sequence[ExaminedClip], today: date) -> list[Rank]:
    """One for each clip. Give the oldest first."""
    first_of = duplicates([clip.finding for clip in clips])
    originals = {index: clip for index, clip in enumerate(clips) if index not in first_of}
    novelty = _novelty([original.finding for original in originals.values()]).tolist()
    by_kind, by_ground = defaultdict(list), defaultdict(list)
    for original in originals.values():
        by_kind[_kind(original.finding)].append(original)
        by_ground[original.finding.ground].append(original.day)
    sites = {kind: len({clip.site for clip in group}) for kind, group in by_kind.items()}
    all_sites = len({original.site for original in originals.values()})

    ranks = {index: Rank(clips[index].finding.tags, first) for index, first in first_of.items()}
    for (index, clip), distance in zip(originals.items(), novelty, strict=True):
        finding, kind = clip.finding, _kind(clip.finding)
        novel = finding.ground and clip.day < by_ground[finding.ground][0] + NEW_FOR
        floors = [_AT_LEAST.get(tag, 0) for tag in finding.tags]
        ranks[index] = Rank(
            tags=(*finding.tags, "novel-terrain") if novel else finding.tags,
            severity=max([_SEVERITY[finding.priority], *floors]),
            novelty=distance,
            spread=sites[kind] / all_sites,
            is_new=bool(finding.tags) and today < by_kind[kind][0].day + NEW_FOR,
        )
    return [ranks[index] for index in range(len(clips))]


def duplicates(findings: Sequence[ClipAnalysis]) -> dict[int, int]:
    """For each duplicate, the first of its motion. Flagged clips count as coming last."""
    order = sorted(range(len(findings)), key=lambda index: findings[index].flag is not None)
    owners = [index for index in order for _ in findings[index].fingerprints]
    if not owners:
        return {}
    prints = [fingerprint for index in order for fingerprint in findings[index].fingerprints]
    first_of: dict[int, int] = {}
    near = KDTree(prints).query_ball_point(prints, SAME_MOTION, p=np.inf)
    for index, rows in zip(owners, near, strict=True):
        if (first := owners[np.min(rows)]) != index:
            first_of.setdefault(index, first_of.get(first, first))
    return first_of


def _kind(finding: ClipAnalysis) -> tuple[str, tuple[str, ...], bool]:
    return finding.kind, finding.ground, finding.flag == "unmatched"


def _novelty(findings: Sequence[ClipAnalysis]) -> Array:
    """From 0 to 1. Each feature is measured in standard deviations of the fleet's clips."""
    names = sorted({name for finding in findings for name in finding.features})
    if len(findings) < 2 or not names:
        return np.ones(len(findings))
    points = np.array(
        [[finding.features.get(name, np.nan) for name in names] for finding in findings]
    )
    points = np.nan_to_num((points - np.nanmean(points, 0)) / (np.nanstd(points, 0) + 1e-9))
    others = list(range(2, min(_NEIGHBOURS + 1, len(points)) + 1))
    distance = np.mean(KDTree(points).query(points, others)[0], axis=1) / len(names) ** 0.5
    return np.asarray(distance / (1 + distance))
