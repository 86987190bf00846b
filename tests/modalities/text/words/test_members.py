import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import mtd_tf
from mtd_tf.attacks.base import EFFORTS
from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.query.edits import EditSearch
from mtd_tf.attacks.target import Target
from mtd_tf.core.errors import InputError
from mtd_tf.defense.classifiers import input_spec
from mtd_tf.defense.member import build_member
from mtd_tf.measuring.scoreboard import Scoreboard, new_scoreboard
from mtd_tf.modalities.text import TEXT
from mtd_tf.modalities.text.layers import EXACT, NOTHING, PART, TYPO, WordIndex, WordVectors, tokenise
from mtd_tf.modalities.text.report.audit import TextAudit
from mtd_tf.modalities.text.settings import ARCHITECTURES, MAX_CHARACTERS
from mtd_tf.modalities.text.words import member as encoder
from mtd_tf.threats.settings import ThreatSettings
from mtd_tf.training import model_files
from tests.modalities.text.sample import sample_arrays

X, Y = sample_arrays()
MODALITY = TEXT.fitted_on(X, Y)
SPEC = tf.TensorSpec([None], tf.string)
ODD_TEXTS = MODALITY.serving.sample_inputs(SPEC)
# One telling word each, so that some edits work and most do not.
FRAGILE = np.array(
    ["the great seat", "awful crew", "our question", "lovely", "was perfect and worst thanks"], object
)
FRAGILE_Y = np.array([2, 0, 1, 2, 2])


def untrained(architecture, shared=False):
    fitted = MODALITY.builder.encoder(X, Y, keyed=False, shared=shared)
    return build_member(fitted, MODALITY.builder.architectures[architecture], 3, architecture)


def fitted(model):
    """`model.fit` takes several times as long to trace."""
    optimizer, weights = keras.optimizers.Adam(0.03), model.trainable_variables
    optimizer.build(weights)

    @tf.function(autograph=False)
    def step(texts, y):
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(texts, training=True))
        optimizer.apply(tf.gradients(tf.reduce_mean(losses), [weight.value for weight in weights]), weights)

    for rows in np.tile(np.arange(len(X)).reshape(10, -1), (3, 1)):
        step(tf.constant(X[rows]), tf.constant(Y[rows]))
    return model


@pytest.fixture(scope="module")
def members():
    keras.utils.set_random_seed(0)
    return [fitted(untrained(architecture)) for architecture in ("bag", "cnn")]


@pytest.fixture(scope="module")
def own_model():
    """As Keras's own examples build one."""
    keras.utils.set_random_seed(0)
    words = keras.layers.TextVectorization(output_sequence_length=8)
    words.adapt(X.tolist())
    layers = [keras.layers.Embedding(40, 4), keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(3)]
    return fitted(keras.Sequential([keras.Input((1,), dtype="string"), words, *layers]))


def test_tokens_are_words_and_symbols_in_any_script():
    text = "@Crew: GRÜẞE, gr\u200beat!\r\n$5 👍\ufe0fधन्यवाद 谢谢"
    tokens = [token.decode() for token in tokenise(tf.constant([text])).numpy()[0]]
    assert tokens == ["crew", "grüße", "great", "!", "$", "5", "👍", "धन्यवाद", "谢", "谢"]


