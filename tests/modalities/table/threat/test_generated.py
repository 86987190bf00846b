"""Generated threats: the judge, the list, the searches and the cover agree with brute force over every row."""

from itertools import product

import keras
import numpy as np
import pandas as pd
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.defense.classifiers import as_tensors
from mtd_tf.defense.member import Member
from mtd_tf.modalities.table import TABLE
from mtd_tf.threats.settings import ThreatSettings

NAN, INF = np.nan, np.inf
SEEDED = settings(derandomize=True, deadline=None, phases=[Phase.generate])
KINDS = ["x", "y", "z"]
COUNTS = ["a", "b", "c"]
DERIVED, BOUNDED, BY_KIND = "rate == a / b", "c / b <= 2", "kind == 'x' implies c < 3"


def same(first, second):
    return (first == second) | (pd.isna(first) & pd.isna(second))


def as_columns(rows):
    return {name: rows[name].to_numpy(object if name == "kind" else "float32") for name in rows}


def quotient(top, bottom):
    with np.errstate(all="ignore"):
        return np.float32(top) / np.float32(bottom)


def keeps_inequalities(rows, at_zero):
    is_open = rows.b.isna() | rows.c.isna() | ((rows.b == 0) & (at_zero is not None))
    return {BOUNDED: is_open | np.isfinite(rows.c / rows.b) & (rows.c / rows.b <= 2),
            BY_KIND: (rows.kind != "x") | ~(rows.c >= 3)}  # fmt: skip


def real_rows(gappy, at_zero, at_gap, loses_rate):
    """Counts from 0 to 3. `at_zero` stands in for a division by zero; without it, no real row has one."""
    counts = ([*range(4), *([NAN] if name in gappy else [])] for name in COUNTS)
    rows = pd.DataFrame(product(*counts, KINDS), columns=[*COUNTS, "kind"])
    rows = rows[np.all([*keeps_inequalities(rows, at_zero).values()], axis=0)]
    rows = rows[(rows.b != 0) | (at_zero is not None)]
    rate = np.select(
        [rows.a.isna() | rows.b.isna(), rows.b == 0], [at_gap, at_zero or 0], quotient(rows.a, rows.b)
    )
    rows = rows.assign(rate=rate)
    return pd.concat(
        [rows, rows[rows.b.notna() & rows.a.notna() & (rows.b != 0)].assign(rate=NAN)[:loses_rate]]
    )


def every_row(row):
    """Far more than any of the threats allows."""
    values = [-1, 0, 0.5, 1, 2, 3, 4, NAN]
    rows = pd.DataFrame(product(values, values, values, KINDS), columns=[*COUNTS, "kind"])
    rates = (quotient(rows.a, rows.b), 0, -1, NAN, INF, 7, row.rate)
    return pd.concat([rows.assign(rate=np.float32(rate)) for rate in rates], ignore_index=True)


