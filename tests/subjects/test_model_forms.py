"""Linear models in the forms that people have. Their worst case is known exactly."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers, ops
from PIL import Image
from sklearn.linear_model import LogisticRegression

import mtd_tf
from mtd_tf import InputError
from mtd_tf.attacks.catalog import APGD
from mtd_tf.modalities.image.adapter import behind_bytes

pytestmark = pytest.mark.usefixtures("blank_charts")
STRONG = {"attacks": [APGD(steps=12, rivals=9)]}


class Linear:
    def __init__(self, digits):
        (x, y), (test_x, test_y) = digits
        fitted = LogisticRegression(max_iter=300).fit(x.reshape(-1, 64) / 255, y)
        self.w, self.b = fitted.coef_.T, fitted.intercept_
        self.bytes, self.y = test_x[:60], test_y[:60]
        self.x = (self.bytes / 255).astype("float32")
        self.flat = self.x.reshape(-1, 64)

    def __call__(self, x, scale=1.0):
        layer = layers.Dense(10)
        scores = layer(layers.Flatten()(x))
        layer.set_weights([self.w * scale, self.b * scale])
        return scores

    def exact(self, reach=0.1):
        low, high = (self.flat - reach).clip(0, 1), (self.flat + reach).clip(0, 1)
        gain = self.w.T[None] - self.w.T[self.y][:, None]
        lead = np.maximum(gain * low[:, None], gain * high[:, None]).sum(2) + self.b - self.b[self.y][:, None]
        return (lead.max(1) <= 0).mean()


@pytest.fixture(scope="module")
def linear(digits):
    return Linear(digits)


def model(body, shape=(8, 8, 1), dtype="float32"):
    x = keras.Input(shape, dtype=dtype)
    return keras.Model(x, body(x))


def worst(*arguments, **options):
    return mtd_tf.audit(*arguments, **{"epsilon": 0.1, **STRONG, **options}).worst_case_accuracy


def write_folder(path, images, labels):
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (path / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(path / str(label) / f"{number}.png")
    return path


@pytest.mark.parametrize("scale", [0.1, 0.002])
def test_bytes_for_a_model_that_works_on_several_ranges_need_one_stated(linear, scale):
    network = model(lambda x: linear(x, scale))
    with pytest.raises(InputError, match="--range 0 1"):
        worst(network, linear.bytes, linear.y)
    with pytest.raises(InputError, match=r"threat\.range="):
        behind_bytes(network, linear.bytes, linear.y, None, (0, 255))
    assert worst(network, linear.bytes, linear.y, threat={"range": [0, 1]}) == linear.exact()


def test_bytes_for_a_model_that_works_on_one_range_or_none(linear, caplog):
    assert worst(model(lambda x: linear(x / 255)), linear.bytes, linear.y) == linear.exact(25 / 255)
    useless = mtd_tf.audit(
        model(lambda x: linear(x, -1)), linear.bytes, linear.y, epsilon=0.1, attacks=["noise"]
    )
    assert not useless.beats_majority and "no usual pixel range" in caplog.text


@pytest.mark.parametrize(("shape", "value"), [((8, 8, 1), -3e-8), ((64,), -3e-8), ((8, 8, 1), 1.0002)])
def test_round_off_keeps_the_unit(linear, shape, value):
    x = linear.flat.copy()
    x[x == round(value)] = value
    assert worst(model(linear, shape), x.reshape(-1, *shape), linear.y) == linear.exact()


@pytest.mark.parametrize("shape", [(64,), (8, 8, 1)])
def test_standardised_pixels_need_their_unit_stated(linear, shape):
    network, x = model(lambda z: linear(z * 0.4 + 0.3), shape), (linear.x.reshape(-1, *shape) - 0.3) / 0.4
    with pytest.raises(InputError, match=r"modality='signal'.*data\.modality=signal"):
        worst(network, x, linear.y)
    assert worst(network, x, linear.y, modality="image", threat={"range": [-0.75, 1.75]}) == linear.exact()


def test_a_frame_and_a_file_of_columns_are_tables(linear, tmp_path):
    network = model(lambda z: linear(z / 1000), (64,))
    frame = pd.DataFrame(1000 * linear.flat).add_prefix("c")
    report = mtd_tf.audit(network, frame, linear.y, epsilon=0.1, attacks=["pgd"])
    assert (report.modality, report.norm) == ("table", "quantiles")
    network = model(lambda z: linear(layers.Rescaling(1e-3)(z)), (64,))
    network.save(tmp_path / "m.keras")
    frame.assign(label=linear.y).to_csv(tmp_path / "t.csv", index=False)
    (tmp_path / "threat.yaml").write_text("epsilon: 0.5\ncolumns:\n  c20: {direction: up}\n")
    options = {"threat": tmp_path / "threat.yaml", "attacks": ["pgd"], "out": tmp_path / "out"}
    report = mtd_tf.evaluate(tmp_path / "m.keras", data=tmp_path / "t.csv", **options)
    assert np.flatnonzero((report.examples != report.x).any(axis=0)).tolist() == [20]


def test_the_class_scores_are_found_among_outputs_or_asked_for(linear):
    named = model(lambda x: {"z": linear(x), "features": layers.Flatten()(x)})
    assert worst(named, linear.x, linear.y) == linear.exact()
    twins = model(lambda x: [linear(x, -1), linear(x)])
    with pytest.raises(InputError, match="--output NAME"):
        worst(twins, linear.x, linear.y)
    assert worst(twins, linear.x, linear.y, output=1) == linear.exact()


def two_inputs(linear, dtype="float32"):
    top, rest = keras.Input((2, 8, 1), dtype=dtype, name="top"), keras.Input((48,), name="rest")
    scaled = layers.Rescaling(1 / 255 if dtype == "uint8" else 1.0)(top)
    return keras.Model([top, rest], linear(layers.Concatenate()([layers.Flatten()(scaled), rest])))


def test_inputs_of_different_shapes_come_back_as_given(linear, tmp_path):
    network, x = two_inputs(linear), [linear.x[:, :2], linear.flat[:, 16:]]
    report = mtd_tf.audit(network, x, linear.y, epsilon=0.1, **STRONG)
    assert report.worst_case_accuracy == linear.exact()
    assert np.mean(np.argmax(network(report.examples), axis=1) == linear.y) == linear.exact()
    report.save(tmp_path)
    named = mtd_tf.attack(network, {"rest": x[1], "top": x[0]}, linear.y, "fgsm", epsilon=0.1).x_adv
    assert {name: part.shape[1:] for name, part in named.items()} == {"top": (2, 8, 1), "rest": (48,)}
    assert worst(network, tf.data.Dataset.from_tensor_slices((tuple(x), linear.y))) == linear.exact()


def test_each_input_keeps_its_own_unit_in_a_file(linear, tmp_path):
    two_inputs(linear, "uint8").save(tmp_path / "m.keras")
    np.savez(tmp_path / "d.npz", top=linear.bytes[:, :2], rest=linear.flat[:, 16:], y=linear.y)
    options = {"overrides": {"threat.epsilon": 0.1}, "out": tmp_path, "save_examples": tmp_path / "e.npz"}
    report = mtd_tf.evaluate(tmp_path / "m.keras", data=tmp_path / "d.npz", **options, **STRONG)
    assert report.worst_case_accuracy == linear.exact(np.repeat([25 / 255, 0.1], [16, 48]))
    assert np.load(tmp_path / "e.npz")["x_adv"]["top"].dtype == np.uint8


def test_a_subclassed_model_of_two_inputs_and_outputs(linear):
    class Both(keras.Model):
        def __init__(self):
            super().__init__()
            self.core = model(linear)

        def call(self, x):
            whole = ops.concatenate([x["a"], x["b"]], 1)
            return {"map": whole, "scores": self.core(whole)}

    assert worst(Both(), {"b": linear.x[:, 3:], "a": linear.x[:, :3]}, linear.y) == linear.exact()


@keras.saving.register_keras_serializable("tests")
class Larger(keras.Model):
    def call(self, x):
        return ops.stack([ops.sum(part, axis=1) for part in x], axis=1)


def test_a_subclassed_model_in_a_file_gets_numbered_arrays_as_a_list(tmp_path):
    x = [np.random.default_rng(size).normal(size=(40, size)).astype("float32") for size in (2, 3)]
    network, lead = Larger(), x[1].sum(axis=1) - x[0].sum(axis=1)
    network(x)
    network.save(tmp_path / "m.keras")
    np.savez(tmp_path / "d.npz", x0=x[0], x1=x[1], y=(lead > 0).astype(int))
    options = {"overrides": {"threat.epsilon": 0.2}, "out": tmp_path, **STRONG}
    report = mtd_tf.evaluate(tmp_path / "m.keras", data=tmp_path / "d.npz", **options)
    assert report.worst_case_accuracy == np.mean(np.abs(lead) > 5 * 0.2)


def test_a_saved_model_as_a_layer_and_with_a_folder_of_images(linear, tmp_path):
    model(lambda x: ops.softmax(linear(x / 255))).export(tmp_path / "saved", verbose=False)
    layer = layers.TFSMLayer(str(tmp_path / "saved"), call_endpoint="serving_default")
    assert worst(layer, linear.bytes, linear.y) == linear.exact(25 / 255)
    data = write_folder(tmp_path / "images", linear.bytes, linear.y)
    options = {"overrides": {"threat.epsilon": 0.1}, "attacks": ["noise"], "out": tmp_path}
    assert mtd_tf.evaluate(tmp_path / "saved", data=data, **options).clean_accuracy == linear.exact(0)


def test_a_sigmoid_inside_a_saved_model_divides_at_one_half(tmp_path):
    model(lambda x: ops.sigmoid(x @ np.ones((2, 1), "float32")), (2,)).export(tmp_path, verbose=False)
    x = np.random.default_rng(0).normal(size=(60, 2)).astype("float32")
    found = worst(layers.TFSMLayer(str(tmp_path)), x, (x.sum(axis=1) > 0).astype(int), epsilon=0.2)
    assert found == np.mean(np.abs(x.sum(axis=1)) > 0.4)


def test_a_model_of_any_size_is_audited_at_the_size_of_the_files(tmp_path):
    stack = [layers.GlobalAveragePooling2D(), layers.Dense(2)]
    keras.Sequential([keras.Input((None, None, 3)), *stack]).save(tmp_path / "m.keras")
    data = write_folder(tmp_path / "images", np.zeros((2, 70, 90, 1), np.uint8), [0, 1])
    options = {
        "overrides": {"threat": {"epsilon": 0.1, "range": [0, 1]}},
        "attacks": ["noise"],
        "out": tmp_path,
    }
    assert mtd_tf.evaluate(tmp_path / "m.keras", data=data, **options).x.shape == (2, 70, 90, 3)
    write_folder(data, np.zeros((1, 20, 20, 1), np.uint8), [1])
    with pytest.raises(InputError, match=r"2 sizes.*image\.size"):
        mtd_tf.evaluate(tmp_path / "m.keras", data=data, **options)


def bag_of_ids(vocabulary, dtype):
    """Each id adds its own logits, so the worst edits for each rival are the ones that gain most singly."""
    rng = np.random.default_rng(0)
    table = rng.normal(size=(vocabulary, 3)).astype("float32")
    x = rng.integers(vocabulary, size=(40, 60 if vocabulary > 100 else 20))
    network = model(
        lambda ids: ops.sum(layers.Embedding(vocabulary, 3, weights=[table])(ids), 1), x.shape[1:], dtype
    )
    y = table[x].sum(axis=1).argmax(axis=1)

    def exact(edits):
        lead = table[None] - table.T[y][..., None]
        own = np.take_along_axis(lead, x[..., None], axis=1)
        gains = np.sort(lead.max(axis=1, keepdims=True) - own, axis=1)[:, -edits:]
        return ((own.sum(axis=1) + gains.sum(axis=1)).max(axis=1) <= 0).mean()

    return network, x, y, exact


@pytest.mark.parametrize(("dtype", "edits"), [("int32", 1), ("float32", 2)])
def test_token_ids_are_replaced_and_not_nudged(dtype, edits, tmp_path):
    network, x, y, exact = bag_of_ids(3000, dtype)
    options = {"effort": "quick"} if edits == 1 else {"attacks": ["edits"]}
    report = mtd_tf.audit(network, x, y, epsilon=edits, **options)
    assert report.worst_case_accuracy == exact(edits) > 0
    assert (report.examples != x).sum(axis=1).max() == edits and report.examples.dtype == x.dtype
    report.save(tmp_path)
    with pytest.raises(InputError, match="counts the ids"):
        mtd_tf.audit(network, x, y, epsilon=0.1)


def test_token_ids_inside_a_saved_model_or_a_pool_or_beside_a_mask(tmp_path):
    network, x, y, exact = bag_of_ids(30, "int32")
    network.export(tmp_path / "saved", verbose=False)
    ids, mask = keras.Input((20,), dtype="int32"), keras.Input((20,), dtype="int32")
    masked = keras.Model([ids, mask], network(ids) * ops.cast(mask[:, :1], "float32"))
    pool = mtd_tf.RandomSubsetVotingModel([network, bag_of_ids(30, "int32")[0]], 1)
    for form, given in ((layers.TFSMLayer(str(tmp_path / "saved")), x), (pool, x), (masked, [x, 0 * x + 1])):
        assert worst(form, given, y, epsilon=1, attacks=["edits"]) == exact(1) > 0
    options = {"overrides": {"threat.epsilon": 1}, "attacks": ["noise"], "out": tmp_path}
    assert mtd_tf.evaluate(tmp_path / "saved", data=(x, y), **options).norm == "tokens"
    pd.DataFrame(x).add_prefix("t").assign(label=y).to_csv(tmp_path / "ids.csv", index=False)
    assert mtd_tf.evaluate(tmp_path / "saved", data=tmp_path / "ids.csv", **options).norm == "tokens"


def test_a_list_of_columns_is_a_table():
    columns = [keras.Input((1,), name=name) for name in "ab"]
    network = keras.Model(columns, columns[0] - columns[1])
    a, b = np.random.default_rng(0).normal(size=(2, 50, 1)).astype("float32")
    report = mtd_tf.audit(network, [a, b], (a > b).astype(int), epsilon=0.1, attacks=["pgd"])
    assert (report.modality, report.clean_accuracy) == ("table", 1)
    assert np.mean((report.examples[0] > report.examples[1]) == (a > b)) == report.worst_case_accuracy < 1
