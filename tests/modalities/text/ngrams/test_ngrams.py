"""N-gram members, against brute force through the real layers."""

import base64
import json
import zlib
from dataclasses import replace
from functools import cache

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import mtd_tf
from mtd_tf.attacks.base import Batch
from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.target import Target
from mtd_tf.core.saved_models import refuse_impure
from mtd_tf.modalities.text import TEXT
from mtd_tf.modalities.text.every_edit import EveryEdit
from mtd_tf.modalities.text.folding import alphabet_for
from mtd_tf.modalities.text.ngrams.layers import NgramScores
from mtd_tf.modalities.text.ngrams.member import linears_of, ngram_member, ngram_scores
from mtd_tf.modalities.text.ngrams.search import single_edits
from mtd_tf.modalities.text.ngrams.vocabulary import Vocabulary
from mtd_tf.modalities.text.settings import MAX_CHARACTERS, TextSettings
from mtd_tf.modalities.text.threat.disguises import KINDS, Disguises
from mtd_tf.modalities.text.threat.edits import TextThreat
from mtd_tf.modalities.text.threat.lexicon import Corpus, Lexicon
from mtd_tf.modalities.text.threat.sites import Edit, Rules
from mtd_tf.threats.settings import ThreatSettings
from mtd_tf.training import model_files
from tests.modalities.text.sample import spam_arrays
from tests.networks import STORED
from tests.serving.c_loader import answers_from_cpp

# Few letters, so that n-grams repeat and overlap; m folds to two symbols, and z is unknown.
LETTERS = "aabm rn.\u200b\u0430z"
RULES = Rules(Lexicon({"a": ("bab", "m"), "ab": ("a", "aaaaaa"), "bab": (), "m": (), "aaaaaa": ()}, "abm z"))
texts = st.lists(
    st.text(LETTERS, max_size=12) | st.text("aaabbm", min_size=7, max_size=16), min_size=1, max_size=3
).map(lambda own: np.array(own, object))


def random_member(seed, *, spaces=False, benign=None, classes=3, longest=8, undone=()):
    rng = np.random.default_rng(seed)
    x = np.array(["".join(rng.choice([*"aaabbm r"], 30)) for _ in range(40)], object)
    corpus, options = (
        Corpus.of(x, np.arange(40) % classes),
        TextSettings(spaces=spaces, min_count=1, longest=longest),
    )
    member = ngram_member(
        corpus, options, classes, f"member_{seed}", benign=benign, lexicon="", undone=undone
    )
    kernel = ngram_scores(member).kernel
    kernel.assign(rng.standard_normal(kernel.shape))
    return member


@pytest.fixture(scope="module")
def members():
    return [random_member(0), random_member(1, spaces=True), random_member(2, longest=5)]


def edited(text, rules=RULES):
    return [text, *(edit.on(text) for edit in rules.every_edit(text))]


def nearly_holds(text, gram):
    def shortened(word):
        return {word[:cut] + word[cut + 1 :] for cut in range(len(word))}

    padded = text + "#"
    return any(shortened(gram) & shortened(padded[at : at + len(gram)]) for at in range(len(text)))


def spelled(vocabulary):
    letters = ["", *vocabulary.letters]
    return ["".join(letters[symbol] for symbol in own) for own in vocabulary.layout.symbols(vocabulary.keys)]


def test_the_layer_sums_the_weights_of_the_ngrams_that_the_folded_text_holds_or_nearly_holds(members):
    x = ["AB.ab abm", "", "\u0430\u200bbzab r n" * 3, "aab", "baabaazbaabbaba", "aabzzaab"]
    for member, spaces in zip(members, (False, True, False), strict=True):
        (linear,) = linears_of([member])
        grams = spelled(linear.vocabulary)
        folding = alphabet_for(()).folding(spaces=spaces)
        plain = [" " * spaces + text.translate(folding) + " " * spaces for text in x]
        near = [[nearly_holds(text, gram) for gram in grams if len(gram) >= 7] for text in plain]
        assert np.any(near) == (member is not members[2])
        held = np.hstack([[[gram in text for gram in grams] for text in plain], near]).astype(np.float32)
        assert_array_equal(member(tf.constant(x)), held @ linear.weights + linear.offsets)
        assert_array_equal(member(tf.constant([f"  {text} " for text in x])), member(tf.constant(x)))


def fitted(texts):
    return Vocabulary.fitted(np.array(texts, object), spaces=False, min_count=1, most=10_000, longest=8)


def test_a_long_word_is_still_recognised_after_any_typo():
    vocabulary = fitted(["a perfect day"])
    assert [gram for gram in spelled(vocabulary) if len(gram) > 6] == ["perfect"]
    typos = [text for text in edited("perfect", Rules(Lexicon({}))) if "m" not in text]  # It reads as "rn".
    held = vocabulary.presence(np.array([*typos, "prefect day", "per cent"], object)).toarray()[:, -1]
    assert held[:-1].all() and not held[-1]


