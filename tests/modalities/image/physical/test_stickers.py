import numpy as np
import pytest
import tensorflow as tf

from mtd_tf.modalities.image.physical import stickers


@pytest.mark.parametrize("channels", [(), (3,)])
def test_pasting_at_every_place_equals_slicing_in_numpy_and_in_a_graph(channels):
    rng, corners = np.random.default_rng(0), stickers.places((5, 7), 3)
    x = rng.random((15, 5, 7, *channels), np.float32)
    content = rng.random((15, 3, 3, *channels), np.float32)
    expected = x.copy()
    for image, square, (top, left) in zip(expected, content, corners, strict=True):
        image[top : top + 3, left : left + 3] = square

    assert np.array_equal(stickers.paste(x, content, corners), expected)
    assert np.array_equal(stickers.paste_in_graph(*map(tf.constant, (x, content, corners))), expected)
    assert np.array_equal(stickers.cut(expected, corners, 3), content)
    assert (stickers.span(expected != x) == 3).all()
    assert not stickers.span(x != x).any()
    assert np.array_equal(np.unique(stickers.random_places(500, (5, 7), 3, rng), axis=0), corners)
