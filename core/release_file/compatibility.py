"""Which robots can read a release. One with Covey 0.1.0 refuses any field that it does not know."""

from covey.core.policy.contract import PolicyContract
from covey.core.policy.signature import WHOLE_OBSERVATION
from covey.core.policy.spec import MlpSpec
from covey.core.runtime import INPUT, OUTPUT, PolicyRuntime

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


def is_lookalike(runtime: PolicyRuntime) -> bool:
    """Whether a controller that ignores signatures would run this file with no error, and wrongly.

    Such a controller feeds the raw observation to `INPUT`, and takes `OUTPUT` for the action.
    """
    signature = runtime.signature
    names = [tensor.name for tensor in signature.inputs]
    if names != [INPUT] or signature.state or signature.action != OUTPUT:
        return False
    contract, reads_all = runtime.header.contract, signature.reads == [WHOLE_OBSERVATION]
    is_shifted = contract.observation_offset.any() or (contract.observation_scale != 1).any()
    is_scaled = signature.scaled and (is_shifted or any(term.clip for term in contract.observation))
    needs_limit = runtime.header.signature and contract.action_limit  # a perceptron clips itself
    return bool(is_scaled or needs_limit or contract.choices or runtime.chunk > 1 or not reads_all)


def _has_only_first_fields(contract: PolicyContract) -> bool:
    fields = contract.model_dump()
    return (
        fields.keys() <= _CONTRACT
        and all(actuator.keys() <= _ACTUATOR for actuator in fields["actuators"])
        and all(term.keys() <= _TERM for term in fields["observation"])
        and all(isinstance(term.scale, float) and term.scale > 0 for term in contract.observation)
    )
