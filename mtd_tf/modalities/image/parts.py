"""Images, from file to served label."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core.errors import InputError
from mtd_tf.core.stored_rows import mapped
from mtd_tf.data.rows import Rows
from mtd_tf.defense.classifiers import input_spec
from mtd_tf.defense.keyed_xor import KeyedXOR
from mtd_tf.defense.member import KeepPixels, Member
from mtd_tf.modalities import base
from mtd_tf.modalities.arrays import float_signature, in_shape, numeric_array, shaped_for
from mtd_tf.modalities.base import GivenThreat, Range
from mtd_tf.modalities.image import architectures as bodies
from mtd_tf.modalities.image.adapter import behind_bytes, preprocessed
from mtd_tf.modalities.image.layers import ScalePixels
from mtd_tf.modalities.image.physical.threat import physical_threat
from mtd_tf.modalities.image.pixels import fits, range_of, takes_floats, to_bytes, to_floats
from mtd_tf.modalities.image.reading.decoding import decoded
from mtd_tf.modalities.image.reading.reader import file_sizes, image_chunks, read_images
from mtd_tf.modalities.image.settings import ARCHITECTURES, MAX_SIDE, ImageSettings
from mtd_tf.modalities.image.threat import PixelThreat
from mtd_tf.modalities.units import pixel_range
from mtd_tf.serving.signature import MAX_REQUEST_PIXELS, Signature, demand, demand_shape, file_pixels
from mtd_tf.threats.base import Threat
from mtd_tf.threats.box import BoxThreat, FewFeaturesThreat
from mtd_tf.threats.geometry import by_feature
from mtd_tf.threats.settings import ThreatSettings

_FEWEST_FILES = 128
"""A request may always hold so many files of the members' own size."""
_PHOTOGRAPH_LEVELS, _PHOTOGRAPH_L2 = 2, 0.5
"""Default budgets. At 8 levels, hardening undoes most of what pretraining gives."""


def image_signatures(spec: tf.TensorSpec, settings: ImageSettings) -> dict[str, Signature]:
    shape = tuple(spec.shape[1:])

    def from_bytes(request: dict[str, tf.Tensor]) -> tf.Tensor:
        return demand_shape(request["inputs"], shape, "inputs")

    def from_integers(request: dict[str, tf.Tensor]) -> tf.Tensor:
        x = from_bytes(request)
        return tf.cast(demand((x >= 0) & (x <= 255), "`inputs` must be pixels from 0 to 255.", x), tf.uint8)

    def from_files(request: dict[str, tf.Tensor]) -> tf.Tensor:
        files = demand_shape(request["inputs"], (), "inputs")
        # A small file grows to the members' size.
        area, most = shape[0] * shape[1], max(MAX_REQUEST_PIXELS, _FEWEST_FILES * shape[0] * shape[1])
        total = tf.reduce_sum(tf.maximum(file_pixels(files), area))
        files = demand(total <= most, f"A request may hold at most {most:,} pixels. Send fewer files.", files)
        decode, image = partial(decoded, shape=shape, settings=settings), tf.TensorSpec(shape, tf.uint8)
        # One large image in memory at a time.
        return tf.map_fn(decode, files, fn_output_signature=image, parallel_iterations=1)

    def as_files(x: np.ndarray) -> dict[str, np.ndarray]:
        return {"inputs": np.array([tf.io.encode_png(image).numpy() for image in x], object)}

    # int32 is the default because TF Serving's JSON parser would wrap 300 to 44 in a uint8.
    integers = {"inputs": tf.TensorSpec(spec.shape, tf.int32)}
    signatures = {
        "serving_default": Signature(integers, from_integers, lambda x: {"inputs": x.astype(np.int32)}),
        "uint8": Signature({"inputs": spec}, from_bytes, lambda x: {"inputs": x}),
    }
    if len(shape) == 3 and shape[-1] in (1, 3):
        files = {"inputs": tf.TensorSpec([None], tf.string)}
        signatures["encoded"] = Signature(files, from_files, as_files, crops=settings.crop is not None)
    return signatures


