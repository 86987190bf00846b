"""Bodies for images of any size and channel count.

`settings.py` lists them. The HybridMTD paper names its families but gives no layer sizes. The strided ones
stride where others pool, which makes the many passes of adversarial training affordable on a CPU.
"""

from functools import partial

from keras import KerasTensor, initializers, layers

from mtd_tf.modalities.arrays import flat_dense


def _conv(x: KerasTensor, filters: int, size: int = 3, stride: int = 1) -> KerasTensor:
    """Small images keep more of their resolution: there is too little to throw away."""
    if min(x.shape[1:3]) <= 8 and x.shape[-1] <= 4:
        size, stride = 3, max(1, stride // 2)
    return layers.Conv2D(filters, size, stride, padding="same", activation="relu")(x)


def _pool(x: KerasTensor, kind: type[layers.Layer] = layers.MaxPooling2D) -> KerasTensor:
    return kind(2, padding="same")(x) if max(x.shape[1:3]) > 4 else x


def _head(x: KerasTensor, *widths: int) -> KerasTensor:
    """Halves large feature maps first, so that the dense layers' size does not grow with the image."""
    while x.shape[1] * x.shape[2] > 81:
        x = _conv(x, x.shape[-1], 3, 2)
    return flat_dense(x, *widths)


def _thumbnail(x: KerasTensor) -> KerasTensor:
    factor = -(-max(x.shape[1:3]) // 48)
    return layers.AveragePooling2D(factor, padding="same")(x) if factor > 1 else x


def cnn(x: KerasTensor, filters: tuple[int, int] = (16, 32), width: int = 128) -> KerasTensor:
    return _head(_pool(_conv(_pool(_conv(x, filters[0])), filters[1])), width)


def cnn_deep(x: KerasTensor) -> KerasTensor:
    x = _conv(_conv(x, 16, 5, 2), 24)
    return _head(_conv(_conv(x, 32, 3, 2), 32), 128, 64)


def cnn_wide(x: KerasTensor) -> KerasTensor:
    return _head(_conv(_conv(x, 48, 5, 2), 64, 3, 2), 256)


def lenet5(x: KerasTensor) -> KerasTensor:
    x = _pool(_conv(x, 6, 5), layers.AveragePooling2D)
    x = layers.Conv2D(16, 5, padding="valid" if min(x.shape[1:3]) > 8 else "same", activation="relu")(x)
    return _head(_pool(x, layers.AveragePooling2D), 120, 84)


def mobilenet(x: KerasTensor) -> KerasTensor:
    """Inverted residual blocks with linear bottlenecks, as in MobileNetV2 (Sandler et al.)."""

    def normalised(x: KerasTensor) -> KerasTensor:
        return layers.BatchNormalization(momentum=0.9)(x)

    x = _conv(_conv(x, 16, 3, 2), 16, 3, 2)
    for filters, stride in ((16, 1), (24, 2), (24, 1)):
        block = layers.ReLU(6.0)(layers.Conv2D(3 * x.shape[-1], 1)(x))
        block = layers.DepthwiseConv2D(3, stride, padding="same", use_bias=False)(block)
        block = normalised(layers.Conv2D(filters, 1, use_bias=False)(layers.ReLU(6.0)(normalised(block))))
        x = layers.Add()([x, block]) if block.shape == x.shape else block
    return layers.GlobalAveragePooling2D()(layers.ReLU(6.0)(layers.Conv2D(128, 1)(x)))


def _mlp(x: KerasTensor, widths: tuple[int, ...]) -> KerasTensor:
    return flat_dense(_thumbnail(x), *widths)


def _recurrent(x: KerasTensor, kind: type[layers.Layer], units: int) -> KerasTensor:
    """Reads the image in at most eight bands, from the top. Unrolled, so that an export has no cuDNN op."""
    x = _thumbnail(x)
    band = -(-x.shape[1] // 8)
    x = layers.ZeroPadding2D(((0, -x.shape[1] % band), (0, 0)))(x)
    x = layers.Reshape((x.shape[1] // band, band * x.shape[2] * x.shape[3]))(x)
    options = {} if kind is layers.SimpleRNN else {"use_cudnn": False}
    return kind(units, unroll=True, **options)(x)


def xor_cnn(x: KerasTensor) -> KerasTensor:
    """Table II of "Adversarial Attacks Neutralization via Data Set Randomization"."""
    padding = "valid" if min(x.shape[1:3]) >= 16 else "same"
    for filters in (32, 64):
        for _ in range(2):
            x = layers.Conv2D(filters, 3, padding=padding, activation="relu")(x)
        x = _pool(x)
    return _head(x, 200, 200)


def strided(x: KerasTensor) -> KerasTensor:
    return _head(_conv(_conv(x, 24, 4, 2), 48, 4, 2), 192)


def strided_deep(x: KerasTensor) -> KerasTensor:
    return _head(_conv(_conv(_conv(x, 24, 5, 2), 40, 3, 2), 48), 128)


def strided_wide(x: KerasTensor) -> KerasTensor:
    return _head(_conv(_conv(x, 32, 6, 2), 64, 3, 2), 256)


def patches(x: KerasTensor) -> KerasTensor:
    return _head(_conv(_conv(x, 64, 8, 4), 64), 128, 128)


def pooled(x: KerasTensor) -> KerasTensor:
    return _head(_conv(_pool(_conv(x, 32, 5, 2), layers.AveragePooling2D), 64), 192)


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


mlp = partial(_mlp, widths=(256, 128))
mlp_deep = partial(_mlp, widths=(256, 192, 128, 64))
rnn = partial(_recurrent, kind=layers.SimpleRNN, units=192)
lstm = partial(_recurrent, kind=layers.LSTM, units=96)
gru = partial(_recurrent, kind=layers.GRU, units=96)
mlp_wide = partial(_mlp, widths=(768,))
