import re
import string
import sys
import unicodedata
from functools import cache

import keras
import numpy as np
import pytest
import tensorflow as tf
from confusable_homoglyphs.confusables import confusables_data
from hypothesis import given, settings
from hypothesis import strategies as st

import mtd_tf
from mtd_tf.core.errors import InputError
from mtd_tf.modalities.text import TEXT
from mtd_tf.modalities.text.folding import (
    alphabet_for,
    displayed,
    displayed_in_graph,
    scripts_of,
    unpacked_alphabet,
)
from mtd_tf.modalities.text.threat.disguises import KINDS, Disguises
from mtd_tf.modalities.text.threat.edits import TextThreat
from mtd_tf.modalities.text.threat.lexicon import Lexicon
from mtd_tf.modalities.text.threat.sites import Rules
from mtd_tf.runs.config.loading import load_config
from mtd_tf.runs.store.manifest import earlier_settings
from mtd_tf.threats.settings import ThreatSettings
from tests.modalities.text.edits import REAL, TINY, column, distances
from tests.modalities.text.sample import sample_arrays, spam_arrays

EVERY = Disguises(KINDS, ("see you at lunch",))


NAMES = {
    c: unicodedata.name(c, "") for c in map(chr, range(sys.maxunicode)) if unicodedata.category(c) != "Cn"
}


@cache
def folding(scripts):
    return alphabet_for(scripts).folding(spaces=False)


def folded(text, scripts=()):
    return displayed(text).translate(folding(scripts))


def test_every_confusable_and_styled_form_of_a_letter_or_digit_folds_to_it():
    for plain in string.ascii_letters + string.digits:
        twins = [other["c"] for other in confusables_data.get(plain, ())]
        accented = [unicodedata.normalize(form, plain + "\u0301") for form in ("NFC", "NFD")]
        for twin in (*twins, *accented, chr(ord(plain) + 0xFEE0), plain.swapcase()):
            assert folded(twin) == folded(plain) != "", (plain, twin)


def test_every_mark_control_and_blank_folds_to_nothing():
    kinds = ("Mn", "Mc", "Me", "Cc", "Cf", "Zs", "Zl", "Zp")
    blanks = [c for c in NAMES if unicodedata.category(c) in kinds] + [*"\ufffc\u2800\u3164\U0001d159%"]
    # Unicode lists these as confusable with 8 and o.
    assert {c for c in blanks if folded(c)} == {*"\u0b03\u0c02\u0c82\u0d02\u0d82"}


def test_every_character_that_is_named_as_a_form_of_a_letter_or_digit_folds_to_one():
    digits = {unicodedata.name(digit): digit for digit in string.digits}
    letter = re.compile(r"(?:LATIN|^MODIFIER|INDICATOR) .*LETTER (?:[A-Z-]+ )*?([A-Z])(?: WITH .*)?$")
    forms = {c: found[1] for c, name in NAMES.items() if (found := letter.search(name))}
    forms |= {c: digits[found[0]] for c in NAMES if (found := re.search("|".join(digits), NAMES[c]))}
    forms = {c: plain for c, plain in forms.items() if unicodedata.category(c)[0] not in "MC"}
    assert len(forms) > 2000
    others = {c for c, plain in forms.items() if folded(c) != folded(plain)}
    # A few look like other letters, and count as those: a turned m is a w.
    assert len(others) < len(forms) / 50 and all(re.fullmatch("[a-z0-9]+", folded(c)) for c in others)
    for word in ("🅕🅡🅔🅔", "🅵🆁🅴🅴", "🇫🇷🇪🇪", "⒡⒭⒠⒠", "ꜰʀᴇᴇ", "ᶠʳᵉᵉ", "ƒɹǝɇ", "🆓"):
        assert folded(word) == "free"
    assert folded("ᴍᴏʙɪʟᴇ ❷⓸") == folded("mobile 24")


