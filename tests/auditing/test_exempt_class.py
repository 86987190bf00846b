"""A common class that never attacks must neither flatter the headline nor sway the self-checks."""

from dataclasses import replace

import keras
import numpy as np
import pytest

import mtd_tf
from mtd_tf.auditing import checks
from mtd_tf.auditing.engine import open_board
from mtd_tf.auditing.plans import EFFORTS
from mtd_tf.auditing.settings import AuditSettings
from mtd_tf.auditing.user_models.task import task_for
from mtd_tf.reports.verdict import headline
from mtd_tf.threats.settings import ThreatSettings

TEXTS = np.array(["see you at lunch"] * 90 + ["claim the prize"] * 10, object)
Y = np.repeat([0, 1], [90, 10])


def prize_detector():
    words = keras.layers.TextVectorization(vocabulary=["prize"], output_mode="multi_hot")
    model = keras.Sequential([keras.Input((1,), dtype="string"), words, keras.layers.Dense(2)])
    model.layers[-1].set_weights([np.array([[0, 0], [0, 2]]), np.array([1, 0])])
    return model


def test_the_headline_counts_only_the_inputs_that_attack():
    def label(texts):
        return np.array(["prize" in text for text in texts], int)

    threat = {"epsilon": 0, "edits": ["spacing", "append"]}
    report = mtd_tf.audit(label, TEXTS, Y, threat=threat, benign=0, effort="quick")
    assert (report.exempt, report.worst_case_accuracy) == ("0", pytest.approx(0.9))
    said = headline(replace(report, status="ok"))
    assert said.startswith("Broken: under attack only 0.0%")
    assert "90.0%" in said
    assert report.figure() == 0 and not replace(report, status="ok").passes(0.5)


def test_an_unbounded_attack_is_not_blamed_for_the_texts_that_it_may_not_change():
    threat = ThreatSettings(epsilon=1, edits=["character", "append"])
    board = open_board(task_for(prize_detector(), (TEXTS, Y), threat, AuditSettings(benign="0")))
    assert board.best.may_change.sum() == 10
    assert checks._unbounded(board, EFFORTS["quick"]).passed


def test_a_pool_with_a_threshold_faces_appended_text_without_being_told_its_benign_class():
    pool = mtd_tf.RandomSubsetVotingModel([prize_detector()], k=1)
    pool = pool.calibrated(TEXTS, Y, benign=0, false_alarms=0.1)
    assert "append" in task_for(pool, (TEXTS, Y), ThreatSettings(epsilon=1), AuditSettings()).threat.kinds


def test_a_runs_pool_carries_its_benign_class():
    stored = {"name": "text", "settings": {}, "benign": "0"}
    pool = mtd_tf.RandomSubsetVotingModel([prize_detector()], k=1, modality=stored)
    threat = ThreatSettings(epsilon=0, edits=["append"])
    assert task_for(pool, (TEXTS, Y), threat, AuditSettings()).threat.exempt == 0
