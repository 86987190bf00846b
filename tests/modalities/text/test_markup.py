import html
from html.entities import html5

import numpy as np
import pytest
import tensorflow as tf

from mtd_tf.modalities.text.markup import rendered, rendered_in_graph


def in_graph(texts):
    return [text.decode() for text in rendered_in_graph(tf.constant(texts, tf.string)).numpy()]


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("f<b>r</b><br/>e<o:p>e", "free"),
        ("""f<a href="a>b" title = '<i>' don't>ree""", "free"),
        ("f<!-- a > b\n-->r<!-->e<!DOCTYPE x>e<!-- never closed", "free"),
        ("&#102;&#x72&#X00000000065;&shy&eacute;", "fre\xad\xe9"),
        ("1 < 2 > 0 <3 AT&T a<b f&#114;<i>ee", "1 < 2 > 0 <3 AT&T a<b free"),
        ("&lt;b&gt; &amp;lt; &l<b>t;", "<b> &lt; &lt;"),
        ("<style>p</style>", "p"),
        (f"&#{'9' * 5000};&#0;&#xD800;&#146;", "\ufffd\ufffd\ufffd\u2019"),
    ],
    ids=range(8),
)
def test_what_html_shows(written, shown):
    assert [rendered(written)] == in_graph([written]) == [shown]


def test_entities_read_as_in_the_standard_library():
    codes = [*range(32, 127), *range(128, 0x500), 0x200B, 0x1F600]
    entities = [*(f"&{name}" for name in html5), *(f"&#{n};&#x{n:x};" for n in codes)]
    assert [*map(rendered, entities)] == in_graph(entities) == [*map(html.unescape, entities)]


def test_markup_reads_alike_in_python_and_in_a_graph():
    parts = [
        *"<<>>&;=\"'/!?- \n\0\babxXF019é\U0001f600\uffff",
        "<a",
        "<!--",
        "-->",
        "&#",
        "&#x",
        "&not",
        "in;",
        "fffe",
    ]
    rng = np.random.default_rng(0)
    texts = [
        "".join(parts[at] for at in rng.integers(len(parts), size=n)) for n in rng.integers(24, size=10_000)
    ]
    assert in_graph(texts) == [*map(rendered, texts)]
    assert in_graph([]) == [] and in_graph(["", "<b>", "&"]) == ["", "", "&"]
