"""The threat for token ids. They are categories, so an attacker replaces them and cannot nudge them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import keras
import numpy as np

from mtd_tf.core.errors import InputError
from mtd_tf.modalities.multi_input.embeddings import LookupProbe
from mtd_tf.modalities.multi_input.layout import Layout
from mtd_tf.threats.base import DiscreteThreat, EditGuide

_RIVALS = 9
_RANKED_PLACES = 32
_RANKED_IDS = 4
_BLIND_TRIES = 2000


@dataclass(frozen=True, eq=False)
class TokenThreat(DiscreteThreat):
    """Lets an attacker replace up to `epsilon` ids of an input with any that the model knows, padding included.

    Edits are ranked as in Ebrahimi et al., "HotFlip". Where the embedding is hidden inside a SavedModel, many
    random edits are scored in place of that.

    Args:
        sizes: For each input of `layout`, the size of its vocabulary; 0 for one that stays as it is.
    """

    epsilon: float
    layout: Layout
    sizes: tuple[int, ...]
    norm: str = "tokens"
    _probes: dict[int, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if self.epsilon < 1 or self.epsilon % 1:
            raise InputError(
                "The model looks its input up as ids, so epsilon counts the ids that an attacker may replace: "
                f"give a whole number, such as epsilon=1 or --epsilon 1. Received: {self.epsilon:g}"
            )

    @cached_property
    def _choices(self) -> np.ndarray:
        """For each column, how many ids it may take."""
        return np.repeat(self.sizes, [at.stop - at.start for at in self.layout.columns])

    @property
    def depth(self) -> int:
        return min(int(self.epsilon), int(np.count_nonzero(self._choices)))

    def describe(self) -> str:
        held = [name for name, size in zip(self.layout.names, self.sizes, strict=True) if not size]
        change = f"replace up to {self.epsilon:g} of an input's ids with any of the {max(self.sizes):,} known"
        return change + "".join(f"; {name!r} stays as it is" for name in held)

    def allows(self, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
        is_id = (x_adv >= 0) & (x_adv < self._choices) & (x_adv % 1 == 0)
        is_valid = np.where(self._choices > 0, is_id, x == x_adv).all(axis=1)
        return is_valid & (self.distortion(x, x_adv) <= self.epsilon)

    def distortion(self, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
        return (x != x_adv).sum(axis=1).astype(float)

    def scaled(self, factor: float) -> Self | None:
        return replace(self, epsilon=int(self.epsilon * factor)) if self.epsilon * factor >= 1 else None

    def unbounded(self, x: np.ndarray) -> Self:
        return replace(self, epsilon=int(np.count_nonzero(self._choices)))

    def sample(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        order = np.where(self._choices > 0, rng.random(x.shape), 2).argsort(axis=1)[:, : self.depth]
        changed = x.copy()
        np.put_along_axis(changed, order, rng.integers(self._choices[order]), axis=1)
        return changed

    def adversary(self, member: keras.Model) -> Callable[..., np.ndarray]:
        raise InputError("Hardening on token ids is not supported. Give the model texts, and its tokeniser.")

    def edits(
        self,
        x: np.ndarray,
        current: np.ndarray,
        *,
        most: int,
        rng: np.random.Generator,
        guide: EditGuide | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        found = []
        for row, (clean, now) in enumerate(zip(x, current, strict=True)):
            ranked = [] if guide is None else self._ranked(clean, now, guide, row, most - most // 4, rng)
            found.append([*ranked, *self._random_edits(clean, now, most - len(ranked), rng)])
        rows = np.repeat(np.arange(len(x)), [len(edits) for edits in found])
        return np.array([edit for edits in found for edit in edits]).reshape(len(rows), x.shape[1]), rows

    def _edited(
        self, clean: np.ndarray, now: np.ndarray, places: Any, ids: Any, rng: np.random.Generator
    ) -> np.ndarray:
        """One row per edit. Where the budget is spent, it takes back an earlier edit."""
        edited, rows = np.tile(now, (len(places), 1)), np.arange(len(places))
        edited[rows, places] = ids
        if len(over := rows[(edited != clean).sum(axis=1) > self.epsilon]):
            undone = rng.choice(np.flatnonzero(now != clean), len(over))
            edited[over, undone] = clean[undone]
        return edited

    def _random_edits(
        self, clean: np.ndarray, now: np.ndarray, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        ends = np.cumsum(self._choices)
        drawn = rng.choice(ends[-1], min(count, ends[-1]), replace=False)
        places = np.searchsorted(ends, drawn, "right")
        return self._edited(clean, now, places, drawn - (ends - self._choices)[places], rng)

    def _probe(self, member: keras.Model) -> LookupProbe:
        if id(member) not in self._probes:
            self._probes[id(member)] = LookupProbe(member, self.sizes)
        return self._probes[id(member)]

    def _ranked(
        self,
        clean: np.ndarray,
        now: np.ndarray,
        guide: EditGuide,
        row: int,
        most: int,
        rng: np.random.Generator,
    ) -> list[np.ndarray]:
        probes = [self._probe(member) for member in guide.members]
        weights, up, down = guide.weights[:, row], guide.up[row], guide.down[row]

        def logits(x: np.ndarray) -> np.ndarray:
            return np.tensordot(weights, [probe.logits(x) for probe in probes], 1)

        if not all(probe.tables for probe in probes):
            tried = self._random_edits(clean, now, _BLIND_TRIES, rng)
        else:
            start = logits(now[None])[0]
            held = np.where(down, start, -np.inf).argmax()
            rivals = np.argsort(np.where(up, -start, np.inf))[: min(up.sum(), _RIVALS)]
            margin_gradients = np.eye(len(start), dtype=np.float32)[rivals]
            margin_gradients[:, held] -= 1
            pairs = zip(weights, probes, strict=True)
            lookups = [one for weight, probe in pairs for one in probe.slopes(now, margin_gradients * weight)]
            proposals = [
                self._along(clean, now, [(*pair, slope[rival]) for *pair, slope in lookups], rng)
                for rival in range(len(rivals))
            ]
            tried = np.unique(np.concatenate(proposals), axis=0)
        scores = logits(tried)
        lead = scores[:, up].max(axis=1) - scores[:, down].max(axis=1)
        return list(tried[np.argsort(-lead, kind="stable")[:most]])

    def _along(
        self, clean: np.ndarray, now: np.ndarray, lookups: list[Any], rng: np.random.Generator
    ) -> np.ndarray:
        """The edits that gain most to first order, singly, and as many at once as the budget has left.

        Args:
            lookups: For each, the input's number, its table or `None` if one-hot, and the gradient at its rows.
        """
        places, ids, gains = [], [], []
        for part in np.flatnonzero(self.sizes):
            at, size = self.layout.columns[part], self.sizes[part]
            current = now[at].astype(int)
            mine = [(table, slope) for number, table, slope in lookups if number == part]
            # Scoring every id at every place of a long text costs too much.
            promise = sum(_promise(table, slope, current) for table, slope in mine)
            best = np.argsort(-np.asarray(promise), kind="stable")[:_RANKED_PLACES]
            worth = sum(
                (slope[best] if table is None else slope[best] @ table.T)[:, :size] for table, slope in mine
            )
            gain = np.asarray(worth) - np.take_along_axis(np.asarray(worth), current[best, None], axis=1)
            top = np.argpartition(-gain, np.arange(min(_RANKED_IDS, size)), axis=1)[:, :_RANKED_IDS]
            top = np.pad(top, ((0, 0), (0, _RANKED_IDS - top.shape[1])), mode="edge")
            places.append(at.start + best)
            ids.append(top)
            gains.append(gain[np.arange(len(best)), top[:, 0]])
        order = np.argsort(-np.concatenate(gains), kind="stable")
        where, what = np.concatenate(places)[order], np.concatenate(ids)[order]
        together = now.copy()
        fits = np.cumsum(now[where] == clean[where]) <= self.epsilon - (now != clean).sum()
        together[where[fits]] = what[fits, 0]
        single_places, single_ids = np.r_[where, where[:4].repeat(3)], np.r_[what[:, 0], what[:4, 1:].ravel()]
        return np.vstack([self._edited(clean, now, single_places, single_ids, rng), together])


def _promise(table: np.ndarray | None, slope: np.ndarray, current: np.ndarray) -> np.ndarray:
    """For each place, about how much its best replacement gains."""
    if table is None:
        return slope.max(axis=1) - slope[np.arange(len(current)), current]
    some = table[:: max(1, len(table) // 256)]
    return (slope @ some.T).max(axis=1) - (slope * table[current]).sum(axis=1)
