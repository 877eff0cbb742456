"""`jit` where llvmlite cannot be used."""

import builtins
import types

import numpy as np
import pytest

import xpgrad as xg
from xpgrad_numpy import backend


@pytest.mark.parametrize(
    ("found", "repair"),
    [
        (ModuleNotFoundError("llvmlite"), "pip install llvmlite$"),
        (ImportError("cannot import name 'ffi'"), "ffi.*pip install llvmlite --force-reinstall"),
        (OSError("libllvmlite.so"), "libllvmlite.*pip install llvmlite --force-reinstall"),
        (types.SimpleNamespace(llvm_version_info=(15, 0, 7)), "pip install llvmlite --upgrade"),
    ],
)
def test_it_says_once_how_to_compile(found, repair, monkeypatch, request):
    def importing(name, *rest, real=builtins.__import__, **options):
        if not name.startswith("llvmlite"):
            return real(name, *rest, **options)
        if isinstance(found, Exception):
            raise found
        return found

    backend._has_llvm.cache_clear()
    request.addfinalizer(backend._has_llvm.cache_clear)
    monkeypatch.setattr(builtins, "__import__", importing)
    with pytest.warns(UserWarning, match=repair) as said:
        results = [xg.jit(lambda x, n=n: x * n)(np.ones(2)).tolist() for n in (2, 3)]
    assert (results, len(said)) == ([[2, 2], [3, 3]], 1)
