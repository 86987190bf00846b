import re
from pathlib import Path

import click
import pytest

from mtd_tf.cli.main import main


@pytest.mark.parametrize("name", main.commands)
def test_help_shows_each_flag_once(name, cli):
    options = [option for option in main.commands[name].params if isinstance(option, click.Option)]
    shown = re.findall(r"^  (--[\w-]+)", cli(name, "--help").stdout, re.M)
    assert sorted(shown) == sorted(option.opts[0] for option in options)


@pytest.mark.parametrize("name", ["run", "evaluate"])
def test_flags_for_urls_have_a_heading_of_their_own(name, cli):
    section = cli(name, "--help").stdout.split("at a URL:\n")[1].split("\n\n")[0]
    assert re.findall(r"^  (--[\w-]+)", section, re.M) == [
        "--max-queries",
        "--rate",
        "--timeout",
        "--retries",
    ]


def test_help_says_what_each_preset_is(cli):
    text = "".join(cli("run", "--help").stdout.split())
    presets = list((Path(__file__).parents[2] / "configs").glob("*.yaml"))
    assert presets
    for preset in presets:
        summary = re.match(r"# (.{20,80}\.)\n", preset.read_text())
        assert summary, f"{preset.name} must open with a comment of one short sentence"
        assert preset.stem + "".join(summary[1].split()) in text


def test_run_takes_the_size_of_its_audit(cli, monkeypatch, tmp_path):
    def stop(config, out):
        raise click.UsageError(f"{config.audit.effort} on {config.audit.samples}")

    monkeypatch.setattr("mtd_tf.cli.building.check_training", stop)
    assert "quick on 12" in cli("run", "--effort", "quick", "--samples", 12).stderr
