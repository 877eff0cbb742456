"""Finding the files of a published model: on Hugging Face, or in a folder."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xpgrad as xg


def fetch(source: str | Path, name: str) -> Path:
    """The file `name` of `source`, which is a folder or a model's name on Hugging Face."""
    if Path(source).is_dir():
        if not (path := Path(source, name)).is_file():
            raise FileNotFoundError(f"The folder {source} has no {name}")
        return path

    import huggingface_hub  # A folder needs neither this nor a network.

    try:
        return Path(huggingface_hub.hf_hub_download(str(source), name))
    except Exception as error:  # The hub's errors have no common base.
        problem = f"{source} is not a folder, and Hugging Face did not give its {name}"
        raise OSError(f"{problem}: {error}") from error


def config(source: str | Path) -> dict[str, Any]:
    return json.loads(fetch(source, "config.json").read_text(encoding="utf-8"))


def weights(source: str | Path) -> dict[str, Any]:
    return xg.load(fetch(source, "model.safetensors"))


def run(main: Callable[[argparse.Namespace], None], parser: argparse.ArgumentParser) -> None:
    """Runs a script, with the options that all have, and no traceback for a bad one."""
    parser.add_argument("--device", default="auto", help="auto (the default), cpu or gpu")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    try:
        xg.seed(args.seed)
        xg.to_device((), args.device)  # Before a long download.
        main(args)
    except (OSError, ValueError, xg.DeviceError, xg.LoadError) as error:
        sys.exit(str(error))
