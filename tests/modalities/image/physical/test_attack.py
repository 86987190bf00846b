from itertools import product

import keras
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import mtd_tf
from mtd_tf.modalities.image.physical.views import Views


@pytest.fixture(scope="module")
def linear(digits):
    """A float network, and images that it gets right."""
    x, y = digits[0][0] / np.float32(255), digits[0][1]
    fitted = LogisticRegression().fit(x.reshape(len(x), -1), y)
    model = keras.Sequential([keras.Input(x.shape[1:]), keras.layers.Flatten(), keras.layers.Dense(10)])
    model.set_weights([fitted.coef_.T, fitted.intercept_])
    return model, x[:40], y[:40]


def test_the_search_leaves_no_more_than_a_fine_grid(linear):
    model, x, y = linear
    grid = np.zeros((15**3, 7), np.float32)
    grid[:, :3] = [*product(np.linspace(-8, 8, 15), *[np.linspace(-0.4, 0.4, 15)] * 2)]
    views = (Views(8, 0.4)(image[None].repeat(len(grid), 0), grid) for image in x)
    holds = [(np.argmax(model(seen), axis=1) == label).all() for seen, label in zip(views, y, strict=True)]
    found = mtd_tf.attack(model, x, y, "physical", threat={"rotation": 8, "shift": 0.4})
    assert 0.1 < np.mean(holds) < 0.9
    assert found.within_budget.all() and (found.chance <= holds).all()


def test_a_function_is_tried_with_every_mix_of_transforms():
    x, y = np.full((4, 6, 6, 1), 0.4, np.float32), np.array([0, 0, 0, 0])
    x[0, 0, 0], x[0, 0, 1] = 0, 1

    def model(images):
        return (np.abs(images[:, 3, 3, 0] - 0.6) < 0.01).astype(int)

    options = {"class_names": ["a", "b"], "effort": "quick"}
    transforms = [lambda x: x * 0, lambda x: x / 2, lambda x: x + 0.4]
    assert mtd_tf.audit(model, x, y, transforms=transforms[:2], **options).worst_case_accuracy == 1
    assert mtd_tf.audit(model, x, y, transforms=transforms, **options).worst_case_accuracy == 0


def test_the_kinds_do_more_together_and_nothing_is_proved(linear, tmp_path, blank_charts):
    model, x, y = linear
    threat = {"rotation": 6, "sticker": 1, "epsilon": 0.04}
    report = mtd_tf.audit(model, x, y, threat=threat, effort="quick")
    alone = report.sections["by_kind"]
    assert list(alone) == ["rotation", "sticker", "pixels"]
    assert report.worst_case_accuracy < min(alone.values())
    # For a linear model, the worst change within a box is at one of its corners.
    weights, bias = model.get_weights()
    flat, slopes = x.reshape(len(x), -1, 1), weights.T[y][:, :, None] - weights
    leads = ((flat - 0.04 * np.sign(slopes)).clip(0, 1) * slopes).sum(axis=1) + bias[y, None] - bias
    assert alone["pixels"] == pytest.approx((leads >= 0).all(axis=1).mean())
    assert report.status == "ok" and not report.exhaustive
    assert report.proved_accuracy is None and report.curve is None
    report.save(tmp_path)
    assert "all together" in (tmp_path / "report.html").read_text()


def test_a_run_is_audited_without_its_own_pixel_budget(small_run, brief_audits, blank_charts):
    overrides = {"threat.rotation": 10, "audit.effort": "quick", "audit.samples": 12}
    report = mtd_tf.evaluate(small_run, overrides=overrides)
    assert (report.threat, report.epsilon) == ("turn the image by up to 10 degrees", 0)
    assert "refused_proposals" not in report.doubt_codes
    assert (report.examples != report.x).any()
