"""What the manual shows exists and is valid, and its tutorial runs. `test_guides.py` runs the other pages' Python."""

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
from mtd_tf.attacks.settings import check_attack_names
from mtd_tf.auditing.sections.catalog import SECTIONS
from mtd_tf.cli.main import main
from mtd_tf.cli.options import overrides
from mtd_tf.papers.published import checked_scope
from mtd_tf.runs.config.loading import parse_yaml, preset_names
from mtd_tf.runs.config.sections import Config
from tests.networks import SMALL_RUN

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BENCHMARKS = "".join(script.read_text() for script in (ROOT / "benchmarks").glob("*.py"))
OF_OTHER_PROGRAMS = {"--nthreads", *re.findall(r'"(--[\w-]+)"', BENCHMARKS)}  # Dask's, and the benchmarks'.
PLACEHOLDERS = {"PRESET": "digits", "EFFORT": "quick", "N": "100"}  # Any other is a path or a name.
FILE_TYPES = {"html", "json", "keras", "npz"}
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
def test_the_settings_that_are_named_exist(page):
    defaults = Config().model_dump()
    for section, key in re.findall(r"(?:`|--set[ =]['\"]?)(\w+)\.(\w+)", page.read_text()):
        if isinstance(defaults.get(section), dict) and key not in FILE_TYPES:
            assert key in defaults[section], f"{section}.{key}"


@each_page
def test_yaml_blocks_are_valid_configs(page):
    for block in blocks(page, "yaml"):
        mtd_tf.load_config(parse_yaml(block, page.name), data="data.csv")


def commands(page):
    """Each command line of a page, as its arguments and the file that it is redirected to."""
    code = re.findall(r"```(?:sh|console|text)\n(.*?)```|```.*?```|`([^`]+)`", page.read_text(), re.S)
    lines = "\n".join(block.replace("\\\n", " ") or " ".join(inline.split()) for block, inline in code)
    for line in re.findall(r"\bmtd-tf +([a-z]+ [^\n|&;]+)", lines):
        arguments, _, target = line.partition(" > ")
        if "--help" not in arguments:
            words = shlex.split(arguments, comments=True)
            yield [PLACEHOLDERS.get(word, word) for word in words], target.strip()


def checked_config(arguments, configs):
    """Parses a command line, and loads the config that it asks for. `configs` has those of earlier commands."""
    name, *rest = arguments
    given = main.commands[name].make_context(name, rest).params
    if name == "evaluate":
        check_attack_names(given["attacks"])
    source = given.get("config")
    if name == "reproduce":
        source, *_ = checked_scope(given["paper"], given["datasets"], given["attacks"]).presets.values()
    elif run := next((str(given[key]) for key in ("subject", "run") if key in given), None):
        source = configs.get(run, Path(run).name if Path(run).name in preset_names() else None)
    elif source and "/" in source:  # A run folder, or its config.
        source = None
    inputs = {key: given.get(key) for key in ("data", "label", "model")}
    given = {"settings": ()} | given | {"poisonings": list(given.get("poisonings", ())) or None}
    return mtd_tf.load_config(configs.get(str(source), source), overrides=overrides(given), **inputs)


@each_page
def test_commands_parse_and_give_valid_configs(page, tmp_path, monkeypatch):
    """The files that a command names are empty, so nothing is trained."""
    monkeypatch.chdir(tmp_path)
    configs = {}
    for arguments, target in commands(page):
        for word in arguments:
            if re.fullmatch(r"[a-z][\w/-]*\.[a-z]+", word):
                Path(word).parent.mkdir(parents=True, exist_ok=True)
                Path(word).touch()
            elif re.fullmatch(r"[a-z][\w-]*/[\w/-]*|[A-Z]+", word):
                Path(word).mkdir(parents=True, exist_ok=True)
        config = checked_config(arguments, configs)
        if arguments[0] in ("init", "run", "train"):
            configs[target or f"saved_models/{config.name}"] = config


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
