"""`save` and `load`: a tree's state as one safetensors file."""

from __future__ import annotations

import errno
import json
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.backend import Native
from xpgrad.core.errors import LoadError, located
from xpgrad.core.transactions.sharing import together
from xpgrad.core.tree.completeness import Unseen
from xpgrad.core.tree.constants import constants
from xpgrad.core.tree.structure import Flat
from xpgrad.reads import asks
from xpgrad.training.atomic_files import atomic_replace
from xpgrad.training.state import filled_copy, saved_names
from xpgrad.transforms.arguments import exact_value

File: TypeAlias = "str | os.PathLike[str]"

_VERSION = "1"
_FORMAT, _LAYOUT, _CHECKSUM = "xpgrad.format", "xpgrad.layout", "xpgrad.checksum"
#: How the files of `torch.save` and of pickle begin.
_PICKLES = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


def _file_name(path: Any, usage: str) -> str:
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise TypeError(located(f"Expected a path, got {type(path).__name__}", f"Write {usage}."))
    return os.fsdecode(path)


def _checksum(layout: str, tensors: Mapping[str, Native]) -> str:
    """Covers all that decides what is loaded: the layout, names, dtypes, shapes and numbers."""
    crc = zlib.crc32(layout.encode())
    for name in sorted(tensors):
        x = tensors[name]
        crc = zlib.crc32(json.dumps([name, x.dtype.name, x.shape]).encode(), crc)
        crc = zlib.crc32(x.reshape(-1).view(np.uint8), crc)
    return f"crc32:{crc:08x}"


def _hosts(leaves: Sequence[Any], positions: Iterable[int]) -> dict[int, Native]:
    return {n: exact_value(leaves[n]).host("Saving") for n in dict.fromkeys(positions)}


def save(path: File, tree: Any) -> None:
    """Writes the state of `tree`, from any device, to one safetensors file.

    The file is replaced whole or not at all. A tied cell is stored once.
    """
    save_with(path, tree, {})


def save_with(path: File, tree: Any, metadata: Mapping[str, str]) -> None:
    """As `save`, with more strings in the file's metadata."""
    file, flat = _file_name(path, "xg.save(path, tree)"), Flat(tree)
    unseen = Unseen(flat, thorough=True)
    unseen.refuse("save")
    if not flat.leaves and any(x is not None for _, x in flat.loose):
        raise TypeError(located(f"A {type(tree).__name__} with no arrays cannot be saved"))
    names, tensors = saved_names(flat), {}
    hosts = together(flat.leaves, lambda: _hosts(flat.leaves, names.values()))
    stored: dict[int, str] = {}
    ties, pairs = {}, []
    for name, position in names.items():
        if name == "__metadata__" or name != name.encode(errors="replace").decode():
            raise ValueError(located(f"A safetensors file cannot hold the name {name!r}"))
        if stored.setdefault(position, name) != name:
            ties[name] = stored[position]
            continue
        # safetensors would write a strided array's memory in the wrong order.
        x = np.asarray(hosts.pop(position), order="C")
        if x.dtype == dtypes.complex128:  # The format has no such dtype.
            x = np.stack([x.real, x.imag], axis=-1)
            pairs.append(name)
        tensors[name] = x
    parts: dict[str, Any] = {"names": list(names), "ties": ties, "complex128": pairs}
    if record := constants(unseen):
        parts["constants"] = record
    layout = json.dumps(parts)
    ours = {_FORMAT: _VERSION, _LAYOUT: layout, _CHECKSUM: _checksum(layout, tensors)}
    _write(file, tensors, {**metadata, **ours})


def _write(file: str, tensors: dict[str, Native], metadata: dict[str, str]) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    require_writable(file)
    with atomic_replace(file) as draft:
        try:
            save_file(tensors, draft, metadata)
        except SafetensorError as error:
            raise OSError(located(f"{file!r} could not be written: {error}")) from None


