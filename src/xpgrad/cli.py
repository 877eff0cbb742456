"""The `xpgrad` command. Its subcommands are the entry points of the group ``xpgrad.commands``."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from importlib.metadata import entry_points, version


def main(argv: Sequence[str] | None = None) -> int:
    commands = entry_points(group="xpgrad.commands")
    parser = argparse.ArgumentParser(prog="xpgrad")
    parser.add_argument("--version", action="version", version=f"xpgrad {version('xpgrad')}")
    parser.add_argument("command", choices=sorted(commands.names))
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see xpgrad COMMAND --help")
    options = parser.parse_args(argv)
    return int(commands[options.command].load()(options.arguments))
