import numpy as np
import pytest

from mtd_tf.core.errors import InputError
from mtd_tf.modalities.catalog import MODALITIES
from mtd_tf.modalities.image import IMAGE
from mtd_tf.runs.commands.audit import threat_from
from mtd_tf.threats.settings import overridden

X = np.random.default_rng(0).integers(50, 200, (4, 8, 8, 1), dtype=np.uint8)


def built(x=X, **keys):
    return IMAGE.threat(threat_from(keys, None), x)


def test_a_physical_key_without_epsilon_means_no_pixel_budget():
    assert built(rotation=10).kinds == ["rotation"]
    assert built(rotation=10, epsilon="2/255").kinds == ["rotation", "pixels"]
    assert overridden({"epsilon": 0.1}, {"sticker": 2})["epsilon"] == 0


@pytest.mark.parametrize("name", ["signal", "table", "text"])
def test_other_kinds_of_data_refuse_the_keys(name):
    with pytest.raises(InputError, match=f"threat.blur is for .* this is {name} data"):
        MODALITIES[name].check_new_threat(threat_from({"blur": 1}, None))


@pytest.mark.parametrize(
    ("keys", "x", "message"),
    [
        ({"sticker": 8}, X, "less than the images' size"),
        ({"jpeg": 50}, X.repeat(2, 3), "1 or 3 channels"),
        ({"shift": 1}, X.transpose(0, 3, 1, 2), "height, width, channels"),
        ({"transforms": [lambda x: x * np.random.default_rng().random()]}, X, "is random"),
        ({"transforms": [lambda x: x - x.mean() / 2]}, X, "rest of its batch"),
    ],
)
def test_what_cannot_be_searched_is_refused(keys, x, message):
    with pytest.raises(InputError, match=message):
        built(x, **keys)


def test_only_recorded_views_within_the_limits_are_allowed():
    threat = built(rotation=20, jpeg=50)
    turn = np.zeros((4, 7), np.float32)
    turn[:, 0] = 5, -20, 20.5, 90
    assert not threat.allows(X, threat.viewed(X, turn)).any()
    seen = threat.recorded(X, turn)
    assert threat.allows(X, seen).tolist() == [True, True, False, False]
    assert not threat.only(["jpeg"]).allows(X, seen).any()
    assert not threat.allows(X[::-1], seen).any()


@pytest.mark.parametrize(
    ("budget", "most"),
    [({}, (0, 0)), ({"epsilon": "3/255"}, (3, 3)), ({"epsilon": 5.01 / 255, "norm": "l2"}, (3, 4))],
)
def test_what_a_sticker_leaves_must_fit_the_pixel_budget(budget, most):
    threat = built(sticker=3, shift=1, **budget)
    changed = threat.recorded(X, np.tile(threat.views.high, (4, 1)))
    changed[:, 5:, 5:] = 255
    changed[:, 2, 2:4, 0] += np.uint8(most)
    changed[1, 2, 3] += 1
    changed[2, 4, 5] = 255
    changed[3, 0, 0] = 255
    assert threat.allows(X, changed).tolist() == [True, False, False, False]


@pytest.mark.parametrize("x", [X, X[..., 0], X.reshape(4, -1), X / np.float32(127.5) - 1])
def test_samples_are_allowed_in_every_form(x):
    threat = built(x, sticker=2, rotation=30, contrast=0.5, jpeg=20, epsilon=2, norm="l0")
    changed = threat.sample(x, np.random.default_rng(0))
    assert (changed.shape, changed.dtype) == (x.shape, x.dtype)
    assert threat.allows(x, changed).all() and not built(x, sticker=2).allows(x, changed).any()
