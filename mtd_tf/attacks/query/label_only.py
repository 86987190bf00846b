"""What a caller of the served model can do: send inputs, and read one random answer to each."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from mtd_tf.attacks.base import Attack, Batch, Knowledge
from mtd_tf.attacks.target import Target
from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs, per_row, row_norms
from mtd_tf.threats.base import ContinuousThreat, EditThreat, StagedThreat, Threat
from mtd_tf.threats.geometry import Region

_RESENDS = (1, 3, 8, 20)
"""A search stops at an input that is answered wrongly this often in a row. It is sent in these portions."""
_MOST_TRIES_AT_ONCE = 16
_FIRST_RADIUS, _WIDEST = 4.0, 32.0
"""How far the queries go from the input, in budgets."""
_NOISE = 2.0
"""The strength of fresh noise beside the direction so far."""
_HEAD_START = 0.3
"""The weight of a warm start, per root of the number of values."""
_CELLS, _OCTAVES = 2.0, 4
"""The most independent values in the noise, per query sent; and how often that number may be halved."""


class Caller:
    """The only view of the model that a search has. It counts each row's queries.

    Args:
        ask: From inputs, and the row of `batch` that each was made from, to a class number, or to logits, for each.
        allowance: Queries for each row.
    """

    def __init__(
        self, ask: Callable[[Inputs, np.ndarray], np.ndarray], threat: Threat, batch: Batch, allowance: int
    ) -> None:
        self._ask, self.threat, self.batch, self.allowance = ask, threat, batch, allowance
        self.used, self.is_done = np.zeros(len(batch.goal), int), np.zeros(len(batch.goal), bool)
        self.was_wrong = np.zeros(len(batch.goal), bool)
        """Whether any query that the threat allows was answered wrongly."""
        self.first_wrong = inputs.copy(batch.x)
        """The first such query."""

    def rows_below(self, queries: int) -> np.ndarray:
        """The rows that are still searched, and have had fewer than `queries`."""
        return np.flatnonzero(~self.is_done & (self.used < queries))

    def fools(self, rows: np.ndarray, x: Inputs) -> np.ndarray:
        """Sends each input once, and says which got the attacker's answer."""
        return self.harm(rows, x) > 0

    def harm(self, rows: np.ndarray, x: Inputs) -> np.ndarray:
        """Sends each input once. Gives 1 for the attacker's answer and -1 for another, or the margin of the logits."""
        np.add.at(self.used, rows, 1)
        goal, answers = self.batch.goal.take(rows), self._ask(x, rows)
        harm = goal.margins(answers[None])[0] if answers.ndim == 2 else 2.0 * goal.is_met(answers) - 1
        if len(new := np.flatnonzero((harm > 0) & ~self.was_wrong[rows])):
            new = new[self.threat.allows(inputs.take(self.batch.x, rows[new]), inputs.take(x, new))]
            self.was_wrong[rows[new]] = True
            inputs.put(self.first_wrong, rows[new], inputs.take(x, new))
        return harm

    def resend(self, rows: np.ndarray, x: Inputs, limit: int) -> tuple[np.ndarray, np.ndarray]:
        """Sends one input for each row until it is answered right. Counts the wrong answers, and all answers."""
        wrong, sent = np.zeros((2, len(rows)), int)
        for portion in _RESENDS:
            times = np.minimum(portion, limit - self.used[rows]) * (wrong == sent)
            if len(places := np.arange(len(rows)).repeat(times)):
                np.add.at(wrong, places, self.fools(rows[places], inputs.take(x, places)))
                sent += times
        return wrong, sent


