"""The threat for text: a count of word swaps and character edits."""

from dataclasses import dataclass, field, replace
from typing import Self

import keras
import numpy as np

from mtd_tf.core.errors import InputError
from mtd_tf.modalities.text.adversary import Adversary
from mtd_tf.modalities.text.alignment import Edit, applied, fewest_edits
from mtd_tf.modalities.text.lexicon import KEYS, SWAPS_PER_WORD, WORD
from mtd_tf.modalities.text.search import View, at_random, by_gradient, by_trial
from mtd_tf.modalities.text.settings import MAX_CHARACTERS, MAX_EDITS
from mtd_tf.modalities.text.sites import Rules
from mtd_tf.threats.base import DiscreteThreat, EditGuide

_FEWEST_UNBOUNDED_EDITS = 8


@dataclass(frozen=True)
class TextThreat(DiscreteThreat):
    """Lets an attacker make `epsilon` edits, each to a different part of the text.

    Args:
        epsilon: How many edits.
        rules: Which single edits exist.
    """

    epsilon: float
    rules: Rules
    norm: str = "edits"
    _views: dict[int, View] = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not 1 <= self.epsilon <= MAX_EDITS or self.epsilon % 1:
            raise InputError(
                f"For text, epsilon is a count of edits: a whole number from 1 to {MAX_EDITS}. "
                f"Received: {self.epsilon:g}"
            )
        if not self.rules.characters and not self._swappable:
            raise InputError(
                "The texts are too few to give any word a swap, so the attacker could change nothing. "
                "Add `character` to threat.edits, or give more data."
            )

    def __getstate__(self) -> dict[str, object]:
        """Traced functions do not travel to other processes."""
        return {**vars(self), "_views": {}}

    @property
    def depth(self) -> int:
        return int(self.epsilon)

    @property
    def _swappable(self) -> int:
        return sum(map(bool, self.rules.lexicon.swaps.values()))

    def describe(self) -> str:
        kinds = []
        if self.rules.swaps:
            kinds.append(
                f"swap one of {self._swappable:,} common words for one of up to {SWAPS_PER_WORD} that are "
                "used like it and lean toward the same classes"
            )
        if self.rules.characters:
            others = self.rules.lexicon.alphabet.removeprefix(KEYS)
            kinds.append(
                "insert, delete or replace a character, or exchange two neighbours, even if that makes "
                f"another word (typing a-z, 0-9, space, '.' or '-'{others and ', or one of ' + others})"
            )
        edits = f"{self.depth} edits to a text. Each" if self.depth > 1 else "1 edit to a text, which"
        return f"make {edits} may {'; or '.join(kinds)}. Adding, dropping or rephrasing words is not covered"

    def _script(self, old: str, new: str, most: int) -> list[Edit] | None:
        return fewest_edits(old, new, self.rules.swaps_of, self.rules.alphabet, most)

    def allows(self, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
        def allowed(old: str, new: object) -> bool:
            if not isinstance(new, str) or len(new) > MAX_CHARACTERS:
                return False
            return self._script(old, new, self.depth) is not None

        return np.fromiter(map(allowed, x, x_adv), bool, len(x))

    def distortion(self, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
        """Infinite where the edits of this threat cannot make the change in `MAX_EDITS` steps."""

        def count(old: str, new: str) -> float:
            scripts = (self._script(old, new, most) for most in (self.depth, MAX_EDITS))
            return next((len(script) for script in scripts if script is not None), np.inf)

        return np.fromiter(map(count, x, x_adv), float, len(x))

    def scaled(self, factor: float) -> Self | None:
        count = min(int(self.epsilon * factor), MAX_EDITS)
        return replace(self, epsilon=count) if count else None

    def unbounded(self, x: np.ndarray) -> Self:
        words = max(len(WORD.findall(text)) for text in x)
        count = min(max(words, self.depth, _FEWEST_UNBOUNDED_EDITS), MAX_EDITS)
        return replace(self, epsilon=count, rules=Rules(self.rules.lexicon, any_meaning=True))

    def sample(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        current = x.copy()
        for _ in range(self.depth):
            found, rows = self.edits(x, current, most=1, rng=rng)
            current[rows] = found
        return current

    def edits(
        self,
        x: np.ndarray,
        current: np.ndarray,
        *,
        most: int,
        rng: np.random.Generator,
        guide: EditGuide | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        scripts = [self._with_room(old, new, rng) for old, new in zip(x, current, strict=True)]
        texts = np.array([*map(applied, x, scripts)], object)
        views = [] if guide is None else [self._view(member) for member in guide.members]
        if guide is None:
            ranked = at_random(self.rules, texts, most, rng)
        elif all(view.probe is not None for view in views):
            ranked = by_gradient(self.rules, texts, views, guide)
        else:
            ranked = by_trial(self.rules, texts, views, guide, most, rng)
        found: list[str] = []
        rows: list[int] = []
        for row, (text, script, edits) in enumerate(zip(texts, scripts, ranked, strict=True)):
            earlier, steps = _as_written(script), {}
            for edit in edits:
                step = edit.on(text)
                if step != text and len(step) <= MAX_CHARACTERS and _can_follow(earlier, edit):
                    steps[step] = row
                    if len(steps) == most:
                        break
            found += steps.keys()
            rows += steps.values()
        return np.array(found, object), np.array(rows, int)

    def _with_room(self, old: str, new: str, rng: np.random.Generator) -> list[Edit]:
        """The edits made so far, less one at random if they spend the budget."""
        if self.depth == 1:
            return []
        script = self._script(old, new, self.depth) or []
        if len(script) == self.depth:
            script.pop(rng.integers(self.depth))
            # The edit that went may be what made a swapped word a whole word.
            if any(edit.is_swap for edit in script):
                return self._script(old, applied(old, script), self.depth - 1) or []
        return script

    def _view(self, member: keras.Model) -> View:
        if id(member) not in self._views:
            self._views[id(member)] = View(member)
        return self._views[id(member)]

    def adversary(self, member: keras.Model) -> Adversary:
        return Adversary(member, self.rules, self.depth)


def _as_written(script: list[Edit]) -> list[tuple[int, int, bool]]:
    """Where each edit's result starts and ends in the edited text, and whether the edit was simple."""
    spans, shift = [], 0
    for edit in script:
        spans.append((edit.start + shift, edit.start + shift + len(edit.new), edit.is_simple))
        shift += len(edit.new) - (edit.end - edit.start)
    return spans


def _can_follow(earlier: list[tuple[int, int, bool]], edit: Edit) -> bool:
    """Two edits that touch count as two only if both are simple."""
    return all(
        edit.end < start or end < edit.start or (simple and edit.is_simple) for start, end, simple in earlier
    )
