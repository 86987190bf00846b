"""What a release stored must open whole in every later one. Never regenerate these folders; add new ones."""

import json
import shutil
from pathlib import Path

import pytest

import mtd_tf

STORED = Path(__file__).parent / "format_1"


def test_a_run_of_format_1_loads_resumes_and_gives_its_own_figures(tmp_path):
    run = shutil.copytree(STORED, tmp_path / "run")
    members = {path.name: path.read_bytes() for path in (run / "members").iterdir()}
    mtd_tf.train(run / "config.yaml", out=run)
    assert members == {path.name: path.read_bytes() for path in (run / "members").iterdir()}
    then, now = json.loads((STORED / "report.json").read_text()), mtd_tf.evaluate(run, attacks=["noise"])
    assert now.keyed and now.whole_test_set["accuracy"] == pytest.approx(
        then["whole_test_set"]["accuracy"], abs=0.003
    )
