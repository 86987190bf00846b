"""What the manual shows exists, and its tutorial runs."""

import ast
import inspect
import json
import pkgutil
import re
import runpy
import shlex
from pathlib import Path
from urllib.request import urlopen

import pytest

import mtd_tf
from mtd_tf.auditing.sections.catalog import SECTIONS
from mtd_tf.cli.main import main
from mtd_tf.runs.config.sections import Config
from tests.networks import SMALL_RUN

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BENCHMARKS = "".join(script.read_text() for script in (ROOT / "benchmarks").glob("*.py"))
OF_OTHER_PROGRAMS = {"--nthreads", *re.findall(r'"(--[\w-]+)"', BENCHMARKS)}  # Dask's, and the benchmarks'.
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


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


@each_page
def test_python_calls_fit_their_signatures(page):
    for block in blocks(page, "python"):
        for call in ast.walk(ast.parse(block)):
            if isinstance(call, ast.Call) and re.fullmatch(r"mtd_tf\.\w+", ast.unparse(call.func)):
                keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg}
                inspect.signature(getattr(mtd_tf, call.func.attr)).bind_partial(*call.args, **keywords)


@each_page
def test_the_keys_given_to_set_exist(page):
    defaults = Config().model_dump()
    for section, key in re.findall(r"--set[ =]['\"]?(\w+)\.(\w+)[\w.]*=", page.read_text()):
        assert key in defaults[section]


@pytest.mark.usefixtures("one_attack", "no_comparisons", "reused_models", "one_signature")
def test_the_tutorial_runs(cli, tmp_path, monkeypatch):
    """As it is written, but with a tiny pool, one attack and a free port."""
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs" / "tutorial.md"
    lines = [shlex.split(line, comments=True) for line in "".join(blocks(page, "sh")).splitlines()]
    run, evaluate, serve, curl = (words[1:] for words in lines if words[0] in ("mtd-tf", "curl"))
    small = [f"--set={key}={value}" for key, value in (SMALL_RUN | {"pool.n": 2}).items()]
    for command in ([*run, "--jobs=1", *small], evaluate):
        done = cli(*command)
        assert done.exit_code == 0, done.output
    for path in re.findall(r"saved_models/[\w/.]*\w", page.read_text()):
        assert Path(path).exists()

    names = {}
    exec("".join(blocks(page, "python")), names)
    assert len(names["labels"]) == len(names["images"])

    _, body, url = curl
    with mtd_tf.serve(*serve[1:], port=0) as server:
        reply = urlopen(url.replace(":8501", f":{server.port}"), Path(body.removeprefix("@")).read_bytes())
        assert "label" in json.load(reply)["predictions"][0]
