"""A REST endpoint, played by a small server on the loopback interface."""

import io
import json
import threading
import time
from base64 import b64decode
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import mtd_tf
from mtd_tf.subjects import endpoint
from mtd_tf.subjects.settings import EndpointLimits

TABLE = pd.DataFrame({"links": np.arange(30) % 10, "kind": ["a", "b", "c"] * 10})
THREAT = {"threat.epsilon": 0.1, "threat.columns": {"links": {}}, "audit.effort": "quick"}
FAST = {"rate": 1e6}
ROW = {"links": np.zeros(1, np.float32), "kind": np.array(["a"], object)}


def described(dtype):
    return {"dtype": dtype, "tensor_shape": {"dim": [{"size": "-1", "name": ""}], "unknown_rank": False}}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        signatures = {
            "signature_def": {name: {"inputs": self.server.inputs} for name in self.server.signatures}
        }
        self.server.paths.append(self.path)
        self.answer(self.server.metadata, {"metadata": {"signature_def": signatures}})

    def do_POST(self):
        request, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        rows, server.signature_name = request["instances"], request.get("signature_name")
        server.paths.append(self.path)
        server.rows += rows
        server.authorization = self.headers["Authorization"]
        status = server.failures.pop(0) if server.failures else 200
        if status == "silence":
            server.released.wait()
        elif status == 200:
            self.answer(200, {"predictions": [{"label": server.label(row)} for row in rows]})
        else:
            self.answer(status, {"error": f"{self.path} {server.authorization} hunter2 is refused"})

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.send_header("Retry-After", self.server.retry_after)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(paths=[], rows=[], failures=[], metadata=200, released=threading.Event())
        server.inputs = {"links": described("DT_INT64"), "kind": described("DT_STRING")}
        server.signatures, server.retry_after = ["serving_default", "other"], "soon"
        server.label = lambda row: "spam" if row["links"] > 4 else "ham"
        server.url = f"http://ann:hunter2@127.0.0.1:{server.server_port}/v1/models/mail:predict?key=s3cret"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


@pytest.fixture
def waits(monkeypatch):
    """A clock that moves only by sleeping."""
    slept = []
    monkeypatch.setattr(endpoint, "time", SimpleNamespace(sleep=slept.append, monotonic=lambda: sum(slept)))
    return slept


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.assign(label=np.where(TABLE.links > 4, "spam", "ham")).to_csv("mail.csv", index=False)
    return "mail.csv"


@pytest.mark.parametrize("metadata", [200, 404])
def test_a_small_threat_is_searched_in_full_and_no_secret_is_kept(server, data, cli, tmp_path, metadata):
    server.metadata = metadata
    options = [part for key, value in THREAT.items() for part in ("--set", f"{key}={value}")]
    done = cli("evaluate", server.url, "--data", data, "--rate", 1e6, *options)
    report = json.loads((tmp_path / "mail-audit/report.json").read_text())
    # A value may pass one other, so only 0 to 2 and 7 to 9 cannot cross from 4 to 5.
    assert (report["status"], report["clean_accuracy"], report["worst_case_accuracy"]) == ("ok", 1, 0.6)
    assert server.authorization == "Basic YW5uOmh1bnRlcjI="
    assert set(server.paths) == {"/v1/models/mail/metadata?key=s3cret", "/v1/models/mail:predict?key=s3cret"}
    shown = done.output + "".join(file.read_text() for file in (tmp_path / "mail-audit").iterdir())
    assert "hunter2" not in shown and "s3cret" not in shown


@pytest.mark.parametrize("cap", [250, 500, 3000])
def test_the_cap_holds_and_leaves_the_audit_inconclusive(server, data, cap):
    overrides = THREAT | {"threat.columns": {"links": {}, "kind": {}}}
    report = mtd_tf.evaluate(server.url, data=data, overrides=overrides, limits=FAST | {"max_queries": cap})
    assert len(server.rows) <= cap
    assert report.status == "inconclusive"
    assert cap < 3000 or report.worst_case_accuracy == 0.6


def test_a_cap_too_small_for_the_clean_inputs_is_an_error(server, data):
    with pytest.raises(mtd_tf.InputError, match="--max-queries"):
        mtd_tf.evaluate(server.url, data=data, overrides=THREAT, limits=FAST | {"max_queries": 40})
    assert len(server.rows) <= 40


def test_requests_keep_to_the_rate_and_retries_wait_longer_and_count(server, waits):
    asked = endpoint.Endpoint(server.url, EndpointLimits(rate=4, max_queries=9, timeout=0.5))
    server.failures += [429, 503, "silence"]
    assert asked.reply(ROW) == {"label": ["ham"]}
    assert (waits, asked.queries_left) == ([0, 0.25, 0.5, 1, 2], 5)


