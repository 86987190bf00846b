import json

import numpy as np
import pytest
import tensorflow as tf

import mtd_tf
from mtd_tf.attacks.query.random_search import Square
from mtd_tf.auditing.attacking import open_board
from mtd_tf.core.errors import InputError
from mtd_tf.runs.commands.evaluate import run_task
from mtd_tf.runs.config.loading import load_config
from mtd_tf.runs.store import models
from mtd_tf.runs.store.folder import RunFolder

pytestmark = pytest.mark.usefixtures("reused_models", "one_signature")
THRESHOLD = {"audit.benign": "3", "decision.false_alarms": 0.4}


def validation_of(run):
    folder = RunFolder(run)
    return models.load_data(folder, folder.config()).validation


def false_alarms(run):
    rows, model = validation_of(run), mtd_tf.load(run)
    x = rows.x[rows.y == 3]
    return 1 - mtd_tf.chance_right(model.member_labels(x), np.full(len(x), 3), model.k).mean()


def without_data(monkeypatch):
    def gone(*_):
        raise InputError("It is gone.")

    monkeypatch.setattr(models, "load_data", gone)


def test_predict_and_the_export_share_the_threshold_that_an_export_sets(small_run, cli, monkeypatch):
    rows = validation_of(small_run)
    x = np.repeat(rows.x[rows.y == 3], 300, axis=0)
    (small_run / "report.json").write_text(json.dumps({"k": 2, "metrics": {}}))
    options = "--benign", 3, "--false-alarms", 0.4, "--set", "export.outputs=[unsure]"
    assert cli("export", small_run, *options).exit_code == 0
    assert not (small_run / "report.json").exists()
    exact = false_alarms(small_run)
    assert 0.25 < exact <= 0.4 + 1e-9
    served = tf.saved_model.load(str(small_run / "serving" / "1"))
    call = served.signatures["serving_default"]
    ((name, spec),) = call.structured_input_signature[1].items()
    answer = call(**{name: tf.cast(x, spec.dtype)})
    assert set(answer) == {"label", "class_id", "unsure"}
    assert (answer["class_id"].numpy() != 3).mean() == pytest.approx(exact, abs=0.04)
    without_data(monkeypatch)
    table = mtd_tf.predict(small_run, x)
    assert (table.label != "3").mean() == pytest.approx(exact, abs=0.04)
    assert table.unsure.mean() == pytest.approx(answer["unsure"].numpy().mean(), abs=0.05)
    assert table.score[table.label != "3"].mean() > table.score[table.label == "3"].mean()


@pytest.mark.usefixtures("quickly", "empty_exports")
def test_a_rotation_refits_the_decision_and_a_rollback_restores_it(small_run):
    folder, decisions = RunFolder(small_run), []
    for overrides in ({}, THRESHOLD | {"decision.review": 0.1}):
        mtd_tf.publish(small_run, overrides=overrides)
        decisions.append(folder.manifest().pool.decision)
    assert mtd_tf.rotate(small_run, overrides={"rotation.tolerance": 1}, jobs=1).version
    assert folder.manifest().pool.decision not in [None, *decisions]
    assert 0.25 < false_alarms(small_run) <= 0.4 + 1e-9
    for decision in reversed(decisions):
        mtd_tf.rollback(small_run)
        assert mtd_tf.load(small_run).decision == decision
        assert folder.config().decision.false_alarms == decision["false_alarms"]


def test_without_its_data_a_run_takes_no_new_threshold_and_still_labels(small_run, digits, monkeypatch):
    without_data(monkeypatch)
    x = digits[1][0][:50]
    assert mtd_tf.predict(small_run, x).score.between(0.1, 1).all()
    assert mtd_tf.predict(small_run, x, overrides={"pool.k": 3}).score.isna().all()
    with pytest.raises(InputError, match=r"validation data\. It is gone"):
        mtd_tf.predict(small_run, x, overrides=THRESHOLD)


def test_served_scores_reach_the_attacker_who_can_query(small_run):
    folder, rows = RunFolder(small_run), validation_of(small_run)
    for outputs, knowledge in (([], "everything"), (["scores"], "queries")):
        task = run_task(folder, folder.config({"export.outputs": outputs}), None, rows)
        assert Square().knowledge(open_board(task).target) == knowledge


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"decision.false_alarms": 0.01}, "--benign CLASS"),
        (THRESHOLD | {"data.partition": "sample"}, "voids the poisoning certificate"),
        ({"decision.review": 2}, "decision.review"),
    ],
)
def test_a_decision_that_cannot_hold_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        load_config("digits", overrides=overrides)


def test_a_model_file_is_not_silently_audited_without_the_threshold_asked_for(small_run, digits, tmp_path):
    member = next((small_run / "members").iterdir())
    with pytest.raises(InputError, match="run folder only"):
        mtd_tf.evaluate(member, data=digits[1], overrides=THRESHOLD, out=tmp_path / "audit")


def test_too_few_benign_rows_are_refused_before_any_training(tmp_path):
    with pytest.raises(InputError, match="at least 100 benign validation inputs"):
        mtd_tf.train("digits", out=tmp_path / "run", overrides=THRESHOLD | {"decision.false_alarms": 0.01})
    assert not (tmp_path / "run").exists()
