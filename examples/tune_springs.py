"""Tunes a chain of springs to a chord, on each array library that is installed.

`springs.py` knows nothing of xpgrad. Its results and their derivatives are each library's own.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import springs

import xpgrad as xg
from xpgrad import xp

CHORD = [1.0, 2.0, 3.0]
UNTUNED = np.array([1.0, 2.0, 3.0, 2.0])


def discord(stiffness: Any) -> xg.Array:
    return xp.sum((springs.frequencies(stiffness) - xp.asarray(CHORD)) ** 2)


def tune(stiffness: Any, steps: int = 100) -> Any:
    """Gradient descent with momentum, in the arithmetic of whichever library holds `stiffness`."""
    velocity = 0 * stiffness
    for _ in range(steps):
        velocity = 0.8 * velocity - xg.grad(discord)(stiffness)
        stiffness = stiffness + velocity
    return stiffness


def main() -> None:
    for device in ("cpu", "gpu", "torch"):
        try:
            start = xg.to_device(UNTUNED, device)
        except xg.DeviceError as error:
            print(f"{device}: {str(error).splitlines()[0]}")
            continue
        tuned = tune(start)
        kind = f"{type(tuned).__module__}.{type(tuned).__name__}"
        print(f"{device}: {xg.to_numpy(springs.frequencies(tuned)).round(3)} from a {kind}")


if __name__ == "__main__":
    main()