@pytest.mark.parametrize(
    ("status", "message", "tries"), [(307, "redirects", 1), (400, "is refused", 1), (500, "HTTP 500", 4)]
)
def test_a_failure_is_named_without_secrets_and_a_redirect_is_not_followed(
    server, waits, status, message, tries
):
    server.failures += [status] * 9
    with pytest.raises(mtd_tf.InputError, match=message) as caught:
        endpoint.Endpoint(server.url, EndpointLimits()).reply(ROW)
    assert not any(secret in str(caught.value) for secret in ("hunter2", "s3cret", "YW5u"))
    assert len(server.paths) == 1 + tries


def test_a_url_that_names_no_model_is_refused_unsent(server, data):
    with pytest.raises(mtd_tf.InputError, match="must look like") as caught:
        mtd_tf.evaluate(server.url.replace("models/", ""), data=data, overrides=THREAT)
    assert "hunter2" not in str(caught.value) and not server.paths


def test_run_refuses_a_pickled_baseline_before_it_trains(cli, data, tmp_path):
    (tmp_path / "model.joblib").touch()
    done = cli("run", "--data", data, "--baseline", "model.joblib")
    assert done.exit_code == 2 and "pickle" in done.stderr
    assert not (tmp_path / "saved_models").exists()


def test_a_baseline_that_goes_down_is_left_out_and_the_audit_is_kept(server, waits):
    server.failures += [200] * 6 + [500] * 4
    labels, threat = np.where(TABLE.links > 4, "spam", "ham"), {"epsilon": 0.1, "columns": {"links": {}}}
    report = mtd_tf.audit(lambda x: (x.links > 4) * 1, TABLE, labels, threat=threat, baseline=server.url)
    assert report.worst_case_accuracy == 0.6
    assert "HTTP 500" in report.not_run["your model"]


@pytest.mark.parametrize("as_date", [False, True])
def test_a_retry_waits_as_long_as_the_server_asks(server, waits, as_date):
    asked = endpoint.Endpoint(server.url, EndpointLimits(rate=1e6))
    server.failures, server.retry_after = (
        [429],
        formatdate(time.time() + 40, usegmt=True) if as_date else "40",
    )
    asked.reply(ROW)
    assert 20 < waits[-1] <= 40


def test_a_lone_signature_is_called_by_its_name_and_several_are_asked_about(server):
    server.signatures = ["__saved_model_init_op", "classify"]
    endpoint.Endpoint(server.url, EndpointLimits()).reply(ROW)
    assert server.signature_name == "classify"
    server.signatures += ["embed"]
    with pytest.raises(mtd_tf.InputError, match=r"signatures \['classify', 'embed'\]"):
        endpoint.Endpoint(server.url, EndpointLimits())


def test_an_endpoint_of_strings_gets_images_as_files(server, tmp_path):
    for name, shade in (("dark", 100), ("dark", 125), ("light", 131), ("light", 160)):
        (tmp_path / "images" / name).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (6, 5), (shade,) * 3).save(tmp_path / "images" / name / f"{shade}.png")
    server.inputs = {"image_bytes": described("DT_STRING")}
    server.label = lambda row: (
        "light" if np.mean(Image.open(io.BytesIO(b64decode(row["b64"])))) > 128 else "dark"
    )
    overrides = {"threat.epsilon": "12/255", "audit.effort": "quick"}
    report = mtd_tf.evaluate(
        server.url, data=tmp_path / "images", overrides=overrides, limits=FAST, out=tmp_path / "out"
    )
    assert (report.clean_accuracy, report.worst_case_accuracy) == (1, 0.5)


@pytest.mark.parametrize("metadata", [200, 404])
def test_an_endpoint_gets_every_digit(server, tmp_path, metadata):
    table = TABLE.assign(time=1_700_000_000 + 7 * (np.arange(30) ** 2 % 31))
    table.assign(label=np.where(table.time % 2, "odd", "even")).to_csv(tmp_path / "rows.csv", index=False)
    server.metadata, server.inputs["time"] = metadata, described("DT_INT64")
    server.label = lambda row: "odd" if row["time"] % 2 else "even"
    report = mtd_tf.evaluate(
        server.url, data=tmp_path / "rows.csv", overrides=THREAT, limits=FAST, out=tmp_path / "out"
    )
    assert (report.exhaustive, report.worst_case_accuracy) == (True, 1)
