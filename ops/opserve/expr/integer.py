"""The canonical form of integer expressions: a sum of products, with divisions reduced.

Every rewrite here holds for all integers, with Python's meaning of `//` and `%`.
"""

import math
from collections import Counter
from functools import lru_cache, reduce
from typing import TypeAlias

from opserve.base.errors import InvalidInput, TooLarge
from opserve.expr.nodes import INT, Apply, IntImm, PrimExpr

MAX_TERMS = 100

Product: TypeAlias = tuple[PrimExpr, ...]  # sorted factors; empty for the constant term
Terms: TypeAlias = dict[Product, int]  # each product with its coefficient


@lru_cache(maxsize=16384)
def terms(expr: PrimExpr) -> Terms:
    """The expression as a polynomial over its names, quotients, remainders, minima and maxima."""
    match expr:
        case IntImm(value=value):
            return {(): value} if value else {}
        case Apply(function="+" | "-" as sign, operands=(left, right)):
            return _sum(terms(left), terms(right), 1 if sign == "+" else -1)
        case Apply(function="neg", operands=(operand,)):
            return _sum({}, terms(operand), -1)
        case Apply(function="*", operands=(left, right)):
            return _product(terms(left), terms(right))
    return {(expr,): 1}


def _sum(left: Terms, right: Terms, scale: int = 1) -> Terms:
    total = dict(left)
    for product, coefficient in right.items():
        total[product] = total.get(product, 0) + scale * coefficient
    return {product: coefficient for product, coefficient in total.items() if coefficient}


def _product(left: Terms, right: Terms) -> Terms:
    if len(left) * len(right) > MAX_TERMS:
        raise TooLarge(f"an expression grew past {MAX_TERMS} terms")
    total: Terms = {}
    for factors, scale in left.items():
        scaled = {tuple(sorted(factors + others, key=str)): count for others, count in right.items()}
        total = _sum(total, scaled, scale)
    return total


def from_terms(polynomial: Terms) -> PrimExpr:
    """The one tree that spells a polynomial: what is added, what is subtracted, then the constant."""
    total: PrimExpr | None = None
    order = sorted(
        polynomial, key=lambda product: (not product, polynomial[product] < 0, -len(product), str(product))
    )
    for product in order:
        coefficient = polynomial[product]
        shown = coefficient if total is None else abs(coefficient)
        factors = product if abs(shown) == 1 and product else (IntImm(shown), *product)
        term = reduce(lambda left, right: Apply("*", (left, right), INT), factors)
        if total is None:
            total = Apply("neg", (term,), INT) if shown == -1 and product else term
        else:
            total = Apply("+" if coefficient > 0 else "-", (total, term), INT)
    return IntImm(0) if total is None else total


def _exact_quotient(dividend: Terms, divisor: Terms) -> Terms | None:
    """Polynomial long division, where it leaves nothing over."""

    def leading(polynomial: Terms) -> Product:
        return max(polynomial, key=lambda product: (len(product), [str(f) for f in reversed(product)]))

    head, quotient = leading(divisor), Terms()
    while dividend:
        top = leading(dividend)
        if Counter(head) - Counter(top) or dividend[top] % divisor[head] or len(quotient) > MAX_TERMS:
            return None
        step = {tuple((Counter(top) - Counter(head)).elements()): dividend[top] // divisor[head]}
        quotient, dividend = _sum(quotient, step), _sum(dividend, _product(step, divisor), -1)
    return quotient


def _split(polynomial: Terms, divisor: int) -> tuple[Terms, Terms]:
    """`(whole, rest)` such that polynomial == divisor * whole + rest."""
    whole = {
        product: coefficient // divisor
        for product, coefficient in polynomial.items()
        if coefficient % divisor == 0 or not product
    }
    return _sum({}, whole), _sum(polynomial, whole, -divisor)


def _divide_by_constant(dividend: Terms, divisor: int) -> Terms:
    whole, rest = _split(dividend, divisor)
    if not any(rest):
        return whole
    for product, coefficient in rest.items():
        match product:
            case (Apply(function="//", operands=(inner, IntImm(value=by))),) if coefficient == 1:
                # (a // m + b) // n == (a + m * b) // (m * n), which keeps a stack of strides flat.
                merged = _sum(terms(inner), _sum(rest, {product: -1}), by)
                return _sum(whole, _divide_by_constant(merged, by * divisor))
    common = math.gcd(divisor, *(coefficient for product, coefficient in rest.items() if product))
    if common > 1:
        reduced = {product: coefficient // common for product, coefficient in rest.items()}
        return _sum(whole, _divide_by_constant(reduced, divisor // common))
    return _sum(whole, {(Apply("//", (from_terms(rest), IntImm(divisor)), INT),): 1})


def _divide(function: str, left: PrimExpr, right: PrimExpr) -> PrimExpr:
    if right == 0:
        raise InvalidInput(f"{left} {function} 0 divides by zero")
    if isinstance(right, IntImm) and right.value < 0:
        flipped = _divide(function, -left, -right)
        return flipped if function == "//" else -flipped
    if isinstance(right, IntImm):
        if function == "//":
            return from_terms(_divide_by_constant(terms(left), right.value))
        rest = from_terms(_split(terms(left), right.value)[1])
        return rest if isinstance(rest, IntImm) else Apply("%", (rest, right), INT)
    quotient = _exact_quotient(terms(left), terms(right))
    if quotient is None:
        return Apply(function, (left, right), INT)
    return from_terms(quotient if function == "//" else {})


def _extreme(function: str, left: PrimExpr, right: PrimExpr) -> PrimExpr:
    difference = left - right
    if isinstance(difference, IntImm):
        return left if (difference.value < 0) == (function == "min") else right
    left, right = sorted((left, right), key=lambda part: (isinstance(part, IntImm), str(part)))
    shift = terms(left).get((), 0)
    match left - shift, right:
        case Apply(function=inner, operands=(part, IntImm() as bound)), IntImm() if inner == function:
            return _extreme(function, part + shift, _extreme(function, bound + shift, right))
    return Apply(function, (left, right), INT)


@lru_cache(maxsize=16384)
def simplify(function: str, *operands: PrimExpr) -> PrimExpr:
    """The canonical form of one of `+ - * // % neg min max` applied to canonical operands."""
    if function in ("//", "%"):
        return _divide(function, *operands)
    if function in ("min", "max"):
        return _extreme(function, *operands)
    return from_terms(terms(Apply(function, operands, INT)))
