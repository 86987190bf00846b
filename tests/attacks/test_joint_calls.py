import numpy as np

import mtd_tf
from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.gradient.search import Gradients
from mtd_tf.attacks.target import Target
from mtd_tf.threats.box import BoxThreat
from tests.networks import linear


def test_members_in_one_call_give_what_each_gives_alone():
    rng = np.random.default_rng(0)
    members = [linear(rng.standard_normal((6, 4)), rng.standard_normal(4)) for _ in range(3)]
    x, sides = rng.random((5, 6), np.float32), Goal(np.arange(5) % 4, 4).sides()
    threat = BoxThreat(0.1)
    pool, sharpness = (
        Target.of(mtd_tf.RandomSubsetVotingModel(members, k=1), threat, x),
        np.array([0.5, 2, 8]),
    )
    assert pool.in_one_call(x.size)
    gradients = Gradients.at(pool, x, sides, sharpness).raw
    for place in range(3):
        alone = pool.only([place])
        assert np.allclose(pool.run(x)[1][place], alone.run(x)[1][0], atol=1e-5)
        assert np.allclose(
            gradients[place], Gradients.at(alone, x, sides, sharpness[place]).raw[0], atol=1e-5
        )
