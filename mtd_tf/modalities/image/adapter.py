"""A user's own image network as a member, split into an encoder and a body so that it can be hardened."""

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.defense.classifiers import input_spec, is_pool
from mtd_tf.defense.keyed_xor import KeyedXOR
from mtd_tf.defense.member import Member, as_member
from mtd_tf.modalities.arrays import shaped_for
from mtd_tf.modalities.base import Range
from mtd_tf.modalities.image.layers import ScalePixels, Standardise
from mtd_tf.modalities.image.pixels import SAY_RANGE, float_logits, scales_bytes, working_ranges
from mtd_tf.modalities.image.settings import ImageSettings
from mtd_tf.threats.array_view import on_floats


def behind_bytes(
    model: keras.Model, x: np.ndarray, y: np.ndarray, stated: Range | None, of_data: Range | None
) -> keras.Model:
    """The same weights behind uint8 inputs shaped like `x`. A float network gets the range that it expects."""
    spec, row = input_spec(model), shaped_for(model, x[:1]).shape[1:]
    pixels, features = keras.Input(x.shape[1:], dtype="uint8"), keras.Input(row)
    seen = keras.layers.Reshape(row, name="in_own_shape")(pixels)
    if spec is None or not spec.dtype.is_integer:
        network = model
        value_range = stated or _expected_range(model, shaped_for(model, x), y, of_data or (0, 255))
    elif as_member(model):
        return model
    else:
        rest, value_range = model, (0, 255)
        first = next(layer for layer in model.layers if not isinstance(layer, keras.layers.InputLayer))
        if isinstance(first, KeyedXOR):
            seen, rest = KeyedXOR(first.key.numpy())(seen), keras.Model(first.output, model.outputs[0])
        network = on_floats(rest, tf.TensorSpec((None, *row), spec.dtype))
        if network is rest:  # Its layers need the integers themselves.
            return model
    encoder = keras.Model(pixels, ScalePixels(*value_range)(seen), name="encoder")
    return Member(encoder, keras.Model(features, network(features), name="body"), model.name)


def preprocessed(model: keras.Model, settings: ImageSettings, shape: tuple[int, ...]) -> Member:
    """The same weights behind uint8 images of `shape`, and the preprocessing that `settings` declare."""
    spec = input_spec(model)
    takes_floats = spec is None or (isinstance(spec, tf.TensorSpec) and spec.dtype.is_floating)
    if is_pool(model) or not takes_floats:
        raise InputError(
            f"Preprocessing is for one network of floats, and {model.name!r} is none. Leave it out."
        )
    mean, std = settings.standardisation or ([0.0], [1.0])
    if {len(mean), len(std)} - {1, shape[-1]}:
        raise InputError(
            f"The preprocessing is for {max(len(mean), len(std))} channels, and the images have {shape[-1]}."
        )
    pixels, scaled = keras.Input(shape, dtype="uint8"), keras.Input(shape)
    standard = Standardise(mean, std, settings.preprocess == "caffe")(scaled)
    row = shaped_for(model, np.empty((1, *shape))).shape[1:]
    if scales_bytes(model, row):
        raise InputError(
            f"{model.name!r} scales pixels from 0 to 255 itself, as MobileNetV3, EfficientNet and ConvNeXt do, so they "
            "would be scaled twice. Leave out --preprocess, image.mean and image.std."
        )
    if row != shape:
        standard = keras.layers.Reshape(row, name="in_own_shape")(standard)
    encoder = keras.Model(pixels, ScalePixels()(pixels), name="encoder")
    return Member(encoder, keras.Model(scaled, model(standard), name="body"), model.name)


def _expected_range(model: keras.Model, pixels: np.ndarray, y: np.ndarray, of_data: Range) -> Range:
    """Float data shows what its owner feeds the network. Bytes do not."""
    found = working_ranges(float_logits(model), pixels, y, of_data)
    if ((0, 255) in found or not found) and scales_bytes(model, pixels.shape[1:]):
        return (0, 255)
    if of_data != (0, 255) and (of_data in found or not found):
        return of_data
    if len(found) > 1:
        tried = " and on ".join(f"{low:g} to {high:g}" for low, high in found)
        raise InputError(f"{model.name!r} takes floats, and does about as well on {tried}. {SAY_RANGE}")
    if not found and any(
        isinstance(layer, keras.layers.BatchNormalization) and np.ptp(layer.moving_mean)
        for layer in model._flatten_layers()
    ):
        log.warning(
            "Your network is pretrained, and the data cannot show which pixels it expects. Say so with --preprocess, "
            "image.mean and image.std, or threat.range."
        )
    # An untrained network works on none, and its copies learn whichever they are given.
    chosen = found[0] if found else (0, 1)
    log.info(
        "Your network takes floats, and gets pixels from %g to %g. To overrule, set threat.range.", *chosen
    )
    return chosen
