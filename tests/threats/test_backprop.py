import numpy as np
import pytest
import tensorflow as tf

from mtd_tf.threats.ascent import input_gradients, weight_gradients


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize(
    ("image", "kernel", "stride"),
    [
        ((28, 28, 1), (8, 8), 4),
        ((9, 12, 3), (5, 3), 2),
        ((11, 7, 2), (2, 1), 3),
        ((1, 30, 1), (1, 7), 2),
        ((6, 5, 1), (3, 2), 1),
    ],
)
def test_the_quick_gradient_of_a_convolution_is_tensorflows_own(image, kernel, stride, padding):
    rng = np.random.default_rng(0)
    x, weights = (tf.constant(rng.normal(size=s), tf.float32) for s in ((3, *image), (*kernel, image[2], 5)))

    @tf.function(autograph=False)
    def both(x, weights):
        usual = tf.nn.conv2d(x, weights, stride, padding)
        with input_gradients(x.graph):
            quick = tf.nn.conv2d(x, weights, stride, padding)
        return [tf.gradients(tf.sin(y), [x, weights]) for y in (usual, quick)]

    assert ("DepthToSpace" if stride > 1 else "MatMul") in {
        op.type for op in both.get_concrete_function(x, weights).graph.get_operations()
    }
    for expected, found in zip(*both(x, weights), strict=True):
        assert found.numpy() == pytest.approx(expected.numpy(), abs=1e-4)


@pytest.mark.parametrize(
    ("image", "kernel", "stride"), [((2, 2, 8), (3, 3), 1), ((1, 6, 3), (3, 4), 2), ((3, 2, 4), (4, 5), 3)]
)
def test_a_window_larger_than_its_input_gets_the_same_gradient_from_a_padded_input(image, kernel, stride):
    rng = np.random.default_rng(0)
    x, weights = (tf.constant(rng.normal(size=s), tf.float32) for s in ((3, *image), (*kernel, image[2], 5)))

    @tf.function(autograph=False)
    def both(x, weights):
        usual = tf.nn.conv2d(x, weights, stride, "SAME")
        with weight_gradients(x.graph):
            quick = tf.nn.conv2d(x, weights, stride, "SAME")
        return [tf.gradients(tf.sin(y), [x, weights]) for y in (usual, quick)]

    assert both.get_concrete_function(x, weights).outputs[3].op.inputs[0].op.get_attr("padding") == b"VALID"
    for expected, found in zip(*both(x, weights), strict=True):
        assert found.numpy() == pytest.approx(expected.numpy(), abs=1e-4)
