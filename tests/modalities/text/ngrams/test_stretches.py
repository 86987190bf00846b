from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from mtd_tf.defense.member import encoded_together
from mtd_tf.modalities.text.ngrams.member import linears_of, ngram_scores
from mtd_tf.modalities.text.ngrams.search import single_edits
from mtd_tf.modalities.text.ngrams.stretch_training import StretchTraining
from mtd_tf.modalities.text.ngrams.vocabulary import code_points
from mtd_tf.modalities.text.settings import TextSettings
from mtd_tf.modalities.text.threat.lexicon import Corpus, Lexicon
from mtd_tf.modalities.text.threat.sites import Rules
from mtd_tf.threats.base import EditGuide
from mtd_tf.training.settings import TrainingSettings

# Few letters, so that n-grams repeat and overlap; m folds to two symbols, and z is unknown.
RULES = Rules(Lexicon({"a": ("bab", "m"), "ab": ("a", "aaaaaa"), "bab": (), "m": (), "aaaaaa": ()}, "abm z"))
text = st.text("aaabbm rn.z", max_size=24)
texts = st.lists(text, min_size=1, max_size=3).map(lambda own: np.array(own, object))
briefly = settings(max_examples=20, deadline=None)


def random_training(seed, classes=2, benign=0, longest=8):
    rng = np.random.default_rng(seed)
    x = np.array(["".join(rng.choice([*"aaabbm r"], 30)) for _ in range(40)], object)
    options = TextSettings(min_count=2, longest=longest)
    training = StretchTraining(Corpus.of(x, np.arange(40) % classes), options, classes, benign, 1, rng)
    training.weights = rng.integers(-8, 9, training.weights.shape).astype(np.float32) / 8
    return training


def traced(member):
    graph = tf.function(member, input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
    return lambda x: graph(tf.constant([*x], tf.string)).numpy()


@pytest.fixture(scope="module")
def members():
    return [random_training(0).member("a", ""), random_training(1, longest=5).member("b", "")]


@pytest.fixture(scope="module")
def scores(members):
    graphs = [*map(traced, members)]
    return lambda x: np.stack([graph(x) for graph in graphs])


def test_a_score_is_the_highest_sum_of_n_grams_over_any_stretch():
    training = random_training(2, classes=3, benign=1)
    vocabulary, member = training.vocabulary, traced(training.member("m", ""))
    grams = [tuple(gram[gram > 0]) for gram in vocabulary.layout.symbols(vocabulary.keys)]
    weights = dict(zip(grams, training.weights, strict=True))

    def by_hand(one):
        symbols = tuple(vocabulary.spell(code_points(one))[0])
        windows = [symbols[at : at + 6] for at in range(len(symbols) - 5)]
        values = [sum(weights.get(window[:size], np.zeros(2)) for size in range(1, 7)) for window in windows]
        ends = range(len(values) + 1)
        return np.max([sum(values[i:j], np.zeros(2)) for j in ends for i in range(j + 1)], axis=0)

    @briefly
    @given(texts)
    def check(x):
        np.testing.assert_array_equal(member(x)[:, [0, 2]], [*map(by_hand, x)])

    check()
    assert member([]).shape == (0, 3) and member(["aabbaabrabbam"])[0, 1] == 3


@briefly
@given(text, text, text)
def test_added_text_never_lowers_a_score(scores, before, core, after):
    found = scores([core, before + core + after, before * 300 + core + after * 300])
    assert (found[:, 1:, 1] >= found[:, :1, 1]).all() and (found[..., 0] == 3).all()


@briefly
@given(texts)
def test_the_tables_give_the_scores_of_every_edit(members, scores, x):
    ((_, found),) = single_edits(linears_of(members), RULES, x)
    written = [found.edit(number).on(x[row]) for number, row in enumerate(found.row)]
    np.testing.assert_array_equal(found.scores, scores(written))
    for row, one in enumerate(x):
        every = scores([edit.on(one) for edit in RULES.every_edit(one)])
        tabled = {*map(tuple, found.scores[:, found.row == row, 1].T)}
        assert {*map(tuple, every[..., 1].T)} <= tabled


@pytest.mark.parametrize("sign", [1, -1])
def test_the_limits_leave_out_only_edits_that_cannot_cross_the_threshold(members, sign):
    rng = np.random.default_rng(0)
    x = np.array(["".join(rng.choice([*"aaabbm r z"], 400)) for _ in range(12)], object)
    linears = linears_of(members[:1])
    linears = [replace(linears[0], weights=np.minimum(linears[0].weights, 1) - [0, 0.25])]
    down = np.tile([sign < 0, sign > 0], (len(x), 1))
    guide = EditGuide(members[:1], np.ones((1, len(x)), np.float32), ~down, down)

    def tried(matters):
        runs = [*single_edits(linears, RULES, x, guide, None, matters)]
        rows = np.concatenate([run.start + found.row for run, found in runs])
        return rows, sign * np.concatenate([found.scores[0, :, 1] for _, found in runs])

    rows, every = tried(None)
    cut = np.array([every[rows == row].min() + 0.5 for row in range(len(x))])
    kept_rows, kept = tried(lambda rows, low, high: (low if sign > 0 else -high)[0, :, 1] < cut[rows])
    assert (kept < cut[kept_rows]).sum() == (every < cut[rows]).sum() and len(kept) < len(every)


def test_training_tells_two_kinds_of_spam_from_long_harmless_mail():
    rng = np.random.default_rng(0)
    words = [
        ["winner", "cash", "prize"],
        ["lunch", "meeting", "today", "thanks"],
        ["pills", "pharmacy", "dose"],
    ]

    def corpus(rows, harmless):
        y = np.arange(rows) % 3
        x = [" ".join(rng.choice(words[label], harmless if label == 1 else 6)) for label in y]
        return Corpus.of(np.array(x, object), y)

    training, test = StretchTraining(corpus(90, 12), TextSettings(), 3, 1, 1, rng), corpus(30, 2000)
    (figures,) = training.fit(TrainingSettings(epochs=4, batch_size=16, learning_rate=0.01), test)
    member = training.member("m", "")
    assert figures["validation_accuracy"] == 1 and (ngram_scores(member).table().numpy() < 0).any()
    padded = [f"{test.texts[1]} {one} {test.texts[1]}" for one in test.texts]
    np.testing.assert_array_equal(traced(member)(padded).argmax(axis=1), test.y)


def test_members_of_one_vocabulary_read_a_text_once_and_keep_their_scores(members):
    training, alike = random_training(2, classes=3, benign=1), []
    for name in "ab":
        alike.append(training.member(name, ""))
        training.weights = training.weights[::-1].copy()
    x = ["abba raab mabba barb", "", "ab" * 40_000]
    together = traced(lambda texts: tf.stack([body(own) for body, own in encoded_together(alike, texts)]))(x)
    np.testing.assert_array_equal(together, [traced(member)(x) for member in alike])
    assert (together[0] != together[1]).any() and encoded_together(members, tf.constant(x)) is None
