"""The threats around an array: a norm ball, and a few pixels or values that take any value in its range."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.inputs import flat_columns, per_row, row_norms
from mtd_tf.defense.classifiers import scores_of
from mtd_tf.defense.member import as_member, features_read
from mtd_tf.threats.array_view import ArrayView
from mtd_tf.threats.base import Changes, Choices, ContinuousThreat, Cover, Cuts, EncoderView, TrainingSpace
from mtd_tf.threats.geometry import GEOMETRIES, L0Region, Region, by_feature
from mtd_tf.threats.listing import every_array, number_choices


@dataclass(frozen=True)
class BoxThreat(ContinuousThreat):
    """Lets an attacker move an array by `epsilon`, in the array's unit. Integer arrays stay whole.

    Args:
        epsilon: The budget.
        norm: `"linf"` bounds the change to each value, `"l2"` the length of the whole change.
        value_range: The lowest and highest valid value, if there are such.
        unit: The unit's name, for reports.
    """

    epsilon: float
    norm: str = "linf"
    value_range: tuple[float, float] | None = None
    unit: str = ""

    def __post_init__(self) -> None:
        if self.norm not in GEOMETRIES:
            raise InputError(f"`norm` must be 'linf' or 'l2'. Received: {self.norm!r}")
        if not 0 < self.epsilon < np.inf:
            raise InputError(f"`epsilon` must be a number above 0. Received: {self.epsilon!r}")

    @property
    def geometry(self) -> type[Region]:
        return GEOMETRIES[self.norm]

    @property
    def reach(self) -> float:
        """The budget in the array's unit."""
        return self.epsilon

    def describe(self) -> str:
        amount = in_255ths(self.epsilon) or f"{self.epsilon:g}"
        change = self.geometry.in_words(f"{amount} {self.unit}".strip(), "value", "input")
        limits = "" if self.value_range is None else ", within {:g} to {:g}".format(*self.value_range)
        return f"change {change}{limits}"

    def allows(self, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
        allowed = self._length(x, x_adv) <= self.reach
        if self.value_range is not None:
            low, high = np.float32(self.value_range[0]), np.float32(self.value_range[1])
            allowed &= ((x_adv >= low) & (x_adv <= high)).reshape(len(x), -1).all(axis=1)
        return allowed

    def _length(self, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
        return row_norms(x_adv.astype(np.float64) - x, self.geometry.order)

    def distortion(self, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
        return self._length(x, x_adv)

    def scaled(self, factor: float) -> Self | None:
        return replace(self, epsilon=self.epsilon * factor)

    def unbounded(self, x: np.ndarray) -> Self:
        low, high = float(x.min()), float(x.max())
        margin = (high - low) / 4 + self.epsilon
        low, high = self.value_range or (low - margin, high + margin)
        return replace(self, epsilon=high - low, norm="linf", value_range=(low, high))

    def embed(self, x: np.ndarray) -> np.ndarray:
        return x.astype(np.float32)

    def region(self, x: np.ndarray) -> Region:
        centre = self.embed(x)
        reach = np.floor(self.reach) if x.dtype.kind in "iu" and self.geometry.per_value else self.reach
        low, high = (_edge(centre, sign * reach) for sign in (-1, 1))
        if self.value_range is not None:
            low, high = (np.clip(edge, *np.array(self.value_range, np.float32)) for edge in (low, high))
        return self.geometry(centre, low, high, np.broadcast_to(np.float32(reach), centre.shape))

    def realise(self, x: np.ndarray, z: np.ndarray) -> np.ndarray:
        whole = x.dtype.kind in "iu"
        real = np.rint(z) if whole else z.astype(np.float32)
        if not self.geometry.per_value:
            # Rounding can push a point of the ball just outside it: pull those rows in until they fit.
            inside = row_norms(z - x) <= self.reach * 1.001
            for share in (0.9999, 0.998, 0.995, 0.99, 0.98, 0.95, 0.9, 0.7, 0.5):
                over = inside & (self._length(x, real) > self.reach)
                if not over.any():
                    break
                pulled = x + np.float32(share) * (z - x)
                real = np.where(per_row(over, z), np.rint(pulled) if whole else pulled, real)
        if whole:
            real = np.clip(real, np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        return real.astype(x.dtype)

    def every_change(self, row: np.ndarray, cuts: Cuts | None = None) -> Changes | None:
        if self.norm != "linf":
            return None
        region = self.region(row)
        for limits, *ends in zip(
            cuts or (), region.low.flat, region.high.flat, *self._outer_ends(row).reshape(2, -1), strict=False
        ):
            places = np.searchsorted([] if limits is None else limits, ends, "right")
            if (places[:2] != places[2:]).any():
                return None  # Rounding decides whether a caller can cross that cut.
        return every_array(row, region, cuts)

    def choices(self, x: np.ndarray, cuts: Cuts) -> Choices | None:
        if self.norm != "linf" or any(limits is None for limits in cuts):
            return None
        parts = zip(*map(flat_columns, (x, self.embed(x), *self._outer_ends(x))), cuts, strict=True)
        columns = [number_choices(place, *part, whole=False) for place, part in enumerate(parts)]
        return Choices(columns, mended=lambda x, chosen: self.realise(x, self.region(x).project(chosen)))

    def _outer_ends(self, x: np.ndarray) -> np.ndarray:
        """The ends of a box that holds each move of a number as it was before float32 rounded it. To a caller, 1.1
        is within 0.1 of 1.2, which is just where trees split."""
        region = self.region(x)
        inner = np.stack([region.low, region.high])
        signs = per_row(np.array([-1, 1]), inner)
        real = region.centre + signs * self.reach
        is_exact = (x.dtype.kind in "iu") | (x % 1 == 0) & (inner == real)
        outer = (real + signs * np.spacing(np.abs(region.centre)) / 2).astype(np.float32)
        ends = np.where(is_exact, inner, np.nextafter(outer, signs.astype(np.float32) * np.inf))
        return ends if self.value_range is None else ends.clip(*self.value_range).astype(ends.dtype)

    def cover(self, member: keras.Model, x: np.ndarray) -> Cover:
        region, length = self.region(x), self.reach if self.norm == "l2" else None
        network, dtype = partial(scores_of, member), tf.as_dtype(x.dtype)
        return Cover(network, dtype, region.centre, region.low, region.high, length=length)

    def view(self, member: keras.Model, spec: Any) -> EncoderView:
        return ArrayView(member, spec, self.value_range)


def _edge(centre: np.ndarray, shift: float) -> np.ndarray:
    """`centre + shift` in float32, never rounded past the shift."""
    edge = (centre.astype(np.float64) + shift).astype(np.float32)
    return np.where(np.abs(edge.astype(np.float64) - centre) > abs(shift), np.nextafter(edge, centre), edge)


def byte_table(encoder: keras.Model) -> np.ndarray:
    """What the encoder gives for each byte, of shape (256, values). Where all pixels are treated alike, it holds
    just one of them."""
    shape = encoder.input.shape[1:]
    plain = np.broadcast_to(np.arange(256, dtype=np.uint8).reshape(-1, *[1] * len(shape)), (256, *shape))
    parts = []
    for batch in inputs.batches(256, inputs.batch_size(plain)):
        encoded = np.reshape(encoder(plain[batch]), (batch.stop - batch.start, -1, shape[-1]))
        parts.append(encoded[:, :1] if (encoded == encoded[:, :1]).all() else encoded)
    pixels = max(part.shape[1] for part in parts)
    whole = [np.repeat(part, pixels // part.shape[1], axis=1) for part in parts]
    return np.concatenate(whole).reshape(256, -1)


def table_places(table: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Where each byte of `x` lies in `table.T.ravel()`."""
    starts = np.resize(np.arange(table.shape[1], dtype=np.int32) * 256, x[0].size)
    return x.reshape(len(x), -1) + starts


def whole_count(epsilon: float, features: str) -> int:
    if epsilon < 1 or epsilon % 1:
        raise InputError(
            f"With the norm l0, epsilon is a number of {features}, so a whole number from 1. Received: {epsilon:g}"
        )
    return int(epsilon)


@dataclass(frozen=True)
class FewFeaturesThreat(BoxThreat):
    """Lets an attacker set any `epsilon` features to any value in `value_range`. `unit` names a feature."""

    norm: str = "l0"
    unit: str = "value"

    def __post_init__(self) -> None:
        whole_count(self.epsilon, f"{self.unit}s")
        if self.value_range is None:
            raise InputError("With the norm l0, give the lowest and highest valid value as threat.range.")

    @property
    def geometry(self) -> type[Region]:
        return L0Region

    def describe(self) -> str:
        change = self.geometry.in_words(f"{self.epsilon:g}", self.unit, "input")
        return "set {} from {:g} to {:g}".format(change, *self.value_range or ())

    def _length(self, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
        return by_feature(x != x_adv).any(axis=2).sum(axis=1).astype(float)

    def scaled(self, factor: float) -> Self | None:
        count = round(self.epsilon * factor)
        return replace(self, epsilon=count) if count else None

    def unbounded(self, x: np.ndarray) -> Self:
        return replace(self, epsilon=by_feature(x).shape[1])

    def region(self, x: np.ndarray) -> Region:
        edges = (*(self.value_range or ()), self.epsilon)
        return L0Region(self.embed(x), *(np.broadcast_to(np.float32(edge), x.shape) for edge in edges))

    def realise(self, x: np.ndarray, z: np.ndarray) -> np.ndarray:
        return (np.rint(z) if x.dtype.kind in "iu" else z).astype(x.dtype)

    def training_space(self, member: keras.Model) -> TrainingSpace:
        """Behind an encoder of bytes, the body is trained on all that a changed pixel can give."""
        if (parts := as_member(member)) is None or parts.encoder.input.dtype != "uint8":
            return super().training_space(member)
        table, shape = byte_table(parts.encoder), parts.body.input.shape[1:]
        limits = table.min(axis=0), table.max(axis=0), np.float32(self.epsilon)
        edges = [np.resize(limit, shape) for limit in limits]

        def region(x: np.ndarray, share: float) -> Region:
            centre = table.T.ravel()[table_places(table, x)].reshape(len(x), *shape)
            return L0Region(centre, *(np.broadcast_to(edge, centre.shape) for edge in edges)).shrunk(share)

        return TrainingSpace(parts.body, region)

    def cover(self, member: keras.Model, x: np.ndarray) -> Cover:
        _, features, values = by_feature(x).shape
        owners = np.arange(features).repeat(values)
        return replace(super().cover(member, x), most=int(self.epsilon), owners=owners)

    def members_reached(self, members: Sequence[keras.Model], changed: int | None = None) -> int:
        shares = [*map(features_read, members)]
        readers = Counter(feature for share in shares if share is not None for feature in share.tolist())
        busiest = sum(count for _, count in readers.most_common(int(changed or self.epsilon)))
        return min(len(members), busiest + sum(share is None for share in shares))


def in_255ths(epsilon: float) -> str | None:
    """Gives "4/255" for that budget, and `None` for one that is plainer as a decimal, such as 0.2."""
    is_whole = abs(255 * epsilon - round(255 * epsilon)) < 1e-4
    return f"{round(255 * epsilon)}/255" if is_whole and abs(epsilon - round(epsilon, 2)) > 1e-6 else None
