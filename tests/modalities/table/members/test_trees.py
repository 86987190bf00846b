"""Boosted trees as members. The libraries that grew the trees are the oracles."""

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from numpy.testing import assert_allclose
from scipy.special import softmax
from sklearn.ensemble import HistGradientBoostingClassifier
from xgboost import XGBClassifier

from mtd_tf import InputError, from_trees
from mtd_tf.attacks.classifier import Classifier
from mtd_tf.data.splits import Split
from mtd_tf.defense.classifiers import as_tensors
from mtd_tf.modalities.table import TABLE
from mtd_tf.modalities.table.members.trees import forests_of
from mtd_tf.runs.commands.member_jobs import adapted
from mtd_tf.runs.config.resolving import config_for, resolve
from mtd_tf.threats.settings import ThreatSettings
from mtd_tf.training.member import MemberJob, train_member
from mtd_tf.training.model_files import from_bytes, to_bytes
from mtd_tf.training.settings import TrainingSettings
from mtd_tf.trees.reading import read_forest
from tests.modalities.table.sample import sample_frame

pytestmark = pytest.mark.filterwarnings("ignore:When providing `inputs` as a dict")


def trained(frame, y, threat=None, benign=None, seed=0, **settings):
    rows = TABLE.reader.convert(frame)
    classes = [*map(str, range(y.max() + 1))]
    modality = TABLE.with_settings(rows.settings).with_benign(benign, classes)
    data, stated = Split(rows.x, y), ThreatSettings(**threat or {"epsilon": 0.1})
    settings = TrainingSettings(effort=0.15, **settings)
    job = MemberJob("m", "trees", modality, len(classes), data, data.sample(50), stated, settings, (seed,))
    return train_member(job)[0], rows.x, modality.threat(stated, rows.x)


def logits(member, x):
    return member(as_tensors(x)).numpy()


@pytest.mark.parametrize(
    ("model", "classes"),
    [(HistGradientBoostingClassifier(max_iter=5), 2), (XGBClassifier(n_estimators=4, n_jobs=1), 3)],
)
def test_a_stored_member_answers_as_its_trees_do_also_at_thresholds_gaps_and_infinities(model, classes):
    rng = np.random.default_rng(0)
    x = np.float32([rng.normal(size=400), rng.integers(-1, 2, 400)]).T
    y = np.floor(2 * x[:, 0] + x[:, 1]).astype(int) % classes
    x[(y == 1) & (rng.random(400) < 0.5), 0] = np.nan
    forest, rows = read_forest(model.fit(x, y)), TABLE.reader.convert(x)
    adapter = TABLE.with_settings(rows.settings).adapter
    member = from_bytes(to_bytes(adapter.as_member(from_bytes(to_bytes(from_trees(model))), rows.x, y, None)))
    for place, cuts in forest.thresholds.items():
        cuts = np.float32(cuts[np.abs(cuts) > 1e-30])
        odd = [np.nan, 0, np.inf, -np.inf] * 5
        x[:, place] = rng.choice([*cuts, *np.nextafter(cuts, 9), *np.nextafter(cuts, -9), *odd], 400)
    found = logits(member, dict(zip(rows.x, x.T, strict=True)))
    assert_allclose(softmax(found, axis=1), model.predict_proba(x.clip(-3e38, 3e38)), atol=1e-5)
    assert_allclose(forests_of(member)[0].scores(x), found, atol=1e-5)


def test_members_learn_categories_and_gaps_and_differ_by_seed():
    frame = sample_frame().drop(columns="label")
    y = np.where(frame.moisture.isna(), 2, frame.mill == "Åre")
    (first, x, _), (second, *_) = (trained(frame, y, seed=seed, method="plain") for seed in (0, 1))
    assert (logits(first, x | {"mill": np.array([*map(str.upper, x["mill"])], object)}).argmax(1) == y).all()
    assert not np.allclose(logits(first, x), logits(second, x))