def test_a_large_alphabet_keeps_its_letters_and_gets_shorter_ngrams():
    chinese = ["".join(map(chr, range(start, start + 20))) for start in range(0x5000, 0x5600, 20)]
    vocabulary = fitted(chinese)
    assert vocabulary.layout.longest == 5 and len(vocabulary.letters) > 1500


def test_disguises_of_letters_that_a_member_does_not_know_read_alike(members):
    # One syllable is three letters, and a skip could get past one unknown symbol.
    whole, parts = "aab\ud55caab", "aab\u1112\u1161\u11abaab"
    assert TextThreat(0, RULES, Disguises(KINDS[:3])).allows([whole], [parts]).all()
    assert_array_equal(members[0](tf.constant([whole])), members[0](tf.constant([parts])))


@settings(derandomize=True, deadline=None, max_examples=15)
@given(texts, st.sampled_from([RULES, replace(RULES, swaps=False), replace(RULES, characters=False)]))
def test_the_tables_give_the_real_scores_of_every_edit(members, x, rules):
    def scores(texts):
        return np.stack([member(tf.constant(texts, tf.string)) for member in members])

    ((_, found),) = single_edits(linears_of(members), rules, x)
    listed = [found.edit(at).on(x[row]) for at, row in enumerate(found.row)]
    allowed = [edited(text, rules) for text in x]
    distinct = sorted({*listed}.union(*allowed))
    real = dict(zip(distinct, scores(distinct).swapaxes(0, 1), strict=True))
    assert_array_equal(found.scores.swapaxes(0, 1), [real[text] for text in listed])
    for row, forms in enumerate(allowed):
        tabled = found.scores[:, found.row == row].swapaxes(0, 1)
        assert {*map(bytes, tabled)} == {bytes(real[form]) for form in forms}


def test_the_exact_attack_and_the_training_adversary_match_brute_force(members):
    rng, threat = np.random.default_rng(0), TextThreat(1, RULES)
    x = np.array(["".join(rng.choice([*"aabbm r"], 40)) for _ in range(8)], object)
    model = mtd_tf.RandomSubsetVotingModel(members, k=1)
    y = model.member_labels(x)[:, 0]
    lowest, hardest = [], []
    for text, label in zip(x, y, strict=True):
        tried = tf.constant([*set(edited(text))])
        lowest.append(mtd_tf.chance_right(model.member_labels(tried), np.full(len(tried), label), 1).min())
        hardest.append(lead(members[0], tried, label).min())
    assert_array_equal(mtd_tf.attack(model, x, y, "every-edit", threat=threat).chance, lowest)
    assert len(set(lowest)) > 1
    attacked = threat.adversary(members[0])(x, y, 1.0, rng)
    assert threat.allows(x, attacked).all()
    assert [lead(members[0], [text], label)[0] for text, label in zip(attacked, y, strict=True)] == hardest


def lead(member, texts, label):
    scores = member(tf.constant(texts)).numpy()
    return scores[:, label] - np.delete(scores, label, axis=1).max(axis=1)


def test_a_figure_is_exact_only_if_no_allowed_text_is_left_out(members):
    @cache
    def target_of(member):
        return Target.of(member, TextThreat(1, RULES), np.array(["ab"], object))

    def covers(member, kinds, budget=1, text="ab"):
        x, threat = (
            np.array([text], object),
            TextThreat(budget, RULES, Disguises(kinds), 0 if "append" in kinds else None),
        )
        return EveryEdit().covers(replace(target_of(member), threat=threat), x)

    signed, alarms = (
        random_member(3, classes=2),
        random_member(3, classes=2, benign=0, undone=("leet", "markup")),
    )
    assert (
        covers(signed, KINDS[:3])
        and not covers(signed, KINDS[:4])
        and covers(alarms, KINDS)
        and covers(members[1], KINDS[:2])
    )
    assert not covers(signed, KINDS) and not covers(members[1], ("spacing",))
    assert not covers(alarms, KINDS, budget=2) and not covers(alarms, KINDS, text="a" * MAX_CHARACTERS)
    assert not covers(random_member(3, benign=0), KINDS)
    assert not covers(alarms, ("append",), text="\u202eab") and not covers(alarms, ("invisible",))
    assert covers(alarms, KINDS, text="<a>b") and not covers(alarms, ("markup", "append"), text="<1>b")
    assert not covers(alarms, KINDS, budget=0, text="<a>b") and not covers(signed, ("markup",))


