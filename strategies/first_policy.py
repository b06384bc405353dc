"""Fit a first policy to a few demonstrations, in seconds.

It is a perceptron with one wide layer of random features, and a last layer from ridge regression.
Where the action is near the state, it gives the change from the state, so that the penalty draws it
towards holding position. Private training then has only the last layer to improve.
"""

from collections.abc import Sequence

import numpy as np

from covey.core.episode import ACTION, OBSERVATION, Episode
from covey.core.policy.contract import PolicyContract
from covey.core.policy.spec import MlpSpec, Policy
from covey.core.task import Examples
from covey.core.values import Array

_FEATURES = 256
_GAIN = 1.25  # the deviation of a feature's input, and of its bias
_LEAST_SPREAD = 0.7  # of its term's mean spread: a joint that stood still may move in the field
_STEPS = 500  # from one episode, at most
_FOLDS = 20
_CAUTION = 40  # a few episodes understate how much others differ, so their penalty is raised
_PENALTIES = np.logspace(-2, 4, 13)


def fit_first_policy(contract: PolicyContract, episodes: Sequence[Episode]) -> Policy:
    """Fit a policy that imitates these episodes. The same episodes give the same weights."""
    examples = [
        Examples(episode.channels[OBSERVATION], episode.channels[ACTION]).spread(_STEPS)
        for episode in episodes
    ]
    inputs = np.concatenate([part.inputs for part in examples], dtype=float)
    actions = np.concatenate([part.targets for part in examples], dtype=float)
    architecture, base_action = _architecture(contract, inputs, actions)
    weights = np.zeros(architecture.parameters, dtype=np.float32)
    (features, feature_bias), (head, head_bias) = architecture.split(weights)
    rng = np.random.default_rng(0)
    features[:] = rng.normal(0, _GAIN / np.sqrt(architecture.inputs), features.shape)
    feature_bias[:] = rng.normal(0, _GAIN, feature_bias.shape)

    def moments(part: Examples) -> Array:
        """[features + 1, features + 1 + outputs]: the features times themselves and the targets."""
        normalised = (part.inputs - np.array(architecture.input_offset)) * architecture.input_scale
        hidden = np.column_stack(
            [np.tanh(normalised @ features.T + feature_bias), np.ones(len(normalised))]
        )
        base = part.inputs[:, : architecture.outputs] if architecture.residual else base_action
        targets = (part.targets - base) / architecture.output_scale
        return np.asarray(hidden.T @ np.column_stack([hidden, targets]) / len(hidden))

    starts = range(min(len(examples), _FOLDS))
    folds = np.array([sum(map(moments, examples[start::_FOLDS])) for start in starts])
    solution = _ridge(folds, len(examples))
    head[:], head_bias[:] = solution[:-1].T, solution[-1] + base_action / architecture.output_scale
    return Policy(contract, architecture, weights)


def _architecture(contract: PolicyContract, inputs: Array, actions: Array) -> tuple[MlpSpec, Array]:
    """Also gives the action that the last layer starts from: zero if the state is added."""
    spread, outputs = inputs.std(axis=0), actions.shape[1]
    for term in contract.observation:
        term_spread = spread[contract.columns(term.name)]
        np.maximum(
            term_spread, _LEAST_SPREAD * _root_mean_square(term_spread) or 1.0, out=term_spread
        )
    base_action = actions.mean(axis=0)
    size, residual = _root_mean_square(actions - base_action), False
    if outputs <= inputs.shape[1]:
        change = _root_mean_square(actions - inputs[:, :outputs])
        if change < size:
            size, residual, base_action = change, True, np.zeros(outputs)
    architecture = MlpSpec(
        input_offset=tuple(inputs.mean(axis=0)),
        input_scale=tuple(1 / spread),
        hidden=(_FEATURES,),
        outputs=outputs,
        output_scale=size or 1.0,
        residual=residual,
        activation="tanh",
    )
    return architecture, base_action


def _ridge(folds: Array, episodes: int) -> Array:
    """The penalty is the one that does best on the folds that were left out of the fit.

    A lone episode cannot show what generalises, so it gets a heavy one.
    """
    width, total = folds.shape[1], folds.sum(axis=0)
    penalties = _PENALTIES * np.trace(total[:, :width]) / width / episodes
    if len(folds) == 1:
        return _solutions(total, penalties[-3:])[0]
    losses = np.zeros(len(penalties))
    for fold in folds:
        for index, solution in enumerate(_solutions(total - fold, penalties)):
            fitted = fold[:, :width] @ solution - 2 * fold[:, width:]
            losses[index] += np.sum(solution * fitted)
    return _solutions(total, penalties[[losses.argmin()]] * (1 + _CAUTION / episodes**2))[0]


def _solutions(moments: Array, penalties: Array) -> list[Array]:
    width = len(moments)
    values, vectors = np.linalg.eigh(moments[:, :width])
    rotated = vectors.T @ moments[:, width:]
    return [vectors @ (rotated / (values + penalty)[:, None]) for penalty in penalties]


def _root_mean_square(values: Array) -> float:
    return float(np.sqrt(np.square(values).mean()))
