"""Pools of photographs: on a shared backbone, and from a user's pretrained network."""

import zipfile
from contextlib import nullcontext

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import mtd_tf
from mtd_tf.attacks.gradient.search import Gradients
from mtd_tf.attacks.target import Target
from mtd_tf.core import stored_rows
from mtd_tf.data.splits import Split
from mtd_tf.modalities.image.adapter import behind_bytes, preprocessed
from mtd_tf.modalities.image.pixels import float_logits, scales_bytes
from mtd_tf.modalities.image.settings import ImageSettings
from mtd_tf.modalities.image.threat import PixelThreat
from mtd_tf.runs.commands.member_jobs import job_for
from mtd_tf.runs.config.resolving import resolve
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.runs.store.manifest import UNDEFENDED
from mtd_tf.training.pretrained import fit_new_head, is_for_another_task, tuning_recipe, with_new_head
from tests.serving.c_loader import answers_from_cpp

pytestmark = pytest.mark.usefixtures("bare_reports", "reused_models")
QUICK = {"seed": 1, "pool.n": 2, "audit.effort": "quick", "audit.samples": 16}


def pictures(count, side=24):
    """Red or blue, with noise."""
    rng = np.random.default_rng(0)
    y = np.arange(count) % 2
    colours = np.array([[170, 100, 90], [90, 100, 170]])[y][:, None, None]
    return (colours + rng.integers(-40, 40, (count, side, side, 3))).astype(np.uint8), y


@pytest.fixture(scope="module")
def album(tmp_path_factory):
    """A zip file of a folder, as a file manager makes it."""
    path = tmp_path_factory.mktemp("album") / "album.zip"
    with zipfile.ZipFile(path, "w") as archive:
        for number, (image, label) in enumerate(zip(*pictures(120), strict=True)):
            with archive.open(f"album/{['red', 'blue'][label]}/{number}.png", "w") as file:
                Image.fromarray(image).save(file, "png")
    return path


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    """A frozen, nested network with trained statistics, under a head for 1,000 classes."""
    keras.utils.set_random_seed(0)
    x = keras.Input((24, 24, 3))
    first = keras.layers.Conv2D(6, 4, 4, name="first")(x)
    normal = keras.layers.BatchNormalization(momentum=0.999, name="normal")(first)
    inner = keras.layers.Conv2D(6, 1, activation="relu", name="inner")(normal)
    block = keras.layers.Add(name="block")([normal, inner])
    base = keras.Model(x, keras.layers.Conv2D(8, 3, activation="relu")(block), name="base")
    base.get_layer("normal").moving_mean.assign(np.linspace(-0.1, 0.1, 6))
    base.trainable = False
    layers = [base, keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(1000, "softmax")]
    path = tmp_path_factory.mktemp("backbone") / "pretrained.keras"
    keras.Sequential([keras.Input((24, 24, 3)), *layers]).save(path)
    return path


@pytest.fixture(scope="module")
def tuned(album, backbone, tmp_path_factory):
    settings = {
        "pool.backbone": "block",
        "image.preprocess": "imagenet",
        "image.crop": 0.875,
        "training.epochs": 12,
        "threat.epsilon": 0.14,  # Nearly half of the gap between the colours, so that heads have something to learn.
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stored_rows, "IN_MEMORY_BYTES", 20_000)
        out = tmp_path_factory.mktemp("tuned") / "run"
        return mtd_tf.train(data=album, model=backbone, out=out, overrides=QUICK | settings, jobs=1)


def test_colour_photographs_get_their_recipe_and_other_pools_do_not(album):
    config = resolve(mtd_tf.load_config(data=album))[0]
    assert (config.pool.architectures, config.pool.backbone) == (["residual"], "stage_3")
    assert (config.training.method, config.image.flip, config.data.modality) == ("n-fgsm", True, "image")
    other = resolve(mtd_tf.load_config(data=album, overrides={"pool.architectures": ["mlp"]}))[0]
    assert (other.training.method, other.image.flip, other.pool.backbone) == ("pgd", False, None)


