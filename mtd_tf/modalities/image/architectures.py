"""Bodies for images of any size and channel count, which `settings.py` lists, and the recipe for photographs.

The strided ones stride where others pool, which makes adversarial training affordable on a CPU.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import KerasTensor, initializers, layers

from mtd_tf.modalities.arrays import flat_dense
from mtd_tf.modalities.image.settings import MAX_SHIFT, ImageSettings

_SMALLEST_SIDE = 24
_EPOCHS, _FEWEST_ROWS_SEEN = 14, 40_000
_TUNING_EPOCHS, _FEWEST_ROWS_TUNED = 7, 21_000
_ROWS_FOR_MIRRORS, _THUMBNAIL = 2000, 12
_THRESHOLDS, _STEEPNESS = (0.33, 0.5, 0.67), 600.0


def convolution(x: KerasTensor, filters: int, size: int = 3, stride: int = 1) -> KerasTensor:
    """Small images keep more of their resolution: there is too little to throw away."""
    if min(x.shape[1:3]) <= 8 and x.shape[-1] <= 4:
        size, stride = 3, max(1, stride // 2)
    return layers.Conv2D(filters, size, stride, padding="same", activation="relu")(x)


def pool(x: KerasTensor, kind: type[layers.Layer] = layers.MaxPooling2D) -> KerasTensor:
    return kind(2, padding="same")(x) if max(x.shape[1:3]) > 4 else x


def head(x: KerasTensor, *widths: int) -> KerasTensor:
    """Halves large feature maps first, so that the dense layers' size does not grow with the image."""
    while x.shape[1] * x.shape[2] > 81:
        x = convolution(x, x.shape[-1], 3, 2)
    return flat_dense(x, *widths)


