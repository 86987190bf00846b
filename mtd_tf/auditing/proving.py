"""The proofs of one audit: which inputs need no attack, and the floor that the report gives."""

from dataclasses import replace

import numpy as np

from mtd_tf.attacks.target import Target
from mtd_tf.auditing.task import AuditTask
from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.defense.vote_rule import leads
from mtd_tf.measuring import metrics
from mtd_tf.measuring.result import FeatureRadius, ProofFigures
from mtd_tf.measuring.scoreboard import Scoreboard
from mtd_tf.measuring.section import Audit
from mtd_tf.proofs.provers import PROOF_EFFORTS, PoolProver, Proof, unsteady
from mtd_tf.threats.base import NoProof, Threat
from mtd_tf.threats.box import BoxThreat


class Proofs:
    """Proves what it can of a board's inputs, and settles the board with that."""

    def __init__(self, board: Scoreboard, *, is_wanted: bool = True) -> None:
        self._board, target = board, board.target
        models = [member.model for member in target.members]
        self._prover = PoolProver(models, [member.reading for member in target.members])
        self.obstacle = _obstacle(target) if is_wanted else "only the worst case was asked for"
        self._has_tried = self.obstacle is None
        if self._has_tried:
            self._logits = _unscaled_logits(target, board.x)
            proof = self._prove(target.threat, np.arange(len(board.goal)))
            self.obstacle = next(iter(self._prover.obstacles.values()), None)
            if proof.reached < target.n or self._prover.has_bounds:
                board.settle(proof)

    @property
    def _proof(self) -> Proof | None:
        """A search of trees adds to it, also for a model that can otherwise only be queried."""
        return self._board.proof

    def _prove(self, threat: Threat, rows: np.ndarray) -> Proof:
        board = self._board
        x, y = inputs.take(board.x, rows), board.goal.y[rows]
        return self._prover.prove(threat, x, y, self._logits[:, rows], board.target.rule)

    def tighten(self, audit: Audit[AuditTask]) -> None:
        """After the attacks, spends the costly bounds on the inputs that are neither broken nor proved."""
        board, target, proof = self._board, self._board.target, self._proof
        is_open = board.best.chance > board.floor
        if (
            not self._has_tried
            or proof is None
            or proof.reached < target.n
            or audit.is_exact
            or not is_open.any()
        ):
            return
        left = leads(_unscaled_logits(target, board.best.x))[:, np.arange(len(proof.y)), proof.y].T
        effort = PROOF_EFFORTS[audit.task.settings.effort]
        left = np.where(is_open[:, None], left, 0)
        board.settle(self._prover.tighten(proof, target.threat, board.x, left, target.rule, effort))
        self.obstacle = next(iter(self._prover.obstacles.values()), None)

    def settle(self, side: Scoreboard, rows: np.ndarray) -> None:
        """Gives a floor to a board of some of the rows, under another budget. All of its inputs stay open."""
        if not self._has_tried or self._proof is None:
            return
        proof = self._prove(side.target.threat, rows)
        if side.target.threat.epsilon <= self._board.target.threat.epsilon:
            proof = replace(proof, held=proof.held | self._proof.held[rows])
            if self._board.has_searched_trees:
                proof = replace(proof, together=np.asarray(self._proof.together)[rows])
        side.settle(proof, spot_checks=len(rows))

    def floors(self, audit: Audit[AuditTask]) -> np.ndarray | None:
        """Gives each input's proved chance of a right answer, or `None` if `obstacle` prevents any proof."""
        if audit.is_exact:
            return audit.board.best.chance
        return None if self._proof is None else audit.board.floor

    def figures(self, audit: Audit[AuditTask], floors: np.ndarray) -> ProofFigures:
        board = audit.board
        is_split = self._proof is not None and self._proof.reached < board.target.n
        obstacle = self.obstacle
        if board.has_searched_trees:
            trees = board.target.trees(board.x) if self._prover.obstacles else {}
            obstacle = next(
                (why for place, why in self._prover.obstacles.items() if place not in trees), None
            )
        is_masked = board.target.has_masks
        needs_advice = not (audit.is_exact or is_split or is_masked or obstacle or board.has_searched_trees)
        method = "masks" if is_masked else "split" if is_split else "bounds"
        return {
            "method": "exhaustive" if audit.is_exact else method,
            "resend": metrics.resend(floors[board.counted]),
            "spot_checked": board.spot_checked,
            "unbounded_members": None if audit.is_exact else obstacle,
            "advice": _advice(board.target, audit.task) if needs_advice else None,
            "features": _feature_radius(board.target, audit.task) if is_split else None,
        }


def _unscaled_logits(target: Target, x: Inputs) -> np.ndarray:
    """The logits that the members vote with, without the attacker's scaling."""
    return target.run_all(x)[1] / np.array([member.scale for member in target.members])[:, None, None]


def _obstacle(target: Target) -> str | None:
    if not target.members:
        return "the model can only be queried"
    if any(member.is_random for member in target.members):
        return "a member is random itself"
    return "the model's answer depends on the rest of its batch" if target.depends_on_batch else None


def _advice(target: Target, task: AuditTask) -> str | None:
    """How to train for a proof, unless that would be refused or was done already."""
    threat, is_run = target.threat, task.method is not None
    if threat.norm == "l0":
        return "For a pool that can be proved, train with pool.split: features."
    if threat.norm == "l2" or task.method == "interval":
        return None
    try:
        for member in target.members:
            target.continuous.interval_space(member.model)
    except NoProof:
        return None
    if is_run or not isinstance(threat, BoxThreat):
        return "For a pool that can be proved, train with training.method: interval."
    return 'For a network that can be proved, fit mtd_tf.Hardened(network, epsilon=..., method="interval").'


def _feature_radius(target: Target, task: AuditTask) -> FeatureRadius:
    """On all test inputs that may change, for any number of changed features."""
    test = task.test.take(task.threat.attackers(task.test.y))
    members, rule, y = [member.model for member in target.members], target.rule, test.y
    logits = _unscaled_logits(target, test.x)
    shaky = unsteady(logits, y, rule)
    curve = [{"features": 0, "accuracy": float(rule.guaranteed_chance(logits, y, shaky).mean())}]
    while len(curve) <= target.n // 2:
        changed = shaky + task.threat.members_reached(members, len(curve))
        accuracy = float(rule.guaranteed_chance(logits, y, changed).mean())
        curve.append({"features": len(curve), "accuracy": accuracy})
    median = max((int(point["features"]) for point in curve if point["accuracy"] >= 0.5), default=None)
    return {"samples": len(y), "curve": curve, "median": median}
