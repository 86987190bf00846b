"""Bodies for tables of any width. `settings.py` lists them.

The HybridMTD paper names only an MLP for its table. The others are the usual families for tabular data,
sized so that a pool trains in minutes on a CPU.
"""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np
from keras import KerasTensor, layers

from mtd_tf.modalities.table.members.layers import EmbedNumbers, SharedEnsemble

_MOST_EMBEDDED = 800
"""Features that a wide table's numbers share."""


def _centred(x: KerasTensor) -> KerasTensor:
    """Features lie from 0 to 1, and are mostly 0: stretching them speeds up learning."""
    return layers.Rescaling(3.0, offset=-0.5)(x)


def _dense(x: KerasTensor, *widths: int) -> KerasTensor:
    for width in widths:
        x = layers.Dense(width, activation="relu")(x)
    return x


def _mlp(x: KerasTensor, widths: tuple[int, ...]) -> KerasTensor:
    return _dense(_centred(x), *widths)


def residual(x: KerasTensor) -> KerasTensor:
    """After the ResNet of Gorishniy et al., "Revisiting Deep Learning Models for Tabular Data"."""
    x = layers.Dense(64)(_centred(x))
    for _ in range(2):
        x = layers.Add()([x, layers.Dense(64)(_dense(x, 96))])
    return layers.ReLU()(x)


def gated(x: KerasTensor) -> KerasTensor:
    """Gated linear units (Dauphin et al.)."""
    x = _centred(x)
    for width in (80, 48):
        x = layers.Multiply()([layers.Dense(width)(x), layers.Dense(width, activation="sigmoid")(x)])
    return x


def cross(x: KerasTensor) -> KerasTensor:
    """Products of features beside a plain branch, as in Wang et al.'s Deep & Cross Network."""
    first = crossed = layers.Dense(64, activation="tanh")(_centred(x))
    for _ in range(2):
        crossed = layers.Add()([crossed, layers.Multiply()([first, layers.Dense(64)(crossed)])])
    return _dense(layers.Concatenate()([crossed, _dense(_centred(x), 64)]), 48)


def _bins(x: KerasTensor, bins: int) -> KerasTensor:
    """Gives each stretch of a feature its own weights: Gorishniy et al.'s piecewise linear encoding."""
    # Hinges span the same functions as clipped bins, and leave a gradient at 0 and 1.
    hinges = [layers.ReLU()(layers.Rescaling(bins, offset=-step)(x)) for step in range(1, bins)]
    return layers.Concatenate()([_centred(x), *hinges])


def binned(x: KerasTensor) -> KerasTensor:
    return _dense(_bins(x, 4), 64, 64)


def tabm(x: KerasTensor) -> KerasTensor:
    return SharedEnsemble((64, 64), 4, 0.1)(_centred(x))


def _embedded(
    x: KerasTensor, numbers: int | None = None, *, kind: Literal["piecewise", "periodic"], size: int
) -> KerasTensor:
    """A wider `tabm`, which also reads an embedding of the first `numbers` features. `None`: of all."""
    numbers, features = x.shape[-1] if numbers is None else numbers, _centred(x)
    if numbers:
        size = int(np.clip(_MOST_EMBEDDED // numbers, 2, size))
        features = layers.Concatenate()([features, EmbedNumbers(kind, size, numbers)(x)])
    return SharedEnsemble((96, 96), 4, 0.15)(features)


def anchored(x: KerasTensor, anchors: Sequence[bool] | None = None) -> KerasTensor:
    """Linear in the numbers, with weights that a network chooses from the `anchors`: yes/no columns and categories.

    A small L2 budget cannot move those. The worst move of the rest then follows from one gradient, so hardening
    meets the true worst case, and cannot learn to mislead its own attack.
    """
    mask = np.zeros(x.shape[-1], np.float32) if anchors is None else np.array(anchors, np.float32)
    context = _dense(_centred(layers.Rescaling(mask.tolist())(x)), 64, 48)
    numbers = layers.Dense(32)(layers.Rescaling((8 * (1 - mask)).tolist())(x))
    gates = layers.Dense(32, activation="sigmoid")(context)
    return layers.Concatenate()([context, layers.Multiply()([gates, numbers])])


def _tokens(x: KerasTensor, count: int, size: int) -> KerasTensor:
    """Columns have no order, so a dense layer makes the sequence that the next layer reads."""
    return layers.Reshape((count, size))(_dense(_centred(x), count * size))


def cnn(x: KerasTensor) -> KerasTensor:
    x = layers.Conv1D(24, 3, strides=2, padding="same", activation="relu")(_tokens(x, 8, 16))
    return _dense(layers.Flatten()(x), 64)


def _recurrent(x: KerasTensor, kind: type[layers.Layer]) -> KerasTensor:
    return kind(48, unroll=True, use_cudnn=False)(_tokens(x, 3, 40))


piecewise = partial(_embedded, kind="piecewise", size=12)
periodic = partial(_embedded, kind="periodic", size=8)
mlp = partial(_mlp, widths=(128, 64))
mlp_deep = partial(_mlp, widths=(96, 64, 64, 48))
mlp_wide = partial(_mlp, widths=(256,))
lstm = partial(_recurrent, kind=layers.LSTM)
gru = partial(_recurrent, kind=layers.GRU)
