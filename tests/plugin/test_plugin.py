"""A modality, an attack, a kind of model and a report section from another package, found by their entry points."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mtd_tf
from mtd_tf.attacks.catalog import ATTACKS
from mtd_tf.auditing.sections.catalog import SECTIONS
from mtd_tf.core.errors import InputError
from mtd_tf.measuring.section import ReportSection
from mtd_tf.modalities.catalog import MODALITIES
from mtd_tf.modalities.signal import SIGNAL
from mtd_tf.subjects.catalog import SUBJECTS


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    info = tmp_path / "site" / "dice-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: dice\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[mtd_tf.modalities]\ndice = dice:DICE\n[mtd_tf.attacks]\nround-up = dice:RoundUp\n"
        "[mtd_tf.subjects]\nlimit = spending_limit:SpendingLimit\n[mtd_tf.sections]\nlosses = losses:Losses\n"
    )
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.syspath_prepend(Path(__file__).parent)

    def forget_entries():
        for registry in (MODALITIES, ATTACKS, SUBJECTS, SECTIONS):
            vars(registry).pop("_entries", None)

    forget_entries()
    yield
    forget_entries()


@pytest.mark.usefixtures("blank_charts", "brief_audits", "reused_models")
def test_they_go_through_training_an_audit_and_an_export(tmp_path):
    rolls = np.random.default_rng(0).integers(1, 9, (400, 6))
    np.savetxt(data := tmp_path / "rolls.dice", np.column_stack([rolls.sum(axis=1) > 27, rolls]))
    small = {"dice.sides": 8, "seed": 1, "pool.n": 1, "audit.effort": "quick", "audit.samples": 16}
    small |= {"training.method": "plain", "training.epochs": 15, "training.learning_rate": 0.03}
    run = mtd_tf.train(data=data, out=tmp_path / "run", overrides=small, jobs=1)
    assert mtd_tf.load(run).modality == {"name": "dice", "settings": {"sides": 8}, "benign": None}

    result = mtd_tf.evaluate(run)
    report = json.loads((run / "report.json").read_text())
    assert report["modality"] == "dice"
    assert set(report["losses"]) == set(report["classes"])
    assert "round-up" in json.dumps(report["attacks"])
    assert 0 < np.abs(result.examples - result.x).max() <= 0.25 + 1e-6
    assert (mtd_tf.publish(run) / "saved_model.pb").is_file()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"dice.side": 8}, "unknown key 'dice.side'.*sides"),
        ({"dice.sides": "many"}, "dice.sides: .*integer"),
        ({"pol.k": 1}, "unknown key 'pol'.*pool"),
        ({"data.modality": "dise"}, "data.modality: unknown name 'dise'.*dice"),
        ({"data.modality": "dice", "pool.architectures": ["cnn"]}, "unknown name 'cnn'"),
    ],
)
def test_its_section_is_checked_like_any_other(overrides, message):
    with pytest.raises(InputError, match=message):
        mtd_tf.load_config({}, overrides=overrides)


def test_a_modality_can_be_registered_at_run_time_but_not_twice():
    mtd_tf.register_modality(replace(SIGNAL, name="vibration", named_sets={}))
    text = mtd_tf.init({"data": {"modality": "vibration"}, "vibration": {"highpass": 2}})
    assert "vibration:\n" in text and "highpass: 2" in text
    with pytest.raises(InputError, match="already a modality named 'signal'"):
        mtd_tf.register_modality(replace(SIGNAL))


AMOUNTS = np.tile(np.arange(101), 2)
PAYMENTS = pd.DataFrame({"amount": AMOUNTS, "label": (AMOUNTS > 50).astype(int)})


def test_a_new_kind_of_model_is_audited_from_its_file_and_a_new_section_reports_on_it(tmp_path):
    (model := tmp_path / "card.limit").write_text("50")
    PAYMENTS.to_csv(data := tmp_path / "payments.csv", index=False)
    small = {"threat.epsilon": 0.03, "audit.effort": "quick"}
    report = mtd_tf.evaluate(model, data=data, label="label", overrides=small, out=tmp_path / "out")

    # An amount may pass 3% of the amounts, and stop on the fourth: 47 to 50 get over the limit, and 51 to 54 under.
    assert report.exhaustive and report.worst_case_accuracy == pytest.approx(93 / 101)
    saved = json.loads((tmp_path / "out" / "report.json").read_text())
    assert saved["losses"] == report.sections["losses"] == {"0": 8, "1": 8} and "lost_rows" not in saved
    page, text = (tmp_path / "out" / "report.html").read_text(), report.findings().text()
    assert "The attacks took 16 inputs." in page and "The attacks took 16 inputs." in text
    assert "Losses by class" in page and 'alt="Lost inputs."' in page and 'alt="lost rows"' in page
    assert "&lt;b&gt;0" in page and "<b>0\x1b" not in page
    assert "<b>0\\x1b" in text and "\x1b" not in text


def test_what_a_registered_section_finds_counts_toward_the_worst_case():
    x = np.random.default_rng(0).normal(size=(20, 30)).astype(np.float32)
    x[:, 0] = np.tile([-1, 1], 10)
    backdoor = x[0] + np.float32(0.05) * np.sin(np.arange(30), dtype=np.float32)

    def model(rows):
        return ((rows[:, 0] > 0) | (rows == backdoor).all(axis=1)).astype(int)

    @mtd_tf.register_section
    class Backdoor(ReportSection):
        name = "backdoor"
        needs_weights = False

        def attack(self, audit):
            before = audit.board.accuracy
            audit.board.submit_all(backdoor[None], np.array([0]))
            return {"before": before}

    report = mtd_tf.audit(model, x, model(x), epsilon=0.1, effort="quick", modality="signal")
    assert report.to_dict()["backdoor"] == {"before": 1.0}
    assert report.worst_case_accuracy == 0.95 and report.sections["losses"] == {"0": 1, "1": 0}
    assert report.doubt_codes == ["only_queries"]


@pytest.mark.parametrize("name", ["status", "format", "by_edit", "detection"])
def test_a_section_cannot_take_over_a_key_of_the_report(name):
    with pytest.raises(InputError, match=f"already .* named '{name}'"):
        mtd_tf.register_section(type("Mine", (ReportSection,), {"name": name}))
