"""The operators on strings."""

from typing import Literal

from opserve.base.arrays import STRING
from opserve.base.errors import InvalidInput, MissingOp
from opserve.base.regex.matching import compiled
from opserve.base.tables import Table
from opserve.dialects.onnx.operators.operator import onnx_op, unsupported
from opserve.operators.kwargs import Positive
from opserve.operators.shapes import require, require_rank, same
from opserve.primitives.text import case_text
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import apply
from opserve.tracing.symbolic import numpy as np

_WITH_CASES_OF_THEIR_OWN = ("tr", "az")  # the languages with a dotless i


@onnx_op("StringConcat", takes_text=True, own_dtype=True)
def string_concat(x: Tensor, y: Tensor) -> Tensor:
    return apply("np::add_text", x, y)


@onnx_op("StringSplit", takes_text=True, own_dtype=True)
def string_split(x: Tensor, *, delimiter: str = "", maxsplit: int = -1) -> Tensor:
    return apply("np::split_text", x, delimiter=delimiter, most=maxsplit)


def _require_readable(*patterns: str) -> None:
    try:
        for pattern in patterns:
            compiled(pattern)
    except InvalidInput as error:  # the caller's input isn't to blame
        raise MissingOp(str(error)) from None


@onnx_op("RegexFullMatch", takes_text=True, own_dtype=True)
def regex_full_match(x: Tensor, *, pattern: str) -> Tensor:
    _require_readable(pattern)
    return apply("np::match_text", x, pattern=pattern)


@onnx_op("StringNormalizer", takes_text=True, own_dtype=True)
def string_normalizer(
    x: Tensor,
    *,
    case_change_action: Literal["LOWER", "UPPER", "NONE"] = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Table | None = None,
) -> Tensor:
    require_rank(x.shape, "the input", 1, 2)
    same(x.shape[0] if x.ndim == 2 else 1, 1, "the number of rows and 1")
    if locale.startswith(_WITH_CASES_OF_THEIR_OWN):
        unsupported(f"the locale {locale}")
    if stopwords:
        words, keys = x, stopwords
        if not is_case_sensitive:
            words, keys = case_text(x, case="lower"), Table(case_text(keys.array, case="lower"))
        is_kept = apply("np::find_text", words, keys=keys).ravel() == len(keys)
        # If no word is left, an empty string is.
        kept = np.flatnonzero(np.concatenate([is_kept, ~is_kept.any()[None]]))
        empty = apply("np::text", items=Table(np.array([""], STRING)))
        x = apply("np::take_text", kept[None] if x.ndim == 2 else kept, x, empty)
    return x if case_change_action == "NONE" else case_text(x, case=case_change_action.lower())


@onnx_op("com.microsoft::Tokenizer", takes_text=True, own_dtype=True)
def tokenizer(
    x: Tensor,
    *,
    mark: int,
    mincharnum: Positive,
    pad_value: str,
    separators: Table | None = None,
    tokenexp: str | None = None,
) -> Tensor:
    """With it, scikit-learn's vectorizers of text are exported."""
    require_rank(x.shape, "the input", 1, 2)
    patterns = tuple(separators.array.tolist()) if separators else ()
    require((tokenexp is None) == bool(patterns), "it needs either tokenexp or separators")
    _require_readable(tokenexp or "", *patterns)
    token = "(?s)." if tokenexp == "." or patterns == ("",) else tokenexp
    options = {"shortest": mincharnum, "marks": ("\x02", "\x03") if mark else (), "padding": pad_value}
    return apply("np::tokenize_text", x, token=token, separators=patterns, **options)
