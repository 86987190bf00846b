import io

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.src.applications.convnext import ConvNeXt
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

import mtd_tf
from mtd_tf.core.saved_models import version_numbers
from mtd_tf.defense.vote_rule import VoteRule
from mtd_tf.modalities.catalog import MODALITIES
from mtd_tf.modalities.image.settings import ImageSettings
from mtd_tf.serving.export import check_exportable
from tests.networks import voters
from tests.serving.c_loader import answers_from_cpp
from tests.serving.sample import png_header

LABELS = np.array([[0, 0, 1, 1, 2], [2, 2, 2, 1, 1], [1] * 5, [0, 1, 2, 0, 1]])


@pytest.fixture(scope="module")
def split_vote(tmp_path_factory):
    keras.utils.set_random_seed(7)
    members, x = voters(LABELS, 3)
    return mtd_tf.export(
        mtd_tf.RandomSubsetVotingModel(members, 3), tmp_path_factory.mktemp("votes"), "abé"
    ), x


@pytest.fixture(scope="module")
def keyed_export(keyed_members, tmp_path_factory):
    return mtd_tf.export(mtd_tf.RandomSubsetVotingModel(keyed_members, 3), tmp_path_factory.mktemp("keyed"))


@pytest.fixture(scope="module")
def loaded(keyed_export):
    return tf.saved_model.load(str(keyed_export))


def encoded(image, kind="PNG"):
    content = io.BytesIO()
    image.save(content, kind)
    return content.getvalue()


def test_fresh_processes_with_only_tensorflow_draw_differently(split_vote, monkeypatch):
    path, x = split_vote
    draws = []
    for one_dnn in "01":  # Each has a process of its own, which has not yet loaded this export.
        monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", one_dnn)
        draws.append(answers_from_cpp(path, {"inputs": x[[0] * 100]})["class_id"])
    assert draws[0] != draws[1]
    assert len(set(draws[0])) > 1


def test_a_programs_seed_does_not_fix_the_draws(split_vote):
    path, x = split_vote
    draws = []
    for _ in range(2):
        tf.random.set_seed(1)
        served = tf.saved_model.load(str(path)).signatures["serving_default"]
        draws.append(served(inputs=tf.constant(x[[0] * 100]))["class_id"].numpy().tolist())
    assert draws[0] != draws[1]


def test_100_000_rows_from_8_threads_follow_the_exact_odds_in_flat_memory(split_vote):
    path, x = split_vote
    served = answers_from_cpp(path, {"inputs": np.tile(x, (5, 1))}, calls=5000, threads=8)
    ids, odds = np.reshape(served["class_id"], (-1, len(x))), VoteRule(3).odds(np.asarray(LABELS), 3)
    assert ids.size == 100_000 and set(served["label"]) == set("abé")
    assert (
        np.abs(np.eye(3)[ids].mean(axis=0) - odds) <= 5.5 * np.sqrt(odds * (1 - odds) / len(ids)) + 1e-9
    ).all()
    assert served["memory"][-1] < served["memory"][1000] + 20e6


def test_every_signature_gives_labels_and_nothing_else(loaded, keyed_members, digits):
    x = digits[1][0][:20]
    labels = np.stack([np.argmax(member(x), axis=1) for member in keyed_members], axis=1)
    requests = {
        "serving_default": x.astype(np.int32),
        "uint8": x,
        "encoded": [encoded(Image.fromarray(i[..., 0])) for i in x],
    }
    assert set(loaded.signatures) == set(requests)
    for name, values in requests.items():
        answer = loaded.signatures[name](inputs=tf.constant(values))
        assert set(answer) == {"label", "class_id"}
        assert (VoteRule(3).odds(labels, 10)[np.arange(20), answer["class_id"].numpy()] > 0).all()


def with_scans(count):
    """A progressive JPEG whose last scan is repeated."""
    content = io.BytesIO()
    Image.new("L", (8, 8)).save(content, "JPEG", progressive=True)
    head, start, scan = content.getvalue()[:-2].rpartition(b"\xff\xda")
    return head + (start + scan) * count + b"\xff\xd9"


