"""What a server does about probing, what it shows its operator, and what it passes on."""

import json
import shutil
import socket
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from aiohttp import ClientTimeout
from aiohttp.test_utils import make_mocked_request
from prometheus_client.parser import text_string_to_metric_families

import mtd_tf
from benchmarks.serve_soak import CALLER_HEADER, call, connect, republish, wait_for
from mtd_tf.serving import monitoring, rotator
from mtd_tf.serving.guard import Guard, caller_at
from mtd_tf.serving.monitoring import METRICS_PATH, Monitor
from mtd_tf.serving.rotator import Rotator
from mtd_tf.serving.upstream import Upstream
from mtd_tf.serving.watching import CALIBRATION_FILE
from tests.shortcuts import with_one_signature


@pytest.fixture(scope="module")
def pool(plain_members):
    return mtd_tf.RandomSubsetVotingModel(plain_members[:3], 3)


@pytest.fixture(scope="module")
def base(pool, digits, tmp_path_factory):
    with with_one_signature():
        return mtd_tf.export(pool, tmp_path_factory.mktemp("watched"), validation=digits[1][0]).parent


@pytest.fixture(scope="module")
def probes(pool, digits):
    """Altered copies of an image on which the members disagree."""
    x = digits[1][0].astype(int)
    blends = (x[:-1] + x[1:]) // 2
    start = blends[np.ptp(pool.member_labels(blends.astype(np.uint8)), axis=1).argmax()]
    return (start + np.random.default_rng(0).integers(-4, 5, (300, *start.shape))).clip(0, 255)


@pytest.fixture(scope="module")
def server(base):
    with mtd_tf.serve(base, port=0, on_probing="refuse", caller_header=CALLER_HEADER) as running:
        yield running


def ask(server, x, caller="alice"):
    with connect(server.port) as connection:
        return call(connection, "pool:predict", json.dumps({"instances": x.tolist()}).encode(), caller)


def get(server, path):
    with connect(server.port) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def samples(page):
    families = text_string_to_metric_families(page)
    return {
        (s.name.removeprefix("mtd_tf_"), *s.labels.values()): s.value for f in families for s in f.samples
    }


def metrics(server):
    return samples(get(server, METRICS_PATH)[1])


def test_by_default_a_prober_is_logged_once_and_still_answered(base, probes, caplog):
    with mtd_tf.serve(base, port=0) as server:
        assert {ask(server, probe[None])[0] for probe in probes[:100]} == {200}
    assert caplog.text.count("Probing by 127.0.0.1: ") == 1


def test_altered_copies_of_an_easy_image_are_logged_but_not_retries_or_honest_rows(
    server, pool, digits, caplog
):
    x, rng = digits[0][0], np.random.default_rng(0)
    easy = x[np.sort(pool.member_logits(x))[..., -1].min(axis=0).argmax()].astype(int)
    requests = {"retries": np.stack([easy] * 300), "honest": x[:300]}
    for size in (1, 8, 25):
        requests[f"by {size}"] = (easy + rng.integers(-size, size + 1, (300, *easy.shape))).clip(0, 255)
    assert {ask(server, rows, caller)[0] for caller, rows in requests.items()} == {200}
    logged = {line.split("'")[1] for line in caplog.messages if "altered copies" in line}
    assert logged == {"by 1", "by 8", "by 25"}


def test_only_the_prober_is_refused_even_by_a_new_version(base, probes, tmp_path):
    shutil.copytree(base / "1", tmp_path / "1")
    with mtd_tf.serve(tmp_path, port=0, on_probing="refuse", caller_header=CALLER_HEADER) as server:
        statuses = [ask(server, probe[None], "mallory")[0] for probe in probes[:100]]
        assert statuses == sorted(statuses) and {*statuses} == {200, 429}
        assert ask(server, probes[:1], "alice")[0] == ask(server, probes[:1], "")[0] == 200
        republish(tmp_path / "1")
        wait_for(server.port, 2)
        with connect(server.port) as connection:
            connection.request("POST", "/v1/models/pool:predict", b"{}", {CALLER_HEADER: "mallory"})
            response = connection.getresponse()
        assert (response.status, response.headers["Retry-After"]) == (429, "3600")


def test_a_whole_attack_in_one_request_gets_no_answer(server, probes):
    assert ask(server, probes, "in bulk")[0] == 429


def test_an_attack_in_a_request_small_enough_to_be_answered_first_is_the_last(server, probes):
    assert [ask(server, rows, "in parts")[0] for rows in (probes[:64], probes[64:128])][1] == 429


def test_the_refusal_does_not_point_at_the_input_that_set_off_the_alarm(server, probes):
    def answered(caller):
        return next(n for n, probe in enumerate(probes) if ask(server, probe[None], caller)[0] == 429)

    # All members vote, so the alarm comes at about the same input for each caller.
    counts = [answered(f"twin {number}") for number in range(10)]
    assert max(counts) - min(counts) > 3