@pytest.mark.parametrize(
    ("shape", "white", "norm", "epsilon"),
    [
        ((24, 24, 3), 255, "linf", 2 / 255),
        ((24, 24, 3), 254, "linf", 2 / 255),
        ((24, 24, 3), 40, "linf", 1 / 255),
        ((24, 24, 3), 255, "l2", 0.5),
        ((8, 8, 3), 255, "linf", 8 / 255),
        ((24, 24, 1), 255, "linf", 0.1),
    ],
)
def test_only_photographs_get_the_small_default_budget(shape, white, norm, epsilon):
    x = np.random.default_rng(0).integers(white + 1, size=(40, *shape), dtype=np.uint8)
    config = mtd_tf.load_config({"data": {"source": "data.npz"}, "threat": {"norm": norm}})
    assert resolve(config, (x, np.arange(40) % 2))[0].threat.epsilon == epsilon


@pytest.mark.parametrize(("epsilon", "is_said"), [("2/255", True), ("4/255", False)])
def test_the_headline_says_when_the_budget_is_below_those_of_published_figures(epsilon, is_said):
    x, y = pictures(8)
    report = mtd_tf.audit(by_colour([0, 2]), np.float32(x / 255), y, epsilon=epsilon, attacks=["fgsm"])
    assert (f"a small budget, {epsilon}." in report.headline) == is_said


@pytest.mark.parametrize("method", ["plain", "pgd"])
def test_a_run_that_resumes_keeps_its_budget_and_not_the_default(album, tmp_path, method):
    settings = {"pool.n": 1, "pool.architectures": ["mlp"], "training.method": method, "training.epochs": 8}
    for budget in ({"threat.epsilon": "8/255"}, {}):
        run = mtd_tf.train(data=album, out=tmp_path / "run", overrides=QUICK | settings | budget, jobs=1)
    assert RunFolder(run).config().threat.epsilon == 8 / 255


def test_only_hardening_from_weights_gets_muon_and_the_slow_ramp(album, backbone):
    def resolved(**training):
        overrides = {"image.preprocess": "tf", "training": training}
        return resolve(mtd_tf.load_config(data=album, model=backbone, overrides=overrides))

    run = resolved()
    member, undefended = (job_for(*run, slot, slot, 0, ()).settings for slot in (0, UNDEFENDED))
    assert (member.method, member.optimizer, member.ramp) == ("n-fgsm", "muon", 0.5)
    for plain in (undefended, resolved(method="plain")[0].training):
        assert (plain.method, plain.optimizer) == ("plain", "adamw")
        assert plain.learning_rate == pytest.approx(member.learning_rate / 5, rel=0.1)


def test_images_whose_class_changes_in_a_mirror_are_not_flipped():
    x, y = pictures(200)
    x[:] = x[0]
    x[y == 0, :, :8], x[y == 1, :, -8:] = 255, 255
    assert not resolve(mtd_tf.load_config({"data": {"source": "data.npz"}}), (x, y))[0].image.flip


def test_members_start_from_the_weights_and_share_one_stem(tuned, backbone, tmp_path):
    pool, first = mtd_tf.load(tuned), keras.saving.load_model(backbone).layers[0].get_layer("first")
    kernel = pool.members[0].backbone.body.get_layer("first").kernel.numpy()
    assert 0.8 < np.corrcoef(kernel.ravel(), first.kernel.numpy().ravel())[0, 1] < 0.99999
    assert pool.members[0].backbone is pool.members[1].backbone
    x, y = pictures(40)
    assert (pool.member_labels(x) == 1 - y[:, None]).mean() > 0.9
    assert not np.allclose(*pool.member_logits(x))
    np.testing.assert_allclose(
        pool.members[1](x) * pool.readings[1].scale, pool.member_logits(x)[1], atol=1e-3
    )
    pool.save(tmp_path / "pool.keras")
    loaded = keras.saving.load_model(tmp_path / "pool.keras")
    assert loaded.members[0].backbone is loaded.members[1].backbone
    np.testing.assert_array_equal(loaded.member_logits(x), pool.member_logits(x))


