"""An encoder that works on one byte at a time, as a table."""

import keras
import numpy as np

from mtd_tf.core import inputs


def byte_table(encoder: keras.Model) -> np.ndarray:
    """What the encoder gives for each byte, of shape (256, values). Where all pixels are treated alike, it holds
    just one of them."""
    shape = encoder.input.shape[1:]
    plain = np.broadcast_to(np.arange(256, dtype=np.uint8).reshape(-1, *[1] * len(shape)), (256, *shape))
    parts = []
    for batch in inputs.batches(256, inputs.batch_size(plain)):
        encoded = np.reshape(encoder(plain[batch]), (batch.stop - batch.start, -1, shape[-1]))
        parts.append(encoded[:, :1] if (encoded == encoded[:, :1]).all() else encoded)
    pixels = max(part.shape[1] for part in parts)
    return np.concatenate([np.repeat(part, pixels // part.shape[1], axis=1) for part in parts]).reshape(
        256, -1
    )


def table_places(table: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Where each byte of `x` lies in `table.T.ravel()`."""
    starts = np.resize(np.arange(table.shape[1], dtype=np.int32) * 256, x[0].size)
    return x.reshape(len(x), -1) + starts
