"""`xpgrad doctor` tells which library is at fault, however that library fails."""

import json
import os
import runpy
import subprocess
import sys
from functools import partial
from textwrap import dedent

import numpy as np
import pytest

import xpgrad as xg
import xpgrad_numpy
from xpgrad import cli
from xpgrad.core.checkup import Absent, Broken
from xpgrad.core.values import PRIMITIVES
from xpgrad.debug.doctor import command, general, gradients, runner
from xpgrad.debug.doctor.isolation import Outcome, isolated
from xpgrad.debug.doctor.report import render, summarize
from xpgrad.debug.doctor.runner import Part, ProbeResults, run_probes

PLUGIN = """
    import atexit, ctypes, os, time
    from xpgrad.core.checkup import Checkup, Probe
    from xpgrad.core.errors import DeviceError

    def crashes():
        yield "version", "1.2"
        print("last words", flush=True)
        ctypes.string_at(0)

    def hangs():
        ctypes.PyDLL(None).sleep(600)  # It keeps the GIL, as a stuck library may.

    def raises():
        raise RuntimeError("status 7")

    def crashes_late():
        atexit.register(os.abort)

    def exits():
        os._exit(0)

    class Plugin:
        def checkup(self):
            runs = [crashes, hangs, raises, crashes_late, exits]
            return Checkup([Probe(run.__name__, run) for run in runs])

    class Plain:
        def count(self):
            return 0

        def open(self, index):
            raise DeviceError("No beads.")

    plugin, plain = Plugin(), Plain()
"""


@pytest.fixture
def register(tmp_path, monkeypatch):
    """Installs a package whose one module has plugins, under the names that are given."""

    def install(source, **plugins):
        (tmp_path / "beads.py").write_text(dedent(source))
        metadata = tmp_path / "beads-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text("Name: beads\nVersion: 1.0\n")
        points = [f"{name} = beads:{target}" for name, target in plugins.items()]
        (metadata / "entry_points.txt").write_text("\n".join(["[xpgrad.backends]", *points]))
        monkeypatch.syspath_prepend(tmp_path)

    return install


def statuses(summary):
    return {part["name"]: part["status"] for part in summary["parts"]}


def doctor(*arguments, **env):
    line = [sys.executable, "-m", "xpgrad", "doctor", *arguments]
    return subprocess.run(line, env=os.environ | env, capture_output=True, text=True, check=False)


