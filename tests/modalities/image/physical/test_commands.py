"""No part of a physical threat is dropped, and no finding lost, between a command and its report."""

from types import SimpleNamespace

import numpy as np
import pytest

import mtd_tf
from mtd_tf.runs.commands import poison
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.subjects.black_box import BlackBox, OutOfQueries

X = np.full((24, 6, 6, 1), 0.4, np.float32)
X[:, 0, 0], X[:, 0, 1] = 0, 1
Y = np.zeros(len(X), int)
OPTIONS = {"class_names": ["a", "b"], "effort": "quick"}


def store_threat(run, **keys):
    folder = RunFolder(run)
    config = folder.config({f"threat.{key}": value for key, value in keys.items()})
    folder.commit(folder.manifest(), trained_with=config.trained_with())
    folder.write_config(config)
    return folder


def test_a_budget_that_was_stored_beside_a_physical_key_stays(small_run, digits):
    folder = store_threat(small_run, rotation=5, epsilon=0.05)
    assert folder.config({"threat.rotation": 9}).threat.epsilon == 0.05
    assert folder.config({"threat.rotation": 9, "threat.epsilon": 0}).threat.epsilon == 0
    pool, x, y = mtd_tf.load(small_run), digits[0][0][:4], digits[0][1][:4]
    for stated, budget in (({}, 0.05), ({"epsilon": 0}, 0)):
        report = mtd_tf.audit(pool, x, y, transforms=[np.sqrt], attacks=["noise"], **stated)
        assert report.epsilon == budget and "5 degrees" in report.threat and "sqrt" in report.threat


def test_a_norm_without_a_budget_is_refused(small_run):
    with pytest.raises(mtd_tf.InputError, match="l0 needs an epsilon"):
        RunFolder(small_run).config({"threat.rotation": 9, "threat.norm": "l0"})
    with pytest.raises(mtd_tf.InputError, match="l2 needs an epsilon"):
        mtd_tf.audit(lambda x: Y[: len(x)], X, Y, threat={"rotation": 9, "norm": "l2"})


def test_collisions_keep_to_the_pixel_budget_and_need_one(small_run, monkeypatch):
    store_threat(small_run, rotation=5)
    with pytest.raises(mtd_tf.InputError, match="no pixel budget"):
        mtd_tf.poison(small_run, jobs=1)

    def collider(members, threat, x):
        raise InterruptedError(SimpleNamespace(norm=threat.norm, epsilon=threat.epsilon))

    monkeypatch.setattr(poison, "Collider", collider)
    overrides = [
        "poisoning.attacks=[collision]",
        "poisoning.budget=2",
        "threat.norm=l2",
        "threat.epsilon=0.25",
    ]
    with pytest.raises(InterruptedError, match=r"norm='l2', epsilon=0\.5\)"):
        mtd_tf.poison(small_run, overrides=overrides, jobs=1)


def test_an_attack_that_broke_everything_is_not_listed_as_not_run(small_run, brief_audits, blank_charts):
    overrides = {"threat.sticker": 3, "audit.effort": "quick", "audit.samples": 4}
    report = mtd_tf.evaluate(small_run, overrides=overrides)
    ran = {row.name for row in report.attacks}
    assert report.worst_case_accuracy == 0 and "physical" in ran and not ran & set(report.not_run)


def test_each_of_many_transforms_is_tried_alone():
    def model(images):
        level = images[:, 3, 3, 0]
        lead = np.where(np.abs(level - 0.2) < 0.001, 1, level - 2)
        return np.stack([0 * lead, lead], axis=1)

    transforms = [lambda x: x / 2, *[lambda x: x + 0.03] * 15]
    assert (mtd_tf.attack(model, X[:2], [0, 1], "physical", transforms=transforms).chance[0]) == 0


class Capped(BlackBox):
    """Answers wrongly once the middle of the image has the value that only the brightest view gives."""

    name = "capped"

    def __init__(self, queries):
        self.queries_left = queries

    def reply(self, x):
        if len(x) > self.queries_left:
            raise OutOfQueries("No more.")
        self.queries_left -= len(x)
        return (np.abs(x[:, 2:4, 2:4] - 0.6).max(axis=(1, 2, 3)) < 1e-4).astype(int)


def test_what_was_found_before_the_queries_ran_out_counts():
    x = X.copy()
    x[::2, 2:4, 2:4] = 0.3
    threat = {"rotation": 2, "shift": 0.1, "brightness": 0.2}
    report = mtd_tf.audit(Capped(500), x, Y, threat=threat, **OPTIONS)
    assert report.not_run["further attacks"] == "the cap on queries was reached"
    assert report.worst_case_accuracy < 0.9 and report.status == "inconclusive"
