"""TF-IDF, the model that texts would usually get, and what the defense costs against it without attack."""

from typing import Any

import numpy as np
from scipy.special import softmax
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import Pipeline, make_pipeline, make_union
from sklearn.svm import LinearSVC

from mtd_tf.attacks.base import Stage
from mtd_tf.attacks.query.local_search import LocalSearch
from mtd_tf.measuring.section import Audit, Baseline, ReportSection
from mtd_tf.modalities.text.attacks import Disguise
from mtd_tf.modalities.text.threat.edits import TextThreat
from mtd_tf.reports.blocks import percent

TFIDF = "TF-IDF"
_MOST_CHARACTERS, _LONG_TEXT = 12_000_000, 500
_COSTLY_SHARE, _COSTLY_COUNT = 0.03, 6
# A token is a word or any other character but a space; each Chinese, kana or Thai character stands alone.
_TOKEN = r"[^\W\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]+|\S"


def tfidf_pipeline(mean_length: float) -> Pipeline:
    """A linear SVM on tokens and their pairs and, in short texts, on characters, which cost far more to read."""
    readers = [TfidfVectorizer(token_pattern=_TOKEN, ngram_range=(1, 2), sublinear_tf=True)]
    if mean_length < _LONG_TEXT:
        readers.append(TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True))
    return make_pipeline(make_union(*readers), LinearSVC(C=0.5, random_state=0))


def tfidf_baselines(audit: Audit[Any]) -> list[Baseline]:
    task, classes = audit.task, len(audit.task.classes)
    if not isinstance(task.threat, TextThreat) or task.train is None:
        return []
    length = max(1, sum(map(len, np.ravel(task.train.x))) / len(task.train))
    train = (task.train.sample_evenly if task.settings.balanced else task.train.sample)(
        int(_MOST_CHARACTERS / length)
    )
    if len(np.unique(train.y)) < 2 or not any(text.strip() for text in np.ravel(train.x)):
        return []
    model = tfidf_pipeline(length).fit(np.ravel(train.x), train.y)

    def chances(x: Any) -> np.ndarray:
        scores = model.decision_function(np.ravel(x))
        scores = np.column_stack([0 * scores, scores]) if scores.ndim == 1 else scores
        return softmax(scores, axis=1) @ np.eye(classes)[model.classes_]

    edits = (
        [Stage(LocalSearch(steps=audit.effort.queries), audit.effort.patience)] if task.threat.epsilon else []
    )
    return [Baseline(TFIDF, chances, [Stage(Disguise()), *edits])]


class CleanCost(ReportSection):
    """Leads the summary where a hardened pool does much worse on clean texts than TF-IDF or its undefended twin."""

    name = "clean_cost"
    place = 51  # After the comparisons, which it reads.

    def measure(self, audit: Audit[Any]) -> dict[str, Any] | None:
        task, rows = audit.task, audit.figures.get("comparisons", [])
        if task.method in (None, "plain") or not rows:
            return None
        clean = {row.name: figure for row in rows if (figure := _clean_figure(row)) is not None}
        rivals = {name: clean[name] for name in (TFIDF, task.undefended_name) if name in clean}
        if not rivals or (ours := clean.get(rows[-1].name)) is None:
            return None
        best = max(rivals, key=rivals.__getitem__)
        is_detector = rows[-1].detection is not None
        counted = (audit.board.goal.y != audit.benign).sum()
        if (cost := rivals[best] - ours) < max(_COSTLY_SHARE, _COSTLY_COUNT / counted):
            return None
        # The twin reads what the pool reads, so whatever it has more is lost in training.
        is_training = rivals.get(task.undefended_name, ours) - ours > cost / 2
        return {
            "figure": "detection" if is_detector else "accuracy",
            "pool": ours,
            "other": rivals[best],
            "other_name": best,
            "advice": _advice(task.threat, is_training=is_training),
        }

    def headline(self, report: Any) -> list[str]:
        if not (found := report.sections.get(self.name)):
            return []
        other = TFIDF if found["other_name"] == TFIDF else f"the {found['other_name']}"
        equal = " at equal false alarms" if found["figure"] == "detection" else ""
        return [
            f"Without attack the defense costs {100 * (found['other'] - found['pool']):.1f} points of "
            f"{found['figure']}: {percent(found['pool'])}, where {other} has {percent(found['other'])}{equal}. "
            f"{found['advice']}"
        ]


def _clean_figure(row: Any) -> float | None:
    """Detectors can be compared only at equal false alarms."""
    if row.detection is None:
        return row.clean_accuracy
    return row.detection["clean_detection_rate"] if row.detection["equal_false_alarms"] else None


def _advice(threat: TextThreat, *, is_training: bool) -> str:
    if (
        threat.disguises.appends
    ):  # The twin scores the whole text, so no clean_weight would bring the pool to it.
        return (
            "Keep your present filter beside the pool, and flag what either flags. If attackers cannot pad their "
            "texts, take `append` out of threat.edits and train again."
        )
    if is_training:
        return "To give up some robustness for it, raise training.clean_weight and train again."
    return "If attackers cannot change spacing, take `spacing` out of threat.edits, set text.spaces and train again."