def test_an_attack_on_the_shared_stem_gets_the_gradients_of_the_whole_members(tuned):
    x, y = pictures(5)
    shared = Target.of(mtd_tf.load(tuned), PixelThreat(8 / 255), x)
    sides, weights = (
        (np.arange(2) != y[:, None], np.arange(2) == y[:, None]),
        np.random.default_rng(0).random((2, 5)),
    )
    once, each = (Gradients.at(target, np.float32(x), sides) for target in (shared, shared.only([0, 1])))
    assert shared.stem is not None and each.target.stem is None
    np.testing.assert_allclose(once.logits, each.logits, atol=1e-4)
    np.testing.assert_allclose(once.combined(weights), each.combined(weights), rtol=1e-3, atol=1e-8)


@pytest.mark.usefixtures("one_signature")
def test_the_report_says_what_is_shared_and_the_export_takes_raw_pixels(tuned, tmp_path):
    report = mtd_tf.evaluate(tuned, attacks=["pgd"])
    assert report.backbone["layer"] == "block" and "A rotation renews only the rest" in report._repr_html_()
    assert not report.held_out["may_be_known"]
    served = tf.saved_model.load(str(mtd_tf.publish(tuned, to=tmp_path / "base"))).signatures[
        "serving_default"
    ]
    assert served(inputs=tf.constant(pictures(2)[0], tf.int32))["label"].numpy().tolist() == [b"red", b"blue"]


def test_only_a_leak_renews_the_backbone(tuned, monkeypatch):
    monkeypatch.setattr(
        "mtd_tf.runs.commands.rotate._judge", lambda *arguments: (_ for _ in ()).throw(KeyboardInterrupt)
    )
    before = RunFolder(tuned).manifest().pool
    monkeypatch.setattr("mtd_tf.training.member.fit", lambda *_: before.members[0].history)
    for leaked in (False, True):
        with pytest.raises(KeyboardInterrupt):
            mtd_tf.rotate(tuned, leaked=leaked, overrides={"rotation.replace": 1}, jobs=1)
        after = RunFolder(tuned).manifest().candidate.pool
        assert (after.backbone != before.backbone) == leaked and len(after.members) == 2
        assert sum(member not in before.members for member in after.members) == 1 + leaked


@pytest.mark.parametrize(("layer", "cause"), [("blok", "Did you mean 'block'"), ("inner", "skip connection")])
def test_a_backbone_that_cannot_be_cut_is_refused_before_training(album, backbone, tmp_path, layer, cause):
    settings = QUICK | {"pool.backbone": layer, "image.preprocess": "tf", "training.epochs": 100_000}
    with pytest.raises(mtd_tf.InputError, match=cause):
        mtd_tf.train(data=album, model=backbone, out=tmp_path / "run", overrides=settings, jobs=1)


def test_a_network_that_may_have_seen_the_test_rows_is_pointed_out(digits, plain_members, tmp_path, caplog):
    plain_members[0].save(tmp_path / "mine.keras")
    settings = {"pool.n": 1, "training.epochs": 1}
    run = mtd_tf.train(
        data=digits[0], model=tmp_path / "mine.keras", out=tmp_path / "run", overrides=settings, jobs=1
    )
    assert "may have been trained on them" in caplog.text
    assert "may have been trained on them" in mtd_tf.evaluate(run, attacks=["fgsm"])._repr_html_()


