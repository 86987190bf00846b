"""The exact attack on members that read n-grams: the worst single edit, where no disguise can help."""

from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np
import tensorflow as tf

from mtd_tf.attacks.base import Attack, Batch
from mtd_tf.attacks.discrete_search import DiscreteSearch
from mtd_tf.attacks.goal import Score
from mtd_tf.attacks.target import Target
from mtd_tf.defense.calibration import Reading
from mtd_tf.modalities.text.folding import shows_as_written
from mtd_tf.modalities.text.markup import may_hold_markup, rendered
from mtd_tf.modalities.text.ngrams.member import Linear, linears_of
from mtd_tf.modalities.text.ngrams.search import Matters, single_edits
from mtd_tf.modalities.text.settings import MAX_CHARACTERS
from mtd_tf.modalities.text.threat.edits import TextThreat
from mtd_tf.modalities.text.threat.sites import passage
from mtd_tf.threats.base import EditGuide

_MOST_CELLS = 400_000
"""Of a text's characters times members times classes. Beyond that, its scores would not fit in memory."""
_MOST_STRETCH_CELLS = 2_000_000
_PLACES_IF_TOO_LONG = 256
_LONGEST_SEARCHED = 100_000


def is_immune(target: Target) -> bool:
    """Whether the members' folding and weights show that no disguise can help the attacker."""
    threat, linears = target.threat, linears_of(_models(target))
    if not isinstance(threat, TextThreat) or linears is None:
        return False
    return all(threat.disguises.cannot_help_against(linear, threat.exempt) for linear in linears)


@dataclass(frozen=True, kw_only=True)
class EveryEdit(Attack):
    """Works out each member's scores after every swap and character edit, and takes the worst for the vote."""

    name = "every-edit"
    role = "exact"
    needs_gradients = False
    is_repeatable = True

    def obstacle(self, target: Target) -> str | None:
        if not isinstance(target.threat, TextThreat) or not linears_of(_models(target)):
            return "it is for text members that read n-grams"
        return None if target.threat.depth == 1 else "it is for a budget of one edit"

    def covers(self, target: Target, x: np.ndarray) -> bool:
        """Whether no allowed input can do more harm than its proposals, or than `x` where no edit is counted."""
        threat = target.threat
        # Added text may split the alarms between two classes, and so let a third win the vote.
        if not is_immune(target) or (threat.exempt is not None and target.classes > 2):
            return False
        assert isinstance(threat, TextThreat)
        linears = linears_of(_models(target)) or ()
        rendering = [linear for linear in linears if linear.vocabulary.reads_markup]
        if not all(_is_tabled(text, threat, rendering) for text in np.ravel(x)):
            return False
        return threat.epsilon == 0 or (threat.epsilon == 1 and bool(_fits(target, x).all()))

    def propose(self, target: Target, batch: Batch, rng: np.random.Generator) -> np.ndarray:
        threat, linears = target.threat, linears_of(_models(target)) or ()
        assert isinstance(threat, TextThreat)
        if "markup" not in threat.disguises.kinds or not all(one.vocabulary.reads_markup for one in linears):
            pairs = zip(batch.x, self._worst_edits(target, batch), strict=True)
            return np.array([new if threat.leaves_shown(old, new) else old for old, new in pairs], object)
        # The attacker picks a reading, edits it, and writes it so that the members have no other.
        readings = [*map(threat.disguises.readings, batch.x)]
        rows = np.repeat(np.arange(len(readings)), [*map(len, readings)])
        texts = np.array([*chain(*readings)], object)
        search = DiscreteSearch(target, batch.goal, batch.x)
        for found in (texts, self._worst_edits(target, replace(batch.take(rows), x=texts))):
            search.offer(rows, np.array([*map(threat.disguises.without_markup, found)], object))
        return search.result()

    def _worst_edits(self, target: Target, batch: Batch) -> np.ndarray:
        """For each text as it is written."""
        models, threat, fits = _models(target), target.threat, _fits(target, batch.x)
        linears, proposals = linears_of(models), batch.x.copy()
        assert linears is not None and isinstance(threat, TextThreat)
        for rows, places in ((np.flatnonzero(fits), None), (np.flatnonzero(~fits), _PLACES_IF_TOO_LONG)):
            part = batch.take(rows)
            starts, texts = _searched(target, part)
            part = replace(part, x=texts)
            guide = EditGuide(models, np.ones((target.n, len(rows)), np.float32), *part.goal.sides())
            matters = _could_harm(target, part) if linears[0].is_stretch and len(rows) else None
            for run, found in single_edits(linears, threat.rules, part.x, guide, places, matters):
                score = Score.of(
                    *_answers(target, found.scores), part.goal.take(run.start + found.row), target.rule
                )
                lowest = score.chance[found.worst(-score.chance)][found.row]
                worst = found.worst(np.where(score.chance == lowest, -score.gap, -np.inf))
                for row, start, edit in zip(rows[run], starts[run], map(found.edit, worst), strict=True):
                    if len(edited := edit.moved(start).on(batch.x[row])) <= MAX_CHARACTERS:
                        proposals[row] = edited
        return proposals


