"""Every built-in operator, on every recorded sample of the table."""

from functools import cache

import pytest

from opserve.operators.registry import registry
from opserve.testing import check_op
from tests.operators import table
from tests.operators.packing import unpack

ROWS = table.load_rows()
every_row = pytest.mark.parametrize(
    "row", ROWS, ids=lambda row: f"{row.family}-{row.op}-{row.maker.__name__}"
)


@cache
def recordings(family):
    return unpack((table.RECORDED / f"{family}.msgpack").read_bytes())


@every_row
def test_gives_mxnets_answer_and_keeps_its_own_rules(row):
    for seed in range(row.recorded):
        sample = row.draw(seed)
        if sample.mxnet != "none":
            answer = recordings(row.family)[row.key(seed)]
            assert answer["fingerprint"] == table.fingerprint(sample), "the sample changed: run `make record`"
            table.assert_matches(row.op, sample, answer)
        options = {"is_train": sample.is_train, "finite_differences": sample.finite_differences}
        check_op(registry.builtins[row.op], *sample.inputs, **options, **sample.kwargs)


def test_every_builtin_has_samples_and_a_docstring():
    sampled = {registry.builtins[row.op].name for row in ROWS}
    assert {operator.name for operator in registry.builtins.values()} - sampled == {"Custom"}
    assert [name for name, operator in registry.builtins.items() if not operator.doc] == []
