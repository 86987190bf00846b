"""The fitted start of an n-gram member."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import sparse

from mtd_tf.modalities.text.ngrams.member import linears_of, ngram_member
from mtd_tf.modalities.text.ngrams.start import fitted_start
from mtd_tf.modalities.text.settings import TextSettings
from mtd_tf.modalities.text.threat.lexicon import Corpus


def accuracy_before_training(patterns: list[str], settings: TextSettings) -> float:
    """On sentences that end in a word that training did not see."""
    words = ["river", "garden", "window", "market", "pencil", "summer", "bottle"]
    texts = np.array([pattern.format(word) for word in words for pattern in patterns], object)
    y, seen = np.tile(np.arange(len(patterns)), len(words)), 5 * len(patterns)
    member = ngram_member(
        Corpus.of(texts[:seen], y[:seen]), settings, len(patterns), "m", benign=None, lexicon=""
    )
    scores = member(tf.constant(texts[seen:])).numpy()
    return float((scores.argmax(axis=1) == y[seen:]).mean())


def test_a_member_classifies_before_any_training():
    assert accuracy_before_training(["a lovely {}", "an awful {}", "just some {}"], TextSettings()) == 1


@pytest.mark.parametrize(("spaces", "expected"), [(False, 0.5), (True, 1.0)])
def test_only_members_with_spaces_tell_punctuation_marks_apart(spaces, expected):
    assert accuracy_before_training(["see; the {}", "see: the {}"], TextSettings(spaces=spaces)) == expected


def test_a_partition_with_one_class_and_an_empty_text_starts_at_that_class():
    presence = sparse.csr_array(np.array([[1, 0], [1, 1], [0, 0]], np.float32))
    weights, offsets = fitted_start(presence, np.array([2, 2, 2]), 3)
    assert (presence @ weights + offsets).argmax(axis=1).tolist() == [2, 2, 2]


def test_a_known_ngram_that_no_text_holds_starts_at_zero():
    # Long n-grams are collected from words between spaces, and here no word has a space before it.
    corpus = Corpus.of(np.array(["(wonderful)", "(terrible)"] * 3, object), np.array([0, 1] * 3))
    member = ngram_member(corpus, TextSettings(spaces=True), 2, "m", benign=None, lexicon="")
    (linear,) = linears_of([member])
    is_unseen = linear.vocabulary.presence(corpus.texts).sum(axis=0) == 0
    assert is_unseen.any() and not linear.weights[is_unseen].any()
