"""Which robots can read a release. One with Covey 0.1.0 refuses any field that it does not know."""

from covey.core.policy.contract import PolicyContract
from covey.core.policy.spec import MlpSpec
from covey.core.runtime import PolicyRuntime

FIRST_PROTOCOL = 1
GRAPH_PROTOCOL = 2  # the oldest that runs any graph, and knows all of today's contract

# What the first protocol knows. A newer field is not written while it is unused.
_CONTRACT = {"hardware", "control_hz", "observation", "actuators", "action_limit"}
_CONTRACT |= {"episode_steps", "fall_limits", "clip_channels", "action_source"}
_TERM = {"name", "offset", "scale", "source"}
_ACTUATOR = {"name", "offset", "scale"}


def protocol_needed(runtime: PolicyRuntime, contract: PolicyContract) -> int:
    """The oldest protocol whose robots can run this policy, with `contract` in its manifest."""
    header = runtime.header
    is_perceptron = isinstance(header.architecture, MlpSpec) and header.signature is None
    is_known = _has_only_first_fields(contract) and _has_only_first_fields(header.contract)
    if header.format == 1 and is_perceptron and is_known and runtime.chunk == 1:
        return FIRST_PROTOCOL
    return GRAPH_PROTOCOL


def _has_only_first_fields(contract: PolicyContract) -> bool:
    fields = contract.model_dump()
    return (
        fields.keys() <= _CONTRACT
        and all(actuator.keys() <= _ACTUATOR for actuator in fields["actuators"])
        and all(term.keys() <= _TERM for term in fields["observation"])
        and all(isinstance(term.scale, float) and term.scale > 0 for term in contract.observation)
    )
