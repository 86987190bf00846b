"""An L2 budget on a table with yes/no columns, of which a gradient asks for fractions that no row can have."""

import numpy as np
import pandas as pd

import mtd_tf
from tests.networks import linear

FLAGS, NUMBERS = 16, 4
_rng = np.random.default_rng(0)
TRAIN = pd.DataFrame(
    np.hstack([_rng.integers(2, size=(200, FLAGS)), _rng.random((200, NUMBERS))])
).add_prefix("c")
TRAIN.iloc[:2, FLAGS:] = [[0.0] * NUMBERS, [1.0] * NUMBERS]
ROWS = pd.DataFrame(
    np.hstack([np.zeros((10, FLAGS)), 0.01 * _rng.random((10, NUMBERS))]), columns=TRAIN.columns
)
LABELS = np.zeros(len(ROWS), int)


def case(flag_weight, lead, epsilon):
    """A length of 1 takes 2 off the lead if the numbers get all of it, and `flag_weight` if one flag does."""
    weights = np.array([flag_weight] * FLAGS + [1.0] * NUMBERS)
    model = linear(np.stack([0 * weights, weights], axis=1), np.array([lead, 0]))
    threat = {"norm": "l2", "epsilon": epsilon, "columns": {name: {} for name in TRAIN}}
    return model, {"threat": threat, "train": (TRAIN, np.arange(len(TRAIN)) % 2)}


def test_a_climb_spends_on_the_numbers_what_the_flags_round_away():
    model, options = case(flag_weight=1.0, lead=1.8, epsilon=1.0)
    outcome = mtd_tf.attack(model, ROWS, LABELS, "apgd", **options)
    assert outcome.within_budget.all() and not outcome.chance.any()


def test_the_budget_curve_drops_where_a_flag_comes_within_reach():
    model, options = case(flag_weight=3.0, lead=2.5, epsilon=0.5)
    report = mtd_tf.audit(model, ROWS, LABELS, effort="quick", **options)
    curve = {point["epsilon"]: point["accuracy"] for point in report.curve["points"]}
    assert (curve[0.75], curve[1.0]) == (1, 0)
