"""Lowers a function for the GPU, which needs none, and keeps what each stage printed."""

import contextlib
import io
import re
import textwrap
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest

import xpgrad as xg
from xpgrad.compiler.lower import lower
from xpgrad.compiler.program.ir import Program
from xpgrad_cupy.codegen.target import TARGET
from xpgrad_numpy.backend import NumPyBackend

#: With it, even a tiny loop is a repeat of kernels.
WITHOUT_LANES = replace(TARGET, has_lanes=False)


class Lowered(NamedTuple):
    program: Program
    stages: dict[str, str]

    def assert_prints(self, stage, text):
        assert self.stages[stage] == textwrap.dedent(text).strip()


def ones(*shape):
    return np.ones(shape, np.float32)


def sections(dump):
    _, *parts = re.split(r"^=== (.*) ===\n", dump, flags=re.MULTILINE)
    return {name: text.strip() for name, text in zip(parts[::2], parts[1::2])}


def lowered(f, *args, target=WITHOUT_LANES):
    tasks = []
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stderr(io.StringIO()) as dump:
        patch.setattr(NumPyBackend, "compile", lambda self, task: tasks.append(task))
        xg.jit(f).explain(*args)
        patch.setenv("XPGRAD_DUMP", "1")
        program = lower(tasks[-1], target)
    return Lowered(program, sections(dump.getvalue()))
