"""K-FAC factors (Martens and Grosse 2015) of a policy on public observations, without labels.

A dense layer's two factors are the second moments of its inputs and of its errors. Any other
tensor's come from its gradients G: under a curvature A x B, G'G has a mean in proportion to A, and
GG' to B.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from covey.core.model.blocks import Block, blocks_of, layered_module
from covey.core.model.graph.module import GraphModule
from covey.core.model.trainable import model_for
from covey.core.model.whitening import (
    CompactFactor,
    Factor,
    MatrixFactor,
    Whitening,
    plain_coordinates,
)
from covey.core.policy.spec import GraphSpec, MlpSpec, ModelSpec
from covey.core.values import Array
from covey.strategies.probing import Probe, probes, sampled_outputs

USUAL_DRIFT = 0.0035  # the deviation that a whole run's noise leaves in each coordinate
_JITTER = 0.7  # standard deviations, on half the samples: the field is wider than the public data
_DAMPING = 0.3  # of the mean eigenvalue
_GRADIENTS = 32  # that are sampled of a tensor which is no dense layer
_MOST_VALUES = 2**21  # in all of a graph's factors, which every robot is sent
_WIDEST_SQUARE, _MOST_DIRECTIONS = 1024, 128  # a wider side has a compact factor, of this rank
_LEAST_CURVATURE = 1e-3  # of the median block's. Below it, a block would get huge steps of noise
_SAMPLED_SHARE = 0.5  # factors from gradients miss some curvature, so they take shorter steps
_LONGEST_STEP = 50  # of such a tensor, for a coordinate of one, over its weights' usual size
_MOST_BLOCKS = 8  # each one alone could undo an error, so more of them take shorter steps
_MOST_CHANGE = 0.05  # about what the bundled robots' policies get at their own drifts
_ROUNDING, _MOST_TRIALS = 1e-7, 16


def preconditioner(
    spec: ModelSpec, weights: Array, public: Array, lengths: Sequence[int] = ()
) -> Whitening:
    """`public` is [steps, inputs], in unbroken episodes of these `lengths`, or else in one."""
    module = layered_module(spec)
    model_for(spec).load(weights)
    blocks, dense = blocks_of(module), len(module.dense_layers)
    ranks = _ranks(blocks, dense, is_bounded=not isinstance(spec, MlpSpec))
    moments = [
        (_Moments(block.columns, columns), _Moments(block.rows, rows))
        for block, (columns, rows) in zip(blocks, ranks, strict=True)
    ]
    batches = _GRADIENTS if len(blocks) > dense else 1
    jitter = _JITTER * public.std(axis=0)

    def measure() -> None:
        for probe in probes(module, public, lengths, jitter, batches):
            for position, (block, pair) in enumerate(zip(blocks, moments, strict=True)):
                _add(probe, position, block, *pair)

    measure()
    if sketches := [side for pair in moments for side in pair if side.is_sketch]:
        for sketch in sketches:
            sketch.aim()
        measure()

    shares = np.ones(len(blocks))
    if isinstance(module, GraphModule):
        curvatures = np.array([inputs.mean * outputs.mean for inputs, outputs in moments])
        units = plain_coordinates(spec).to_weights(np.ones(spec.parameters))
        shares = _step_shares(curvatures, units[[block.start for block in blocks]], dense)
    factors = [
        (inputs.inverse_root(), outputs.inverse_root(float(np.sqrt(share))))
        for (inputs, outputs), share in zip(moments, shares, strict=True)
    ]
    return Whitening.of(spec, factors)


def drift_share(
    spec: GraphSpec, weights: Array, whitening: Whitening, public: Array, lengths: Sequence[int]
) -> float:
    """The share of `USUAL_DRIFT` at which noise moves the outputs by at most 5% of their spread.

    The noise is really added, since in a wide network its effect is far more than linear. Outputs
    that do not vary have nothing to lose, and get all of it.
    """
    model, module = model_for(spec), layered_module(spec)
    assert isinstance(module, GraphModule)
    jitter, rng = _JITTER * public.std(axis=0), np.random.default_rng(0)

    def outputs_with(values: Array) -> Array:
        model.load(values)
        return sampled_outputs(module, public, lengths, jitter)

    before, share = outputs_with(weights), 1.0
    is_finite = np.isfinite(before).all(axis=0)  # the score of a masked choice is not
    before = before[:, is_finite]
    allowed = _MOST_CHANGE * np.linalg.norm(before - before.mean(axis=0))
    if allowed <= _ROUNDING * np.linalg.norm(before):
        return share
    for _ in range(_MOST_TRIALS):
        noise = whitening.to_weights(share * USUAL_DRIFT * rng.standard_normal(whitening.size))
        change = np.linalg.norm(outputs_with(weights + noise)[:, is_finite] - before)
        if change <= allowed:
            break
        share *= float(np.clip(np.nan_to_num(allowed / change), 0.25, 0.9))
    model.load(weights)
    return share


class _Moments:
    """The second moments of some rows. Below full rank, a sketch of them (Tropp et al. 2017)."""

    def __init__(self, side: int, rank: int) -> None:
        self._side, self._rank, self._count, self._trace = side, rank, 0.0, 0.0
        self._test: Tensor | None = None
        if rank < side:
            generator = torch.Generator().manual_seed(side)
            draws = torch.randn(side, min(2 * rank, side), generator=generator)
            self._test = torch.linalg.qr(draws).Q
        self._sum = torch.zeros(side, min(2 * rank, side), dtype=torch.float64)

    @property
    def mean(self) -> float:
        """The mean eigenvalue."""
        return self._trace / (self._count or 1) / self._side

    @property
    def is_sketch(self) -> bool:
        return self._test is not None

    def aim(self) -> None:
        """Start the sketch again, along the directions that it found: a step of power iteration."""
        self._test = torch.linalg.qr(self._sum).Q.float()
        self._sum, self._count, self._trace = torch.zeros_like(self._sum), 0.0, 0.0

    def add(self, rows: Tensor, count: float) -> None:
        """`count` is the rows' share of what the sum is to be divided by."""
        self._sum += rows.T @ (rows if self._test is None else rows @ self._test)
        self._count += count
        self._trace += float(rows.square().sum())

    def inverse_root(self, scale: float = 1.0) -> Factor:
        moments = self._sum / (self._count or 1)
        if self._test is None:
            values, vectors = torch.linalg.eigh(moments)
            damped = values.clamp(min=0) + _DAMPING * (float(values.mean()) or 1.0)
            return MatrixFactor(((scale * vectors / damped.sqrt()) @ vectors.T).float().numpy())
        values, vectors = self._leading(moments, self._test.double())
        rest = max(self.mean * self._side - float(values.sum()), 0) / (self._side - self._rank)
        floor = rest + _DAMPING * (self.mean or 1.0)
        kept = (floor / (floor + (values - rest).clamp(min=0))).sqrt()
        matrix = (vectors * (1 - kept).sqrt()).float().contiguous().numpy()
        return CompactFactor(matrix, float(np.float32(scale / floor**0.5)))

    def _leading(self, sketch: Tensor, test: Tensor) -> tuple[Tensor, Tensor]:
        """The greatest eigenvalues and their vectors, of the Nystrom approximation."""
        values, vectors = torch.linalg.eigh(test.T @ sketch)
        regular = values.clamp(min=0) + 1e-6 * self._side * (self.mean or 1.0)
        vectors, roots, _ = torch.linalg.svd(sketch @ vectors / regular.sqrt(), full_matrices=False)
        return roots[: self._rank].square(), vectors[:, : self._rank]


