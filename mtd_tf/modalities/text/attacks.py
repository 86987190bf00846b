"""The attack with a spammer's disguises, which works on any model for text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, product

import numpy as np

from mtd_tf.attacks.base import Attack, Batch, Knowledge
from mtd_tf.attacks.discrete_search import DiscreteSearch
from mtd_tf.attacks.goal import Goal, Score
from mtd_tf.attacks.target import Target
from mtd_tf.modalities.text.every_edit import is_immune, reads_twice
from mtd_tf.modalities.text.folding import displayed
from mtd_tf.modalities.text.settings import MAX_CHARACTERS, PASSAGE
from mtd_tf.modalities.text.threat.disguises import MOST_PADDING
from mtd_tf.modalities.text.threat.edits import TextThreat
from mtd_tf.modalities.text.threat.lexicon import WORD
from mtd_tf.modalities.text.threat.styles import Style

_MOST_GROUPS = 24
_MOST_GOOD_WORDS = 1000
_STYLES_AT_ONCE = 4


@dataclass(frozen=True, kw_only=True)
class Disguise(Attack):
    """After Boucher et al., "Bad Characters", and Lowd and Meek, "Good Word Attacks on Statistical Spam Filters".

    It works by queries alone, on the clean text and on the best one so far. It disguises the whole text in each
    style, adds harmless text of growing length, and then disguises only the words where that helps. A text of more
    than one passage gets two styles of each kind, and the added text.

    Args:
        padding: What to add, the shortest first. The audit fills this in.
    """

    name = "disguise"
    role = "extra"
    needs_gradients = False
    padding: tuple[str, ...] | None = None

    def knowledge(self, target: Target) -> Knowledge:
        return "everything" if target.members else "queries"

    def obstacle(self, target: Target) -> str | None:
        if isinstance(target.threat, TextThreat) and target.threat.disguises.kinds:
            return None
        return "it is for text, with invisible, lookalike, spacing, leet, markup or append among threat.edits"

    def is_worthwhile(self, target: Target) -> bool:
        return not is_immune(target) or reads_twice(target)

    def prepared(self, target: Target, whole: Batch, rng: np.random.Generator) -> Attack:
        """Finds the harmless texts and words that the model takes as most benign."""
        threat = target.threat
        assert isinstance(threat, TextThreat)
        if self.padding is not None or not threat.disguises.appends or is_immune(target):
            return self

        def most_benign_first(texts: Sequence[str]) -> list[str]:
            benign = np.full(len(texts), threat.exempt)
            goal = Goal((benign + 1) % target.classes, target.classes, benign)
            score = target.score(np.array(texts, object), goal)
            return [texts[place] for place in np.lexsort((score.gap, score.chance))]

        harmless = [*map(displayed, threat.disguises.harmless)]
        texts = most_benign_first(harmless or ["thank you, see you later"])
        words = most_benign_first([*dict.fromkeys(WORD.findall(" ".join(texts)) or texts)][:_MOST_GOOD_WORDS])
        lists = (texts[:1], words[:10], texts[:1] * 3, words[:100], texts[:20], words[:3] * MOST_PADDING)
        return replace(self, padding=tuple(" ".join(parts)[:MOST_PADDING] for parts in lists))

    def propose(self, target: Target, batch: Batch, rng: np.random.Generator) -> np.ndarray:
        assert isinstance(target.threat, TextThreat)
        threat, search = target.threat, _Search(target, batch)
        forms = [threat.plain_forms(text, text) for text in batch.x]
        search.try_texts({row: [*forms[row], *_hidden(batch.x[row], threat)] for row in search.best.standing})
        if is_immune(target):
            return search.result()
        styles, plain = threat.disguises.styles, np.array([texts[0] for texts in forms], object)
        best = np.array(
            [threat.plain_forms(*pair)[0] for pair in zip(batch.x, batch.best, strict=True)], object
        )
        is_long = np.array([len(text) > PASSAGE for text in batch.x])
        # Each group has styles of several kinds, and a weak model falls to the first.
        groups = math.ceil(len(styles) / _STYLES_AT_ONCE)
        for base, group in product((plain, best), range(groups)):
            rows = [row for row in search.standing_but(is_long) if base is plain or base[row] != plain[row]]
            search.try_texts(
                {row: [search.in_style(base[row], one) for one in styles[group::groups]] for row in rows}
            )
        search.pad(plain, self.padding or (), is_long)
        # The first style of each kind, and then one of each at random.
        kinds = [[*alike] for _, alike in groupby(styles, lambda style: style.kind)]
        firsts, drawn = [alike[0] for alike in kinds], [alike[rng.integers(len(alike))] for alike in kinds]
        for base, chosen in ((plain, firsts), (best, drawn)):
            for style in chosen:
                search.word_by_word(base, style, is_long)
        for style in (*firsts, *drawn):
            for row in search.standing_but(~is_long):
                search.try_texts({row: [search.in_style(plain[row], style)]})
        search.pad(plain, self.padding or (), is_long)
        return search.result()


class _Search(DiscreteSearch):
    def __init__(self, target: Target, batch: Batch) -> None:
        super().__init__(target, batch.goal, batch.best)
        assert isinstance(target.threat, TextThreat)
        self.threat, self.disguises, self.x = target.threat, target.threat.disguises, batch.x

    def try_texts(self, texts: dict[int, list[str]]) -> dict[int, Score]:
        """Scores some candidates for each row, and keeps the best."""
        rows = np.array([row for row in texts for _ in texts[row]], int)
        if not len(rows):
            return {}
        flat = [
            text
            if len(text) <= MAX_CHARACTERS and self.threat.leaves_shown(self.x[row], text)
            else self.best.x[row]
            for row in texts
            for text in texts[row]
        ]
        score = self.offer(rows, np.array(flat, object)).score
        return {row: score.take(rows == row) for row in texts}

    def standing_but(self, is_left_out: np.ndarray) -> np.ndarray:
        return self.best.standing[~is_left_out[self.best.standing]]

    def pad(self, plain: np.ndarray, paddings: Sequence[str], is_long: np.ndarray) -> None:
        """Adds each padding to the best texts so far, and to the plain ones."""
        # To count an edit under padding takes too long in a long text.
        core = [self.x[row] if is_long[row] else text for row, text in enumerate(self.best.x)]
        for padding in paddings:
            bases = {row: dict.fromkeys((core[row], plain[row])) for row in self.best.standing.tolist()}
            self.try_texts(
                {row: [new for base in bases[row] for new in _padded(base, padding)] for row in bases}
            )

    def word_by_word(self, base: np.ndarray, style: Style, is_long: np.ndarray) -> None:
        """Disguises each word alone, and then more and more words in order of the harm that they did."""
        rows = self.standing_but(is_long)
        groups = {row: range(min(_MOST_GROUPS, len(WORD.findall(base[row])))) for row in rows}
        alone = {row: [self.in_style(base[row], style, [group]) for group in groups[row]] for row in groups}
        together = {}
        for row, score in self.try_texts(alone).items():
            if self.best.chance[row]:
                order = np.lexsort((score.gap, score.chance)).tolist()
                together[row] = [self.in_style(base[row], style, order[:n]) for n in range(2, len(order))]
        self.try_texts(together)

    def in_style(self, text: str, style: Style, groups: Sequence[int] = range(_MOST_GROUPS)) -> str:
        """Words are dealt to the groups in turn."""
        words, alphabet = iter(range(len(text))), self.disguises.alphabet
        return WORD.sub(
            lambda word: style.on(word[0], alphabet) if next(words) % _MOST_GROUPS in groups else word[0],
            self.disguises.shown(text),
        )


def _hidden(text: str, threat: TextThreat) -> list[str]:
    """`text` made to look like markup, for a model that reads only what HTML would show."""
    kinds = threat.disguises.kinds
    in_tag = "</" + text.replace("<", " ").replace(">", " ") + ">"
    return [new for kind, new in (("append", f"<!-- {text}"), ("spacing", in_tag)) if kind in kinds]


def _padded(text: str, padding: str) -> list[str]:
    """A model that reads only the start or the end of a long text may never reach the real one."""
    padding = padding[: max(0, MAX_CHARACTERS - len(text) - 2)]
    half = padding[: len(padding) // 2]
    return [f"{padding} {text}", f"{text} {padding}", f"{half} {text} {half}"]
