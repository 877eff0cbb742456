"""The kernel IR: the loops that are built, their names, and what the verifier rejects."""

import dataclasses
import re

import numpy as np
import pytest
from lowering import lowered, ones, sections

import xpgrad as xg
from xpgrad import xp
from xpgrad.compiler.kernel.buffers import Buffer, Role, Slice
from xpgrad.compiler.kernel.ir import Affine, Kernel, Launch, cost, index_constant
from xpgrad.compiler.kernel.printer import format_loop
from xpgrad.compiler.kernel.verifier import verify_launch, verify_loop
from xpgrad.compiler.program.names import loop_name
from xpgrad.core.dtypes import float16, float32, float64, int32
from xpgrad.graph.verifier import VerificationError
from xpgrad_cupy.codegen.render import render


def normalize(x):
    e = xp.exp(x)
    return e / xp.sum(e, axis=1, keepdims=True)


def dense(x, w, b):
    return xp.tanh(x @ w + b)


def shuffle(x):
    return xp.roll(xp.flip(x, axis=0), 1, axis=1)[:, ::2]


ARGUMENTS = {
    normalize: [ones(4, 30)],
    dense: [ones(64, 48), ones(48, 32), ones(32)],
    shuffle: [ones(4, 6)],
}


def assert_loops(f, args, text):
    lowered(f, *args).assert_prints("build_steps", text)


def test_a_reduction_and_its_use_are_two_phases():
    text = """
        loop fused_exp_sum_divide(b0: float32, b1: float32):
          for i0 < 4:
            acc0: float32 = 0.0
            for k0 < 30:
              v0: float32 = b0[30*i0 + k0]
              v1: float32 = exp v0
              acc0 = add acc0 v1
            for k0 < 30:
              v2: float32 = b0[30*i0 + k0]
              v3: float32 = exp v2
              v4: float32 = divide v3 acc0
              b1[30*i0 + k0] = v4
    """
    assert_loops(normalize, ARGUMENTS[normalize], text)


def test_a_tiled_matmul():
    buffers = "b0: float32, b1: float32, b2: float32, b3: float32"
    text = f"""
        loop fused_matmul_add_tanh({buffers}):  # tiled, rows [i0], columns [i1]
          for i0 < 64, i1 < 32:
            acc0: float32 = 0.0
            for k0 < 48:
              v0: float32 = b0[48*i0 + k0]
              v1: float32 = b1[32*k0 + i1]
              acc0 = add acc0 (v0 * v1)
            v2: float32 = b2[i1]
            v3: float32 = add acc0 v2
            v4: float32 = tanh v3
            b3[32*i0 + i1] = v4
    """
    assert_loops(dense, ARGUMENTS[dense], text)


def test_views_become_one_index():
    text = """
        loop fused_copy(b0: float32, b1: float32):
          for i0 < 4, i1 < 3:
            v0: int32 = index_modulo (2*i1 + 5) 6
            v1: float32 = b0[-6*i0 + v0 + 18]
            b1[3*i0 + i1] = v1
    """
    assert_loops(shuffle, ARGUMENTS[shuffle], text)


def test_contiguous_axes_collapse():
    text = """
        loop fused_negative(b0: float32, b1: float32):
          for i0 < 120:
            v0: float32 = b0[i0]
            v1: float32 = negative v0
            b1[i0] = v1
    """
    assert_loops(lambda x: -xp.reshape(x, (6, 20)), [ones(2, 3, 4, 5)], text)


def test_a_sum_of_columns_is_marked():
    text = """
        loop fused_sum(b0: float32, b1: float32):  # contiguous across the points
          for i0 < 30:
            acc0: float32 = 0.0
            for k0 < 40:
              v0: float32 = b0[30*k0 + i0]
              acc0 = add acc0 v0
            b1[i0] = acc0
    """
    assert_loops(lambda x: xp.sum(x, axis=0), [ones(40, 30)], text)


def test_a_complex_number_is_two_parts():
    text = """
        loop fused_conj(b0: float32, b1: float32):
          for i0 < 5:
            v0: float32 = b0[2*i0]
            v1: float32 = b0[2*i0 + 1]
            v2: float32 = negative v1
            b1[2*i0] = v0
            b1[2*i0 + 1] = v2
    """
    assert_loops(xp.conj, [np.ones(5, np.complex64)], text)