def test_nothing_private_is_in_a_reply_or_the_metadata(server, probes):
    assert ask(server, probes[:1])[1]["predictions"][0].keys() == {"class_id", "label"}
    assert "watched" not in get(server, "/v1/models/pool/metadata")[1]


def test_metrics_count_requests_errors_and_answers(server, digits):
    before = metrics(server)
    labels = [row["label"] for row in ask(server, digits[0][0][:30], "counted")[1]["predictions"]]
    assert ask(server, np.zeros(1))[0] == 400 and get(server, "/nowhere")[0] == 404
    after = metrics(server)
    grown = {key: value - before.get(key, 0) for key, value in after.items()}
    assert all(grown["answers_total", label] == labels.count(label) for label in labels)
    assert grown["requests_total", "predict", "200"] == grown["errors_total", "bad request"] == 1
    assert grown["request_seconds_count", "predict"] == 2 and after["watching",] == after["version",] == 1
    assert not {"counted", "nowhere"} & {part for key in after for part in key}
    assert get(server, "/healthz") == (200, '{"status": "ok", "version": 1}')


def test_dissent_and_probing_are_published_late_and_dissent_with_noise(monkeypatch):
    monitor = Monitor()

    def after(shares):
        for share in shares:
            monitor.record_dissent(share)
        monitor.publish_batches()
        return samples(monitor.page().decode())

    monitor.record_probing("caller")
    early = after([1, 0] * 100)
    assert np.isnan(early["dissent_share",]) and early["probing_total", "caller"] == 0
    monkeypatch.setattr(monitoring, "_DISSENT_SECONDS", 0)
    monkeypatch.setattr(monitoring, "_PROBING_SECONDS", 0)
    first = after([])
    assert first["probing_total", "caller"] == 1 and after([1])["dissent_share",] == first["dissent_share",]
    published = [after([1, 0] * 100)["dissent_share",] for _ in range(100)]
    assert abs(np.mean(published) - 0.5) < 0.02 and np.std(published) > 3 / 200


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b'POST /v1/models/pool:predict HTTP/1.1\r\nContent-Length: 22\r\n%s{"inputs": {"PRIVATE"}', 400),
        (
            b'POST /v1/models/pool:predict HTTP/1.1\r\nContent-Length: 30\r\n%s{"instances": [{"PRIVATE":1}]}',
            400,
        ),
        (b"POST /v1/models/pool:predict HTTP/1.1\r\nContent-Encoding: PRIVATE\r\n%s", 415),
        (b"POST /v1/models/pool:predict HTTP/1.1\r\nContent-Length: 99999999\r\n%s", 413),
        (b"GET /PRIVATE HTTP/1.1\r\n%s", 404),
        (b"GET / HTTP/1.1\r\nPRIVATE\r\n%s", 400),
    ],
)
def test_each_refusal_is_logged_without_its_input(server, sent, status, caplog):
    with socket.create_connection(("127.0.0.1", server.port), timeout=20) as caller:
        caller.sendall(sent % b"Host: a\r\nX-Caller: \xff\xc2\x85bob\r\n\r\n")
        assert f" {status} ".encode() in caller.recv(100)
    assert (
        f": {status}, " in caplog.messages[0]
        and caplog.messages[0].isascii()
        and "PRIVATE" not in caplog.text
    )


def identified(header, *values):
    request = make_mocked_request("POST", "/", [(header, value) for value in values])
    return Guard("log", header, Monitor(), None).identify(request)


@pytest.mark.parametrize(
    ("header", "values", "name"),
    [
        ("X-Forwarded-For", ["192.0.2.1", "192.0.2.2, 192.0.2.3:4000"], "192.0.2.3"),
        ("X-Forwarded-For", ["[2001:db8::5]:80"], "2001:db8::/64"),
        ("X-Real-IP", ["::ffff:192.0.2.1"], "192.0.2.1"),
        ("Forwarded", ['for=192.0.2.1, for="[2001:db8::7]:1";proto=http'], "2001:db8::/64"),
        ("X-User", ["Doe, J\x1b"], r"'Doe, J\x1b'"),
        ("X-User", ["a" * 5000], repr("a" * 64)),
        ("X-Api-Key", ["abc"], "sha256:ba7816bf8f01"),
    ],
)
def test_a_caller_is_named_safely(header, values, name):
    assert identified(header, *values).name == name


def test_callers_are_told_apart_by_what_they_cannot_choose():
    assert caller_at("2001:db8::1") == caller_at("2001:db8::2") != caller_at("2001:db8:0:1::1")
    assert identified("X-User", "192.0.2.1").key != caller_at("192.0.2.1").key
    assert identified("X-Forwarded-For", "a, 192.0.2.1") == identified("X-Forwarded-For", "b, 192.0.2.1")


