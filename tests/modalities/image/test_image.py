import keras
import numpy as np
import pytest
from PIL import Image

from mtd_tf import InputError, load_config
from mtd_tf.defense.classifiers import spec_of
from mtd_tf.defense.member import build_member
from mtd_tf.modalities.catalog import MODALITIES
from mtd_tf.modalities.image.threat import PixelThreat
from mtd_tf.runs.commands.member_jobs import architecture_at
from mtd_tf.runs.store.manifest import UNDEFENDED

IMAGES = MODALITIES["image"]


@pytest.mark.parametrize("shape", [(1, 1, 1), (8, 8, 1), (17, 31, 4), (224, 224, 3)])
def test_every_architecture_fits_any_image_at_a_modest_size(shape):
    for name, architecture in IMAGES.builder.architectures.items():
        features = keras.Input(shape)
        body = keras.Model(features, architecture(features))
        assert len(body.output.shape) == 2 and body.count_params() < 6_000_000, name


@pytest.mark.parametrize("keyed", [False, True])
def test_training_sees_the_whole_range_that_allowed_bytes_can_give(keyed):
    x = np.random.default_rng(0).integers(256, size=(6, 3, 3, 1), dtype=np.uint8)
    encoder = IMAGES.builder.encoder(x, np.zeros(6), keyed=keyed, shared=False)
    member = build_member(encoder, IMAGES.builder.architectures["mlp"], 2, "member")
    region = PixelThreat(20 / 255).training_space(member).region(x, 1.0)
    reachable = [member.encoder(np.clip(x.astype(int) + d, 0, 255).astype(np.uint8)) for d in range(-20, 21)]
    assert region.low == pytest.approx(np.min(reachable, axis=0))
    assert region.high == pytest.approx(np.max(reachable, axis=0))


def test_a_budget_is_rounded_down_to_whole_levels():
    assert [PixelThreat(epsilon).reach for epsilon in (0.3, 0.1)] == [76, 25]
    assert [PixelThreat(levels / 255).reach for levels in range(1, 256)] == list(range(1, 256))


def test_a_messy_folder_is_read_whole(tmp_path, caplog):
    grey = np.full((20, 10), 200, np.uint8)
    files = {
        "cat/a.PNG": Image.fromarray(grey),
        "cat/deep/b.jpg": Image.fromarray(grey).convert("CMYK").resize((33, 7)),
        "dog/c.png": Image.fromarray(grey.astype(np.uint16) * 257),
        "dog/d.gif": Image.fromarray(grey).convert("P"),
        "dog/e.png": Image.new("RGBA", (10, 20), (9, 9, 9, 0)),
        "loose.png": Image.fromarray(grey),
    }
    for name, image in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / name)
    for stray in ("cat/Thumbs.db", "cat/._a.png", ".DS_Store"):
        (tmp_path / stray).write_text("no image")
    rows = IMAGES.reader.read(tmp_path, labelled=True)
    assert rows.labels.tolist() == ["cat", "cat", "dog", "dog", "dog"]
    assert rows.x.shape == (5, 20, 10, 1)
    assert rows.x.mean(axis=(1, 2, 3)) == pytest.approx([200, 200, 200, 200, 255], abs=2)
    assert "1 files that are not images" in caplog.text and "1 images that are in no class" in caplog.text
    assert len(IMAGES.reader.read(tmp_path, labelled=False).ids) == 6


def test_train_and_test_folders_are_splits_and_not_classes(tmp_path):
    for name in ("Train/a", "Train/b", "test/a"):
        (tmp_path / name).mkdir(parents=True)
        Image.new("RGB", (4, 4), "red").save(tmp_path / name / "1.png")
    rows = IMAGES.reader.read(tmp_path, labelled=True)
    assert list(zip(rows.part, rows.labels, strict=True)) == [("train", "a"), ("train", "b"), ("test", "a")]
    assert rows.settings.channels == 3


def test_a_damaged_or_huge_image_is_named(tmp_path):
    (tmp_path / "bad.png").write_text("no image")
    with pytest.raises(InputError, match=r"bad\.png is damaged"):
        IMAGES.reader.read(tmp_path / "bad.png", labelled=False)
    Image.new("1", (8000, 8000)).save(tmp_path / "huge.png")
    with pytest.raises(InputError, match="more than 50,000,000 pixels"):
        IMAGES.reader.read(tmp_path / "huge.png", labelled=False)


@pytest.mark.parametrize(
    "convert", [lambda x: x / 255, lambda x: x / 127.5 - 1, lambda x: x * 1.0, lambda x: x.astype(int)]
)
def test_pixels_in_any_usual_range_become_the_same_bytes(convert):
    x = np.random.default_rng(0).integers(256, size=(4, 6, 6), dtype=np.uint8)
    assert (IMAGES.reader.convert(convert(x)).x[..., 0] == x).all()


def test_new_pixels_in_another_range_than_the_training_datas_are_not_misread():
    x = np.random.default_rng(0).integers(256, size=(4, 6, 6, 1), dtype=np.uint8)
    trained_on = {
        found: MODALITIES["image"].with_settings(IMAGES.reader.convert(x / found).settings)
        for found in (1, 255)
    }
    with pytest.raises(InputError, match="outside the range 0 to 1"):
        trained_on[255].reader.convert(x * 1.0)
    assert (trained_on[1].reader.convert(x / 255).x == x).all()


def test_attacks_read_the_three_thresholds_as_tables():
    x = np.zeros((2, 12, 12, 1), np.uint8)
    encoder = IMAGES.builder.encoder(x, np.arange(2), keyed=False, shared=False)
    member = build_member(encoder, IMAGES.builder.architectures["thresholded"], 2, "member")
    tables = PixelThreat(0.3).view(member, spec_of(x)).tables.reshape(3, 256)
    assert sorted((tables > 3).argmax(axis=1)) == [85, 128, 171]
    # A budget of 76 levels moves neither paper nor full ink across any of them.
    assert (tables[:, :77] == 0).all() and (tables[:, -77:] == 6).all()


def test_the_undefended_model_has_no_thresholds():
    assert architecture_at(load_config("mnist-proved"), UNDEFENDED) == "strided"
