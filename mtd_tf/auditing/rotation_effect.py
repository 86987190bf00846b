"""What replacing a pool costs an attacker who had mastered the old one."""

import numpy as np

from mtd_tf.attacks.gradient.pgd import PGD
from mtd_tf.attacks.query.edits import EditSearch
from mtd_tf.auditing.attacking import open_board
from mtd_tf.auditing.report import Report
from mtd_tf.auditing.task import AuditTask
from mtd_tf.measuring.scoreboard import Scoreboard


def rotation_effect(old: AuditTask, old_report: Report, new: AuditTask) -> dict[str, float | None]:
    """The new pool's accuracy on inputs crafted against the old one, and the share of their effect that is lost.

    An audit stops at an input that just fools the pool, and such inputs transfer poorly. So an attack that goes
    on past that point also runs on the old pool, and for each input the worse of the two counts.
    """
    before, after = open_board(old), open_board(new)
    every_member = Scoreboard(before.target.voting(1), before.x, before.goal, before.rng)
    attack = PGD(steps=30, stop_early=False) if before.target.has_gradients else EditSearch()
    after.submit_all(every_member.run_on(attack, np.arange(len(before.goal))).x_adv)
    after.submit_all(old_report.attacked_form[1])
    was = old_report.clean_accuracy - old_report.worst_case_accuracy
    now = after.clean_accuracy - after.accuracy
    return {
        "old_pool_accuracy": old_report.worst_case_accuracy,
        "new_pool_accuracy": after.accuracy,
        "effect_lost": 1 - now / was if was > 0 else None,
    }
