"""The threat for images, whose budget is a share of the pixel range."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import keras
import numpy as np
from scipy.ndimage import maximum_filter1d, minimum_filter1d

from mtd_tf.core.errors import InputError
from mtd_tf.defense.member import as_member
from mtd_tf.threats.base import TrainingSpace
from mtd_tf.threats.box import BoxThreat, byte_table, in_255ths, table_places
from mtd_tf.threats.geometry import Region

_MOST_RECOGNISABLE_CHANGE = 0.3


@dataclass(frozen=True)
class PixelThreat(BoxThreat):
    """Lets an attacker change an image by `epsilon`, a share of `value_range`.

    Args:
        whole: Whether pixels are integers. An L-infinity budget is then rounded down to whole levels.
    """

    value_range: tuple[float, float] = (0, 255)
    whole: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.geometry.per_value and self.epsilon > 1:
            raise InputError(
                f"For images, epsilon is a share of the pixel range, at most 1. Received: {self.epsilon:g}. "
                f"For {self.epsilon:g} levels, write {self.epsilon:g}/255."
            )
        if not self._allows_something(self.epsilon):
            raise InputError(
                f"An epsilon of {self.epsilon:g} is less than one pixel level. Use 1/255 or more."
            )

    @property
    def span(self) -> float:
        return self.value_range[1] - self.value_range[0]

    @property
    def reach(self) -> float:
        reach = self.epsilon * self.span
        # 8/255 * 255 may come out just under 8.
        return math.floor(reach + 1e-6) if self.whole and self.geometry.per_value else reach

    @property
    def most_scale(self) -> float:
        return _MOST_RECOGNISABLE_CHANGE / self.epsilon if self.geometry.per_value else np.inf

    def _allows_something(self, epsilon: float) -> bool:
        return not self.whole or epsilon * self.span + 1e-6 >= 1

    def describe(self) -> str:
        limits = "{:g} to {:g}".format(*self.value_range)
        fraction = in_255ths(self.epsilon)
        levels = (
            f" ({self.reach:g} levels)" if self.whole and self.geometry.per_value and not fraction else ""
        )
        budget = f"{fraction or format(self.epsilon, '.3g')} of the range {limits}{levels}"
        return "change " + self.geometry.in_words(budget, "pixel", "image")

    def distortion(self, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
        return super().distortion(x, x_adv) / self.span

    def scaled(self, factor: float) -> Self | None:
        epsilon = min(self.epsilon * factor, 1.0 if self.geometry.per_value else np.inf)
        return replace(self, epsilon=epsilon) if self._allows_something(epsilon) else None

    def unbounded(self, x: np.ndarray) -> Self:
        return replace(self, epsilon=1.0, norm="linf")

    def snap(self, region: Region, z: np.ndarray) -> np.ndarray:
        if not region.per_value and self.whole:
            return self.embed(self.realise(region.centre.astype(np.uint8), z))
        return z

    def training_space(self, member: keras.Model) -> TrainingSpace:
        """Trains the body on all that its encoder can give for the allowed pixels. Behind a key, that is far
        wider than a box of `epsilon` around the keyed image."""
        parts = as_member(member)
        if parts is None or not self.whole:
            return super().training_space(member)
        body, table = parts.body, byte_table(parts.encoder)

        @lru_cache(maxsize=2)
        def extremes(levels: int) -> list[np.ndarray]:
            window = 2 * levels + 1
            found = (f(table, window, axis=0, mode="nearest") for f in (minimum_filter1d, maximum_filter1d))
            return [values.T.ravel() for values in (table, *found)]

        def region(x: np.ndarray, share: float) -> Region:
            places = table_places(table, x).reshape(len(x), *body.input.shape[1:])
            centre, low, high = (v[places] for v in extremes(min(255, round(share * self.reach))))
            if self.geometry.per_value:
                return self.geometry(centre, low, high, (high - low) / 2)
            radius = np.float32(share * self.reach * np.abs(np.diff(table, axis=0)).mean())
            return self.geometry(centre, low, high, np.full_like(centre, radius))

        return TrainingSpace(body, region)