class ImageReader(base.Reader[ImageSettings]):
    def read(self, path: Path, *, labelled: bool, label: str | None = None) -> Rows:
        settings = self.settings.model_copy(update={"range": self.settings.range or (0, 255)})
        return read_images(path, settings, labelled=labelled, classes=self.classes)

    def read_in_chunks(self, path: Path) -> Iterator[Rows]:
        is_fixed = self.settings.size and self.settings.channels
        return image_chunks(path, self.settings) if is_fixed else super().read_in_chunks(path)

    def convert(self, x: Any) -> Rows:
        x, settings = numeric_array(x), self.settings
        if settings.size:
            x = in_shape(x, (*settings.size, settings.channels or (x.shape[3] if x.ndim == 4 else 1)))
        if x.ndim == 2 and (side := math.isqrt(x.shape[1])) ** 2 == x.shape[1]:
            x = x.reshape(len(x), side, side)
        x = x.reshape(*x.shape, 1) if x.ndim == 3 else x
        if x.ndim != 4 or x.shape[3] > 64 or (x.shape[1] in (1, 3) and x.shape[3] > 4):
            raise InputError(
                f"Images must have the shape (rows, height, width, channels). Received: {x.shape}. "
                "Move the channels last, or set image.size for flat rows."
            )
        if max(x.shape[1:3]) > MAX_SIDE:
            raise InputError(f"Images may be at most {MAX_SIDE} pixels a side. Received: {x.shape[1:3]}")
        value_range = settings.range or (0, 255)
        if x.dtype != np.uint8:
            value_range = self._range_of(x)
            x = mapped(partial(to_bytes, value_range=value_range), x)
        found = {"size": x.shape[1:3], "channels": x.shape[3], "range": value_range}
        return Rows(x, settings.model_copy(update=found))

    def _range_of(self, x: np.ndarray) -> Range:
        known = self.settings.range
        # Floats from 0 to 1 are never nearly black pictures in bytes.
        if known is None or (known == (0, 255) and x.dtype.kind == "f" and fits(x, (-1, 1))):
            return range_of(x)
        # New data may pass the training data's extremes a little; far past them it is in another unit.
        slack = (known[1] - known[0]) / 2
        if x.min() < known[0] - slack or x.max() > known[1] + slack:
            range_of(x, known)
        return known

    def summary(self) -> str:
        size, channels, limits = self.settings.size, self.settings.channels, self.settings.range or (0, 255)
        assert size is not None
        colour = {1: "grey", 3: "colour"}.get(channels or 0, f"{channels}-channel")
        scaled = "" if limits == (0, 255) else ", {:g} to {:g} read as 0 to 255".format(*limits)
        return "{}x{} {} images{}".format(*size, colour, scaled)


def _default_budget(x: np.ndarray) -> float:
    """The customary budget, as a share of the contrast that the images really have."""
    contrast = int(x.max()) - int(x.min())
    if bodies.is_photograph(x):  # Rounding down would halve it for want of one white pixel.
        return max(1, round(_PHOTOGRAPH_LEVELS * contrast / 255)) / 255
    customary = 0.1 if x.shape[-1] == 1 else 8 / 255
    levels = max(1, int(customary * contrast + 1e-6))
    return customary if levels == int(customary * 255 + 1e-6) else levels / 255


