"""What `run.py` installs for a driver and its cards."""

import ctypes
import json
import runpy
from pathlib import Path

import pytest

RUN = runpy.run_path(str(Path(__file__).parents[2] / "run.py"))


def answer(pointer, number):
    pointer._obj.value = number
    return 0


class Driver:
    """Stands in for NVIDIA's library."""

    def __init__(self, version, cards, error=0):
        self.cuInit = lambda flags: error
        self.cuDriverGetVersion = lambda out: answer(out, version)
        self.cuDeviceGetCount = lambda out: answer(out, len(cards))
        self.cuDeviceGet = answer
        self.cuDeviceGetAttribute = lambda out, part, card: answer(out, cards[card][part - 75])


@pytest.mark.parametrize(
    ("driver", "extra", "cause"),
    [
        (Driver(13000, [(9, 0)]), "cuda13", ""),
        (Driver(13000, [(7, 5)]), "cuda13", ""),
        (Driver(14000, [(12, 0)]), "cuda13", ""),
        (Driver(12020, [(8, 0)]), "cuda12", ""),
        (Driver(13000, [(7, 0)]), "cuda12", ""),
        (Driver(13000, [(9, 0), (7, 2)]), "cuda12", ""),
        (Driver(13000, [(9, 0), (5, 2)]), "cuda13", ""),
        (Driver(13000, [(6, 1)]), "cuda12", ""),
        (Driver(13000, [(5, 2)]), None, "a card has compute capability 5.2, and 6.0 is the least"),
        (Driver(11080, [(8, 0)]), None, "its driver is for CUDA 11, and 12 is the least"),
        (Driver(13000, [], error=100), None, "its driver gives CUDA error 100"),
        (Driver(13000, []), None, "its driver finds no card"),
    ],
)
def test_the_extra_suits_the_driver_and_every_card(driver, extra, cause, monkeypatch, capsys):
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    assert RUN["cuda_extra"]() == extra
    assert capsys.readouterr().err == (cause and f"==> Leaving the GPU out: {cause}\n")


@pytest.mark.parametrize(
    ("cuda", "system", "more"),
    [
        (None, "linux", {"nvrtc", "reference"}),
        ("cuda13", "linux", {"cuda13", "reference"}),
        ("cuda12", "linux", {"cuda12"}),
        ("cuda12", "win32", {"cuda12", "reference"}),
    ],
)
def test_pytorch_is_left_out_only_where_it_would_bring_another_cuda(cuda, system, more):
    assert set(RUN["extras_for_tests"](cuda, system)) == {"test", *more}


@pytest.mark.parametrize(
    ("present", "wanted", "left"),
    [
        ("cuda13", "cuda12", ["cuda12"]),
        ("nvrtc", "cuda12", ["cuda12"]),
        ("cuda12", "nvrtc", ["nvrtc"]),
        ("nvrtc", "cuda13", ["cuda13", "nvrtc"]),
    ],
)
def test_an_environment_holds_one_version_of_cuda(present, wanted, left, monkeypatch, tmp_path):
    install, receipt = RUN["install"], tmp_path / "installed.json"
    monkeypatch.setitem(install.__globals__, "RECEIPT", receipt)
    monkeypatch.setitem(install.__globals__, "make_environment", receipt.unlink)
    monkeypatch.setitem(install.__globals__, "succeeds", lambda *command: True)
    monkeypatch.setitem(install.__globals__, "run", lambda *command: 0)
    install(present)
    install(wanted)
    assert json.loads(receipt.read_text())["extras"] == left
