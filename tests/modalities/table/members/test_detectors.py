"""Two-part detectors, the embeddings of numbers, and the trees' threshold."""

from dataclasses import replace

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mtd_tf
from mtd_tf.attacks.base import EFFORTS
from mtd_tf.auditing.attacking import open_audit
from mtd_tf.auditing.comparing import modality_baseline
from mtd_tf.auditing.detection import EqualAlarms
from mtd_tf.auditing.task import AuditTask
from mtd_tf.data.splits import Split
from mtd_tf.defense.classifiers import as_tensors
from mtd_tf.measuring.settings import AuditSettings
from mtd_tf.modalities.table import TABLE
from mtd_tf.modalities.table.members.architectures import hardened_part
from mtd_tf.modalities.table.members.layers import EmbedNumbers
from mtd_tf.modalities.table.report import TableAudit
from mtd_tf.modalities.table.settings import TableSettings
from mtd_tf.subjects.base import Scenario
from mtd_tf.subjects.network import Network
from mtd_tf.threats.settings import ThreatSettings
from mtd_tf.training.member import MemberJob, MemberPlan, train_member
from mtd_tf.training.model_files import from_bytes, to_bytes
from mtd_tf.training.settings import TrainingSettings

MODALITY = TABLE.with_settings(TableSettings(columns={"flag": "number", "size": "number"}, scaling="range"))
THREAT = ThreatSettings(norm="l2", epsilon=0.9, benign_attacks=False)


def rows(harmful: int, count: int = 1000, seed: int = 0) -> Split:
    """`size` tells every row's class, and can be faked. `flag` cannot, and marks 70% of the harmful rows."""
    rng, is_harmful = np.random.default_rng(seed), np.arange(count) % 2 == 1
    x = {"flag": is_harmful & (rng.random(count) < 0.7), "size": is_harmful * 2 + rng.random(count)}
    return Split({name: np.float32(cells) for name, cells in x.items()}, np.int32(is_harmful == harmful))


@pytest.mark.parametrize("benign", [0, 1])
def test_a_two_part_detector_is_accurate_and_never_less_alarmed_than_its_hardened_part(benign):
    modality, train = replace(MODALITY, benign=benign), rows(1 - benign)
    settings = TrainingSettings(epochs=6, learning_rate=0.02, attack_steps=1, clean_weight=0.6)
    trained = train_member(MemberJob("m", "anchored", modality, 2, train, train, THREAT, settings, (0,)))[0]
    member = from_bytes(to_bytes(trained))

    def alarm(model, x):
        logits = model(as_tensors(x)).numpy()
        return logits[:, 1 - benign] - logits[:, benign]

    assert ((alarm(member, train.x) > 0) == (train.y != benign)).mean() > 0.97
    grid = {"flag": np.float32([0, 1]).repeat(50), "size": np.tile(np.linspace(0, 3, 50, dtype="f4"), 2)}
    floor = alarm(hardened_part(member), grid)
    assert (alarm(member, grid) >= floor - 1e-5).all()
    assert (floor[grid["flag"] == 1] > 0).all()


def test_where_every_class_attacks_a_member_has_one_part():
    train = rows(1)
    plan = MemberPlan("m", "anchored", 2, train.x, train.y, threat=MODALITY.threat(THREAT, train.x))
    assert hardened_part(MODALITY.builder.member(plan)) is None


def test_embeddings_follow_their_formulas_and_leave_out_what_is_no_number():
    x = np.float32([[0.375, 1]])
    assert_allclose(EmbedNumbers("piecewise", 4, 1)(x) + 0.5, [[1, 0.5, 0, 0]], atol=1e-6)
    waves = [np.cos(0.375 * np.pi), np.cos(0.75 * np.pi) / 2**0.5]
    assert_allclose(EmbedNumbers("periodic", 2, 1)(x), [waves], atol=1e-6)


def test_the_trees_get_the_pools_share_of_false_alarms():
    def noisy(seed):
        y = np.arange(1500, dtype="int32") % 2
        size = np.float32(3 * y + np.random.default_rng(seed).normal(size=1500))
        return Split({"flag": np.zeros(1500, "f4"), "size": size}, y)

    train, test = noisy(0), noisy(1)
    keras.utils.set_random_seed(0)
    member = MODALITY.builder.member(MemberPlan("m", "mlp", 2, train.x, train.y))
    pool = mtd_tf.RandomSubsetVotingModel([member], k=1)
    model = pool.calibrated(train.x, train.y, benign=0, false_alarms=0.3)
    task = AuditTask.of(
        Scenario.under(THREAT, Network(model), MODALITY, ["a", "b"], test, train, None),
        AuditSettings(samples=60),
    )
    audit = replace(open_audit(task), effort=EFFORTS["quick"])
    alarms = EqualAlarms.of(task, audit.board)
    found = modality_baseline(audit, alarms, *TableAudit().baselines(audit)).detection
    assert found["equal_false_alarms"] and found["false_alarm_rate"] == pytest.approx(alarms.rate, abs=0.03)
    assert alarms.rate == pytest.approx(0.3, abs=0.06)
