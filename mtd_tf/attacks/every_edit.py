"""The exact worst single edit of a text, for members that are linear in its n-grams."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import tensorflow as tf

from mtd_tf.attacks.base import Attack, Batch
from mtd_tf.attacks.disguise import is_immune
from mtd_tf.attacks.score import Score
from mtd_tf.attacks.target import Target
from mtd_tf.defense.decision import Reading
from mtd_tf.modalities.text.display import shows_as_written
from mtd_tf.modalities.text.ngrams.member import linears_of
from mtd_tf.modalities.text.ngrams.search import SingleEdits, single_edits
from mtd_tf.modalities.text.settings import MAX_CHARACTERS
from mtd_tf.modalities.text.threat.edits import TextThreat
from mtd_tf.modalities.text.threat.lexicon import LONGEST_WORD
from mtd_tf.threats.base import EditGuide

_MOST_CELLS = 400_000
"""Of a text's characters times members times classes. Beyond that, its scores would not fit in memory."""
_PLACES_IF_TOO_LONG = 256


@dataclass(frozen=True, kw_only=True)
class EveryEdit(Attack):
    """Works out each member's scores after every swap and character edit, and takes the worst for the vote."""

    name = "every-edit"
    needs_gradients = False
    is_repeatable = True

    def obstacle(self, target: Target) -> str | None:
        if not isinstance(target.threat, TextThreat) or not linears_of([own.model for own in target.members]):
            return "it is for text members that read n-grams"
        return None if target.threat.depth == 1 else "it is for a budget of one edit"

    def covers(self, target: Target, x: np.ndarray) -> bool:
        """Whether no allowed input can do more harm than its proposals, or than `x` where no edit is counted."""
        threat = target.threat
        # Added text may split the alarms between two classes, and so let a third win the vote.
        if not is_immune(target) or (threat.exempt is not None and target.classes > 2):
            return False
        # The tables of edits take each character by itself, which a backspace or an override does not allow.
        if not all(map(shows_as_written, np.ravel(x))):
            return False
        return threat.epsilon == 0 or (threat.epsilon == 1 and bool(_fits(target, x).all()))

    def propose(self, target: Target, batch: Batch, rng: np.random.Generator) -> np.ndarray:
        models, threat, fits = (
            [member.model for member in target.members],
            target.threat,
            _fits(target, batch.x),
        )
        linears, proposals = linears_of(models), batch.x.copy()
        assert linears is not None and isinstance(threat, TextThreat)
        for rows, places in ((np.flatnonzero(fits), None), (np.flatnonzero(~fits), _PLACES_IF_TOO_LONG)):
            own = batch.take(rows)
            guide = EditGuide(models, np.ones((target.n, len(rows)), np.float32), *own.goal.sides())
            for run, found in single_edits(linears, threat.rules, own.x, guide, places):
                score = Score.of(*_answers(target, found), own.goal.take(run.start + found.row), target.rule)
                lowest = score.chance[found.worst(-score.chance)][found.row]
                worst = found.worst(np.where(score.chance == lowest, -score.gap, -np.inf))
                for row, edit in zip(rows[run], map(found.edit, worst), strict=True):
                    if len(edited := edit.on(batch.x[row])) <= MAX_CHARACTERS:
                        proposals[row] = edited
        return proposals


def _fits(target: Target, x: np.ndarray) -> np.ndarray:
    longest = min(MAX_CHARACTERS - LONGEST_WORD, _MOST_CELLS / (target.n * target.classes))
    return np.array([len(text) <= longest for text in x])


def _answers(target: Target, found: SingleEdits) -> tuple[np.ndarray, np.ndarray]:
    """As `Target.run` would give them for the edited texts."""
    labels, logits = [], []
    for member, scores in zip(target.members, found.scores, strict=True):
        own = _traced(member.reading, target.classes)(tf.constant(scores))
        labels.append(own[0].numpy())
        logits.append(member.scale * own[1].numpy())
    return np.stack(labels, axis=1), np.stack(logits)


@lru_cache(maxsize=128)
def _traced(reading: Reading, classes: int) -> Any:
    read = tf.function(lambda scores: (reading.labels(scores), reading.logits(scores)), autograph=False)
    return read.get_concrete_function(tf.TensorSpec((None, classes)))
