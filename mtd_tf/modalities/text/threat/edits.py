"""The threat for text: a count of word swaps and character edits, and any number of disguises on top."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Self

import keras
import numpy as np

from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.defense.classifiers import members_of
from mtd_tf.modalities.text.folding import shows_as_written
from mtd_tf.modalities.text.markup import may_hold_markup, rendered
from mtd_tf.modalities.text.ngrams.member import linears_of, ngram_scores
from mtd_tf.modalities.text.settings import MAX_CHARACTERS, MAX_EDITS, PASSAGE
from mtd_tf.modalities.text.threat import ordering
from mtd_tf.modalities.text.threat.disguises import Disguises
from mtd_tf.modalities.text.threat.lexicon import KEYS, LONGEST_WORD, SWAPS_PER_WORD, WORD
from mtd_tf.modalities.text.threat.ordering import Adversary, NgramAdversary, View
from mtd_tf.modalities.text.threat.sites import Edit, Rules, applied, fewest_edits, openings
from mtd_tf.threats.base import Changes, Cuts, DiscreteThreat, EditGuide

_FEWEST_UNBOUNDED_EDITS = 8
_CHARACTERS_AT_ONCE = 200_000


@dataclass(frozen=True)
class TextThreat(DiscreteThreat):
    """Lets an attacker make `epsilon` edits, each to a different part of the text.

    Args:
        epsilon: How many edits.
        rules: Which single edits exist.
        disguises: What may then be done to the edited text, at no cost.
        exempt: The benign class, where text may be appended.
        places: How widely hardening searches; see `TextSettings.places`.
    """

    epsilon: float
    rules: Rules
    disguises: Disguises = field(default_factory=Disguises)
    exempt: int | None = None
    places: int | None = None
    norm: str = "edits"
    _views: dict[int, View] = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not 0 <= self.epsilon <= MAX_EDITS or self.epsilon % 1:
            raise InputError(
                f"For text, epsilon is a count of edits: a whole number from 0 to {MAX_EDITS}. "
                f"Received: {self.epsilon:g}"
            )
        if self.kinds:
            return
        if not self.epsilon:
            raise InputError(
                "With an epsilon of 0 the attacker could change nothing. Raise it, or add `invisible`, "
                "`lookalike` or `spacing` to threat.edits."
            )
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

    @property
    def kinds(self) -> list[str]:
        """The kinds of edit with which the attacker can change something."""
        counted = {"swap": self.rules.swaps and self._swappable, "character": self.rules.characters}
        return [*(kind for kind, is_on in counted.items() if is_on and self.depth), *self.disguises.kinds]

    def only(self, kind: str) -> Self:
        """The threat of one of `kinds` alone."""
        if kind in self.disguises.kinds:
            return replace(self, epsilon=0, disguises=self.disguises.only(kind))
        rules = replace(self.rules, swaps=kind == "swap", characters=kind == "character")
        return replace(self, rules=rules, disguises=self.disguises.only())

    def as_stored_in(self, model: keras.Model) -> Self:
        """Members that agree on an alphabet face that one, whichever Unicode this Python knows."""
        layers = map(ngram_scores, members_of(model))
        stored = {"" if layer is None else layer.index.alphabet for layer in layers}
        alphabet = stored.pop() if len(stored) == 1 else ""
        return replace(self, disguises=replace(self.disguises, stored_alphabet=alphabet))

    def describe(self) -> str:
        parts = filter(None, [self._counted_edits() if self.depth else "", self.disguises.describe()])
        exempt = "" if self.exempt is None else " Benign texts are not attacked at all."
        allowed = ". On top of that they may ".join(parts)
        return f"{allowed}.{self.disguises.limits()}{exempt} {self._not_covered()}"

    def in_brief(self) -> str:
        kinds = ["a listed word swap"] * bool(self.rules.swaps) + ["a typo"] * bool(self.rules.characters)
        parts = []
        if self.depth:
            parts.append(f"make {self.depth} edit{'s' * (self.depth > 1)} to a text ({' or '.join(kinds)})")
        if self.disguises.kinds:
            parts.append(f"disguise a text by {self.disguises.in_brief()}")
        return f"{', and '.join(parts)}. {self._not_covered()}"

    def _not_covered(self) -> str:
        words = "Dropping" if self.disguises.appends else "Adding, dropping"
        spacing = (
            "" if "spacing" in self.disguises.kinds else ", nor is changing spaces and punctuation at will"
        )
        return f"{words} or rephrasing words is not covered{spacing}"

    def _counted_edits(self) -> str:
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
        return f"make {edits} may {'; or '.join(kinds)}"

    def _script(self, old: str, new: str, most: int) -> list[Edit] | None:
        return fewest_edits(old, new, self.rules.swaps_of, self.rules.alphabet, most)

    # An audit offers the same texts to one scoreboard after another.
    @lru_cache(maxsize=512)  # noqa: B019
    def _count(self, old: str, new: str) -> int | None:
        """The edits that `new` takes, or `None` if the budget is too small."""
        if len(old) > PASSAGE and self.disguises.fewest_edits(old, new, self.rules, 0) == 0:
            return 0
        if not self.disguises.counts_as_written(old, new):
            return self.disguises.fewest_edits(old, new, self.rules, self.depth)
        script = self._script(old, new, self.depth)
        if not self.disguises.kinds:
            return None if script is None else len(script)
        most = self.depth if script is None else len(script) - 1
        fewer = self.disguises.fewest_edits(old, new, self.rules, most)
        return len(script) if fewer is None and script is not None else fewer

    def allows(self, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
        def allowed(old: str, new: object) -> bool:
            return isinstance(new, str) and len(new) <= MAX_CHARACTERS and self._count(old, new) is not None

        return np.fromiter(map(allowed, x, x_adv), bool, len(x))

    def leaves_shown(self, old: str, new: str) -> bool:
        """For a text that was made by allowed steps: whether they have not hidden any of `old` in markup."""
        is_plain = rendered(new) == new and rendered(old) == old and shows_as_written(old)
        return is_plain or not self.disguises.limits_markup or self._count(old, new) is not None

    def plain_forms(self, old: str, new: str) -> list[str]:
        """The readings of `new` that are allowed changes of `old`, written so that HTML hides nothing of them."""
        forms = map(self.disguises.without_markup, self.disguises.readings(new))
        return [form for form in forms if self.leaves_shown(old, form)] or [new]

    def distortion(self, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
        """Infinite where the edits of this threat cannot make the change in `MAX_EDITS` steps."""

        def count(old: str, new: str) -> float:
            if (within := self._count(old, new)) is not None:
                return within
            script = self._script(old, new, MAX_EDITS)
            return np.inf if script is None else len(script)

        return np.fromiter(map(count, x, x_adv), float, len(x))

    def scaled(self, factor: float) -> Self | None:
        count = min(int(self.epsilon * factor), MAX_EDITS)
        return replace(self, epsilon=count) if count or not self.depth else None

    def unbounded(self, x: np.ndarray) -> Self:
        words = max(len(WORD.findall(text)) for text in x)
        count = min(max(words, self.depth, _FEWEST_UNBOUNDED_EDITS), MAX_EDITS)
        rules = Rules(self.rules.lexicon, any_meaning=True)
        return replace(self, epsilon=count, rules=rules, disguises=Disguises())

    def within_reach(self, x: np.ndarray) -> np.ndarray:
        return np.array([len(text) <= PASSAGE for text in x], bool)

    def sample(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        current = x.copy()
        for _ in range(self.depth):
            found, rows = self.edits(x, current, most=1, rng=rng)
            current[rows] = found
        if self.disguises.kinds:
            # A disguise may hide the edit too, so half go without.
            rows = np.flatnonzero(rng.random(len(x)) < (0.5 if self.depth else 1))
            # To count the edits under a disguise takes too long in a long text, so that gets the disguise alone.
            bases = [x[row] if len(x[row]) > PASSAGE else current[row] for row in rows]
            for row, base in zip(rows, bases, strict=True):
                if self.leaves_shown(x[row], new := self.disguises.at_random(base, rng)):
                    current[row] = new
        return current

    def every_change(self, row: np.ndarray, cuts: Cuts | None = None) -> Changes | None:
        if self.depth != 1 or self.disguises.kinds:
            return None

        def listed(text: str) -> Iterator[np.ndarray]:
            edits = self.rules.every_edit(text)
            for batch in inputs.batches(len(edits), 1 + _CHARACTERS_AT_ONCE // (1 + len(text))):
                yield np.array([*dict.fromkeys(edit.on(text) for edit in edits[batch])], object)

        always_fits = len(row[0]) + LONGEST_WORD <= MAX_CHARACTERS
        always_fits &= not (self.disguises.limits_markup and may_hold_markup(row[0]))
        return Changes(self.rules.estimated_edits(row[0]), listed(row[0]), always_fits)

    def edits(
        self,
        x: np.ndarray,
        current: np.ndarray,
        *,
        most: int,
        rng: np.random.Generator,
        guide: EditGuide | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        if not self.depth:
            return x[:0], np.zeros(0, int)
        scripts = [self._with_room(old, new, rng) for old, new in zip(x, current, strict=True)]
        texts = np.array([*map(applied, x, scripts)], object)
        ranked = self._ranked(openings(texts), most, rng, guide)
        found: list[str] = []
        rows: list[int] = []
        for row, (text, script, edits) in enumerate(zip(texts, scripts, ranked, strict=True)):
            earlier, steps = _as_written(script), {}
            # A long text gets fewer candidates, so that they take no more room than those of a passage.
            room = max(1, most * PASSAGE // max(PASSAGE, len(text)))
            for edit in edits:
                step = edit.on(text)
                if step != text and len(step) <= MAX_CHARACTERS and _can_follow(earlier, edit):
                    if self.disguises.counts_as_written(x[row], step) or self.leaves_shown(x[row], step):
                        steps[step] = row
                    if len(steps) == room:
                        break
            found += steps.keys()
            rows += steps.values()
        return np.array(found, object), np.array(rows, int)

    def _ranked(
        self, texts: np.ndarray, most: int, rng: np.random.Generator, guide: EditGuide | None
    ) -> ordering.Rankings:
        if guide is None:
            return ordering.at_random(self.rules, texts, most, rng)
        if linears := linears_of(guide.members):
            return ordering.by_table(self.rules, texts, linears, guide, most)
        views = [self._view(member) for member in guide.members]
        if all(view.probe is not None for view in views):
            return ordering.by_gradient(self.rules, texts, views, guide)
        return ordering.by_trial(self.rules, texts, views, guide, most, rng)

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

    def adversary(self, member: keras.Model) -> Adversary | NgramAdversary:
        if linears_of([member]):
            return NgramAdversary(member, self, self.rules, self.places)
        return Adversary(member, self, self.rules)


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