@pytest.mark.parametrize("benign", [0, 1])
def test_no_allowed_move_lowers_the_alarm_of_a_detectors_first_forest(benign):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 3))
    is_harmful = (x[:, 0] - x[:, 1] < -0.5) | (x[:, 2] > 1)
    x[is_harmful & (rng.random(600) < 0.3), 0] = np.nan
    columns = {"x0": {"direction": "up"}, "x1": {"direction": "down"}}
    stated = {"epsilon": 1, "columns": columns, "benign_attacks": False}
    member, rows, threat = trained(x, is_harmful ^ benign, stated, str(benign))

    def alarms(rows):
        features = member.encoder(as_tensors(rows)).numpy()
        return np.array([one.scores(features)[:, 1] for one in forests_of(member)]) * (1 - 2 * benign)

    before, after = alarms(rows), alarms(threat.sample(rows, rng))
    assert (after[0] >= before[0] - 1e-6).all()
    assert (after[1] < before[1] - 1).any()
    assert_allclose(logits(member, rows)[:, 1] * (1 - 2 * benign), before.max(axis=0), atol=1e-5)


def test_hardening_gives_up_a_telling_column_that_the_attacker_controls():
    rng = np.random.default_rng(0)
    y = np.arange(600) % 2
    x = np.column_stack([y + 0.1 * rng.normal(size=600), y + 0.35 * rng.normal(size=600)])
    right = {}
    for method in ("plain", "pgd"):
        member, rows, _ = trained(x, y, {"epsilon": 1, "columns": {"x0": {}}}, method=method)
        right[method] = (logits(member, rows | {"x0": 1 - rows["x0"]}).argmax(axis=1) == y).mean()
    assert right["plain"] < 0.2 < 0.75 < right["pgd"]


def test_an_attack_gets_the_real_scores_of_trees_and_a_gradient_toward_their_splits():
    x = np.random.default_rng(0).normal(size=(300, 2))
    member, rows, threat = trained(x, (x[:, 0] > x[:, 1]) * 1, method="plain")
    classifier, up = Classifier(member, threat, rows), np.tile([False, True], (300, 1))
    scores, gradient = classifier.gradient(*map(as_tensors, (threat.embed(rows), up, ~up, np.float32(1))))
    assert_allclose(scores, classifier.run(rows)[1], atol=1e-4)
    assert (np.sign(gradient[0]) == [1, -1]).mean() > 0.9


def test_a_boosters_file_joins_a_pool_and_finds_its_columns_by_name(tmp_path):
    frame = sample_frame().drop(columns="order id")
    read = frame[["moisture", "knots", "length"]].astype("float32")
    model = LGBMClassifier(n_estimators=3, verbose=-1, n_jobs=1).fit(read, frame.label)
    model.booster_.save_model(file := str(tmp_path / "mine.txt"))
    config, dataset = resolve(*config_for(None, frame, label="label", overrides={"pool.members": [file]}))
    found = logits(from_bytes(adapted(file, config, dataset)), dataset.test.x)
    assert_allclose(
        softmax(found, axis=1), model.predict_proba(pd.DataFrame(dataset.test.x)[[*read]]), atol=1e-5
    )


def test_trees_that_split_on_categories_cannot_join_a_pool():
    frame = sample_frame()
    model = HistGradientBoostingClassifier(max_iter=1).fit(frame[["mill"]].astype("category"), frame.label)
    with pytest.raises(InputError, match="splits on categories"):
        from_trees(model)


@pytest.mark.parametrize(("is_smooth", "first"), [(False, "trees"), (True, "piecewise")])
def test_with_no_config_steps_get_trees_and_a_slanted_boundary_gets_networks(is_smooth, first):
    rng = np.random.default_rng(0)
    x = rng.random((900, 30))
    y = x @ rng.choice([-1, 1], 30) if is_smooth else (x[:, 0] * 10).astype(int) % 2 + 0.01 * x[:, 1]
    config, _ = resolve(
        *config_for(None, (x, y > np.median(y)), label=None, overrides={"data.modality": "table"})
    )
    assert config.pool.architectures[0] == first
