"""Strings and look-up tables."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto

from testdata.data_sets import Array
from testdata.peer_tests.building import RANDOM, Fed, PeerTest, codes, ints, node, scalar, text

WORDS = ["", "a", "ab", "Ab", "b", "été", "ΟΔΟΣ", "Straße", "İ", "猫", "x y", "12", ","]

# Each takes the strings `x`, of the shape [n, 3].
GRAPHS = {
    "chosen_by_equality": """
        (string[N, 3] x) => (y, same) <string a = {"a"}, string[3] other = {"p", "", "é"}> {
            same = Equal(x, a)
            y = Where(same, other, x)
        }""",
    "carried_by_a_loop": """
        (string[N, 3] x) => (string[N, 3] y) <int64 trips = {11}, string dot = {"."}> {
            y = Loop(trips, "", x) <body = step (int64 i, bool c, a) => (d, b) {
                number = Cast<to = 8>(i)
                longer = StringConcat(a, number)
                b = StringConcat(dot, longer)
                d = Identity(c)
            }>
        }""",
    "scanned": """
        (string[N, 3] x) => (y, z) <string[3] start = {"", "a", "b"}> {
            y, z = Scan(start, x) <
                num_scan_inputs = 1,
                body = step (string[3] a, string[3] row) => (string[3] b, string[3] before) {
                    same = Equal(row, start)
                    b = Where(same, a, row)
                    before = Identity(a)
                }
            >
        }""",
    "split_in_a_loop": """
        (string[N, 3] x) => (int64[N, 3] y) <int64 trips = {12}, string comma = {","}> {
            shape = Shape(x)
            start = ConstantOfShape<value = int64[1] {0}>(shape)
            last, y = Loop(trips, "", x, start) <body = step (int64 i, bool c, a, s) => (d, b, t) {
                pieces, counts = StringSplit<delimiter = ",">(a)
                t = Add(s, counts)
                b = StringConcat(a, comma)
                d = Identity(c)
            }>
        }""",
    "in_a_branch_and_a_sequence": """
        (string[N, 3] x) => (string[M, 3] y) <int64 first = {0}, int64 many = {30}> {
            count = Size(x)
            is_few = Less(count, many)
            rows = SplitToSequence(x)
            y = If(is_few) <
                then_branch = one () => (string[1, 3] row) { row = SequenceAt(rows, first) },
                else_branch = all () => (string[K, 3] whole) {
                    more = SequenceInsert(rows, x, first)
                    whole = ConcatFromSequence<axis = 0>(more)
                }
            >
        }""",
}


def drawn(choices: list[Any], dtype: type, *shape: int) -> Array:
    return np.array(choices, dtype)[RANDOM.integers(0, len(choices), shape)]


def words(*shape: int) -> Array:
    return drawn(WORDS, object, *shape)


def matrix(n: int) -> Array:
    return words(n, 3)


def sentences(separators: list[str]) -> Fed:
    def sentence() -> str:
        count = int(RANDOM.integers(0, 6))
        return "".join(words(count) + drawn(separators, object, count))

    return lambda n: np.array([sentence() for _ in range(n)], object)


def movements() -> Iterator[PeerTest]:
    name = "strings"
    yield node(name, "Identity", matrix)
    yield node(name, "Reshape", matrix, ints(3, -1))
    yield node(name, "Transpose", matrix)
    yield node(name, "Concat", matrix, words(2, 3), lambda _: words(0, 3), matrix, axis=0)
    yield node(name, "Slice", matrix, ints(-1), ints(0), ints(0), ints(-2))
    yield node("no_strings", "Slice", matrix, ints(2), ints(2))
    yield node(name, "Split", matrix, ints(1, 2), outputs="y,z", axis=1)
    yield node(name, "Expand", matrix, ints(2, 1, 3))
    yield node(name, "Tile", matrix, ints(2, 2))
    yield node(name, "Gather", words(9), lambda n: codes(np.int64, -9, 9, n, 2))
    yield node(name, "GatherElements", matrix, lambda n: codes(np.int64, 0, 3, n, 2), axis=1)
    yield node(name, "GatherND", matrix, np.array([[1, 2], [-1, 0]]))
    yield node(name, "ScatterND", matrix, np.array([[1], [3]]), lambda _: words(2, 3))
    yield node(name, "Compress", matrix, lambda n: codes(np.bool_, 0, 2, n), axis=0)
    yield node(name, "ReverseSequence", matrix, ints(1, 5, 3))
    yield node(name, "OneHot", lambda n: codes(np.int64, 0, 3, n), scalar(3, np.int64), words(2))
    yield node(name, "StringConcat", matrix, lambda _: words(3))
    yield node(name, "ai.onnx.ml.ArrayFeatureExtractor", matrix, ints(2, 0), outputs="text")
    yield node(name, "Unique", matrix, outputs="y,i,j,c")
    yield node("string_rows", "Unique", lambda n: words(n, 1), outputs="y,i,j,c", axis=0, sorted=0)
    signed = [-1.5, -0.0, 0.0, 2.0]
    yield node("columns", "Unique", lambda n: drawn(signed, float, 2, n), outputs="y,i,j,c", axis=1)
    for title, graph in GRAPHS.items():
        yield text(f"strings_{title}", graph, matrix, opset=21)


def texts() -> Iterator[PeerTest]:
    reals = [0.1, -0.0, 1e-4, 1e-5, 99999999, 1e8, 1 / 3, 1e30, 100, np.nan, -np.inf]
    for dtype in (np.float32, np.float64):
        numbers = partial(np.resize, np.array(reals, dtype))
        yield node(f"{dtype.__name__}_to_text", "Cast", numbers, to=TensorProto.STRING)
    spelt = ["0", " 7", "+12", "-3", "2.75", "9007199254740993"]
    for kind, code in (("int64", TensorProto.INT64), ("float", TensorProto.FLOAT)):
        yield node(f"text_to_{kind}", "Cast", lambda n: drawn(spelt, object, n), to=code)

    spaced, listed = sentences([" ", "  "]), sentences([",", ",,", " ", ";"])
    yield node("words", "StringSplit", spaced, outputs="y,z", maxsplit=2)
    yield node("commas", "StringSplit", listed, outputs="y,z", delimiter=",")
    for case in ("LOWER", "UPPER"):
        settings: dict[str, Any] = {"case_change_action": case, "locale": "C.UTF-8"}
        yield node(case.lower(), "StringNormalizer", words, **settings)
        settings["stopwords"] = ["AB", "ÉTÉ"]
        yield node(f"{case.lower()}_stop_words", "StringNormalizer", words, **settings)
    patterns = {
        "ascii_classes": r"\w+|\S\s\D|[\d\W]",
        "unicode_classes": r"\p{Lu}\pL*|\p{Han}",
        "alternatives": r"(?i)a|ab|\Qx \Ey|[][:digit:]&&[]+|",
        "ranges_with_dashes": r"[+--]|[--9]+|[\--1]2|[Z^-b]",
    }
    for name, pattern in patterns.items():
        yield node(name, "RegexFullMatch", matrix, pattern=pattern)

    tokenizers: dict[str, dict[str, Any]] = {
        "longest_match": {"tokenexp": r"a|ab|\b\w\w+\b", "mark": 1},
        "long_tokens": {"tokenexp": r"\pL+", "mincharnum": 3},
        "separators": {"separators": [" ", ",|,,", "[;]"], "mincharnum": 2, "mark": 1},
        "characters": {"separators": [""]},
        "no_tokens": {"tokenexp": "z", "mark": 1},
    }
    usual: dict[str, Any] = {"mark": 0, "mincharnum": 1, "pad_value": "#"}
    for name, own in tokenizers.items():
        settings = usual | own
        yield node(name, "com.microsoft.Tokenizer", listed, outputs="text", **settings)
    settings = usual | {"tokenexp": "."}
    yield node("matrix", "com.microsoft.Tokenizer", matrix, outputs="text", **settings)
    yield node("no_texts", "com.microsoft.Tokenizer", lambda n: words(n, 0), **settings)

    hashing = "com.microsoft.MurmurHash3"
    yield node("strings", hashing, listed, seed=7, positive=0)
    yield node("integers", hashing, lambda n: codes(np.int64, -9, 9, n, 2), seed=-1)


def tables() -> Iterator[PeerTest]:
    known, encoder = WORDS[:7], "ai.onnx.ml.LabelEncoder"
    wide = [-(2**63), -1, 0, 5, 2**40, 2**63 - 1, 9]
    keys: dict[str, tuple[list[Any], Fed]] = {
        "strings": (known, matrix),
        "int64s": (wide, lambda n: drawn([*wide, 1], np.int64, n)),
        "floats": ([0.0, 0.5, 1, 2, 3, 4, np.inf], lambda n: drawn([-0.0, 0.5, 7], np.float32, n)),
    }
    for kind, (given, fed) in keys.items():
        for other, (values, _) in keys.items():
            settings: dict[str, Any] = {f"keys_{kind}": given, f"values_{other}": values}
            yield node(f"{kind}_to_{other}", encoder, fed, **settings)
    dense: dict[str, Any] = {"keys_int64s": [3, -2, 0], "values_strings": known[:3]}
    yield node("dense", encoder, lambda n: drawn([*wide, -2, 3], np.int64, n), **dense)
    settings = {"cats_strings": ["a", "é", "a"], "cats_int64s": [4, 5, 6], "default_int64": 9}
    yield node("from_text", "ai.onnx.ml.CategoryMapper", matrix, **settings)
    yield node("strings", "ai.onnx.ml.OneHotEncoder", matrix, cats_strings=[*known, "a"])

    pairs = ["a", "b", "b", "a", "", "猫"]
    for mode in ("TF", "IDF", "TFIDF"):
        yield node(
            f"strings_{mode.lower()}",
            "TfIdfVectorizer",
            lambda n: words(n, 2 * n),
            mode=mode,
            min_gram_length=1 if mode == "TF" else 2,
            max_gram_length=3,
            max_skip_count=3,
            pool_strings=[*known, *pairs, "a", "b", "ab"],
            ngram_counts=[0, 7, 13],
            ngram_indexes=list(range(10, -1, -1)),
            weights=RANDOM.uniform(1, 2, 11).tolist(),
        )
