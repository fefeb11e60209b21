"""Strings in ONNX models, against ONNX Runtime. Its regular expressions are RE2's."""

import numpy as np
import pytest

import opserve
from opserve.base.regex.matching import Automaton
from tests.onnx.models import runtimes, written
from tests.onnx.nodes import check_all_ways, check_node, one_node

WORDS = np.array([["Köln", "", "a, b"], ["the", "THE", "Straße İΣΣ"]])
LINES = np.array(["ab1 é,,cd aab", "", " a  b c ", ",", "ab"])
PLAIN = {"locale": "C.UTF-8"}  # ONNX Runtime needs one that is installed
TOKENS = [{"tokenexp": x} for x in ("[a-zé]+|[a-z]+1", r"\b\w", "a*")] + [
    {"separators": [" ", ",+"]},
    {"separators": ["b*"]},
]
GRAMS = {
    "pool_strings": ["the", "Köln", "the", "THE", "Köln", "a, b"],
    "ngram_counts": [0, 2],
    "ngram_indexes": [3, 0, 1, 2],
}
GRAMS |= {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 1, "weights": [1.0, 1.0, 1.0, 1.0]}


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("StringConcat", [WORDS, WORDS[:, :1]], {}),
        ("Equal", [WORDS, WORDS[:, :1]], {}),
        ("Identity", [WORDS], {}),
        ("Flatten", [WORDS[..., None]], {}),
        ("Concat", [WORDS, WORDS[:, :1], WORDS], {"axis": 1}),
        ("Where", [WORDS > "b", WORDS, WORDS[:, :1]], {}),
        ("Cast", [WORDS], {"to": 8}),
        *(
            ("Cast", [x], {"to": 8})
            for x in (np.float32([1, 1 / 3, 1e10, np.nan, -np.inf, -0.0]), [-7, 2**62], [True])
        ),
        ("Cast", [[" 1.7", "1e2", "-INF", "NaN"]], {"to": 1}),
        *(("Cast", [[" 1.7", "-300", "+0"]], {"to": to}) for to in (3, 7, 9)),
        ("CastLike", [[1, 2], ["a", "b"]], {}),
        *(("TfIdfVectorizer", [WORDS], GRAMS | {"mode": mode}) for mode in ("TF", "TFIDF")),
        *(
            ("StringNormalizer", [WORDS.ravel()], PLAIN | {"case_change_action": x})
            for x in ("LOWER", "UPPER")
        ),
    ],
)
def test_row_by_row(tmp_path, op, inputs, attributes):
    check_node(tmp_path, op, inputs, **attributes)


@pytest.mark.parametrize(
    ("op", "x", "attributes"),
    [
        *(
            ("StringSplit", LINES, {"delimiter": x, "maxsplit": most})
            for x in (None, ",", "ab")
            for most in (None, 0, 1)
        ),
        ("StringSplit", WORDS, {}),
        *(
            ("StringNormalizer", x, PLAIN | {"stopwords": ["The", "THE", "KÖLN"], "is_case_sensitive": flag})
            for x in (WORDS.ravel(), WORDS[1:], WORDS[1:, :2])
            for flag in (0, 1)
        ),
        *(
            (
                "com.microsoft::Tokenizer",
                x,
                options | {"mark": mark, "mincharnum": 1 + mark, "pad_value": "#"},
            )
            for options in TOKENS
            for x, mark in ((LINES, 0), (LINES[None], 1))
        ),
        *(
            ("com.microsoft::Tokenizer", LINES, x | {"mark": 0, "mincharnum": 1, "pad_value": ""})
            for x in ({"tokenexp": "."}, {"separators": [""]})
        ),
    ],
)
def test_sizes_that_depend_on_the_text(tmp_path, op, x, attributes):
    check_node(tmp_path, op, [x], 1 + (op == "StringSplit"), by_row=False, rows=len(x), **attributes)


