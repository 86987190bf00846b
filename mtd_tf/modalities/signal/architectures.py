"""Bodies for signals of any length and channel count. `settings.py` lists them.

They stride early, which makes the many passes of adversarial training affordable on a CPU.
"""

from keras import KerasTensor, layers

from mtd_tf.modalities.arrays import flat_dense

SHORT, _LONG = 32, 256


def conv(x: KerasTensor, filters: int, size: int, stride: int = 1) -> KerasTensor:
    """Short signals keep their resolution: there is too little to throw away."""
    stride = 1 if x.shape[1] <= 8 else min(stride, 2) if x.shape[1] <= SHORT else stride
    return layers.Conv1D(filters, min(size, x.shape[1]), stride, padding="same", activation="relu")(x)


def stem(x: KerasTensor) -> KerasTensor:
    """Shortens a long signal with learned filters. Averaging it raw would lose its high frequencies."""
    if x.shape[1] <= _LONG:
        return x
    x = conv(x, 16, 16, 4)
    return layers.AveragePooling1D(-(-x.shape[1] // 64), padding="same")(x)


def cnn(x: KerasTensor) -> KerasTensor:
    return flat_dense(conv(conv(stem(x), 16, 8, 3), 32, 5, 2), 96)


def cnn_deep(x: KerasTensor) -> KerasTensor:
    x = conv(conv(stem(x), 16, 7, 3), 24, 5, 2)
    return flat_dense(conv(conv(x, 32, 3, 2), 48, 3, 2), 96, 48)


def cnn_wide(x: KerasTensor) -> KerasTensor:
    return flat_dense(conv(conv(stem(x), 32, 12, 4), 48, 4, 3), 128)


def resnet(x: KerasTensor) -> KerasTensor:
    x = conv(conv(stem(x), 16, 8, 4), 32, 4, 2)
    block = layers.Conv1D(32, 3, padding="same")(conv(x, 16, 3))
    return flat_dense(layers.ReLU()(layers.Add()([x, block])), 96)


def mlp(x: KerasTensor, widths: tuple[int, ...] = (256, 128)) -> KerasTensor:
    return flat_dense(stem(x), *widths)
