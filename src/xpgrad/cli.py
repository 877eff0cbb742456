"""The `xpgrad` command. The entry points of the group ``xpgrad.commands`` add subcommands."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Sequence
from importlib.metadata import EntryPoint, entry_points, version

_GROUP = "xpgrad.commands"
#: Needs no registration, so that it runs on an installation that has lost its entry points.
_DOCTOR = EntryPoint("doctor", "xpgrad.debug.doctor.command:main", _GROUP)


def _parser(commands: Iterable[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="xpgrad")
    parser.add_argument("--version", action="version", version=f"xpgrad {version('xpgrad')}")
    parser.add_argument("command", choices=sorted(commands))
    rest = parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see COMMAND --help")
    rest.required = False  # Or a bare `xpgrad` would ask for these too.
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    commands = {point.name: point for point in (*entry_points(group=_GROUP), _DOCTOR)}
    options = _parser(commands).parse_args(argv)
    return int(commands[options.command].load()(options.arguments))
