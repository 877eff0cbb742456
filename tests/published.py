"""Published models for tests, and the measure by which results must match a reference."""

import json
import os

import numpy as np
import pretrained
import pytest

import xpgrad as xg


def require_hub(name, *files):
    """Downloads the files of a model. Outside CI, skips the test if the hub cannot be reached."""
    try:
        for file in ("config.json", "model.safetensors", *files):
            pretrained.fetch(name, file)
    except (ImportError, OSError) as error:
        # The hub's client says that a file is not found if it has no answer and no copy.
        unreachable = isinstance(error.__cause__ or error, (ImportError, FileNotFoundError))
        if os.environ.get("CI") or not unreachable:
            raise
        pytest.skip(f"Hugging Face cannot be reached for {name}")


def publish(folder, config, weights):
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    xg.save(folder / "model.safetensors", weights)
    return folder


def assert_relative(actual, expected, name="", tolerance=1e-3):
    """No element is further off than `tolerance` times the largest of `expected`."""
    actual = xg.to_numpy(actual)
    expected = expected.detach().numpy() if hasattr(expected, "detach") else expected
    assert actual.shape == expected.shape and actual.dtype == expected.dtype, name
    assert np.abs(actual - expected).max() < tolerance * np.abs(expected).max(), name


def assert_all_relative(actual, expected, tolerance=1e-3):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_relative(actual[name], expected[name], name, tolerance)
