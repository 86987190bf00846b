"""Deep, damaged and many-paged image files."""

import struct

import numpy as np
import pytest
from PIL import Image

from mtd_tf import InputError
from mtd_tf.modalities.image.reading import reader
from mtd_tf.modalities.image.settings import ImageSettings

GREY = np.arange(240, dtype=np.uint8).reshape(12, 20)


def read(path, labelled=False):
    return reader.read_images(path, ImageSettings(), labelled=labelled)


@pytest.fixture
def folder(tmp_path):
    """300 plain images in three classes. Each one's level is its class's name and its number."""
    for level in range(300):
        tens = level // 100 * 50
        file = tmp_path / ("test" if level % 5 == 0 else "train") / str(tens) / f"{level % 100:02}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (6, 4), tens + level % 100).save(file)
    return tmp_path


def truncate(file):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)).save(file)
    file.write_bytes(file.read_bytes()[:-500])


@pytest.mark.parametrize("threads", [False, True])
def test_a_few_unreadable_files_are_left_out_of_training_and_counted(folder, caplog, monkeypatch, threads):
    monkeypatch.setattr(reader, "_BYTES_WORTH_THREADS", 0 if threads else np.inf)
    clean = read(folder, labelled=True)
    truncate(folder / "test/0/00 cut.jpg")
    (folder / "train/50/empty.png").touch()
    Image.new("1", (8000, 8000)).save(folder / "train/100/huge.png")
    rows = read(folder, labelled=True)
    assert rows.settings == clean.settings and rows.ids.equals(clean.ids)
    for field in ("x", "labels", "part"):
        np.testing.assert_array_equal(getattr(rows, field), getattr(clean, field))
    numbers = rows.ids["file"].str[-6:-4].astype(int)
    assert list(rows.x[:, 0, 0, 0]) == list(rows.labels.astype(int) + numbers)
    for words in ("Left out 3 of 303", "cut.jpg is damaged", "empty.png is empty", "huge.png has more than"):
        assert words in caplog.text


def test_many_unreadable_files_or_a_whole_class_are_an_error(folder):
    (folder / "train/rare").mkdir()
    truncate(folder / "train/rare/0.jpg")
    with pytest.raises(InputError, match="No image of the class 'rare'"):
        read(folder, labelled=True)
    for number in range(6):
        truncate(folder / f"train/0/{number}.jpg")
    with pytest.raises(InputError, match=r"7 of 307 images cannot be read.*And 2 more"):
        read(folder, labelled=True)


def test_no_file_is_left_out_of_predictions(folder):
    truncate(folder / "cut.jpg")
    with pytest.raises(InputError, match=r"1 of 301 images cannot be read.*cut\.jpg is damaged"):
        read(folder)


def test_a_damaged_file_has_no_say_in_the_size(tmp_path):
    (tmp_path / "a").mkdir()
    truncate(tmp_path / "a/0.jpg")
    Image.fromarray(GREY).save(tmp_path / "a/1.png")
    np.testing.assert_array_equal(read(tmp_path, labelled=True).x, GREY[None, ..., None])


@pytest.mark.parametrize(
    "values", [GREY.astype(np.float32), GREY.astype(np.int32) * 257, GREY * np.uint16(257)]
)
def test_a_deep_tiff_on_a_usual_scale_is_read(tmp_path, values):
    Image.fromarray(values).save(tmp_path / "a.tiff")
    np.testing.assert_array_equal(read(tmp_path).x[0, ..., 0], GREY)


@pytest.mark.parametrize(
    "values",
    [GREY * np.float32(factor) for factor in (1 / 255, 257, -1, np.nan)]
    + [GREY * np.int32(factor) for factor in (1, 1 << 23, -1)],
)
def test_a_deep_tiff_on_another_scale_is_refused_by_name(tmp_path, values):
    Image.fromarray(values).save(tmp_path / "a.tiff")
    with pytest.raises(InputError, match=r"a\.tiff holds .* which value is white"):
        read(tmp_path)


