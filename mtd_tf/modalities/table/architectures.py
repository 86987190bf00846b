"""Bodies for tables of any width. `settings.py` lists them.

The HybridMTD paper names only an MLP for its table. The others are the usual families for tabular data,
sized so that a pool trains in minutes on a CPU.
"""

from functools import partial

from keras import KerasTensor, layers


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


def binned(x: KerasTensor, bins: int = 4) -> KerasTensor:
    """Gives each stretch of a feature its own weights: Gorishniy et al.'s piecewise linear encoding."""
    # Hinges span the same functions as clipped bins, and leave a gradient at 0 and 1.
    hinges = [layers.ReLU()(layers.Rescaling(bins, offset=-step)(x)) for step in range(1, bins)]
    return _dense(layers.Concatenate()([_centred(x), *hinges]), 64, 64)


def _tokens(x: KerasTensor, count: int, size: int) -> KerasTensor:
    """Columns have no order, so a dense layer makes the sequence that the next layer reads."""
    return layers.Reshape((count, size))(_dense(_centred(x), count * size))


def cnn(x: KerasTensor) -> KerasTensor:
    x = layers.Conv1D(24, 3, strides=2, padding="same", activation="relu")(_tokens(x, 8, 16))
    return _dense(layers.Flatten()(x), 64)


def _recurrent(x: KerasTensor, kind: type[layers.Layer]) -> KerasTensor:
    return kind(48, unroll=True, use_cudnn=False)(_tokens(x, 3, 40))


mlp = partial(_mlp, widths=(128, 64))
mlp_deep = partial(_mlp, widths=(96, 64, 64, 48))
mlp_wide = partial(_mlp, widths=(256,))
lstm = partial(_recurrent, kind=layers.LSTM)
gru = partial(_recurrent, kind=layers.GRU)
