import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from mtd_tf.attacks.classifier import Classifier
from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.defense.classifiers import as_tensors, input_spec
from mtd_tf.defense.member import build_member
from mtd_tf.modalities.table import TABLE
from mtd_tf.modalities.table.settings import NETWORKS, TableSettings
from mtd_tf.threats.settings import ThreatSettings
from mtd_tf.training.model_files import from_bytes, to_bytes
from tests.modalities.table.sample import sample_frame

ROWS = TABLE.reader.convert(sample_frame().drop(columns="label"))
X, Y, MODALITY = ROWS.x, np.arange(300) % 3, TABLE.with_settings(ROWS.settings)
NUMBERS = {name: X[name] for name in ("length", "knots")}
BUDGET = ThreatSettings(epsilon=0.2)

pytestmark = pytest.mark.filterwarnings("ignore:When providing `inputs` as a dict")


def member_for(x):
    """Linear in its features, so that the best change is known."""
    keras.utils.set_random_seed(0)
    encoder = MODALITY.builder.encoder(x, Y, keyed=False, shared=False)
    return build_member(encoder, lambda features: features, 3, "member")


def matrix_model():
    return keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)])


def column_model():
    raw = {
        name: keras.Input((1,), dtype=dtype, name=name)
        for name, dtype in (("length", "float32"), ("knots", "int64"), ("mill", "string"))
    }
    mill = keras.layers.StringLookup(vocabulary=["north", "south"], output_mode="one_hot")(raw["mill"])
    parts = [raw["length"], *(keras.ops.cast(part, "float32") for part in (raw["knots"], mill))]
    return keras.Model(raw, keras.layers.Dense(3)(keras.layers.Concatenate()(parts)))


def test_all_architectures_pass_gradients_to_their_features():
    assert tuple(MODALITY.builder.architectures) == NETWORKS
    sizes = set()
    for architecture in MODALITY.builder.architectures.values():
        features, z = keras.Input((7,)), tf.constant([[0.0] * 7, [1.0] * 7])
        body = keras.Model(features, architecture(features))
        with tf.GradientTape() as tape:
            tape.watch(z)
            output = body(z)
        assert np.abs(tape.gradient(output, z)).min() > 0
        sizes.add(body.count_params())
    assert len(sizes) == len(NETWORKS)


def test_features_keep_order_lie_from_0_to_1_and_treat_gaps_and_strangers_neutrally():
    train = {"a": np.float32([0, 0, 0, 1, 7e8]), "b": np.array(["x", "x", "y", "x", "y"], object)}
    new = {"a": np.float32([-5, 0, 0.5, 1, 1e8, 1e30, np.nan]), "b": np.array([*"xyxyxy", "z"], object)}
    features = member_for(train).encoder(as_tensors(new)).numpy()
    assert features[[0, 1, 5, 6], 0].tolist() == [0, 0, 1, 0]
    assert (np.diff(features[1:6, 0]) > 0).all()
    assert features[[0, 1, 6], 1:].tolist() == [[1, 0], [0, 1], [0, 0]]


def test_a_member_reloads_whole_whatever_its_columns_and_categories_are_called():
    names = ["mg/dl", "body", "größe (cm)", "config", "column_0", "1"]
    x = dict(zip(names, [*X.values(), np.array(["two\nlines", "", "é"], object)[Y]], strict=True))
    member = member_for(x)
    assert_allclose(from_bytes(to_bytes(member))(as_tensors(x)), member(as_tensors(x)))


