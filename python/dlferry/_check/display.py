"""Progress and tables for the terminal."""

import shutil
import sys
from collections.abc import Iterator, Sequence


def progress(labels: Sequence[str]) -> Iterator[str]:
    """Yields each label, and shows it on standard error.

    A terminal gets one line that is rewritten. A log gets a line for each tenth of the work.
    """
    terminal, total = sys.stderr.isatty(), len(labels)
    room = shutil.get_terminal_size().columns - 1
    for index, label in enumerate(labels):
        line = f"[{index + 1}/{total}] {label}"
        if terminal:
            print(f"\r{line:{room}.{room}}\r", end="", file=sys.stderr, flush=True)
        elif index % -(-total // 10) == 0:
            print(line, file=sys.stderr, flush=True)
        yield label
    if terminal:
        print(" " * room, end="\r", file=sys.stderr, flush=True)


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