@pytest.mark.parametrize(
    ("token", "reading"),
    [
        ("food", [(EXACT, "food")]),
        ("xood", [(TYPO, "good")]),
        ("godo", [(TYPO, "good")]),
        ("спсибо", [(TYPO, "спасибо")]),
        ("спасибо" + "xgood", [(PART, "спасибо"), (PART, "good")]),
        ("goodnessfood", [(PART, "goodness"), (PART, "food")]),
        ("z" * 100, [(EXACT, "?")]),
    ],
)
def test_an_unknown_token_is_read_as_the_words_it_resembles(token, reading):
    words = ["?", "good", "food", "goodness", "спасибо"]
    features = WordIndex(" ".join(words[1:])).features(tf.constant([token])).numpy()[0]
    assert [(feature // 5, words[feature % 5]) for feature in features if feature != NOTHING] == reading


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.lists(st.text(), min_size=1, max_size=3))
def test_a_text_reads_the_same_whatever_shares_its_batch(members, texts):
    layer = members[0].encoder.get_layer("words")
    assert_array_equal(layer(tf.constant(texts))[-1], layer(tf.constant(texts[-1:]))[0])


def test_words_past_the_last_position_still_count():
    layer = WordVectors("great the", length=4, width=4)
    long, padding, word = layer(tf.constant(["the " * 9 + "great", "the " * 9, "great"])).numpy().sum(axis=1)
    assert_allclose(long, padding + word, atol=1e-6)


def test_the_word_vectors_have_dense_gradients(members):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(members[0](tf.constant(X[:4])))
    assert not any(
        isinstance(g, tf.IndexedSlices) for g in tape.gradient(loss, members[0].trainable_variables)
    )


def test_every_architecture_gives_a_gradient_at_plain_floats():
    assert tuple(MODALITY.builder.architectures) == ARCHITECTURES
    for name, architecture in MODALITY.builder.architectures.items():
        features, z = keras.Input((20, 4)), tf.random.stateless_normal((2, 20, 4), (0, 0))
        with tf.GradientTape() as tape:
            tape.watch(z)
            output = keras.Model(features, architecture(features))(z)
        assert (output.shape.rank == 2 or name in ("ngrams", "stretch")) and np.abs(
            tape.gradient(output, z)
        ).sum() > 0, name


def test_a_reloaded_member_gives_the_same_scores_and_knows_its_threat(members):
    reloaded = model_files.from_bytes(model_files.to_bytes(members[0]))
    assert_array_equal(reloaded(tf.constant(ODD_TEXTS)), members[0](tf.constant(ODD_TEXTS)))
    threat = TEXT.fitted_on(X[:2], Y[:2]).threat(ThreatSettings(epsilon=1), X[:2], reloaded)
    assert "lovely" in threat.rules.swaps_of("great")


def test_a_shared_encoder_is_frozen_informative_and_the_same_for_any_seed():
    outputs = []
    for seed in range(2):
        keras.utils.set_random_seed(seed)
        encoder._frozen_vectors.cache_clear()
        shared = MODALITY.builder.encoder(X, Y, keyed=False, shared=True)
        outputs.append(shared(tf.constant(X)).numpy())
    assert not shared.trainable_weights
    assert_array_equal(*outputs)
    assert_array_equal(outputs[0].sum(axis=1)[:, :3].argmax(axis=1), Y)


@pytest.mark.parametrize("kind", ["pool", "own"])
def test_the_search_finds_what_brute_force_finds(kind, members, own_model):
    voters = members if kind == "pool" else [own_model]
    x, y = np.append(FRAGILE, X[:5]), np.append(FRAGILE_Y, Y[:5])
    threat, lowest = MODALITY.threat(ThreatSettings(epsilon=1, edits=["swap", "character"]), X), []

    def share_right(texts, label):
        return np.mean([np.argmax(voter(tf.constant(texts)), axis=1) == label for voter in voters], axis=0)

    for text, label in zip(x, y, strict=True):
        lowest.append(share_right([edit.on(text) for edit in threat.rules.every_edit(text)], label).min())
    model = mtd_tf.RandomSubsetVotingModel(voters, k=1)
    outcome = mtd_tf.attack(model, x, y, EditSearch(candidates=12), threat=threat)
    assert 0 < np.mean(lowest) < share_right(x, y).mean()
    assert_array_equal(share_right(outcome.x_adv, y), lowest)


@pytest.mark.parametrize("kind", ["ours", "own"])
def test_the_training_adversary_is_allowed_and_beats_chance(kind, members, own_model):
    member = members[0] if kind == "ours" else own_model
    threat, rng = (
        MODALITY.threat(ThreatSettings(epsilon=2, edits=["swap", "character"]), X),
        np.random.default_rng(0),
    )
    x, y = np.append(X[:30], ODD_TEXTS), np.append(Y[:30], [0] * len(ODD_TEXTS))
    adversary = threat.adversary(member)
    attacked = adversary(x, y, 1.0, rng)

    def loss(texts):
        return np.mean(keras.losses.sparse_categorical_crossentropy(y, member(tf.constant(texts)), True)[:30])

    assert threat.allows(x, attacked).all()
    assert loss(attacked) > 2 * loss(threat.sample(x, rng))
    assert_array_equal(adversary(x, y, 0.0, rng), x)


def test_a_users_network_becomes_a_member_with_the_same_scores(own_model):
    member = model_files.from_bytes(model_files.to_bytes(MODALITY.adapter.as_member(own_model, X, Y, None)))
    assert input_spec(member) == SPEC
    assert_allclose(member(tf.constant(X)), own_model(tf.constant(X[:, None])), atol=1e-6)


def test_a_network_that_takes_token_numbers_is_refused():
    with pytest.raises(InputError, match="TextVectorization"):
        MODALITY.adapter.settings_for(
            keras.Sequential([keras.Input((8,), dtype="int32"), keras.layers.Dense(2)])
        )


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["é" * (MAX_CHARACTERS + 1)], "at most 2,000,000 characters"),
        ([b"caf\xe9"], "UTF-8"),
        ([["a"]], "shape"),
    ],
)
def test_a_bad_request_is_refused_in_the_graph(texts, message):
    prepare = MODALITY.serving.signatures(SPEC)["serving_default"].prepare
    served = tf.function(lambda x: prepare({"inputs": x}), input_signature=[tf.TensorSpec(None, tf.string)])
    assert served(tf.constant(["é" + "." * (MAX_CHARACTERS - 1), ""])).shape == [2]
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        served(tf.constant(texts))


def test_few_edits_are_all_sent_and_the_figure_is_called_exact(members):
    model, threat = (
        mtd_tf.RandomSubsetVotingModel(members, k=1),
        MODALITY.threat(ThreatSettings(epsilon=1, edits=["swap"]), X),
    )
    x, y = np.append(FRAGILE, X[:7]), np.append(FRAGILE_Y, Y[:7])
    board = Scoreboard(Target.of(model, threat, x), x, Goal(y, 3), np.random.default_rng(0))
    assert TextAudit().make_exact(board, EFFORTS["quick"])
    for text, label, chance in zip(x, y, board.best.chance, strict=True):
        labels = model.member_labels(
            np.array([text, *(edit.on(text) for edit in threat.rules.every_edit(text))], object)
        )
        assert chance == (labels == label).mean(axis=1).min()
    disguised = MODALITY.threat(ThreatSettings(epsilon=1), X)
    assert not TextAudit().make_exact(
        new_scoreboard(board, np.arange(len(y)), disguised), EFFORTS["thorough"]
    )
