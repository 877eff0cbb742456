"""The example of a backend works once its entry point is registered, as installing it would."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path
from textwrap import dedent

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "backend"


@pytest.fixture
def python(tmp_path):
    """Runs code in a new process, since plugins are looked for once."""
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    ((group, points),) = project["entry-points"].items()
    metadata = tmp_path / "xpgrad_abacus-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {project['name']}\nVersion: 1.0\n")
    lines = [f"[{group}]", *(f"{name} = {target}" for name, target in points.items())]
    (metadata / "entry_points.txt").write_text("\n".join(lines))
    path = os.pathsep.join([str(tmp_path), str(EXAMPLE), *sys.path])

    def run(code):
        command, env = [sys.executable, "-c", dedent(code)], os.environ | {"PYTHONPATH": path}
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_its_device_is_found_and_its_kernels_run_eagerly_and_under_jit(python):
    python("""
        import sys
        import numpy as np
        import xpgrad as xg
        from xpgrad import nn, xp

        def f(x):
            return xp.sum(nn.sigmoid(nn.relu(x)) ** 2)

        host = np.array([-1.0, 0.5, 2.0])
        expected = xg.grad(f)(host)
        assert xg.devices()[0] == "cpu" and "array_api_strict" not in sys.modules

        x = xg.to_device(host, "abacus")
        assert xg.device_of(x) == xg.device_of(xg.to_device(host, x.device)) == "abacus"
        assert xg.device_of(xg.to_device(host, "strict")) == "strict"
        calls, compiled = xg.device_of(x).backend.calls, xg.jit(xg.grad(f))
        for count, gradient in enumerate([xg.grad(f), compiled, compiled], 1):
            result = gradient(x)
            assert type(result) is type(x) and result.device == x.device
            np.testing.assert_allclose(xg.to_numpy(result), expected, rtol=1e-14)
            assert calls == {"relu": count, "sigmoid": count}
    """)


def test_its_kernels_conform(python):
    printed = python("""
        from xpgrad import cli

        for name in ["nn.sigmoid", "nn.relu"]:
            assert cli.main(["conformance", "--devices", "abacus", "-k", name]) == 0
    """)
    assert printed.count("Conformance passed") == 2
