"""The program: how steps are scheduled and memory planned, and what the verifier rejects."""

import numpy as np
import pytest
from lowering import lowered, ones

import xpgrad as xg
from xpgrad import nn, xp
from xpgrad.compiler.kernel.buffers import Role
from xpgrad.compiler.kernel.ir import Kernel
from xpgrad.compiler.program.memory import plan_memory
from xpgrad.compiler.program.printer import buffer_names, format_arena
from xpgrad.compiler.program.verifier import verify_arena, verify_program
from xpgrad.graph.verifier import VerificationError


def chain():
    def f(x):
        for _ in range(4):
            x = xp.tanh(x @ x)
        return x

    return lowered(f, ones(128, 128))


def scan(body=lambda c, x: xp.flip(c) + x):
    return lowered(
        lambda c, xs: xg.scan(lambda c, x: (body(c, x), None), c, xs)[0], ones(8), ones(5, 8)
    )


def library():
    return lowered(lambda x, w: xp.exp(x) @ w.T, ones(1024, 1024), ones(512, 1024))


def fallback():
    return lowered(lambda x: xg.callback(np.sort, x, -x), ones(8))


def test_a_scan_is_a_repeat_over_a_ring_of_rows():
    scan().assert_prints(
        "schedule",
        """
        program:
          arg0: float32[8]
          arg1: float32[5, 8]
          result0: float32[8]
          tmp0: float32[2, 8]
          tmp1: float32[5, 8]
          kernel fused_copy_and_1_more:
            tmp0 = fused_copy[8] arg0
            tmp1 = fused_copy[40] arg1
          repeat n0 < 5:
            kernel fused_add:
              tmp0+32*((n0+1)%2) = fused_add[8] tmp0+32*(n0%2) tmp1+32*n0
          kernel fused_copy:
            result0 = fused_copy[8] tmp0+32
        """,
    )


def test_a_carry_that_is_read_elementwise_is_updated_in_place():
    assert "  tmp0 = fused_add[8] tmp0 tmp1+32*n0\n" in scan(xp.add).stages["schedule"]


def test_a_library_reads_a_transpose_in_place():
    call = "library matmul tmp0[1024:1024,1024:1] tmp1[1024:1,512:1024] using tmp3"
    assert f"\n  tmp2[1024:512,512:1] = {call}\n" in library().stages["schedule"]


def test_a_host_call_comes_between_kernels():
    fallback().assert_prints(
        "schedule",
        """
        program:
          arg0: float32[8]
          result0: float32[8]
          tmp0: float32[8]
          tmp1: float32[8]
          kernel fused_negative:
            tmp0 = fused_negative[8] arg0
          tmp1 = host callback tmp0
          kernel fused_copy:
            result0 = fused_copy[8] tmp1
        """,
    )


def test_cells_are_written_last_from_copies_of_each_other():
    def step(a, b, x):
        b.value, a.value = a + x, b * 2

    lowered(step, nn.State(ones(8)), nn.State(ones(8)), ones(8)).assert_prints(
        "schedule",
        """
        program:
          arg0: float32[8]
          cell0: float32[8]
          cell1: float32[8]
          tmp0: float32[8]
          tmp1: float32[8]
          kernel fused_copy_and_1_more:
            tmp0 = fused_copy[8] cell0
            tmp1 = fused_copy[8] cell1
          kernel fused_add_and_1_more:
            cell1 = fused_add[8] tmp0 arg0
            cell0 = fused_multiply[8] tmp1
        """,
    )


def test_the_memory_of_a_dead_temporary_is_used_again():
    program = chain().program
    verify_arena(program, plan_memory(program.steps))
    assert format_arena(program) == "tmp0: 0..65536\ntmp1: 65536..131072\ntmp2: 0..65536"


def named(program, name):
    return next(x for x, each in buffer_names(program).items() if each == name)


def rejected(message, program, *steps):
    with pytest.raises(VerificationError, match=message):
        verify_program(program._replace(steps=list(steps or program.steps)))


def test_a_read_before_the_write_is_rejected():
    program = chain().program
    rejected("tmp0 is read before it is written", program, *program.steps[1:])


