import json

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import mtd_tf
from mtd_tf.core.errors import InputError
from mtd_tf.defense.classifiers import as_tensors
from mtd_tf.defense.member import build_member
from mtd_tf.modalities.catalog import MODALITIES
from mtd_tf.serving.rewriting import saved_names, served_specs
from mtd_tf.serving.servable import Servable


@pytest.mark.filterwarnings("ignore:When providing `inputs` as a dict")
def test_an_export_takes_each_column_under_its_own_name(tmp_path):
    rng = np.random.default_rng(0)
    x = {name: rng.normal(size=50).astype("float32") for name in ("weight (g/m)", "größe", "Age", "in", "1")}
    keras.utils.set_random_seed(0)
    encoder = MODALITIES["table"].builder.encoder(x, np.zeros(50), keyed=False, shared=False)
    member = build_member(encoder, lambda features: features, 9, "member")
    mtd_tf.export(mtd_tf.RandomSubsetVotingModel([member], k=1), tmp_path)

    assert set(served_specs(tmp_path / "1")) == set(x)
    served = tf.saved_model.load(str(tmp_path / "1")).signatures["serving_default"](**as_tensors(x))
    expected = np.argmax(member(as_tensors(x)), axis=1)
    assert len(set(expected)) > 1
    assert served["class_id"].numpy().tolist() == expected.tolist()


def test_names_that_tensorflow_would_confuse_are_refused():
    with pytest.raises(InputError, match="Rename one"):
        saved_names(["a b", "A_b"])


def test_the_server_reads_booleans_as_a_column_spells_them_and_refuses_them_elsewhere(tmp_path):
    x = {"paid": np.array(["Yes", "No", ""], object), "zone": np.array(["north", "south", "east"], object)}
    encoder = MODALITIES["table"].builder.encoder(x, np.zeros(3), keyed=False, shared=False)
    member = build_member(encoder, lambda features: features, 6, "member")
    servable = Servable(mtd_tf.export(mtd_tf.RandomSubsetVotingModel([member], k=1), tmp_path))

    def read(paid, zone):
        return servable._read(json.dumps({"inputs": {"paid": paid, "zone": zone}}).encode())[1]

    assert read([True, False, None], ["east"] * 3)["paid"].tolist() == [b"Yes", b"No", b""]
    with pytest.raises(InputError, match="zone"):
        read(["Yes"], [True])


@pytest.mark.usefixtures("empty_exports")
def test_the_example_request_is_a_typical_row_with_no_rare_value(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "year": np.resize([2018, 2019, 2019, 2023], 80),
            "rate": np.resize([0.1, 0.1, np.nan, 7.5], 80),
            "salary": 41_001 + rng.permutation(400)[:80],
            "kind": np.resize(["", "", "", "card", "card", "cash"], 80),
            "street": [f"street {row // 2}" for row in range(80)],
            "label": rng.permutation(80) % 2,
        }
    )
    tiny = {"pool.n": 1, "pool.architectures": ["mlp"], "training.method": "plain", "training.epochs": 1}
    kinds = {"table.columns": {"street": "category", "salary": "number"}}
    run = mtd_tf.train(data=frame, label="label", out=tmp_path / "run", overrides=tiny | kinds, jobs=1)
    request = (mtd_tf.publish(run, force=True).parent / "request.json").read_text()
    (row,) = json.loads(request, parse_float=str)["instances"]
    assert row == {"year": 2019, "rate": "0.1", "salary": 41_000, "kind": "card", "street": ""}
