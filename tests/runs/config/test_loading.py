import pytest

from mtd_tf import InputError
from mtd_tf.runs.config.loading import load_config, preset_names


@pytest.mark.parametrize("preset", preset_names())
def test_a_preset_is_hardened_unless_it_is_a_papers_or_its_vote_is_the_defense(preset):
    config = load_config(preset)
    assert (config.training.method == "plain") == (
        preset.startswith("paper-") or preset.endswith(("-partitioned", "-split", "-sticker"))
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("training.epocs=3", "unknown key 'training.epocs'. Did you mean 'epochs'"),
        ("pool.k=9", "only n = 5 members"),
        ("pool.architectures=[lenet]", "Did you mean 'lenet5'"),
        ("threat.epsilon=8/0", "such as 0.3 or 8/255"),
        ("threat.epsilon=.nan", "threat.epsilon"),
        ("threat.columns={}", "could change nothing"),
        ("pool.k", "dotted.key=value"),
        ("pool.k=[", "not valid YAML"),
    ],
)
def test_a_bad_setting_is_named(setting, message):
    with pytest.raises(InputError, match=message):
        load_config("digits", overrides=[setting])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: -424242", "seed"),
        ("seed: [424242", "line 1"),
        ("sed: 424242", "Did you mean 'seed'"),
        ("seed: 424242\nseed: 1", "given twice"),
        ("a: &a [424242]\nb: *a", "aliases"),
        ("", "key: value"),
        ("#" * 2_000_001, "larger than"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_named_and_its_seed_is_not_shown(text, message, tmp_path):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(InputError, match=message) as error:
        load_config(tmp_path / "config.yaml")
    assert "424242" not in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_with_paths_beside_it(encoding, tmp_path):
    (tmp_path / "my run.yml").write_text(
        "data:\r\n  source: é.csv\r\nthreat:\r\n  epsilon: 8/255\r\n", encoding
    )
    config = load_config(tmp_path / "my run.yml")
    assert (config.name, config.data.source, config.threat.epsilon) == (
        "my-run",
        str(tmp_path / "é.csv"),
        8 / 255,
    )