def is_allowed(row, rows, real, data, threat):
    """The manual's definition."""
    norm, epsilon, relations = threat["norm"], threat["epsilon"], threat["relations"]
    changed = {name: ~same(rows[name], row[name]) for name in rows}
    allowed, squares = ~changed["kind"], 2.0 * changed["kind"]
    if "kind" in threat["columns"]:
        allowed |= rows.kind.isin(threat["columns"]["kind"]["values"])
    for name in COUNTS:
        rule, seen = threat["columns"].get(name), np.sort(real[name].dropna())
        median = seen[(len(seen) - 1) // 2]
        old, new = (median if np.isnan(row[name]) else row[name]), rows[name].fillna(median).to_numpy()
        fits = np.full(len(rows), rule is not None)
        if rule is not None:
            ends = (-INF, INF) if norm == "l0" else (seen[0], seen[-1])
            fits &= (rule.get("min", ends[0]) <= new) & (new <= rule.get("max", ends[1])) & (new % 1 == 0)
            fits &= {"up": new >= old, "down": new <= old}.get(rule.get("direction"), True)
            fits &= rows[name].notna() | (not rule and real[name].isna().any())
            passed = (seen > np.minimum(old, new)[:, None]) & (seen < np.maximum(old, new)[:, None])
            fits &= (passed.mean(axis=1) <= epsilon) | (norm != "linf")
        allowed &= fits | ~changed[name]
        squares += ((new - old) / np.ptp(seen)) ** 2 * rows[name].notna() + (
            rows[name].isna() != np.isnan(row[name])
        )
    most = epsilon if norm == "l0" else threat["max_columns"] or 4
    allowed &= sum(changed[name].astype(int) for name in [*COUNTS, "kind"]) <= most
    if norm == "l2":
        allowed &= squares <= epsilon**2
    for relation, holds in keeps_inequalities(rows, data["at_zero"]).items():
        allowed &= holds | (relation not in relations)
    if DERIVED not in relations:
        return allowed & ~changed["rate"]
    has_gap, is_result = rows.a.isna() | rows.b.isna(), same(rows.rate, quotient(rows.a, rows.b))
    is_filled = same(rows.rate, data["at_zero"]) & (data["at_zero"] is not None)
    is_real = np.select(
        [has_gap, rows.b == 0],
        [same(rows.rate, data["at_gap"]), is_filled],
        is_result | (rows.rate.isna() & bool(data["loses_rate"])),
    )
    return allowed & np.where(changed["a"] | changed["b"], is_real, ~changed["rate"])


RULES = [{}, {}, {"direction": "up"}, {"direction": "down"}, {"min": -1, "max": 4}, {"min": 1}]
DATA = st.fixed_dictionaries({
    "gappy": st.sets(st.sampled_from(COUNTS)),
    "at_zero": st.sampled_from([0.0, NAN, INF, None]),
    "at_gap": st.sampled_from([NAN, -1.0]),
    "loses_rate": st.integers(0, 1),
})  # fmt: skip


@st.composite
def cases(draw):
    """The real rows, how they were made, a threat's settings, the threat, and one of the rows."""
    norm, data = draw(st.sampled_from(["linf", "linf", "l2", "l0"])), draw(DATA)
    # A list needs ends, and the oracle knows no length for a derived column.
    rules = [{"min": -1, "max": 4}, {"direction": "up", "max": 3}] if norm == "l0" else RULES
    columns = {name: draw(st.sampled_from(rules)) for name in COUNTS if draw(st.integers(0, 3))}
    if draw(st.booleans()) or not columns:
        columns["kind"] = {"values": draw(st.sampled_from([KINDS, ["x"], ["y", "z"]]))}
    stated = {
        "norm": norm,
        "epsilon": draw(st.sampled_from({"linf": [1, 0.01, 0.3], "l2": [0.7, 1.1, 1.6], "l0": [1, 2]}[norm])),
        "columns": columns,
        "max_columns": None if norm == "l0" else draw(st.sampled_from([None, 1, 2])),
        "relations": [DERIVED] * (norm != "l2" and draw(st.integers(0, 3)) < 3)
        + [relation for relation in (BOUNDED, BY_KIND) if draw(st.booleans())],
    }
    real = real_rows(**data)
    try:
        threat = TABLE.threat(ThreatSettings(**stated), as_columns(real))
    except InputError as error:
        assume("allows no change" not in str(error))
        raise
    return real, data, stated, threat, real.iloc[[draw(st.integers(0, len(real) - 1))]]


def repeated(row, like):
    return inputs.take(as_columns(row), np.zeros(inputs.count(like), int))


def as_set(x, kept):
    return {*map(str, (pd.DataFrame(x)[kept].replace(-0.0, 0.0)).to_numpy().tolist())}


@settings(SEEDED, max_examples=60)
@given(cases())
def test_the_judge_and_the_list_hold_exactly_the_allowed_rows(case):
    real, data, stated, threat, row = case
    rows = every_row(row.iloc[0])
    truth, x = is_allowed(row.iloc[0], rows, real, data, stated).to_numpy(), as_columns(rows)
    assert as_set(x, threat.allows(repeated(row, x), x)) == as_set(x, truth)
    changes = threat.every_change(as_columns(row))
    listed = inputs.join([*changes.batches])
    assert as_set(listed, threat.allows(repeated(row, listed), listed)) == as_set(x, truth)
    assert changes.size >= len(as_set(x, truth))


@settings(SEEDED, max_examples=20)
@given(cases())
def test_searches_propose_only_allowed_rows(case):
    real, data, stated, threat, row = case
    x, rng = inputs.take(as_columns(row), np.zeros(8, int)), np.random.default_rng(0)
    drawn = threat.sample(x, rng)
    for found in (drawn, threat.edits(x, drawn, most=6, rng=rng)[0]):
        assert is_allowed(row.iloc[0], pd.DataFrame(found), real, data, stated).all()


@settings(SEEDED, max_examples=12)
@given(cases())
def test_the_cover_holds_every_allowed_row(case):
    real, data, stated, threat, row = case
    rows = every_row(row.iloc[0])
    allowed = as_columns(rows[is_allowed(row.iloc[0], rows, real, data, stated)])
    encoder = TABLE.builder.encoder(as_columns(real), np.zeros(len(real), int), keyed=False, shared=False)
    body = keras.Sequential([keras.Input(encoder.output.shape[1:]), keras.layers.Dense(2)])
    cover, encoded = (
        threat.cover(Member(encoder, body, "member"), as_columns(row)),
        encoder(as_tensors(allowed)),
    )
    assert ((cover.low <= encoded.numpy()) & (encoded.numpy() <= cover.high)).all()
    for slope in np.random.default_rng(0).normal(size=(8, *cover.centre.shape)):
        assert cover.least(slope, 0 * slope)[0] <= (slope * encoded.numpy()).sum(axis=1).min() + 1e-5
