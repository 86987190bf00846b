import keras
import numpy as np
import pytest

from mtd_tf.attacks.poisoning import Collider
from mtd_tf.core import inputs
from mtd_tf.data.splits import Split
from mtd_tf.modalities.image.threat import PixelThreat


@pytest.mark.parametrize("kind", ["plain_members", "keyed_members"])
def test_poisons_for_a_users_networks_keep_their_label_and_come_nearer(kind, request, digits):
    members, train = request.getfixturevalue(kind)[:2], Split(*digits[0])
    aim, threat = digits[1][0][digits[1][1] == 3][:1], PixelThreat(0.3)
    collider = Collider(members, threat, train.x)
    poisons = collider.poisons(aim, train.take(train.y == 8), 6, 30, np.random.default_rng(0))

    def distances(x):
        return np.array([keras.ops.norm(member(x) - member(aim), axis=1) for member in members])

    assert (poisons.rows.y == 8).all() and inputs.count(poisons.rows.x) == 6
    assert poisons.rows.x.dtype == np.uint8 and threat.allows(poisons.bases, poisons.rows.x).all()
    left = (distances(poisons.rows.x) / distances(poisons.bases)).mean(axis=0)
    assert poisons.distance_left == pytest.approx(left, abs=1e-3)
    assert left.max() < 0.6
