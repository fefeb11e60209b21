"""Loops that are written with generators, iterators and lists are compiled as loops too."""

import itertools
import math

import numpy as np
import pytest

import opserve
from opserve.composites.traced import why_by_value
from tests.tracing.compare import assert_gradients, assert_same, traced
from tests.tracing.test_native_loops import compiled, random


def branching(x):
    return sum(math.exp(-v) if v > 1 else v for v in x)


def with_a_start(x):
    return sum([a * b for a, b in zip(x, x[2:], strict=False)], 0.5)


def two_clauses(x):
    return sum(x[i] * x[j] for i in range(100) for j in range(i) if x[j] > 1)


def nested(x):
    return np.array([max(x[k] - x[i] for k in range(i + 1)) for i in range(200)])


def count(x):
    return sum(1 for v in x if v > 1) * x[0]


def truths(x):
    return sum(x > 1)


def rows(x):
    return sum(row * 2 for row in x.reshape(-1, 2))


def of_an_array(x):
    return sum(x) + max(x) - min(x[1:])


def pythons_floats(x):
    return min(math.cos(v) for v in x) * x[:2]


def mapped(x):
    return np.array(list(map(math.sqrt, x)))


def exact(x):
    return math.fsum(v * v for v in x)


def neighbours(x):
    return sum(abs(a - b) for a, b in itertools.pairwise(x))


