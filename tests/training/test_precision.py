"""Lowered precision must end with the pass that it is for."""

import keras
import numpy as np
import pytest

from mtd_tf.training import precision


@pytest.mark.parametrize(
    ("is_quick", "last", "dtype"),
    [(True, "Flatten", "bfloat16"), (False, "Flatten", "float32"), (True, "LayerNormalization", "float32")],
)
def test_only_a_suitable_cpu_and_network_get_bfloat16(monkeypatch, is_quick, last, dtype):
    monkeypatch.setattr(precision, "_has_quick_bfloat16", lambda: is_quick)
    network = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2), getattr(keras.layers, last)()])
    before = network.get_config()
    with precision.quick_precision(network):
        assert network(np.ones((1, 3))).dtype == dtype
    assert network(np.ones((1, 3))).dtype == "float32"
    assert network.get_config() == before
