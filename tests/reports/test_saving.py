import errno
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from mtd_tf import InputError
from mtd_tf.reports.findings import Findings


def save(folder, figure, paper="xor", sticker=None):
    figures = {"paper": paper, "figure": figure}
    Findings("Title", f"Figure {figure}", [], [], figures, sticker=sticker).saved(folder / "report")


def test_figures_that_are_not_finite_become_null(tmp_path):
    save(tmp_path, [float("nan"), float("inf"), 0.1])
    assert json.loads((tmp_path / "report.json").read_text())["figure"] == [None, None, 0.1]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("report.json", '{"format": 1, "sales": 3}'),
        ("report.json", "notes"),
        ("report.html", "<p>Sales"),
        ("report.sticker.png", "notes"),
    ],
)
def test_someone_elses_report_is_not_overwritten(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match="not overwritten"):
        save(tmp_path, 1)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: text}


def test_a_report_replaces_only_one_of_its_own_kind(tmp_path):
    save(tmp_path, 1)
    save(tmp_path, 2)
    with pytest.raises(InputError, match="not an earlier hybridmtd report"):
        save(tmp_path, 3, "hybridmtd")
    assert "Figure 2" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("failing", ["report.json", "report.html"])
def test_a_failed_save_leaves_no_page_beside_other_figures(tmp_path, monkeypatch, failing):
    save(tmp_path, 1)
    replace = Path.replace

    def replace_or_fail(self, target):
        if target.name == failing:
            raise OSError(errno.EIO, "Input/output error")
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    with pytest.raises(OSError, match="Input/output"):
        save(tmp_path, 2)
    assert [path.name for path in tmp_path.iterdir()] == ["report.json"]


def test_a_sticker_is_replaced_with_its_report_unless_someone_has_edited_it(tmp_path):
    path, pixels = tmp_path / "report.sticker.png", np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    save(tmp_path, 1, sticker=pixels[..., 0])
    save(tmp_path, 2)
    assert not path.exists()

    save(tmp_path, 3, sticker=pixels)
    with Image.open(path) as picture:
        assert np.array_equal(picture, pixels)
        notes = PngImagePlugin.PngInfo()
        notes.add_text(*picture.info.popitem())
    Image.fromarray(pixels + 1).save(path, pnginfo=notes)
    with pytest.raises(InputError, match=r"sticker\.png is not .* not overwritten"):
        save(tmp_path, 4, sticker=pixels)