def require_writable(path: File) -> None:
    """Raises what `save` would if `path` cannot be a file."""
    file = os.path.realpath(path)
    if not os.path.isdir(folder := os.path.dirname(file)):
        raise FileNotFoundError(errno.ENOENT, "No such directory", folder)
    if os.path.isdir(file):
        raise IsADirectoryError(errno.EISDIR, "Is a directory", os.fspath(path))
    if os.path.exists(file) and not os.path.isfile(file):
        raise OSError(errno.EINVAL, "Not a regular file", os.fspath(path))
    for place in filter(os.path.exists, [folder, file]):
        if not os.access(place, os.W_OK):
            raise PermissionError(errno.EACCES, "Permission denied", place)


def load(path: File, like: Any = None) -> Any:
    """Reads a safetensors file, xpgrad's or another library's, as `{name: NumPy array}`.

    With `like`, it gives a copy of that tree instead, filled from the file, with the devices,
    dtypes and ties of `like`. A file that is damaged, of a newer format, or does not fit `like`
    raises `LoadError`.
    """
    file = _file_name(path, "xg.load(path, like=tree)")
    asks("a file")
    arrays, metadata = load_with_metadata(file)
    if like is None:
        return arrays
    saved = json.loads(metadata.get(_LAYOUT, "{}")).get("constants", {})
    return filled_copy(like, arrays, saved, f"The file {file!r}")


def _damaged(file: str, sign: object) -> LoadError:
    repair = "It may have been cut short or changed. Copy or download it again."
    return LoadError(located(f"{file!r} is not an intact safetensors file: {sign}", repair))


def load_with_metadata(file: str) -> tuple[dict[str, Native], dict[str, str]]:
    from safetensors import SafetensorError, safe_open

    dtypes.bfloat16()  # safetensors asks NumPy for it by name.
    with open(file, "rb") as raw:
        start = raw.read(9)
    if start.startswith(_PICKLES) and not start.endswith(b"{"):
        repair = "Loading those can run code. Convert it, as with safetensors.torch.save_file."
        raise LoadError(located(f"{file!r} is a pickle or a zip archive, not safetensors", repair))
    try:
        with safe_open(file, framework="numpy") as opened:
            metadata = opened.metadata() or {}
            _require_known_format(file, metadata.get(_FORMAT, _VERSION))
            names = opened.offset_keys()
            _require_known_dtypes(file, {x: opened.get_slice(x).get_dtype() for x in names})
            tensors = {name: opened.get_tensor(name) for name in names}
    except LoadError:
        raise
    except (SafetensorError, ValueError, OverflowError) as error:
        raise _damaged(file, error) from None
    return _unpacked(file, tensors, metadata), metadata


def _require_known_format(file: str, version: str) -> None:
    if version != _VERSION:
        problem = f"{file!r} has format {version[:20]!r}, and this xpgrad reads format {_VERSION}"
        raise LoadError(located(problem, "If the file is newer: pip install --upgrade xpgrad"))


def _require_known_dtypes(file: str, codes: Mapping[str, str]) -> None:
    known = {"BOOL", "F16", "BF16", "F32", "F64", "C64"}
    known |= {f"{sign}{bits}" for sign in "IU" for bits in (8, 16, 32, 64)}
    listed = [f"  {name!r} is {code}" for name, code in codes.items() if code not in known]
    if listed:
        raise LoadError(located(f"{file!r} has dtypes that xpgrad lacks", "\n".join(listed)))


def _unpacked(file: str, tensors: dict[str, Native], metadata: dict[str, str]) -> dict[str, Native]:
    """The arrays under all of their names, once they are known to be those that were saved."""
    ours = metadata.keys() & {_FORMAT, _LAYOUT, _CHECKSUM}
    if not ours:
        return tensors
    if len(ours) < 3:
        raise _damaged(file, "part of its metadata is missing")
    if metadata[_CHECKSUM] != _checksum(metadata[_LAYOUT], tensors):
        raise _damaged(file, "its checksum does not match")
    try:
        layout = json.loads(metadata[_LAYOUT])
        for name in layout["complex128"]:
            tensors[name] = tensors[name].view(dtypes.complex128).squeeze(-1)
        tensors |= {name: tensors[first].copy() for name, first in layout["ties"].items()}
        return {name: tensors[name] for name in layout["names"]}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise _damaged(file, "its layout does not describe its arrays") from None