def grid(x):
    square, out = x.reshape(-1, 50), np.zeros((len(x) // 50, 50), x.dtype)
    for i, j in itertools.product(range(1, len(square)), range(50)):
        out[i, j] = square[i - 1, j] * j
    for i, j in np.ndindex(out.shape):
        out[i, j] += square[i, 49 - j]
    for (i, j), v in np.ndenumerate(square):
        out[i, j] *= v
    return out


def screened(x):
    return sum(row[0] for row in x.reshape(-1, 2) if all(row > 0.7) or any(row > 1.4))


def vectorized(x):
    return np.vectorize(lambda v: v * v if v > 1 else math.sin(v))(x)


def by_rows(x):
    return np.apply_along_axis(lambda row: row / row.sum(), 0, x.reshape(2, 50, -1))


def filled(x):
    path = [0] * len(x)
    for t in range(1, len(x)):
        path[t] += 0.5 * path[t - 1] + float(x[t])
    return np.array(path) + sum(path) / len(x) + path[-1]


def tallied(x):
    counts = [0] * 50
    for v in x:
        counts[int(v * 50) - 75] += 1
    return np.array(counts)


def seasonal(x):
    rates, season, total = (0.1, 0.5, 0.2), [x[0], 0.0, x[2], x[3]], 0.0
    for t, v in enumerate(x):
        season[t % 4] += rates[t % 3] * (v - season[t % 4])
        total += season[-1 - t % 2] / 1000
    return total


def too_few(x):
    kept = []
    for v in x:
        if v > 1.2:
            kept.append(v)
    if not kept or len(kept) < 3 or len(kept) == 7:
        return x[0]
    return sum(kept) / len(kept)


def none_above(x):
    total = 0.0
    for v in x[:300]:
        above = x[:50][x[:50] > v + 0.25]
        if above.size == 0 or len(above) != above.shape[0]:
            continue
        total += above.mean() / 300
    return total


def lagged(x):
    path = [x[0], x[1], x[2]]
    for v in x:
        path.append(0.5 * path[-1] - 0.2 * path[-3] + v)
        if v > 1.4:
            path.append(path[-2] / 2)
    return np.array(path)[:500]


def smoothed(x):
    level, trend = [x[0]], [0.0 * x[0]]
    for t in range(len(x) - 1):
        level.append(0.3 * x[t + 1] + 0.7 * (level[t] + trend[t]))
        trend.append(0.1 * (level[t + 1] - level[t]) + 0.9 * trend[t])
    return np.array(level[1:])


def delayed(x):
    path = list(x[:40])
    for v in x[:3000]:
        path.append(0.5 * path[-40] + sum(path[-5:]) / 20 + v / len(path))
    return np.array([x[0]] + path[::-1] + path[:2])  # noqa: RUF005


def states(x):
    path, at = [x[:2]], 0
    while path[at][0] < 500:
        path.append(path[at] + x[at : at + 2])
        at += 1
    for k in range(len(path) - 2, -1, -1):
        path[k] = (path[k] + path[k + 1]) / 2
    return np.array(path)[:300]


def orthogonalized(x):
    basis = []
    for row in x[:2000].reshape(20, 100) - 1:
        for other in basis:
            row = row - (other @ row) * other
        basis.append(row / np.linalg.norm(row))
    return np.array(basis) + 2


def backwards(x):
    first, second, total = [], [], x[0]
    for v in x[:2000]:
        total = v + 0.5 * total
        first.insert(0, total)
        second.append(v)
    second.reverse()
    return np.array(first) * np.array(second) * isinstance(first, list)


def stacked(x):
    peaks, recent, total = [], [x[0]], x[0]
    for v in x:
        while peaks and peaks[-1] < v:
            total += peaks.pop() * v / 100
        peaks.append(v)
        recent.append(v)
        total = total * 0.9 + recent.pop(0)
    return total + sum(peaks)


def in_pairs(x):
    total = x[0]
    for i, j in itertools.combinations(range(len(x) // 100), 2):
        total = total * 0.99 + x[i] / x[2 * j]
    return total


def tuples(x):
    found = []
    for v in x:
        found.append((v, v * v))
    return np.array(found[3] + found[-20])


def appended(x):
    path = x[:3]
    for v in x:
        before = path[-2:]
        path = np.append(path, v + path[-3:].mean() / 2)[: len(path) + 1]
        path[-1] += before[0] / 4
    return path


def list_of_lists(x):
    rows = []
    for v in x[:200]:
        row = []
        for w in x[:100]:
            row.append(v * w)
        rows.append(row)
    return np.array(rows) + np.array([[v, 2 * v] for v in x]).mean()


SPELLINGS = [
    list_of_lists,
    smoothed,
    delayed,
    states,
    orthogonalized,
    backwards,
    stacked,
    in_pairs,
    tuples,
    appended,
    too_few,
    none_above,
    lagged,
    branching,
    with_a_start,
    two_clauses,
    nested,
    count,
    truths,
    rows,
    of_an_array,
    pythons_floats,
    mapped,
    exact,
    neighbours,
    grid,
    screened,
    vectorized,
    by_rows,
    filled,
    tallied,
    seasonal,
]


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("function", SPELLINGS)
def test_it_is_compiled(function, dtype):
    x = random(10_000).astype(dtype)
    graph = traced(function)
    assert why_by_value(graph.outputs[0].node.bind(), [x]) == ""
    model = opserve.compile(graph)
    got, want = model(x0=x), np.asarray(function(x))
    assert got.dtype == want.dtype
    np.testing.assert_allclose(got, want, rtol=100 * np.finfo(dtype).eps)
    if want.dtype.kind == "f" and dtype == "float64":
        assert_gradients(model, function, [x])


@pytest.mark.parametrize("place", [0, 1, -1])
@pytest.mark.parametrize("pick", [max, min])
def test_pythons_extremes_skip_nan_unless_it_is_first(pick, place):
    x = random(10_000)
    x[place] = np.nan
    np.testing.assert_array_equal(compiled(lambda x: pick(x))(x), pick(x))


def test_a_generator_with_no_items_is_pythons():
    def total(x):
        return sum(row for row in x.reshape(-1, 2) if row[0] > 9) + x[0]

    def largest(x):
        return max(v for v in x if v > 9)

    x = random(10_000)
    assert compiled(total)(x).shape == ()
    with pytest.raises(opserve.OpserveError, match="empty"):
        compiled(largest)(x)


def test_the_users_own_sum_gets_its_generator():
    def first(x):
        def sum(terms):
            return next(terms)

        return sum(v for v in x) + max(x)

    x = random(10_000)
    assert compiled(first)(x) == pytest.approx(first(x))


def overwritten(x):
    x, total = x.copy(), 0.0
    for at, (a, b) in enumerate(itertools.pairwise(x)):
        x[at + 1] = 0
        total += a * b
    return total


def two_dtypes(x):
    def doubled(values):
        return np.array([2 * v for v in values])

    return (doubled(x) > 0) * doubled(x.astype("float32"))


def narrow_items(x):
    path, x = [0.0] * len(x), x.astype("float32")
    for t in range(1, len(x)):
        path[t] = path[t - 1] + x[t]
    return path[-1]


def own_product(x):
    def product(places):
        return places[:3] if isinstance(places, range) else []

    total = sum(x)
    for at in product(range(len(x))):
        total += x[at]
    return total


def lists_in_a_list(x):
    rows = []
    for v in x:
        rows.append([v, 2 * v])
    return np.array(rows[3] + rows[4])


def mixed_tuples(x):
    found = []
    for at, v in enumerate(x):
        found.append((at, v))
    return found[7][0]


def shared_item(x):
    path = [x[:2].copy()]
    for at in range(len(x) - 1):
        state = path[at]
        state += 1
        path.append(state / 2)
    return np.array(path)


def queued(x):
    queue = [2 * v for v in x]
    for v in queue:
        if v > 2.5:
            queue.append(v / 2)
            queue.append(v - 0.1)
    return np.array(queue)


def written_ahead(x):
    doubled = [2 * v for v in x]
    for at, v in enumerate(doubled):
        doubled[(at + 1) % len(x)] = v / 2 + x[at]
    return np.array(doubled)


def table_written_ahead(x):
    total = 0.0
    for v in x:
        weights = [1.0, 2.0, 3.0, 4.0, 5.0]
        for at, weight in enumerate(weights):
            weights[(at + 1) % 5] = weight * v
        total += weights[0]
    return total


def one_list_many_times(x):
    state, path = [0.0, 0.0], []
    for v in x:
        state[0] += v
        path.append(state)
    return np.array(path)


def changed_once_appended(x):
    rows = []
    for v in x:
        rows.append([v, v])
        rows[-1][0] = 2 * v
    return np.array(rows)


def filled_once_appended(x):
    rows = []
    for v in x[:300]:
        row = []
        rows.append(row)
        for w in x[:300]:
            row.append(v * w)
    return np.array(rows)


def zeros_once_appended(x):
    rows, last = [x[:2] * v for v in x], np.zeros(2)
    rows.append(last)
    last[0] = 1
    return np.array(rows)


def ragged(x):
    rows = [x[:2] * v for v in x]
    rows.append(x[:3])
    return np.concatenate(rows)


def asked_its_type(x):
    doubled = [2 * v for v in x]
    return x[0] * (type(doubled) is list) + hasattr(doubled, "shape")


def no_rows(x):
    return np.array([x[:2] * v for v in x if v > 9])


def no_places(x):
    return np.array([at for at, v in enumerate(x) if v > 9])


def buffers_by_identity(x):
    first, second, count = np.zeros(2), np.ones(2), 0
    current = first
    for _ in x:
        count += current is first
        current = second if current is first else first
    return count * x[0]


def added_to_an_array(x):
    doubled = [2 * v for v in x]
    doubled += x
    return doubled


@pytest.mark.parametrize(
    "function",
    [
        overwritten,
        two_dtypes,
        narrow_items,
        own_product,
        lists_in_a_list,
        mixed_tuples,
        shared_item,
        added_to_an_array,
        buffers_by_identity,
        one_list_many_times,
        changed_once_appended,
        filled_once_appended,
        zeros_once_appended,
        ragged,
        asked_its_type,
        no_rows,
        no_places,
        queued,
        written_ahead,
        table_written_ahead,
    ],
)
def test_what_an_array_would_get_wrong_is_still_pythons(function):
    x = random(10_000)
    assert_same([compiled(function)(x)], [np.asarray(function(x))])


@pytest.mark.parametrize(
    ("use", "problem"),
    [
        (lambda kept, at: kept[at], "list index out of range"),
        (lambda kept, _: kept.pop(), "pop from empty list"),
    ],
)
def test_a_list_that_runs_out_is_pythons_error(use, problem):
    def function(x):
        kept, total = [], 0.0
        for at, v in enumerate(x):
            if v < 2:
                kept.append(v)
            total += use(kept, at)
        return total

    x, model = random(10_000), compiled(function)
    assert model(x) == pytest.approx(x.sum())
    x[-1] = 2
    with pytest.raises(opserve.OpserveError, match=problem):
        model(x)


def test_an_index_past_a_list_is_pythons_error():
    def looked_up(x):
        table, total = [1.0, 2.0], 0.0
        for v in x:
            table[int(v)] += 1
            total += table[int(v)]
        return total

    x = random(10_000)
    x[-1] = 2
    with pytest.raises(opserve.OpserveError, match="list index out of range"):
        compiled(looked_up)(x)


@pytest.mark.parametrize("shape", [(), (2,), (2, 5)])
@pytest.mark.parametrize(
    "join",
    [
        np.stack,
        np.vstack,
        np.hstack,
        np.dstack,
        np.column_stack,
        lambda rows: np.stack(rows, -1),
        lambda rows: np.concatenate(np.atleast_2d(rows), -1),
        lambda rows: np.concatenate(np.atleast_2d(rows), None),
    ],
)
def test_a_grown_list_is_joined_in_one_step(join, shape):
    def joined(x):
        return join([2 * row for row in x])

    graph, x = traced(joined), random(10_000, *shape)
    assert why_by_value(graph.outputs[0].node.bind(), [x]) == ""
    assert_same([opserve.compile(graph)(x0=x)], [joined(x)])
