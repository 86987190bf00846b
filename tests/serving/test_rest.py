"""The expected forms are those of TF Serving's `json_tensor.cc`."""

import json

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from mtd_tf import InputError
from mtd_tf.modalities.table.reading.reader import typed_columns
from mtd_tf.modalities.table.settings import TableSettings
from mtd_tf.serving.rest import MOST_ROWS, parse_request, read_inputs, reply_body, request_body

TABLE = {"weight (g)": tf.TensorSpec([None]), "kind": tf.TensorSpec([None], tf.string)}
BYTES = {"inputs": tf.TensorSpec([None, 2], tf.uint8)}
FLOATS = {"inputs": tf.TensorSpec([None])}
TEXT = {"inputs": tf.TensorSpec([None], tf.string)}


def read(body, specs):
    return read_inputs(parse_request(body.encode()), specs, {"kind": ("False", "True")})


@pytest.mark.parametrize(
    "body",
    [
        '{"instances": [{"kind": "é", "weight (g)": 2}, {"weight (g)": NaN, "kind": {"b64": "/w=="}}]}',
        '\ufeff{"inputs": {"kind": [{"b64": "w6k"}, {"b64": "/w\\n=="}], "weight (g)": [2.0, NaN], "id": 1}}',
    ],
)
def test_rows_and_columns_give_the_same_arrays(body):
    arrays = read(body, TABLE)
    np.testing.assert_array_equal(arrays["weight (g)"], np.float32([2, np.nan]), strict=True)
    assert arrays["kind"].tolist() == ["é".encode(), b"\xff"]


@pytest.mark.parametrize(
    "content",
    [{"instances": [[0, 255]]}, {"instances": [{"inputs": [0, 255]}]}, {"inputs": [[0, 255]]}],
)
def test_a_single_input_needs_no_name(content):
    np.testing.assert_array_equal(
        read(json.dumps(content), BYTES)["inputs"], np.uint8([[0, 255]]), strict=True
    )


@pytest.mark.parametrize(
    ("body", "specs", "message"),
    [
        ("", BYTES, "JSON Parse error"),
        pytest.param("[" * 100_000, BYTES, "JSON Parse error", id="deep"),
        ("[1]", BYTES, "Missing 'inputs' or 'instances' key"),
        ('{"inputs": [[1, 2]], "instances": [[1, 2]]}', BYTES, "only one of"),
        ('{"inputs": [[1, 2]], "signature_name": 1}', BYTES, "must be a string"),
        ('{"instances": []}', BYTES, "at least one"),
        ('{"instances": [[1, 300]]}', BYTES, "does not fit in uint8"),
        ('{"instances": [[1, -1]]}', BYTES, "does not fit in uint8"),
        ('{"instances": [[1, 0.5]]}', BYTES, "0.5 .* expected type: uint8"),
        ('{"instances": [[1, true]]}', BYTES, "true .* expected type"),
        ('{"instances": [[1, 2], [3]]}', BYTES, "same length"),
        ('{"instances": [1, 2]}', BYTES, r"shape \[any, 2\]. Received: \[2\]"),
        ('{"instances": [1e39]}', FLOATS, "does not fit in float32"),
        ('{"instances": ["1"]}', FLOATS, "expected type: float32"),
        ('{"instances": [null]}', TEXT, "Only a table's columns may have gaps"),
        ('{"instances": [1]}', TEXT, "expected type: string"),
        ('{"instances": [{"b64": "*"}]}', TEXT, "Unable to base64 decode"),
        ('{"instances": ["\\ud800"]}', TEXT, "UTF-8"),
        pytest.param(json.dumps({"inputs": [""] * (MOST_ROWS + 1)}), TEXT, "10,001 rows", id="long"),
        ('{"instances": [[1, "a"]]}', TABLE, "names each input"),
        ('{"instances": [{"kind": "a"}]}', TABLE, r"element: 0 .* Missing named input: weight \(g\)"),
        ('{"instances": [{"Kind": "a", "weight (g)": 1}]}', TABLE, "Did you mean 'kind'"),
        ('{"inputs": {"weight (g)": [1]}}', TABLE, "Missing named input: kind"),
    ],
)
def test_a_bad_request_is_told_its_fault(body, specs, message):
    with pytest.raises(InputError, match=message):
        read(body, specs)


def test_null_and_booleans_are_read_as_predict_reads_them():
    columns = {"weight (g)": [True, None, False, 2.5], "kind": [None, True, "a", False]}
    settings = TableSettings(columns={"weight (g)": "number", "kind": "category"})
    expected, _ = typed_columns(pd.DataFrame(columns), settings, "the table")
    arrays = read(json.dumps({"inputs": columns}), TABLE)
    np.testing.assert_array_equal(arrays["weight (g)"], expected["weight (g)"])
    assert [cell.decode() for cell in arrays["kind"]] == expected["kind"].tolist()


@pytest.mark.parametrize("by_row", [True, False])
def test_a_request_that_is_passed_on_holds_the_same_arrays_and_no_null(by_row):
    arrays = read(
        '{"inputs": {"weight (g)": [0.1, null, true], "kind": ["é", null, {"b64": "/w=="}]}}', TABLE
    )
    body = request_body("other", arrays, by_row=by_row).decode()
    np.testing.assert_equal(read(body, TABLE), arrays)
    assert "null" not in body and "true" not in body and ("instances" in body) == by_row


KEYS = st.sampled_from(["b64", "inputs", *TABLE])
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=6,
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["inputs", "instances"]), ANY_JSON, st.sampled_from([TABLE, BYTES, FLOATS, TEXT]))
def test_any_json_is_refused_or_fits_the_signature(key, value, specs):
    try:
        arrays = read(json.dumps({key: value}), specs)
    except InputError:
        return
    assert all(spec.is_compatible_with(tf.constant(arrays[name])) for name, spec in specs.items())


def test_replies_hold_whatever_outputs_there_are():
    outputs = {
        "label": np.array(["é".encode()], object),
        "raw_bytes": np.array([b"\xff"], object),
        "unsure": np.array([True]),
        "scores": np.float32([[0.2, 0.8]]),
    }
    row = {"label": "é", "raw_bytes": {"b64": "/w=="}, "unsure": True, "scores": [0.2, 0.8]}
    assert json.loads(reply_body(outputs, by_row=True)) == {"predictions": [row]}
    assert json.loads(reply_body(outputs, by_row=False)) == {"outputs": {name: [row[name]] for name in row}}
    assert reply_body({"only": np.float32([np.nan])}, by_row=True) == b'{"predictions": [NaN]}'