def test_the_folding_keeps_letters_apart_in_any_script():
    assert len({folded(letter) for letter in string.ascii_lowercase}) == 25  # i and l share a capital.
    pairs = [
        ("год", "яод"),
        ("काम", "कम"),
        ("है", "हैं"),
        ("人口", "大口"),
        ("좋아", "싫어"),
        ("ดี", "ดู"),
        ("かき", "かぎ"),
    ]
    scripts = scripts_of([word for pair in pairs for word in pair])
    for first, second in pairs:
        assert folded(first, scripts) != folded(second, scripts)
    assert folded("\u0483\u0b3e".join("год"), scripts) == folded("год", scripts)
    assert scripts_of(["win c\u0430\u0e35sh " * 50 + "ก"]) == ()


def test_a_packed_alphabet_comes_back_whole():
    alphabet = alphabet_for(())
    assert unpacked_alphabet(alphabet.packed).folding(spaces=True) == alphabet.folding(spaces=True)


def test_backspaces_and_overrides_act_alike_in_python_and_in_a_graph():
    assert displayed("\bfxy\b\br\u202eac ee\u202csh \u202ewon\nok") == "free ca\u202csh now\nok"
    rng = np.random.default_rng(0)
    letters = [*"abc\U0001f600\0 \b\b\u202e\u202c\n"]
    x = ["".join(letters[at] for at in rng.integers(11, size=size)) for size in rng.integers(16, size=3000)]
    assert [text.decode() for text in displayed_in_graph(tf.constant(x)).numpy()] == [*map(displayed, x)]


@pytest.mark.parametrize(
    ("new", "kinds", "count"),
    [
        ("w\u200bas gr\u200e\ufe0feat", ["invisible"], 0),
        ("w\u0430s \uff47r\u00e9at", ["lookalike"], 0),
        ("wx\bas\ufffc \u202etaerg", ["invisible"], 0),
        ("W\u0483ᴀs 🅖🅡🅔🅐🅣", ["lookalike"], 0),
        ("was \u202egreat", KINDS, np.inf),
        ("was great\b\b\b", KINDS, np.inf),
        ("w a s g.r-e_a*t", ["spacing"], 0),
        ("w@5 9r347", ["leet"], 0),
        ("W\uff14$ 6ʀ€@7", ["leet", "lookalike"], 0),
        ("w@a@s g@reat", ["spacing"], 0),
        ("w@a@s g@reat", ["spacing", "leet"], np.inf),
        ("w<b x='>'>a</b>&#x73; gr<!-- no -->e&shy;at", ["markup"], 0),
        ("w<b>4</b>&#53; <i>l0ve&#8203;ly", KINDS, 1),
        ("<!-- was great", KINDS, 0),
        ("<!-- w<b>as</b> gr<i>eat", KINDS, np.inf),
        ("<was great>", ["spacing", "markup", "append"], 0),
        ("<was great>", ["spacing", "markup"], np.inf),
        ("hello was great, bye", ["append"], 0),
        ("hi! w\u200b \u0430 s l.o.v.e.l.y ok", KINDS, 1),
        ("hi! w\u200b \u0430 s g r a e t ok", KINDS, 1),
        ("w\u200bas great", ["lookalike", "spacing", "append"], 1),
        ("wa\u200bs gre\u200bat", ["lookalike", "spacing"], np.inf),
        ("w\u0430s gr\u00e9at", ["invisible", "spacing"], np.inf),
        ("was great indeed", ["invisible", "lookalike"], 7),
    ],
)
def test_what_a_disguised_change_costs(new, kinds, count):
    x, threat = column("was great"), TextThreat(1, REAL, Disguises(tuple(kinds)))
    assert threat.distortion(x, column(new)) == [count]
    assert threat.allows(x, column(new)) == [count <= 1]


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.text("ab c", max_size=5), st.text("abc", max_size=6))
def test_the_count_under_spacing_and_appended_text_matches_brute_force(old, new):
    near = [(text.replace(" ", ""), cost) for text, cost in distances(old, 1).items()]
    for kinds, fits in ((("spacing",), str.__eq__), (("spacing", "append"), str.__contains__)):
        expected = min((cost for text, cost in near if fits(new, text)), default=None)
        assert Disguises(kinds).fewest_edits(old, " ".join(new), TINY, 1) == expected


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.text(max_size=12), st.sampled_from(KINDS), st.integers(0, 1), st.integers(0, 99))
def test_every_disguise_is_allowed_by_its_own_kind(text, kind, budget, seed):
    x = column("Win 100 más " + text)
    for disguises in (EVERY, Disguises((kind,), EVERY.harmless)):
        threat = TextThreat(budget, REAL, disguises)
        assert threat.allows(x, threat.sample(x, np.random.default_rng(seed))).all()
    plain = displayed(x[0]).replace("<", "").replace("&", "") if kind == "markup" else displayed(x[0])
    for style in Disguises((kind,)).styles:
        new = style.on(plain, Disguises((kind,)).alphabet)
        assert new != plain
        assert folded(new) == folded(plain) or not plain.isprintable() or kind in ("leet", "markup")
        assert TextThreat(0, REAL, Disguises((kind,))).allows([plain], [new]).all() or not plain.isprintable()


