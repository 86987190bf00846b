"""Texts that are read in pieces, searched in part, or too long to read."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import mtd_tf
from mtd_tf.attacks.target import Target
from mtd_tf.modalities.text.every_edit import EveryEdit
from mtd_tf.modalities.text.ngrams.member import linears_of
from mtd_tf.modalities.text.ngrams.stretches import best_ending, prefixes_of
from mtd_tf.modalities.text.ngrams.vocabulary import code_points
from mtd_tf.modalities.text.report.audit import _marked_words
from mtd_tf.modalities.text.settings import MAX_CHARACTERS, PASSAGE
from mtd_tf.modalities.text.threat.edits import TextThreat
from mtd_tf.modalities.text.threat.sites import passage
from tests.modalities.text.ngrams.test_ngrams import random_member
from tests.modalities.text.ngrams.test_stretches import RULES, random_training, traced
from tests.networks import STORED


def test_where_the_pieces_end_changes_no_score(monkeypatch):
    rng = np.random.default_rng(0)
    x = np.array(["".join(rng.choice([*"aaabbm r"], size)) for size in rng.integers(40, size=60)], object)
    members = [random_member(0), random_training(0).member("a", "")]
    summed, stretch = linears_of(members)
    held = summed.vocabulary.presence(x)
    monkeypatch.setattr("mtd_tf.modalities.text.ngrams.scanning._SYMBOLS_AT_ONCE", 7)
    monkeypatch.setattr("mtd_tf.modalities.text.ngrams.vocabulary._CHARACTERS_AT_ONCE", 7)
    assert (summed.vocabulary.presence(x) != held).nnz == 0
    assert_array_equal(traced(members[0])(x), held @ summed.weights + summed.offsets)

    weights, windows = np.pad(stretch.weights, [(0, 1), (0, 0)]), prefixes_of(stretch.vocabulary).of
    best = [best_ending(weights[windows(stretch.vocabulary.spell(code_points(one))[0])]).max(0) for one in x]
    assert_array_equal(traced(members[1])(x), best + stretch.offsets)


def test_a_passage_cuts_no_word():
    start = "." * (PASSAGE - 2)
    assert [passage(start + rest) for rest in ("abc d", "ab cd", "a")] == [start, start + "ab", start + "a"]


def test_a_long_text_gets_few_candidates_and_they_keep_its_end():
    x, threat = np.array(["ab bab " * 10_000 + "end"], object), TextThreat(1, RULES)
    found, _ = threat.edits(x, x, most=30, rng=np.random.default_rng(0))
    assert len(found) == 8 and all(text.endswith(x[0][PASSAGE:]) for text in found)
    assert threat.allows(x.repeat(8), found).all()
    assert threat.within_reach(np.append(x, "ab")).tolist() == [False, True]


def test_a_text_that_is_searched_in_part_is_attacked_where_it_counts_and_is_not_exact():
    training = random_training(0)
    training.weights[:] = 0.5 / training.contents.sum(axis=1).max()
    member, threat = training.member("a", ""), TextThreat(1, RULES)
    lead, scores = "." * 150_000, traced(member)
    core = next(text for n in range(6, 60) if scores([text := ("aab" * n)[:n]]).argmax() == 1)
    x = np.array([lead + core], object)
    assert mtd_tf.attack(member, x, np.array([1]), "every-edit", threat=threat).chance[0] == 0
    target = Target.of(member, threat, x)
    assert EveryEdit().covers(target, np.array([core], object)) and not EveryEdit().covers(target, x)


def test_the_report_shows_an_edit_deep_in_a_long_text():
    words = [f"w{number % 5000}" for number in range(100_000)]
    runs = _marked_words(" ".join(words), " ".join([*words[:50_001], "w", "1", *words[50_002:]]))
    assert [run for run in runs if run[0] != "same"] == [("del", "w1"), ("ins", "w 1")]


@pytest.mark.parametrize("name", ["mail.csv", "mail.txt", None])
def test_predict_marks_a_text_over_the_limit_and_answers_the_rest(name, tmp_path):
    texts = ["see you at lunch", "a" * (MAX_CHARACTERS + 1), "see you at lunch" + "." * 1_100_000]
    if name:
        pd.DataFrame({"text": texts}).to_csv(tmp_path / name, index=False, header=name.endswith("csv"))
    run = STORED / "format_1_text"
    classes = mtd_tf.load(run).class_names
    found = mtd_tf.predict(run, tmp_path / name if name else texts, overrides=[f"audit.benign={classes[0]}"])
    assert found.loc[1, ["label", "score", "unsure"]].tolist() == ["(too long)", 1, True]
    assert found["label"].isin(classes).tolist() == [True, False, True]