@pytest.mark.parametrize(
    "body",
    [
        "s = Constant<value_ints = [3, -1]>()  r = Reshape(x, s)  y = Transpose(r)",
        "i = Constant<value_int = -1>()  g = Gather<axis = 1>(x, i)  y = Flatten(g)",
        "a = Constant<value_ints = [0]>()  u = Unsqueeze(x, a)  y = Squeeze(u, a)",
        "b = Constant<value_ints = [1]>()  e = Constant<value_ints = [9]>()  y = Slice(x, b, e, b)",
        "y, z = Split<axis = 1, num_outputs = 2>(x)",
        "r = Constant<value_ints = [2, 1]>()  y = Tile(x, r)",
        'k = Constant<value_string = "the">()  s = Shape(x)  e = Expand(k, s)  y = StringConcat(x, e)',
        'k = Constant<value_strings = ["Köln", "THE", "?"]>()  same = Equal(x, k)  y = Where(same, x, k)',
        'k = Constant<value = string[1] {"a"}>()  twice = StringConcat(k, k)  y = StringConcat(twice, x)',
        'm = RegexFullMatch<pattern = "(?i)the|">(x)  i = Cast<to = 7>(m)  y = GatherElements(x, i)',
    ],
)
def test_text_passes_through(tmp_path, body):
    path = written(tmp_path, f"g (string[N, 3] x) => (string[A, B] y) {{ {body} }}", opset=20)
    model = check_all_ways(path, {"x": WORDS}, by_row=False)
    assert model.map({"x": np.stack([WORDS, WORDS[::-1]])})[1].tolist() == model(x=WORDS[::-1]).tolist()


SHORT = "a b ab aab abab A K k \u212a ſ s é É ٣ 7 42 _ - ] ^ . { a{,2} a{x} α \v \t \n 😀 \a ß ẞ İ i"
TEXTS = np.array(["", *SHORT.split(" "), " ", "a\n", "a\nb", "a b", "é b", "www.a.com"])
PATTERNS = r"""
    a|b|  (a|b)*  (?:ab)+?  a{2}b  a{1,}b?  (ab){0,2}  a{0}  a{,2}  a{x}  {  (a*)*  (|a)+b  .  .*  (?s).*
    (?s:a.)b  a$  a$\n  (?m)a$\n^b  \Aa\z  ^*a  .\b.*  .\B.  \d+  \D  \s  \S  \w+  \W  [\d_]+  [^\W]  [^a]
    []a]  [^]a]  [a-]  [-a]  [a\]^]  [.-7]  [[:alpha:]]+  [[:^alpha:]]  [[:space:][:punct:]]  \pL  \p{Lu}
    \PL  \p{^Ll}  \p{Nd}  \p{Any}  [\p{So}a]  (?i)k  (?i)[r-t]  (?i)é  (?i)ß  (?i)i  (?i)[^k]  (?i)\W
    a(?i)B  (?i:A)b  (?i)A(?-i)B  ((?i)A)B  a(?i)x|B  (?U)a+b  (?P<x>a)b  (?<x>a)b  \x61  \x{1F600}  \141
    \a  \v  \.  \-  \Qa{\Ex}  \Q.  \Qab\E*  www\.[\w.-]+\.\bcom\b  a**  a+*  a++  *a  (  )  [a  [b-a]
    a{2,1}  a{1001}  \1  (a)\1  (?=a)a  (?!b)a  (?<=a)  (?>a)  (?#a)  (?x)a  \Z  \e  \u0061  \xZ
    \x{110000}  [[:nope:]]  \p{Nope}  [\b]  \8
"""


def test_regular_expressions_are_read_as_re2_reads_them(tmp_path):
    def outcome(run):
        try:
            return run().tolist()
        except Exception as error:
            assert isinstance(error, opserve.MissingOp) or "regex" in str(error)
            return "refused"

    differ = []
    for pattern in PATTERNS.split():
        path = one_node(tmp_path, "RegexFullMatch", [TEXTS], pattern=pattern)
        ours = outcome(lambda path=path: opserve.compile(opserve.load(path))(x0=TEXTS))
        differ += [pattern] * (ours != outcome(lambda path=path: runtimes(path, {"x0": TEXTS})[0]))
    assert not differ


@pytest.mark.parametrize(
    "pattern", [r"\p{Greek}", r"\C", "((a{999}){999}){999}", "(((){999}){999}){999}", "(" * 500 + ")" * 500]
)
def test_patterns_that_we_refuse(pattern):
    with pytest.raises(opserve.InvalidInput, match="the pattern"):
        Automaton(pattern)


def test_no_pattern_backtracks():
    """With backtracking, this would take 2 ** 10,000 steps."""
    assert Automaton("(a|a?)+(a*)*b").longest("a" * 10_000, 0) is None


@pytest.mark.parametrize(
    ("op", "x", "attributes", "problem"),
    [
        ("Cast", ["seven"], {"to": 7}, "'seven' is not a number"),
        ("StringNormalizer", ["I"], {"locale": "tr_TR"}, "the locale tr_TR"),
        ("StringNormalizer", WORDS, {}, "number of rows"),
        ("StringSplit", [1.0], {}, "takes text"),
    ],
)
def test_refusals(tmp_path, op, x, attributes, problem):
    path = one_node(tmp_path, op, [np.asarray(x)], **attributes)
    with pytest.raises(opserve.OpserveError, match=problem):
        opserve.compile(opserve.load(path))(x0=np.asarray(x))
