"""Which attacks run, in what order and how hard."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mtd_tf.attacks.base import Attack, Effort, Role, Stage
from mtd_tf.attacks.catalog import all_attacks
from mtd_tf.attacks.gradient.apgd import APGD, SmoothedGradients
from mtd_tf.attacks.gradient.carlini_wagner import CarliniWagner
from mtd_tf.attacks.gradient.few_pixels import FewPixels
from mtd_tf.attacks.gradient.generator import Generator
from mtd_tf.attacks.gradient.jsma import JSMA
from mtd_tf.attacks.gradient.per_byte import PerByte
from mtd_tf.attacks.gradient.pgd import BIM, FGSM, PGD
from mtd_tf.attacks.gradient.search import is_keyed
from mtd_tf.attacks.gradient.transfer import OwnKeys, Transfer
from mtd_tf.attacks.gradient.vote import VoteAttack
from mtd_tf.attacks.query.differences import Differences
from mtd_tf.attacks.query.edits import EditSearch
from mtd_tf.attacks.query.label_only import LabelOnly
from mtd_tf.attacks.query.local_search import LocalSearch
from mtd_tf.attacks.query.random_search import Noise, Square
from mtd_tf.attacks.target import Target
from mtd_tf.core.inputs import Inputs, columns
from mtd_tf.threats.base import EditThreat

_VALUES_PER_QUERY = 1_500_000
"""Bounds the work of a round of differences: larger inputs, and more of them, are flipped in groups."""
_SQUARE_RESTARTS = 4


def black_box_attacks(
    target: Target, effort: Effort, surrogates: Callable[[bool], Target] | None
) -> list[Stage]:
    """The attacker who knows the data, and then the one who can query."""
    stages = [Stage(Noise()), Stage(Transfer(surrogates=surrogates))]
    if is_keyed(target):
        stages.append(Stage(OwnKeys(surrogates=surrogates)))
    stages.append(Stage(LabelOnly(steps=effort.queries, warm=True), effort.patience))
    square = Square(steps=effort.queries)
    if square.obstacle(target) is None and square.knowledge(target) == "queries":
        stages.append(Stage(square, effort.patience))
    if target.serves_scores and isinstance(target.threat, EditThreat):
        stages.append(Stage(LocalSearch(steps=effort.queries), effort.patience))
    return stages


def white_box_attacks(target: Target, effort: Effort) -> list[Stage]:
    """The attacker who holds the weights and keys."""
    plans = (paper_attacks, short_attacks, long_attacks, random_searches)
    # New members give way once others have, so the attack on the vote gets the last word too.
    again = VoteAttack(steps=effort.steps, rivals=0, solos=3, gives_up=_may_give_up(target, effort))
    last = _usable(target, [Stage(again, effort.patience)]) if target.n > 1 else []
    return [*(stage for plan in plans for stage in plan(target, effort)), *last]


def paper_attacks(target: Target, effort: Effort) -> list[Stage]:
    """The papers' attacks within the budget, aimed at the whole pool."""
    attacks = [FGSM(), BIM(steps=10), PGD(steps=effort.steps // 3)]
    both = [replace(attack, targeted=targeted) for attack in attacks for targeted in (False, True)]
    return [Stage(attack, effort.patience) for attack in both] if target.has_gradients else []


def short_attacks(target: Target, effort: Effort) -> list[Stage]:
    """Short adaptive attacks on every input. They break most, and show how near the rest are."""
    if not target.has_gradients:
        edits = EditSearch(candidates=effort.steps // 2, beam=1, extra_steps=0)
        return _with_specialists(target, effort, [Stage(edits)])
    if few := _usable(target, [Stage(FewPixels(steps=effort.steps // 3, moves=4))]):
        return few
    climb = PerByte if is_keyed(target) else APGD
    return [
        Stage(
            climb(
                steps=effort.steps // 3,
                rivals=effort.rivals // 3 + 1,
                full_climbs=0 if _may_give_up(target, effort) else None,
            )
        )
    ]


def long_attacks(target: Target, effort: Effort) -> list[Stage]:
    """Long adaptive attacks, starting with the inputs that are nearest to falling."""
    steps, rivals = effort.steps, effort.rivals
    if few := _usable(target, [Stage(FewPixels(steps=steps, rivals=(rivals + 1) // 2))]):
        others = (APGD(steps=steps, rivals=0), VoteAttack(steps=steps // 3, rivals=0))
        return [*few, *(Stage(attack, effort.patience) for attack in others)]
    gives_up, keyed = _may_give_up(target, effort), is_keyed(target)
    apgd = APGD(steps=steps, rivals=rivals, restarts=1 + rivals // 3, full_climbs=1 if gives_up else None)
    edits = EditSearch(candidates=2 * steps, beam=1 + rivals // 3, warm=target.has_gradients)
    # As in AutoAttack, no input passes on a short attack alone. The other attacks may stop early.
    patience, main_patience = effort.patience, None if effort.attack_every_survivor else effort.patience
    stages = [
        Stage(apgd, patience if keyed else main_patience),
        Stage(PerByte(steps=steps, rivals=rivals if keyed else 0), main_patience if keyed else patience),
        *(replace(stage, patience=patience) for stage in specialists(target, "climb", effort)),
        Stage(VoteAttack(steps=2 * steps // 3, rivals=rivals, solos=2, gives_up=gives_up), patience),
        # How near a row is to falling says little of what such a search would do, so it has no patience.
        *(specialists(target, "search", effort) or [Stage(edits, main_patience)]),
    ]
    return _with_specialists(target, effort, stages)


def specialists(target: Target, role: Role, effort: Effort | None = None) -> list[Stage]:
    """The attacks that declare this `Attack.role` and suit the target. Without an effort, at their defaults."""
    kinds = [kind for kind in all_attacks().values() if kind.role == role]
    stages = _usable(target, [Stage(kind.at_effort(effort) if effort else kind()) for kind in kinds])
    return [stage for stage in stages if stage.attack.is_worthwhile(target)]


def compared_attacks(target: Target, effort: Effort) -> list[Stage]:
    """For a compared model: the audited one's attacks at the same effort, but for those that train surrogates."""
    by_queries = [stage for stage in black_box_attacks(target, effort, None) if stage.attack.queries()]
    return _usable(target, [*white_box_attacks(target, effort), *added_attacks(), *by_queries])


def at_another_k(stages: list[Stage]) -> list[Stage]:
    """Leaves out the climbs on all members' summed loss. They take the same steps at any k, and the pool had them."""
    return [stage for stage in stages if type(stage.attack) not in (FGSM, BIM, PGD, APGD)]


def evasion_attacks(target: Target, effort: Effort) -> list[Stage]:
    """For another goal than any wrong answer, such as passing as benign."""
    return [*short_attacks(target, effort), *long_attacks(target, effort), *random_searches(target, effort)]


def added_attacks() -> list[Stage]:
    """Those that ask to run in every audit, as one from another package may."""
    return [Stage(kind()) for kind in all_attacks().values() if kind.in_every_audit]


def escalation(target: Target, effort: Effort, x: Inputs) -> list[Stage]:
    """After a failed self-check: attacks that do not trust the gradients, and then all the others, harder."""
    values, harder = sum(column.size for column in columns(x)), effort.escalated()
    differences = Differences(probes=int(np.clip(_VALUES_PER_QUERY * effort.queries // values, 64, 4096)))
    smoothed = SmoothedGradients(steps=effort.steps, rivals=min(effort.rivals, 2))
    by_queries = [stage for stage in black_box_attacks(target, harder, None) if stage.attack.queries()]
    return [
        *_usable(target, [Stage(differences), Stage(smoothed)]),
        *short_attacks(target, harder),
        *long_attacks(target, harder),
        *map(_restarted, [*by_queries, *random_searches(target, harder)]),
    ]


def _restarted(stage: Stage) -> Stage:
    """Where gradients mislead, Square finds the most, and a new start finds more than a longer search."""
    attack = stage.attack
    if isinstance(attack, Square) and not attack.warm:
        return replace(stage, attack=replace(attack, restarts=_SQUARE_RESTARTS))
    return stage


def random_searches(target: Target, effort: Effort) -> list[Stage]:
    """Search without gradients, for whatever they missed."""
    squares = [Square(steps=effort.queries), Square(steps=effort.queries // 2, warm=True)]
    return _usable(
        target, [Stage(s, effort.patience) for s in squares if s.knowledge(target) == "everything"]
    )


def brief_attacks(target: Target, effort: Effort) -> list[Stage]:
    """The least that gives a fair figure: for the curve and the self-checks."""
    vote = VoteAttack(steps=effort.steps // 3, rivals=0, gives_up=_may_give_up(target, effort))
    # Gradients say little of a move that takes most of the budget at once, such as a yes for a no.
    searches = specialists(target, "search", replace(effort, steps=effort.steps // 3, rivals=0))
    votes = _usable(target, [Stage(vote)]) if target.n > 1 else []
    return [*short_attacks(target, effort), *votes, *searches]


def unbounded_attacks(effort: Effort, x: Inputs) -> list[Attack]:
    """The papers' attacks that know no budget, aimed at four members as HybridMTD's are."""
    features = sum(column[:1].size for column in columns(x))
    return [
        JSMA(aim="four", gamma=min(0.15, 3 * effort.steps / features)),
        CarliniWagner(aim="four", steps=effort.steps, searches=3),
        Generator(aim="four", epochs=64, targeted=True),
    ]


def _may_give_up(target: Target, effort: Effort) -> bool:
    """Behind a key, a gradient promises nothing about the bytes that are allowed."""
    return effort.trusts_gradients and not is_keyed(target)


def _with_specialists(target: Target, effort: Effort, stages: list[Stage]) -> list[Stage]:
    """An exact search takes the place of `stages` where there is one, and the extra attacks follow."""
    adaptive = _usable(target, stages) if target.threat.epsilon else []
    adaptive = specialists(target, "staged", effort) or adaptive
    return [*(specialists(target, "exact", effort) or adaptive), *specialists(target, "extra", effort)]


def _usable(target: Target, stages: list[Stage]) -> list[Stage]:
    return [stage for stage in stages if stage.attack.obstacle(target) is None]