def _models(target: Target) -> list[Any]:
    return [member.model for member in target.members]


def reads_twice(target: Target) -> bool:
    """Whether a member reads markup both as shown and as written. An attacker can leave it the lower of the two."""
    linears = linears_of(_models(target)) or ()
    return any(linear.vocabulary.reads_markup and linear.benign is not None for linear in linears)


def _is_tabled(text: str, threat: TextThreat, rendering: list[Linear]) -> bool:
    """Whether the tables of edits hold a text's worst case. They take each character by itself, which backspaces,
    overrides and, for the `rendering` members, markup do not allow."""
    if threat.depth and {"markup", "spacing"} <= {*threat.disguises.kinds}:
        return all(map(shows_as_written, threat.disguises.readings(text)))
    if not shows_as_written(text) or not rendering:
        return shows_as_written(text)
    if threat.depth:
        return not may_hold_markup(text)  # A typo may make or break a tag.
    shown = rendered(text)
    return shown == text or (shows_as_written(shown) and all(linear.benign is None for linear in rendering))


def _fits(target: Target, x: np.ndarray) -> np.ndarray:
    is_lean = all(linear.is_stretch for linear in linears_of(_models(target)) or ())
    cells = _MOST_STRETCH_CELLS if is_lean else _MOST_CELLS
    longest = min(_LONGEST_SEARCHED, cells / (target.n * target.classes))
    return np.array([len(text) <= longest for text in x], bool)


def _searched(target: Target, batch: Batch) -> tuple[list[int], np.ndarray]:
    """Where the search starts in each text, and what it reads: all, or else the passage that most backs the answer."""
    starts, texts = [0] * len(batch.x), batch.x.copy()
    for row in np.flatnonzero(~_fits(target, texts)):
        passages, start = {}, 0
        while start < len(texts[row]):
            passages[start] = passage(texts[row], start)
            start += len(passages[start])
        if len(passages) > 1:
            goal = batch.goal.take(np.full(len(passages), row))
            gaps = target.score(np.array([*passages.values()], object), goal).gap
            starts[row], texts[row] = [*passages.items()][gaps.argmax()]
    return starts, texts


def _could_harm(target: Target, batch: Batch) -> Matters | None:
    """With two classes, no edit can harm the vote unless the scores that are worst for it would."""
    if target.classes > 2 and target.threat.exempt is None:
        return None
    now, (up, _) = target.score(batch.x, batch.goal).chance, batch.goal.sides()

    def matters(rows: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        answers = _answers(target, np.where(up[rows], high, low))
        return Score.of(*answers, batch.goal.take(rows), target.rule).chance < now[rows]

    return matters


def _answers(target: Target, found: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `Target.run` would give them for the edited texts."""
    labels, logits = [], []
    for member, scores in zip(target.members, found, strict=True):
        label, logit = _traced(member.reading, target.classes)(tf.constant(scores))
        labels.append(label.numpy())
        logits.append(member.scale * logit.numpy())
    return np.stack(labels, axis=1), np.stack(logits)


@lru_cache(maxsize=128)
def _traced(reading: Reading, classes: int) -> Any:
    read = tf.function(lambda scores: (reading.labels(scores), reading.logits(scores)), autograph=False)
    return read.get_concrete_function(tf.TensorSpec((None, classes)))
