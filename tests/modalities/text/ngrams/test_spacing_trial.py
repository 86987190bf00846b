"""Members see punctuation by default only where it carries the label."""

import numpy as np
import pandas as pd
import pytest

import mtd_tf
from mtd_tf.runs.config.resolving import resolve
from tests.modalities.text.sample import FILLER, write_sample


@pytest.fixture(scope="module")
def emoticons(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("posts") / "posts.csv"
    posts = [(f"{' '.join(rng.choice(FILLER, 5))} {face}", face) for face in [":)", ":("] * 80]
    pd.DataFrame(posts, columns=["text", "label"]).to_csv(path, index=False)
    return path


def seen_and_attacked(data, overrides=()):
    config = resolve(mtd_tf.load_config(data=data, overrides=overrides))[0]
    return config.text.spaces, "spacing" in config.threat.edits


def test_words_that_carry_the_label_leave_spacing_in_the_threat(tmp_path):
    assert seen_and_attacked(write_sample(tmp_path)) == (False, True)


@pytest.mark.parametrize(
    "stated", [{"text.spaces": False}, {"threat.edits": ["character", "spacing"]}, {"audit.benign": ":)"}]
)
def test_a_stated_setting_or_a_detector_keeps_spacing_in_the_threat(emoticons, stated):
    assert seen_and_attacked(emoticons, stated) == (False, True)


def test_a_run_learns_emoticons_says_what_it_gives_up_and_resumes(emoticons, tmp_path):
    options = {"data": emoticons, "overrides": {"pool.n": 1, "pool.k": 1, "training.epochs": 1}}
    run = mtd_tf.train(**options, out=tmp_path / "run")
    report = mtd_tf.evaluate(run, attacks=["disguise"])
    assert report.clean_accuracy == 1
    assert "nor is changing spaces and punctuation" in report.brief_threat
    assert mtd_tf.train(**options, out=run) == run