@pytest.mark.parametrize("mode", ["imagenet", "caffe", "tf"])
def test_declared_preprocessing_is_that_of_keras_applications(mode):
    model = keras.Sequential(
        [keras.Input((24, 24, 3)), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(3)]
    )
    model.set_weights([np.eye(3), np.zeros(3)])
    x = np.random.default_rng(0).integers(60, 200, (60, 1, 1, 3), np.uint8).repeat(24, 1).repeat(24, 2)

    def logits(pixels):
        theirs = keras.applications.imagenet_utils.preprocess_input(
            np.float32(pixels), mode=mode.replace("imagenet", "torch")
        )
        return model(theirs).numpy()

    y = logits(x).argmax(axis=1)
    report = mtd_tf.audit(model, x, y, epsilon="8/255", preprocess=mode, attacks=["pgd"])
    assert report.clean_accuracy == 1 and np.abs(report.examples - np.int16(x)).max() == 8
    assert 0.3 < report.worst_case_accuracy == (logits(report.examples).argmax(axis=1) == y).mean() < 1


@pytest.mark.parametrize("top", [True, False])
def test_a_keras_application_gets_its_new_head_on_its_features(top):
    network = keras.applications.MobileNet((32, 32, 3), alpha=0.25, include_top=top, weights=None)
    assert is_for_another_task(network, 3)
    assert with_new_head(network, 3).layers[-1].kernel.shape == (256, 3)


def test_a_new_head_knows_the_task_before_any_other_weight_moves(backbone):
    network, (x, y) = with_new_head(keras.saving.load_model(backbone), 2), pictures(60)
    before = network.get_weights()
    fit_new_head(network, Split(np.float32(x[:40]) / 255, y[:40]), 16, np.random.default_rng(0))
    assert (network(x[40:] / 255).numpy().argmax(axis=1) == y[40:]).all()
    assert all(map(np.array_equal, before[:-2], network.get_weights()))


def test_the_learning_rate_follows_the_size_of_the_pretrained_kernels():
    network = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
    rates = []
    for size in (0.025, 0.25):
        network.layers[0].kernel.assign(np.full((4, 4), size))
        rates.append(tuning_recipe(network, hardens=True)["learning_rate"])
    assert rates == [0.001, 0.01]


def test_a_pool_whose_answer_depends_on_the_crop_is_published(tmp_path):
    """The class lies in the border, which a second crop would cut off."""
    y = np.arange(80) % 2
    x = np.full((80, 24, 24, 3), 100, np.uint8) + pictures(80)[0] // 16
    x[y == 1, :4] = 255
    settings = {"image.crop": 0.5, "pool.architectures": ["mlp"], "training.method": "plain", "pool.n": 1}
    overrides = settings | {"seed": 1, "training.epochs": 20}
    run = mtd_tf.train(data=(x, y), out=tmp_path / "run", overrides=overrides, jobs=1)
    files = [tf.io.encode_png(np.pad(image, ((12, 12), (12, 12), (0, 0)))).numpy() for image in x[:6]]
    served = answers_from_cpp(mtd_tf.publish(run), {"inputs": np.array(files, object)}, "encoded")
    assert served["class_id"] == y[:6].tolist()


def test_nested_networks_may_repeat_a_layers_name():
    def block(name, *rest):
        return keras.Sequential([keras.layers.BatchNormalization(name="normal"), *rest], name=name)

    network = keras.Sequential(
        [keras.Input((8, 8, 3)), block("base"), block("top", keras.layers.Conv2D(4, 3))]
    )
    assert with_new_head(network, 3)(np.zeros((2, 8, 8, 3))).shape == (2, 3)


def by_colour(order):
    """A network that takes 0 to 1, and tells red from blue."""
    network = keras.Sequential(
        [keras.Input((24, 24, 3)), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(2)]
    )
    network.set_weights([np.eye(3)[:, order], np.array([0.01, 0])])
    return network


def test_a_network_with_its_classes_in_another_order_may_still_know_the_test_rows(tmp_path):
    by_colour([2, 0]).save(tmp_path / "mine.keras")
    settings = {"image.preprocess": "tf"}
    config = mtd_tf.load_config(
        {"data": {"source": "data.npz"}}, model=tmp_path / "mine.keras", overrides=settings
    )
    config, dataset = resolve(config, pictures(100))
    assert dataset.is_test_known and config.pool.baseline is None