@pytest.mark.parametrize(
    "task",
    [
        lambda: (member_for(X), X),
        lambda: (member_for(inputs.take(X, (X["mill"] != "north") & ~np.isnan(X["moisture"]))), X),
        lambda: (member_for({"mill": X["mill"]}), {"mill": X["mill"]}),
        lambda: (MODALITY.adapter.as_member(matrix_model(), NUMBERS, Y, None), NUMBERS),
        lambda: (
            model := matrix_model(),
            MODALITY.adapter.inputs_for(model, np.stack(list(NUMBERS.values()), 1), None),
        ),
        lambda: (model := column_model(), MODALITY.adapter.inputs_for(model, X, None)),
        lambda: (member_for(x := MODALITY.adapter.inputs_for(column_model(), X, None)), x),
    ],
    ids=["ours", "other data", "no numbers", "adapted", "matrix", "columns", "surrogate"],
)
def test_the_view_scores_real_rows_and_its_gradient_leads_uphill(task):
    model, x = task()
    threat = MODALITY.threat(BUDGET, x)
    member, region = Classifier(model, threat, x), threat.region(x)
    up = np.tile([True, False, False], (300, 1))
    z = region.random_point(np.random.default_rng(0))
    logits, taps = member.gradient(*map(tf.constant, (z, up, np.roll(up, 1, axis=1), 1.0)))
    real = member.run(threat.realise(x, z))[1]
    assert_allclose(logits, real, atol=1e-3 * np.abs(real).max())

    moved = threat.realise(x, region.project(z + region.stride(taps[0].numpy())))
    assert threat.allows(x, moved).all()
    gain = (member.run(moved)[1] - real) @ [1, -1, 0]
    assert gain.clip(min=0).sum() > -5 * gain.clip(max=0).sum()


def test_gradient_steps_find_the_best_of_many_categories():
    x = {"a": np.array([f"c{n % 20}" for n in range(300)], object)}
    model, threat = member_for(x), MODALITY.threat(BUDGET, x)
    member, region = Classifier(model, threat, x), threat.region(x)
    up, z = np.tile([True, False, False], (300, 1)), region.centre
    for _ in range(10):
        slope = member.gradient(*map(tf.constant, (z, up, np.roll(up, 1, axis=1), 1.0)))[1][0].numpy()
        z = region.project(z + region.stride(slope))
    margins = [member.run(rows)[1] @ [1, -1, 0] for rows in (x, threat.realise(x, z))]
    assert_allclose(margins[1], margins[0].max(), rtol=1e-5)


def test_training_in_the_search_space_trains_the_member_itself():
    member = member_for(X)
    space = MODALITY.threat(BUDGET, X).training_space(member)
    assert list(map(id, space.network.trainable_weights)) == list(map(id, member.trainable_weights))
    widths = [(r.high - r.low).sum() for r in (space.region(X, share) for share in (0, 0.5, 1, 1.5))]
    assert 0 == widths[0] < widths[1] < widths[2] < widths[3]


def test_without_training_data_the_budget_comes_from_the_members():
    few = inputs.take(X, slice(5))
    region = MODALITY.threat(BUDGET, few, member_for(X)).region(few)
    assert_allclose(region.high, MODALITY.threat(BUDGET, X).region(few).high)


def test_a_users_network_keeps_its_answers_and_gets_the_median_for_a_gap():
    model = column_model()
    member = from_bytes(to_bytes(MODALITY.adapter.as_member(model, X, Y, None)))
    gap, median = ({**X, "length": np.full(300, v, "float32")} for v in (np.nan, np.sort(X["length"])[149]))
    for given, meant in ((X, X), (gap, median)):
        assert_allclose(
            member(as_tensors(given)),
            model(as_tensors(MODALITY.adapter.inputs_for(model, meant, None))),
            rtol=1e-5,
        )


@pytest.mark.parametrize(
    ("x", "message"),
    [(X, "hold categories"), ({"length": X["length"]}, "takes 2 columns, and the data has 1")],
)
def test_a_network_that_does_not_fit_the_table_is_refused(x, message):
    with pytest.raises(InputError, match=message):
        MODALITY.adapter.as_member(matrix_model(), x, Y, None)


def test_bad_requests_are_refused_in_the_graph():
    spec = input_spec(column_model())
    signature = TABLE.with_settings(TableSettings(infinity="refuse")).serving.signatures(spec)[
        "serving_default"
    ]
    loose = {name: tf.TensorSpec(None, part.dtype) for name, part in signature.specs.items()}
    prepare = tf.function(signature.prepare, input_signature=[loose], autograph=False)
    specimen = MODALITY.serving.sample_inputs(spec)
    good = signature.request(specimen)
    assert prepare(good)["knots"].numpy().tolist() == specimen["knots"].tolist()
    for change, message in (
        ({"length": np.full(16, np.inf, "float32")}, "`length` must not hold infinity"),
        ({"knots": good["knots"] + np.float32(0.5)}, "`knots` must hold whole numbers"),
        ({"mill": good["mill"][:3]}, "as many rows"),
        ({"length": good["length"][:, None]}, "must have the shape"),
    ):
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            prepare(good | change)
