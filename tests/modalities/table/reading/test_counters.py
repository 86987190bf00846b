"""Row counters are left out, and measurements that look like them are kept."""

import numpy as np
import pandas as pd
import pytest

from mtd_tf.data.folders import local_copy
from mtd_tf.data.settings import DataSettings
from mtd_tf.modalities.loading import read_rows
from mtd_tf.modalities.table import TABLE
from mtd_tf.modalities.table.settings import TableSettings

Y = np.repeat([0, 1], [700, 200])
BY_CLASS = np.r_[1:701, 1:201]
RNG = np.random.default_rng(0)


def inputs_of(source, label="label", **given):
    modality = TABLE.with_settings(TableSettings(**given))
    return list(read_rows(source, DataSettings(label=label, modality="table"), lambda _: modality)[1].x)


def shuffled(name, column, share=1.0):
    frame = pd.DataFrame({name: column, "amount": np.linspace(0, 1, len(Y)), "label": Y})
    return frame.sample(frac=share, random_state=0)


@pytest.mark.parametrize(
    ("name", "column", "share"),
    [
        ("Index", BY_CLASS, 1),
        ("", BY_CLASS, 0.6),
        ("Unnamed: 0", np.r_[0:400, 0:300, 0:200], 0.6),
        ("level_0", np.r_[0:500, 0:50, 0:50, 0:50, 0:50, 0:200], 1),
        ("S.No", np.arange(900), 0.6),
        ("#", BY_CLASS, 1),
        ("Lfd", BY_CLASS, 0.6),
    ],
)
def test_a_shuffled_counter_is_left_out_and_named(tmp_path, caplog, name, column, share):
    shuffled(name, column, share).to_csv(tmp_path / "rows.csv", index=False)
    assert inputs_of(tmp_path / "rows.csv") == ["amount"]
    assert f"Left out column {name or 'unnamed 1'!r}" in caplog.text


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("index", RNG.normal(150, 40, 900).round()),
        ("Index", RNG.integers(0, 500, 900)),
        ("uv_index", np.arange(900) % 12),
        ("day_of_year", np.arange(900) % 365 + 1),
        ("rank", RNG.permutation(900)),
        ("bytes", np.r_[RNG.integers(0, 10**6, 899), 0]),
    ],
)
def test_a_measurement_is_kept(name, column):
    assert inputs_of(shuffled(name, column)) == [name, "amount"]


def test_a_declared_counter_is_kept():
    assert "Index" in inputs_of(shuffled("Index", BY_CLASS), columns={"Index": "number"})


@pytest.mark.skipif(local_copy("ethereum/train.csv") is None, reason="needs MTD_TF_DATA")
@pytest.mark.parametrize("name", ["train", "test"])
def test_ethereum_loses_its_counter_and_no_measurement(name):
    path = local_copy(f"ethereum/{name}.csv")
    numbers = {" ".join(column.split()) for column in pd.read_csv(path).select_dtypes("number")}
    assert numbers - set(inputs_of(path, "FLAG")) == {"Index", "FLAG"}
