"""What the manual shows exists."""

import json
import pkgutil
import re
import runpy
from pathlib import Path

import pytest

import mtd_tf
from mtd_tf.auditing.sections.catalog import SECTIONS
from mtd_tf.cli.main import main
from mtd_tf.runs.config.sections import Config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BENCHMARKS = "".join(script.read_text() for script in (ROOT / "benchmarks").glob("*.py"))
OF_OTHER_PROGRAMS = {"--nthreads", *re.findall(r'"(--[\w-]+)"', BENCHMARKS)}  # Dask's, and the benchmarks'.
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def options_of(*commands):
    return {"--help", *(name for command in commands for option in command.params for name in option.opts)}


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: mtd_tf\.(\w+)$", "".join(page.read_text() for page in PAGES), re.M)
    assert sorted(listed) == sorted(mtd_tf.__all__)


def test_every_setting_is_listed_with_its_default_and_meaning():
    pytest.importorskip("griffe")
    tables = "\n".join(runpy.run_path(str(ROOT / "docs" / "hooks.py"))["settings"]())
    rows = {key: cells for key, *cells in re.findall(r"^\| `(\S+)` \| (.+?) \| (.*) \|$", tables, re.M)}
    assert [key for key, (_, meaning) in rows.items() if not meaning] == []
    for name, section in Config().model_dump(mode="json").items():
        for key, default in section.items() if isinstance(section, dict) else ():
            shown = rows[f"{name}.{key}"][0]
            assert default == (None if shown == "unset" else json.loads(shown.strip("`")))


def test_every_public_name_loads_and_is_documented():
    assert {"audit", "Report", "Attack", "register_attack"} <= set(mtd_tf.__all__)
    assert [name for name in mtd_tf.__all__ if not getattr(mtd_tf, name).__doc__] == []


def test_the_stub_exports_every_public_name_to_type_checkers():
    """In a stub, only `import name as name` is an export."""
    stub = (ROOT / "mtd_tf" / "__init__.pyi").read_text()
    assert sorted(re.findall(r"import (\w+) as \1$", stub, re.M)) == sorted(mtd_tf.__all__)


@each_page
def test_python_names_exist(page):
    text = page.read_text()
    for name in set(re.findall(r"\bmtd_tf(?:\.\w+)+", text)) - {
        SECTIONS._group
    }:  # An entry point is no module.
        pkgutil.resolve_name(name)
    for module, names in re.findall(r"from (mtd_tf[\w.]*) import ([\w, ]+)", text):
        for name in names.split(","):
            pkgutil.resolve_name(f"{module}.{name.split()[0]}")


@each_page
def test_commands_and_options_exist(page):
    text = page.read_text().replace("\\\n", " ")
    code = "\n".join(re.findall(r"```.*?```|`[^`]+`", text, re.S))
    for name, rest in re.findall(r"\bmtd-tf +([a-z]+)([^\n`|&;#]*)", code):
        assert name in main.commands
        assert set(re.findall(r"(?<!\S)--[\w-]+", rest)) <= options_of(main.commands[name]), name + rest
    alone = set(re.findall(r"`(--[a-z][a-z-]*)(?=[ `])", text))
    assert alone <= options_of(main, *main.commands.values()) | OF_OTHER_PROGRAMS