def test_a_scatter_combines_at_a_computed_position():
    text = lowered(xp.scatter_add, ones(9, 4), np.arange(3), ones(3, 4)).stages["build_steps"]
    assert text.endswith("v7: int32 = cast v5\n    b2[4*v7 + i1] add= v6")


def launch_of(f):
    ((launch,),) = (kernel.launches for kernel in lowered(f, *ARGUMENTS[f]).program.steps)
    return launch


def test_the_cost_of_an_index_is_that_of_its_arithmetic():
    # i0, k0, 30, 30 * i0, the sum, the load and the exponential.
    assert cost(launch_of(normalize).loop.phases[0].body) == 7


@pytest.mark.parametrize(
    ("primitives", "name"),
    [
        ("", "fused_copy"),
        ("cast", "fused_cast"),
        ("cast less where exp", "fused_exp"),
        ("max subtract exp sum divide", "fused_max_exp_sum_divide"),
        ("my-op;é", "fused_my_op__"),
        ("x" * 100, "fused_" + "x" * 58),
    ],
)
def test_a_name_has_the_main_primitives(primitives, name):
    assert loop_name(primitives.split()) == name


def test_a_kernel_is_named_after_its_largest_loop():
    (kernel,) = lowered(lambda x, y: (xp.exp(x), xp.sin(y)), ones(3), ones(300)).program.steps
    source = render(kernel)
    assert source.name == kernel.name == "fused_sin_and_1_more"
    assert f"\n{source.name}(const __grid_constant__ Given given)" in source.text


def test_equal_loops_have_one_name_and_so_are_compiled_once():
    z, w = np.ones((2, 8), np.complex64)
    steps = lowered(lambda z, w: (xp.real(z), xp.real(xp.conj(w))), z, w).program.steps
    first, second = (render(Kernel((launch,))) for launch in steps[0].launches)
    assert first.name == second.name == "fused_real"


def test_the_generated_code_is_dumped_with_its_names(generating_device, monkeypatch, capsys):
    monkeypatch.setenv("XPGRAD_DUMP", "1")
    step, x = xg.jit(lambda x: xp.exp(x)), xg.to_device(ones(8), generating_device)
    assert "kernel fused_exp\n" in step.explain(x)
    stages = sections(capsys.readouterr().err)
    assert re.search(r"\bfused_exp(\.0)?\(", stages.get("llvm") or stages["cuda"])
    assert stages["plan_memory"] == "empty"


def edited(loop, phase, **fields):
    phases = list(loop.phases)
    phases[phase] = phases[phase]._replace(**fields)
    return dataclasses.replace(loop, phases=tuple(phases))


def instruction(phase, op, nth=0, /, **fields):
    """Changes the nth instruction of a kind."""

    def edit(loop):
        body = list(loop.phases[phase].body)
        n = [n for n, x in enumerate(body) if x.op == op][nth]
        body[n] = body[n]._replace(**fields)
        return edited(loop, phase, body=tuple(body))

    return edit


def store(phase, **fields):
    return lambda x: edited(x, phase, stores=(x.phases[phase].stores[0]._replace(**fields),))


def reduce(**fields):
    return lambda x: edited(x, 0, reduces=(x.phases[0].reduces[0]._replace(**fields),))


def swap_operands(loop):
    (old,) = loop.phases[0].reduces
    return reduce(value=old.factor, factor=old.value)(loop)


