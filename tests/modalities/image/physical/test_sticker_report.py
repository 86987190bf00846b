"""A model that reads one pixel shows where the map must be dark, and what the sticker must hold."""

import keras
import numpy as np
import pytest
from PIL import Image

import mtd_tf

SIDE, WATCHED = 2, (1, 4)
NAMES = ["dim", "bright"]


def answers(x):
    lead = 10 * (x[:, WATCHED[0], WATCHED[1], 0] - 0.5)
    return np.stack([-lead, lead], axis=1)


def network():
    weights = np.zeros((5, 7, 3, 2))
    weights[(*WATCHED, 0)] = -10, 10
    model = keras.Sequential([keras.Input((5, 7, 3)), keras.layers.Flatten(), keras.layers.Dense(2)])
    model.set_weights([weights.reshape(-1, 2), np.array([5, -5])])
    return model


def audited(model, sticker_class):
    x = np.random.default_rng(0).random((40, 5, 7, 3), np.float32)
    return mtd_tf.audit(
        model,
        x,
        answers(x).argmax(axis=1),
        threat={"sticker": SIDE},
        effort="quick",
        class_names=NAMES,
        sticker_class=sticker_class,
    )


@pytest.mark.parametrize(("make", "wanted"), [(network, "bright"), (lambda: answers, "dim")])
def test_the_map_and_the_saved_sticker_find_the_pixel_that_the_model_reads(tmp_path, make, wanted):
    report = audited(make(), wanted)
    report.save(tmp_path)

    covering = np.zeros((4, 6))
    covering[0:2, 3:5] = 1
    figures = report.sections["stickers"]
    assert np.array_equal(figures["map"]["turned"], covering)
    assert figures["universal"] == {
        "class": wanted,
        "samples": (report.y != NAMES.index(wanted)).sum() // 2,
        "places": 24,
        "without": 0,
        "at_any_place": pytest.approx(4 / 24),
        "at_best_place": 1,
    }
    with Image.open(tmp_path / "report.sticker.png") as picture:
        red = np.asarray(picture)[..., 0]
    assert np.array_equal(red > 127, np.full((SIDE, SIDE), wanted == "bright"))
    assert "One sticker for all images" in (tmp_path / "report.html").read_text()


def test_an_unknown_sticker_class_is_refused():
    with pytest.raises(mtd_tf.InputError, match="no class 'brigt'"):
        audited(answers, "brigt")


def test_a_keyed_models_sticker_is_measured_but_neither_shown_nor_saved(tmp_path):
    layers = [mtd_tf.KeyedXOR(), keras.layers.Rescaling(1 / 255), network()]
    model = keras.Sequential([keras.Input((5, 7, 3), dtype="uint8"), *layers])
    x = np.random.default_rng(0).integers(256, size=(40, 5, 7, 3), dtype=np.uint8)

    report = mtd_tf.audit(model, x, np.argmax(model(x), axis=1), threat={"sticker": SIDE}, effort="quick")
    report.save(tmp_path)

    assert report.worst_case_accuracy == 0
    assert report.sections["stickers"]["universal"]["samples"]
    assert not (tmp_path / "report.sticker.png").exists()
    assert "neither shown nor saved" in (page := (tmp_path / "report.html").read_text())
    assert 'alt="sticker"' not in page
