"""Linear bounds on hidden units are sound, as tight as the textbook's, and spent only where they can pay."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import mtd_tf
from mtd_tf.defense.calibration import Reading
from mtd_tf.proofs import provers
from mtd_tf.proofs.crown import Crown
from mtd_tf.proofs.provers import MemberProver
from mtd_tf.proofs.relaxations import CURVES, Box, Largest, Product, Rectifier, Smooth
from mtd_tf.threats.box import BoxThreat
from tests.proofs.textbook import TextbookCrown

UNITS = 300
NODES = {
    "relu": Rectifier((), UNITS),
    "clip": Rectifier((), UNITS, np.linspace(-2, 0, UNITS), 0.5),
    "abs": Rectifier((), UNITS, leak=-1.0),
    "largest": Largest(
        (), UNITS // 2, np.column_stack([np.arange(UNITS).reshape(-1, 2), np.arange(UNITS // 2) - 1])
    ),
    "product": Product((), UNITS),
    **{name: Smooth((), UNITS, curve) for name, curve in CURVES.items()},
}


def true_value(name, x, other):
    if name == "largest":
        return np.where(NODES[name].windows < 0, -np.inf, x[NODES[name].windows]).max(axis=1)
    if name in CURVES:
        return getattr(tf.raw_ops, name)(
            **{"features" if name in ("Softplus", "Elu") else "x": np.float32(x)}
        )
    return {"relu": x.clip(0), "clip": x.clip(NODES["clip"].floor, 0.5), "abs": abs(x), "product": x * other}[
        name
    ]


@pytest.mark.parametrize("name", NODES)
def test_a_node_lies_between_its_planes_wherever_they_are_fitted(name):
    rng, node = np.random.default_rng(0), NODES[name]
    centres, radii = rng.normal(0, 2, (2, UNITS)), rng.choice([0, 1e-4, 0.3, 2, 30], (2, UNITS))
    boxes = [*map(Box, centres - radii, centres + radii)][: 1 + (name == "product")]

    def somewhere():
        return [rng.normal(box.centre, 0.8 * box.radius).clip(*box) for box in boxes]

    with np.errstate(all="ignore"):
        (box, first), (_, second) = (node.relax(boxes, somewhere()) for _ in range(2))
    for planes, points in itertools.product(
        (first, first.toward(second, 0.3)), [somewhere() for _ in range(60)]
    ):
        value = np.asarray(true_value(name, points[0], points[-1]))
        middle = planes.offset + sum(
            slope @ point for slope, point in zip(planes.slopes, points, strict=True)
        )
        gap = planes.gap + sum(spread @ point for spread, point in zip(planes.spreads, points, strict=False))
        assert (np.abs(value - middle) <= gap).all()
        assert ((box.low <= value) & (value <= box.high)).all()


def randomised(model, seed):
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        values = rng.normal(0, 1.4 / np.sqrt(np.prod(weight.shape[:-1]) + 4), weight.shape)
        weight.assign(np.abs(values) + 0.3 if "variance" in weight.name else values)
    return model


def matrices_of(model, cover):
    return MemberProver(cover, Reading()).matrices(cover)


def test_no_input_on_a_fine_grid_goes_below_a_bound_of_a_deep_network():
    """Two inputs can be tried almost everywhere, and small budgets leave a wrong bound no room to hide."""
    x = keras.Input((2,))
    image = layers.Reshape((5, 5, 2))(layers.Dense(50)(layers.Rescaling(2, -0.3)(x)))
    image = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(3, 2, padding="same")(image)))
    image = layers.MaxPooling2D(2, padding="same")(
        image + layers.Conv2D(3, 3, 1, "same", activation="tanh")(image)
    )
    image = layers.AveragePooling2D(2, padding="same")(layers.Conv2D(4, 1, activation="silu")(image))
    hidden = layers.Dense(8, "sigmoid")(layers.Dense(8, "relu6")(layers.Flatten()(image)))
    model = randomised(keras.Model(x, layers.Dense(2)(hidden)), 0)
    centres = np.float32(np.random.default_rng(0).normal(size=(4, 2)))
    square = np.stack(np.meshgrid(*[np.linspace(-1, 1, 41)] * 2), axis=-1).reshape(-1, 2)
    network, apart = matrices_of(model, BoxThreat(1).cover(model, centres)), np.array([[1.0, -1], [-1, 1]])
    for norm, (centre, epsilon) in itertools.product(
        ("linf", "l2"), zip(centres, (0.01, 0.05, 0.2, 1), strict=True)
    ):
        moves = square / np.maximum(1, np.linalg.norm(square, axis=1, keepdims=True) * (norm == "l2"))
        least = (np.asarray(model(np.float32(centre + epsilon * moves))) @ apart.T).min(axis=0)
        crown = Crown(network, BoxThreat(epsilon, norm).cover(model, centre[None]))
        tuned = np.array([crown.tuned_bound(weights, 5) for weights in apart])
        assert (crown.bounds(apart) <= tuned + 1e-9).all() and (tuned <= least).all()
        assert epsilon > 0.05 or (tuned > least - 0.01).all()


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_bounds_are_the_textbooks_or_better_and_tuning_adds_to_them(norm):
    stack = [layers.Conv2D(3, 3), layers.ReLU(), layers.Conv2D(4, 3), layers.ReLU(), layers.MaxPooling2D()]
    stack += [
        layers.Flatten(),
        layers.Dense(16),
        layers.ReLU(),
        layers.Dense(16),
        layers.ReLU(),
        layers.Dense(3),
    ]
    model = randomised(keras.Sequential([keras.Input((8, 8, 1)), *stack]), 1)
    x, epsilon = np.float32(np.random.default_rng(1).normal(size=(5, 8, 8, 1))), 0.2 if norm == "l2" else 0.05
    cover, oracle, weights = (
        BoxThreat(epsilon, norm).cover(model, x),
        TextbookCrown(model),
        np.array([1.0, -1, 0]),
    )
    network = matrices_of(model, cover)
    textbook = [oracle.leads(one, 0, one - epsilon, one + epsilon, cover.length)[1] for one in x]
    found = [
        [Crown(network, cover.take([row]), work).tuned_bound(weights, steps) for row in range(5)]
        for work, steps in ((-1, 0), (np.inf, 0), (np.inf, 10))
    ]
    by_intervals, plain, tuned = np.array(found)
    assert by_intervals.mean() + 0.05 < np.mean(textbook) < plain.mean() + 0.002 < tuned.mean()
    assert (tuned > textbook).all()


@pytest.fixture(scope="module")
def deep(digits):
    """Intervals prove little of it."""
    from sklearn.neural_network import MLPClassifier

    (x, y), (x_test, y_test) = ((np.float32(x.reshape(-1, 64) / 255), y) for x, y in digits)
    fitted = MLPClassifier([24] * 4, max_iter=15, learning_rate_init=0.01, random_state=0).fit(x, y)
    hidden = (layer for _ in range(4) for layer in (layers.Dense(24), layers.ReLU()))
    model = keras.Sequential([keras.Input((64,)), *hidden, layers.Dense(10)])
    model.set_weights([part for pair in zip(fitted.coefs_, fitted.intercepts_, strict=True) for part in pair])
    return model, x_test[:40], y_test[:40]


@pytest.fixture
def tried(monkeypatch):
    """The inputs that CROWN is spent on."""
    seen = []
    monkeypatch.setattr(provers, "Crown", lambda *given: (seen.append(given[1].centre[0]), Crown(*given))[1])
    return seen


@pytest.mark.usefixtures("brief_audits", "no_comparisons")
def test_an_audit_proves_what_the_textbook_does_and_tries_no_broken_input(deep, tried):
    model, x, y = deep
    report = mtd_tf.audit(model, x, y, epsilon=0.02, modality="signal", effort="quick")
    leads = np.array([*map(TextbookCrown(model).leads, x, y, x - 0.02, x + 0.02)])
    assert 0.4 < ((leads > 0).sum(axis=1) == 9).mean() <= report.proved_accuracy < report.clean_accuracy
    assert not any((report.x[report.chances == 0] == one).all(axis=1).any() for one in tried)
    assert {point["epsilon"]: point["proved"] for point in report.curve["points"]}[0.02] > 0.3


def test_hopeless_bounds_are_given_up_after_a_few_inputs_of_one_member(deep, tried):
    model, x, y = deep
    pool = mtd_tf.RandomSubsetVotingModel([model, keras.Sequential([keras.Input((64,)), model])], 1)
    report = mtd_tf.audit(pool, x, y, epsilon=0.2, modality="signal", attacks=["noise"])
    assert report.proved_accuracy == 0 and report.chances.sum() > 10 and 1 <= len(tried) <= 3
    assert len({one.tobytes() for one in tried}) == len(tried)
    assert 'mtd_tf.Hardened(network, epsilon=..., method="interval")' in report.proof["advice"]


def test_a_network_too_large_for_matrices_keeps_its_intervals(deep, tried, monkeypatch):
    monkeypatch.setattr("mtd_tf.proofs.matrices._MOST_ENTRIES", 3000)
    report = mtd_tf.audit(*deep, epsilon=0.01, modality="signal", attacks=["noise"])
    assert 0 < report.proved_accuracy < 0.7 and not tried