@dataclass(frozen=True, kw_only=True)
class LabelOnly(Attack):
    """A search by answers alone. It trusts no single answer, so a random model cannot stall it.

    On numbers it sends noisy inputs at the distance where half of the answers are wrong, and averages the noise
    that did harm, as Chen et al.'s "HopSkipJumpAttack" does to estimate a gradient. Those queries may pass the
    budget; its proposal does not. On text it edits the input that was most often answered wrongly.

    Args:
        steps: Queries per input, at most.
        warm: Start from the best input so far, such as one that was made on a surrogate.
        stop_early: Leave an input once it is always answered wrongly.
        scores: Gives one reply's logits, for a random model that shows them. They are averaged in place of labels.
    """

    name = "label-only"
    needs_gradients = False
    steps: int = 1000
    warm: bool = False
    stop_early: bool = True
    scores: Callable[[Inputs], np.ndarray] | None = field(default=None, repr=False)

    def title(self, target: Target) -> str:
        return super().title(target) if self.scores is None else "averaged-scores"

    def knowledge(self, target: Target) -> Knowledge:
        return "queries"

    def obstacle(self, target: Target) -> str | None:
        return "it does not search this kind of threat" if isinstance(target.threat, StagedThreat) else None

    def queries(self) -> int:
        return self.steps

    def propose(self, target: Target, batch: Batch, rng: np.random.Generator) -> Inputs:
        ask = self.scores or (lambda x: target.ask(x, rng))
        caller = Caller(lambda x, rows: ask(x), target.threat, batch, self.steps)
        return deque(self.search(caller, rng), maxlen=1)[0][1]

    def search(self, caller: Caller, rng: np.random.Generator) -> Iterator[tuple[int, Inputs]]:
        """Yields each of `checkpoints(caller.allowance)`, with the proposals after that many queries a row."""
        search = self._average if isinstance(caller.threat, ContinuousThreat) else self._evolve
        return search(caller, rng)

    def _average(self, caller: Caller, rng: np.random.Generator) -> Iterator[tuple[int, Inputs]]:
        threat, x = caller.threat, caller.batch.x
        assert isinstance(threat, ContinuousThreat)
        region, wide = threat.region(x), threat.unbounded(x)
        limits = wide.region(x)
        direction = first_direction(threat, caller.batch, rng, warm=self.warm)
        radius, usual, size = (np.full(len(direction), start, np.float32) for start in (_FIRST_RADIUS, 0, 0))
        for limit in checkpoints(caller.allowance):
            rows = caller.rows_below(limit)
            if self.stop_early and len(rows):
                tried = threat.realise(inputs.take(x, rows), region.take(rows).corner(direction[rows]))
                caller.is_done[rows] = caller.resend(rows, tried, caller.allowance)[0] == sum(_RESENDS)
            while len(rows := caller.rows_below(limit)):
                sent, near = caller.used[rows].min(), region.take(rows)
                noise = blocky_noise(near.centre.shape, sent, rng)
                change = change_along(near, direction[rows], noise) * per_row(radius[rows], noise)
                z = limits.take(rows).project(near.centre + change)
                harm = caller.harm(rows, wide.realise(inputs.take(x, rows), z))
                size[rows] = np.maximum(0.95 * size[rows], np.abs(harm) + 1e-12)
                # Where every answer is the same, the noise says nothing.
                direction[rows] += per_row(harm / size[rows] - usual[rows], noise) * noise
                usual[rows] += 0.05 * (harm / size[rows] - usual[rows])
                stride = 1 + max(0.04, 0.5 / (1 + sent / 3))
                radius[rows] = np.minimum(radius[rows] * np.where(harm > 0, 1 / stride, stride), _WIDEST)
            yield limit, threat.realise(x, region.corner(direction))

    def _evolve(self, caller: Caller, rng: np.random.Generator) -> Iterator[tuple[int, Inputs]]:
        threat, batch = caller.threat, caller.batch
        best = inputs.copy(batch.best if self.warm else batch.x)
        wrong, sent = caller.resend(np.arange(len(batch.goal)), best, caller.allowance)
        for limit in checkpoints(caller.allowance):
            while len(rows := caller.rows_below(limit)):
                # A call costs far more than a row in it, so each sends several tries.
                at_once = np.minimum(1 + caller.used[rows] // 4, _MOST_TRIES_AT_ONCE)
                owners = rows.repeat(np.minimum(at_once, limit - caller.used[rows]))
                tried = _variants(threat, batch.take(owners), inputs.take(best, owners), rng)
                hits = rng.permutation(np.flatnonzero(caller.fools(owners, tried)))
                hits = hits[np.unique(owners[hits], return_index=True)[1]]
                rows, tried = owners[hits], inputs.take(tried, hits)
                # The holder is asked again too, so that a lucky run does not keep it in place.
                new_wrong, new_sent = caller.resend(rows, tried, caller.allowance)
                again = caller.resend(rows, inputs.take(best, rows), caller.allowance)
                wrong[rows], sent[rows] = wrong[rows] + again[0], sent[rows] + again[1]
                wins = (new_wrong + 1) / (new_sent + 3) > wrong[rows] / (sent[rows] + 1)
                wins &= again[0] < sum(_RESENDS)
                inputs.put(best, rows[wins], inputs.take(tried, wins))
                wrong[rows[wins]], sent[rows[wins]] = new_wrong[wins], new_sent[wins]
                caller.is_done[rows] = np.maximum(new_wrong, again[0]) == sum(_RESENDS)
            yield limit, inputs.copy(best)


def checkpoints(queries: int) -> list[int]:
    """10, 15, 20, 30, 50, 70, 100, 150 and so on, and last `queries` itself."""
    round_numbers = (
        lead * 10**power for power in range(len(str(queries))) for lead in (10, 15, 20, 30, 50, 70)
    )
    return [*(number for number in round_numbers if number < queries), queries]


def first_direction(
    threat: ContinuousThreat, batch: Batch, rng: np.random.Generator, *, warm: bool
) -> np.ndarray:
    """Faint noise. If `warm`, also the change that is best so far, with the weight of many answers."""
    centre = threat.embed(batch.x)
    faint = 0.01 * blocky_noise(centre.shape, 0, rng)
    if not warm:
        return faint
    return faint + _HEAD_START * centre[0].size ** 0.5 * _unit(np.sign(threat.embed(batch.best) - centre))


def blocky_noise(shape: tuple[int, ...], sent: int, rng: np.random.Generator) -> np.ndarray:
    """Gaussian noise that is constant on squares of an image, or on stretches of a signal. Few answers can settle
    only few values, so the blocks shrink as more queries are `sent`."""
    axes = range(1, 1 if len(shape) == 2 else 3 if len(shape) > 3 or min(shape[1:]) > 4 else 2)
    values = _CELLS * (sent + 10) * 2 ** rng.uniform(-_OCTAVES, 0)
    side = max(1, round((np.prod(shape[1:]) / values) ** (1 / max(1, len(axes)))))
    blocks = {axis: (np.arange(shape[axis]) + rng.integers(side)) // side for axis in axes}
    sizes = [blocks[axis][-1] + 1 if axis in blocks else size for axis, size in enumerate(shape)]
    noise = rng.standard_normal(sizes, np.float32)
    for axis in reversed(axes):
        noise = noise.take(blocks[axis], axis)
    return noise


def change_along(region: Region, direction: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """An allowed change that mixes `direction` with stronger `noise`."""
    mix = _unit(direction) + _NOISE * noise
    if not region.per_value:
        return region.corner(mix) - region.centre
    return region.project(region.centre + mix * region.radius) - region.centre


def _unit(direction: np.ndarray) -> np.ndarray:
    """Scales each row to a mean square of 1."""
    return direction * per_row(direction[0].size ** 0.5 / np.maximum(row_norms(direction), 1e-12), direction)


def _variants(threat: Threat, batch: Batch, best: Inputs, rng: np.random.Generator) -> Inputs:
    """For each row, either a new random change or `best` with one more edit."""
    tried, is_new = inputs.copy(best), np.ones(len(batch.goal), bool)
    if isinstance(threat, EditThreat) and len(rows := np.flatnonzero(rng.random(len(is_new)) < 0.5)):
        edited, made = threat.edits(inputs.take(batch.x, rows), inputs.take(best, rows), most=1, rng=rng)
        inputs.put(tried, rows[made], edited)
        is_new[rows[made]] = False
    if is_new.any():
        inputs.put(tried, is_new, threat.sample(inputs.take(batch.x, is_new), rng))
    return tried
