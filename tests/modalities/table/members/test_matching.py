"""Training, `predict`, the audit, the model in Python and the export read a cell in the same way."""

import shutil
import sys
import unicodedata

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import mtd_tf
from mtd_tf.core.errors import InputError
from mtd_tf.data.spaces import trimmed
from mtd_tf.defense.classifiers import as_tensors
from mtd_tf.modalities.table import TABLE
from mtd_tf.modalities.table.members.layers import CategoryKeys
from mtd_tf.modalities.table.schema import category_key
from mtd_tf.modalities.table.threat.view import encoding_layer
from mtd_tf.modalities.text import TEXT
from mtd_tf.training.model_files import from_bytes, to_bytes
from tests.modalities.table.sample import own_network, table
from tests.networks import STORED

KINDS = ["credit card", "café", "80", "Việt", "straße", "한국", "οδός"]
SPACES = ["", " ", "  ", "\t", "\u00a0", "\u3000"]


def respelled(text, rng):
    text = rng.choice([str, str.upper, str.lower, str.title])(text) + ".0" * (
        text.isdigit() and rng.integers(2)
    )
    text = "".join(unicodedata.normalize(rng.choice(["NFC", "NFD"]), letter) for letter in text)
    return rng.choice(SPACES) + text.replace(" ", rng.choice(SPACES[1:])) + rng.choice(SPACES)


def served(version, x):
    answer = tf.saved_model.load(str(version)).signatures["serving_default"](**as_tensors(x))
    return [label.decode() for label in answer["label"].numpy()]


def columns_of(frame):
    return {
        name: cells.to_numpy("float32" if cells.dtype.kind in "if" else object)
        for name, cells in frame.items()
    }


@pytest.mark.parametrize("spelling", ["loose", "exact"])
def test_the_graph_matches_a_category_exactly_when_python_does(spelling):
    rng = np.random.default_rng(0)
    pieces = [
        *"aAeEßsSİi0.8 \t\n\x1f",
        "ê",
        "ệ",
        "\u0323",
        "\u0302",
        "한",
        "\u1112",
        "\u1161",
        "\u11ab",
        ".0",
        "😀",
    ]
    texts = ["".join(rng.choice(pieces, rng.integers(5))) for _ in range(3000)]
    known = {category_key(text, spelling) for text in texts[:400]}
    keys = CategoryKeys(texts[:400], spelling)([tf.constant(texts)])[0].numpy()
    for text, key in zip(texts, map(bytes.decode, keys), strict=True):
        expected = category_key(text, spelling)
        assert key == expected if expected in known else key not in known


def test_the_graph_trims_what_python_trims():
    texts = [f"{c}a{c}" for c in map(chr, range(1, sys.maxunicode)) if c < "\u3100" or c.isspace()]
    assert [*map(bytes.decode, trimmed(tf.constant(texts)).numpy())] == [*map(str.strip, texts)]


