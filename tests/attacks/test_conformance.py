"""What must hold for every registered attack, on every kind of threat that it accepts."""

from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import pytest

import mtd_tf
from mtd_tf.attacks.base import Attack
from mtd_tf.attacks.catalog import ATTACKS
from mtd_tf.core import inputs
from tests.attacks.subjects import ROWS, SUBJECTS, subject
from tests.networks import exact_accuracy

SHORTER = {
    "square": {"steps": 300},
    "label-only": {"steps": 400},
    "jsma": {"gamma": 0.6},
    "cw": {"searches": 3},
    "generator": {"epochs": 64},
}
# Noise is not meant to work, and a smooth change cannot imitate these jagged classes.
MAY_FAIL = {"noise", "smooth"}
ON_ARRAYS = {"noise", "transfer", "label-only", "square", "fgsm", "bim", "pgd", "apgd", "vote", "jsma", "cw"}
ON_ARRAYS |= {"smoothed-gradients", "differences", "generator"}
# An attack that refused one of these would drop out of audits, and out of this suite, unnoticed.
MUST_ACCEPT = dict.fromkeys(SUBJECTS, ON_ARRAYS) | {
    "keyed": ON_ARRAYS | {"per-byte", "transfer-own-keys"},
    "signal": ON_ARRAYS | {"smooth"},
    "table": {"noise", "transfer", "square", "pgd", "apgd", "vote", "edits", "columns"},
    "table-l0": {"noise", "transfer", "square", "pgd", "apgd", "vote", "edits", "columns"},
    "rgb-l0": ON_ARRAYS | {"few-pixels"},
    "text": {"noise", "transfer", "label-only", "edits"},
}


@dataclass(frozen=True, kw_only=True)
class Onlooker(Attack):
    """Keeps the target that attacks are given."""

    name = "onlooker"
    needs_gradients = False
    targets: list = field(default_factory=list)

    def propose(self, target, batch, rng):
        self.targets.append(target)
        return batch.x


@cache
def pool_and_target(form, *, surrogates=False):
    given, onlooker = subject(form), Onlooker()
    model = mtd_tf.RandomSubsetVotingModel(given.members[3:] if surrogates else given.members[:3], 2)
    assert mtd_tf.attack(model, given.x, given.y, onlooker, **given.options).chance.mean() > 0.95
    return model, onlooker.targets[0]


def attack_for(name, form, **options):
    attack = ATTACKS[name](**SHORTER.get(name, {}), **options)
    if hasattr(attack, "surrogates"):
        return replace(attack, surrogates=lambda keyed: pool_and_target(form, surrogates=True)[1])
    return attack


@pytest.fixture
def run(monkeypatch):
    def run(attack, form):
        given, (model, target) = subject(form), pool_and_target(form)
        monkeypatch.setattr(inputs, "batch_size", lambda x, most=0: 16)  # An uneven last batch.
        # Tracing the members again would take longer than most attacks do.
        monkeypatch.setattr(type(target), "of", lambda *_: target)
        return model, given, mtd_tf.attack(model, given.x, given.y, attack, **given.options)

    return run


@pytest.mark.parametrize("name", list(ATTACKS))
@pytest.mark.parametrize("form", SUBJECTS)
def test_it_stays_valid_is_scored_per_input_and_breaks_an_undefended_pool_or_says_why_not(name, form, run):
    attack = attack_for(name, form)
    if obstacle := attack.obstacle(pool_and_target(form)[1]):
        assert name not in MUST_ACCEPT[form]
        with pytest.raises(mtd_tf.InputError, match=obstacle):
            run(attack, form)
        return
    model, given, outcome = run(attack, form)
    allowed = given.allows(outcome.x_adv)
    assert (outcome.within_budget == allowed).all()
    assert allowed.all() or not attack.bounded
    assert outcome.chance == pytest.approx(exact_accuracy(model, given.as_fed(outcome.x_adv), given.y))
    if form == "keyed":
        assert name not in ("per-byte", "vote") or outcome.chance.mean() < 0.05
    elif name not in MAY_FAIL:
        assert outcome.chance.mean() < (0.6 if name == "label-only" else 0.1)


@pytest.mark.parametrize(
    ("name", "form"), [*((name, "rgb") for name in sorted(ON_ARRAYS - MAY_FAIL)), ("edits", "text")]
)
def test_targeted_it_reaches_the_chosen_class(name, form, run):
    model, given, outcome = run(attack_for(name, form, targeted=True, target_class=2), form)
    assert outcome.success == pytest.approx(
        exact_accuracy(model, given.as_fed(outcome.x_adv), np.full(ROWS, 2))
    )
    assert outcome.success[given.y != 2].mean() > (0.3 if name in ("label-only", "fgsm") else 0.85)


@pytest.mark.parametrize("aim", ["one", "four", "redrawn"])
@pytest.mark.parametrize("name", ["fgsm", "bim", "pgd", "jsma", "cw", "transfer"])
def test_the_papers_attacks_take_every_aim(name, aim, run):
    model, given, outcome = run(attack_for(name, "rgb", aim=aim), "rgb")
    fooled = np.stack([np.argmax(member(outcome.x_adv), axis=1) != given.y for member in model.members])
    assert {"one": fooled[0], "four": fooled.all(axis=0), "redrawn": fooled.any(axis=0)}[aim].mean() > 0.85
