"""Writes docs/reference.md from the docstrings: `python docs/make_reference.py`."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

REFERENCE = Path(__file__).with_name("reference.md")
PACKAGE = REFERENCE.parents[1] / "mtd_tf"
INTRODUCTION = """<!-- Made by docs/make_reference.py. Edit the docstrings, then run it. -->
# Reference

The examples assume `import keras, mtd_tf, numpy as np`, a run from `mtd-tf train digits`, held-out digits as
`x_test` and `y_test`, and a `config.yaml` from `mtd-tf init`. [Python](python.md) is the short guide."""
REPORT_PARTS = (
    "measuring.result",
    "measuring.metrics",
    "auditing.report",
    "modalities.text.report.by_edit",
    "modalities.text.report.by_length",
    "modalities.table.report",
)


def definitions(module: str) -> dict[str, ast.FunctionDef | ast.ClassDef]:
    tree = ast.parse((PACKAGE / f"{module.replace('.', '/')}.py").read_text())
    return {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}


def markdown(docstring: str) -> str:
    """Headings become bold, their entries a list, and examples a code block."""
    text, prompt, example = docstring.partition(">>> ")
    text = re.sub(r"^(Args|Attributes|Returns|Raises|Example.*):$", r"**\1**\n", text, flags=re.M)
    text = re.sub(r"^    (\w+): ", r"- `\1`: ", text, flags=re.M)
    text = re.sub(r"\n{3,}", "\n\n", re.sub(r"^ {4}(?: {2}(?= ))?", "", text, flags=re.M))
    return text + (f"```pycon\n{prompt}{example}\n```" if prompt else "")


def signature(name: str, function: ast.FunctionDef) -> str:
    for argument in ast.walk(function.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return f"`{name}({re.sub(r'^(self|cls)(, )?', '', ast.unparse(function.args))})`"


def fields(node: ast.ClassDef) -> Iterator[str]:
    for field, after in zip(node.body, [*node.body[1:], None], strict=True):
        if isinstance(field, ast.AnnAssign) and not (name := ast.unparse(field.target)).startswith("_"):
            note = f". {ast.literal_eval(after.value)}" if isinstance(after, ast.Expr) else ""
            yield f"- `{name}`: `{ast.unparse(field.annotation)}`{note}"


def entry(name: str, node: ast.FunctionDef | ast.ClassDef, heading: str = "##") -> Iterator[str]:
    yield f"{heading} {name}"
    methods = [part for part in node.body if isinstance(part, ast.FunctionDef)]
    calls = [node] if isinstance(node, ast.FunctionDef) else [m for m in methods if m.name == "__init__"]
    yield from (signature(name, call) for call in calls if not call.decorator_list)
    yield markdown(ast.get_docstring(node) or "")
    if isinstance(node, ast.ClassDef):
        yield "\n".join(fields(node)) and "**Fields**\n\n" + "\n".join(fields(node))
        for method in methods:
            if ast.get_docstring(method) and not method.name.startswith("_") and method.name != "build":
                yield from entry(f"{node.name}.{method.name}", method, "###")


def holds_figures(node: ast.FunctionDef | ast.ClassDef) -> bool:
    return isinstance(node, ast.ClassDef) and any(isinstance(line, ast.AnnAssign) for line in node.body)


def reference() -> str:
    stub = ast.parse((PACKAGE / "__init__.pyi").read_text()).body
    modules = {alias.name: line.module for line in stub for alias in line.names}
    blocks = [INTRODUCTION]
    for name in sorted(modules, key=str.lower):
        node = definitions(modules[name])[name]
        if name == "Report":  # Most of its fields and methods are inherited.
            node.body[1:1] = definitions("measuring.result")["Result"].body[1:]
        blocks += entry(f"mtd_tf.{name}", node)
    blocks.append("## The parts of a report")
    for module in REPORT_PARTS:
        for name, node in definitions(module).items():
            if holds_figures(node) and name not in (*modules, "Result"):
                blocks += entry(name, node, "###")
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    REFERENCE.write_text(reference())
