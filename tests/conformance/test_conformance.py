"""Runs the conformance suite, and shows that it is complete and that it can fail."""

import contextlib
import json
import shlex
import subprocess
import sys
from operator import attrgetter

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import cli
from xpgrad.core.boundary import entry as with_arrays
from xpgrad.core.devices import resolve
from xpgrad.core.methods import ArrayMethods
from xpgrad.core.values import PRIMITIVES
from xpgrad.distributed.collective import exchange_p
from xpgrad_conformance import runner
from xpgrad_conformance.cases import case, large, record as record_of
from xpgrad_conformance.command import main
from xpgrad_conformance.inputs import real, single
from xpgrad_conformance.records import RECORDS
from xpgrad_conformance.tolerances import difference
from xpgrad_conformance.variants import Variants

ENTRIES = runner.select()


def problems(entries, device):
    results = list(runner.run(entries, [device]))
    assert results
    failed = [result for result in results if result.status == "failed"]
    return [(result.name, *problem) for result in failed for problem in result.problems]


def failed_checks(pattern, device="cpu"):
    return {check for _, check, _ in problems(runner.select(pattern), device)}


def override(name, function, device="cpu"):
    return resolve(device).backend.override(name, function)


@pytest.mark.parametrize("name", [record.name for record in RECORDS])
def test_record(name, device):
    results = list(runner.run([entry for entry in ENTRIES if entry.subject == name], [device]))
    found = [(r.name, *problem) for r in results if r.status == "failed" for problem in r.problems]
    if found:
        pytest.fail("\n".join(map(": ".join, found)), pytrace=False)
    if all(result.status == "unsupported" for result in results):
        pytest.skip(f"unsupported: {results[0].problems[0].message}")


# The suite is complete

#: They hold or arrange state and compute nothing that an oracle could.
NOT_OPERATIONS = {
    *(f"nn.{name}" for name in ["Module", "Param", "State", "freeze", "parameters", "unfreeze"]),
    *(f"random.{name}" for name in ["get_state", "next_key", "seed", "set_state"]),
    "optim.Rule",
}


def test_every_public_function_has_a_record():
    public = {
        f"{package}.{name}"
        for package in ["xp", "xp.linalg", "xp.fft", "xp.special", "nn", "optim", "random"]
        for name in attrgetter(package)(xg).__all__
        if callable(attrgetter(f"{package}.{name}")(xg))
    }
    assert public - NOT_OPERATIONS - {record.name for record in RECORDS} == set()


def test_every_method_has_a_record():
    members = {name: x for name, x in vars(ArrayMethods).items() if name != "__dir__"}
    methods = {name for name, x in members.items() if callable(x) or isinstance(x, property)}
    # An operator's record also runs its reflected and in-place forms.
    forms = {f"__{form}{name[2:]}" for name in methods for form in "ri"}
    assert {f"Array.{name}" for name in methods - forms} - {r.name for r in RECORDS} == set()


def test_every_primitive_has_a_record():
    ours = {name for name, op in PRIMITIVES.items() if type(op).__module__.startswith("xpgrad.")}
    ours.remove(exchange_p.name)  # It runs only among ranks, which test_distributed.py starts.
    assert ours == {name for record in RECORDS for name in record.primitives}


@pytest.mark.parametrize("record", [r for r in RECORDS if r.primitives], ids=lambda r: r.name)
def test_a_record_runs_the_primitives_that_it_claims(record, monkeypatch):
    unseen, backend = set(record.primitives), resolve("cpu").backend

    def spy(name):
        def function(*operands, **params):
            unseen.discard(name)
            return PRIMITIVES[name].impl(backend, *operands, **params)

        return function

    programs = list(runner.programs(f"/{record.name}["))
    if "tuple_item" in unseen:  # It occurs only in graphs, and no backend runs it.
        evaluate = PRIMITIVES["tuple_item"].evaluate
        monkeypatch.setattr(
            PRIMITIVES["tuple_item"],
            "evaluate",
            lambda *args: unseen.discard("tuple_item") or evaluate(*args),
        )
        function, inputs = programs[0]
        xg.jit(function)(*xg.to_device(inputs, "strict"))
    with contextlib.ExitStack() as stack:
        for name in record.primitives:
            stack.enter_context(override(name, spy(name)))
        for function, inputs in programs:
            with_arrays(function)(*inputs)
            if not unseen:
                break
    assert not unseen


def test_names_are_unique():
    assert len({record.name for record in RECORDS}) == len(RECORDS)
    assert len({entry.name for entry in ENTRIES}) == len(ENTRIES)


