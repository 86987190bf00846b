import io

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from scipy import ndimage

from mtd_tf.core.errors import InputError
from mtd_tf.modalities.image.physical.views import Views, transformed

EVERY = Views(90, 3, 0.5, 0.5, 2, 10, [lambda x: 1 - x])
IMAGES = np.random.default_rng(0).uniform(0.3, 0.7, (2, 16, 20, 3)).astype(np.float32)


def first_changed(column, value):
    """Only the first row gets the parameter, so the second must stay as it is."""
    parameters = np.zeros((2, len(EVERY.columns)), np.float32)
    parameters[0, column] = value
    changed, other = EVERY(IMAGES, parameters).numpy()
    np.testing.assert_allclose(other, IMAGES[1], atol=1e-6)
    return changed


@pytest.mark.parametrize(
    ("column", "value", "oracle"),
    [
        (0, 25, lambda x: ndimage.rotate(x, 25, (1, 0), reshape=False, order=1, mode="grid-constant")),
        (1, 1.5, lambda x: ndimage.shift(x, (1.5, 0, 0), order=1, mode="grid-constant")),
        (2, -2, lambda x: ndimage.shift(x, (0, -2, 0), order=1, mode="grid-constant")),
        (3, 0.5, lambda x: np.minimum(x + 0.5, 1)),
        (4, -0.4, lambda x: tf.image.adjust_contrast(x, 0.6)),
        (7, 1, lambda x: 1 - x),
    ],
)
def test_each_parameter_does_what_a_library_does(column, value, oracle):
    np.testing.assert_allclose(first_changed(column, value), oracle(IMAGES[0]), atol=1e-4)


def test_blur_is_gaussian_and_keeps_the_edges_as_bright():
    def blur(x):
        return ndimage.gaussian_filter(x, (1.5, 1.5, 0), mode="constant", truncate=8)

    np.testing.assert_allclose(first_changed(5, 1.5), blur(IMAGES[0]) / blur(np.ones((16, 20, 3))), atol=1e-4)


def test_jpeg_is_what_a_file_of_that_quality_holds():
    def saved(quality):
        Image.fromarray(np.uint8(IMAGES[0] * 255.5)).save(file := io.BytesIO(), "JPEG", quality=quality)
        return np.asarray(Image.open(file)) / 255

    errors = {quality: np.abs(first_changed(6, 101 - 40) - saved(quality)).mean() for quality in (30, 40, 50)}
    assert errors[40] < 0.01 < min(errors[30], errors[50])


@pytest.mark.parametrize(
    ("transform", "message"), [(lambda x: x[:, 1:], "keep the shape"), (lambda x: 255 * x, "from 0 to 1")]
)
def test_a_faulty_transform_is_named(transform, message):
    with pytest.raises(InputError, match=message):
        transformed(transform, IMAGES)
