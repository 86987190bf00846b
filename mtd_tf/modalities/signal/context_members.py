"""Members that read a beat in its patient's context: their encoder, their body and what they are trained on."""

from collections.abc import Sequence

import keras
import numpy as np
from keras import KerasTensor, layers

from mtd_tf.modalities.base import Architecture
from mtd_tf.modalities.signal.context import FALL, INTERVALS, IRREGULAR_SECONDS, RISE, VALUE, Layout

_RATIOS = [(interval, mean) for interval in ("before", "after") for mean in ("recent", "long run")]
_RATIO_SCALE = 4.0
"""A beat that is a quarter early then counts as much as a millivolt."""
_IRREGULARITY_SCALE = 40.0
_INVERTED_SHARE, _FIBRILLATING_SHARE = 0.3, 0.1
_SELDOM = {"F": 0.3, "Q": 0.3}
"""Few patients have these, so a member that leans toward them only takes other patients' normal beats for them."""


def context_encoder(layout: Layout) -> keras.Model:
    """One fixed linear map. It gives the beat and its difference from the usual one, each less its baseline, as
    (steps, the two, leads), then the logarithms of the intervals' ratios to their means, and the irregularity."""
    level = np.eye(layout.steps) - 1 / layout.steps
    # Rows: own, usual. Columns: the beat, the difference.
    shapes = np.einsum("ab,st,lm->asltbm", [[1, 1], [0, -1]], level, np.eye(layout.leads))
    kernel = np.zeros((layout.shape[0], layout.voltages + len(_RATIOS) + 1), np.float32)
    kernel[-1, -1] = _IRREGULARITY_SCALE
    kernel[: layout.voltages, : layout.voltages] = shapes.reshape(layout.voltages, -1)
    for column, pair in enumerate(_RATIOS, layout.voltages):
        kernel[[layout.voltages + INTERVALS.index(name) for name in pair], column] = (
            _RATIO_SCALE,
            -_RATIO_SCALE,
        )
    raw = keras.Input(layout.shape)
    values = layers.Flatten()(layers.Cropping1D((0, 2))(layers.Permute((2, 1))(raw)))
    compare = layers.Dense(kernel.shape[1], use_bias=False, trainable=False)
    encoder = keras.Model(raw, layers.Reshape((-1, 1))(compare(values)), name="encoder")
    compare.set_weights([kernel])
    return encoder


def with_rhythm(architecture: Architecture, layout: Layout) -> Architecture:
    """`architecture` reads the shapes, and sums them up in a few numbers that are weighed with the rhythm."""

    def body(x: KerasTensor) -> KerasTensor:
        shapes = layers.Reshape((layout.steps, -1))(layers.Cropping1D((0, len(_RATIOS) + 1))(x))
        rhythm = layers.Flatten()(layers.Cropping1D((layout.voltages, 0))(x))
        both = [layers.Dense(8)(architecture(shapes)), layers.Dense(32, activation="relu")(rhythm)]
        return layers.Dense(64, activation="relu")(layers.Concatenate()(both))

    return body


def class_weights(classes: Sequence[str]) -> np.ndarray | None:
    return np.array([_SELDOM.get(name, 1.0) for name in classes]) if classes else None


def recombined(x: np.ndarray, names: np.ndarray, layout: Layout, rng: np.random.Generator) -> np.ndarray:
    """Swaps parts among the inputs, whose AAMI classes are `names`, in ways that keep each one's class.

    A few patients have most of the ectopic beats and of the irregular rhythm, and a member would learn those patients.
    """
    varied, early, normal = x.copy(), np.flatnonzero(names == "S"), np.flatnonzero(names == "N")
    # A beat from the ventricles may come in any rhythm.
    others = np.flatnonzero(np.isin(names, ["V", "F", "Q"]))
    varied[others, -1] = x[rng.integers(len(x), size=len(others)), -1]
    if not len(early) or not len(normal):
        return varied
    # An S beat is conducted as its patient's usual beat is, whatever that looks like.
    own, shapes = layout.shapes(x[early])[..., VALUE], layout.shapes(x[rng.choice(normal, len(early))])
    shapes[:, 0, ..., VALUE] = shapes[:, 1, ..., VALUE] + own[:, 0] - own[:, 1]
    varied[early, : layout.voltages] = shapes.reshape(len(early), -1, 3)
    # In atrial fibrillation, an early beat of the usual shape is a normal one.
    chosen = normal[rng.random(len(normal)) < _FIBRILLATING_SHARE]
    varied[chosen, layout.voltages :] = x[rng.choice(early, len(chosen)), layout.voltages :]
    varied[chosen, -1] = IRREGULAR_SECONDS, 0, 0
    return varied


def rescaled(x: np.ndarray, gain: np.ndarray, layout: Layout, rng: np.random.Generator) -> np.ndarray:
    """The inputs that the signal would give at another gain, and for some rows upside down."""
    shapes = layout.shapes(x) * gain.reshape(-1, 1, 1, 1, 1)
    rows = rng.random(len(x)) < _INVERTED_SHARE
    inverted = shapes[rows][..., [VALUE, RISE, FALL]] * np.array([-1, 1, 1], np.float32)
    inverted[:, :, layout.qrs] = inverted[:, :, layout.qrs][:, :, ::-1]
    shapes[rows] = inverted
    return np.concatenate([shapes.reshape(len(x), -1, 3), x[:, layout.voltages :]], axis=1)