def test_programs_have_the_same_host_inputs_every_time():
    ((function, first),) = runner.programs("xp.matmul[small]")
    ((_, second),) = runner.programs("xp.matmul[small]")
    assert function.__name__ == "xp.matmul[small]"
    np.testing.assert_equal(xg.tree.leaves(first), xg.tree.leaves(second))
    a, b = first[0].inputs
    np.testing.assert_allclose(xg.jit(function)(*first)["value"][0], a @ b)


# The suite can fail


def test_a_result_that_a_later_call_overwrites():
    workspaces = {}

    def exp(x):
        out = workspaces.setdefault((x.shape, x.dtype), np.empty_like(x))
        return np.exp(x, out=out)

    with override("exp", exp):
        assert "value kept" in failed_checks("xp.exp[float32]")


def lost_repeats(x, positions, rows):
    result = np.array(x)
    result[positions] += rows
    return result


def tf32_product(a, b):
    return np.matmul(*((np.array(x).view("u4") & 0xFFFFE000).view("f4") for x in (a, b)))


def first_block_only(x, axes):
    return np.max(x[tuple(slice(256 if n in axes else None) for n in range(x.ndim))], axis=axes)


@pytest.mark.parametrize(
    ("primitive", "fault", "pattern", "caught_by"),
    [
        ("pow", lambda x, y: x * np.ones_like(y), "xp.pow[square]", {"value", "jit value"}),
        ("expm1", lambda x: np.exp(x) - 1, "xp.expm1[float32-extremes]", {"value"}),
        ("exp", lambda x: np.exp(x, dtype="f4").astype("f8"), "xp.exp[strided]", {"value"}),
        ("maximum", np.fmax, "xp.maximum[float64-extremes]", {"value", "jit value"}),
        ("matmul", tf32_product, "hidden-tf32[64", {"value", "jit value"}),
        ("max", first_block_only, "xp.max[long-rows]", {"value", "jit value"}),
        ("sum", lambda x, axes: np.sum(x, axis=axes), "long-sum[tenths]", {"value"}),
        ("mean", lambda x, axes: np.mean(x, axis=axes), "reduction-drift", {"value"}),
        ("scatter_add", lost_repeats, "__getitem__[list]", {"reverse", "jit reverse"}),
        ("check", lambda x, bounds: x % 5, "xp.take[too-high]", {"error"}),
        ("negative", lambda x: np.negative(x, out=x), "xp.negative[float32]", {"inputs"}),
    ],
)
def test_a_faulty_backend_is_caught(primitive, fault, pattern, caught_by):
    with override(primitive, fault):
        assert failed_checks(pattern) >= caught_by
    assert not failed_checks(pattern)


def test_a_fault_on_one_device_is_caught_there_alone(other_device):
    with override("sin", resolve(other_device).backend.xp.sinh, other_device):
        assert failed_checks("xp.sin[float32]", other_device) >= {"value", "jit value"}
        assert not failed_checks("xp.sin[float32]", "cpu")


def test_a_wrong_rule_is_caught_though_all_devices_agree(monkeypatch, device):
    monkeypatch.setattr(PRIMITIVES["tanh"], "partials", (lambda x, y: 1 + y * y,))
    found = failed_checks("xp.tanh[strided]", device)
    assert found >= {"reverse", "forward"}
    assert "value" not in found


def test_a_wrong_transpose_is_caught(monkeypatch):
    monkeypatch.setattr(PRIMITIVES["flip"], "transpose", lambda index, x, axes: lambda g: g)
    found = failed_checks("xp.flip[all]")
    assert "reverse" in found
    assert "forward" not in found


def test_a_rule_that_is_wrong_only_at_second_order_is_caught(monkeypatch):
    monkeypatch.setattr(PRIMITIVES["exp"], "partials", (lambda x, y: y.detach(),))
    assert failed_checks("xp.exp[strided]") == {"second order"}


def test_a_pullback_without_its_conjugate_is_caught(monkeypatch):
    monkeypatch.setattr(PRIMITIVES["conj"], "transpose", lambda index, z: lambda g: g)
    found = failed_checks("complex-parts[complex128]")
    assert "reverse" in found
    assert "forward" not in found


def test_a_wrong_batching_rule_is_caught(monkeypatch):
    flip = PRIMITIVES["flip"]
    monkeypatch.setattr(flip, "batch", lambda x, *, axes: flip(x, axes=tuple(range(x.ndim))))
    assert failed_checks("xp.flip[all]") == {"vmap"}


