"""Generated programs with loops, branches, views and shared names: NumPy against both tiers."""

import random
import runpy

import numpy as np
import pytest

import opserve
from opserve.composites import traced as tracing
from opserve.execution.interpreter import interpreted
from opserve.execution.operators import CallPoint
from opserve.execution.runner import Runner
from opserve.operators.call import Call
from opserve.runtime.device import open_device
from opserve.tracing.trace import Untraceable
from opserve.transforms import checkpoints

ARRAYS, NUMBERS, STEPS = "abc", "stu", (1e-7, -1e-7)
START = """import math
import numpy as np

def program(x, y):
    a, b, c = x.copy(), np.zeros(6), y * 1
    s, t, u, i, kept, box = x[0], 0.5, y.sum(), 1, [], {"n": 0.0}
"""
END = "    return np.sum(a * b) + np.sum((c + y) * x) + s * t + u + box['n'] + np.sum(np.array(kept) ** 2)\n"


class Writer:
    shape, start, end = (6,), START, END

    def __init__(self, seed):
        self.rng = random.Random(seed)

    def fill(self, *choices):
        pick = self.rng.choice
        a, b = self.rng.sample(ARRAYS, 2)
        return pick(choices).format(a=a, b=b, s=pick(NUMBERS), t=pick(NUMBERS), k=self.rng.randrange(6))

    def test(self):
        return self.fill(
            "{s} > 0.37", "{a}[i] < {t} + 0.013", "i % 2 == 0", "{s} > 0.11 and {a}[{k}] < 0.77",
            "not {s} < 0.21 or i > 3", "0.03 < {s} < 0.9",
        )  # fmt: skip

    def simple(self):
        return self.fill(
            "{s} = np.sin({t} + {a}[i])", "{s} += 0.3 * math.cos({t})", "{s} = max({t} * 0.7, 0.123)",
            "{s} = float({a}[{k}]) * 0.5", "{s} = {t} * 0.9 if {a}[i] > 0.31 else 0.45", "{a}[i] = {s} * 0.8",
            "{a}[{k}] += 0.1 * {t}", "{a} += 0.1 * np.cos({b})", "{a} = np.sin({b}) + 0.1 * {s}", "{a} = {b}",
            "{a}, {b} = {b}, {a}", "{a} = {b}[::-1]", "{a}[1:] = 0.5 * {b}[:-1]", "{a}[:i] *= 0.9",
            "{s} = {a}[i:].sum() / 7", "kept.append({s})", "box['n'] += 0.1 * {s}", "{a} = {b}.copy()",
            "{s} = {a}[i + {k} - 2] * 0.9", "{a}[3 * i - 7] = {t}", "{s} = ({a}[:i] * {b}[6 - i:]).sum() / 5",
            "view = {a}[2:4]; view *= 0.7", "{s} = np.array([{t}, 1.0, {a}[0]]).mean()",
        )  # fmt: skip

    def block(self, depth, is_in_loop):
        lines = []
        for _ in range(self.rng.randint(1, 3) + 2 * (depth == 0)):
            kind = self.rng.choice(
                ["simple"] * (2 + 2 * depth) + ["if", "for", "while", "jump"] * (depth < 3)
            )
            lines += getattr(self, f"_{kind}")(depth, is_in_loop)
        return ["    " + line for line in lines]

    def _simple(self, depth, is_in_loop):
        return [self.simple()]

    def _if(self, depth, is_in_loop):
        otherwise = ["else:", *self.block(depth + 1, is_in_loop)] * self.rng.randint(0, 1)
        return [f"if {self.test()}:", *self.block(depth + 1, is_in_loop), *otherwise]

    def _for(self, depth, is_in_loop):
        head = self.fill(
            "for i in range(6):",
            "for i in range(5, 0, -1):",
            "for i, {s} in enumerate(y):",
            "for i in range(i):",
        )
        return [head, *self.block(depth + 1, True)]

    def _while(self, depth, is_in_loop):
        head = [f"n{depth} = 0", f"while n{depth} < 4 and ({self.test()}):", f"    n{depth} += 1"]
        return [*head, *self.block(depth + 1, True)]

    def _jump(self, depth, is_in_loop):
        jumps = ["return {s} * {a}[{k}]", *["break", "continue"] * 2 * is_in_loop]
        return [f"if {self.test()}:", "    " + self.fill(*jumps)]


