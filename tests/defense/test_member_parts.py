import keras
import numpy as np
import pytest
from keras import layers

from mtd_tf.defense.member import Member, as_member, build_member
from mtd_tf.training.model_files import from_bytes, to_bytes

X = np.random.default_rng(0).normal(size=(5, 4)).astype("float32")


def test_a_saved_member_keeps_its_parts_and_weights():
    raw = keras.Input((4,))
    member = build_member(keras.Model(raw, layers.Dense(4)(raw)), layers.Dense(3), 2, "member")
    loaded = from_bytes(to_bytes(member))
    assert isinstance(loaded, Member)
    np.testing.assert_array_equal(loaded.body(loaded.encoder(X)), member(X))


@pytest.mark.parametrize("first", [layers.Dense(4), layers.Rescaling(2.0)])
def test_a_users_model_with_layers_named_encoder_and_body_has_no_parts(first):
    raw, inner, features = (keras.Input((4,)) for _ in range(3))
    encoder = keras.Model(inner, first(inner), name="encoder")
    body = keras.Model(features, layers.Dense(2, name="logits")(features), name="body")
    assert as_member(from_bytes(to_bytes(keras.Model(raw, body(encoder(raw)))))) is None
