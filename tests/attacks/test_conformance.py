"""What must hold for every attack on arrays."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from mtd_tf import RandomSubsetVotingModel
from mtd_tf.attacks.base import AimedAttack
from mtd_tf.attacks.catalog import ATTACKS
from mtd_tf.attacks.classifier import Classifier
from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.target import Target
from mtd_tf.auditing.scoreboard import Scoreboard
from mtd_tf.core import inputs
from mtd_tf.defense.vote_rule import VoteRule
from mtd_tf.modalities.image.threat import PixelThreat
from mtd_tf.threats.box import BoxThreat
from tests.networks import blobs, exact_accuracy, trained

ROWS = 21
FORMS = {
    "rgb": ((6, 6, 3), np.uint8, PixelThreat(0.1)),
    "rgb-l2": ((6, 6, 3), np.uint8, PixelThreat(1.0, "l2")),
    "keyed": ((6, 6, 1), np.uint8, PixelThreat(0.15)),
    "signal": ((40, 2), np.float32, BoxThreat(1.0)),
    "vector-l2": ((30,), np.float32, BoxThreat(6.0, "l2", (0, 4))),
}
SHORTER = {
    "square": {"steps": 300},
    "label-only": {"steps": 400},
    "jsma": {"gamma": 0.6},
    "cw": {"searches": 3},
    "generator": {"epochs": 64},
}
# Noise is not meant to work, and a smooth change cannot imitate these jagged classes.
MAY_FAIL = {"noise", "smooth"}


@cache
def setting(form):
    shape, dtype, threat = FORMS[form]
    x, y = blobs(shape, dtype=dtype)
    members = [trained(x, y, seed=seed, keyed=form == "keyed") for seed in range(5)]
    model = RandomSubsetVotingModel(members[:3], 2)
    surrogates = Target([Classifier(member, threat, x) for member in members[3:]], VoteRule(2), threat)
    return model, Target.of(model, threat, x), surrogates, x[:ROWS], y[:ROWS]


def outcome_of(name, form, monkeypatch, **options):
    model, target, surrogates, x, y = setting(form)
    attack = ATTACKS[name](**SHORTER.get(name, {}), **options)
    if hasattr(attack, "surrogates"):
        attack = replace(attack, surrogates=lambda keyed: surrogates)
    board = Scoreboard(target, x, Goal(y, 3), np.random.default_rng(0))
    monkeypatch.setattr(inputs, "batch_size", lambda x, most=0: 16)  # An uneven last batch.
    return model, x, y, board.run_on(attack, np.arange(ROWS))


def suits(name, form):
    if name in ("per-byte", "transfer-own-keys"):
        return form == "keyed"
    return name != "edits" and (name != "smooth" or form == "signal")


@pytest.mark.parametrize(
    ("name", "form"), [(name, form) for form in FORMS for name in ATTACKS if suits(name, form)]
)
def test_it_stays_valid_is_scored_per_input_and_breaks_an_undefended_pool(name, form, monkeypatch):
    model, x, y, outcome = outcome_of(name, form, monkeypatch)
    threat = FORMS[form][2]
    assert (outcome.x_adv.dtype, outcome.x_adv.shape) == (x.dtype, x.shape)
    change = (outcome.x_adv.astype(float) - x).reshape(ROWS, -1)
    budget = threat.epsilon * (255 if x.dtype == np.uint8 else 1)
    within = np.linalg.norm(change, np.inf if threat.norm == "linf" else 2, axis=1) <= budget
    assert (outcome.within_budget == within).all()
    assert within.all() or not ATTACKS[name].bounded
    low, high = threat.value_range or (-np.inf, np.inf)
    assert low <= outcome.x_adv.min() <= outcome.x_adv.max() <= high
    assert outcome.chance == pytest.approx(exact_accuracy(model, outcome.x_adv, y))
    assert exact_accuracy(model, x, y).mean() > 0.95
    if form == "keyed":
        assert name not in ("per-byte", "vote") or outcome.chance.mean() < 0.05
    elif name not in MAY_FAIL:
        assert outcome.chance.mean() < (0.6 if name == "label-only" else 0.1)


@pytest.mark.parametrize("name", [name for name in ATTACKS if suits(name, "rgb") and name not in MAY_FAIL])
def test_targeted_it_reaches_the_chosen_class(name, monkeypatch):
    model, _, y, outcome = outcome_of(name, "rgb", monkeypatch, targeted=True, target_class=2)
    assert outcome.success == pytest.approx(exact_accuracy(model, outcome.x_adv, np.full(ROWS, 2)))
    assert outcome.success[y != 2].mean() > (0.3 if name in ("label-only", "fgsm") else 0.85)


@pytest.mark.parametrize("aim", ["one", "four", "redrawn"])
@pytest.mark.parametrize("name", ["fgsm", "bim", "pgd", "jsma", "cw", "transfer"])
def test_the_papers_attacks_take_every_aim(name, aim, monkeypatch):
    assert issubclass(ATTACKS[name], AimedAttack)
    model, _, y, outcome = outcome_of(name, "rgb", monkeypatch, aim=aim)
    fooled = np.stack([np.argmax(member(outcome.x_adv), axis=1) != y for member in model.members])
    assert {"one": fooled[0], "four": fooled.all(axis=0), "redrawn": fooled.any(axis=0)}[aim].mean() > 0.85