@pytest.mark.usefixtures("bare_reports", "reused_models")
def test_every_path_gives_the_label_of_the_clean_row(tmp_path):
    rng = np.random.default_rng(0)
    kinds, rate = rng.integers(len(KINDS), size=420), rng.uniform(1, 2, 420) * rng.choice([-1, 1], 420)
    labels = [f"c{kind}{'+' if value > 0 else '-'}" for kind, value in zip(kinds, rate, strict=True)]
    rate[::5] *= np.inf
    frame = pd.DataFrame({"rate": rate, "kind": [respelled(KINDS[kind], rng) for kind in kinds]})
    frame.assign(label=labels).to_csv(tmp_path / "rows.csv", index=False)
    settings = {"pool.n": 1, "pool.architectures": ["mlp"], "training.method": "plain", "training.epochs": 30}
    settings |= {"seed": 0, "training.batch_size": 32}
    run = mtd_tf.train(data=tmp_path / "rows.csv", out=tmp_path / "run", overrides=settings, jobs=1)

    model = mtd_tf.load(run)
    assert len(encoding_layer(model.members[0]).schema.categories["kind"]) == len(KINDS)
    clean = table(rate.clip(-2, 2), np.array(KINDS)[kinds])
    labels = np.array(model.class_names)[np.argmax(model(as_tensors(clean)), axis=1)].tolist()
    assert len(set(labels)) == 2 * len(KINDS)
    frame["kind"] = [respelled(KINDS[kind], rng) for kind in kinds]
    frame.to_csv(tmp_path / "new.csv", index=False)
    x, version = columns_of(frame), mtd_tf.publish(run)
    assert mtd_tf.predict(run, tmp_path / "new.csv")["label"].tolist() == labels
    assert mtd_tf.predict(run, frame)["label"].tolist() == labels
    assert np.array(model.class_names)[model.predict(as_tensors(x), verbose=0).argmax(1)].tolist() == labels
    assert served(version, x) == labels
    assert mtd_tf.audit(model, frame, labels, epsilon=0.01, attacks=["noise"]).clean_accuracy == 1


@pytest.mark.usefixtures("reused_models")
def test_a_stored_run_and_its_new_export_agree_on_padded_categories(tmp_path):
    run = shutil.copytree(STORED / "format_1_table", tmp_path / "run")
    mtd_tf.train(run / "config.yaml", out=run, overrides={"pool.k": 2})
    frame = pd.read_csv(run / "rows.csv", keep_default_na=False, na_values={"age": "", "amount": ""})
    frame = frame.drop(columns="label")
    padded = frame.assign(method=" " + frame["method"] + "\u00a0")
    model = mtd_tf.load(run)
    votes = np.asarray(model.member_labels(columns_of(frame)))
    is_sure = votes[:, 0] == votes[:, 1]
    assert (np.asarray(model.member_labels(columns_of(padded))) != votes)[is_sure].any()
    expected = np.array(model.class_names)[votes[is_sure, 0]].tolist()
    assert mtd_tf.predict(run, padded[is_sure])["label"].tolist() == expected
    assert served(mtd_tf.publish(run), columns_of(padded[is_sure])) == expected


@pytest.mark.parametrize("spare", [0, 1])
def test_a_users_network_gets_its_own_spellings_and_finite_numbers(spare):
    network = own_network([" Card", "café"], spare)
    member = TABLE.adapter.as_member(network, table([1, 5], ["Card", "café"]), np.arange(2), None)
    given = table([np.inf, -np.inf, 2], ["CARD ", "CAFE\u0301", "other"])
    wanted = table([[5], [1], [2]], [[" Card"], ["café"], ["other" if spare else " Card"]])
    np.testing.assert_array_equal(
        from_bytes(to_bytes(member))(as_tensors(given)), network(as_tensors(wanted))
    )


def test_a_lone_network_is_audited_on_the_strings_that_it_would_get_and_never_on_infinity(tmp_path):
    network, modality = own_network([" Card"]), TABLE
    assert modality.adapter.inputs_for(network, table([1], [" Card"]), None)["kind"].tolist() == [[" Card"]]
    with pytest.raises(InputError, match="'inf' is beyond"):
        modality.adapter.inputs_for(network, table([np.inf], ["a"]), None)
    with pytest.raises(tf.errors.InvalidArgumentError, match="must not hold infinity"):
        served(mtd_tf.export(network, tmp_path), table([np.inf], ["a"]))


def test_a_users_text_network_never_sees_the_spaces_around_a_text():
    counts = keras.layers.TextVectorization(split="character", output_mode="count", vocabulary=["a", " "])
    network = keras.Sequential([keras.Input((1,), dtype="string"), counts])
    member = TEXT.adapter.as_member(network, np.array(["a"], object), np.zeros(1), None)
    assert np.asarray(from_bytes(to_bytes(member))(tf.constant([" a a\u00a0"]))).tolist() == [[0, 2, 1]]
