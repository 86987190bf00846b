"""Bodies for word vectors of shape (positions, width), which are zero after a text's end. `settings.py` lists them.

The bags add the words up first. They are the cheapest, and their gradient is the same at every position, so
that adversarial training sees what any edit would do.
"""

from functools import partial

from keras import KerasTensor, layers


def total(x: KerasTensor) -> KerasTensor:
    """The sum over the positions, scaled so that its size does not grow with their number."""
    return layers.Rescaling(2 * x.shape[1] ** 0.5)(layers.GlobalAveragePooling1D()(x))


def dense_bag(x: KerasTensor, widths: tuple[int, ...], activation: str = "relu") -> KerasTensor:
    x = total(x)
    for width in widths:
        x = layers.Dense(width, activation=activation)(x)
    return x


def bag_gated(x: KerasTensor) -> KerasTensor:
    x = total(x)
    return layers.Multiply()([layers.Dense(48)(x), layers.Dense(48, activation="sigmoid")(x)])


def bag_skip(x: KerasTensor) -> KerasTensor:
    x = total(x)
    return layers.Concatenate()([x, layers.Dense(64, activation="silu")(x)])


def ngrams(x: KerasTensor) -> KerasTensor:
    """Has no hidden layer, and another encoder: see `ngrams/member.py`."""
    return x


bag_wide = partial(dense_bag, widths=(128,), activation="gelu")
