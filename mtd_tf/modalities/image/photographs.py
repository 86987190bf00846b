"""The recipe for colour photographs, and the variations that training shows of them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mtd_tf.modalities.image.settings import ImageSettings

_SMALLEST_SIDE = 24
_EPOCHS, _FEWEST_ROWS_SEEN = 14, 40_000
_TUNING_EPOCHS, _FEWEST_ROWS_TUNED = 6, 5_000
_ROWS_FOR_MIRRORS, _THUMBNAIL = 2000, 12


def is_photograph(x: np.ndarray) -> bool:
    return x.ndim == 4 and x.shape[3] == 3 and min(x.shape[1:3]) >= _SMALLEST_SIDE


def recipe(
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
    image = {"shift": min(x.shape[1:3]) // 16, "flip": mirrors_keep_class(x, y)}
    return {
        "training": training | {"method": "n-fgsm", "noise": 1.0, "averaging": 0.05},
        "image": {key: value for key, value in image.items() if key not in settings.model_fields_set},
        "pool": {} if pretrained else {"architectures": ["residual"], "backbone": "stage_3"},
    }


def mirrors_keep_class(x: np.ndarray, y: np.ndarray) -> bool:
    """Whether nearest neighbours know each class as well in a mirror. For arrows, digits or road signs they do not."""
    from sklearn.neighbors import KNeighborsClassifier

    rows = np.random.default_rng(0).permutation(len(y))[:_ROWS_FOR_MIRRORS]
    down, across = (np.linspace(0, side, _THUMBNAIL, endpoint=False).astype(int) for side in x.shape[1:3])

    def thumbnail(image: np.ndarray) -> np.ndarray:
        sums = np.add.reduceat(np.add.reduceat(image, down, dtype=np.float32), across, axis=1)
        means = (
            sums / np.outer(np.diff(down, append=x.shape[1]), np.diff(across, append=x.shape[2]))[..., None]
        )
        return ((means - means.mean()) / (means.std() + 1)).ravel()

    known, asked = np.array_split(rows, 2)
    neighbours = KNeighborsClassifier(1).fit([thumbnail(x[row]) for row in known], y[known])
    plain, mirrored = (
        neighbours.predict([thumbnail(x[row][:, ::step]) for row in asked]) == y[asked] for step in (1, -1)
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
