import shlex
from importlib import import_module

import numpy as np
import pytest
import yaml

import mtd_tf
from mtd_tf.modalities.catalog import BUILT_IN
from mtd_tf.runs.config.loading import load_config, preset_names
from mtd_tf.runs.config.resolving import refuse_inferred, resolve
from mtd_tf.runs.config.writing import as_stated, by_dotted_key, common_keys
from tests.modalities.table.sample import sample_frame


def sample(name, folder):
    return import_module(f"tests.modalities.{name}.sample").write_sample(folder)


def both_forms(**given):
    texts = (mtd_tf.init(**given, all_settings=every) for every in (False, True))
    return [load_config(yaml.safe_load(text)) for text in texts]


@pytest.mark.parametrize("preset", preset_names())
def test_both_forms_of_a_preset_state_what_it_states_and_no_more(preset):
    """A default that was written down would no longer be inferred from the data."""
    config = load_config(preset)
    for every in (False, True):
        form = load_config(yaml.safe_load(as_stated(config, all_settings=every)))
        assert form.model_dump() == config.model_dump()
        assert by_dotted_key(form, stated_only=True).keys() == by_dotted_key(config, stated_only=True).keys()


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("image", {}),
        ("image", {"training.method": "interval", "image.flip": True}),
        ("signal", {}),
        ("table", {}),
        ("table", {"pool.split": "features", "pool.n": 3}),
        ("table", {"data.partition": "sample"}),
        ("text", {}),
    ],
)
def test_the_short_form_trains_the_run_of_the_long_form(name, overrides, tmp_path):
    short, long = both_forms(data=sample(name, tmp_path), overrides=overrides)
    (from_short, short_data), (from_long, long_data) = resolve(short), resolve(long)
    assert from_short.model_dump() == from_long.model_dump()
    assert short_data.fingerprint == long_data.fingerprint
    assert by_dotted_key(long, stated_only=True).keys() == by_dotted_key(long).keys()
    if short.data.partition:
        refuse_inferred(short, from_short)
    else:
        assert len(by_dotted_key(short, stated_only=True)) <= 33


def test_the_short_form_keeps_a_setting_that_would_be_inferred_otherwise(monkeypatch):
    def by_what_is_stated(config, *_):
        rate = 0.002 if config.pool.architectures else 0.007
        return {
            "pool": {"architectures": ["mlp"]},
            "threat": {"epsilon": 0.1},
            "training": {"learning_rate": rate},
        }

    monkeypatch.setattr("mtd_tf.runs.config.resolving.defaults_for", by_what_is_stated)
    x = np.random.default_rng(0).integers(0, 256, (60, 8, 8, 1), np.uint8)
    training = yaml.safe_load(mtd_tf.init(data=(x, np.arange(60) % 2)))["training"]
    assert training["learning_rate"] == 0.007 and "batch_size" not in training


@pytest.mark.parametrize("modality", BUILT_IN, ids=lambda modality: modality.name)
def test_the_common_settings_exist_and_suit_the_kind_of_data(modality):
    config = load_config({"data": {"source": "data.npz", "modality": modality.name}})
    assert common_keys(config) <= by_dotted_key(config).keys()
    threat = {key.removeprefix("threat.") for key in common_keys(config) if key.startswith("threat.")}
    assert threat <= {"epsilon", *modality.threat_keys}


def test_a_default_is_set_by_removing_its_mark(cli):
    assert "keep" not in yaml.safe_load(cli("init").stdout.replace("  #replace", "  replace"))["rotation"]
    text = cli("init", "--all").stdout.replace("#keep: 3", "keep: 4")
    assert load_config(yaml.safe_load(text)).rotation.keep == 4


def test_a_folder_of_split_files_gets_flags_that_work(cli, tmp_path):
    (folder := tmp_path / "my rows").mkdir()
    for part, name in enumerate(("train", "validation", "test")):
        sample_frame()[part::3].to_csv(folder / f"{name}.csv", index=False)
    refused = cli("init", "--data", folder)
    assert refused.exit_code == 2 and "validation.csv is not needed" in refused.stderr
    flags = shlex.split(refused.stderr.split("To train:")[1].splitlines()[0])
    data = yaml.safe_load(cli("init", *flags, "--set", "pool.architectures=[mlp]").stdout)["data"]
    assert (data["source"], data["test"]) == (str(folder / "train.csv"), str(folder / "test.csv"))
