"""What a backend tells `xpgrad doctor`. Provisional, like the rest of the backend protocol."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

#: Names and values, such as versions. Those that a probe yields before it crashes are kept.
Facts: TypeAlias = Iterable[tuple[str, str]]


class Diagnosis(Exception):
    """Why a part cannot be used, and what mends it."""

    def __init__(self, cause: str, repair: str = "") -> None:
        super().__init__(cause, repair)
        self.cause, self.repair = cause, repair

    def __str__(self) -> str:
        return f"{self.cause}\n{self.repair}".rstrip()


class Absent(Diagnosis):
    """The part is not there, which is no fault."""


class Broken(Diagnosis):
    """The part is there and does not work."""


class Busy(Broken):
    """Other processes are in the way. They may be other probes, so this one runs again, alone."""


@dataclass(frozen=True)
class Probe:
    """A trial of one library, in a process of its own. However it fails, that library is blamed."""

    name: str
    run: Callable[[], Facts | None]
    #: Earlier probes of what this one relies on. Unless they pass, it is not judged.
    needs: Sequence[str] = ()
    #: What to do about a failure that brings no advice of its own.
    repair: str = ""
    #: What this part speeds up, if the device works without it.
    fast_path: str = ""
    #: Whether the device works without it.
    optional: bool = False


@dataclass(frozen=True)
class Checkup:
    """What a plugin's `checkup()` gives. Making it should load no library."""

    probes: Sequence[Probe]
    #: Environment variables that matter to the backend, each with its effect.
    variables: Mapping[str, str] = field(default_factory=dict)
