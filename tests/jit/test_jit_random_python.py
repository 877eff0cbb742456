"""Random Python over outside state: jit gives what plain calls give, or raises `TraceError`."""

import contextlib
import os
import random

import pytest

import xpgrad as xg

PRELUDE = """
import contextlib, types, numpy as np

class Settings:
    shared = 1
    def __init__(self, n): self.n, self.on, self.items = n, False, [n, 2, 3]
    @property
    def twice(self): return 2 * self.n
    def pick(self, i): return self.items[i % 3]

g, on, array = 1, True, np.arange(3)
first, second = Settings(1), Settings(2)
state = types.SimpleNamespace(current=first, i=0, scratch=0)
table = {"a": 1, "b": 2, "nested": {"list": [1, 2, 3]}}
log = []

def through(s, name="n"): return getattr(s, name)
def choose(flag, a, b): return a if flag else b
def report(value): log.append(value)

@contextlib.contextmanager
def using(s):
    before, state.current = state.current, s
    try: yield
    finally: state.current = before
"""
PLACES = [
    *("g", "first.n", "second.n", "Settings.shared", "first.items[1]", "second.items[2]"),
    *("table['a']", "table['b']", "table['nested']['list'][0]", "array[1]", "state.i"),
]
FLAGS = ["on", "first.on", "second.on"]


class Writer:
    """Writes a function `f` of the numbers `a` and `b`, and the settings `s`."""

    def __init__(self, seed):
        self.rng = random.Random(seed)

    def fill(self, templates, depth):
        text = self.rng.choice(templates)
        for mark, make in [("$N", self.number), ("$S", self.settings), ("$C", self.condition)]:
            while mark in text:
                text = text.replace(mark, make(depth - 1), 1)
        return text

    def settings(self, depth):
        deeper = ["choose($C, $S, $S)", "($S if $C else $S)", "[$S, $S][$N % 2]", "(None or $S)"]
        return self.fill(["first", "second", "state.current", "s", *deeper * (depth > 0)], depth)

    def number(self, depth):
        deeper = [
            *("$S.n", "$S.twice", "$S.shared", "$S.pick($N)", "through($S)", "$S.items[$N % 3]"),
            *("($N + $N)", "($N if $C else $N)", "sum($S.items)", "int(array[$N % 3])"),
            *(
                "table['ab'[$N % 2]]",
                "sum(v.n for v in ($S, $S))",
                "(lambda: $N)()",
                "len($S.items)",
            ),
            *("vars($S)['n']", "($N and $N)", "table.get('c', $N)", "max([$N for _ in 'a'])"),
        ]
        plain = [f"int({x})" if "array" in x else x for x in PLACES]
        return self.fill(["a", "b", "1", "state.scratch", *plain, *deeper * 2 * (depth > 0)], depth)

    def condition(self, depth):
        deeper = [
            "$N > 2",
            "$N == $N",
            "$S.on",
            "not $C",
            "($C and $C)",
            "($C or $C)",
            "$S is first",
        ]
        return self.fill([*FLAGS, *deeper * (depth > 0)], depth)

    def block(self, depth, in_loop=False):
        return [x for _ in range(self.rng.randint(1, 3)) for x in self.statement(depth, in_loop)]

    def statement(self, depth, in_loop):
        if not depth or self.rng.random() < 0.55:
            simple = [
                "a = $N",
                "b += $N",
                "a, b = $N, $N",
                "s = $S",
                "report($N)",
                "log.append($N)",
            ]
            simple += ["state.scratch = $N", "if $C: return $N", "if $C: raise KeyError($N)"]
            return [self.fill(simple + ["if $C: break", "if $C: continue"] * in_loop, 3)]
        heads = self.rng.choice(
            [
                ["if $C:"],
                ["if $C:", "elif $C:", "else:"],
                ["for s in ($S, $S):"],
                ["for b in $S.items:", "else:"],
                ["with using($S):"],
                ["try:", "except KeyError:"],
                ["try:", "finally:"],
            ]
        )
        lines = []
        for head in heads:
            loops = head.startswith("for") or (in_loop and head != "finally:")
            lines += [self.fill([head], 3), *(f" {x}" for x in self.block(depth - 1, loops))]
        return lines

    def function(self):
        body = ["a, b, s = 0, 1, first", "state.scratch = 0", *self.block(3), *self.block(2)]
        return "\n ".join(["def f():", *body, "return a + 10 * b + 100 * s.n"])

    def change(self):
        changes = [f"{place} = {self.rng.randrange(6)}" for place in PLACES]
        changes += [f"{flag} = not {flag}" for flag in FLAGS]
        changes += ["state.current = second", "second = Settings(4)", "table['c'] = 5"]
        return self.rng.choice([*changes, "first.items = [5, 4, 3]", "array = array + 1"])


def _outcome(f):
    try:
        return f()
    except KeyError as error:
        return error.args


@pytest.mark.filterwarnings("ignore:jit has traced", "ignore::SyntaxWarning")
@pytest.mark.parametrize("seed", range(int(os.environ.get("XPGRAD_RANDOM_PROGRAMS", 40))))
def test_a_random_function_is_never_stale(seed):
    writer, ours, plain = Writer(seed), {}, {}
    source = writer.function()
    for scope in (ours, plain):
        exec(PRELUDE + source, scope)
    jitted, changes = xg.jit(ours["f"]), []
    with contextlib.suppress(xg.TraceError):
        for _ in range(12):
            for _ in range(3):
                assert _outcome(jitted) == _outcome(plain["f"]), "\n".join([source, *changes])
            changes.append(writer.change())
            for scope in (ours, plain):
                exec(changes[-1], scope)
    assert len(changes) == 12, source
