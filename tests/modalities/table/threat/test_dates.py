"""A date is one column: for the budget, the search, the proofs and a split pool."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

import mtd_tf
from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.data.splits import Split
from mtd_tf.modalities.table import TABLE
from mtd_tf.modalities.table.parts import TableBuilder
from mtd_tf.modalities.table.settings import TableSettings
from mtd_tf.threats.settings import ThreatSettings
from mtd_tf.training.feature_split import split_features

PARTS = ["when (weekday)", "when (hour)", "when (month)"]


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    when = pd.Timestamp("2022-01-01") + pd.to_timedelta(rng.integers(0, 20_000, 300), "h")
    frame = pd.DataFrame({"new": rng.integers(0, 2, 300), "when": when, "abroad": rng.integers(0, 2, 300)})
    rows = TABLE.with_settings(TableSettings()).reader.convert(frame)
    return TABLE.with_settings(rows.settings), rows.x


def threat_of(table, **settings):
    return table[0].threat(ThreatSettings(**settings), table[1])


def test_a_split_pool_gives_a_date_to_one_member(table):
    modality, x = table
    train = Split(x, (x[PARTS[0]] + x[PARTS[1]] / 4 + x[PARTS[2]] / 2 > 9).astype(int))
    shares = split_features(train, 3, modality.builder.owners(x))
    names = sorted([*modality.builder.narrowed(x, share.features)] for share in shares)
    assert names == [["abroad"], ["new"], PARTS]
    with pytest.raises(InputError, match="only 3 vary"):
        split_features(train, 4, modality.builder.owners(x))


@pytest.mark.parametrize("settings", [{"norm": "l0"}, {"max_columns": 1}])
def test_one_changed_column_may_be_the_whole_date(table, settings):
    threat, row = threat_of(table, epsilon=1, **settings), inputs.take(table[1], slice(1))
    every = np.array([*product(range(2), range(2), range(7), range(24), range(1, 13))], np.float32)
    assert [*row] == ["new", "abroad", *PARTS]
    changed = every != np.concatenate([*row.values()])
    is_allowed = changed[:, :2].sum(axis=1) + changed[:, 2:].any(axis=1) <= 1
    x = inputs.take(row, np.zeros(len(every), int))
    np.testing.assert_array_equal(threat.allows(x, dict(zip(row, every.T, strict=True))), is_allowed)
    listed = np.stack([*inputs.join([*threat.every_change(row).batches]).values()], axis=1)
    assert sorted(listed.tolist()) == every[is_allowed].tolist()

    drawn = threat.sample(x, np.random.default_rng(0))
    assert threat.allows(x, drawn).all() and np.all([drawn[part] != x[part] for part in PARTS], axis=0).any()
    reach = threat.reach(row)
    _, cells = threat.options(row, reach.original, 1, np.random.default_rng(0)).combined(reach, 2500)
    assert (cells != reach.original).sum(axis=1).max() == 3


def test_a_threat_names_the_date(table):
    threat = threat_of(table, norm="l0", epsilon=1, columns={"When": {}, "new": {}})
    assert set(threat.movable) == {"new", *PARTS}
    assert "any 1 of the columns when, new to any value" in threat.describe()
    with pytest.raises(InputError, match="holds dates, so it takes no limits"):
        threat_of(table, epsilon=1, columns={"when": {"direction": "up"}})


@pytest.mark.usefixtures("reused_models")
def test_a_pool_whose_members_share_a_date_proves_nothing_false(tmp_path, monkeypatch):
    """Such pools were stored by a release."""
    monkeypatch.setattr(TableBuilder, "owners", lambda self, x: None)
    fraud = np.arange(300) % 3 == 0
    rows = pd.DataFrame({"when": np.where(fraud, "2023-12-03 03:00", "2022-03-15 12:00"), "label": fraud})
    settings = {"pool.split": "features", "pool.n": 3, "pool.architectures": ["mlp"], "training.effort": 0.3}
    run = mtd_tf.train(data=rows, out=tmp_path / "run", overrides=settings | {"seed": 0}, jobs=1)
    answers = mtd_tf.predict(run, rows[:2])
    assert answers.label.tolist() == ["True", "False"] and answers.radius.tolist() == [0, 0]
    modality = mtd_tf.load_config(run / "config.yaml").configured("table")
    threat = modality.threat(ThreatSettings(norm="l0", epsilon=1), modality.reader.convert(rows).x)
    assert threat.members_reached(mtd_tf.load(run).members) == 3


def test_a_part_of_a_date_moves_by_its_unit_within_its_valid_values(table):
    threat = threat_of(table, epsilon=0.05, columns={PARTS[1]: {"by": 3}})
    x = inputs.take(table[1], np.zeros(30, int)) | {PARTS[1]: np.full(30, 22, "float32")}
    allowed = threat.allows(x, x | {PARTS[1]: np.arange(30, dtype="float32")})
    assert np.flatnonzero(allowed).tolist() == [19, 20, 21, 22, 23]
    with pytest.raises(InputError, match="holds dates"):
        threat_of(table, epsilon=0.05, columns={"when": {"by": 3}})