class GridWriter(Writer):
    """Its arrays are too large for registers, so they are edited in place, and their loops are joined."""

    shape = (6, 7)
    start = (
        START.replace("np.zeros(6)", "np.zeros((6, 7))")
        .replace("x[0],", "x[0, 0],")
        .replace("y.sum()", "y.mean()")
    )

    def test(self):
        return self.fill("{s} > 0.37", "{a}[i, {k}] < {t} + 0.013", "i % 2 == 0", "{a}[i].sum() > 0.11")

    def simple(self):
        return self.fill(
            "{a}[i, {k}] = np.sin({a}[i, :i] @ {a}[:i, {k}] + {s})",
            "{a}[i, i:] -= 0.3 * {a}[i, {k}] * {a}[{k}, i:]",
            "{a}[i] = np.sin({a}[i - 1] * {b}[i])",
            "{a}[:, i] *= np.cos({a}[:, {k}])",
            "{a}[i, {k}] *= {a}[{k}, i]",
            "row = {a}[i].copy(); {a}[i] = {a}[{k}]; {a}[{k}] = row * np.cos(row)",
            "{s} = np.sin(({a} * {b}).mean())",
            "old = {a}.copy(); {a}[i] *= 0.5; {s} = np.sin((old * {a}).mean())",
            "{a}[1:] += 0.2 * {a}[:-1] * {b}[1:]",
            "d = {a} * {b}; {s} = d.mean(); {b} = {b} - 0.1 * d; {a}[:, 1:] *= 1 - 0.1 * d[:, :-1]",
            "{a} = {b}.copy()",
            "{a} = np.maximum({a} * 0.9, {b}[i] * {s} + 0.017)",
            "{a} -= 0.1 * {a}.mean(0) * {b}",
            "{a}, {b} = {b}, {a}",
            "np.add.at({a}, (i, np.array([1, {k}, 1])), 0.1 * {a}[i, :3] ** 2)",
            "{s} = {a}[i + {k} - 3, i] * {t}",
            "{a}[..., i : i + 2, None] *= np.cos({s})",
            "kept.append(({a}[i, :i] ** 2).sum())",
            "{a} = {a}[::-1] * 0.9",
            "{a}[:i, :i] += 0.1 * np.outer({b}[i, :i], {a}[:i, i])",
            "{s} = np.sin({a}[i] @ ({b}[{k}] @ {a}.T @ {b}))",
        )

    def _for(self, depth, is_in_loop):
        head = self.fill("for i in range(6):", "for i in range(5, 0, -1):", "for i in range(i):")
        return [head, *self.block(depth + 1, True)]

    def _jump(self, depth, is_in_loop):
        return (
            [f"if {self.test()}:", "    " + self.fill("break", "continue")] if is_in_loop else [self.simple()]
        )


class ListWriter(GridWriter):
    """Lists of numbers and of grids, and an array, whose lengths change. None gets shorter than it began."""

    start = GridWriter.start + "    p, q, r = [s, u, 0.3, s * u, 0.7, 0.1], [x * 1, y * 1], x[0]\n"
    end = (
        "    s += np.sin(np.array(p) * np.arange(len(p))).sum() + np.sin(r).sum() + (q[-1] * q[1]).sum()\n"
        + END
    )

    def simple(self):
        return self.fill(
            "p.append(np.sin({s} + p[i]))", "p.append(0.5 * p[-1] - 0.3 * p[-2])", "p.append({s})",
            "{s} = sum(p[-3:]) / len(p)", "p[i] = np.sin({t} * p[{k}])", "p.insert(i, {s})", "p.reverse()",
            "p.append({t}); {s} = p.pop(0) * 0.9", "p += [{s}, {t}]; {s} = np.sin(p.pop())",
            "p.extend(p[i : i + 2])", "{s} = np.sin(sum(v * {t} for v in p))",
            "q.append(np.sin(q[i % 2] * {a}))", "q.append(q[-1] * 0.9); {a} = q[-2] + 0.1",
            "q[i % 2] = q[-1] * {s}", "{a} = q[len(q) // 2].copy()", "{a}[i] *= 0.9",
            "r = np.append(r, np.sin(r[i] + r[-1]))", "r = np.concatenate([r, 0.5 * r[-2:], {a}[i]])[:-1]",
            "old = r[-3:]; r = np.append(r, {s}); {s} = np.sin(old @ r[:3])",
            "r = np.append(r, {t}); r[i] *= 0.7; r = r[: len(r) - 1] * 1", "{s} = np.sin(r[i:].sum())",
        )  # fmt: skip


