"""Progress and tables for the terminal."""

import shutil
import sys
from collections.abc import Collection, Iterator, Sequence


def note(text: str, end: str = "\n") -> None:
    """Writes to standard error, which keeps the report on standard output clean."""
    print(text, end=end, file=sys.stderr, flush=True)


def progress(labels: Collection[str]) -> Iterator[str]:
    """Yields each label, and shows it on standard error.

    A terminal gets one line that is rewritten. A log gets a line for each tenth of the work.
    """
    terminal = sys.stderr.isatty()
    total = len(labels)
    room = shutil.get_terminal_size().columns - 1
    for index, label in enumerate(labels):
        line = f"[{index + 1}/{total}] {label}"
        if terminal:
            note(f"\r{line:{room}.{room}}\r", end="")
        elif index % -(-total // 10) == 0:
            note(line)
        yield label
    if terminal:
        note(" " * room, end="\r")


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
