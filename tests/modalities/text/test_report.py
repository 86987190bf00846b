from types import SimpleNamespace

import numpy as np
import pytest

import mtd_tf
from mtd_tf.auditing.report import UNDEFENDED, Comparison
from mtd_tf.modalities.text.report.baseline import TFIDF, CleanCost, tfidf_pipeline
from mtd_tf.modalities.text.report.by_length import ByLength, length_bands


def test_a_length_detector_is_shown_up_by_length():
    lengths = np.repeat([20, 50, 6000], [60, 20, 20])
    y = np.r_[np.zeros(60), np.ones(20), np.arange(20) % 2].astype(int)
    bands = length_bands(lengths, y, np.eye(2)[(lengths > 100).astype(int)], benign=0)
    found = [(one["texts"], one["benign"], one["detection_rate"], one["false_alarm_rate"]) for one in bands]
    assert found == [(80, 60, 0, 0), (20, 10, 1, 1)]
    report = SimpleNamespace(sections={"by_length": bands})
    assert "100.0% of the 10 harmless texts of over 5,000 characters" in ByLength(None).sentences(report)[0]
    assert ByLength(None).blocks(report)[1].rows[0] == ["up to 50", "20", "0.0%", "60", "0.0%"]


def test_your_own_model_gets_its_figures_by_length():
    x, y = ["short one"] * 6 + ["a longer one " * 30] * 6, [0, 1, 1] * 4

    def model(texts):
        return [int(len(text) > 100) for text in texts]

    report = mtd_tf.audit(model, x, y, threat={"edits": ["invisible"]}, effort="quick")
    found = [(band["longest"], band["accuracy"]) for band in report.to_dict()["by_length"]]
    assert found == [(50, pytest.approx(1 / 3)), (1000, pytest.approx(2 / 3))]


@pytest.mark.parametrize(
    ("twin", "pool", "advice"),
    [(0.9, 0.8, "clean_weight"), (0.81, 0.8, "spacing"), (0.9, 0.8, "append"), (0.9, 0.89, None)],
)
def test_a_large_clean_cost_leads_the_summary_with_its_cause(twin, pool, advice):
    figures = {TFIDF: 0.9, UNDEFENDED: twin, "this pool": pool}
    rows = [Comparison(name, 1, clean, 0, {}, 1) for name, clean in figures.items()]
    threat = SimpleNamespace(disguises=SimpleNamespace(appends=advice == "append"))
    audit = SimpleNamespace(
        task=SimpleNamespace(method="pgd", undefended_name=UNDEFENDED, threat=threat),
        figures={"comparisons": rows},
        board=SimpleNamespace(goal=SimpleNamespace(y=np.zeros(500))),
        benign=None,
    )
    said = CleanCost(None).headline(SimpleNamespace(sections={"clean_cost": CleanCost(None).measure(audit)}))
    assert [advice in line and "costs 10.0 points" in line for line in said] == [True] * bool(advice)


@pytest.mark.parametrize("texts", [["!!", "??"], ["你好世界", "谢谢大家"], ["a", "b"]])
def test_tfidf_reads_texts_without_long_words(texts):
    assert tfidf_pipeline(1000).fit(texts * 3, [0, 1] * 3).predict(texts).tolist() == [0, 1]
