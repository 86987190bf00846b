"""CROWN as Zhang et al. give it, with dense matrices and none of the code under test.

Max pooling is bounded as in Singh et al.'s DeepPoly. There is no allowance for rounding.
"""

import keras
import numpy as np
from keras import layers


class TextbookCrown:
    """For a `Sequential` model of linear layers, ReLUs and max pooling, which gives logits."""

    def __init__(self, model: keras.Sequential) -> None:
        self.stages = []
        for layer in model.layers:
            shape = layer.input.shape[1:]
            if isinstance(layer, layers.MaxPooling2D):
                (height, width, channels), side = shape, layer.pool_size[0]
                places = np.arange(np.prod(shape)).reshape(shape)[
                    : height - height % side, : width - width % side
                ]
                blocks = places.reshape(height // side, side, width // side, side, channels)
                self.stages.append(("max", blocks.transpose(0, 2, 4, 1, 3).reshape(-1, side**2)))
            elif isinstance(layer, layers.ReLU):
                self.stages.append(("relu", None))
            elif not isinstance(layer, layers.Flatten | layers.Dropout):
                basis = np.eye(np.prod(shape) + 1, np.prod(shape), -1, np.float32).reshape(-1, *shape)
                answers = np.reshape(layer(basis), (len(basis), -1))
                self.stages.append(("linear", (answers[1:] - answers[0], answers[0])))

    def leads(self, x, y, low, high, length=None):
        """Lower bounds on the lead of `y` over each class, in the box, or within an L2 `length` of `x`."""
        x, low, high, lines = x.ravel(), low.ravel(), high.ravel(), []

        def least(slopes, lines):
            offsets = np.zeros(slopes.shape[1])
            for kind, (lower, upper, *rest) in reversed(lines):
                if kind == "linear":
                    offsets += upper @ slopes
                    slopes = lower @ slopes
                    continue
                rising, falling = np.maximum(slopes, 0), np.minimum(slopes, 0)
                offsets += rest[0] @ falling
                if kind == "relu":
                    slopes = lower[:, None] * rising + upper[:, None] * falling
                else:
                    slopes = np.zeros((rest[1], len(offsets)), np.float32)
                    slopes[lower] = rising + upper[:, None] * falling
            if length is not None:
                return offsets + x @ slopes - length * np.linalg.norm(slopes, axis=0)
            return offsets + low @ np.maximum(slopes, 0) + high @ np.minimum(slopes, 0)

        def ends():
            _, (kernel, bias) = lines[-1]
            return np.float32([bias + least(kernel, lines[:-1]), bias - least(-kernel, lines[:-1])])

        width, box = len(x), None
        for kind, parts in self.stages:
            if kind == "linear":
                lines.append((kind, parts))
                width, box = len(parts[1]), None
                continue
            lows, highs = box or ends()
            if kind == "relu":
                is_bent = (lows < 0) & (highs > 0)
                chord = np.where(is_bent, highs / np.where(is_bent, highs - lows, 1), lows >= 0)
                lines.append((kind, (np.float32(highs > -lows), chord, -chord * lows * is_bent)))
                box = np.maximum(lows, 0), np.maximum(highs, 0)
            else:
                best = parts[np.arange(len(parts)), lows[parts].argmax(axis=1)]
                leads = lows[best] >= np.where(parts == best[:, None], -np.inf, highs[parts]).max(axis=1)
                lines.append((kind, (best, np.float32(leads), highs[parts].max(axis=1) * ~leads, width)))
                width, box = len(parts), (lows[best], highs[parts].max(axis=1))
        identity = np.eye(width, dtype=np.float32)
        return least(identity[:, [y]] - identity, lines)
