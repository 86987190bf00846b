"""Dates in any usual form, which a file and an export read alike."""

from types import SimpleNamespace

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from mtd_tf.core.errors import InputError
from mtd_tf.modalities.table.reading.reader import typed_columns
from mtd_tf.modalities.table.settings import TableSettings
from mtd_tf.modalities.table.signatures import column_signature
from mtd_tf.runs.commands.model_data import labelled_data
from mtd_tf.runs.config.sections import Config

TIMES = pd.Series(pd.date_range("1997-12-25 00:07", periods=120, freq="2011h"))
FORMS = {
    "%d/%m/%Y": "dmy",
    "%-m/%-d/%Y %-I:%M %p": "mdy",
    "%-m/%-d/%y %H:%M": "mdy",
    "%-d.%-m.%Y, %H:%M:%S": "dmy",
    "%d-%m-%Y %-I%P": "dmy",
    "%d%m%Y": "dmy",
    "%Y/%-m/%-d": None,
    " %Y.%m.%d %I:%M:%S\u202f%p ": None,
    "%Y年%-m月%-d日": None,
    "%Y%m%d": None,
    "%Y%m%dT%H%M%SZ": None,
    "%Y%m%d%H%M": None,
    "%d-%b-%y": None,
    "%d%^b%Y:%H:%M:%S": None,
    "%A, %B %-dth, %Y at %-I:%M %p": None,
    "%b. %-d, %Y": None,
    "%a, %d %b %Y %H:%M:%S GMT": None,
    "%a %b %d %H:%M:%S +0000 %Y": None,
    "%d/%b/%Y:%H:%M:%S -0700": None,
}


def read(cells, name="when", settings=None, **given):
    frame = pd.DataFrame({name: cells}).assign(amount=0.5)
    return typed_columns(frame, settings or TableSettings(**given), "rows.csv")


def served(cells, settings):
    spec = dict.fromkeys(settings.dates, tf.TensorSpec([None], tf.float32))
    return column_signature(spec, settings).prepare({"when": tf.constant(cells)})


@pytest.mark.parametrize(("form", "order"), FORMS.items())
def test_training_prediction_and_the_export_read_the_date_that_was_written(form, order):
    cells = [time.strftime(form) for time in TIMES]
    x, settings = read(cells)
    assert settings.date_order.get("when") == order
    parts = ["weekday", *["hour"] * ("%H" in form or "I" in form), "month"]
    assert list(x) == ["amount", *(f"when ({part})" for part in parts)]
    # Alone, the days up to the 12th would fit either order.
    early = np.flatnonzero(TIMES.dt.day <= 12)
    later = [*np.array(cells)[early].tolist(), "2024-03-04 05:06", "NA"]
    predicted, exported = read(later, settings=settings)[0], served(later, settings)
    for part in parts:
        truth, name = getattr(TIMES.dt, part).to_numpy(), f"when ({part})"
        np.testing.assert_array_equal(x[name], truth)
        expected = [*truth[early], {"weekday": 0, "hour": 5, "month": 3}[part], np.nan]
        np.testing.assert_array_equal(predicted[name], expected)
        np.testing.assert_array_equal(exported[name], expected)


@pytest.mark.parametrize("dtype", [int, float, "Int64"])
def test_numbers_in_memory_may_be_dates(dtype):
    x, _ = read(TIMES.dt.strftime("%Y%m%d").astype(int).astype(dtype), "booked")
    assert x["booked (weekday)"].tolist() == TIMES.dt.weekday.tolist()


@pytest.mark.parametrize(("order", "weekday"), [("dmy", 2), ("mdy", 0)])
def test_an_ambiguous_order_is_asked_for(order, weekday):
    cells = ["03/04/2024", "05/06/2024"]
    with pytest.raises(
        InputError, match=r"'03/04/2024' could have the day or the month.*date_order\.when=dmy"
    ):
        read(cells)
    assert read(cells, date_order={"when": order})[0]["when (weekday)"][0] == weekday


@pytest.mark.parametrize(
    ("trained_on", "cell"),
    [
        ("25/04/2024", "04/25/2024"),
        ("2024-04-25", "25/04/2024"),
        ("25/04/2024", "29/02/2023"),
        ("25/04/2024", "25/04/2024 13:00 AM"),
    ],
)
def test_a_later_date_that_does_not_fit_the_order_is_refused(trained_on, cell):
    _, settings = read([trained_on])
    with pytest.raises(InputError, match="is not a date with the"):
        read([cell], settings=settings)
    with pytest.raises(tf.errors.InvalidArgumentError, match="must hold dates with the"):
        served([cell], settings)


@pytest.mark.parametrize("slip", ["04/25/2024", "31/02/2024", "45000"])
def test_a_slip_among_dates_is_named(slip):
    with pytest.raises(
        InputError, match=f"row 120, column 'when': '{slip}' is not a date with the day first"
    ):
        read([*TIMES.dt.strftime("%d/%m/%Y"), slip])


@pytest.mark.parametrize("cells", [[20240101 + row % 28 for row in range(60)], ["1.2.10", "2.1.11"]])
def test_values_that_could_be_dates_or_codes_are_asked_about(cells):
    with pytest.raises(InputError, match="could be dates, or numbers or codes"):
        read(cells, "batch")
    assert "batch" in read(cells, "batch", columns={"batch": "category"})[0]


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("price", np.random.default_rng(0).integers(19_000_000, 21_000_000, 60), "number"),
        ("app_version", ["1.2.10", "2.1.11"], "category"),
        ("sort code", ["20-45-77", "40-47-84"], "category"),
        ("plan", ["May 5 offer", "March 2024"], "category"),
        ("refund_date", [20240304, None], "ignore"),
    ],
)
def test_other_columns_are_no_dates(name, cells, kind):
    assert read(cells, name)[1].columns[name] == kind


@pytest.mark.parametrize(
    ("cell", "kind", "value"), [("03/04/2024", "category", "03/04/2024"), ("20240304", "number", 20240304)]
)
def test_a_run_that_read_dates_as_something_else_goes_on_doing_so(cell, kind, value):
    assert read([cell], columns={"when": kind}, other_columns="ignore")[0]["when"].tolist() == [value]


@pytest.mark.parametrize("number", [45294, "45294.5", 1_704_240_000])
def test_a_date_as_a_count_of_days_or_seconds_is_pointed_out(caplog, number):
    assert read([number], "order_date")[1].columns["order_date"] == "number"
    assert "Column 'order_date' is read as numbers" in caplog.text


@pytest.mark.parametrize("is_network", [False, True])
def test_a_users_own_model_gets_its_dates_as_they_are_written(tmp_path, is_network):
    days = TIMES.dt.strftime("%Y%m%d").astype(int)
    pd.DataFrame({"date": days, "amount": 0.5, "label": [0, 1] * 60}).to_csv(
        tmp_path / "rows.csv", index=False
    )
    network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)]) if is_network else None
    x, *_ = labelled_data(
        SimpleNamespace(network=network, knows_columns=False), tmp_path / "rows.csv", Config()
    )
    assert list(x) == ["date", "amount"] and x["date"].tolist() == days.tolist()
