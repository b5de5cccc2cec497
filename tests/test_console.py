"""What the command line shows while it works. Time is a fake clock that the tests move."""

import datetime
import io
import re
import warnings

import pytest
from helpers import cli
from rich.console import Console

from mpvaa_jax.cli.console import print_table
from mpvaa_jax.cli.reporters import BarReporter, LineReporter, showing_progress
from mpvaa_jax.errors import warn
from mpvaa_jax.progress import reporter

TIMESTAMP = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"


class Screen:
    """A console whose clock stands still until a test adds to `seconds`."""

    def __init__(self, *, terminal=False):
        self.seconds = 0.0
        self.console = Console(
            file=io.StringIO(),
            force_terminal=terminal,
            color_system=None,
            width=120,
            get_time=lambda: self.seconds,
            get_datetime=lambda: datetime.datetime(2024, 1, 31, 12) + datetime.timedelta(seconds=self.seconds),
        )

    def work(self, advance, steps, *, seconds_each, status=""):
        for done in steps:
            self.seconds += seconds_each
            advance(done, status)

    @property
    def lines(self):
        return self.console.file.getvalue().splitlines()


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)


def test_a_log_gets_a_line_every_so_often_and_at_the_end():
    screen = Screen()
    with LineReporter(screen.console).task("Training", 100) as advance:
        screen.work(advance, range(1, 101), seconds_each=0.5, status="loss 0.731")
    assert screen.lines == [
        "2024-01-31 12:00:20 Training: 41/100, 2/s, 0:00:30 left, loss 0.731",
        "2024-01-31 12:00:41 Training: 82/100, 2/s, 0:00:09 left, loss 0.731",
        "2024-01-31 12:00:50 Training: 100/100, 2/s, 0:00:00 left, loss 0.731",
    ]


def test_a_log_counts_neither_compiling_nor_the_steps_of_an_earlier_launch():
    screen = Screen()
    with LineReporter(screen.console).task("Training", 10_000) as advance:
        screen.work(advance, [9001], seconds_each=300)
        screen.work(advance, range(9002, 9009), seconds_each=4)
    assert screen.lines == [
        "2024-01-31 12:05:04 Training: 9,002/10,000, 0.25/s, 1:06:32 left",
        "2024-01-31 12:05:28 Training: 9,008/10,000, 0.25/s, 1:06:08 left",
    ]


def test_a_bar_counts_neither_compiling_nor_the_steps_of_an_earlier_launch():
    screen = Screen(terminal=True)
    with BarReporter(screen.console).task("Training", 10_000) as advance:
        screen.work(advance, [9001], seconds_each=300)
        screen.work(advance, range(9002, 9009), seconds_each=4, status="loss 0.731")
        screen.seconds += 1  # The column of the time left is redrawn only twice a second.
    last_bar = [line for line in screen.lines if "Training" in line][-1]
    assert "9008/10000 1:06:08 loss 0.731" in last_bar


def test_the_rate_counts_work_and_not_calls():
    screen = Screen()
    with LineReporter(screen.console).task("Embedding", 50_000) as advance:
        screen.work(advance, [25_000, 50_000], seconds_each=2)
    assert screen.lines == ["2024-01-31 12:00:04 Embedding: 50,000/50,000, 12,500/s, 0:00:00 left"]


@pytest.mark.parametrize(("steps", "seconds_each"), [([300], 30), ([100, 300], 0), ([300, 300], 30)])
def test_a_rate_that_could_not_be_measured_is_not_made_up(steps, seconds_each):
    screen = Screen()
    with LineReporter(screen.console).task("Embedding", 300) as advance:
        screen.work(advance, steps, seconds_each=seconds_each)
    assert screen.lines[-1].endswith("Embedding: 300/300, ?/s, 0:00:00 left")


def test_a_message_on_a_terminal_has_no_timestamp(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with showing_progress():
        reporter().say("Compiling.")
    assert capsys.readouterr().err == "Compiling.\n"


def test_in_a_log_a_message_has_a_timestamp_and_a_warning_has_none_and_shows_once(capsys):
    with showing_progress():
        warnings.simplefilter("always", FutureWarning)
        reporter().say("Read [b]\x1b[2J.")
        warn("3 rows have no date.")
        warn("3 rows have no date.")
        warnings.warn("Soon.", FutureWarning, stacklevel=1)
    message, *warning_lines = capsys.readouterr().err.splitlines()
    assert re.fullmatch(TIMESTAMP + re.escape(r" Read [b]\x1b[2J."), message)
    assert warning_lines == ["warning: 3 rows have no date.", "FutureWarning: Soon."]


def test_an_error_has_no_timestamp(tmp_path, capsys):
    assert cli("inspect", tmp_path / "absent") == 2
    assert capsys.readouterr().err.startswith("error: ")


def test_a_table_aligns_numbers_and_escapes_control_characters(capsys):
    print_table("Empty", ["name"], [])
    print_table("Codes", ["name", "visits", "share"], [("a\x07", 12_000, 0.5), ("b", 3, 0.25)])
    assert capsys.readouterr().out.splitlines() == [
        "",
        "Codes",
        "name   visits  share",
        "a\\x07  12,000  0.500",
        "b           3  0.250",
    ]