# The first phase of `normalize` is: i0, k0, affine, load, exp. The second goes on: acc0, divide.
BROKEN_LOOPS = [
    (normalize, instruction(0, "exp", operands=(4,)), "exp, uses a value before its definition"),
    (normalize, instruction(0, "exp", dtype=float64), r"cannot give float64 from \(float32\)"),
    (normalize, instruction(0, "exp", dtype=float16), "has to be split into parts"),
    (normalize, instruction(0, "exp", op="bitcast", dtype=float64), "bitcast, cannot give"),
    (normalize, instruction(1, "divide", operands=(4, 0)), r"from \(float32, int32\)"),
    (normalize, instruction(1, "divide", op="less"), "less, cannot give float32"),
    (normalize, instruction(1, "divide", op="select", operands=(4, 4, 4)), "select, cannot give"),
    (normalize, instruction(0, "variable", detail=2), "not a variable of the loops"),
    (dense, instruction(1, "variable", detail=2), "not a variable of the loops"),
    (normalize, instruction(0, "affine", detail=Affine((30,))), "a step for each operand"),
    (normalize, instruction(0, "load", detail=2), "b2, which the loop does not have"),
    (normalize, instruction(0, "load", dtype=int32), "b0, which is float32, as int32"),
    (normalize, instruction(0, "load", operands=(0,)), "position that is not affine"),
    (normalize, instruction(1, "accumulator", detail=1), "acc1, which no earlier phase"),
    (normalize, instruction(1, "accumulator", dtype=float64), "accumulator, cannot give"),
    (shuffle, instruction(0, "constant", detail=b"1"), "wrong number of bytes"),
    (shuffle, instruction(0, "index_modulo", operands=(0, 0)), "by a constant"),
    (normalize, store(1, value=99), "a value that it does not define"),
    (normalize, store(1, value=0), "phase 1 accesses b1, which is float32, as int32"),
    (normalize, reduce(identity=bytes(8)), "from a constant of another dtype"),
    (normalize, reduce(factor=3), "reduce a product if the loop is tiled"),
    (dense, reduce(factor=None), "reduce a product if the loop is tiled"),
    (dense, swap_operands, "left operand of a matmul depends on the column"),
    (dense, lambda x: reduce(factor=x.phases[0].reduces[0].value)(x), "depends on the row"),
    (dense, lambda x: edited(x, 1, inner=True), "one reduction, and then a phase that stores"),
    (dense, lambda x: edited(x, 1, reduces=x.phases[0].reduces[:1]), "does not run through"),
    (normalize, lambda x: edited(x, 1, reduces=x.phases[0].reduces), "already in use"),
    (
        normalize,
        lambda x: edited(x, 0, stores=(x.phases[1].stores[0]._replace(buffer=0, value=4),)),
        "loads b0, which an earlier phase stored",
    ),
]


@pytest.mark.parametrize(("f", "edit", "message"), BROKEN_LOOPS)
def test_a_broken_loop_is_printed_and_rejected(f, edit, message):
    loop = edit(launch_of(f).loop)
    assert format_loop(loop).startswith(f"loop {loop.name}")
    with pytest.raises(VerificationError, match=f"^{loop.name}: .*{message}"):
        verify_loop(loop)


@pytest.mark.parametrize(
    ("f", "edit", "message"),
    [
        (normalize, instruction(0, "affine", detail=Affine((30, 1), 1)), "b0, .* from 1 to 120"),
        (normalize, instruction(0, "affine", detail=Affine((30, -1))), "from -29 to 90"),
        (normalize, instruction(0, "affine", detail=Affine((2**30, 1))), "overflows int32"),
        (dense, instruction(1, "affine", 1, detail=Affine((33, 1))), "b3, which has 2048 elements"),
        (shuffle, instruction(0, "affine", detail=Affine((2,), -1)), "can be negative"),
        (shuffle, instruction(0, "constant", detail=index_constant(7, int32).detail), "0 to 24"),
    ],
)
def test_an_index_out_of_range_is_rejected(f, edit, message):
    loop, buffers = launch_of(f)
    verify_loop(loop := edit(loop))
    with pytest.raises(VerificationError, match=message):
        verify_launch(Launch(loop, buffers))


WHOLE = Buffer(Role.TEMPORARY, (200,), float32)


@pytest.mark.parametrize(
    ("buffer", "message"),
    [
        (Buffer(Role.RESULT, (119,), float32), "b1, which has 119 elements, from 0 to 119"),
        (Buffer(Role.RESULT, (120,), float64), r"buffers of \(float32, float64\)"),
        (Buffer(Role.SLICE, (120,), float32, slice=Slice(WHOLE, 4)), "takes b1 to be aligned"),
    ],
)
def test_a_launch_on_the_wrong_buffer_is_rejected(buffer, message):
    loop, (x, _) = launch_of(normalize)
    with pytest.raises(VerificationError, match=message):
        verify_launch(Launch(loop, (x, buffer)))


def test_lowering_verifies_its_loops(monkeypatch):
    monkeypatch.setenv("XPGRAD_VERIFY", "1")
    monkeypatch.setattr("xpgrad.compiler.kernel.emit.Affine", lambda steps, _: Affine(steps, 1))
    with pytest.raises(VerificationError, match="after build_steps: fused_exp: accesses b0"):
        lowered(xp.exp, ones(8))
