"""The model as a detector: its rates at the threshold that it serves, and at all the others."""

from dataclasses import replace

import numpy as np
from scipy.special import logsumexp
from sklearn.metrics import average_precision_score, roc_auc_score

from mtd_tf.attacks.hard_goals import Furthest
from mtd_tf.attacks.target import Target
from mtd_tf.auditing import metrics, plans
from mtd_tf.auditing.checks import attacked
from mtd_tf.auditing.figures import is_costly
from mtd_tf.auditing.plans import Effort, Stage
from mtd_tf.auditing.scoreboard import Scoreboard
from mtd_tf.auditing.sections import Detection
from mtd_tf.auditing.task import AuditTask
from mtd_tf.data.labels import class_number
from mtd_tf.defense.calibration import Threshold
from mtd_tf.defense.classifiers import is_pool

_POINTS = 30


def benign_class(task: AuditTask) -> int | None:
    """The class that the settings name, or else the one that a pool's threshold is for."""
    if task.settings.benign is not None:
        return class_number(task.settings.benign, task.classes)
    return task.model.readings[0].benign if is_pool(task.model) else None


def pushed(board: Scoreboard, evading: Scoreboard, effort: Effort) -> Scoreboard:
    """An attack stops once an input passes as benign, and a stricter threshold would catch it again. For the other
    thresholds, these attacks go on. Whatever they find counts on both boards."""
    target, goal = evading.target, evading.goal
    side = Scoreboard(target, evading.x, Furthest(goal.y, goal.classes, goal.wanted), evading.rng)
    side.submit_all(evading.best.x)
    has_threshold = target.members[0].reading.benign is not None
    plan = plans.long_attacks if has_threshold else plans.short_attacks
    attacked(side, [Stage(stage.attack) for stage in plan(target, replace(effort, trusts_gradients=False))])
    evading.submit_all(side.best.x)
    board.submit_all(side.best.x, np.flatnonzero(np.isin(board.goal.y, goal.y)))
    return side


def detection_figures(
    task: AuditTask, board: Scoreboard, evading: Scoreboard | None, furthest: Scoreboard | None = None
) -> Detection | None:
    """`evading` and `furthest` hold the attacks that aimed at the benign class, if any ran."""
    benign, target = benign_class(task), board.target
    if benign is None or (board.goal.y == benign).all():
        return None

    def alarm(labels: np.ndarray) -> np.ndarray:
        return 1 - target.rule.chance(labels, np.full(len(labels), benign))

    is_benign, worst = board.goal.y == benign, alarm(board.labels)
    detected = worst[~is_benign] if evading is None else np.minimum(worst[~is_benign], evading.best.chance)
    labels, logits = (board.clean.labels, None) if is_costly(board) else target.run_all(task.test.x)
    may_attack = is_benign.any() and target.threat.exempt != benign
    is_harmless = is_benign if logits is None else task.test.y == benign
    found: Detection = {
        "benign": task.classes[benign],
        "clean_detection_rate": float(alarm(board.clean.labels)[~is_benign].mean()),
        "detection_rate": float(detected.mean()),
        "resend": metrics.resend(detected),
        "false_alarm_rate": float(alarm(labels[is_harmless]).mean()) if is_harmless.any() else None,
        "attacked_false_alarm_rate": float(worst[is_benign].mean()) if may_attack else None,
        "auc": None,
        "average_precision": None,
        "curve": None,
    }
    if logits is None or not target.has_scores or not is_harmless.any():
        return found
    scores = _alarm_scores(target, logits, benign)
    found["auc"] = float(roc_auc_score(~is_harmless, scores))
    found["average_precision"] = float(average_precision_score(~is_harmless, scores))
    if evading is not None and furthest is not None:
        tried = [target.run_all(x)[1] for x in (evading.x, evading.best.x, furthest.best.x)]
        found["curve"] = _curve(Threshold(logits[:, is_harmless], benign, target.rule), tried)
    return found


def _alarm_scores(target: Target, logits: np.ndarray, benign: int) -> np.ndarray:
    """The log-odds of the score that `predict` gives, from one draw for each row."""
    rule, scales = target.rule, np.array([member.scale for member in target.members] or [1.0])
    pooled = rule.pooled_at_random(logits / scales[:, None, None], np.random.default_rng(0))
    pooled = pooled if np.isnan(rule.slope) else rule.slope * pooled + np.array(rule.biases)
    return logsumexp(np.delete(pooled, benign, axis=1), axis=1) - pooled[:, benign]


def _curve(threshold: Threshold, tried: list[np.ndarray]) -> list[dict[str, float]]:
    """`tried` holds the logits of the harmful inputs: first clean, then under each attack."""
    points = []
    for alarms in np.unique(np.geomspace(1, threshold.rows, _POINTS).round().astype(int) - 1):
        caught = np.stack([threshold.alarm_rate(logits, alarms) for logits in tried])
        rates = {"clean": float(caught[0].mean()), "attacked": float(caught.min(axis=0).mean())}
        points.append({"false_alarm_rate": threshold.false_alarms(alarms), **rates})
    return points
