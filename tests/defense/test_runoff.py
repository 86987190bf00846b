import itertools

import keras
import numpy as np
import pytest

import mtd_tf
from mtd_tf.defense.vote_rule import VoteRule, certified_radius, runoff_radius, second_round


def is_sure(logits, y):
    return 2 * (second_round(logits).numpy() == y[:, None]).sum(axis=1) > len(logits)


def elections(rows, n, classes, rng):
    return rng.normal(size=(n, rows, classes)) + rng.uniform(0, 3, (rows, 1)) * (np.arange(classes) == 1)


@pytest.mark.parametrize(("n", "classes"), [(5, 3), (6, 3), (4, 4), (5, 2)])
def test_the_radius_is_that_of_brute_force(n, classes):
    logits, y = elections(60, n, classes, np.random.default_rng(0)), np.ones(60, int)
    rankings, exact = np.array([*itertools.permutations(range(classes))], float), np.full(60, -1)
    for count in range(3):
        tried = []
        for members in itertools.combinations(range(n), count):
            for chosen in itertools.product(rankings, repeat=count):
                tried.append(logits.copy())
                tried[-1][list(members)] = np.reshape(chosen, (count, 1, classes))
        exact += is_sure(np.concatenate(tried, axis=1), np.tile(y, len(tried))).reshape(-1, 60).all(axis=0)
    found = runoff_radius(logits, y)
    assert (found <= exact).all()
    assert (found == exact).mean() > 0.95


def test_a_run_off_proves_more_where_wrong_members_rank_the_truth_second():
    logits, y = elections(500, 25, 6, np.random.default_rng(1)), np.ones(500, int)
    assert runoff_radius(logits, y).mean() > certified_radius(logits.argmax(axis=-1).T, y).mean()


def test_the_pool_answers_by_the_second_round(tmp_path):
    def member(logits):
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(3)])
        model.set_weights([np.zeros((1, 3)), np.array(logits)])
        return model

    members = [*map(member, [[2, 1, 0]] * 3 + [[0, 2, 1]] * 2 + [[0, 1, 2]] * 2)]
    x = np.zeros((4, 1), np.float32)
    assert (np.argmax(mtd_tf.RandomSubsetVotingModel(members, 7)(x), axis=1) == 0).all()
    mtd_tf.RandomSubsetVotingModel(members, 7, runoff=True).save(tmp_path / "pool.keras")
    pool = keras.saving.load_model(tmp_path / "pool.keras")
    assert (np.argmax(pool(x), axis=1) == 1).all()
    assert (mtd_tf.chance_right(pool.member_labels(x), [1] * 4, 7) == 1).all()
    with pytest.raises(ValueError, match="needs all 7 members"):
        mtd_tf.RandomSubsetVotingModel(members, 3, runoff=True)


@pytest.mark.parametrize("k", [1, 2, 3, 4, 5])
def test_the_floor_is_the_least_chance_over_all_answers_of_the_other_members(k):
    for right in range(6):
        others = np.array([*itertools.product(range(3), repeat=5 - right)], int)
        labels = np.hstack([np.zeros((len(others), right), int), others])
        least = mtd_tf.chance_right(labels, np.zeros(len(labels), int), k).min()
        assert VoteRule(k).floor(np.array(right), 5) == pytest.approx(least)