def with_packed_texts(pairs):
    texts, content = PngInfo(), io.BytesIO()
    for number in range(pairs):
        texts.add_text(f"é{number}", f"{[*range(99)]}", zip=True)
        texts.add_itxt(f"é{number}", f"{[*range(99)]}", zip=True)
    Image.new("L", (8, 8)).save(content, "PNG", pnginfo=texts)
    return content.getvalue()


HUGE_PNG = png_header(60_000, 60_000)


@pytest.mark.parametrize(
    ("signature", "values", "message"),
    [
        ("serving_default", np.full((1, 8, 8, 1), 300, np.int32), "from 0 to 255"),
        ("serving_default", np.zeros((1, 1, 1, 1), np.int32), "must have the shape [rows, 8, 8, 1]"),
        ("uint8", np.zeros((8, 8, 1), np.uint8), "must have the shape"),
        ("encoded", np.array([b"GIF89a"], object), "PNG or JPEG"),
        ("encoded", np.array([HUGE_PNG], object), "at most 50,000,000 pixels"),
        ("encoded", np.array([png_header(7000, 7000)] * 3, object), "at most 100,000,000 pixels"),
        ("encoded", np.array([with_scans(200)], object), "at most 100 scans"),
        ("encoded", np.array([with_packed_texts(9)], object), "at most 16 compressed texts"),
    ],
)
def test_the_graph_refuses_a_bad_request(keyed_export, signature, values, message):
    assert message in answers_from_cpp(keyed_export, {"inputs": values}, signature)["error"]


def test_infinity_is_refused(split_vote):
    assert "finite" in answers_from_cpp(split_vote[0], {"inputs": np.float32([[np.inf, 0, 0, 0]])})["error"]


@pytest.mark.parametrize(("mode", "kind"), [("RGB", "JPEG"), ("RGBA", "PNG"), ("L", "PNG"), ("P", "PNG")])
def test_an_encoded_image_gets_the_pixels_that_the_file_reader_gives(mode, kind, tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(5, 6, 4), dtype=np.uint8)
    content = encoded(Image.fromarray(noise).resize((60, 45)).convert(mode), kind)
    (tmp_path / "image").write_bytes(content)
    images = MODALITIES["image"].with_settings(ImageSettings(size=(16, 16), channels=3))
    served = images.serving.signatures(tf.TensorSpec((None, 16, 16, 3), tf.uint8))["encoded"].prepare(
        {"inputs": tf.constant([content])}
    )
    assert (
        np.abs(served.numpy().astype(int) - images.reader.read(tmp_path / "image", labelled=False).x).max()
        <= 2
    )


def test_it_is_private_and_warms_up_every_signature(keyed_export, loaded):
    records = tf.data.TFRecordDataset(str(keyed_export / "assets.extra" / "tf_serving_warmup_requests"))
    requests = [PredictionLog.FromString(record.numpy()).predict_log.request for record in records]
    assert {request.model_spec.signature_name for request in requests} == set(loaded.signatures)
    for request in requests:
        values = tf.constant(tf.make_ndarray(request.inputs["inputs"]))
        assert len(loaded.signatures[request.model_spec.signature_name](inputs=values)["label"]) == len(
            values
        )
    assert keyed_export.stat().st_mode & 0o077 == 0


def test_an_export_that_disagrees_with_the_model_is_not_published(tmp_path, monkeypatch):
    members, _ = voters([[0], [0]], 2)
    monkeypatch.setattr(VoteRule, "odds", lambda rule, labels, *_: np.eye(2)[1 - labels[:, 0]])
    with pytest.raises(mtd_tf.InputError, match="answers unlike the Python model"):
        mtd_tf.export(members[0], tmp_path)
    assert [entry.name for entry in tmp_path.iterdir() if entry.is_dir()] == []


def test_a_member_that_calls_python_is_not_published(tmp_path):
    class CallsPython(keras.layers.Layer):
        def call(self, x):
            return tf.ensure_shape(tf.numpy_function(np.abs, [x], tf.float32), x.shape)

    with pytest.raises(mtd_tf.InputError, match="cannot run PyFunc"):
        mtd_tf.export(keras.Sequential([keras.Input((2,)), CallsPython()]), tmp_path)
    assert version_numbers(tmp_path) == []


def small_network(*layers, shape=(8, 8, 1)):
    last = [keras.layers.Flatten(), keras.layers.Dense(10)]
    return keras.Sequential([keras.Input(shape), *layers, *last])


