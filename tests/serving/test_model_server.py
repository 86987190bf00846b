"""Against the real TF Serving, where it is installed."""

import json
import shutil
import socket
import subprocess
import time
import urllib.request

import grpc
import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

import mtd_tf

pytestmark = pytest.mark.skipif(
    not shutil.which("tensorflow_model_server"), reason="TF Serving is not installed"
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def server(small_run):
    base, rest, rpc = mtd_tf.publish(small_run).parent, free_port(), free_port()
    options = [f"--port={rpc}", f"--rest_api_port={rest}", "--model_name=pool", f"--model_base_path={base}"]
    with subprocess.Popen(["tensorflow_model_server", *options]) as process:
        try:
            yield base, f"http://127.0.0.1:{rest}/v1/models/pool:predict", f"127.0.0.1:{rpc}"
        finally:
            process.kill()


def post(url, body):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(120):
        try:
            return json.load(opener.open(url, body, timeout=10))
        except OSError:
            time.sleep(0.5)
    raise AssertionError("the server did not answer")


def test_it_answers_over_rest_and_grpc(server, digits):
    (base, url, address), (x, y) = server, digits[1]
    assert set(post(url, (base / "request.json").read_bytes())["predictions"][0]) == {"label", "class_id"}
    rows = post(url, json.dumps({"instances": x.tolist()}).encode())["predictions"]
    assert np.mean([row["class_id"] for row in rows] == y) > 0.85
    request = predict_pb2.PredictRequest(model_spec={"name": "pool", "signature_name": "uint8"})
    request.inputs["inputs"].CopyFrom(tf.make_tensor_proto(x))
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        answer = prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request, timeout=30)
    assert np.mean(tf.make_ndarray(answer.outputs["class_id"]) == y) > 0.85
