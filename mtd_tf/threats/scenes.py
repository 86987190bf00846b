"""What hardening needs of a physical threat: random views, stickers, and the pixel budget that follows them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import tensorflow as tf

if TYPE_CHECKING:
    from mtd_tf.threats.base import ContinuousThreat


@dataclass(frozen=True)
class Scenes:
    """The functions work in a graph, on float32 images of `shape`, in the unit of `value_range`."""

    shape: tuple[int, int, int]
    """An image's height, width and channels."""
    value_range: tuple[float, float]
    random_view: Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor] | None
    """From images, a share of the limits and a stateless seed. `None` if the threat allows no other view."""
    sticker: int
    """Its side in pixels, or 0."""
    under_sticker: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
    """From images and a corner (top, left) for each: whether the sticker covers each value."""
    pixels: "ContinuousThreat | None"
