"""What one request, and many, may cost a server."""

import asyncio
import base64
import gzip
import json
import socket
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import mtd_tf
from benchmarks.serve_soak import call, connect
from mtd_tf.serving import routes, scheduler
from mtd_tf.serving.rest import TooLarge
from mtd_tf.serving.scheduler import Scheduler, Unavailable
from mtd_tf.serving.servable import Servable
from mtd_tf.serving.work import planned
from tests.serving.sample import png_header, save_adder

STRINGS = {"inputs": tf.TensorSpec([None], tf.string)}
STRIPS = {"signal": tf.TensorSpec([None, None, 1]), "beats": tf.TensorSpec([None, None], tf.int32)}
PREDICT = "/v1/models/pool:predict"


def plan_for(strings, member_shape=(), scale=1):
    return planned({"inputs": np.array(strings, object)}, STRINGS, member_shape, scale)


def test_a_long_text_shares_its_slice_with_few_others_and_no_row_is_lost():
    texts = [b"a" * (20_000 if row % 700 == 9 else 5) for row in range(2000)]
    parts = [texts[rows] for rows in plan_for(texts).slices]
    assert [text for part in parts for text in part] == texts and len(parts) < 15
    assert max(len(part) * max(map(len, part)) for part in parts) <= 125_000
    assert plan_for(texts[:3]).is_light and not plan_for(texts[:100]).is_light


def test_a_large_file_is_decoded_alone_and_never_beside_another():
    jpeg = tf.io.encode_jpeg(tf.zeros((2100, 2100, 1), tf.uint8)).numpy()
    assert plan_for([jpeg, png_header(7000, 7000), jpeg], (8, 8, 1)).slices == [
        *map(slice, range(3), range(1, 4))
    ]
    assert not plan_for([jpeg], (8, 8, 1)).is_light


@pytest.mark.parametrize(
    ("strings", "member_shape", "message"),
    [
        (["é".encode() * 20_000] * 201, (), "4,020,000 characters"),
        ([png_header(7000, 7000)] * 3, (8, 8, 1), "147,000,000 pixels"),
        ([png_header(1, 1)] * 2000, (224, 224, 3), "100,352,000 pixels"),
    ],
)
def test_too_much_work_is_refused_unless_the_limit_is_raised(strings, member_shape, message):
    with pytest.raises(TooLarge, match=message):
        plan_for(strings, member_shape)
    assert plan_for(strings, member_shape, scale=2).slices


def test_beats_count_as_rows():
    def plan(strips, beats):
        request = {"signal": np.zeros((strips, beats, 1)), "beats": np.zeros((strips, beats), int)}
        return planned(request, STRIPS, (1, 1), 1)

    assert plan(1, 20).is_light and not plan(1, 5000).is_light
    with pytest.raises(mtd_tf.InputError, match="10,000 positions"):
        plan(1000, 11)


@pytest.fixture(scope="module")
def server(exported_digits):
    with mtd_tf.serve(exported_digits, port=0) as running:
        yield running


def files(*contents):
    rows = [{"b64": base64.b64encode(content).decode()} for content in contents]
    return json.dumps({"signature_name": "encoded", "instances": rows}).encode()


