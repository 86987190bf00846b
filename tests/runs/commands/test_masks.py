"""`pool.split: masks`, from a config to a stored run."""

import keras
import numpy as np
import pytest

import mtd_tf
from mtd_tf.core.errors import InputError
from mtd_tf.defense.masks import masked_vote
from mtd_tf.proofs.masks import MaskProver
from mtd_tf.runs.config.loading import load_config

MASKS = {"seed": 1, "pool.split": "masks", "pool.masks": 8, "threat.sticker": 1}


def test_training_behind_masks_proves_more_than_the_same_network_as_it_is(digits, tmp_path):
    train, (x, y) = digits
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Flatten(), keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")]
    network = keras.Sequential([keras.Input((8, 8, 1)), *layers])
    network.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    network.fit(train[0] / 255, train[1], batch_size=128, epochs=8, verbose=0)
    network.save(file := str(tmp_path / "own.keras"))
    pool = {"pool.members": [file], "pool.architectures": [file], "pool.baseline": file, "pool.n": 2}
    training = {"pool.start": "fresh", "training.epochs": 25, "training.learning_rate": 0.01}
    run = mtd_tf.train(data=train, out=tmp_path / "run", overrides=MASKS | pool | training, jobs=1)

    ready, trained = mtd_tf.load(run).members
    assert masked_vote(ready).masks.shape == (8, 8, 8)
    assert all(map(np.array_equal, ready.get_weights(), network.get_weights()))
    before, after = (MaskProver(member).holds(x, y).mean() for member in (ready, trained))
    assert after > before + 0.1
    assert list(mtd_tf.predict(run, x[:4])) == ["label", "score", "unsure"]


@pytest.mark.parametrize(
    ("overrides", "why"),
    [
        ({"threat.sticker": None}, "needs threat.sticker"),
        ({"pool.keyed": True}, "without keyed"),
        ({"training.method": "pgd"}, "needs training.method: plain"),
        ({"audit.benign": "cat", "decision.false_alarms": 0.1}, "overrule"),
    ],
)
def test_settings_that_would_void_the_proof_are_refused(overrides, why):
    with pytest.raises(InputError, match=why):
        load_config("cifar10-sticker", overrides=overrides)