def test_networks_that_are_compared_get_the_declared_preprocessing(monkeypatch):
    tasks, network, (x, y) = [], by_colour([2, 0]), pictures(20)
    monkeypatch.setattr("mtd_tf.runs.commands.audit.run_audit", lambda task, attacks: tasks.append(task))
    mtd_tf.audit(network, x, y, epsilon="8/255", preprocess="caffe", undefended=network, baseline=network)
    for model in (tasks[0].subject.network, tasks[0].undefended, tasks[0].baselines["your model"][0].network):
        assert (model(x).numpy().argmax(axis=1) == y).all()


def test_stored_splits_of_two_kinds_of_float_are_joined(monkeypatch, tmp_path):
    monkeypatch.setattr(stored_rows, "IN_MEMORY_BYTES", 5000)
    x, y = pictures(60)
    np.savez(
        tmp_path / "mixed.npz",
        x_train=np.float32(x[:40] / 255),
        y_train=y[:40],
        x_test=x[40:] / 255,
        y_test=y[40:],
    )
    np.testing.assert_array_equal(resolve(mtd_tf.load_config(data=tmp_path / "mixed.npz"))[1].test.x, x[40:])


@pytest.mark.parametrize(
    ("name", "options", "scales"),
    [
        ("MobileNetV3Small", {"minimalistic": True}, True),
        ("MobileNetV3Small", {"minimalistic": True, "include_preprocessing": False}, False),
        ("MobileNet", {"alpha": 0.25}, False),
    ],
)
def test_an_application_that_scales_its_own_input_is_recognised_when_nested(name, options, scales):
    base = getattr(keras.applications, name)((32, 32, 3), include_top=False, weights=None, **options)
    model = keras.Sequential([keras.Input((32, 32, 3)), keras.layers.RandomFlip(), base])
    assert scales_bytes(model, (32, 32, 3)) == scales


def test_reading_the_range_of_many_networks_gives_no_warning_of_retracing(monkeypatch):
    warned = []
    monkeypatch.setattr(tf.get_logger(), "warning", warned.append)
    model = keras.Sequential([keras.Input((2, 2, 1)), keras.layers.Flatten(), keras.layers.Dense(2)])
    x = np.ones((3, 2, 2, 1), np.float32)
    for _ in range(6):
        np.testing.assert_allclose(float_logits(model)(x), model(x), atol=1e-6)
        assert not scales_bytes(model, (2, 2, 1))
    assert not warned


@pytest.mark.parametrize(
    ("first", "scales"),
    [
        (keras.layers.Rescaling(1 / 127.5, -1), True),
        (keras.layers.Normalization(mean=[123.7, 116.3, 103.5], variance=[58.4**2] * 3), True),
        (keras.applications.resnet.preprocess_input, True),
        (keras.applications.mobilenet_v2.preprocess_input, True),
        (keras.layers.Normalization(mean=[0.5] * 3, variance=[0.05] * 3), False),
        (keras.layers.Rescaling(2, -1), False),
        (keras.layers.LayerNormalization(axis=[1, 2, 3]), False),
        (keras.layers.Identity(), False),
    ],
)
def test_a_network_that_scales_bytes_gets_bytes_and_no_second_preprocessing(first, scales):
    """Its new head knows nothing yet, so accuracy cannot show the range. The data came as floats from 0 to 1."""
    x = keras.Input((4, 4, 3))
    features = keras.layers.Flatten()(first(x))
    model = keras.Model(x, keras.layers.Dense(2, kernel_initializer="zeros")(features))
    pixels, y = np.full((4, 4, 4, 3), 255, np.uint8), np.arange(4) % 2
    member = behind_bytes(model, pixels, y, None, (0, 1))
    assert np.max(member.encoder(pixels)) == pytest.approx(255 if scales else 1)
    with pytest.raises(mtd_tf.InputError, match="scaled twice") if scales else nullcontext():
        preprocessed(model, ImageSettings(preprocess="tf"), (4, 4, 3))