class ImageBuilder(base.MemberBuilder[ImageSettings]):
    architectures = base.bodies_by_name(ARCHITECTURES, bodies, "mtd_tf.papers.architectures:IMAGE")
    for_intervals = ("saturating",)
    undefended_forms: ClassVar = {"thresholded": "strided"}

    def defaults(self, x: np.ndarray, y: np.ndarray) -> dict[str, Any]:
        return {
            "threat": {"epsilon": _default_budget(x)},
            "pool": {"architectures": ["strided", "strided_deep", "patches", "pooled", "strided_wide"]},
        }

    def encoder(self, x: np.ndarray, y: np.ndarray, *, keyed: bool, shared: bool) -> keras.Model:
        # Floats and flat rows occur when this is a surrogate for a user's own model.
        pixels = keras.Input(x.shape[1:], dtype=x.dtype.name)
        if x.dtype != np.uint8:
            low, high = range_of(x)
            scaled = keras.layers.Rescaling(1 / (high - low), -low / (high - low))(pixels)
        elif keyed:
            # Without centring, the key itself is most of what the network sees.
            xor = KeyedXOR()
            hidden = ScalePixels()(xor(pixels))
            sample = np.asarray(x[:: max(1, len(x) // 10_000, x.size // 30_000_000)])
            mean = (sample ^ xor.key.numpy()).mean(axis=0) / 255
            moments = {"mean": mean.tolist(), "variance": np.full_like(mean, 0.25).tolist()}
            scaled = keras.layers.Normalization(tuple(range(1, x.ndim)), **moments)(hidden)
        else:
            scaled = ScalePixels(dead_zone=self.settings.dead_zone)(pixels)
        if x.ndim != 4:
            side = math.isqrt(x[0].size)
            height = side if side**2 == x[0].size else x.shape[1]
            scaled = keras.layers.Reshape((height, x[0].size // height, 1))(scaled)
        return keras.Model(pixels, scaled, name="encoder")

    def defaults_under(self, threat: ThreatSettings, x: np.ndarray) -> dict[str, Any]:
        if threat.norm == "l2" and bodies.is_photograph(x):
            return {"threat": {"epsilon": _PHOTOGRAPH_L2}}
        return {"threat": {"epsilon": 1}} if threat.norm == "l0" else {}

    def pool_recipe(
        self, networks: Sequence[str] | None, x: np.ndarray, y: np.ndarray, *, pretrained: bool
    ) -> dict[str, Any]:
        return bodies.photograph_recipe(x, y, self.settings, networks, pretrained=pretrained)

    def narrowed(self, x: np.ndarray, features: np.ndarray) -> np.ndarray:
        return mapped(lambda part: by_feature(part)[:, features, None], x)

    def widened(self, member: Member, x: np.ndarray, features: np.ndarray) -> Member:
        scaled = keras.Input(x.shape[1:])
        body = keras.Model(scaled, member.body(KeepPixels(features.tolist())(scaled)), name="body")
        return Member(self.encoder(x, x, keyed=False, shared=False), body, member.name)

    def augment(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        # One column holds the scattered pixels of a split member.
        return x if x.ndim != 4 or x.shape[2] == 1 else bodies.varied(x, self.settings, rng)


class ImageThreatBuilder(base.ThreatBuilder[ImageSettings]):
    def build(self, settings: ThreatSettings, x: np.ndarray, model: keras.Model | None = None) -> Threat:
        if not settings.physical:
            return self._pixel_budget(settings, x)
        pixels = self._pixel_budget(settings, x) if settings.epsilon else None
        value_range = (0, 255) if x.dtype == np.uint8 else range_of(x, settings.range)
        return physical_threat(settings, x, pixels, value_range, self.settings.size)

    def _pixel_budget(self, settings: ThreatSettings, x: np.ndarray) -> BoxThreat:
        assert settings.epsilon is not None
        if settings.norm == "l0":
            value_range = (0, 255) if x.dtype == np.uint8 else range_of(x, settings.range)
            if x.ndim == 4 and x.shape[1] <= 4 < x.shape[3]:
                raise InputError(
                    f"With the norm l0, a pixel's channels must be the last axis, and these images have the shape "
                    f"{x.shape[1:]}. Move the channels last, and put a Permute layer before the model."
                )
            # A flat row does not say which values are the channels of one pixel.
            unit = "pixel" if x.ndim > 2 else "value"
            return FewFeaturesThreat(settings.epsilon, value_range=value_range, unit=unit)
        if x.dtype == np.uint8:
            return PixelThreat(settings.epsilon, settings.norm)
        return PixelThreat(settings.epsilon, settings.norm, range_of(x, settings.range), whole=False)


_THUMBNAIL_SIDE = 16


class ImageServing(base.Serving[ImageSettings]):
    def signatures(self, spec: tf.TensorSpec) -> dict[str, Signature]:
        if spec.dtype.is_integer:
            return image_signatures(tf.TensorSpec(spec.shape, tf.uint8), self.settings)
        return {"serving_default": float_signature(spec, self.settings.range)}

    def sample_inputs(self, spec: tf.TensorSpec) -> np.ndarray:
        pixels = np.random.default_rng(0).integers(256, size=(16, *spec.shape[1:]), dtype=np.uint8)
        return pixels if spec.dtype.is_integer else to_floats(pixels, self.settings.range or (0, 1))

    def fingerprint(self, x: tf.Tensor) -> tf.Tensor:
        """A thumbnail, in which noise on single pixels averages out."""
        if x.shape.rank != 4:
            return super().fingerprint(x)
        window = [-(-side // _THUMBNAIL_SIDE) for side in x.shape[1:3]]
        small = tf.nn.avg_pool2d(tf.cast(x, tf.float32), window, window, "SAME")
        return tf.reshape(small, (-1, small.shape[1:].num_elements()))


class ImageAdapter(base.Adapter[ImageSettings]):
    takes_files = True

    def settings_for_path(self, path: Path) -> ImageSettings:
        if self.settings.size is not None:
            return self.settings
        sizes = file_sizes(path)
        height, width = sizes.most_common(1)[0][0]
        if len(sizes) > 1 or max(height, width) > MAX_SIDE:
            count = len(sizes)
            found = f"have {count} sizes, most often" if count > 1 else f"are over {MAX_SIDE} a side, at"
            raise InputError(
                f"The model takes images of any size, and these {found} {height}x{width}. Give the size that "
                "you serve: --set 'image.size=[HEIGHT, WIDTH]', or overrides={'image.size': [HEIGHT, WIDTH]} in Python."
            )
        return self.settings.model_copy(update={"size": (height, width)})

    def settings_for(self, model: keras.Model, x: Any = None) -> ImageSettings:
        spec = input_spec(model)
        if not isinstance(spec, tf.TensorSpec) or len(spec.shape) < 3:
            return self.settings
        height, width, channels = (*spec.shape[1:], 1)[:3]
        size = (height, width) if height and width else self.settings.size
        return self.settings.model_copy(update={"size": size, "channels": channels or self.settings.channels})

    def range_for(
        self, model: keras.Model, xs: Sequence[Any], y: np.ndarray, threat: GivenThreat, *, is_stated: bool
    ) -> Range | None:
        arrays = [shaped_for(model, numeric_array(x)) for x in xs]
        stated = super().range_for(model, xs, y, threat, is_stated=is_stated)
        is_declared = is_stated or isinstance(threat, Threat)
        return pixel_range(model, arrays, y, stated, is_declared_image=is_declared)

    def inputs_for(self, model: keras.Model, x: Any, value_range: Range | None) -> np.ndarray:
        x, spec = shaped_for(model, numeric_array(x)), input_spec(model)
        if spec is None and x.dtype == np.uint8 and not takes_floats(model, x):
            return x
        if spec is not None and spec.dtype.is_integer:
            if x.min() < 0 or x.max() > 255 or (x.dtype.kind == "f" and any((row % 1).any() for row in x)):
                raise InputError(
                    f"The model takes whole pixels from 0 to 255, and these are {x.dtype.name} values from "
                    f"{x.min():g} to {x.max():g}. Scale and round them first."
                )
            return x if x.dtype == np.uint8 else mapped(np.uint8, x)
        wanted = value_range or range_of(x)
        if x.dtype.kind == "f" or range_of(x) != (0, 255):
            limits = np.array(range_of(x, wanted), np.float32)
            return mapped(lambda part: part.astype(np.float32).clip(*limits), x)
        return mapped(np.uint8 if wanted == (0, 255) else partial(to_floats, value_range=wanted), x)

    def as_member(
        self, model: keras.Model, x: np.ndarray, y: np.ndarray, value_range: Range | None
    ) -> keras.Model:
        if self.settings.standardisation is not None:
            return preprocessed(model, self.settings, x.shape[1:])
        return behind_bytes(model, x, y, value_range, self.settings.range)


PARTS = base.Parts(ImageReader, ImageBuilder, ImageThreatBuilder, ImageServing, ImageAdapter)
