"""Clips that come from no robot, as input for benchmarks and tests of the server."""

from covey.client.clips import extract
from covey.client.events import EpisodeLog
from covey.client.settings import ClipSettings
from covey.core.data.clip import Clip
from covey.core.episode import Episode
from covey.core.events import Event
from covey.core.policy.contract import PolicyContract


def clip_of(episode: Episode, event: Event, contract: PolicyContract, limits: ClipSettings) -> Clip:
    """The clip of an event that is timed from the episode's start."""
    header, zero_s = episode.header, episode.header.started.timestamp()
    return extract.cut(
        EpisodeLog(episode, contract.control_hz, zero_s),
        event.model_copy(update={"onset_s": zero_s + event.onset_s}),
        contract,
        limits,
        arrived=header.day,
        place=header.place,
        policy_sha256=header.policy_sha256,
    )