@pytest.mark.parametrize("benign", [0, None])
def test_no_mix_of_markup_and_other_edits_beats_the_exact_attack(benign):
    member, rng = (
        random_member(5, classes=2, benign=benign, undone=("leet", "markup")),
        np.random.default_rng(0),
    )
    threat = TextThreat(1, RULES, Disguises(KINDS if benign == 0 else KINDS[:-1]), benign)
    parts = [*"ab4@8 <>&\u200b\b\u202e", "<b>", "<!--", "-->", "&#97;", "&lt;", "&#8;", "a\b", "<a b='"]

    def with_parts(text, count):
        for at in rng.integers(len(parts), size=count):
            text = Edit(*[rng.integers(len(text) + 1)] * 2, parts[at]).on(text)
        return text

    x = np.array([with_parts("aab rbab mba", 3) for _ in range(12)], object)
    target, goal = Target.of(member, threat, x), Goal(np.ones(len(x), int), 2)
    worst = EveryEdit().propose(target, Batch(x, goal, x), rng)
    assert EveryEdit().covers(target, x) and threat.allows(x, worst).all()
    rows = np.arange(len(x)).repeat(400)
    tried = [with_parts(RULES.random_edits(text, 1, rng)[0].on(text), rng.integers(3)) for text in x[rows]]
    allowed, gaps = threat.allows(x[rows], tried), target.score(np.array(tried, object), goal.take(rows)).gap
    is_lower = gaps < target.score(worst, goal).gap[rows]
    assert allowed.mean() > 0.3 and is_lower.any() and not (allowed & is_lower).any()


def test_a_member_reads_every_style_and_any_stack_of_them_as_the_plain_text(members):
    text, rng, alphabet = "aab mrba babaab", np.random.default_rng(0), alphabet_for(())
    styles, threat = Disguises(KINDS[:3]).styles, TextThreat(0, RULES, Disguises(KINDS[:3]))
    forms = [style.on(text, alphabet) for style in styles]
    forms += [styles[at].on(form, alphabet) for form in forms for at in rng.integers(len(styles), size=8)]
    forms = np.array(forms, object)
    allowed = threat.allows([text] * len(forms), forms)
    assert allowed[: len(styles)].all() and allowed.mean() > 0.8
    assert (members[0](tf.constant(forms[allowed])).numpy() == members[0](tf.constant([text])).numpy()).all()


def test_a_member_faces_the_alphabet_that_it_was_trained_with(monkeypatch):
    member, x = (
        model_files.from_bytes(model_files.to_bytes(random_member(3, classes=2))),
        np.array(["ab"], object),
    )
    today = alphabet_for(())
    later = replace(today, unicode="99.0.0", plain={**today.plain, "\U0001ccd6": "a", "\U00050000": "b"})
    monkeypatch.setattr("mtd_tf.modalities.text.folding.alphabet_for", lambda scripts: later)
    wider = TextThreat(0, RULES, Disguises(KINDS[:3]))
    for threat, is_wider in ((wider, True), (wider.as_stored_in(member), False)):
        assert threat.allows(x, ["a\U00050000"]) == [is_wider] == ["Unicode 99" in threat.describe()]
        assert EveryEdit().covers(Target.of(member, threat, x), x) != is_wider


def test_a_pool_stored_with_a_narrower_folding_is_attacked_and_not_called_exact(monkeypatch):
    folder = STORED / "format_3_text"
    pool, rows = keras.saving.load_model(folder / "pool.keras"), pd.read_csv(folder / "messages.csv")
    x = rows["text"].to_numpy(object)[:20]
    y = pool.member_labels(x)[:, 0]
    threat = TEXT.fitted_on(x, y).threat(ThreatSettings(epsilon=0), x, pool)
    target = Target.of(pool, threat, x)
    # Traced once for all kinds.
    monkeypatch.setattr(Target, "of", lambda model, narrower, x: replace(target, threat=narrower))
    for kind in threat.kinds:
        assert not EveryEdit().covers(replace(target, threat=threat.only(kind)), x)
        assert mtd_tf.attack(pool, x, y, "disguise", threat=threat.only(kind)).chance.min() == 0


def test_a_batch_that_is_read_in_several_runs_gives_each_text_its_own_scores_and_gradient(members):
    rng, (linear,) = np.random.default_rng(0), linears_of(members[:1])
    x = np.array(["".join(rng.choice([*"aabm r"], size)) for size in [0, 20_000, 5] * 5], object)
    kernel = ngram_scores(members[0]).kernel.value

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def traced(texts):
        scores = members[0](texts)
        return scores, tf.gradients(scores, kernel)[0]

    (scores, slopes), held = traced(x), linear.vocabulary.presence(x)
    assert_array_equal(scores, held @ linear.weights + linear.offsets)
    np.testing.assert_allclose(
        slopes, held.sum(axis=0)[:, None] * ngram_scores(members[0]).paces.numpy(), 1e-5
    )
    assert traced(x[:0])[0].shape == (0, 3) and not ngram_scores(members[0]).supports_jit


