import numpy as np
import pytest

from mtd_tf import InputError
from mtd_tf.data.labels import as_text, class_ids, classes_for_outputs, find_classes
from mtd_tf.data.splits import row_hashes
from mtd_tf.runs.config.loading import load_config
from mtd_tf.runs.config.resolving import resolve
from tests.networks import blobs


def test_labels_as_people_type_them():
    labels = as_text(["Spam", " spam ", "spam", "NA", "None", None, "not  spam"])
    assert find_classes(labels) == ["NA", "None", "not spam", "spam"]
    assert class_ids(labels, find_classes(labels)).tolist() == [3, 3, 3, 0, 1, -1, 2]
    assert find_classes(as_text(np.array([10.0, -1, 2, np.nan]))) == ["-1", "2", "10"]
    assert as_text(["1,0", "1.000", "007", "1.5"]).tolist() == ["1", "1.000", "007", "1.5"]


def test_a_models_outputs_are_never_matched_by_guess():
    assert classes_for_outputs(as_text([2, 7]), 10) == list("0123456789")
    with pytest.raises(InputError, match="cannot be matched"):
        classes_for_outputs(as_text(["cat", "dog"]), 3)


def test_ids_are_not_taken_for_classes():
    with pytest.raises(InputError, match="looks like ids"):
        find_classes(as_text(range(500)))


def test_splits_stay_apart_even_where_rows_repeat():
    x, y = blobs((4, 4, 1), rows=600)
    _, dataset = resolve(load_config({}), (np.concatenate([x, x]), np.concatenate([y, y])))
    train, validation, test = (
        set(row_hashes(s.x)) for s in (dataset.train, dataset.validation, dataset.test)
    )
    assert not (train & validation or train & test or validation & test)
    assert np.bincount(dataset.test.y).tolist() == [80, 80, 80]


def test_a_sample_is_fixed_and_an_even_one_favours_rare_classes():
    x, _ = blobs((4, 4, 1), rows=1000)
    test = resolve(load_config({}), (x, np.arange(1000) % 10 == 0))[1].test
    assert (test.sample(30).x == test.sample(30).x).all()
    assert np.bincount(test.sample_evenly(30).y).tolist() == [15, 15]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.zeros((9, 4, 4))}, "must hold `x` and `y`"),
        ({"x": np.zeros((9, 4, 4)), "y": np.zeros(8)}, "9 rows, with 8 labels"),
        ({"x": np.array([{}] * 9), "y": np.zeros(9)}, "Python objects"),
        ({"x": np.full((9, 4, 4, 1), np.nan), "y": np.zeros(9)}, "NaN"),
        ({"x": np.zeros((9, 3, 8, 8), np.uint8), "y": np.zeros(9)}, "channels last"),
        ({"x": np.zeros((9, 4, 4, 1), np.uint8), "y": np.zeros(9)}, "at least two classes"),
    ],
)
def test_a_bad_npz_is_named(arrays, message, tmp_path):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(InputError, match=message):
        resolve(load_config(data=tmp_path / "data.npz"))


def test_a_failed_download_says_where_to_put_the_files(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("NO_GCE_CHECK", "true")

    def offline(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("tensorflow_datasets.core.DatasetBuilder.download_and_prepare", offline)
    with pytest.raises(InputError, match=r"Could not download.*\$MTD_TF_DATA/mnist"):
        resolve(load_config("mnist"))


def test_mnist_keeps_its_own_test_split(real_data):
    dataset = resolve(load_config("mnist"))[1]
    assert np.bincount(dataset.test.y).tolist() == [980, 1135, 1032, 1010, 982, 892, 958, 1028, 974, 1009]
    assert len(dataset.train) + len(dataset.validation) == 60_000 and dataset.train.x.shape[1:] == (28, 28, 1)
