"""What each purpose means for a person's data, under this fleet's settings."""

from covey.core.consent import Purpose
from covey.core.values import Value
from covey.server.settings import Settings

BASIS = "consent: GDPR Article 6(1)(a)"
_ON_ROBOT = "on the robot, for logs.keep_days in its robot.toml"


class Activity(Value):
    purpose: Purpose
    description: str
    data: tuple[str, ...]
    lawful_basis: str = BASIS
    leaves_the_robot: bool
    retention: str


def activities(settings: Settings) -> dict[Purpose, Activity]:
    clips, health = (
        f"{days} days on the server, or until consent ends, unless it is restricted or held"
        for days in (settings.retention.clips_days, settings.retention.health_days)
    )
    found = (
        Activity(
            purpose=Purpose.RECORD,
            description="Keep logs of the robot's work on the robot",
            data=("motion and sensor readings", "operators' commands", "video", "sound", "place"),
            leaves_the_robot=False,
            retention=_ON_ROBOT,
        ),
        Activity(
            purpose=Purpose.TRAIN,
            description="Improve the fleet's control policy from the robot's logs",
            data=("model updates computed on the robot", "the rounds that the robot took part in"),
            leaves_the_robot=True,
            retention="trained policies are kept; erasure does not undo training",
        ),
        Activity(
            purpose=Purpose.CLIPS,
            description="Study the seconds around a fall or another event, and simulate them",
            data=("motion and sensor readings", "redacted video", "the day", "a coarse place"),
            leaves_the_robot=True,
            retention=f"{clips}; policies that were refined on clips are kept",
        ),
        Activity(
            purpose=Purpose.TRANSCRIPTS,
            description="Add what was said to a clip",
            data=("redacted transcripts of speech",),
            leaves_the_robot=True,
            retention=clips,
        ),
        Activity(
            purpose=Purpose.MONITORING,
            description="Judge a new policy by how robots do under it",
            data=("daily counts of episodes, successes and falls", "reasons for not training"),
            leaves_the_robot=True,
            retention=health,
        ),
        Activity(
            purpose=Purpose.STATISTICS,
            description="Answer questions about the fleet from the robot's logs",
            data=(
                "noised sums computed on the robot",
                "the rounds that the robot took part in",
            ),
            leaves_the_robot=True,
            retention="results for the whole fleet are kept; erasure does not undo them",
        ),
    )
    return {each.purpose: each for each in found}