def test_grouped_convolutions_are_served_without_xla(tmp_path, monkeypatch):
    keras.utils.set_random_seed(0)
    network = small_network(
        keras.layers.Conv2D(
            8, 3, padding="same", groups=2, activation="relu", bias_initializer="random_normal"
        ),
        keras.layers.Conv2D(8, 7, padding="same", groups=8),  # As in ConvNeXt.
        keras.layers.Conv2D(8, 3, padding="same", groups=4, dilation_rate=2),
        keras.layers.Reshape((64, 8)),
        keras.layers.Conv1D(12, 3, strides=2, groups=4),
        shape=(8, 8, 4),
    )
    x = np.random.default_rng(0).standard_normal((40, 8, 8, 4), np.float32)
    version, expected = mtd_tf.export(network, tmp_path), np.argmax(network(x), axis=1).tolist()
    assert len(set(expected)) > 1
    for one_dnn in "01":
        monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", one_dnn)
        served = answers_from_cpp(version, {"inputs": x})
        assert served.get("class_id", served) == expected


def test_a_small_convnext_passes_the_check_before_training_and_is_served(tmp_path):
    network = ConvNeXt(
        [1, 0, 0, 0],
        [8] * 4,
        name="small",
        weights=None,
        input_shape=(32, 32, 3),
        classes=5,
        layer_scale_init_value=1.0,
    )
    x = np.random.default_rng(0).uniform(0, 255, (8, 1, 1, 3)).astype(np.float32) * np.ones(
        (32, 32, 1), np.float32
    )
    check_exportable(network, MODALITIES["image"], x)
    served = answers_from_cpp(mtd_tf.export(network, tmp_path), {"inputs": x})
    assert served.get("class_id", served) == np.argmax(network(x), axis=1).tolist()


@keras.saving.register_keras_serializable(package="tests")
class Unservable(keras.layers.Layer):
    def __init__(self, fault, **options):
        super().__init__(**options)
        self.fault = fault

    def call(self, x):
        if self.fault == "python":
            return tf.ensure_shape(tf.numpy_function(np.abs, [x], tf.float32), x.shape)
        return x - tf.reduce_mean(x, axis=0) if self.fault == "batch" else tf.random.normal(tf.shape(x))


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (lambda: [Unservable("python")], "cannot run PyFunc"),
        (lambda: [Unservable("random")], "is random"),
        (lambda: [Unservable("batch")], "depends on the other rows"),
        (lambda: [keras.layers.Conv2D(2, 1, data_format="channels_first")], "channels_last"),
        (lambda: [keras.layers.Reshape((2, 2, 4, 4)), keras.layers.Conv3D(4, 1, groups=2)], "Conv3D"),
    ],
)
def test_a_network_that_no_export_would_take_is_refused_before_training(layers, message, tmp_path):
    keras.utils.set_random_seed(0)
    small_network(*layers()).save(tmp_path / "net.keras")
    with pytest.raises(mtd_tf.InputError, match=f"net.keras: .*{message}"):
        mtd_tf.train(
            "digits", model=tmp_path / "net.keras", out=tmp_path / "run", overrides={"threat.range": [0, 1]}
        )
    assert not [*tmp_path.glob("run/members/*")]


def test_the_graph_answers_a_large_request_in_slices_and_in_order(tmp_path):
    class LongOrCrowded(keras.layers.Layer):
        """Class 1 for a long text, and class 2 in a batch that would be large once padded."""

        def call(self, texts):
            lengths = tf.strings.length(texts)
            is_crowded = tf.size(lengths) * tf.reduce_max(lengths) > 500_000
            return tf.one_hot(tf.where(is_crowded, 2, tf.cast(lengths > 99, tf.int32)), 3)

    texts = keras.Input((), dtype="string")
    version = mtd_tf.export(keras.Model(texts, LongOrCrowded()(texts)), tmp_path)
    is_long = np.random.default_rng(0).random(1500) < 0.05
    request = np.array(["a" * 20_000 if long else "a" for long in is_long], object)
    assert answers_from_cpp(version, {"inputs": request})["class_id"] == is_long.tolist()
    refused = answers_from_cpp(version, {"inputs": np.array(["a" * 20_000] * 201, object)})
    assert "at most 4,000,000 characters" in refused["error"]
