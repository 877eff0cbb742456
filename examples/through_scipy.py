"""Finds a camera's orientation from a photograph, by differentiating SciPy as it is."""

from __future__ import annotations

import os

os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads this when it is first imported.

import argparse
from typing import Any

import numpy as np
from scipy import stats
from scipy.optimize import minimize
from scipy.spatial.transform import Rotation

import xpgrad as xg

ORIENTATION = np.array([0.2, -0.3, 0.5])


def project(rotvec: Any, points: Any) -> Any:
    """Where a pinhole camera sees the points."""
    seen = Rotation.from_rotvec(rotvec).apply(points)
    return seen[:, :2] / (seen[:, 2:] + 5)


def photograph(count: int = 30) -> tuple[Any, Any]:
    """Known points, and their slightly blurred places in the image."""
    rng = np.random.default_rng(0)
    points = rng.uniform(-1, 1, (count, 3))
    return points, project(ORIENTATION, points) + rng.normal(0, 1e-3, (count, 2))


def misfit(rotvec: Any, points: Any, image: Any) -> Any:
    """The root mean square error."""
    return stats.pmean(abs(project(rotvec, points) - image), 2, axis=None)


def fit(points: Any, image: Any) -> Any:
    def objective(rotvec: Any) -> Any:
        rotvec = xg.to_device(rotvec, xg.device_of(points))
        return xg.to_numpy(xg.value_and_grad(misfit)(rotvec, points, image))

    return minimize(objective, np.zeros(3), jac=True).x


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    found = fit(*xg.to_device(photograph(), parser.parse_args().device))
    print(f"Found {found.round(3)}; the truth is {ORIENTATION}")


if __name__ == "__main__":
    main()
