"""The example notebook, run by IPython in this process, which saves importing TensorFlow again."""

import re
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

from mtd_tf.core import progress

nbformat = pytest.importorskip("nbformat")
NOTEBOOK = Path(__file__).parents[1] / "examples" / "quickstart.ipynb"


@pytest.fixture
def shell(tmp_path, monkeypatch):
    from IPython.core.interactiveshell import InteractiveShell

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(progress.console, "is_jupyter", True)
    yield InteractiveShell.instance()
    InteractiveShell.clear_instance()


def tags_of(text):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(text)
    return tags


@pytest.mark.usefixtures("one_attack", "reused_models")
def test_the_notebook_goes_from_a_dataframe_to_a_served_request(shell, tmp_path):
    from IPython.display import display
    from IPython.utils.capture import capture_output

    notebook = nbformat.read(NOTEBOOK, 4)
    nbformat.validate(notebook)
    with capture_output() as shown:
        for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
            assert not cell.outputs
            done = shell.run_cell(cell.source)
            done.raise_error()
            display(done.result)
    answers = [row["label"] for row in shell.user_ns["reply"]["predictions"]]
    assert answers == shell.user_ns["rows"]["diagnosis"].tolist()
    assert len(list(tmp_path.glob("logs/*/validation/events.*"))) >= 3

    drawn = [output.data.get("text/html", "") for output in shown.outputs]
    assert any("<progress" in text for text in drawn) and any("Trained " in text for text in drawn)
    # All of the page, with its styles and the user's text, must lie inside the one attribute.
    ((tag, frame),) = tags_of(next(text for text in drawn if "srcdoc" in text))
    shell.user_ns["report"].save(tmp_path / "saved")
    assert (tag, frame["sandbox"]) == ("iframe", "")
    plots = re.compile(r"base64,[\w+/=]+")  # They hold random ids.
    assert plots.sub("", frame["srcdoc"]) == plots.sub("", (tmp_path / "saved" / "report.html").read_text())
