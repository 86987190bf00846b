import errno
import io
import sys

import pytest

from mtd_tf import InputError
from mtd_tf.cli.output import say, write_whole
from mtd_tf.core.progress import each_message_once, log
from mtd_tf.reports import findings

NAME = "猫é\x1b]0;title\x07\x9b2J\r\u202e"
SHOWN = r"猫é\x1b]0;title\x07\x9b2J\r\u202e"


class Device(io.BytesIO):
    """Takes what fits, as an unbuffered file does, and fails only once nothing does."""

    def __init__(self, room=1000, is_terminal=False):
        super().__init__()
        self.room, self.isatty = room, lambda: is_terminal

    def write(self, content):
        if self.tell() == self.room:
            raise OSError(errno.ENOSPC, "No space left on device")
        return super().write(content[: self.room - self.tell()])


def written(monkeypatch, write, text, device):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(device))
    write(text)
    return device.getvalue().decode()


def test_output_that_does_not_fit_the_disk_is_an_error(monkeypatch):
    with pytest.raises(OSError, match="No space"):
        written(monkeypatch, write_whole, "label\n" * 100, Device(room=300))


def test_a_terminal_gets_escapes_spelled_out_and_a_file_gets_the_text(monkeypatch):
    assert written(monkeypatch, write_whole, NAME, Device(is_terminal=True)) == SHOWN
    assert written(monkeypatch, write_whole, NAME, Device()) == NAME
    assert written(monkeypatch, say, NAME, Device()) == f"{SHOWN}\n"


def test_a_command_logs_each_message_once(caplog):
    for _ in range(2):
        with each_message_once():
            for rows in (3, 3, 4):
                log.warning("Left out %d rows", rows)
    assert caplog.messages == ["Left out 3 rows", "Left out 4 rows"] * 2


def test_logs_errors_and_tables_spell_escapes_out(caplog):
    log.warning("Class %s", NAME)
    for text in (
        caplog.messages[0],
        str(InputError(NAME)),
        findings.lead(NAME, []),
        findings.lead("", [NAME]),
        findings.text_table(["class"], [[NAME]]),
    ):
        assert SHOWN in text
