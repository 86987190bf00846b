import base64
import gzip
import json
import weakref

import numpy as np
import pytest
import tensorflow as tf

import mtd_tf
from benchmarks.serve_soak import call, connect, republish
from mtd_tf import InputError
from mtd_tf.serving.servable import Watcher
from tests.serving.sample import save_adder


@pytest.fixture(scope="module")
def server(exported_digits):
    with mtd_tf.serve(exported_digits, port=0, max_request_mb=1) as running:
        yield running


@pytest.fixture
def connection(server):
    with connect(server.port) as opened:
        yield opened


def amount(watcher):
    return json.loads(next(watcher.live.steps(b'{"inputs": [0]}')))["outputs"][0]


def test_every_form_of_request_gets_the_models_answers(server, connection, plain_members, digits):
    x = digits[0][0][:600]
    ids = np.argmax(plain_members[0](x), axis=1).tolist()
    labels = ["abcdefghié"[i] for i in ids]
    rows = [{"class_id": i, "label": label} for i, label in zip(ids, labels, strict=True)]
    files = [{"b64": base64.b64encode(tf.io.encode_png(image).numpy()).decode()} for image in x[:5]]
    for path, request, reply in (
        ("pool", {"instances": x.tolist()}, {"predictions": rows}),
        (
            "pool",
            {"inputs": x.tolist(), "signature_name": "uint8"},
            {"outputs": {"class_id": ids, "label": labels}},
        ),
        ("pool/versions/1", {"instances": files, "signature_name": "encoded"}, {"predictions": rows[:5]}),
    ):
        assert call(connection, f"{path}:predict", json.dumps(request)) == (200, reply)
    assert server.url == f"http://127.0.0.1:{server.port}/v1/models/pool"


def test_status_and_metadata_have_tf_servings_form(connection):
    state = {"version": "1", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    assert (
        call(connection, "pool")
        == call(connection, "pool/versions/1")
        == (200, {"model_version_status": [state]})
    )
    metadata = call(connection, "pool/metadata")[1]
    assert metadata["model_spec"] == {"name": "pool", "signature_name": "", "version": "1"}
    files = metadata["metadata"]["signature_def"]["signature_def"]["encoded"]["inputs"]["inputs"]
    assert files["dtype"] == "DT_STRING"
    assert files["tensor_shape"] == {"dim": [{"size": "-1", "name": ""}], "unknown_rank": False}


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("other", None, 404, "Could not find any versions of model other"),
        ("pool/versions/0", None, 404, "Could not find version 0 of model pool"),
        ("other:predict", "{}", 404, "Servable not found for request: Latest(other)"),
        ("pool/versions/2:predict", "{}", 404, "Servable not found for request: Specific(pool, 2)"),
        ("pool/labels/stable:predict", "{}", 400, "Unrecognized servable version label"),
        ("pool:predict", None, 400, "Malformed request: GET /v1/models/pool:predict"),
        ("pool:classify", "{}", 400, "The model has no classify signature"),
        (
            "pool:predict",
            '{"inputs": 1, "signature_name": "x"}',
            400,
            'Serving signature name: "x" not found',
        ),
        (
            "pool:predict",
            json.dumps({"inputs": [[[[300]] * 8] * 8]}),
            400,
            "`inputs` must be pixels from 0 to 255.",
        ),
    ],
)
def test_errors_have_tf_servings_status(connection, path, body, status, message):
    found, reply = call(connection, path, body)
    assert found == status and reply["error"].startswith(message) and "node" not in reply["error"]


@pytest.mark.parametrize("form", ["whole", "chunked", "compressed"])
def test_a_request_over_the_limit_is_refused_however_it_is_sent(connection, form):
    body = b" " * (2**20 + 1)
    sent = {"whole": body, "chunked": iter([body[:9], body[9:]]), "compressed": gzip.compress(body)}[form]
    connection.request(
        "POST", "/v1/models/pool:predict", sent, {"Content-Encoding": "gzip"} if form == "compressed" else {}
    )
    response = connection.getresponse()
    assert response.status == 413 and "1,048,576 bytes" in json.load(response)["error"]


def test_an_old_version_is_freed(tmp_path):
    save_adder(tmp_path / "1", 1)
    watcher = Watcher(tmp_path)
    session = watcher.live._calls["serving_default"]._run._session
    held = [weakref.ref(session), weakref.ref(session.graph)]
    del session
    republish(tmp_path / "1")
    watcher.poll()
    assert watcher.live.number == 2 and [reference() for reference in held] == [None, None]


def test_a_version_that_is_copied_slowly_goes_live_once_it_is_whole(tmp_path, caplog):
    save_adder(tmp_path / "1", 1)
    watcher = Watcher(tmp_path)
    save_adder(tmp_path / "002", 2)
    weights = next(tmp_path.glob("002/variables/*.data-*"))
    whole = weights.read_bytes()
    weights.write_bytes(whole[:2])
    watcher.poll()
    watcher.poll()
    assert (amount(watcher), watcher.failed, caplog.text.count("cannot be served")) == (1, 2, 1)
    weights.write_bytes(whole)
    watcher.poll()
    assert (amount(watcher), watcher.failed) == (2, None)


def test_a_model_that_touches_files_is_never_loaded(tmp_path):
    save_adder(tmp_path / "1", 1)
    watcher = Watcher(tmp_path)
    save_adder(tmp_path / "2", 2, lambda: tf.io.write_file(str(tmp_path / "touched"), ""))
    watcher.poll()
    with pytest.raises(InputError, match="WriteFile"):
        mtd_tf.serve(tmp_path, port=0)
    assert amount(watcher) == 1 and not (tmp_path / "touched").exists()


def test_what_cannot_be_served_is_explained(cli, server, small_run, tmp_path):
    for arguments, message in (
        ([small_run], "mtd-tf export"),
        ([tmp_path], "no numbered version"),
        ([server.base / "1"], "is one version"),
        ([server.base, "--port", server.port], "Try another --port"),
        ([small_run, "--host", ""], "--host is empty"),
        ([small_run, "--max-request-mb", 0], "must be from"),
    ):
        result = cli("serve", *arguments)
        assert result.exit_code == 2 and message in result.stderr
