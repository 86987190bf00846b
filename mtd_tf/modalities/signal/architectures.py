"""Bodies for signals of any length and channel count. `settings.py` lists them.

The HybridMTD paper uses mostly CNNs, deeper and wider ones and fully connected ones, and gives no layer
sizes. These stride early, which makes the many passes of adversarial training affordable on a CPU.
"""

from functools import partial

from keras import KerasTensor, layers

from mtd_tf.modalities.arrays import flat_dense

_SHORT, _LONG = 32, 256


def _conv(x: KerasTensor, filters: int, size: int, stride: int = 1) -> KerasTensor:
    """Short signals keep their resolution: there is too little to throw away."""
    stride = 1 if x.shape[1] <= 8 else min(stride, 2) if x.shape[1] <= _SHORT else stride
    return layers.Conv1D(filters, min(size, x.shape[1]), stride, padding="same", activation="relu")(x)


def _stem(x: KerasTensor) -> KerasTensor:
    """Shortens a long signal with learned filters. Averaging it raw would lose its high frequencies."""
    if x.shape[1] <= _LONG:
        return x
    x = _conv(x, 16, 16, 4)
    return layers.AveragePooling1D(-(-x.shape[1] // 64), padding="same")(x)


def cnn(x: KerasTensor) -> KerasTensor:
    return flat_dense(_conv(_conv(_stem(x), 16, 8, 3), 32, 5, 2), 96)


def cnn_deep(x: KerasTensor) -> KerasTensor:
    x = _conv(_conv(_stem(x), 16, 7, 3), 24, 5, 2)
    return flat_dense(_conv(_conv(x, 32, 3, 2), 48, 3, 2), 96, 48)


def cnn_wide(x: KerasTensor) -> KerasTensor:
    return flat_dense(_conv(_conv(_stem(x), 32, 12, 4), 48, 4, 3), 128)


def resnet(x: KerasTensor) -> KerasTensor:
    x = _conv(_conv(_stem(x), 16, 8, 4), 32, 4, 2)
    block = layers.Conv1D(32, 3, padding="same")(_conv(x, 16, 3))
    return flat_dense(layers.ReLU()(layers.Add()([x, block])), 96)


def dilated(x: KerasTensor) -> KerasTensor:
    x = _conv(_stem(x), 16, 10, 5)
    for rate in (2, 4):
        x = layers.Conv1D(16, 3, padding="same", dilation_rate=rate, activation="relu")(x)
    return flat_dense(x, 96)


def multiscale(x: KerasTensor) -> KerasTensor:
    """Short and long filters side by side, as in Inception. Pooling forgives a small shift in time."""
    x = _stem(x)
    x = layers.Concatenate()([_conv(x, 12, size, 2) for size in (5, 17)])
    if x.shape[1] > _SHORT:
        x = layers.MaxPooling1D(3, padding="same")(x)
    return flat_dense(_conv(x, 32, 4, 2), 96)


def _mlp(x: KerasTensor, widths: tuple[int, ...]) -> KerasTensor:
    return flat_dense(_stem(x), *widths)


def _recurrent(x: KerasTensor, kind: type[layers.Layer], units: int) -> KerasTensor:
    """Reads the signal in at most six stretches. Unrolled, so that an export has no cuDNN op."""
    x = _conv(_stem(x), 16, 8, 4)
    stretch = -(-x.shape[1] // 6)
    x = layers.ZeroPadding1D((0, -x.shape[1] % stretch))(x)
    x = layers.Reshape((x.shape[1] // stretch, stretch * x.shape[2]))(x)
    return flat_dense(kind(units, return_sequences=True, unroll=True, use_cudnn=False)(x), 64)


mlp = partial(_mlp, widths=(256, 128))
mlp_deep = partial(_mlp, widths=(192, 128, 96, 64))
lstm = partial(_recurrent, kind=layers.LSTM, units=48)
gru = partial(_recurrent, kind=layers.GRU, units=48)