@pytest.mark.parametrize(("depth", "black_at_zero"), [(12, 1), (16, 1), (16, 0)])
def test_a_deep_tiff_is_read_as_its_tags_say(tmp_path, depth, black_at_zero):
    values = np.rint((GREY if black_at_zero else 255 - GREY) * ((2**depth - 1) / 255)).astype("<u2")
    pixels = np.packbits(values[..., None] >> np.arange(12)[::-1] & 1) if depth == 12 else values
    tags = {256: 20, 257: 12, 258: depth, 262: black_at_zero, 273: 86, 279: pixels.nbytes}
    entries = b"".join(struct.pack("<HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
    (tmp_path / "a.tiff").write_bytes(b"II*\0\x08\0\0\0\x06\0" + entries + bytes(4) + pixels.tobytes())
    np.testing.assert_array_equal(read(tmp_path).x[0, ..., 0], GREY)


@pytest.mark.parametrize("name", ["a.tiff", "a.webp"])
def test_other_formats_are_turned_once(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).convert("RGB").save(tmp_path / name, exif=exif, lossless=True)
    np.testing.assert_array_equal(read(tmp_path).x[0, ..., 0], GREY)
    assert reader.file_sizes(tmp_path) == {GREY.shape: 1}


@pytest.mark.parametrize("name", ["a.tiff", "a.gif"])
def test_of_several_pages_the_first_is_read_and_the_user_is_told(tmp_path, caplog, name):
    Image.fromarray(GREY).save(tmp_path / name, save_all=True, append_images=[Image.fromarray(255 - GREY)])
    np.testing.assert_array_equal(read(tmp_path).x, GREY[None, ..., None])
    assert "only the first frame or page of 1 files" in caplog.text


def tree(path, *folders):
    for number, name in enumerate(folders):
        (path / name).mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), number).save(path / name / "1.png")
    return path


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("TrainData", "Testing Images"),
        ("TRAININGSET", "test-2017"),
        ("seg_train/seg_train", "seg_test/seg_test"),
    ],
)
def test_split_folders_may_be_spelled_in_many_ways(tmp_path, train, test):
    tree(tmp_path, f"{train}/cat", f"{train}/train", f"{test}/cat", "valid_set/train", "single_prediction")
    rows = read(tmp_path, labelled=True)
    found = sorted(zip(rows.x[:, 0, 0, 0], rows.part, rows.labels, strict=True))
    assert found == [
        (0, "train", "cat"),
        (1, "train", "train"),
        (2, "test", "cat"),
        (3, "validation", "train"),
    ]


@pytest.mark.parametrize(
    "classes", [("bus/a", "train/a"), ("test_negative", "test_positive"), ("bus", "test_tube", "train")]
)
def test_classes_that_sound_like_splits_stay_classes(tmp_path, classes):
    rows = read(tree(tmp_path, *classes), labelled=True)
    assert list(rows.labels) == [name.split("/")[0] for name in classes] and rows.part is None


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (("training_set", "test_set"), "a folder of images for each class, such as .*training_set/cat"),
        (("train/cat", "test/cat", "extra/cat"), "beside them 'extra'"),
    ],
)
def test_splits_never_become_classes(tmp_path, folders, message):
    with pytest.raises(InputError, match=message):
        read(tree(tmp_path, *folders), labelled=True)


@pytest.mark.parametrize(
    ("suffix", "cause"),
    [
        ("WAV", "Sound files"),
        ("heic", "That image format"),
        ("csv", "Give the path of one"),
        ("xyz", "That kind"),
    ],
)
def test_a_folder_of_other_files_is_told_what_it_holds(tmp_path, suffix, cause):
    for name in ("yes", "no"):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"1.{suffix}").write_bytes(b"RIFF")
    with pytest.raises(InputError, match=rf"holds 2 \.{suffix.lower()} files\. {cause}"):
        read(tmp_path, labelled=True)
