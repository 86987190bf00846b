"""Bodies for word vectors of shape (positions, width), which are zero after a text's end. `settings.py` lists them.

The bags add the words up first. They are the cheapest, and their gradient is the same at every position, so
that adversarial training sees what any edit would do. The others read words one by one, or in order.
"""

from functools import partial

from keras import KerasTensor, layers


def _total(x: KerasTensor) -> KerasTensor:
    """The sum over the positions, scaled so that its size does not grow with their number."""
    return layers.Rescaling(2 * x.shape[1] ** 0.5)(layers.GlobalAveragePooling1D()(x))


def _total_and_peak(x: KerasTensor) -> KerasTensor:
    return layers.Concatenate()([_total(x), layers.GlobalMaxPooling1D()(x)])


def _conv(x: KerasTensor, filters: int, size: int, dilation: int = 1) -> KerasTensor:
    """Without a bias, so that empty positions stay zero."""
    return layers.Conv1D(
        filters, size, padding="same", dilation_rate=dilation, activation="relu", use_bias=False
    )(x)


def _bag(x: KerasTensor, widths: tuple[int, ...], activation: str = "relu") -> KerasTensor:
    x = _total(x)
    for width in widths:
        x = layers.Dense(width, activation=activation)(x)
    return x


def bag_gated(x: KerasTensor) -> KerasTensor:
    x = _total(x)
    return layers.Multiply()([layers.Dense(48)(x), layers.Dense(48, activation="sigmoid")(x)])


def bag_skip(x: KerasTensor) -> KerasTensor:
    x = _total(x)
    return layers.Concatenate()([x, layers.Dense(64, activation="silu")(x)])


def word_mlp(x: KerasTensor) -> KerasTensor:
    return _total_and_peak(_conv(x, 48, 1))


def attention(x: KerasTensor) -> KerasTensor:
    weights = layers.Softmax(axis=1)(layers.Dense(4)(layers.Dense(16, activation="tanh")(x)))
    attended = layers.Flatten()(layers.Dot(axes=1)([weights, x]))
    return layers.Dense(48, activation="relu")(layers.Concatenate()([attended, _total(x)]))


def cnn(x: KerasTensor) -> KerasTensor:
    return _total_and_peak(_conv(x, 32, 3))


def cnn_deep(x: KerasTensor) -> KerasTensor:
    x = _conv(x, 24, 1)
    for dilation in (1, 2):
        x = layers.Add()([x, _conv(x, 24, 3, dilation)])
    return _total_and_peak(x)


def cnn_wide(x: KerasTensor) -> KerasTensor:
    """Several filter sizes, after Kim, "Convolutional Neural Networks for Sentence Classification"."""
    return _total_and_peak(layers.Concatenate()([_conv(x, 20, size) for size in (1, 2, 4)]))


def _recurrent(x: KerasTensor, kind: type[layers.Layer]) -> KerasTensor:
    """Reads in at most 16 steps, from the end so that the empty positions come first."""
    step = -(-x.shape[1] // 16)
    words = layers.Rescaling(step)(layers.AveragePooling1D(step, padding="same")(x))
    options = {} if kind is layers.SimpleRNN else {"use_cudnn": False}
    return _total_and_peak(kind(32, return_sequences=True, go_backwards=True, unroll=True, **options)(words))


def ngrams(x: KerasTensor) -> KerasTensor:
    """Has no hidden layer, and an encoder of its own: see `ngram_member.py`."""
    return x


bag = partial(_bag, widths=(32,))
bag_wide = partial(_bag, widths=(128,), activation="gelu")
bag_deep = partial(_bag, widths=(48, 32), activation="elu")
rnn = partial(_recurrent, kind=layers.SimpleRNN)
lstm = partial(_recurrent, kind=layers.LSTM)
gru = partial(_recurrent, kind=layers.GRU)
