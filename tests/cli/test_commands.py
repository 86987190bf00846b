import json
import subprocess
import sys
import zipfile

import keras
import numpy as np
import pandas as pd
import pytest

from mtd_tf.attacks.catalog import PGD
from mtd_tf.reports.spreadsheet import safe_csv
from tests.networks import SMALL_RUN

pytestmark = pytest.mark.usefixtures("bare_reports", "reused_models", "one_signature")


@pytest.fixture
def test_file(digits, tmp_path):
    np.savez(tmp_path / "test.npz", x=digits[1][0], y=digits[1][1])
    return tmp_path / "test.npz"


def test_the_main_job_is_quiet_and_shows_neither_seed_nor_key(tmp_path):
    settings = [
        f"--set={key}={value}"
        for key, value in (
            SMALL_RUN | {"pool.keyed": True, "pool.n": 2, "pool.k": 1, "audit.samples": 8}
        ).items()
    ]
    command = [sys.executable, "-m", "mtd_tf", "run", "--jobs", "1", *settings]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    run = tmp_path / "saved_models" / "digits"
    assert done.returncode == 0, done.stderr
    assert "plain MTD" not in done.stderr and "undefended model" in done.stdout
    assert (run / "serving" / "1" / "saved_model.pb").is_file()
    assert done.stderr.count("\nDevice ") == 1
    known = ("Data ", "Classes ", "Split ", "Threat ", "Pool ", "Device ", "Train", "Auditing ", "Attacking")
    assert [line for line in done.stderr.splitlines() if not line.startswith(known)] == []
    config = zipfile.ZipFile(next((run / "members").glob("000*"))).read("config.json").decode()
    key = config.split('"base64": "')[1][:20]
    shown = (
        done.stdout
        + done.stderr
        + "".join((run / name).read_text() for name in ("report.json", "report.html", "manifest.json"))
    )
    assert key not in shown and str(SMALL_RUN["seed"]) not in shown


def test_fail_under_gates_on_the_chosen_figure(small_run, cli, one_attack):
    one_attack.append(PGD())
    assert cli("evaluate", small_run, "--epsilon", "1/255", "--fail-under", 0.5).exit_code == 0
    failed = cli(
        "evaluate",
        small_run,
        "--epsilon",
        0.2,
        "--fail-under",
        0.5,
        "--metric",
        "macro-recall",
        "--attempts",
        100,
    )
    assert failed.exit_code == 1 and "the macro-recall is" in failed.stderr
    assert json.loads((small_run / "audits/2/report.json").read_text())["epsilon"] == 0.2


def test_one_attack_with_an_aim_a_target_and_a_threat_file(small_run, cli, tmp_path):
    (tmp_path / "threat.yaml").write_text("epsilon: 2\nnorm: l2\n")
    options = [
        "--attack",
        "pgd",
        "--aim",
        "redrawn",
        "--target-class",
        3,
        "--threat",
        tmp_path / "threat.yaml",
    ]
    assert cli("evaluate", small_run, *options, "--out", tmp_path / "out").exit_code == 0
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert (report["norm"], report["attacks"][0]["name"]) == ("l2", "pgd-targeted-at-redrawn")
    assert report["attacks"][0]["target_success"] > 0.7


def test_inputs_that_the_pool_was_trained_on_are_not_audited(small_run, cli, test_file):
    done = cli("evaluate", small_run, "--data", test_file, "--attack", "noise", "--samples", 999)
    assert "that the pool was trained or validated on" in done.stderr
    assert json.loads((small_run / "audits/1/report.json").read_text())["samples"] < 200


def test_a_saved_model_gets_the_query_attacks_and_never_passes(small_run, cli, test_file, tmp_path):
    cli("export", small_run)
    options = [
        "--data",
        test_file,
        "--epsilon",
        0.25,
        "--effort",
        "quick",
        "--samples",
        20,
        "--out",
        tmp_path / "out",
    ]
    assert cli("evaluate", small_run / "serving", *options, "--fail-under", 0.02).exit_code == 1
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert (
        report["worst_case_accuracy"] < report["clean_accuracy"]
        and report["by_knowledge"]["everything"] is None
    )
    assert [row["queries"] for row in report["attacks"] if row["knowledge"] == "queries"] == [400]


def test_loading_a_model_runs_no_code_from_the_file(cli, test_file, tmp_path):
    layers = [keras.layers.Lambda(lambda x: x), keras.layers.Flatten(), keras.layers.Dense(10)]
    keras.Sequential([keras.Input((8, 8, 1)), *layers]).save(tmp_path / "lambda.keras")
    refused = cli("evaluate", tmp_path / "lambda.keras", "--data", test_file, "--epsilon", 0.1)
    assert refused.exit_code == 2 and "would run code" in refused.stderr


def test_a_custom_layer_needs_its_module_named(cli, test_file, tmp_path, monkeypatch):
    (tmp_path / "my_layers.py").write_text(
        "import keras\nclass Half(keras.layers.Layer):\n    def call(self, x):\n        return x / 2\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", "")
    layers = [__import__("my_layers").Half(), keras.layers.Flatten(), keras.layers.Dense(10)]
    keras.Sequential([keras.Input((8, 8, 1)), *layers]).save("custom.keras")
    command = ["evaluate", "custom.keras", "--data", test_file, "--epsilon", 0.1, "--attack", "fgsm"]
    assert "--import MODULE" in cli(*command).stderr
    assert cli(*command, "--range", 0, 1, "--import", "my_layers").exit_code == 0
    assert (tmp_path / "custom-audit" / "report.html").is_file()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "mnst"], "Did you mean 'mnist'"),
        (["run", "--data", "missing.csv"], "There is no file or folder"),
        (["evaluate", "missing"], "not a run folder"),
        (["predict", "missing", "."], "not a run folder"),
        (["evaluate", "RUN", "--set", "training.epochs=9"], "train into a new folder"),
        (["evaluate", "RUN", "--aim", "one"], "Add --attack"),
        (["evaluate", "RUN", "--benign", "ten"], "no class 'ten'"),
        (["rollback", "RUN"], "has not been exported"),
    ],
)
def test_bad_input_exits_with_2_and_a_message(arguments, message, cli, small_run):
    done = cli(*(small_run if argument == "RUN" else argument for argument in arguments))
    assert done.exit_code == 2 and message in done.stderr


def test_csv_text_cannot_become_a_formula_while_numbers_stay():
    cells = ["=1+1", "+cmd", "-1+2", "@x", " =1", "a;=1", "-1", "+2.5", "plain"]
    expected = ["'=1+1", "'+cmd", "'-1+2", "'@x", "' =1", "a;'=1", "-1", "+2.5", "plain"]
    assert safe_csv(pd.DataFrame({"=a": cells})).splitlines() == ["'=a", *expected]