def test_a_result_that_is_never_written_is_rejected():
    program = chain().program
    rejected("result0 is never written", program, *program.steps[:-1])


@pytest.mark.parametrize("role", [Role.ARGUMENT, Role.CONSTANT, Role.SCALAR])
def test_a_write_to_an_input_is_rejected(role):
    program = chain().program
    named(program, "tmp1").role = role
    rejected("0 is read-only", program)


def test_dependent_loops_in_one_kernel_are_rejected():
    program = chain().program
    first, second, *rest = program.steps
    both = Kernel(first.launches + second.launches)
    rejected("reads tmp0 while another in its kernel writes it", program, first, both, *rest)


def test_a_slice_that_leaves_its_buffer_is_rejected():
    program = scan().program
    before, repeat, after = program.steps
    rejected("a slice reaches outside tmp1", program, before, repeat._replace(length=6), after)
    named(program, "tmp0").shape = (1, 8)
    rejected("a slice reaches outside tmp0", program)


def test_a_moving_slice_outside_its_repeat_is_rejected():
    program = scan().program
    before, repeat, after = program.steps
    rejected("repeat that does not enclose it", program, before, *repeat.steps, after)


def test_a_repeat_that_hides_what_it_reads_is_rejected():
    program = scan().program
    before, repeat, after = program.steps
    rejected("uses tmp1 without declaring it", program, before, repeat._replace(reads=[]), after)


def test_a_library_call_that_does_not_fit_its_buffers_is_rejected():
    program = library().program
    before, call, after = program.steps
    rejected("and its workspace", program, before, call._replace(writes=call.writes[:1]), after)
    (result,) = call.routine.results
    for wrong in result._replace(offset=1), result._replace(dtype=np.dtype(np.int32)):
        edited = call._replace(routine=call.routine._replace(results=(wrong,)))
        rejected("a tensor of matmul does not fit tmp2", program, before, edited, after)


def test_a_misplaced_host_call_is_rejected():
    program = fallback().program
    _, call, after = program.steps
    rejected("uses arg0, whose address", program, call._replace(reads=program.arguments), after)
    named(program, "tmp0").role = Role.CELL
    rejected("cell0 is written before a host call", program)


@pytest.mark.parametrize(
    ("place", "message"),
    [
        (65536 - 16, "tmp0 and tmp1 overlap while both are live"),
        (65536 + 4, "tmp1 is not aligned"),
        (2**20, "not within the arena"),
    ],
)
def test_a_misplaced_temporary_is_rejected(place, message):
    program = chain().program
    size = plan_memory(program.steps) + 256
    named(program, "tmp1").place = place
    with pytest.raises(VerificationError, match=message):
        verify_arena(program, size)


def test_what_a_repeat_reads_is_live_through_all_of_it():
    # The scan's input is last read by the body's first kernel, before the second writes tmp3.
    def body(c, x):
        for _ in range(3):
            x = xp.flip(y := x**c) + y
        return x

    program = scan(body).program
    size = plan_memory(program.steps)
    second = program.steps[1].steps[1]
    assert named(program, "tmp1") not in [x.root for x in second.reads]
    assert second.writes == [named(program, "tmp3")]
    named(program, "tmp3").place = named(program, "tmp1").place
    with pytest.raises(VerificationError, match="tmp1 and tmp3 overlap"):
        verify_arena(program, size)


@pytest.mark.parametrize(
    ("target", "wrong", "stage"),
    [
        ("lower.schedule", lambda steps: [], "schedule"),
        ("runtime.plan_memory", lambda steps: 0, "plan_memory"),
    ],
)
def test_compiling_verifies_the_program(target, wrong, stage, monkeypatch):
    monkeypatch.setenv("XPGRAD_VERIFY", "1")
    monkeypatch.setattr(f"xpgrad.compiler.{target}", wrong)
    with pytest.raises(VerificationError, match=f"Invalid IR after {stage}"):
        xg.jit(lambda x: xp.flip(y := xp.sin(x) ** x) + y)(ones(800))