def thumbnail(x: KerasTensor) -> KerasTensor:
    factor = -(-max(x.shape[1:3]) // 48)
    return layers.AveragePooling2D(factor, padding="same")(x) if factor > 1 else x


def mlp(x: KerasTensor, widths: tuple[int, ...] = (256, 128)) -> KerasTensor:
    return flat_dense(thumbnail(x), *widths)


def mlp_wide(x: KerasTensor) -> KerasTensor:
    return mlp(x, (768,))


def strided(x: KerasTensor) -> KerasTensor:
    return head(convolution(convolution(x, 24, 4, 2), 48, 4, 2), 192)


def strided_deep(x: KerasTensor) -> KerasTensor:
    return head(convolution(convolution(convolution(x, 24, 5, 2), 40, 3, 2), 48), 128)


def strided_wide(x: KerasTensor) -> KerasTensor:
    return head(convolution(convolution(x, 32, 6, 2), 64, 3, 2), 256)


def patches(x: KerasTensor) -> KerasTensor:
    return head(convolution(convolution(x, 64, 8, 4), 64), 128, 128)


def pooled(x: KerasTensor) -> KerasTensor:
    return head(convolution(pool(convolution(x, 32, 5, 2), layers.AveragePooling2D), 64), 192)


def global_max(x: KerasTensor) -> KerasTensor:
    """For turns and shifts. It keeps each feature's largest value, wherever that lies."""
    x = convolution(convolution(layers.Rescaling(2.0)(x), 24, 5, 2), 64, 3, 2)
    while x.shape[1] * x.shape[2] > 81:
        x = convolution(x, 64, 3, 2)
    for filters in (96, 160):
        x = layers.Conv2D(filters, 3, 1, "valid" if min(x.shape[1:3]) > 3 else "same", activation="relu")(x)
    return flat_dense(layers.MaxPooling2D(x.shape[1:3])(x), 160)


def residual(x: KerasTensor) -> KerasTensor:
    """For photographs. On a CPU batch normalisation costs as much as a convolution, so each branch starts small
    in its place (Zhang et al., "Fixup Initialization"). A smooth activation gives a one-step attack a truer
    gradient (Xie et al., "Smooth Adversarial Training"). Most of the work lies before `stage_3`."""

    def conv(x: KerasTensor, filters: int, size: int, stride: int = 1, gain: float = 1.5) -> KerasTensor:
        start = initializers.VarianceScaling(gain)
        return layers.Conv2D(filters, size, stride, "same", activation="silu", kernel_initializer=start)(x)

    x = layers.Rescaling(4.0, -2.0)(x)
    # The first stride brings a larger image to about 16 by 16, so that it costs little more.
    stride = max(2, round(max(x.shape[1:3]) / 16))
    for stage, (filters, size, step) in enumerate(((32, stride + 2, stride), (96, 3, 2), (192, 3, 2)), 1):
        x = conv(x, filters, size, step)
        x = layers.Add(name=f"stage_{stage}")([x, conv(x, filters, 3, gain=0.2)])
    x = layers.Add()([x, layers.Conv2D(192, 1, kernel_initializer="zeros")(conv(x, 384, 1))])
    return layers.Flatten()(layers.AveragePooling2D(2, padding="same")(x))


def saturating(x: KerasTensor) -> KerasTensor:
    """For interval training. A unit that is sure to be fully on adds no width, just as one that is off: after Lyu
    et al., "Towards Evaluating and Training Verifiably Robust Neural Networks"."""

    def conv(x: KerasTensor, filters: int, size: int, stride: int) -> KerasTensor:
        side = min(x.shape[1:3])
        padding = "valid" if side > 10 and x.shape[-1] > 4 else "same"
        return layers.Conv2D(filters, size, stride if side > 8 else 1, padding, activation="relu6")(x)

    # Scaled so that a white pixel can turn a unit fully on.
    x = conv(conv(layers.Rescaling(6.0)(x), 24, 4, 2), 48, 4, 2)
    while x.shape[1] * x.shape[2] > 81:
        x = conv(x, 64, 3, 2)
    return layers.Rescaling(2 / 3)(layers.Dense(640, "relu6")(layers.Flatten()(x)))


def thresholded(x: KerasTensor) -> KerasTensor:
    """For interval training on ink and paper. Each pixel is read at three thresholds, of which a small change can
    cross only the nearest. Batch normalisation follows Shi et al., "Fast Certified Robust Training with Short Warmup".
    """

    def normalised(x: KerasTensor) -> KerasTensor:
        return layers.Activation("relu")(layers.BatchNormalization(momentum=0.9)(x))

    def conv(x: KerasTensor, filters: int, size: int, stride: int) -> KerasTensor:
        side = min(x.shape[1:3])
        padding = "valid" if side > 10 else "same"
        return normalised(layers.Conv2D(filters, size, stride if side > 8 else 1, padding)(x))

    # Steep ramps, each a branch of its own, so that attacks can read them as tables of a pixel's values.
    ramps = (layers.Rescaling(_STEEPNESS, 3 - _STEEPNESS * threshold)(x) for threshold in _THRESHOLDS)
    x = layers.Concatenate()([layers.Activation("relu6")(ramp) for ramp in ramps])
    x = conv(conv(conv(x, 16, 3, 1), 32, 4, 2), 64, 4, 2)
    while x.shape[1] * x.shape[2] > 81:
        x = conv(x, 64, 3, 2)
    return layers.Rescaling(2 / 3)(normalised(layers.Dense(512)(layers.Flatten()(x))))


def is_photograph(x: np.ndarray) -> bool:
    return x.ndim == 4 and x.shape[3] == 3 and min(x.shape[1:3]) >= _SMALLEST_SIDE


def photograph_recipe(
    x: np.ndarray, y: np.ndarray, settings: ImageSettings, networks: Sequence[str] | None, *, pretrained: bool
) -> dict[str, Any]:
    """Config values for residual members, or for members that start from a trained network."""
    if not pretrained and (set(networks) != {"residual"} if networks else not is_photograph(x)):
        return {}
    epochs, fewest = (_TUNING_EPOCHS, _FEWEST_ROWS_TUNED) if pretrained else (_EPOCHS, _FEWEST_ROWS_SEEN)
    training: dict[str, Any] = {"epochs": int(np.clip(math.ceil(fewest / len(y)), epochs, 100))}
    if pretrained:
        training["batch_size"] = 32
    else:
        training |= {"optimizer": "muon", "learning_rate": 0.004, "weight_decay": 0.05}
        training["batch_size"] = 128 if len(y) >= 10_000 else 64
    if not is_photograph(x):
        return {"training": training}
    # A pretrained network soon learns its attacked training images by heart, so they vary more.
    shift, noise = min(x.shape[1:3]) // (8 if pretrained else 16), 2.0 if pretrained else 1.0
    image = {"shift": min(shift, MAX_SHIFT), "flip": mirrors_keep_class(x, y)}
    return {
        "training": training | {"method": "n-fgsm", "noise": noise, "averaging": 0.05},
        "image": {key: value for key, value in image.items() if key not in settings.model_fields_set},
        "pool": {} if pretrained else {"architectures": ["residual"], "backbone": "stage_3"},
    }


def mirrors_keep_class(x: np.ndarray, y: np.ndarray) -> bool:
    """Whether nearest neighbours know each class as well in a mirror. For arrows, digits or road signs they do not."""
    from sklearn.neighbors import KNeighborsClassifier

    rows = np.random.default_rng(0).permutation(len(y))[:_ROWS_FOR_MIRRORS]
    down, across = (np.linspace(0, side, _THUMBNAIL, endpoint=False).astype(int) for side in x.shape[1:3])

    def shrunk(image: np.ndarray) -> np.ndarray:
        sums = np.add.reduceat(np.add.reduceat(image, down, dtype=np.float32), across, axis=1)
        areas = np.outer(np.diff(down, append=x.shape[1]), np.diff(across, append=x.shape[2]))
        means = sums / areas[..., None]
        return ((means - means.mean()) / (means.std() + 1)).ravel()

    known, asked = np.array_split(rows, 2)
    neighbours = KNeighborsClassifier(1).fit([shrunk(x[row]) for row in known], y[known])
    plain, mirrored = (
        neighbours.predict([shrunk(x[row][:, ::step]) for row in asked]) == y[asked] for step in (1, -1)
    )
    lost, gained = (np.bincount(y[asked], changed) for changed in (plain & ~mirrored, mirrored & ~plain))
    return bool((lost - gained <= 3 * np.sqrt(lost + gained)).all())


def varied(x: np.ndarray, settings: ImageSettings, rng: np.random.Generator) -> np.ndarray:
    """Random crops of the padded images, and mirror images."""
    if shift := settings.shift:
        padded = np.pad(x, ((0, 0), (shift, shift), (shift, shift), (0, 0)), mode="edge")
        views = np.lib.stride_tricks.sliding_window_view(padded, x.shape[1:3], axis=(1, 2))
        down, across = rng.integers(2 * shift + 1, size=(2, len(x)))
        x = np.moveaxis(views[np.arange(len(x)), down, across], 1, -1)
    return np.where(rng.random((len(x), 1, 1, 1)) < 0.5, x[:, :, ::-1], x) if settings.flip else x
