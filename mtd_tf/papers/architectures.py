"""The bodies that only the papers' pools use. `pool.architectures` finds them by name, as it finds any other.

The HybridMTD paper names its families but gives no layer sizes, and names only an MLP for its table. These are
sized so that a pool trains in minutes on a CPU. Recurrent layers are unrolled, so that an export has no cuDNN op.
"""

from functools import partial

from keras import KerasTensor, layers

from mtd_tf.modalities.arrays import flat_dense
from mtd_tf.modalities.image import architectures as image
from mtd_tf.modalities.signal import architectures as signal
from mtd_tf.modalities.table.members import architectures as table
from mtd_tf.modalities.text.words import member as text

_RECURRENT = {
    "rnn": partial(layers.SimpleRNN, unroll=True),
    "lstm": partial(layers.LSTM, unroll=True, use_cudnn=False),
    "gru": partial(layers.GRU, unroll=True, use_cudnn=False),
}


def _image_cnn(x: KerasTensor) -> KerasTensor:
    for filters in (16, 32):
        x = image.pool(image.convolution(x, filters))
    return image.head(x, 128)


def _image_cnn_deep(x: KerasTensor) -> KerasTensor:
    x = image.convolution(image.convolution(x, 16, 5, 2), 24)
    return image.head(image.convolution(image.convolution(x, 32, 3, 2), 32), 128, 64)


def _image_cnn_wide(x: KerasTensor) -> KerasTensor:
    return image.head(image.convolution(image.convolution(x, 48, 5, 2), 64, 3, 2), 256)


def _lenet5(x: KerasTensor) -> KerasTensor:
    x = image.pool(image.convolution(x, 6, 5), layers.AveragePooling2D)
    x = layers.Conv2D(16, 5, padding="valid" if min(x.shape[1:3]) > 8 else "same", activation="relu")(x)
    return image.head(image.pool(x, layers.AveragePooling2D), 120, 84)


def _mobilenet(x: KerasTensor) -> KerasTensor:
    """Inverted residual blocks with linear bottlenecks, as in MobileNetV2 (Sandler et al.)."""

    def normalised(x: KerasTensor) -> KerasTensor:
        return layers.BatchNormalization(momentum=0.9)(x)

    x = image.convolution(image.convolution(x, 16, 3, 2), 16, 3, 2)
    for filters, stride in ((16, 1), (24, 2), (24, 1)):
        block = layers.ReLU(6.0)(layers.Conv2D(3 * x.shape[-1], 1)(x))
        block = layers.DepthwiseConv2D(3, stride, padding="same", use_bias=False)(block)
        block = normalised(layers.Conv2D(filters, 1, use_bias=False)(layers.ReLU(6.0)(normalised(block))))
        x = layers.Add()([x, block]) if block.shape == x.shape else block
    return layers.GlobalAveragePooling2D()(layers.ReLU(6.0)(layers.Conv2D(128, 1)(x)))