def test_added_text_never_favours_the_benign_class():
    member, rng = (
        model_files.from_bytes(model_files.to_bytes(random_member(4, benign=1))),
        np.random.default_rng(0),
    )
    x, before, after = (
        [("".join(rng.choice([*LETTERS], size))) for size in rng.integers(9, size=200)] for _ in range(3)
    )
    before[0] = after[1] = "ab" * 20_000
    plain, padded = (
        member(tf.constant(own)).numpy() for own in (x, [*map("".join, zip(before, x, after, strict=True))])
    )
    assert (padded >= plain).all() and (padded > plain).any() and (padded[:, 1] == plain[:, 1]).all()


@pytest.mark.usefixtures("blank_charts", "brief_audits", "no_comparisons", "reused_models")
def test_a_spam_filter_holds_in_its_audit_and_its_export(tmp_path):
    x, y = spam_arrays()
    small = {
        "pool.n": 1,
        "pool.k": 1,
        "audit.samples": 12,
        "audit.benign": "0",
        "audit.effort": "quick",
        "seed": 0,
    }
    run = mtd_tf.train(data=(x, y), out=tmp_path / "run", overrides=small, jobs=1)
    report, model = mtd_tf.evaluate(run), mtd_tf.load(run)
    assert (
        report.status == "ok" and report.exhaustive and all(row["exact"] for row in report.by_edit.values())
    )
    assert "By kind of edit" in (run / "report.html").read_text()
    clean = report.detection["clean_detection_rate"]
    assert clean > 0.9 and [report.by_edit[kind]["detection_rate"] for kind in KINDS] == [clean] * 6

    rules = TEXT.threat(ThreatSettings(epsilon=1), x, model).rules
    for row in np.flatnonzero(report.y == 1)[:4]:
        labels = model.member_labels(np.array(edited(report.x[row], rules), object))
        assert report.chances[row] == labels.mean(axis=1).min()

    mtd_tf.export(model, run / "serving")
    spam, padding = "winner claim cash", "the crew and mum today " * 400
    forms = [style.on(spam, Disguises(KINDS).alphabet) for style in Disguises(KINDS).styles]
    forms += ["\b".join(spam), "\u202e" + spam]  # Some programs ignore these controls.
    forms += [f"<{spam}>", f"<!-- {spam}", "w1<b>nn</b>3r cl&#52;im c@<!-- crew -->$h"]
    request = np.array(
        ["our lunch today", *forms, *(padding + form + padding for form in forms[::4])], object
    )
    assert answers_from_cpp(run / "serving" / "1", {"inputs": request})["class_id"] == [0] + [1] * (
        len(request) - 1
    )
    refuse_impure(run / "serving" / "1")


def test_a_layer_stored_without_the_later_settings_reads_as_it_did():
    # Twelve bits a symbol: "a", "ab" and "babab".
    keys = [1, 1 + (2 << 12), sum(symbol << 12 * at for at, symbol in enumerate((2, 1, 2, 1, 2)))]
    content = json.dumps(["ab", {" ": ""}, np.diff(keys, prepend=0).tolist()])
    packed = base64.b64encode(zlib.compress(content.encode())).decode()
    layer = NgramScores.from_config({"vocabulary": packed, "classes": 2, "benign": None, "lexicon": ""})
    layer.build((None,))
    layer.set_weights([np.array([[1, 0], [2, 0], [0, 4]]), np.ones((3, 1))])
    assert layer(tf.constant(["ba bab", "azb", "b"])).numpy().tolist() == [[3, 4], [1, 0], [0, 0]]


def test_a_swap_that_would_join_a_digit_does_not_hide_the_worst_allowed_one():
    texts = np.array(["5折", "5好", "5ok", "ok"], object)
    member = ngram_member(
        Corpus.of(texts, np.array([1, 0, 0, 1])), TextSettings(), 2, "m", benign=None, lexicon=""
    )
    layer = ngram_scores(member)
    presence = layer.index.presence(np.array(["折", "好", "k"], object)).toarray() > 0
    layer.kernel.assign(presence.T @ np.float32([[0, 1], [1, 0], [2, 0]]))
    layer.paces.assign(np.ones(layer.paces.shape))
    threat = TextThreat(1, Rules(Lexicon({"折": ("ok", "好"), "ok": (), "好": ()}), True, False))
    outcome = mtd_tf.attack(member, texts[:1], [1], "every-edit", threat=threat)
    assert outcome.x_adv.tolist() == ["5好"]
