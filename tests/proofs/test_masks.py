"""The vote from behind masks and its proof, against brute force on tiny images."""

from itertools import product

import keras
import numpy as np
import pytest
import tensorflow as tf

import mtd_tf
from mtd_tf.attacks.catalog import Noise
from mtd_tf.core.errors import InputError
from mtd_tf.defense.masks import behind_masks, mask_grid, masked_vote
from mtd_tf.defense.member import Member
from mtd_tf.modalities.image.layers import ScalePixels
from mtd_tf.proofs.masks import MaskProver

SIZE, SIDE, MASKS = (5, 6), 2, 6
PIXELS = SIZE[0] * SIZE[1]
CORNERS = np.array([*product(range(SIZE[0] - SIDE + 1), range(SIZE[1] - SIDE + 1))])
_rng = np.random.default_rng(3)
HIDDEN = np.tile(np.eye(PIXELS), 3), np.repeat([0, -0.7, -0.9], PIXELS)
_linear = 0.3 + _rng.normal(size=(PIXELS, 3))
_triggers = np.repeat([[1e3, 0, 0], [0, 1e4, 0]], PIXELS, axis=0)
LAST = np.concatenate([_linear, _triggers]), -0.5 * _linear.sum(axis=0)


def plain_labels(images):
    """A linear network that obeys any sticker it sees: a level of 200 means class 0, and 255 class 1."""
    hidden = np.maximum(0, images.reshape(-1, PIXELS) / 255 @ HIDDEN[0] + HIDDEN[1])
    return (hidden @ LAST[0] + LAST[1]).argmax(axis=1)


def network(dtype="float32"):
    pixels, scaled = keras.Input((*SIZE, 1), dtype="uint8"), keras.Input((*SIZE, 1))
    hidden = keras.layers.Dense(3 * PIXELS, "relu", dtype=dtype)(keras.layers.Flatten()(scaled))
    body = keras.Model(scaled, keras.layers.Dense(3, "softmax")(hidden))
    body.set_weights([*HIDDEN, *LAST])
    return Member(keras.Model(pixels, ScalePixels()(pixels)), body)


def as_in_the_paper(image):
    """Algorithm 1 of Xiang et al., for one image."""
    masks = mask_grid(SIZE, SIDE, MASKS)[..., None]
    first = plain_labels(np.where(masks, 128, image))
    majority = np.bincount(first).argmax()
    for mask, label in zip(masks, first, strict=True):
        if label != majority and (plain_labels(np.where(masks | mask, 128, image)) == label).all():
            return label
    return majority


@pytest.fixture(scope="module")
def member():
    return behind_masks(network(), SIDE, MASKS)


@pytest.fixture(scope="module")
def images():
    """Images, their labels, and each image under every sticker of three levels: (images, corners, contents)."""
    rng = np.random.default_rng(0)
    leaning = 30 * np.sign(_linear - _linear.mean(axis=1, keepdims=True)).T[rng.integers(3, size=24)]
    x = 128 + leaning * rng.random((24, 1)) + rng.normal(0, 20, (24, PIXELS))
    x = x.clip(0, 170).astype(np.uint8).reshape(-1, *SIZE, 1)
    contents = np.reshape([*product((0, 200, 255), repeat=SIDE**2)], (-1, SIDE, SIDE, 1))
    changed = np.tile(x[:, None, None], (1, len(CORNERS), len(contents), 1, 1, 1))
    for place, (top, left) in enumerate(CORNERS):
        changed[:, place, :, top : top + SIDE, left : left + SIDE] = contents
    return x, plain_labels(x), changed


@pytest.mark.parametrize(
    ("size", "side", "most"), [((32, 32), 5, 20), ((7, 30), 3, 9), ((5, 5), 4, 100), ((9, 8), 1, 7)]
)
def test_some_mask_hides_each_sticker(size, side, most):
    masks = mask_grid(size, side, most)
    hides = np.lib.stride_tricks.sliding_window_view(masks, (side, side), axis=(1, 2)).all(axis=(3, 4))
    assert len(masks) <= most
    assert hides.any(axis=0).all()


def test_a_sticker_as_wide_as_the_image_is_refused():
    with pytest.raises(InputError, match=r"Lower threat\.sticker"):
        mask_grid((5, 9), 5, 20)


def test_the_vote_is_that_of_the_paper(member, images):
    changed = np.random.default_rng(0).permutation(images[2].reshape(-1, *SIZE, 1))[:1500]
    expected = np.array([*map(as_in_the_paper, changed)])
    assert (expected != plain_labels(changed)).mean() > 0.2
    assert np.array_equal(np.argmax(member(changed), axis=1), expected)


@pytest.mark.usefixtures("one_signature")
def test_the_proof_equals_brute_force_through_the_export(member, images, tmp_path):
    """This network obeys a sticker, which is the worst that the proof allows for. So the two are equal."""
    x, y, changed = images
    served = tf.saved_model.load(mtd_tf.export(member, tmp_path / "served"))
    request = tf.constant(changed.reshape(-1, *SIZE, 1), tf.int32)
    answers = served.signatures["serving_default"](inputs=request)["class_id"].numpy()
    falls = (answers.reshape(changed.shape[:3]) != y[:, None, None]).any(axis=2)
    prover = MaskProver(member)
    assert 0.2 < falls.any(axis=1).mean() < 0.8
    assert np.array_equal(prover.holds(x, y), ~falls.any(axis=1))
    assert np.array_equal(prover.open_places(x, y, CORNERS, SIDE), falls)


def test_an_image_on_which_the_masks_agree_costs_one_pass_each(member, images, monkeypatch):
    x, y, _ = images
    vote, passes = masked_vote(member), tf.Variable(0)
    agreed, logits = x[MaskProver(member).holds(x, y)][:4], vote.logits

    def counted(x, *masks):
        passes.assign_add(tf.shape(x)[0])
        return logits(x, *masks)

    monkeypatch.setattr(vote, "logits", counted)
    member(agreed)
    assert passes.numpy() == 4 * MASKS


@pytest.mark.usefixtures("blank_charts", "no_comparisons", "brief_audits")
def test_the_audit_closes_the_gap_from_both_sides(member, images):
    x, y, _ = images
    report = mtd_tf.audit(member, x, y, threat={"sticker": SIDE}, effort="quick")
    assert report.proof["method"] == "masks"
    assert np.array_equal(report.floors, MaskProver(member).holds(x, y))
    assert np.array_equal(report.chances, report.floors)


@pytest.mark.usefixtures("blank_charts", "no_comparisons")
@pytest.mark.parametrize(
    ("threat", "dtype", "why"),
    [
        ({"sticker": SIDE + 1}, "float32", "up to 2 pixels"),
        ({"sticker": SIDE, "epsilon": 0.01}, "float32", "allows more"),
        ({"sticker": SIDE, "brightness": 0.1}, "float32", "allows more"),
        ({"epsilon": 0.01}, "float32", "this threat is none"),
        ({"sticker": SIDE}, "mixed_float16", "float16"),
    ],
)
def test_nothing_else_is_called_proved(images, threat, dtype, why):
    x, y, _ = images
    report = mtd_tf.audit(behind_masks(network(dtype), SIDE, MASKS), x, y, threat=threat, attacks=[Noise()])
    assert report.proved_accuracy is None
    assert why in report.not_run["proofs"]
