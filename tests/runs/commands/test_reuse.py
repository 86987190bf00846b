"""A command reads its data, builds its threat and loads each member once, however many steps it has."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

import mtd_tf
from mtd_tf.modalities.modality import Modality
from mtd_tf.modalities.table.parts import TableReader
from mtd_tf.runs.store import models
from tests.networks import SMALL_RUN

TINY = SMALL_RUN | {"pool.n": 2, "training.epochs": 15, "audit.samples": 10}


@pytest.fixture
def counts(monkeypatch, quickly, empty_exports):
    counts = Counter()

    def count(owner, name, key):
        original = getattr(owner, name)

        def counted(*arguments, **options):
            counts[key(arguments[0])] += 1
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)

    count(TableReader, "read", lambda _: "reads")
    count(Modality, "threat", lambda _: "threats")
    count(models, "load_model", lambda path: path.stem)
    return counts


def test_each_command_reads_builds_and_loads_once(counts, tmp_path):
    x = np.random.default_rng(0).normal(size=(400, 2))
    pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "label": x[:, 0] > 0}).to_csv(
        tmp_path / "rows.csv", index=False
    )
    once = {"reads": 1, "threats": 1, "000_mlp": 1, "001_mlp": 1}
    finished = mtd_tf.run(data=tmp_path / "rows.csv", out=tmp_path / "run", overrides=TINY, jobs=1)
    assert counts == once
    assert finished.report.metrics == mtd_tf.evaluate(finished.folder).metrics

    counts.clear()
    mtd_tf.rotate(finished.folder, overrides={"rotation.replace": 1}, jobs=1)
    assert counts == once | {"002_mlp": 1}

    counts.clear()
    flips = TINY | {"poisoning.attacks": ["flip"]}
    mtd_tf.poison(data=tmp_path / "rows.csv", out=tmp_path / "other", overrides=flips, jobs=1)
    assert counts == once | {"threats": 3}  # Each twin's threat is that of its poisoned rows.
