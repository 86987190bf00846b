import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtd_tf.core.errors import InputError
from mtd_tf.modalities.text.threat.edits import TextThreat
from mtd_tf.modalities.text.threat.lexicon import Corpus, lexicon_of, unpacked
from mtd_tf.modalities.text.threat.sites import Rules, applied, fewest_edits
from tests.modalities.text.edits import REAL, TINY, column, distances
from tests.modalities.text.sample import FILLER, TELLING

tiny_texts = st.text("ab c", max_size=6)
quick = settings(derandomize=True, deadline=None, max_examples=60)


@settings(quick, max_examples=25)
@given(tiny_texts)
def test_the_count_of_edits_matches_brute_force(text):
    expected = distances(text, 3)
    for new in sorted(expected)[:: 1 + len(expected) // 100]:
        script = fewest_edits(text, new, TINY.swaps_of, TINY.alphabet, 2)
        if expected[new] > 2:
            assert script is None
        else:
            assert (len(script), applied(text, script)) == (expected[new], new)


@quick
@given(tiny_texts)
def test_asking_for_enough_edits_lists_every_single_one(text):
    found, _ = TextThreat(1, TINY).edits(column(text), column(text), most=1000, rng=np.random.default_rng(0))
    assert sorted(found) == sorted(set(distances(text, 1)) - {text})


@settings(quick, max_examples=150)
@given(st.one_of(tiny_texts, st.text("ab é😀\n.谢", max_size=12)), st.integers(1, 4), st.integers(0, 99))
def test_every_step_of_a_long_walk_stays_within_the_budget(text, budget, seed):
    threat, rng = TextThreat(budget, TINY), np.random.default_rng(seed)
    x = current = column(text)
    for _ in range(budget + 3):
        found, rows = threat.edits(x, current, most=4, rng=rng)
        assert threat.allows(x[rows], found).all()
        current = found[:1] if len(found) else current


@pytest.mark.parametrize(
    ("new", "count"),
    [
        ("The crew was great", 0),
        ("The crew was lovely", 1),
        ("our crew was great", 1),
        ("The crew was graet", 1),
        ("The crew was treat", 1),
        ("The crew wasgreat", 1),
        ("The crew was gr eat", 1),
        ("The crw was lovely", 2),
        ("The crew was great not", 4),
        ("The crew was gre😀t", np.inf),
    ],
)
def test_what_a_change_costs(new, count):
    x, threat = column("The crew was great"), TextThreat(1, REAL)
    assert threat.distortion(x, column(new)) == [count]
    assert threat.allows(x, column(new)) == [count <= 1]


def test_a_word_is_swapped_only_for_those_that_lean_the_same_way():
    for words in TELLING.values():
        for word in words:
            assert set(REAL.swaps_of(word)) == set(words) - {word}
    assert {other for word in FILLER for other in REAL.swaps_of(word)} == set(FILLER)


def test_only_an_attacker_with_no_budget_may_write_the_opposite():
    x, opposite, threat = column("it was great"), column("it was terrible"), TextThreat(3, REAL)
    assert not threat.allows(x, opposite)[0]
    assert threat.unbounded(x).distortion(x, opposite) == [1]


def test_a_kind_of_edit_can_be_switched_off():
    x, changed = column("was great", "was great"), column("was lovely", "was grat")
    assert TextThreat(1, replace(REAL, characters=False)).allows(x, changed).tolist() == [True, False]
    assert TextThreat(1, replace(REAL, swaps=False)).allows(x, changed).tolist() == [False, True]


def test_the_attacker_can_type_the_letters_of_the_data():
    texts = column(*["очень хорошо", "नमस्ते दुनिया"] * 5)
    lexicon = lexicon_of(Corpus.of(texts, np.arange(10) % 2))
    assert set("очень") <= set(lexicon.alphabet)
    assert lexicon.swaps["очень"] == ("хорошо",)
    assert "दुनिया" in lexicon.swaps


def test_no_edit_takes_a_text_past_the_limit(monkeypatch):
    monkeypatch.setattr("mtd_tf.modalities.text.threat.edits.MAX_CHARACTERS", 500)
    x, threat = column("a" * 500), TextThreat(1, TINY)
    found, _ = threat.edits(x, x, most=30, rng=np.random.default_rng(0))
    assert max(map(len, found)) == 500
    assert not threat.allows(x, x + "b")[0]


def test_the_lexicon_survives_packing_and_pickling():
    assert vars(unpacked(REAL.lexicon.packed)).items() <= vars(REAL.lexicon).items()
    assert pickle.loads(pickle.dumps(TextThreat(2, REAL))).describe() == TextThreat(2, REAL).describe()


def test_a_scaled_budget_is_rounded_down():
    threat = TextThreat(3, REAL)
    assert (threat.scaled(0.25), threat.scaled(0.5).epsilon, threat.scaled(2).epsilon) == (None, 1, 6)


@pytest.mark.parametrize("epsilon", [0.1, 1.5, 101])
def test_a_budget_must_be_a_count(epsilon):
    with pytest.raises(InputError, match="a count of edits"):
        TextThreat(epsilon, REAL)


def test_a_threat_that_allows_nothing_is_refused():
    lexicon = lexicon_of(Corpus.of(column("too", "few"), np.arange(2)))
    with pytest.raises(InputError, match="could change nothing"):
        TextThreat(1, Rules(lexicon, characters=False))