def _add(probe: Probe, position: int, block: Block, inputs: _Moments, outputs: _Moments) -> None:
    if position < len(probe.layers):
        given, errors = probe.layers[position]
        if block.bias_start is not None:
            given = nn.functional.pad(given, (0, 1), value=1.0)
        inputs.add(given, len(given))
        outputs.add(errors, probe.samples)
    else:
        gradient = torch.from_numpy(block.read(probe.gradient))
        inputs.add(gradient, float(gradient.square().sum()) / block.columns)
        outputs.add(gradient.T, probe.samples * block.columns)


def _step_shares(curvatures: Array, units: Array, dense: int) -> Array:
    """The share of Newton's step that each block of a graph takes."""
    shares = np.ones(len(curvatures))
    shares[dense:] = np.minimum(_SAMPLED_SHARE, curvatures * (_LONGEST_STEP * units) ** 2)[dense:]
    if least := _LEAST_CURVATURE * np.median(curvatures):
        shares = np.minimum(shares, curvatures / least)
    return np.asarray(shares * min(_MOST_BLOCKS / len(shares), 1))


def _ranks(blocks: Sequence[Block], dense: int, is_bounded: bool) -> list[list[int]]:
    """The directions [blocks, 2] that the factors of each block's columns and rows get."""
    sides = np.array([(block.columns, block.rows) for block in blocks])
    wanted = sides.copy()
    if is_bounded:
        wanted[sides > _WIDEST_SQUARE] = _MOST_DIRECTIONS
        # A gradient shows one side as many times as the other side is long.
        wanted[dense:] = np.minimum(wanted, _GRADIENTS // 8 * sides[:, ::-1])[dense:]
        most = _MOST_DIRECTIONS
        while (sides * wanted).sum() > _MOST_VALUES:
            wanted, most = np.minimum(wanted, most), most // 2
    return list(wanted.tolist())