def test_a_sum_kept_in_half_precision_is_caught():
    with override("sum", lambda x, axes: np.sum(x.astype("f2"), axis=axes).astype(x.dtype)):
        assert "value" in failed_checks("count-past-half[float16]")


def test_one_wrong_element_of_a_large_gradient_is_caught(monkeypatch):
    size = 100_003

    def transpose(index, x, axes):
        spoilt = xg.xp.asarray(np.where(np.arange(size) == size // 3, 1.01, 1))
        return lambda g: xg.xp.astype(xg.Array(flip(g, axes=axes)) * spoilt, g.dtype)._read()

    flip, cases = PRIMITIVES["flip"], [large("long", single(size))]
    entry = runner.listed_case("", record_of("xp.flip", cases), cases[0])
    assert not problems([entry], "cpu")
    monkeypatch.setattr(flip, "transpose", transpose)
    assert {check for _, check, _ in problems([entry], "cpu")} == {"reverse", "jit reverse"}


def test_a_tuple_in_place_of_a_namedtuple_is_caught():
    cases = [case("square", real((2, 2)))]
    plain = record_of("xp.linalg.slogdet", cases, function=lambda a: (*xg.xp.linalg.slogdet(a),))
    ((_, check, message),) = problems([runner.listed_case("", plain, cases[0])], "cpu")
    assert (check, message) == ("value", "the result is not a namedtuple of sign, logabsdet")


def lacking(x):
    raise NotImplementedError


@pytest.mark.parametrize(
    ("name", "device", "status"),
    [
        ("xp.special.stdtr", "strict", "unsupported"),
        ("xp.special.stdtr", "cpu", "failed"),
        ("xp.special.erf", "strict", "failed"),
        ("xp.sin", "strict", "failed"),
    ],
)
def test_only_a_rarer_special_function_may_be_lacking(name, device, status):
    lacked = record_of(name, [case("any", real(2))], np.sin, lacking)
    (result,) = runner.run([runner.listed_case("", lacked, lacked.cases[0])], [device])
    assert result.status == status


def test_only_half_precision_may_be_lacking_on_strict(monkeypatch):
    held = resolve("strict").backend._native_dtypes
    monkeypatch.delitem(held, np.dtype("complex64"))
    entries = runner.select("scatter-beyond-floats[")
    statuses = [result.status for result in runner.run(entries[:4], ["strict"])]
    assert statuses == ["unsupported", "unsupported", "failed", "passed"]


def test_a_wrong_convention_at_a_kink_is_caught(monkeypatch):
    monkeypatch.setattr(PRIMITIVES["relu"], "partials", (lambda x, y: x >= 0,))
    assert "reverse" in failed_checks("relu-at-0")


def test_a_fault_only_in_compiled_code_is_caught(monkeypatch):
    # The compiler reads the definition, while NumPy has its own `relu`.
    monkeypatch.setattr(PRIMITIVES["relu"], "definition", lambda xp, x: xp.where(x <= 0, 0.5, x))
    found = failed_checks("nn.relu[strided]")
    assert "jit value" in found
    assert "value" not in found


@pytest.mark.parametrize(
    ("got", "want"), [(np.nan, 1), (1, np.nan), (1e308, np.inf), (np.inf, 1e308), (-np.inf, np.inf)]
)
def test_no_tolerance_covers_a_non_finite_difference(got, want):
    assert difference(np.array(got, float), np.array(want, float), 0.1, 1.0)


# The command

ONE_CASE = ["-k", "xp.sin[0-d]"]


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.delenv("XPGRAD_REQUIRE_GPU", raising=False)
    to_device = xg.to_device
    monkeypatch.setattr(
        xg, "to_device", lambda tree, name: to_device(tree, "gpu:99" if name == "gpu" else name)
    )


def test_a_missing_gpu_is_skipped_and_never_passed(no_gpu, capsys, tmp_path):
    path = tmp_path / "results.json"
    assert cli.main(["conformance", *ONE_CASE, "--json", str(path)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].split() == ["elementwise", "1", "passed", "1", "passed", "1", "skipped"]
    assert lines[-1].startswith("Conformance passed: 2 passed, 1 skipped")
    report = json.loads(path.read_text())
    assert report["counts"] == {"passed": 2, "failed": 0, "unsupported": 0, "skipped": 1}
    assert list(report["missing_devices"]) == ["gpu"]


def test_an_unsupported_case_is_never_passed(capsys):
    assert main(["-k", "half-product[float16-matrices]", "--devices", "cpu", "strict"]) == 0
    assert "Conformance passed: 1 passed, 1 unsupported in" in capsys.readouterr().out


def test_a_required_gpu_must_be_there(no_gpu, monkeypatch, capsys):
    monkeypatch.setenv("XPGRAD_REQUIRE_GPU", "1")
    assert main(ONE_CASE) == 1
    assert "gpu is required, but missing" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["gpu", "abacus"])
def test_a_named_device_must_be_there(no_gpu, name, capsys):
    assert main([*ONE_CASE, "--devices", "cpu", name]) == 1
    assert capsys.readouterr().out.splitlines()[-1].startswith("Conformance FAILED")


def test_a_failure_comes_with_a_command_that_repeats_it(capsys, tmp_path):
    path = tmp_path / "results.json"
    with override("sin", np.cos):
        assert main([*ONE_CASE, "--devices", "cpu", "strict", "--json", str(path)]) == 1
        (rerun,) = [line for line in capsys.readouterr().out.splitlines() if "rerun: " in line]
        assert cli.main(shlex.split(rerun)[2:]) == 1
    assert "Conformance FAILED: 1 failed" in capsys.readouterr().out
    failed, passed = json.loads(path.read_text())["results"]
    assert (failed["problems"][0]["check"], passed["status"]) == ("value", "passed")


@pytest.mark.parametrize("argv", [["-k", "no such case"], [*ONE_CASE, "--json", "."]])
def test_bad_arguments_are_refused_before_anything_runs(argv):
    with pytest.raises(SystemExit, match="2"):
        main(argv)


def command(*arguments, prelude=""):
    """A new process, which has loaded no library that would keep it from forking."""
    code = f"import sys\n{prelude}\nfrom xpgrad import cli\nsys.exit(cli.main(sys.argv[1:]))"
    line = [sys.executable, "-c", code, "conformance", "--devices", "cpu", *arguments]
    return subprocess.run(line, capture_output=True, text=True, check=False)


@pytest.mark.skipif(sys.platform != "linux", reason="only a fork inherits the override")
def test_a_crash_fails_one_case_and_the_rest_still_run():
    prelude = """if True:
        import os, xpgrad as xg
        xg.devices()[0].backend.overrides["sinh"] = lambda x: os._exit(1)
    """
    cases = [f"-k=xp.{name}[0-d]" for name in ["sin", "sinh", "tan", "exp"]]
    done = command(*cases, "--jobs=2", prelude=prelude)
    assert done.returncode == 1
    assert "FAILED elementwise/xp.sinh[0-d] on cpu\n    crash" in done.stdout
    assert "Conformance FAILED: 3 passed, 1 failed" in done.stdout


def test_a_run_can_stop_at_its_first_failure(capsys):
    with override("sin", np.cos):
        assert main(["-k", "xp.sin[", "--devices", "cpu", "-x"]) == 1
    assert "Conformance FAILED: 1 failed in" in capsys.readouterr().out


def test_random_programs_without_hypothesis_are_skipped_and_never_passed(monkeypatch, capsys):
    monkeypatch.setattr(runner, "find_spec", lambda name: None)
    assert main(["-k", "programs/random", "--devices", "cpu", "--programs", "1"]) == 0
    printed = capsys.readouterr().out
    assert "pip install hypothesis" in printed and ": 1 skipped in" in printed


# Each record meets the kinds of input that its own cases leave out


def test_a_bare_record_gets_every_kind_of_input():
    bare = record_of("xp.add", [case("any", real((2, 3)), real((2, 3)))])
    kinds = {variant.kind for group in Variants(bare).groups().values() for variant in group}
    assert kinds == {
        *("tied", "extreme", "NaN", "infinite", "strided", "empty", "0-d", "large", "broadcast"),
        *("float16", "bfloat16", "float32", "complex64", "complex128"),
    }


@pytest.mark.parametrize(
    ("fault", "caught_by"),
    [
        (lambda xp, x: xp.where(xp.isnan(x), 0.0, xp.tanh(x)), "NaN inputs"),
        (lambda xp, x: xp.where(x > 50, 0.0, xp.tanh(x)), "extreme inputs"),
        (lambda xp, x: xp.tanh(x) * (1.0 if x.size <= 256 else 0.0), "large inputs"),
        (lambda xp, x: xp.tanh(x) + 0 * xp.max(xp.abs(x)), "empty inputs"),
    ],
)
def test_a_fault_that_no_listed_case_meets_is_caught(fault, caught_by, other_device):
    native = resolve(other_device).backend.xp
    with override("tanh", lambda x: fault(native, x), other_device):
        assert not failed_checks("activations/nn.tanh[float32]", other_device)
        assert caught_by in failed_checks("nn.tanh[varied]", other_device)
