"""Views of an image: what a camera at another angle, in other light, would have given."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core.errors import InputError

Transform = Callable[[np.ndarray], Any]
"""From float32 images of shape (rows, height, width, channels), from 0 to 1, to the same."""

_BUILT_IN = ("rotation", "shift", "shift", "brightness", "contrast", "blur", "jpeg")
_NO_JPEG = 101
_FAR_OUT_OF_RANGE = 8


@dataclass(frozen=True)
class Views:
    """The limits of each kind of view, as in `ThreatSettings`. Called, it makes views, also inside a graph.

    A view is a vector of parameters between `low` and `high`, in which 0 changes nothing: degrees anticlockwise,
    pixels down, pixels right, added brightness, added contrast, the blur's standard deviation, 101 less the JPEG
    quality, and for each transform whether it is applied. They act in that order.

    Example:

    >>> from mtd_tf.modalities.image.physical.views import Views
    >>> views = Views(brightness=0.25)
    >>> float(views(np.zeros((1, 4, 4, 1), "float32"), views.high[None])[0, 0, 0, 0])
    0.25
    """

    rotation: float = 0
    shift: float = 0
    brightness: float = 0
    contrast: float = 0
    blur: float = 0
    jpeg: int | None = None
    transforms: Sequence[Transform] = ()

    @property
    def columns(self) -> tuple[str, ...]:
        """The kind that each parameter belongs to."""
        return (*_BUILT_IN, *["transforms"] * len(self.transforms))

    @property
    def kinds(self) -> list[str]:
        """Those that are allowed."""
        return [kind for kind in dict.fromkeys(self.columns) if getattr(self, kind)]

    @property
    def high(self) -> np.ndarray:
        signed = [self.rotation, self.shift, self.shift, self.brightness, self.contrast]
        loss = _NO_JPEG - (self.jpeg or _NO_JPEG)
        return np.array([*signed, self.blur, loss, *[1] * len(self.transforms)], np.float32)

    @property
    def low(self) -> np.ndarray:
        return np.where(np.isin(self.columns, ("blur", "jpeg", "transforms")), np.float32(0), -self.high)

    @property
    def is_whole(self) -> np.ndarray:
        """Marks the parameters that are rounded."""
        return np.isin(self.columns, ("jpeg", "transforms"))

    def only(self, kinds: Collection[str]) -> Self:
        """Without the other kinds."""
        return replace(self, **{kind: getattr(Views, kind) for kind in self.kinds if kind not in kinds})

    def random(self, rows: int, rng: np.random.Generator) -> np.ndarray:
        """Uniform parameters, of shape (rows, parameters)."""
        return rng.uniform(self.low, self.high, (rows, len(self.columns))).astype(np.float32)

    def __call__(self, images: Any, parameters: Any) -> tf.Tensor:
        """From float32 images from 0 to 1, (rows, height, width, channels), and (rows, parameters) to the same."""
        images = tf.convert_to_tensor(images, tf.float32)
        each = tf.unstack(tf.convert_to_tensor(parameters, tf.float32), len(self.columns), axis=1)
        degrees, down, right, brightness, contrast, blur, jpeg, *switches = each
        shape = images.shape
        if self.rotation or self.shift:
            images = _moved(images, degrees, down, right)
        if self.brightness:
            images = tf.clip_by_value(images + brightness[:, None, None, None], 0, 1)
        if self.contrast:
            spread = images - tf.reduce_mean(images, (1, 2), keepdims=True)
            images = tf.clip_by_value(images + contrast[:, None, None, None] * spread, 0, 1)
        if self.blur:
            images = _blurred(images, blur)
        if self.jpeg:
            losses = tf.cast(tf.round(jpeg), tf.int32)
            images = tf.map_fn(_compressed, (images, losses), fn_output_signature=tf.float32)
        for transform, switch in zip(self.transforms, switches, strict=True):
            apply = partial(transformed, transform)
            changed = tf.numpy_function(apply, [images], tf.float32)
            images = tf.where(switch[:, None, None, None] > 0.5, changed, images)
        return tf.ensure_shape(tf.clip_by_value(images, 0, 1), shape)

    def in_words(self) -> list[str]:
        """A phrase for each allowed kind, which completes "The attacker may ..."."""
        names = ", ".join(map(name_of, self.transforms))
        phrases = {
            "rotation": f"turn the image by up to {self.rotation:g} degrees",
            "shift": f"shift the image by up to {self.shift:g} pixels each way",
            "brightness": f"change the brightness by up to {self.brightness:.3g} of the range",
            "contrast": f"change the contrast by up to {100 * self.contrast:.3g}%",
            "blur": f"blur the image with a standard deviation of up to {self.blur:g} pixels",
            "jpeg": f"save the image as a JPEG of quality {self.jpeg} or more",
            "transforms": f"apply any of your transforms ({names})",
        }
        return [phrases[kind] for kind in self.kinds]


def name_of(transform: Transform) -> str:
    return getattr(transform, "__name__", type(transform).__name__)


def transformed(transform: Transform, images: np.ndarray) -> np.ndarray:
    """What a user's transform gives, checked and clipped."""
    changed = np.asarray(transform(np.array(images)), np.float32)
    if changed.shape != images.shape:
        raise InputError(
            f"The transform {name_of(transform)} must keep the shape {images.shape}. It gave {changed.shape}."
        )
    if not (np.abs(changed) < _FAR_OUT_OF_RANGE).all():
        raise InputError(
            f"The transform {name_of(transform)} gets pixels from 0 to 1 and must give the same. It gave "
            f"{changed.min():g} to {changed.max():g}."
        )
    return changed.clip(0, 1)


def _moved(images: tf.Tensor, degrees: tf.Tensor, down: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """Turns about the centre and then shifts. What comes into the frame is black, as in Engstrom et al."""
    middle_y, middle_x = ((side - 1) / 2 for side in images.shape[1:3])
    cos, sin = tf.cos(degrees * (np.pi / 180)), tf.sin(degrees * (np.pi / 180))
    x, y, zero = middle_x + right, middle_y + down, tf.zeros_like(cos)
    # From a place in the view to its source.
    rows = [cos, -sin, middle_x - cos * x + sin * y, sin, cos, middle_y - sin * x - cos * y, zero, zero]
    return keras.ops.image.affine_transform(images, tf.stack(rows, axis=1), data_format="channels_last")


def _blurred(images: tf.Tensor, deviations: tf.Tensor) -> tf.Tensor:
    """Keras's Gaussian blur takes one width for a whole batch, and darkens the edges."""

    def weights(side: int) -> tf.Tensor:
        distances = np.subtract.outer(np.arange(side), np.arange(side)).astype(np.float32)
        return tf.nn.softmax(-0.5 * tf.square(distances / tf.maximum(deviations, 1e-3)[:, None, None]))

    images = tf.einsum("nij,njwc->niwc", weights(images.shape[1]), images)
    return tf.einsum("nij,nhjc->nhic", weights(images.shape[2]), images)


def _compressed(image_and_loss: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
    image, loss = image_and_loss
    return tf.cond(loss > 0, lambda: tf.image.adjust_jpeg_quality(image, _NO_JPEG - loss), lambda: image)
