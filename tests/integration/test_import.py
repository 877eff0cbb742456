"""Importing xpgrad loads little, and the rest arrives when it is first used."""

import ast
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import xpgrad as xg

UPPER_LAYERS = "cli compiler debug.check debug.doctor distributed nn optim training"
LIBRARIES = "cupy jax llvmlite loky ml_dtypes mpi4py safetensors scipy torch tqdm"
UNWANTED = {*LIBRARIES.split(), *(f"xpgrad.{name}" for name in UPPER_LAYERS.split())}
UNWANTED |= {"multiprocessing", "numpy.random", "xpgrad_conformance"}


def printed(code):
    """The words that a fresh process prints."""
    script = f"import sys, numpy as np, xpgrad as xg\n{textwrap.dedent(code)}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_a_first_gradient_loads_no_upper_layer_and_no_optional_library():
    modules = printed("xg.grad(lambda x: xg.xp.sin(x).sum())(np.ones(3)); print(*sys.modules)")
    assert "xpgrad_numpy" in modules
    assert not UNWANTED & set(modules)


def test_every_name_is_listed_before_it_loads_and_brings_no_primitive_that_backends_missed():
    late = printed("""
        from xpgrad.core.values import PRIMITIVES
        assert set(xg.__all__) <= set(dir(xg))
        known = set(PRIMITIVES)
        from xpgrad import *
        print(*(name for name, op in PRIMITIVES.items() if name not in known and op.pointwise))
    """)
    assert late == []


def test_first_use_may_be_inside_a_transform():
    words = printed("""
        @xg.jit
        def f(x):
            print("traced")
            xg.optim.adam(), xg.distributed, xg.check, xg.fit
            return xg.grad(lambda x: xg.nn.relu(x).sum())(x)

        print(*f(np.array([-1.0, 2.0])), *f(np.array([3.0, -4.0])))
    """)
    assert words == ["traced", "traced", "0.0", "1.0", "1.0", "0.0"]


def test_editors_see_what_programs_get():
    source = ast.parse(Path(xg.__file__).read_text())
    imports = [node for node in ast.walk(source) if isinstance(node, ast.ImportFrom)]
    declared = {}
    exec(ast.unparse(ast.Module(imports, [])), declared)
    assert all(getattr(xg, name) is declared[name] for name in xg.__all__)


def test_an_unknown_name_raises():
    with pytest.raises(AttributeError, match="module 'xpgrad' has no attribute 'jitt'"):
        xg.jitt  # noqa: B018
