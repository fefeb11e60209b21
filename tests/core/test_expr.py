import contextlib

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import opserve
from opserve.expr import FloatImm, IntImm, PrimExpr, Var, parse
from opserve.expr.algebra import substitute
from opserve.operators.solver import Solver

forms = st.sampled_from(
    ["({} + {})", "({} - {})", "({} * {})", "({} // {})", "({} % {})", "min({}, {})", "max({}, -{})"]
)
texts = st.recursive(
    st.sampled_from("abc") | st.integers(-9, 9).map("({})".format),
    lambda parts: st.builds(str.format, forms, parts, parts),
    max_leaves=10,
)


def numbers(low):
    return st.fixed_dictionaries(dict.fromkeys("abc", st.integers(low, 20)))


def python_value(text, names):
    try:
        return eval(text, {}, names)
    except ZeroDivisionError:
        assume(False)


@settings(max_examples=600)
@given(texts, numbers(-20))
def test_simplifying_printing_and_parsing_keep_the_value(text, names):
    expected, simplified = python_value(text, names), parse(text)
    assert eval(str(simplified), {}, names) == expected
    assert substitute(simplified, names) == expected
    assert parse(str(simplified)) == simplified


@settings(max_examples=300)
@given(texts, st.sampled_from([">=", ">", "<", "<=", "=="]), texts, numbers(0))
def test_constraints_hold_exactly_where_their_condition_does(left, sign, right, names):
    expected, solver = python_value(f"{left} {sign} {right}", names), Solver()
    possible = solver.assume(parse(f"{left} {sign} {right}"))
    assert (possible and all(python_value(text, names) for text in solver.constraints)) == expected


@pytest.mark.parametrize(
    ("text", "simple"),
    [
        ("((H + 6 - 7) // 2 + 1 + 2 - 3) // 2 + 1", "(H + 3) // 4"),
        ("N * C * H // (C * H)", "N"),
        ("(2 * N + 2) * (H + 1) // (H + 1)", "2 * N + 2"),
        ("(4 * N + 6) % 4", "2"),
        ("min(N + 1, N) - N", "0"),
        ("3 - N + M", "M - N + 3"),
    ],
)
def test_results_are_readable(text, simple):
    assert str(parse(text)) == simple


def test_the_largest_floats_stay_finite():
    assert [float(parse(text)) for text in ("1.5e308", "1e309")] == [1.5e308, float("inf")]


def test_pythons_operators_build_expressions():
    assert (2 * Var("N") + 1) // 2 == Var("N")
    assert isinstance(Var("N") - Var("N"), IntImm) and isinstance(parse("1.5"), FloatImm)
    assert isinstance(Var("N") + 1, PrimExpr) and (Var("N") + 1).dtype == "int64"
    with pytest.raises(opserve.InvalidInput, match="depends on its names"):
        bool(Var("N") > 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("N +* 2", "position 4"),
        ("  N.real", "position 3"),
        ("f(N)", "no function named 'f'"),
        ("N ^ 2", r"\*\*"),
        ("N // 0", "zero"),
    ],
)
def test_an_error_says_where(text, message):
    with pytest.raises(opserve.InvalidInput, match=message):
        parse(text)


@pytest.mark.parametrize(
    "text",
    [
        "N+" * 3000 + "1",
        "(" * 500 + "N" + ")" * 500,
        "-" * 4000 + "N",
        "*".join(f"(a{i} + b{i})" for i in range(40)),
        "9" * 30,
    ],
)
def test_length_depth_and_growth_are_bounded(text):
    with pytest.raises(opserve.TooLarge):
        parse(text)


@settings(max_examples=500)
@given(st.text("xN1e.+-*/%(),<=>! minax'\\\n\0é[]:", max_size=20) | st.text(max_size=10))
def test_any_text_parses_back_or_is_refused(text):
    with contextlib.suppress(opserve.InvalidInput, opserve.TooLarge):
        assert isinstance(parse(str(parse(text))), PrimExpr)