def test_a_healthy_machine_with_no_card(tmp_path):
    done = doctor("--json", str(tmp_path / "report.json"), CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Everything that is installed works" in done.stdout
    assert f"version: {np.__version__}" in done.stdout
    summary = json.loads((tmp_path / "report.json").read_text())
    expected = {"NumPy": "ok", "SciPy": "ok", "LLVM": "ok", "driver": "off", "cuBLAS": "skipped"}
    assert statuses(summary).items() >= expected.items()
    assert summary["environment"]["CUDA_VISIBLE_DEVICES"]["value"] == ""


def test_where_llvmlite_has_no_wheel_it_says_why_jit_is_slow(monkeypatch):
    monkeypatch.setitem(sys.modules, "llvmlite", None)
    (probe,) = (probe for probe in xpgrad_numpy.plugin.checkup().probes if probe.name == "LLVM")
    with pytest.raises(Absent, match=r"op by op.*only where it has a wheel"):
        list(probe.run())


@pytest.mark.parametrize(("system", "package"), [("linux", "mpich"), ("win32", "impi-rt")])
def test_the_mpi_that_it_advises_exists_for_the_system(system, package, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        checkup = runpy.run_path(general.__file__)["CHECKUP"]
    (probe,) = (probe for probe in checkup.probes if probe.name == "MPI")
    with pytest.raises(Absent, match=f"pip install mpi4py {package}$"):
        list(probe.run())
    assert probe.repair.endswith(package)


@pytest.mark.gpu
def test_every_library_of_a_real_gpu_passes():
    done = doctor("--json", "--require", "gpu")
    summary = json.loads(done.stdout)
    report = render(summary)
    print(report)
    assert done.returncode == 0, done.stdout
    assert {n for n, status in statuses(summary).items() if status != "ok"} <= {"MPI", "NCCL"}
    facts = {part["name"]: part["facts"] for part in summary["parts"]}
    for name in ("CUDA runtime", "NVRTC", "cuBLAS", "cuBLASLt", "cuSOLVER", "cuFFT", "cuDNN"):
        assert int(facts[name]["version"].split(".")[0]) >= 9, name
    assert "GiB" in facts["driver"]["gpu:0"]


@pytest.mark.skipif(sys.platform == "win32", reason="It has no signals")
class TestFailures:
    def test_a_crash_keeps_its_place_and_what_came_before(self, register):
        register(PLUGIN, abacus="plugin")
        outcome = isolated("abacus", "crashes", 60)
        assert (outcome.status, outcome.facts) == ("failed", {"version": "1.2"})
        assert outcome.cause.startswith("Crashed with SIGSEGV at ")
        assert "last words" in outcome.output

    @pytest.mark.parametrize(
        ("name", "limit", "cause"),
        [
            ("hangs", 1.5, "was stopped after 1.5 s"),
            ("raises", 60, "Raised RuntimeError: status 7"),
            ("crashes_late", 60, "Crashed with SIGABRT"),
            ("exits", 60, "Ended the process with status 0"),
        ],
    )
    def test_each_other_way_to_fail(self, register, name, limit, cause):
        register(PLUGIN, abacus="plugin")
        outcome = isolated("abacus", name, limit)
        assert outcome.status == "failed" and cause in outcome.cause

    def test_a_cupy_that_crashes_on_import(self, tmp_path, monkeypatch):
        (tmp_path / "cupy.py").write_text("import os\nos.abort()")
        monkeypatch.syspath_prepend(tmp_path)
        summary = summarize(run_probes(["gpu"], 60, jobs=1))
        (failed,) = [part for part in summary["parts"] if part["status"] == "failed"]
        assert failed["name"] == "CuPy"
        assert failed["cause"] == f"Crashed with SIGABRT at {tmp_path / 'cupy.py'}:2."
        assert "--force-reinstall" in failed["repair"]

    def test_a_plugin_that_crashes_is_not_taken_for_numpy(self, register):
        register("import os; os.abort()", abacus="plugin")
        found = statuses(summarize(run_probes(["cpu", "abacus"], 60, jobs=2)))
        assert found.pop("plugin") == "failed" and set(found.values()) == {"skipped"}


def test_a_plugin_without_probes_gets_one(register):
    register(PLUGIN, abacus="plain")
    outcome = isolated("abacus", "abacus", 60)
    assert (outcome.status, outcome.cause) == ("off", "No beads.")


@pytest.mark.parametrize("jobs", [1, 4])
def test_only_the_first_fault_is_blamed_and_a_busy_card_is_tried_again(monkeypatch, jobs):
    needs = {"a": [], "b": ["a"], "c": ["b"], "d": ["c"], "e": ["a"]}
    outcomes = {name: [Outcome("failed", "Crashed.")] for name in "bcd"}
    outcomes |= {"a": [Outcome("failed", busy=True), Outcome("ok")], "e": [Outcome("ok")]}
    probes = [{"name": name, "needs": needs[name], "repair": f"Mend {name}."} for name in needs]
    outcomes[None] = [Outcome("ok", outline={"probes": probes, "variables": {}})]
    monkeypatch.setattr(runner, "isolated", lambda section, name, _: outcomes[name].pop(0))

    summary = summarize(run_probes(["abacus"], 60, jobs))
    assert list(statuses(summary).values()) == ["ok", "failed", "skipped", "skipped", "ok"]
    assert render(summary).endswith("\n\nAt fault: b (abacus)\n  Crashed.\n  Mend b.")


@pytest.mark.parametrize(
    ("case", "op"),
    [
        (gradients.elementwise, "tanh"),
        (gradients.special, "erf"),
        (gradients.product, "matmul"),
        (gradients.eigenvalues, "matmul"),
        (gradients.fourier, "fft"),
        (partial(gradients.convolution, 3, 8), "conv"),
        (partial(gradients.convolution, 3, 8), "conv_input"),
        (partial(gradients.convolution, 3, 8), "conv_weight"),
        (gradients.attention, "matmul"),
    ],
)
@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_a_wrong_number_is_caught(case, op, factor):
    backend, gradient = xg.devices()[0].backend, case()
    gradient.verify("cpu")
    right = backend.implementations.get(op) or partial(PRIMITIVES[op].impl, backend)
    wrong = backend.override(op, lambda *xs, **params: right(*xs, **params) * factor)
    with wrong, pytest.raises(Broken, match=r"Wrong number: .* on cpu has .* is right"):
        gradient.verify("cpu")


def test_tf32_is_a_wrong_number():
    def in_ten_bits(a, b):
        return np.matmul(*(x.astype(np.float16).astype(np.float32) for x in (a, b)))

    with xg.devices()[0].backend.override("matmul", in_ten_bits), pytest.raises(Broken):
        gradients.product().verify_compiled("cpu")


def test_half_precision_is_no_false_alarm():
    gradients.product("float16").verify("cpu")
    gradients.convolution(32, 16, "float16").verify("cpu")
    gradients.attention("bfloat16").verify("cpu")


@pytest.mark.parametrize(
    ("part", "arguments", "status"),
    [
        (Part("gpu", "x", outcome=Outcome("off")), [], 0),
        (Part("gpu", "x", outcome=Outcome("off")), ["--require", "gpu"], 1),
        (Part("gpu", "x", fast_path="y", outcome=Outcome("off")), ["--require", "gpu"], 0),
        (Part("gpu", "x", fast_path="y", outcome=Outcome("failed")), [], 1),
    ],
)
def test_exit_status(monkeypatch, capsys, part, arguments, status):
    monkeypatch.setattr(command, "run_all_probes", lambda *_: ProbeResults([part], {}))
    assert cli.main(["doctor", "--json", *arguments]) == status
    assert json.loads(capsys.readouterr().out)["ok"] == (status == 0)


@pytest.mark.parametrize("arguments", ["--timeout 0", "--timeout nan", "--jobs 0", "--require tpu"])
def test_bad_options_are_refused(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["doctor", *arguments.split()])
    assert arguments.split()[0] in capsys.readouterr().err.splitlines()[-1]


def test_text_from_elsewhere_stays_text(monkeypatch):
    monkeypatch.setenv("BEADS", "1\nEverything\x1b[2J")
    found = ProbeResults([Part("a", "b", outcome=Outcome("failed", "\x1b[2J"))], {"BEADS": "why"})
    report = render(summarize(found))
    assert "\x1b" not in report and r"BEADS=1\nEverything\x1b[2J  (why)" in report


def test_the_kernel_cache(tmp_path, monkeypatch):
    (tmp_path / "kernel").write_bytes(bytes(300_000))
    monkeypatch.setenv("XPGRAD_CACHE_DIR", str(tmp_path))
    assert general.cache().facts == {"directory": str(tmp_path), "holds": "0.3 MB"}
    monkeypatch.setenv("XPGRAD_CACHE_DIR", str(tmp_path / "kernel" / "below a file"))
    assert general.cache().status == "off" and "XPGRAD_CACHE_DIR" in general.cache().repair