def test_a_version_without_a_calibration_is_served_and_says_how_to_get_one(base, probes, tmp_path, caplog):
    (shutil.copytree(base / "1", tmp_path / "1") / CALIBRATION_FILE).unlink()
    with mtd_tf.serve(tmp_path, port=0, on_probing="refuse") as server:
        assert ask(server, probes)[0] == 200 and metrics(server)["watching",] == 0
    (line,) = caplog.messages
    assert "not watched" in line and "mtd-tf export" in line


def test_a_second_server_upstream_answers_all_but_the_prober(base, server, digits, probes, caplog):
    x = digits[0][0][:9]
    with mtd_tf.serve(
        base, port=0, upstream=server.url, on_probing="refuse", caller_header=CALLER_HEADER
    ) as front:
        before = metrics(server).get(("requests_total", "predict", "200"), 0)
        reply = ask(front, x)
        assert [ask(front, probes, "mallory")[0], ask(front, x + 300.0)[0]] == [429, 400]
        assert metrics(server)["requests_total", "predict", "200"] == before + 1 and reply == ask(server, x)
        assert sum(count for key, count in metrics(front).items() if key[0] == "answers_total") == 9
        assert get(front, "/healthz")[0] == 200


def test_an_upstream_that_fails_is_explained_without_its_secrets(base, probes, caplog, monkeypatch):
    received, statuses, is_late = [], iter([307, 500, 400, 200, None]), threading.Event()

    class Mock(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            received.append((self.path, self.headers["Authorization"], self.headers[CALLER_HEADER]))
            if (status := next(statuses)) is None:
                is_late.wait(20)
                return
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(b"<p>" if status == 200 else json.dumps({"error": self.path}).encode())

    mock = HTTPServer(("127.0.0.1", 0), Mock)
    threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
    url = f"http://me:SECRET@127.0.0.1:{mock.server_port}/v1/models/other?key=SECRET"
    with mtd_tf.serve(base, port=0, upstream=url) as front:
        replies = [ask(front, probes[:1]) for _ in range(4)]
        with monkeypatch.context() as patch:
            patch.setattr("aiohttp.ClientTimeout", lambda **_: ClientTimeout(sock_read=0.1))
            replies.append(ask(front, probes[:1]))
        is_late.set()
        mock.shutdown()
        mock.server_close()
        replies += [ask(front, probes[:1]), get(front, "/healthz")]
    assert [status for status, _ in replies] == [502, 502, 400, 502, 504, 502, 502]
    assert set(received) == {("/v1/models/other:predict?key=SECRET", "Basic bWU6U0VDUkVU", None)}
    assert "SECRET" not in caplog.text + str(replies) and "cannot be reached" in caplog.text


@pytest.mark.parametrize(
    "url",
    [
        "",
        "localhost:8501",
        "ftp://a",
        "http://me:SECRET/x@a",
        "http://a:1/x@b",
        "http://a/v1/models/b/versions/1",
    ],
)
def test_a_mistyped_upstream_is_refused_and_not_shown(url):
    with pytest.raises(mtd_tf.InputError, match="must look like") as caught:
        Upstream(url)
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize(("status", "result"), [(0, "published"), (1, "failed")])
def test_endless_probing_leads_to_ever_rarer_rotations(status, result, monkeypatch):
    class Finished:
        returncode = status

        def __init__(self, *_, **__):
            starts.append(now)

        def poll(self):
            return status

    starts, results, turning = [], [], Rotator(["rotate"])
    monkeypatch.setattr(rotator.subprocess, "Popen", Finished)
    monkeypatch.setattr(rotator, "time", type("Clock", (), {"monotonic": lambda: now}))
    for now in range(0, 86_400, 60):  # noqa: B007
        turning.request()
        turning.poll(results.append)
    assert (np.diff(starts) - 60).tolist() == [600 * 2**step for step in range(7)] and results == [result] * 8


def test_one_rotation_runs_at_a_time_and_ends_with_the_server():
    turning = Rotator([sys.executable, "-c", "import time; time.sleep(60)"])
    processes = set()
    for _ in range(3):
        turning.request()
        turning.poll(pytest.fail)
        processes.add(turning._running[0])
    turning.close()
    assert [process.returncode for process in processes] == [-9]


def test_probing_starts_the_rotation_command_and_the_prober_is_refused(base, probes, monkeypatch, caplog):
    from mtd_tf.runs.commands import serve

    monkeypatch.setattr(serve, "_check_rotatable", lambda _: None)
    monkeypatch.setattr(serve, "_rotation_command", lambda *_: [sys.executable, "-c", "print('Done.')"])
    with mtd_tf.serve(base, port=0, on_probing="rotate") as server:
        assert ask(server, probes)[0] == 429
        for _ in range(200):
            if ("rotations_total", "published") in metrics(server):
                break
            time.sleep(0.1)
    assert "Rotation published: Done." in caplog.text
