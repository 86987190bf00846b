import json
import math
from dataclasses import replace

import keras
import pytest

import mtd_tf
from mtd_tf.attacks.gradient import generator
from mtd_tf.papers import hybridmtd, published, xor
from mtd_tf.papers.published import PAPERS
from tests.modalities.table.sample import write_sample

pytestmark = pytest.mark.usefixtures("reused_models")
SMALL = ["--quick", "--jobs=1", "--set=pool.architectures=[mlp]", "--set=seed=1"]


def test_table_2_gives_the_differences_that_the_paper_prints_in_table_1():
    table = published.hybridmtd_table_2()
    assert {name: tuple(rows) for name, rows in table.items()} == dict.fromkeys(
        PAPERS["hybridmtd"].presets, PAPERS["hybridmtd"].attacks
    )
    for dataset, attack, other, printed in [
        ("mnist", "jsma", "single", 94.67),
        ("twitter", "flip", "mtd", 29.23),
        ("kdd99", "transfer", "mtd", 56.70),
        ("mitdb", "collision", "single", 9.66),
    ]:
        cell = table[dataset][attack]
        assert 100 * (cell["hybrid"]["accuracy"] - cell[other]["accuracy"]) == pytest.approx(printed)


@pytest.fixture
def dense_generator(monkeypatch):
    """The one for images takes most of the time, and `attacks/test_conformance.py` runs it."""

    def dense(shape, classes, network=generator._network):
        flat = network((math.prod(shape),), classes)
        return keras.Model(flat.input, keras.layers.Reshape(shape)(flat.output))

    monkeypatch.setattr(generator, "_network", dense)


def test_quick_xor(cli, tmp_path, monkeypatch, dense_generator):
    monkeypatch.setitem(xor.GENERATORS, "generator-64", 1)  # The longer one is checked.
    digits = [*SMALL, "--set=data.source=digits", "--set=pool.n=2", "--out", tmp_path]
    done = cli("reproduce", "xor", *digits)
    assert done.exit_code == 0 and "not run" not in done.stdout
    result = json.loads((tmp_path / "report.json").read_text())
    rows = {(row["attack"], row["keys"]): row for row in result["success"]}
    assert len(result["clean"]["keyed"]) == 2 and min(result["clean"]["keyed"]) > 0.7
    assert rows["pgd", 2]["published"] == 0.0741
    for attack in ("igsm", "pgd", "generator-128"):
        assert rows[attack, 0]["paper_attacker"] > 0.6
        assert rows[attack, 2]["paper_attacker"] < 0.4 < 0.8 < rows[attack, 2]["adaptive"]
    assert "Table IX" in (tmp_path / "report.html").read_text() and "Trial run" in done.stdout

    other = cli("reproduce", "xor", *digits, "--attack=clean", "--set=threat.epsilon=0.01")
    assert "Only clean accuracy" in " ".join(other.stdout.split())


@pytest.fixture
def small_surrogates(monkeypatch):
    """Only the first surrogate keeps its architecture, since each new one takes seconds to trace."""
    train_all = hybridmtd.train_all

    def with_mlps(jobs, workers):
        assert len({job.architecture for job in jobs} - {"mlp"}) == 4
        return train_all([jobs[0], *(replace(job, architecture="mlp") for job in jobs[1:])], workers)

    monkeypatch.setattr(hybridmtd, "train_all", with_mlps)


def test_quick_hybridmtd_runs_in_parts_and_repeats_none(cli, tmp_path, monkeypatch, small_surrogates):
    small = [*SMALL, "--set=pool.n=4", "--out", tmp_path / "out"]
    digits = [*small, "--dataset=mnist", "--set=data.source=digits"]
    assert "not run" in cli("reproduce", "hybridmtd", *digits, "--attack=bim").stdout
    assert "not run" not in cli("reproduce", "hybridmtd", *digits).stdout
    table = [f"--set=data.source={write_sample(tmp_path)}", "--set=training.epochs=15", "--dataset=kdd99"]
    assert cli("reproduce", "hybridmtd", *small, *table, "--attack=fgsm", "--attack=jsma").exit_code == 0
    monkeypatch.setattr(hybridmtd.Study, "measure", lambda *_: pytest.fail("A cell was measured again"))
    assert cli("reproduce", "hybridmtd", *digits).exit_code == 0

    datasets = json.loads((tmp_path / "out" / "report.json").read_text())["datasets"]
    assert set(datasets["mitdb"]["fgsm"]) == {"published"}
    assert (
        datasets["kdd99"]["jsma"]["adaptive"]["single"]["accuracy"]
        < 0.9
        < datasets["kdd99"]["clean"]["adaptive"]["hybrid"]["accuracy"]
    )
    cells = datasets["mnist"]
    for attack in ("fgsm", "bim", "jsma", "cw", "transfer", "flip"):
        for defense in ("single", "mtd", "hybrid"):
            paper, adaptive = (
                cells[attack][side][defense]["accuracy"] for side in ("paper_attacker", "adaptive")
            )
            assert adaptive <= paper and adaptive < cells["clean"]["adaptive"][defense]["accuracy"]
    assert cells["collision"]["distance_left"] < 0.8


@pytest.mark.parametrize(
    ("given", "message"), [({"datasets": ["mitbih"]}, "mitdb"), ({"attacks": ["pgd"]}, "Unknown attack")]
)
def test_an_unknown_part_is_named_before_any_work(given, message, tmp_path):
    with pytest.raises(mtd_tf.InputError, match=message):
        mtd_tf.reproduce("hybridmtd", out=tmp_path / "out", **given)
    assert not (tmp_path / "out").exists()
