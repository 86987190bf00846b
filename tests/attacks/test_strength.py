"""Each attack against an answer that can be worked out without it."""

from itertools import combinations

import keras
import numpy as np
import pytest
import tensorflow as tf
from cleverhans.tf2.attacks.fast_gradient_method import fast_gradient_method
from hypothesis import given, settings
from hypothesis import strategies as st

import mtd_tf
from mtd_tf.attacks.catalog import APGD, FGSM, PGD, CarliniWagner, LabelOnly, PerByte, VoteAttack
from mtd_tf.attacks.gradient.jsma import best_pairs
from mtd_tf.attacks.gradient.search import Gradients
from mtd_tf.attacks.target import Target
from mtd_tf.threats.box import BoxThreat
from tests.networks import linear


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.integers(0, 10**6), st.integers(2, 40))
def test_the_pruned_saliency_search_finds_the_best_pair(seed, features):
    rng = np.random.default_rng(seed)
    a, b = rng.integers(-9, 10, (2, 1, features)).astype(np.float32)
    usable = (rng.random((1, features)) < 0.8) | (np.arange(features) < 2)

    def saliency(pair):
        return max(a[0, list(pair)].sum(), 0) * max(b[0, list(pair)].sum(), 0)

    pair = best_pairs(a, b, usable)[0]
    assert pair[0] != pair[1] and usable[0, pair].all()
    assert saliency(pair) == max(map(saliency, combinations(np.flatnonzero(usable), 2)))


def test_fgsm_takes_the_step_that_cleverhans_takes():
    rng = np.random.default_rng(0)
    model, x = linear(rng.standard_normal((12, 2)), [0, 0]), rng.standard_normal((30, 12)).astype(np.float32)
    y = np.argmax(model(x), axis=1)
    theirs = fast_gradient_method(model, tf.constant(x), 0.2, np.inf, y=y)
    assert mtd_tf.attack(model, x, y, FGSM(), threat=BoxThreat(0.2)).x_adv == pytest.approx(
        theirs.numpy(), abs=1e-5
    )


def test_carlini_wagner_comes_near_the_distance_to_a_linear_boundary():
    rng = np.random.default_rng(0)
    normal, x = rng.standard_normal(20), rng.uniform(0.3, 0.7, (20, 20)).astype(np.float32)
    model = linear(np.stack([0 * normal, normal], 1), [0, -0.5 * normal.sum()])
    signed = (x - 0.5) @ normal / np.linalg.norm(normal)
    outcome = mtd_tf.attack(model, x, (signed > 0) * 1, CarliniWagner(), threat=BoxThreat(1, "l2", (0, 1)))
    assert (outcome.chance == 0).all()
    assert (outcome.distortion < 1.05 * np.abs(signed) + 0.003).all()


def test_the_per_byte_attack_breaks_exactly_what_can_be_broken_behind_a_key():
    rng = np.random.default_rng(0)
    key, x = rng.integers(256, size=16, dtype=np.uint8), rng.integers(256, size=(200, 16), dtype=np.uint8)
    normal = rng.standard_normal(16)
    bias = -np.median((x ^ key) @ normal)
    layers = (mtd_tf.KeyedXOR(key), keras.layers.Rescaling(1.0))
    model, y = (
        linear(np.stack([0 * normal, normal], 1), [0, bias], *layers, dtype="uint8"),
        (x ^ key) @ normal + bias > 0,
    )
    reachable = (np.clip(x[..., None].astype(int) + np.arange(-10, 11), 0, 255) ^ key[:, None]) * normal[
        :, None
    ]
    holds = np.where(
        y, reachable.min(axis=2).sum(axis=1) + bias > 0, reachable.max(axis=2).sum(axis=1) + bias <= 0
    )
    assert (mtd_tf.attack(model, x, y * 1, PerByte(steps=3), epsilon="10/255").chance == holds).all()
    assert 0.1 < holds.mean() < mtd_tf.attack(model, x, y * 1, PGD(), epsilon="10/255").chance.mean() - 0.1


def test_the_vote_attack_wins_where_the_members_gradients_cancel():
    """Two members can be fooled upward. Three pull harder the other way, and can never be fooled."""
    members = [linear([[0, 1], [0, 0]], [0, -0.9])] * 2 + [linear([[0, -3], [0, 0]], [0, -3.5])] * 3
    model, x, y = mtd_tf.RandomSubsetVotingModel(members, 3), np.zeros((8, 2), np.float32), np.zeros(8, int)
    assert mtd_tf.attack(model, x, y, VoteAttack(), threat=BoxThreat(1)).chance == pytest.approx(0.7)
    assert sum(member.get_weights()[0][0, 1] for member in members) < 0


def test_apgd_finds_a_class_that_is_not_the_runner_up():
    model = linear([[0, 0.01, 0], [0, 0, 9]], [0, -0.1, -8])
    x, y = np.zeros((8, 2), np.float32), np.zeros(8, int)
    assert mtd_tf.attack(model, x, y, APGD(steps=10), threat=BoxThreat(1)).chance.max() == 0


def test_the_label_only_attack_keeps_to_its_queries_and_reads_nothing_else(
    plain_members, digits, monkeypatch
):
    asked, ask = [], Target.ask
    monkeypatch.setattr(Target, "ask", lambda self, x, rng: asked.append(len(x)) or ask(self, x, rng))
    monkeypatch.setattr(Gradients, "at", None)
    model, (x, y) = mtd_tf.RandomSubsetVotingModel(plain_members, 3), digits[1]
    mtd_tf.attack(model, x[:1], y[:1], LabelOnly(steps=37), epsilon=0.01)
    assert sum(asked) == 37


def test_under_l2_a_keyed_model_falls_at_least_as_far_as_in_the_box_inside_that_ball(keyed_members, digits):
    model, (x, y) = keyed_members[0], digits[1]
    in_box = mtd_tf.attack(model, x[:100], y[:100], PerByte(steps=15), epsilon="12/255").chance.mean()
    ball = {"epsilon": 12 / 255 * 8, "norm": "l2"}
    assert (
        mtd_tf.audit(model, x[:100], y[:100], threat=ball, effort="quick").worst_case_accuracy <= in_box < 0.9
    )