ROW = json.dumps({"inputs": [[[[0]] * 8] * 8]}).encode()
REQUESTS = {
    "gzip": (gzip.compress(ROW), "gzip", 200, "outputs"),
    "deflate": (zlib.compress(ROW + b" " * 10**6), "deflate", 200, "outputs"),
    "cut short": (gzip.compress(ROW)[:-9], "gzip", 400, "cut short"),
    "not packed": (ROW, "gzip", 400, "not encoded as its headers say"),
    "brotli": (ROW, "br", 415, "gzip or deflate"),
    "lists": (gzip.compress(b"[" + b"[]," * 3_000_000), "gzip", 413, "lists and objects"),
    "pixels": (files(*[png_header(7000, 7000)] * 40), "identity", 413, "1,960,000,000 pixels"),
    "damaged": (files(b"\xff\xd8\xff\xe0"), "identity", 400, '"A JPEG\'s header is damaged."'),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_a_request_is_answered_or_told_why_not(server, name):
    body, encoding, status, words = REQUESTS[name]
    with connect(server.port) as connection:
        connection.request("POST", PREDICT, body, {"Content-Encoding": encoding})
        response = connection.getresponse()
        assert response.status == status and words in response.read().decode()


def opened(server, sent=b""):
    caller = socket.create_connection(("127.0.0.1", server.port), timeout=20)
    caller.sendall(sent)
    return caller


@pytest.mark.parametrize("sent", [b"", b"POST /v1/mod", b"GET /v1/models/pool HTTP/1.1\r\nHost: a\r\n\r\n"])
def test_an_idle_or_slow_connection_is_closed(server, sent, monkeypatch):
    monkeypatch.setattr(routes, "_IDLE_SECONDS", 0.3)
    with opened(server, sent) as caller, caller.makefile("rb") as stream:
        assert (b"AVAILABLE" in stream.read()) == sent.startswith(b"GET")


def test_of_too_many_connections_the_oldest_gives_way(server, monkeypatch):
    monkeypatch.setattr(routes, "_MOST_CONNECTIONS", 1)
    with (
        opened(server, b"GET /v1/models/pool HTTP/1.1\r\nHost: a\r\n\r\n") as old,
        connect(server.port) as new,
    ):
        assert old.recv(1)
        assert call(new, "pool")[0] == 200
        with old.makefile("rb") as stream:
            stream.read()
        assert call(new, "pool")[0] == 200


class EndlessWork:
    """In place of a model's work: heavy steps, until they are no longer asked for."""

    def __init__(self):
        self.started, self.dropped = threading.Event(), threading.Event()

    def __call__(self, *_):
        try:
            for _ in range(3000):
                yield None
                self.started.set()
                self.dropped.wait(0.01)
            yield b"{}"
        except GeneratorExit:
            self.dropped.set()


def test_work_is_dropped_when_its_caller_leaves(server, monkeypatch):
    monkeypatch.setattr(Servable, "steps", work := EndlessWork())
    with connect(server.port) as connection:
        connection.request("POST", PREDICT, b"{}")
        assert work.started.wait(20)
    assert work.dropped.wait(20)


def test_closing_turns_away_the_work_that_is_left(tmp_path, monkeypatch):
    save_adder(tmp_path / "1", 1)
    monkeypatch.setattr(Servable, "steps", work := EndlessWork())
    with (
        mtd_tf.serve(tmp_path, port=0) as server,
        connect(server.port) as connection,
        ThreadPoolExecutor() as thread,
    ):
        reply = thread.submit(call, connection, "pool:predict", "{}")
        assert work.started.wait(20)
        server.close()
        assert reply.result() == (503, {"error": "The server is stopping."})


def test_heavy_requests_wait_in_a_bounded_queue_and_light_ones_pass_them(monkeypatch):
    monkeypatch.setattr(scheduler, "_MOST_HEAVY", 2)
    may_finish = threading.Event()

    def heavy():
        yield None
        may_finish.wait(20)
        yield b"heavy"

    async def crowd():
        queue = Scheduler(1)
        tasks = [asyncio.create_task(queue.reply(heavy())) for _ in range(3)]
        (refused,), waiting = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        assert isinstance(refused.exception(), Unavailable)
        assert await queue.reply(iter([b"light"])) == b"light" and not any(task.done() for task in waiting)
        may_finish.set()
        assert await asyncio.gather(*waiting, queue.reply(iter([b"again"]))) == [b"heavy", b"heavy", b"again"]
        assert await queue.reply(heavy()) == b"heavy"
        queue.close()

    asyncio.run(crowd())


def test_a_request_that_takes_too_long_is_turned_away(monkeypatch):
    monkeypatch.setattr(scheduler, "_SECONDS_TO_ANSWER", 0.1)
    with pytest.raises(Unavailable, match=r"no answer within 0\.1 seconds"):
        asyncio.run(Scheduler(1).reply(EndlessWork()()))
