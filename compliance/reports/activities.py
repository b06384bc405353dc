"""What each purpose means for a person's data, under this fleet's settings."""

from covey.compliance.reports.deployment import Deployment
from covey.core.protocol import declared
from covey.core.protocol.consent import Purpose
from covey.core.values import Value

BASIS = "consent: GDPR Article 6(1)(a)"
_ON_ROBOT = "on the robot, for logs.keep_days in its robot.toml"
_RECORDED = "motion and sensor readings", "operators' commands", "video", "sound", "place"


class Activity(Value):
    purpose: Purpose
    description: str
    data: tuple[str, ...]
    lawful_basis: str = BASIS
    leaves_the_robot: bool
    retention: str


def activities(deployment: Deployment) -> dict[Purpose, Activity]:
    """Describe each purpose. Its data are what the robot's exit lets leave under it."""
    clips, health = (
        f"{days} days on the server, or until consent ends, unless it is restricted or held"
        for days in (deployment.clips_days, deployment.health_days)
    )
    described = {
        Purpose.RECORD: ("Keep logs of the robot's work on the robot", _ON_ROBOT),
        Purpose.TRAIN: (
            "Improve the fleet's control policy from the robot's logs",
            "trained policies are kept; erasure does not undo training",
        ),
        Purpose.CLIPS: (
            "Study the seconds around a fall or another event, and simulate them",
            f"{clips}; policies that were refined on clips are kept",
        ),
        Purpose.TRANSCRIPTS: ("Add what was said to a clip", clips),
        Purpose.MONITORING: ("Judge a new policy by how robots do under it", health),
        Purpose.STATISTICS: (
            "Answer questions about the fleet from the robot's logs",
            "results for the whole fleet are kept; erasure does not undo them",
        ),
    }
    return {
        purpose: Activity(
            purpose=purpose,
            description=described[purpose][0],
            data=_RECORDED if purpose is Purpose.RECORD else declared.leaving(purpose),
            leaves_the_robot=bool(declared.leaving(purpose)),
            retention=described[purpose][1],
        )
        for purpose in Purpose
    }
