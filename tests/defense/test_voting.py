import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import mtd_tf
from mtd_tf import RandomSubsetVotingModel
from mtd_tf.defense.vote_rule import VoteRule
from tests.networks import table_member, voters

LABELS = np.array([[0, 0, 0, 1, 1, 2, 3], [0, 1, 2, 3, 0, 1, 2], [2] * 7, [3, 3, 3, 3, 3, 1, 1]])
DRAWS = 20_000


@pytest.mark.parametrize("k", [1, 2, 3, 4, 6, 7])
def test_the_answers_follow_the_exact_odds(k):
    members, x = voters(LABELS, 4)
    answers = RandomSubsetVotingModel(members, k)(np.repeat(x, DRAWS, axis=0)).numpy()
    odds = VoteRule(k).odds(np.asarray(LABELS), 4)
    assert (answers.sum(axis=1) == 1).all()
    error = np.abs(answers.reshape(len(x), DRAWS, 4).mean(axis=1, dtype=float) - odds)
    assert (error <= 5.5 * np.sqrt(odds * (1 - odds) / DRAWS) + 1e-9).all()


class Counted(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.rows = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x):
        self.rows.assign_add(tf.cast(tf.shape(x)[0], tf.float32))
        return x


@pytest.mark.parametrize("k", [3, 4])
@pytest.mark.usefixtures("optimised_graphs")
def test_k_members_run_on_every_row_whether_or_not_they_agree_also_in_an_export(k, tmp_path):
    members, x = voters([[1] * 5, [0, 0, 1, 1, 2], [0, 1, 2, 3, 0]], 4)
    counters = [Counted() for _ in members]
    model = RandomSubsetVotingModel(
        [keras.Sequential([keras.Input((3,)), *layers]) for layers in zip(counters, members, strict=True)], k
    )
    loaded = tf.saved_model.load(str(mtd_tf.export(model, tmp_path)))
    served = loaded.signatures["serving_default"]
    for answer, counts in (
        (model, [counter.rows for counter in counters]),
        (lambda x: served(inputs=x), [weight for weight in loaded.variables if weight.shape == ()]),
    ):
        for row in x:
            before = sum(count.numpy() for count in counts)
            answer(tf.constant([row] * 30))
            assert sum(count.numpy() for count in counts) - before == 30 * k


def test_it_predicts_evaluates_saves_and_exports(plain_members, digits, tmp_path):
    x, y = digits[1]
    model = RandomSubsetVotingModel(plain_members, 3, class_names="abcdefghij")
    labels = np.stack([np.argmax(member(x), axis=1) for member in plain_members], axis=1)
    possible = VoteRule(3).odds(labels, 10) > 0
    model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"])
    assert model.evaluate(x, y, verbose=0)[1] > 0.85
    model.save(tmp_path / "pool.keras")
    loaded = keras.models.load_model(tmp_path / "pool.keras")
    assert (loaded.k, len(loaded.members), loaded.class_names[1]) == (3, 5, "b")
    loaded.export(tmp_path / "export", verbose=False)
    exported = tf.saved_model.load(str(tmp_path / "export"))
    served = exported.serve(x)
    for answers in (model.predict(x, verbose=0), loaded.predict(x, verbose=0), served.numpy()):
        assert possible[np.arange(len(x)), answers.argmax(axis=1)].all()


def test_a_saved_pool_loads_when_the_package_was_imported_before_keras(keyed_members, tmp_path):
    RandomSubsetVotingModel(keyed_members, 2).save(tmp_path / "pool.keras")
    code = "import mtd_tf, keras, sys; print(keras.models.load_model(sys.argv[1]).k)"
    done = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "pool.keras"], capture_output=True, text=True
    )
    assert done.stdout.strip() == "2", done.stderr


@pytest.mark.parametrize("activation", ["sigmoid", None])
def test_one_column_is_read_as_two_classes(activation):
    member = keras.Sequential(
        [keras.Input((1,)), keras.layers.Dense(1, activation, kernel_initializer="ones")]
    )
    answers = RandomSubsetVotingModel([member], 1)(np.float32([[-3], [-0.1], [0.1], [3]]))
    assert np.argmax(answers, axis=1).tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("value", [300, -1, 0.5])
def test_values_that_a_cast_would_change_are_refused(plain_members, value):
    with pytest.raises(tf.errors.InvalidArgumentError, match="whole numbers from 0 to 255"):
        RandomSubsetVotingModel(plain_members, 2)(np.full((1, 8, 8, 1), value))


@pytest.mark.parametrize(
    ("members", "k", "message"),
    [
        ([], 1, "non-empty list"),
        ([([0], 2)], 2, "`k` must be"),
        ([([0], 2)], 0, "`k` must be"),
        ([([0], 2), ([0], 3)], 1, "same number of classes"),
        ([([0], 2), ([0, 1], 2)], 1, "same input"),
    ],
)
def test_a_pool_that_cannot_vote_is_refused(members, k, message):
    with pytest.raises(ValueError, match=message):
        RandomSubsetVotingModel([table_member(*member) for member in members], k)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_convolution_never_gets_a_single_row_which_tensorflow_is_slow_at(rows):
    def class_1_in_company(x):
        return x * 0 + tf.one_hot(tf.cast(tf.shape(x)[0] > 1, tf.int32), 2)

    layers = [
        keras.layers.Conv1D(2, 4),
        keras.layers.Flatten(),
        keras.layers.Lambda(class_1_in_company, (2,)),
    ]
    pool = RandomSubsetVotingModel([keras.Sequential([keras.Input((4, 1)), *layers])], k=1)
    x = np.zeros((rows, 4, 1), np.float32)
    answers = pool(x).numpy().argmax(axis=1), pool.decide(x).class_id, pool.member_labels(x)[:, 0]
    assert np.array_equal(answers, np.ones((3, rows)))
