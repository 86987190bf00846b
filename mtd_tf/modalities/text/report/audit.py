"""What text adds to an audit: its sections, its baseline, and an exact worst case where it can be had."""

import difflib
from typing import Any

import numpy as np

from mtd_tf.attacks.base import Effort
from mtd_tf.measuring.exhaustive import exhaust, searches_for
from mtd_tf.measuring.result import Result
from mtd_tf.measuring.scoreboard import Scoreboard
from mtd_tf.measuring.section import Audit, Baseline, ModalityAudit
from mtd_tf.modalities.text.ngrams.member import linears_of
from mtd_tf.modalities.text.report.baseline import CleanCost, tfidf_baselines
from mtd_tf.modalities.text.report.by_edit import ByEdit, has_had_every_edit
from mtd_tf.modalities.text.report.by_length import ByLength
from mtd_tf.modalities.text.threat.edits import TextThreat
from mtd_tf.reports.blocks import Block, EditedText

_TRIES_PER_QUERY = 2500
"""Times the effort's queries: how many texts the members may read together in a search of every edit."""
_LONGEST_RUN = 600
_MOST_COMPARED = 4000


class TextAudit(ModalityAudit):
    sections = (CleanCost, ByEdit, ByLength)

    def make_exact(self, board: Scoreboard, effort: Effort, *, may_search: bool = True) -> bool:
        """Members that read n-grams are covered by the attacks. Others are sent every edit, if that is affordable."""
        target = board.target
        if not isinstance(target.threat, TextThreat) or not target.members:
            return False
        if not has_had_every_edit(board):
            is_random = any(member.is_random for member in target.members)
            if not may_search or target.depends_on_batch or is_random:
                return False
            # Only markup stands between such members and their tables, and mail is too long to send every edit of.
            if target.threat.disguises.limits_markup and linears_of([one.model for one in target.members]):
                return False
            searches = searches_for(board, None, _TRIES_PER_QUERY * effort.queries / target.n)
            if len(searches) < len(board.best.standing) or not exhaust(board, searches):
                return False
        board.declare_exact()
        return True

    def baselines(self, audit: Audit[Any]) -> list[Baseline]:
        return tfidf_baselines(audit)

    def example(self, report: Result, clean: Any, attacked: Any) -> Block:
        return EditedText(_marked_words(*(str(np.ravel(text)[0]) for text in (clean, attacked))))


def _marked_words(before: str, after: str) -> list[tuple[str, str]]:
    """Runs of words, each marked "same", "del" or "ins"."""
    old, new = before.split(), after.split()
    # Comparing takes time that grows with the square of the length, so only the first changes are shown.
    first = next((at for at, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), 0)
    same = max(0, first - _MOST_COMPARED // 4)
    is_cut = max(len(old), len(new)) > same + _MOST_COMPARED
    old, new = old[same : same + _MOST_COMPARED], new[same : same + _MOST_COMPARED]
    runs = [("same", "…")] if same else []
    for kind, i, i_end, j, j_end in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if kind == "equal":
            runs.append(("same", " ".join(old[i:i_end])))
        else:
            runs += [("del", " ".join(old[i:i_end])), ("ins", " ".join(new[j:j_end]))]
    if is_cut:
        # A difference after the last match comes from the cut.
        if len(runs) > 3 and runs[-1][0] != "same":
            del runs[-2:]
        runs.append(("same", "…"))
    # Appended text may be very long, and an invisible character would not show.
    shown = ((kind, words if kind == "same" else _visible(words)) for kind, words in runs if words)
    return [(kind, f"{run[:_LONGEST_RUN]}…" if len(run) > _LONGEST_RUN else run) for kind, run in shown]


def _visible(words: str) -> str:
    return "".join(character if character.isprintable() else "·" for character in words)
