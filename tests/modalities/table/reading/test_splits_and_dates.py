"""Splits by time or from a test file, columns of dates, prose and many categories, and the default threat."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import yaml

import mtd_tf
from mtd_tf.core.errors import InputError
from mtd_tf.modalities.table.signatures import dates_with, parts_in_graph
from mtd_tf.runs.config.resolving import resolve


def payments(rows=300):
    rng = np.random.default_rng(0)
    when = pd.Timestamp("2023-11-01") + pd.to_timedelta(rng.permutation(rows) * 41, "h")
    frame = pd.DataFrame({"when": when.astype(str), "amount": rng.lognormal(4, 1, rows).round(2)})
    frame["age"], frame["method"] = rng.integers(18, 80, rows), rng.choice(["card", "wire"], rows)
    frame["memo"] = [" ".join(rng.choice(["rent", "for", "may", "thanks", "again"], 9)) for _ in range(rows)]
    return frame.assign(label=np.where((frame.method == "wire") & (frame.amount > 40), "fraud", "fine"))


def resolved(tmp_path, frame, **overrides):
    frame.to_csv(tmp_path / "rows.csv", index=False)
    return resolve(mtd_tf.load_config(data=tmp_path / "rows.csv", overrides=overrides))


@pytest.mark.parametrize("column", ["when", "step"])
def test_a_split_by_time_tests_on_the_future(tmp_path, column):
    frame = payments().sort_values("when").assign(step=np.arange(300) // 3, age=np.arange(300)).sample(frac=1)
    _, data = resolved(tmp_path, frame, **{"data.time": column})
    ages = [np.sort(split.x["age"]).tolist() for split in (data.train, data.validation, data.test)]
    assert ages == [list(range(216)), list(range(216, 240)), list(range(240, 300))]
    assert column not in data.train.x


def test_an_ambiguous_time_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"'01/02/2024' could have the day or the month first"):
        resolved(tmp_path, payments().assign(when="01/02/2024"), **{"data.time": "when"})
    with pytest.raises(InputError, match=r"Row 2, column 'when': 'soon' is no time"):
        resolved(tmp_path, payments().assign(when="soon"), **{"data.time": "when"})


def test_a_test_file_is_the_whole_test_split_in_any_order_of_columns(tmp_path):
    frame = payments()
    frame.iloc[250:, ::-1].to_csv(tmp_path / "test.csv", index=False)
    _, data = resolved(tmp_path, frame[:250], **{"data.test": str(tmp_path / "test.csv")})
    assert data.test.x["age"].tolist() == frame.age[250:].tolist()
    assert np.array(data.classes)[data.test.y].tolist() == frame.label[250:].tolist()
    assert len(data.train) + len(data.validation) == 250


def test_dates_give_their_parts_unless_they_have_gaps_and_prose_is_left_out(tmp_path):
    frame = payments()
    frame["refunded"] = frame.when.where(frame.label == "fraud")
    config, data = resolved(tmp_path, frame)
    assert set(data.train.x) == {"amount", "age", "method", "when (weekday)", "when (hour)", "when (month)"}
    times = pd.to_datetime(frame.when)
    x = data.modality.reader.read(tmp_path / "rows.csv", labelled=False).x
    assert x["when (weekday)"].tolist() == times.dt.weekday.tolist()
    assert x["when (hour)"].tolist() == times.dt.hour.tolist()
    np.testing.assert_equal(data.modality.reader.convert(frame.assign(when=times)).x, x)
    assert config.table.columns["memo"] == config.table.columns["refunded"] == "ignore"


def test_an_export_reads_dates_as_pandas_does():
    times = pd.Series(pd.date_range("1899-12-25", "2101-01-01", freq="1013h"))
    text = [*times.dt.strftime("%Y-%m-%dT%H:%M:%S+02:00"), " "]
    parts = {part: values.numpy() for part, values in parts_in_graph("when", tf.constant(text)).items()}
    again = parts_in_graph("when", tf.constant(dates_with(parts)))
    for part, values in parts.items():
        np.testing.assert_array_equal(values, [*getattr(times.dt, part), np.nan])
        np.testing.assert_array_equal(again[part], values)
    for faulty in ("2023-02-29", "2024-13-01", "31/01/2024", "2024-01-31 24:00"):
        with pytest.raises(tf.errors.InvalidArgumentError, match="year first"):
            parts_in_graph("when", tf.constant([faulty]))


def test_thousands_of_categories_cost_a_few_hundred_inputs(tmp_path):
    rng = np.random.default_rng(0)
    shops = [f"shop {number} ltd" for number in (3000 * rng.random(8000) ** 3).astype(int)]
    _, data = resolved(
        tmp_path, pd.DataFrame({"shop": shops, "amount": rng.random(8000), "label": [0, 1] * 4000})
    )
    assert len(set(data.train.x["shop"])) > 1500
    encoder = data.modality.builder.encoder(data.train.x, data.train.y, keyed=False, shared=False)
    assert encoder.output.shape[1] == 257


def test_init_lists_every_column_and_all_restores_the_widest_threat(tmp_path):
    frame = payments().drop(columns=["when", "memo"])
    config, data = resolved(tmp_path, frame, **{"threat.max_columns": "all"})
    assert data.modality.threat(config.threat, data.train.x).movable == ["amount", "age", "method"]
    threat = yaml.safe_load(mtd_tf.init(data=tmp_path / "rows.csv"))["threat"]
    directions = {name: rule["direction"] for name, rule in threat["columns"].items()}
    assert directions == {"amount": "any", "age": "any", "method": "none"}
    assert (threat["max_columns"], threat["benign_attacks"]) == (1, False)


@pytest.mark.usefixtures("bare_reports", "brief_audits", "reused_models")
def test_a_report_ranks_the_columns_and_shows_trees_and_the_split(tmp_path):
    payments().to_csv(tmp_path / "rows.csv", index=False)
    small = {
        "pool.n": 1,
        "pool.architectures": ["tabm"],
        "training.epochs": 15,
        "training.learning_rate": 0.01,
        "training.attack_steps": 1,
        "audit.effort": "quick",
        "seed": 0,
    }
    overrides = small | {"audit.benign": "fine", "data.time": "when"}
    run = mtd_tf.train(data=tmp_path / "rows.csv", out=tmp_path / "run", overrides=overrides, jobs=1)
    report = mtd_tf.evaluate(run)
    by_name = {column["name"]: column for column in report.columns["ranking"]}
    assert set(list(by_name)[:2]) == {"method", "amount"}
    assert (by_name["method"]["within_threat"], by_name["method"]["any_value"]) == (None, 0)
    expected = {"method": "the latest by 'when'", "rows": 60, "also_in_training": 0, "may_be_known": False}
    assert report.held_out == expected
    trees = next(row for row in report.comparisons if row.name == "boosted trees")
    assert 0.8 < trees.worst_case_accuracy < trees.clean_accuracy
    cells = pd.DataFrame(report.examples) != pd.DataFrame(report.x)
    changed = cells[["amount", "age", "method"]].sum(axis=1) + cells.filter(like="when").any(axis=1)
    assert changed.max() == 1 and not changed[report.y == report.classes.index("fine")].any()
    assert "just one of them would leave: &#39;method&#39; 0.0%" in (run / "report.html").read_text()
    assert mtd_tf.publish(run).is_dir()


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d %H:%M:%S UTC", "%Y-%m-%d %H:%M:%S,123", "%Y/%m/%d %H:%M", "%d.%m.%Y %H:%M"),
        *("%m/%d/%Y %I:%M:%S %p", "%a, %d %b %Y %H:%M:%S +0200", "%Y%m%d%H%M", "%d%m%Y %H:%M"),
    ],
)
def test_a_time_may_be_written_as_databases_and_logs_do(tmp_path, form):
    times = pd.date_range("2024-01-01", periods=300, freq="7h")
    frame = payments().assign(stamp=times.strftime(form)[::-1], amount=np.arange(300) + 0.5)
    assert resolved(tmp_path, frame, **{"data.time": "stamp"})[1].test.x["amount"].max() < 60


def test_a_split_by_time_takes_the_stated_order(tmp_path):
    days = pd.Series([pd.Timestamp(2024, 1 + row // 25, 1 + row % 25 // 3) for row in range(300)])
    frame = payments().assign(when=days.dt.strftime("%d/%m/%Y"), amount=np.arange(300) + 0.5)
    _, data = resolved(tmp_path, frame, **{"data.time": "when", "table.date_order.When": "dmy"})
    assert data.test.x["amount"].min() > data.train.x["amount"].max()


def test_a_label_that_only_the_test_file_has_is_no_class(tmp_path):
    frame = payments()
    frame[250:].replace({"fraud": "stolen"}).to_csv(tmp_path / "test.csv", index=False)
    stated = {"data.test": str(tmp_path / "test.csv")}
    with pytest.raises(InputError, match=r"in test rows, and in no training row: 'stolen' \(\d+\)"):
        resolved(tmp_path, frame[:250], **stated)
    classes = ["fine", "fraud", "stolen"]
    assert resolved(tmp_path, frame[:250], **stated, **{"data.classes": classes})[1].classes == classes


def test_held_out_rows_keep_every_digit(tmp_path):
    frame = payments().assign(seconds=1_700_000_001 + 7 * np.arange(300) ** 2).sample(frac=1, random_state=0)
    frame.loc[5, "label"] = ""
    frame[250:].to_csv(tmp_path / "test.csv", index=False)
    _, data = resolved(tmp_path, frame[:250], **{"data.test": str(tmp_path / "test.csv")})
    assert data.test.unrounded["seconds"].tolist() == frame[250:].query("label != ''").seconds.tolist()
    np.testing.assert_equal(
        data.validation.unrounded["amount"].astype(np.float32), data.validation.x["amount"]
    )


def test_keras_does_not_choose_xla_for_a_member_that_reads_strings(tmp_path):
    _, data = resolved(tmp_path, payments())
    encoder = data.modality.builder.encoder(data.train.x, data.train.y, keyed=False, shared=False)
    with pytest.warns(UserWarning, match="doesn't support `jit_compile=True`"):
        encoder.compile(jit_compile=True)
    assert not encoder.jit_compile