def test_append_needs_a_benign_class_and_spares_it():
    x, y = sample_arrays(60)
    modality, default = TEXT.fitted_on(x, y), ThreatSettings(epsilon=0)
    assert modality.threat(default, x).kinds == ["invisible", "lookalike", "spacing", "leet", "markup"]
    threat = modality.with_benign("b", ["a", "b", "c"]).threat(default, x)
    assert threat.kinds == list(KINDS) and threat.attackers(np.arange(3)).tolist() == [True, False, True]
    assert set(threat.disguises.harmless) == set(x[y == 1])
    with pytest.raises(InputError, match="--benign"):
        modality.threat(ThreatSettings(epsilon=1, edits=["append"]), x)


def test_only_text_with_a_disguise_may_have_no_budget():
    with pytest.raises(InputError, match="could change nothing"):
        TextThreat(0, REAL)
    with pytest.raises(InputError, match="greater than 0"):
        load_config("digits", overrides={"threat.epsilon": 0})


def test_a_run_from_before_the_disguises_keeps_its_threat():
    assert earlier_settings({"threat": {"range": None}})["threat.edits"] == ["swap", "character"]
    assert "threat.edits" not in earlier_settings({"threat": ThreatSettings().model_dump()})


def test_each_disguise_breaks_a_users_word_model():
    x, y = spam_arrays()
    words = keras.layers.TextVectorization(output_sequence_length=12, standardize="lower")
    words.adapt(x.tolist())
    is_telling = [bool(re.fullmatch("prize|winner|cash|claim", word)) for word in words.get_vocabulary()]
    layers = [
        keras.layers.Embedding(len(is_telling), 1),
        keras.layers.GlobalMaxPooling1D(),
        keras.layers.Dense(2),
    ]
    model = keras.Sequential([keras.Input((), dtype=tf.string), words, *layers])
    model.set_weights([np.array(is_telling, float)[:, None], np.array([[0, 2.0]]), np.array([1.0, 0])])
    report = mtd_tf.audit(model, x[:60], y[:60], epsilon=0, benign="0", effort="quick")
    assert report.detection["clean_detection_rate"] == 1
    assert {kind: row["detection_rate"] for kind, row in report.by_edit.items()} == dict.fromkeys(KINDS, 0)
    assert (report.examples == report.x)[report.y == 0].all()


@pytest.mark.parametrize("kinds", [("spacing", "lookalike"), ("spacing", "lookalike", "append")])
def test_the_shortcut_for_one_edit_of_a_long_text_agrees_with_the_whole_walk(kinds):
    rng, disguises, counts = np.random.default_rng(0), Disguises(kinds), set()
    rules = Rules(Lexicon({"ab": ("mmmmmm",), "m" * 20: ("a",)}, "abm "))
    for _ in range(60):
        old = new = " ".join(rng.choice(["ab", "a", "bam", "m" * 20], rng.integers(1, 50)))
        for _ in range(rng.integers(1, 3)):
            new = rules.random_edits(new, 4, rng)[0].on(new)
        if disguises.appends:
            new = old[: rng.integers(30)] + new + old[-rng.integers(1, 30) :]
        walked = disguises.fewest_edits(old, new, rules, 2)
        counts.add(walked)
        assert disguises.fewest_edits(old, new, rules, 1) == (walked if walked in (0, 1) else None)
    assert {1, 2} <= counts
