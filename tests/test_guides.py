"""The Python blocks of the manual run, in the order of each page, on tiny data."""

import re
import shutil
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mtd_tf
from mtd_tf.attacks.catalog import Noise
from mtd_tf.auditing.engine import run_audit
from tests.networks import SMALL_RUN, STORED, blobs, trained

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    if "```python" in page.read_text() and page.stem != "tutorial"  # `test_docs.py` runs that one whole.
]
SHORTER = {r"\bepochs=\d+": "epochs=1", r"initial_epoch=\d+": "initial_epoch=0", r"range\(5\)": "range(3)"}


def network():
    return keras.Sequential(
        [keras.Input((8, 8, 1)), keras.layers.Flatten(), keras.layers.Dense(3, "softmax")]
    )


@pytest.fixture
def names(_small_run, plain_members, digits, tmp_path, monkeypatch, quickly, brief_audits, one_signature):
    """What the pages assume that their reader has. Training is brief, and only a quick audit is whole."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(_small_run, "saved_models/digits")

    def train(*config, overrides=(), out="trained", train=mtd_tf.train, **rest):
        small = SMALL_RUN | {"training.epochs": 1}
        if "model" in rest:
            small = {"pool.n": 1, "pool.k": 1, "training.method": "plain", "training.epochs": 10, "seed": 0}
        return train(*config, overrides=small | dict(overrides), out=out, jobs=1, **rest)

    def audit(task, attacks):
        return run_audit(task, attacks or ([] if task.settings.effort == "quick" else [Noise()]))

    monkeypatch.setattr(mtd_tf, "train", train)
    monkeypatch.setattr("mtd_tf.runs.commands.audit.run_audit", audit)
    x, y = digits[1]
    modules = {"keras": keras, "mtd_tf": mtd_tf, "tf": tf}
    data = {"x_test": x[:8], "y_test": y[:8], "x_val": digits[0][0], "y_val": digits[0][1]}
    return modules | data | {"model": plain_members[0], "members": plain_members[:3]}


def an_export():
    mtd_tf.publish("saved_models/digits")
    return {}


def a_table():
    xgboost = pytest.importorskip("xgboost")
    frame = pd.DataFrame({"amount": np.arange(40.0), "count": np.arange(40) % 7})
    labels = (frame["amount"] > 20).astype(int)
    Path("threat.yaml").write_text("columns: {amount: {by: 2}}")
    booster = xgboost.XGBClassifier(n_estimators=2).fit(frame, labels)
    pipeline = make_pipeline(StandardScaler(), LogisticRegression()).fit(frame, labels)
    return {"frame": frame, "labels": labels, "booster": booster, "pipeline": pipeline}


def a_network_to_harden():
    x, y = blobs((8, 8, 1), rows=30)
    x, one_hot = np.float32(x / 255), np.eye(3, dtype=np.float32)[y]
    batches = tf.data.Dataset.from_tensor_slices((x, one_hot)).batch(27, drop_remainder=True)
    data = {"x_train": x, "y_train": one_hot, "x_test": x, "y_test": y}
    return data | {
        "train_data": batches,
        "validation_data": batches,
        "model": network(),
        "make_network": network,
    }


def image_files():
    pytest.importorskip("tensorboard")
    x, y = blobs((28, 28, 1), rows=60)
    for label in range(3):
        Path(f"images/{label}").mkdir(parents=True)
        Image.fromarray(x[label, ..., 0]).save(f"images/{label}/0.png")
    return {"x_train": x, "y_train": y, "network": trained(x, y)}


def a_strip():
    shutil.copytree(STORED / "format_3_context", "saved_models/mitdb")
    peaks = np.arange(100, 1000, 200)
    return {"millivolts": np.isin(np.arange(1000), peaks).astype(np.float32), "peaks": peaks}


NEEDS = {
    "callers": an_export,
    "deployment": an_export,
    "keras": a_network_to_harden,
    "own-models": a_table,
    "proofs": a_table,
    "python": image_files,
    "signals": a_strip,
}


@pytest.mark.usefixtures("no_comparisons")
@pytest.mark.filterwarnings("ignore:`shuffle=True`")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_python_blocks_run(page, names):
    names |= NEEDS.get(page.stem, dict)()
    for block in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S):
        for long, short in SHORTER.items():
            block = re.sub(long, short, block)
        exec(compile(block, page.name, "exec"), names)
