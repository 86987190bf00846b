"""Progress on standard error: sentences through the `mtd_tf` logger, bars through rich.

Both are silent until that logger is set to INFO, as the command line and `shown` do.
"""

import html
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from mtd_tf.core.errors import printable


def _made_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


log = logging.getLogger("mtd_tf")
log.addFilter(_made_printable)
console = Console(stderr=True, markup=False, highlight=False, emoji=False)

_SECONDS_BETWEEN_LINES = 30
Show = Callable[[float], None]
"""Takes the share of some work that is done."""


@contextmanager
def each_message_once() -> Iterator[None]:
    """Drops a message that was logged before in the block, as when a command reads its data twice."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        was_said = (message := record.getMessage()) in said
        said.add(message)
        return not was_said

    log.filters.insert(0, is_new)  # Before any filter that prints.
    try:
        yield
    finally:
        log.removeFilter(is_new)


@contextmanager
def shown() -> Iterator[None]:
    """Shows progress to a Python caller, unless the program has set the logger's level or already receives it."""
    if log.level or log.handlers or log.isEnabledFor(logging.INFO):
        yield
        return
    log.addFilter(_print_progress)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.setLevel(logging.NOTSET)
        log.removeFilter(_print_progress)


def _print_progress(record: logging.LogRecord) -> bool:
    """Warnings still go to the program's own handlers."""
    if record.levelno == logging.INFO:
        console.print(record.getMessage(), soft_wrap=True)
    return record.levelno > logging.INFO


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


@contextmanager
def bar(title: str) -> Iterator[Show]:
    """Yields a function that takes the share done. Into a file or pipe, it writes a line now and then."""
    if console.is_jupyter and log.isEnabledFor(logging.INFO):
        with _notebook_bar(title) as show:
            yield show
        return
    if not (console.is_terminal and log.isEnabledFor(logging.INFO)):
        yield _line_writer(title)
        return
    parts = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn())
    with Progress(*parts, TimeRemainingColumn(), console=console, transient=True) as progress:
        task = progress.add_task(printable(title), total=1.0)
        yield lambda done: progress.update(task, completed=done)


@contextmanager
def _notebook_bar(title: str) -> Iterator[Show]:
    """rich's own bar would need ipywidgets."""
    from IPython.display import DisplayHandle

    output, drawn = DisplayHandle(), 0

    def show(done: float) -> None:
        nonlocal drawn
        if (percent := int(100 * done)) != drawn:
            drawn = percent
            text = f'{html.escape(title)} <progress max="100" value="{percent}"></progress> {percent}%'
            output.update({"text/html": text, "text/plain": f"{printable(title)} {percent}%"}, raw=True)

    output.display({"text/plain": printable(title)}, raw=True)
    try:
        yield show
    finally:
        output.update({"text/plain": ""}, raw=True)


def _line_writer(title: str) -> Show:
    started = written = time.monotonic()

    def write(done: float) -> None:
        nonlocal started, written
        now = time.monotonic()
        if not done:
            started = written = now
        elif done < 1 and now - written > _SECONDS_BETWEEN_LINES:
            written = now
            left = (now - started) * (1 - done) / done
            log.info("%s: %.0f%%, about %s left", title, 100 * done, duration(left))

    return write
