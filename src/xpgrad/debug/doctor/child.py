"""The child process that runs one probe. It writes each result at once, since it may crash."""

from __future__ import annotations

import faulthandler
import json
import signal
import sys
import traceback
from functools import partial
from importlib.metadata import entry_points
from typing import Any

from xpgrad.core.backend import Plugin
from xpgrad.core.checkup import Absent, Busy, Checkup, Diagnosis, Probe
from xpgrad.core.errors import DeviceError
from xpgrad.debug.doctor import general, gradients


def _try_devices(family: str, plugin: Plugin) -> None:
    """The probe of a plugin that has none of its own."""
    count = plugin.count()
    if not count:
        try:
            plugin.open(0)
        except DeviceError as error:
            raise Absent(str(error)) from None
        raise Absent("The backend finds no device.")
    for index in range(count):
        device = f"{family}:{index}" if plugin.numbered else family
        gradients.elementwise().verify(device)
        gradients.product().verify_compiled(device)


def _checkup(section: str) -> Checkup:
    if section == general.SECTION:
        return general.CHECKUP
    plugin = entry_points(group="xpgrad.backends")[section].load()
    if not hasattr(plugin, "checkup"):
        return Checkup([Probe(section, partial(_try_devices, section, plugin))])
    checkup: Checkup = plugin.checkup()
    return checkup


def _outline(checkup: Checkup) -> dict[str, Any]:
    probes, earlier = [], set[str]()
    for probe in checkup.probes:
        if probe.name in earlier or not earlier.issuperset(probe.needs):
            raise ValueError(f"The probe {probe.name!r} must be unique, and follow what it needs.")
        earlier.add(probe.name)
        probes.append({key: value for key, value in vars(probe).items() if key != "run"})
    return {"probes": probes, "variables": dict(checkup.variables)}


def _handle_crashes(seconds: float) -> None:
    faulthandler.enable()
    faulthandler.dump_traceback_later(seconds, exit=True)  # It needs no GIL.
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's own handler waits for native code.
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def main(path: str, seconds: str, section: str, name: str | None = None) -> None:
    """Runs a section's probe, or with no `name` lists its probes."""
    _handle_crashes(float(seconds))

    def send(**message: Any) -> None:
        with open(path, "a", encoding="utf-8") as file:
            print(json.dumps(message), file=file)

    try:
        checkup = _checkup(section)
        if name is None:
            send(outline=_outline(checkup))
        else:
            for key, value in next(p for p in checkup.probes if p.name == name).run() or ():
                send(fact=[str(key), str(value)])
    except Diagnosis as found:
        status = "off" if isinstance(found, Absent) else "failed"
        send(status=status, cause=found.cause, repair=found.repair, busy=isinstance(found, Busy))
    except Exception as error:
        traceback.print_exc()
        send(status="failed", cause=f"Raised {type(error).__name__}: {str(error).strip()}")
    else:
        send(status="ok")


if __name__ == "__main__":
    main(*sys.argv[1:])
