"""The physical threat: a view of the image, then a sticker, then a budget for each pixel."""

import hashlib
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import tensorflow as tf

from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.tracing import Traced
from mtd_tf.modalities.image.physical.scenes import scenes_of
from mtd_tf.modalities.image.physical.views import Views, name_of, transformed
from mtd_tf.modalities.image.threat import PixelThreat
from mtd_tf.threats.base import Cover, NoProof, StagedThreat
from mtd_tf.threats.box import BoxThreat
from mtd_tf.threats.scenes import Scenes
from mtd_tf.threats.settings import ThreatSettings

Shape = tuple[int, int, int]
_CHECKED_BUDGET = 8 / 255
"""Over which gradients are checked, without a budget for each pixel."""


@dataclass(frozen=True)
class PhysicalThreat(StagedThreat):
    """Lets an attacker choose a view of an image, put a sticker on that, and then spend a pixel budget.

    No one can tell from two arrays whether one is a JPEG of the other. So `allows` accepts only what starts from
    the clean image or from a view that `recorded` has made of it.

    Args:
        shape: An image's height, width and channels. The rows of an input may be flat, or lack the last axis.
        views: The limits of the views.
        sticker: The side of a square of any content that lies anywhere within the image, or 0.
        pixels: The pixel budget, if there is one.
        value_range: The values of black and white.
    """

    shape: Shape
    views: Views = field(default_factory=Views)
    sticker: int = 0
    pixels: BoxThreat | None = None
    value_range: tuple[float, float] = (0, 255)
    norm: str = "physical"
    epsilon: float = field(init=False)
    """That of the pixel budget, or 0."""
    _record: dict[bytes, dict[bytes, np.ndarray]] = field(default_factory=dict, repr=False, compare=False)
    """By image and then by parameters. Threats that are made from this one share it."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "epsilon", self.pixels.epsilon if self.pixels else 0.0)

    @property
    def kinds(self) -> list[str]:
        """What is allowed, in the order in which it acts: the kinds of view, `"sticker"` and `"pixels"`."""
        return [*self.views.kinds, *(kind for kind in ("sticker", "pixels") if getattr(self, kind))]

    @property
    def needs_gradients(self) -> bool:
        return bool(self.sticker or self.pixels)

    @property
    def surface(self) -> BoxThreat:
        if self.pixels and self.pixels.norm == "linf":
            return self.pixels
        return PixelThreat(_CHECKED_BUDGET, value_range=self.value_range, whole=False)

    def only(self, kinds: Collection[str]) -> Self:
        """The threat without its other `kinds`. This one allows all that it does."""
        sticker, pixels = self.sticker * ("sticker" in kinds), self.pixels if "pixels" in kinds else None
        return replace(self, views=self.views.only(kinds), sticker=sticker, pixels=pixels)

    def describe(self) -> str:
        phrases = self.views.in_words()
        if self.sticker:
            phrases.append(
                f"put a sticker of {self.sticker} by {self.sticker} pixels, of any content, anywhere"
            )
        if self.pixels:
            phrases.append(self.pixels.describe())
        *first, last = phrases or ["change nothing"]
        return f"{', '.join(first)}, and {last}" if first else last

    def as_images(self, x: np.ndarray) -> np.ndarray:
        """Inputs with rows of `shape`."""
        return np.reshape(x, (len(x), *self.shape))

    def viewed(self, x: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        """A view of each row, in the form of `x`, for a search to try. It is not recorded."""
        if not self.views.kinds or not len(x):
            return np.array(x)
        low, high = self.value_range
        scaled = (self.as_images(x).astype(np.float32) - np.float32(low)) / np.float32(high - low)
        seen = self._in_range(low + (high - low) * self._make(scaled, parameters).numpy(), x)
        return np.where(inputs.per_row(np.count_nonzero(parameters, axis=1), x), seen, x)

    def recorded(self, x: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        """As `viewed`, and `allows` accepts these from now on, if the parameters are within its limits."""
        seen = self.viewed(x, parameters)
        for row, key, view in zip(x, parameters.astype(np.float32), seen, strict=True):
            if key.any():
                made = self._record.setdefault(_digest(row), {})
                view[...] = made.setdefault(key.tobytes(), view.copy())
        return seen

    @cached_property
    def _make(self) -> Traced:
        specs = tf.TensorSpec((None, *self.shape)), tf.TensorSpec((None, len(self.views.columns)))
        return Traced(lambda images, parameters: self.views(images, parameters), *specs)

    def _in_range(self, values: np.ndarray, like: np.ndarray) -> np.ndarray:
        values = np.rint(values) if like.dtype.kind in "iu" else values.astype(np.float32)
        return values.clip(*np.array(self.value_range, np.float32)).astype(like.dtype).reshape(like.shape)

    def allows(self, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
        low, high = np.array(self.value_range, np.float32)
        is_valid = ((x_adv >= low) & (x_adv <= high)).reshape(len(x), math.prod(self.shape)).all(axis=1)
        reached = [
            self._reaches(self._views_of(row), image).any() for row, image in zip(x, x_adv, strict=True)
        ]
        return is_valid & np.array(reached, bool)

    def _views_of(self, row: np.ndarray) -> np.ndarray:
        """The clean image, and its recorded views that are within this threat's limits."""
        found, low, high = [row], self.views.low, self.views.high
        for key, view in list(self._record.get(_digest(row), {}).items()):
            used, rest = np.split(np.frombuffer(key, np.float32), [len(low)])
            if not rest.any() and ((used >= low[: len(used)]) & (used <= high[: len(used)])).all():
                found.append(view)
        return np.stack(found)

    def _reaches(self, views: np.ndarray, image: np.ndarray) -> np.ndarray:
        """For each view: whether a sticker somewhere leaves no more of the change than the pixel budget pays for."""
        change, pixels = np.abs(self.as_images(views.astype(float) - image)), self.pixels
        if pixels is None or pixels.norm == "linf":
            costs, budget = (change > (pixels.reach if pixels else 0)).any(axis=3), 0.0
        elif pixels.norm == "l2":
            costs, budget = np.square(change).sum(axis=3), pixels.reach**2 * (1 + 1e-9)
        else:
            costs, budget = change.any(axis=3), pixels.epsilon
        sums, side = np.pad(costs.cumsum(axis=1).cumsum(axis=2), [(0, 0), (1, 0), (1, 0)]), self.sticker
        if not side:
            return sums[:, -1, -1] <= budget
        bands = sums[:, side:] - sums[:, :-side]
        return sums[:, -1, -1] - (bands[:, :, side:] - bands[:, :, :-side]).max(axis=(1, 2)) <= budget

    def distortion(self, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
        """The largest change to a pixel, as a share of the range."""
        return inputs.row_norms(x_adv.astype(float) - x, np.inf) / np.ptp(self.value_range)

    def scaled(self, factor: float) -> Self | None:
        """Limits in degrees, pixels and JPEG quality make no one budget, so there is no other size."""
        return self if factor == 1 else None

    def unbounded(self, x: np.ndarray) -> Self:
        return replace(self.only(()), pixels=self.surface.unbounded(x))

    def sample(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        changed = self.recorded(x, self.views.random(len(x), rng))
        if side := self.sticker:
            for image in self.as_images(changed):
                top, left = rng.integers(np.array(self.shape[:2]) - side + 1)
                place = image[top : top + side, left : left + side]
                place[...] = self._in_range(rng.choice(self.value_range, place.shape), place)
        return self.pixels.sample(changed, rng) if self.pixels else changed

    def scenes(self) -> Scenes:
        return scenes_of(self)

    def cover(self, member: Any, x: np.ndarray) -> Cover:
        advice = ". For a proof against a sticker, train with pool.split: masks" * (self.kinds == ["sticker"])
        raise NoProof(f"bounds cover a pixel budget, and no sticker or other view of an image{advice}")

    def lone_sticker(self, size: Sequence[int]) -> int:
        if self.kinds != ["sticker"] or self.shape[:2] != tuple(size):
            raise NoProof("masks hide one sticker on an image of their own size, and this threat allows more")
        return self.sticker


def _digest(row: np.ndarray) -> bytes:
    return hashlib.blake2b(np.ascontiguousarray(row).data, digest_size=16).digest()


def physical_threat(
    settings: ThreatSettings,
    x: np.ndarray,
    pixels: BoxThreat | None,
    value_range: tuple[float, float],
    size: tuple[int, int] | None = None,
) -> PhysicalThreat:
    """The threat that `settings` describe for images like `x`. `size` is the height and width of flat rows."""
    limits, shape = settings.physical, _image_shape(x.shape[1:], size)
    sticker, views = limits.pop("sticker", 0), Views(**limits)
    for key, length in (("sticker", sticker), ("shift", views.shift)):
        if length >= min(shape[:2]):
            raise InputError(
                f"threat.{key} is in pixels, and must be less than the images' size of {shape[0]} by {shape[1]}. "
                f"Received: {length:g}"
            )
    if views.jpeg and shape[2] not in (1, 3):
        raise InputError(f"threat.jpeg needs images of 1 or 3 channels, and these have {shape[2]}.")
    threat = PhysicalThreat(shape, views, sticker, pixels, value_range)
    some = ((threat.as_images(np.asarray(x[:8])) - float(value_range[0])) / np.ptp(value_range)).astype(
        np.float32
    )
    for transform in views.transforms:
        first, *again = (transformed(transform, some) for _ in range(4))
        if not np.allclose(first, again, atol=1e-5):
            raise InputError(
                f"The transform {name_of(transform)} is random, so its worst case cannot be searched. Give one "
                "function for each setting that an attacker may choose."
            )
        if not np.allclose(first, [transformed(transform, one[None])[0] for one in some], atol=1e-3):
            raise InputError(
                f"The transform {name_of(transform)} reads the rest of its batch, so what it finds could not be "
                "made again. Take any mean or maximum for each image, over the axes (1, 2, 3)."
            )
    return threat


def _image_shape(row: tuple[int, ...], size: tuple[int, int] | None) -> Shape:
    if len(row) == 1:
        height, width = size or (math.isqrt(row[0]),) * 2
        if row[0] == height * width or (size and row[0] % (height * width) == 0):
            return height, width, row[0] // (height * width)
    elif len(row) == 2 or (len(row) == 3 and not row[0] <= 4 < row[2]):
        return row[0], row[1], math.prod(row[2:])
    raise InputError(
        f"A physical threat needs images of shape (height, width, channels), and these have the shape {row}. "
        "Give them so, and put a Reshape or Permute layer before the model."
    )
