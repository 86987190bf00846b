"""Bodies for images of any size and channel count. `settings.py` lists them.

The strided ones stride where others pool, which makes adversarial training affordable on a CPU.
"""

from keras import KerasTensor, initializers, layers

from mtd_tf.modalities.arrays import flat_dense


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
