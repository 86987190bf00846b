"""The nodes of a network as arrays, and the two planes that each lies between on a box of its operands.

Values are flat float64 vectors, for one input. The planes hold for what the model computes in float32: see
`linear_ops.py`. That allowance is doubled, which is far more than float64 needs.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from scipy import sparse, special

from mtd_tf.proofs.intervals import ROUNDING
from mtd_tf.proofs.nonlinear_ops import APPROXIMATION_ERROR

Matrix: TypeAlias = Any
"""A NumPy array or a `csr_array`."""
_FLOAT64_ERROR = 1e-13


class Box(NamedTuple):
    low: np.ndarray
    high: np.ndarray

    @property
    def centre(self) -> np.ndarray:
        return (self.low + self.high) / 2

    @property
    def radius(self) -> np.ndarray:
        return (self.high - self.low) / 2

    @property
    def size(self) -> np.ndarray:
        return np.maximum(-self.low, self.high)


@dataclass(frozen=True)
class Planes:
    """Each value is within `gap + sum(spread @ operand)` of `offset + sum(slope @ operand)`."""

    offset: np.ndarray
    gap: np.ndarray
    slopes: Sequence[Matrix] = ()
    spreads: Sequence[Matrix] = ()
    """Empty if the planes are parallel."""

    @classmethod
    def between(cls, lower: tuple[Matrix, np.ndarray], upper: tuple[Matrix, np.ndarray], error: Any) -> Self:
        """From the slope and offset of each plane, for one operand."""
        slope, offset = ((up + low) / 2 for low, up in zip(lower, upper, strict=True))
        spread, gap = ((up - low) / 2 for low, up in zip(lower, upper, strict=True))
        return cls(offset, gap + error, [slope], [spread])

    def toward(self, other: Self, share: float) -> Self:
        """A weighted mean of two valid planes is valid too."""

        def mean(first: Any, second: Any) -> Any:
            return (1 - share) * first + share * second

        slopes, spreads = map(mean, self.slopes, other.slopes), map(mean, self.spreads, other.spreads)
        return type(self)(mean(self.offset, other.offset), mean(self.gap, other.gap), [*slopes], [*spreads])


def gathering(places: np.ndarray, weights: Any, width: int) -> Matrix:
    """The matrix whose rows weigh the values at `places`, along the last axis. A place of -1 is padding."""
    places, weights = np.broadcast_arrays(places.astype(np.int32), np.float64(weights))
    is_used = (places >= 0) & (weights != 0)
    starts = np.concatenate([[0], is_used.sum(axis=-1).ravel().cumsum()]).astype(np.int32)
    return sparse.csr_array((weights[is_used], places[is_used], starts), shape=(len(starts) - 1, width))


def _diagonal(weights: np.ndarray) -> Matrix:
    places = np.arange(len(weights) + 1, dtype=np.int32)
    return sparse.csr_array((weights, places[:-1], places), shape=(len(weights),) * 2)


def magnitudes(matrix: Matrix) -> Matrix:
    """SciPy's `abs` would first sort each row."""
    if not sparse.issparse(matrix):
        return np.abs(matrix)
    return sparse.csr_array((np.abs(matrix.data), matrix.indices, matrix.indptr), shape=matrix.shape)


@dataclass(frozen=True, eq=False)
class Node:
    """As it is, a tensor of which only a box is known: the input, or the result of an unusual operation."""

    operands: tuple["Node", ...]
    width: int


@dataclass(frozen=True, eq=False)
class Affine(Node):
    """One linear operation, with any that follow it and treat each value alone."""

    matrices: Sequence[Matrix]
    bias: np.ndarray
    bias_size: np.ndarray
    """The sum of the magnitudes that make up the bias."""
    terms: int
    """How many roundings one value can have been through."""

    @cached_property
    def _magnitudes(self) -> list[Matrix]:
        return [*map(magnitudes, self.matrices)]

    def followed_by(self, scale: np.ndarray, shift: np.ndarray, shift_size: np.ndarray, terms: int) -> Self:
        return replace(
            self,
            matrices=self.matrices if (scale == 1).all() else [_diagonal(scale) @ m for m in self.matrices],
            bias=scale * self.bias + shift,
            bias_size=np.abs(scale) * self.bias_size + shift_size,
            terms=self.terms + terms,
        )

    def relax(self, boxes: Sequence[Box]) -> tuple[Box, Planes]:
        centre, radius, size, terms = self.bias, 0.0, self.bias_size, self.terms
        for matrix, magnitude, box in zip(self.matrices, self._magnitudes, boxes, strict=True):
            centre, radius = centre + matrix @ box.centre, radius + magnitude @ box.radius
            size = size + magnitude @ box.size
            if not sparse.issparse(matrix):  # A dense layer. Adding zero is exact.
                terms -= int((box.size == 0).sum())
        error = math.expm1(ROUNDING * terms) * size
        return Box(centre - radius - error, centre + radius + error), Planes(self.bias, error, self.matrices)