def gradient(function, inputs, engine):
    call = Call(tracing.TracedOperator(function, "generated"), {}, input_count=2)
    forward, grads = CallPoint(engine, call, inputs).grad(None, None)
    return [*forward.outputs, *grads], tracing.why_by_value(call, inputs)


def no_second_try(self, error, *_):
    raise error


def refuse(*_):
    raise Untraceable("this test says so")


def compare(seeds, folder, monkeypatch, writer=Writer):
    """Gives how many were compiled."""
    count = 0
    for seed in seeds:
        source = writer.start + "\n".join(writer(seed).block(0, False)) + "\n" + writer.end
        (path := folder / f"program{seed}.py").write_text(source)
        program = runpy.run_path(path)["program"]
        *inputs, first, second = np.random.default_rng(seed).uniform(-1, 1, (4, *writer.shape))
        try:
            want = program(*map(np.copy, inputs))
            slope = (
                np.subtract(*(program(inputs[0] + h * first, inputs[1] + h * second) for h in STEPS)) / 2e-7
            )
        except IndexError:
            want = None
        for way in "native", "interpreted", "in segments", "by value":
            with monkeypatch.context() as patch:
                patch.setattr(tracing, "_MOST_UNROLLED", 1)  # so that every loop is rolled
                engine = open_device("cpu", 1).engine if way == "native" else interpreted
                if way == "in segments":
                    patch.setattr(checkpoints, "_MEMORY", 200)
                    patch.setattr(checkpoints, "_FEWEST_TURNS", 4)
                if way == "by value":
                    patch.setattr(tracing.TracedOperator, "_traced", refuse)
                if want is None:
                    with pytest.raises(opserve.OpserveError, match=r"out of bounds|only compared"):
                        gradient(program, inputs, engine)
                        pytest.fail(f"{way}: {source}")
                    continue
                patch.setattr(Runner, "again", no_second_try)  # which would hide a check that is wrong
                (value, *grads), reason = gradient(program, inputs, engine)
            count += way == "native" and not reason
            assert value == pytest.approx(want, rel=1e-9), source
            along = np.vdot(grads[0], first) + np.vdot(grads[1], second)
            assert along == pytest.approx(slope, rel=1e-4, abs=1e-6), source
    return count


def test_generated_programs(tmp_path, monkeypatch):
    assert compare(range(30), tmp_path, monkeypatch) >= 12


@pytest.mark.sweep
@pytest.mark.parametrize("first", range(100, 500, 100))
def test_many_generated_programs(first, tmp_path, monkeypatch):
    assert compare(range(first, first + 100), tmp_path, monkeypatch) >= 40


def test_generated_programs_on_grids(tmp_path, monkeypatch):
    assert compare([*range(8), 238], tmp_path, monkeypatch, GridWriter) >= 4


@pytest.mark.sweep
@pytest.mark.parametrize("first", range(100, 200, 50))
def test_many_generated_programs_on_grids(first, tmp_path, monkeypatch):
    assert compare(range(first, first + 50), tmp_path, monkeypatch, GridWriter) >= 25


def test_generated_lists(tmp_path, monkeypatch):
    assert compare([0, 1, 6, 10, 20, 61], tmp_path, monkeypatch, ListWriter) == 6


@pytest.mark.sweep
@pytest.mark.parametrize("first", range(100, 200, 50))
def test_many_generated_lists(first, tmp_path, monkeypatch):
    assert compare(range(first, first + 50), tmp_path, monkeypatch, ListWriter) >= 40
