"""What images and signals share: checking an array, shaping it for a model, dense layers, and serving floats."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core.errors import InputError
from mtd_tf.core.stored_rows import as_rows, mapped
from mtd_tf.defense.classifiers import input_spec
from mtd_tf.modalities.base import Range
from mtd_tf.serving.signature import Signature, demand, demand_shape


def numeric_array(x: Any) -> np.ndarray:
    try:
        x = as_rows(x)
    except ValueError:
        raise InputError("The inputs differ in size. Bring them to the one size that you serve.") from None
    if x.dtype.kind not in "biuf" or x.ndim < 2 or not x.size:
        raise InputError(
            f"Expected numbers with a row per input. Received: dtype={x.dtype.name}, shape={x.shape}"
        )
    if x.dtype.kind == "f":
        is_finite = mapped(lambda part: np.isfinite(part).reshape(len(part), -1).all(axis=1), x)
        if not is_finite.all():
            raise InputError(f"Input {is_finite.argmin()} (counted from 0) holds NaN or infinity.")
    return mapped(np.float32, x) if x.dtype.kind == "b" else x


def in_shape(x: np.ndarray, shape: tuple[int | None, ...]) -> np.ndarray:
    """`x` with rows of `shape`, where that takes only flattening, unflattening or an axis of length 1."""
    row = x.shape[1:]
    fits = all(wanted in (None, found) for wanted, found in zip(shape, row, strict=False))
    if len(row) == len(shape) and fits:
        return x
    if len(shape) == len(row) + 1 and shape[-1] == 1 and None in shape:
        return in_shape(x.reshape(*x.shape, 1), shape)
    known = [size for size in shape if size is not None]
    found, wanted = ([size for size in sizes if size != 1] for sizes in (row, known))
    is_flat = min(len(found), len(wanted)) == 1 and math.prod(found) == math.prod(wanted)
    if len(known) < len(shape) or not (found == wanted or is_flat):
        raise InputError(f"The model takes inputs of shape {shape}, and these have shape {row}.")
    return x.reshape(len(x), *known)


def shaped_for(model: keras.Model, x: np.ndarray) -> np.ndarray:
    spec = input_spec(model)
    return x if spec is None else in_shape(x, tuple(spec.shape[1:]))


def in_bands(
    function: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor, rows: tf.Tensor | int, spec: tf.TensorSpec
) -> tf.Tensor:
    """In a graph: `function` of so many `rows` of `x` at a time, which bounds its memory. `spec` is the result's."""
    count = (tf.shape(x)[0] + rows - 1) // rows

    def step(number: tf.Tensor, done: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
        return number + 1, done.write(number, function(x[number * rows : (number + 1) * rows]))

    bands = tf.TensorArray(spec.dtype, count, infer_shape=False, element_shape=spec.shape)
    _, bands = tf.while_loop(lambda number, _: number < count, step, (0, bands), parallel_iterations=1)
    return tf.ensure_shape(bands.concat(), spec.shape)


def flat_dense(x: keras.KerasTensor, *widths: int) -> keras.KerasTensor:
    x = keras.layers.Flatten()(x)
    for width in widths:
        x = keras.layers.Dense(width, activation="relu")(x)
    return x


def float_signature(spec: tf.TensorSpec, value_range: Range | None = None) -> Signature:
    shape = tuple(spec.shape[1:])

    def prepare(request: dict[str, tf.Tensor]) -> tf.Tensor:
        x = demand_shape(request["inputs"], shape, "inputs")
        if value_range is not None:
            message = "`inputs` must be from {:g} to {:g}.".format(*value_range)
            x = demand((x >= float(value_range[0])) & (x <= float(value_range[1])), message, x)
        return demand(tf.math.is_finite(x), "`inputs` must be finite: it holds NaN or infinity.", x)

    specs = {"inputs": tf.TensorSpec(spec.shape, tf.float32)}
    return Signature(specs, prepare, lambda x: {"inputs": x.astype(np.float32)})
