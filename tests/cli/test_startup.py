"""What a command imports. Each test needs a process that has not imported TensorFlow."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mtd_tf.attacks.catalog import all_attacks
from mtd_tf.attacks.settings import BUILT_IN
from mtd_tf.cli.main import main

STORED = Path(__file__).parents[1] / "runs"
SCRIPT = """
import json, sys
from click.testing import CliRunner
from mtd_tf.cli.main import main

for command in sys.argv[1:]:
    done = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    print(json.dumps([done.exit_code, done.output, list(sys.modules)]))
"""
MISTAKES = {
    "init mnst": "Did you mean 'mnist'",
    "init --data gone.csv": "no file or folder",
    "train --set pool.kk=1": "unknown key",
    "train --data rows.csv --test-data gone.csv": "gone.csv",
    "train --set pool.members=[gone.keras]": "no model file",
    "train --out rows.csv": "is not a run folder",
    "train --import gone": "Cannot import 'gone'",
    "run --data gone.csv": "no file or folder",
    "run --baseline gone.keras": "no model file",
    "run --rate -1": "rate",
    "evaluate gone": "not a run folder",
    "evaluate gone.keras --data rows.csv": "no model file",
    "evaluate model.keras": "--data",
    "evaluate model.keras --data rows.csv --set pool.k=1": "run folder only",
    "evaluate run --data gone.csv": "no file or folder",
    "evaluate run --threat gone.yaml": "no file",
    "evaluate run --attack pgdd": "Did you mean 'pgd'",
    "evaluate run --aim one": "Add --attack",
    "evaluate run --output scores": "for a model file",
    "evaluate run --save-examples rows.csv": "is kept",
    "evaluate run --proved": "--fail-under",
    "export gone": "not a run folder",
    "export run --set training.epochs=99": "other settings",
    "serve run": "not been exported",
    "serve . --max-request-mb 0": "--max-request-mb",
    "predict gone rows.csv": "not a run folder",
    "predict run gone.csv": "does not exist",
    "rotate gone": "not a run folder",
    "rotate run --data gone.csv": "does not exist",
    "rollback gone": "not a run folder",
    "poison run --data rows.csv": "takes no --data",
    "poison --data gone.csv": "no file or folder",
    "reproduce xor --attack flip": "Unknown attack",
    "reproduce xor --set pool.kk=1": "unknown key",
}


def results(commands, folder):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, *commands], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return map(json.loads, done.stdout.splitlines())


@pytest.fixture
def folder(tmp_path):
    run = shutil.copytree(STORED / "format_3_table", tmp_path / "run")
    manifest = json.loads((run / "manifest.json").read_text())
    (run / "manifest.json").write_text(json.dumps(manifest | {"versions": []}))
    (run / "rows.csv").rename(tmp_path / "rows.csv")
    (tmp_path / "model.keras").touch()
    return tmp_path


def test_no_command_imports_tensorflow_to_give_help_or_report_a_mistake(folder):
    assert {command.split()[0] for command in MISTAKES} == set(main.commands)
    commands = [
        "--help",
        *(f"{name} --help" for name in main.commands),
        "init kdd99",
        "init --all",
        *MISTAKES,
    ]
    for command, (status, output, modules) in zip(commands, results(commands, folder), strict=True):
        assert status == 2 * (command in MISTAKES) and MISTAKES.get(command, "") in output, (command, output)
        assert not {"tensorflow", "keras", "matplotlib"} & set(modules), command


def test_nor_does_starting_the_program():
    command = [sys.executable, "-X", "importtime", "-m", "mtd_tf", "run", "--set", "pool.kk=1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert not [word for word in (" tensorflow", " keras", " matplotlib", "Traceback") if word in done.stderr]


def test_the_early_check_knows_every_built_in_attack():
    assert set(BUILT_IN) == {
        name for name, kind in all_attacks().items() if kind.__module__.startswith("mtd_tf.")
    }


def test_predict_needs_neither_the_training_data_nor_the_libraries_of_training_and_audits(folder):
    for kind in ("text", "backbone"):
        shutil.copytree(STORED / f"format_3_{kind}", folder / kind)
    commands = [
        "predict run rows.csv",
        "predict text text/messages.csv",
        "predict backbone backbone/pictures.npz",
    ]
    unneeded = {"matplotlib", "sklearn", "scipy.stats", "scipy.optimize", "tensorflow_datasets", "jinja2"}
    for command, (status, output, modules) in zip(commands, results(commands, folder), strict=True):
        assert status == 0 and output.startswith("label,"), output
        assert not unneeded & set(modules), command