class Nonlinear(Node, ABC):
    @abstractmethod
    def loose(self, boxes: Sequence[Box]) -> list[np.ndarray]:
        """For each operand, the places where a narrower box would bring the planes closer."""

    @abstractmethod
    def relax(self, boxes: Sequence[Box], near: Sequence[np.ndarray]) -> tuple[Box, Planes]:
        """Gives its own box, and planes that are close to it where the operands are `near`."""


class Activation(Nonlinear):
    """Whatever a line's slope, it is moved until it clears the function. So a poor slope only loosens the bound."""

    @abstractmethod
    def at(self, x: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def turns(self, slope: Any) -> list[Any]:
        """The points, besides a box's ends, at which it can be furthest from a line with this slope."""

    @abstractmethod
    def tangents(self, box: Box, near: np.ndarray) -> list[np.ndarray]:
        """Slopes to try besides the chord's."""

    @abstractmethod
    def error(self, size: np.ndarray) -> np.ndarray: ...

    def _extremes(self, box: Box, slope: Any) -> Box:
        points = [*box, *(np.clip(turn, *box) for turn in self.turns(slope))]
        heights = [self.at(point) - slope * point for point in points]
        return Box(np.min(heights, axis=0), np.max(heights, axis=0))

    def relax(self, boxes: Sequence[Box], near: Sequence[np.ndarray]) -> tuple[Box, Planes]:
        (box,), (point,) = boxes, near
        chord = (self.at(box.high) - self.at(box.low)) / np.maximum(box.high - box.low, 1e-300)
        slopes = np.array([*self.tangents(box, point), chord])
        offsets = np.array([self._extremes(box, slope) for slope in slopes])
        heights, every = offsets + (slopes * point)[:, None], np.arange(self.width)
        lower, upper = heights[:, 0].argmax(axis=0), heights[:, 1].argmin(axis=0)
        ends = self._extremes(box, 0.0)
        error = self.error(ends.size)
        planes = Planes.between(
            (_diagonal(slopes[lower, every]), offsets[lower, 0, every]),
            (_diagonal(slopes[upper, every]), offsets[upper, 1, every]),
            error + _FLOAT64_ERROR * box.size,
        )
        return Box(ends.low - error, ends.high + error), planes


@dataclass(frozen=True, eq=False)
class Rectifier(Activation):
    """Passes values from `floor` to `ceiling`, and `leak` times whatever lies beyond."""

    floor: Any = 0.0
    ceiling: Any = np.inf
    leak: float = 0.0

    def at(self, x: np.ndarray) -> np.ndarray:
        inside = np.clip(x, self.floor, self.ceiling)
        return inside + self.leak * (x - inside) if self.leak else inside

    def turns(self, slope: Any) -> list[Any]:
        return [kink for kink in (self.floor, self.ceiling) if np.isfinite(kink).any()]

    def tangents(self, box: Box, near: np.ndarray) -> list[np.ndarray]:
        return [np.where((self.floor < near) & (near < self.ceiling), 1.0, self.leak)]

    def error(self, size: np.ndarray) -> np.ndarray:
        return ROUNDING * size * bool(self.leak)

    def loose(self, boxes: Sequence[Box]) -> list[np.ndarray]:
        ((low, high),) = boxes
        is_bent = [(low < kink) & (kink < high) for kink in (self.floor, self.ceiling)]
        return [np.flatnonzero(np.any(is_bent, axis=0))]


class Curve(NamedTuple):
    function: Callable[[np.ndarray], np.ndarray]
    derivative: Callable[[np.ndarray], np.ndarray]
    with_slope: Callable[[np.ndarray], np.ndarray]
    """A point with this derivative. The only other one, if any, is its mirror image."""


CURVES = {
    "Sigmoid": Curve(
        special.expit, lambda x: 0.25 / np.cosh(x / 2) ** 2, lambda slope: 2 * np.arccosh((4 * slope) ** -0.5)
    ),
    "Tanh": Curve(np.tanh, lambda x: np.cosh(x) ** -2, lambda slope: np.arccosh(slope**-0.5)),
    "Erfc": Curve(
        special.erfc,
        lambda x: -np.exp(-(x**2)) * 2 / math.sqrt(math.pi),
        lambda slope: np.sqrt(-np.log(-slope * math.sqrt(math.pi) / 2)),
    ),
    "Softplus": Curve(lambda x: np.logaddexp(x, 0), special.expit, special.logit),
    "Elu": Curve(lambda x: np.where(x > 0, x, np.expm1(x)), lambda x: np.exp(np.minimum(x, 0)), np.log),
}


@dataclass(frozen=True, eq=False)
class Smooth(Activation):
    curve: Curve

    def at(self, x: np.ndarray) -> np.ndarray:
        return self.curve.function(x)

    def turns(self, slope: Any) -> list[Any]:
        # Where no point has the slope, the ends are the extremes, and a further point does no harm.
        point = np.nan_to_num(self.curve.with_slope(np.asarray(slope)))
        return [point, -point]

    def tangents(self, box: Box, near: np.ndarray) -> list[np.ndarray]:
        return [self.curve.derivative(point) for point in (near, *((near + end) / 2 for end in box))]

    def error(self, size: np.ndarray) -> np.ndarray:
        return APPROXIMATION_ERROR * (1 + size)

    def loose(self, boxes: Sequence[Box]) -> list[np.ndarray]:
        return [np.flatnonzero(boxes[0].radius > APPROXIMATION_ERROR)]


@dataclass(frozen=True, eq=False)
class Largest(Nonlinear):
    """Max pooling. It is at least any one value of its window, and at most the larger of the value that can go
    highest and a limit on all the others."""

    windows: np.ndarray
    """(width, values in a window): places in the operand, or -1 for padding."""

    def _in_windows(self, values: np.ndarray) -> np.ndarray:
        return np.append(values, -np.inf)[self.windows]

    def loose(self, boxes: Sequence[Box]) -> list[np.ndarray]:
        lows, highs = map(self._in_windows, boxes[0])
        may_lead = highs > lows.max(axis=1, keepdims=True)
        return [np.unique(self.windows[may_lead & (may_lead.sum(axis=1, keepdims=True) > 1)])]

    def relax(self, boxes: Sequence[Box], near: Sequence[np.ndarray]) -> tuple[Box, Planes]:
        (box,), every = boxes, np.arange(self.width)
        lows, highs, points = map(self._in_windows, (*box, *near))
        likeliest, highest = (self.windows[every, values.argmax(axis=1)] for values in (points, highs))
        least, low, high = lows.max(axis=1), box.low[highest], box.high[highest]
        highs[every, highs.argmax(axis=1)] = -np.inf
        others = np.maximum(highs.max(axis=1), least)
        chord = (high - others) / np.maximum(high - low, 1e-300)
        planes = Planes.between(
            (gathering(likeliest[:, None], 1.0, len(box.low)), np.zeros(self.width)),
            (gathering(highest[:, None], chord[:, None], len(box.low)), others - chord * low),
            _FLOAT64_ERROR * self._in_windows(box.size).max(axis=1),
        )
        return Box(least, high), planes


class Product(Nonlinear):
    """Of two values that both vary, as in SiLU, GELU and gates. It is its tangent plane, give or take the radii's
    product."""

    def loose(self, boxes: Sequence[Box]) -> list[np.ndarray]:
        return [np.flatnonzero(boxes[0].radius * boxes[1].radius > APPROXIMATION_ERROR)] * 2

    def relax(self, boxes: Sequence[Box], near: Sequence[np.ndarray]) -> tuple[Box, Planes]:
        first, second = boxes
        corners = np.array([one * other for one in first for other in second])
        error = ROUNDING * first.size * second.size
        slopes = [_diagonal(second.centre), _diagonal(first.centre)]
        planes = Planes(-first.centre * second.centre, first.radius * second.radius + error, slopes)
        return Box(corners.min(axis=0) - error, corners.max(axis=0) + error), planes
