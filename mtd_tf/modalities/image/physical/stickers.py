"""A sticker is a square of any content that lies wholly on the image. Its place is its top left corner.

Images have the shape (rows, height, width) or (rows, height, width, channels), in any dtype.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf


def places(size: Sequence[int], side: int) -> np.ndarray:
    """Every corner (top, left) of a sticker on an image of `size` (height, width), line by line.

    Example:
        `places((3, 4), 3)` is `[[0, 0], [0, 1]]`.
    """
    return np.indices((size[0] - side + 1, size[1] - side + 1)).reshape(2, -1).T


def random_places(rows: int, size: Sequence[int], side: int, rng: np.random.Generator) -> np.ndarray:
    """One corner for each of `rows` images of `size` (height, width), drawn evenly."""
    return rng.integers(np.subtract(size[:2], side - 1), size=(rows, 2))


def _under(corners: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    lines, columns = corners.T[:, :, None] + np.arange(side)
    return np.arange(len(corners))[:, None, None], lines[:, :, None], columns[:, None, :]


def paste(images: np.ndarray, content: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """A copy of `images` with a sticker on each.

    Args:
        images: A batch.
        content: (rows, side, side, channels) in the images' unit, or one row for all.
        corners: (rows, 2).

    Example:
        `paste(x, np.zeros((1, 5, 5, 3)), random_places(len(x), x.shape[1:], 5, rng))`
    """
    pasted = np.array(images)
    pasted[_under(corners, content.shape[1])] = content
    return pasted


def cut(images: np.ndarray, corners: np.ndarray, side: int) -> np.ndarray:
    """What lies under each sticker. Of a gradient for the images, that is the gradient for the content."""
    return images[_under(corners, side)]


def paste_in_graph(images: tf.Tensor, content: tf.Tensor, corners: tf.Tensor) -> tf.Tensor:
    """As `paste`, for float tensors with a row of `content` for each image. Gradients pass to both."""
    reach = tf.range(tf.shape(content)[1])
    lines, columns = (
        tf.one_hot(tf.cast(corners[:, axis, None], tf.int32) + reach, tf.shape(images)[axis + 1])
        for axis in (0, 1)
    )
    deep = tf.reshape(content, tf.concat([tf.shape(content)[:3], [-1]], 0))
    spread = tf.einsum("nih,nijc,njw->nhwc", lines, deep, columns)
    covered = tf.einsum("nih,njw->nhw", lines, columns)
    covered = covered[..., None] if images.shape.rank == 4 else covered
    return tf.where(covered > 0, tf.reshape(spread, tf.shape(images)), images)


def span(changed: np.ndarray) -> np.ndarray:
    """For a boolean batch of images: the side of the smallest square that covers all that is marked in each."""
    marked: Any = changed.reshape(*changed.shape[:3], -1).any(axis=3)
    sides = [
        np.where(hit.any(axis=1), hit.shape[1] - hit[:, ::-1].argmax(axis=1) - hit.argmax(axis=1), 0)
        for hit in (marked.any(axis=2), marked.any(axis=1))
    ]
    return np.maximum(*sides)
