"""A modality and an attack from another package, found by their entry points."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import mtd_tf
from mtd_tf.attacks.catalog import ATTACKS
from mtd_tf.core.errors import InputError
from mtd_tf.modalities.catalog import MODALITIES
from mtd_tf.modalities.signal import SIGNAL


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    info = tmp_path / "site" / "dice-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: dice\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[mtd_tf.modalities]\ndice = dice:DICE\n[mtd_tf.attacks]\nround-up = dice:RoundUp\n"
    )
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.syspath_prepend(Path(__file__).parent)

    def forget_entries():
        for registry in (MODALITIES, ATTACKS):
            vars(registry).pop("_entries", None)

    forget_entries()
    yield
    forget_entries()


def test_they_go_through_training_an_audit_and_an_export(tmp_path):
    rolls = np.random.default_rng(0).integers(1, 9, (400, 6))
    np.savetxt(data := tmp_path / "rolls.dice", np.column_stack([rolls.sum(axis=1) > 27, rolls]))
    small = {"dice.sides": 8, "seed": 1, "pool.n": 2, "audit.effort": "quick", "audit.samples": 16}
    small |= {"training.method": "plain", "training.epochs": 15, "training.learning_rate": 0.03}
    run = mtd_tf.train(data=data, out=tmp_path / "run", overrides=small, jobs=1)
    assert mtd_tf.load(run).modality == {"name": "dice", "settings": {"sides": 8}, "benign": None}

    result = mtd_tf.evaluate(run)
    report = json.loads((run / "report.json").read_text())
    assert report["modality"] == "dice"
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