def _image_recurrent(x: KerasTensor, kind: str) -> KerasTensor:
    """Reads the image in at most eight bands, from the top."""
    x = image.thumbnail(x)
    band = -(-x.shape[1] // 8)
    x = layers.ZeroPadding2D(((0, -x.shape[1] % band), (0, 0)))(x)
    x = layers.Reshape((x.shape[1] // band, band * x.shape[2] * x.shape[3]))(x)
    return _RECURRENT[kind](192 if kind == "rnn" else 96)(x)


def _xor_cnn(x: KerasTensor) -> KerasTensor:
    """Table II of "Adversarial Attacks Neutralization via Data Set Randomization"."""
    padding = "valid" if min(x.shape[1:3]) >= 16 else "same"
    for filters in (32, 64):
        for _ in range(2):
            x = layers.Conv2D(filters, 3, padding=padding, activation="relu")(x)
        x = image.pool(x)
    return image.head(x, 200, 200)


IMAGE = {
    "cnn": _image_cnn,
    "cnn_deep": _image_cnn_deep,
    "cnn_wide": _image_cnn_wide,
    "lenet5": _lenet5,
    "mobilenet": _mobilenet,
    "mlp_deep": partial(image.mlp, widths=(256, 192, 128, 64)),
    "xor_cnn": _xor_cnn,
    **{kind: partial(_image_recurrent, kind=kind) for kind in _RECURRENT},
}


def _dilated(x: KerasTensor) -> KerasTensor:
    x = signal.conv(signal.stem(x), 16, 10, 5)
    for rate in (2, 4):
        x = layers.Conv1D(16, 3, padding="same", dilation_rate=rate, activation="relu")(x)
    return flat_dense(x, 96)


def _multiscale(x: KerasTensor) -> KerasTensor:
    """Short and long filters side by side, as in Inception. Pooling forgives a small shift in time."""
    x = signal.stem(x)
    x = layers.Concatenate()([signal.conv(x, 12, size, 2) for size in (5, 17)])
    if x.shape[1] > signal.SHORT:
        x = layers.MaxPooling1D(3, padding="same")(x)
    return flat_dense(signal.conv(x, 32, 4, 2), 96)


def _signal_recurrent(x: KerasTensor, kind: str) -> KerasTensor:
    """Reads the signal in at most six stretches."""
    x = signal.conv(signal.stem(x), 16, 8, 4)
    stretch = -(-x.shape[1] // 6)
    x = layers.ZeroPadding1D((0, -x.shape[1] % stretch))(x)
    x = layers.Reshape((x.shape[1] // stretch, stretch * x.shape[2]))(x)
    return flat_dense(_RECURRENT[kind](48, return_sequences=True)(x), 64)


SIGNAL = {
    "dilated": _dilated,
    "multiscale": _multiscale,
    "mlp_deep": partial(signal.mlp, widths=(192, 128, 96, 64)),
    **{kind: partial(_signal_recurrent, kind=kind) for kind in ("lstm", "gru")},
}


def _table_residual(x: KerasTensor) -> KerasTensor:
    """After the ResNet of Gorishniy et al., "Revisiting Deep Learning Models for Tabular Data"."""
    x = layers.Dense(64)(table.centred(x))
    for _ in range(2):
        x = layers.Add()([x, layers.Dense(64)(table.dense(x, 96))])
    return layers.ReLU()(x)


def _gated(x: KerasTensor) -> KerasTensor:
    """Gated linear units (Dauphin et al.)."""
    x = table.centred(x)
    for width in (80, 48):
        x = layers.Multiply()([layers.Dense(width)(x), layers.Dense(width, activation="sigmoid")(x)])
    return x


def _cross(x: KerasTensor) -> KerasTensor:
    """Products of features beside a plain branch, as in Wang et al.'s Deep & Cross Network."""
    first = crossed = layers.Dense(64, activation="tanh")(table.centred(x))
    for _ in range(2):
        crossed = layers.Add()([crossed, layers.Multiply()([first, layers.Dense(64)(crossed)])])
    return table.dense(layers.Concatenate()([crossed, table.mlp(x, (64,))]), 48)


def _tokens(x: KerasTensor, count: int, size: int) -> KerasTensor:
    """Columns have no order, so a dense layer makes the sequence that the next layer reads."""
    return layers.Reshape((count, size))(table.mlp(x, (count * size,)))


def _table_cnn(x: KerasTensor) -> KerasTensor:
    x = layers.Conv1D(24, 3, strides=2, padding="same", activation="relu")(_tokens(x, 8, 16))
    return table.dense(layers.Flatten()(x), 64)


def _table_recurrent(x: KerasTensor, kind: str) -> KerasTensor:
    return _RECURRENT[kind](48)(_tokens(x, 3, 40))


TABLE = {
    "mlp_deep": partial(table.mlp, widths=(96, 64, 64, 48)),
    "mlp_wide": partial(table.mlp, widths=(256,)),
    "residual": _table_residual,
    "gated": _gated,
    "cross": _cross,
    "cnn": _table_cnn,
    **{kind: partial(_table_recurrent, kind=kind) for kind in ("lstm", "gru")},
}


def _total_and_peak(x: KerasTensor) -> KerasTensor:
    return layers.Concatenate()([text.total(x), layers.GlobalMaxPooling1D()(x)])


def _word_conv(x: KerasTensor, filters: int, size: int, dilation: int = 1) -> KerasTensor:
    """Without a bias, so that empty positions stay zero."""
    options = {"padding": "same", "dilation_rate": dilation, "activation": "relu", "use_bias": False}
    return layers.Conv1D(filters, size, **options)(x)


def _attention(x: KerasTensor) -> KerasTensor:
    weights = layers.Softmax(axis=1)(layers.Dense(4)(layers.Dense(16, activation="tanh")(x)))
    attended = layers.Flatten()(layers.Dot(axes=1)([weights, x]))
    return layers.Dense(48, activation="relu")(layers.Concatenate()([attended, text.total(x)]))


def _text_cnn_deep(x: KerasTensor) -> KerasTensor:
    x = _word_conv(x, 24, 1)
    for dilation in (1, 2):
        x = layers.Add()([x, _word_conv(x, 24, 3, dilation)])
    return _total_and_peak(x)


def _text_cnn_wide(x: KerasTensor) -> KerasTensor:
    """Several filter sizes, after Kim, "Convolutional Neural Networks for Sentence Classification"."""
    return _total_and_peak(layers.Concatenate()([_word_conv(x, 20, size) for size in (1, 2, 4)]))


def _text_recurrent(x: KerasTensor, kind: str) -> KerasTensor:
    """Reads in at most 16 steps, from the end so that the empty positions come first."""
    step = -(-x.shape[1] // 16)
    words = layers.Rescaling(step)(layers.AveragePooling1D(step, padding="same")(x))
    return _total_and_peak(_RECURRENT[kind](32, return_sequences=True, go_backwards=True)(words))


TEXT = {
    "bag": partial(text.dense_bag, widths=(32,)),
    "bag_deep": partial(text.dense_bag, widths=(48, 32), activation="elu"),
    "word_mlp": lambda x: _total_and_peak(_word_conv(x, 48, 1)),
    "attention": _attention,
    "cnn": lambda x: _total_and_peak(_word_conv(x, 32, 3)),
    "cnn_deep": _text_cnn_deep,
    "cnn_wide": _text_cnn_wide,
    **{kind: partial(_text_recurrent, kind=kind) for kind in _RECURRENT},
}
