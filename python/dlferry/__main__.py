"""The `dlferry` command."""

import argparse
import json
import math
import sys
from collections.abc import Sequence

from . import __version__
from ._check import check, matrix
from ._check.frameworks import KNOWN
from ._check.verdict import UsageError


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number of seconds, got {text!r}")
    return seconds


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dlferry", description="Tests how libraries use DLPack.")
    parser.add_argument("--version", action="version", version=f"dlferry {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    names = f"{', '.join(KNOWN)}, or module:adapter for your own library"

    one = commands.add_parser(
        "check",
        help="test a library against the standard",
        description="Tests a library against the DLPack standard, as producer and consumer.",
        epilog="Exits with 0 for no violation, 1 for any, 2 for a wrong call.",
    )
    one.add_argument("name", metavar="NAME", help=names)

    pairs = commands.add_parser(
        "matrix",
        help="show which libraries exchange which dtypes",
        description="Shows which pairs of libraries exchange which dtypes, "
        "by themselves and through dlferry.",
    )
    pairs.add_argument("names", metavar="NAME", nargs="*", help=f"{names} (default: all installed)")

    for command in (one, pairs):
        command.add_argument("--json", action="store_true", help="print every result as JSON")
        command.add_argument(
            "--timeout",
            type=_seconds,
            default=10.0,
            metavar="SECONDS",
            help="how long a case may run before it counts as hung (default: 10)",
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command with `argv`, by default the process's arguments. Returns the exit status."""
    args = _parser().parse_args(argv)
    try:
        if args.command == "check":
            report = check.run(args.name, args.timeout)
            text = check.render(report)
            status = 1 if report["counts"]["violation"] else 0
        else:
            report = matrix.run(args.names, args.timeout)
            text = matrix.render(report)
            status = 0
    except UsageError as error:
        print(f"dlferry: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    if args.json:
        text = json.dumps(report, indent=2)
    # Libraries' messages may hold characters that the terminal's encoding lacks.
    try:
        print(text.encode("ascii", "backslashreplace").decode(), flush=True)
    except BrokenPipeError:
        sys.stdout = None  # The reader has seen enough; do not flush again at exit.
    return status


if __name__ == "__main__":
    sys.exit(main())
