"""Strings, look-up tables and trees beside onnxruntime, at one size and at ten times the work."""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from benchmarks.harness import two_sizes
from benchmarks.harness.two_sizes import Problem, node
from testdata.data_sets import Array

RANDOM = np.random.default_rng(0)


def words(numbers: Array) -> Array:
    return np.array(np.strings.add("w", numbers.astype(str)), object)


def label_ids(scale: int) -> Problem:
    keys = RANDOM.choice(2**40, 50_000 * scale, replace=False)
    values = list(range(len(keys)))
    encoder = node("ai.onnx.ml.LabelEncoder", "x", "y", keys_int64s=keys, values_int64s=values)
    return Problem([encoder], {"x": RANDOM.choice(keys, 10_000 * scale)})


def label_words(scale: int) -> Problem:
    keys = words(np.arange(50_000 * scale))
    values = list(range(len(keys)))
    encoder = node("ai.onnx.ml.LabelEncoder", "x", "y", keys_strings=keys, values_int64s=values)
    return Problem([encoder], {"x": RANDOM.choice(keys, 10_000 * scale)})


def ngram_counter(source: str, pool: str, spell: Callable[[Array], Array]) -> onnx.NodeProto:
    """20,000 tokens, and as many pairs of the commonest."""
    pairs = np.divmod(RANDOM.choice(200**2, 20_000, replace=False), 200)
    tokens = np.concatenate([np.arange(20_000), np.stack(pairs, 1).ravel()])
    return node(
        "TfIdfVectorizer",
        source,
        "y",
        mode="TFIDF",
        min_gram_length=1,
        max_gram_length=2,
        max_skip_count=0,
        ngram_counts=[0, 20_000],
        ngram_indexes=range(40_000),
        weights=RANDOM.uniform(1, 2, 40_000),
        **{pool: spell(tokens)},
    )


def tokens(texts: int, length: int) -> Array:
    return np.asarray(RANDOM.zipf(1.2, (texts, length)) % 30_000, np.int64)


def tf_idf(scale: int) -> Problem:
    return Problem([ngram_counter("x", "pool_int64s", np.asarray)], {"x": tokens(32 * scale, 300)})


def text_pipeline(scale: int) -> Problem:
    settings = {"mark": 0, "mincharnum": 1, "pad_value": "#", "tokenexp": "[a-zA-Z0-9_]+"}
    nodes = [
        node("StringNormalizer", "x", "lower", case_change_action="LOWER", locale="C"),
        node("com.microsoft.Tokenizer", "lower", "tokens", **settings),
        ngram_counter("tokens", "pool_strings", words),
    ]
    texts = [" ".join(text).upper() for text in words(tokens(110 * scale, 230))]
    return Problem(nodes, {"x": np.array(texts, object)})


def unique_rows(scale: int) -> Problem:
    rows = RANDOM.random((12 * scale, 3072), np.float32)
    return Problem([node("Unique", "x", "y i j c", axis=0)], {"x": RANDOM.choice(rows, 16 * scale)})


def forest(prefix: str, trees: int, depth: int, features: int, targets: int) -> dict[str, Any]:
    """Full trees over features in [0, 1), each of which adds to one target."""
    size, branches = 2 ** (depth + 1) - 1, 2**depth - 1
    tree, place = np.divmod(np.arange(trees * size), size)
    is_leaf = place >= branches
    return {
        "nodes_treeids": tree,
        "nodes_nodeids": place,
        "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LEQ").tolist(),
        "nodes_featureids": RANDOM.integers(0, features, len(place)),
        "nodes_values": RANDOM.random(len(place)),
        "nodes_truenodeids": np.where(is_leaf, 0, 2 * place + 1),
        "nodes_falsenodeids": np.where(is_leaf, 0, 2 * place + 2),
        f"{prefix}_treeids": tree[is_leaf],
        f"{prefix}_nodeids": place[is_leaf],
        f"{prefix}_ids": tree[is_leaf] % targets,
        f"{prefix}_weights": RANDOM.random(is_leaf.sum()) / trees,
    }


def categories(scale: int) -> Problem:
    known = words(np.arange(10))
    trees = forest("target", 300, 6, 40, 1)
    nodes = [
        *(node("ai.onnx.ml.OneHotEncoder", x, f"{x}_hot", cats_strings=known) for x in "abcd"),
        node("Concat", "a_hot b_hot c_hot d_hot", "hot", axis=2),
        node("Flatten", "hot", "features"),
        node("ai.onnx.ml.TreeEnsembleRegressor", "features", "y", n_targets=1, **trees),
    ]
    return Problem(nodes, {x: RANDOM.choice(known, (scale, 1)) for x in "abcd"})


def boosted_classes(rows: int) -> Problem:
    trees = forest("class", 2600, 4, 16, 26)
    # Such weights sum exactly in any order, so that both engines choose the same labels.
    trees["class_weights"] = RANDOM.integers(-256, 256, len(trees["class_ids"])) / 1024
    settings = {"classlabels_int64s": range(26), "post_transform": "SOFTMAX", **trees}
    classifier = node("ai.onnx.ml.TreeEnsembleClassifier", "x", "label scores", **settings)
    return Problem([classifier], {"x": RANDOM.random((rows, 16), np.float32)})


def trees_batch(scale: int) -> Problem:
    return boosted_classes(2000 * scale)


def trees_row(scale: int) -> Problem:
    return boosted_classes(scale)


def deep_trees(scale: int) -> Problem:
    trees = forest("target", 100, 10, 16, 1)
    regressor = node("ai.onnx.ml.TreeEnsembleRegressor", "x", "y", n_targets=1, **trees)
    return Problem([regressor], {"x": RANDOM.random((2000 * scale, 16), np.float32)})


def uneven_regions(scale: int) -> Problem:
    starts = RANDOM.uniform(0, 48, (50 * scale, 2))
    boxes = np.hstack([starts, starts + RANDOM.uniform(0, 16, starts.shape)]).astype(np.float32)
    boxes[0] = [0, 0, 64, 64]
    align = node("RoiAlign", "x boxes images", "y", output_height=7, output_width=7)
    x = RANDOM.random((1, 64, 64, 64), np.float32)
    return Problem([align], {"x": x, "boxes": boxes, "images": np.zeros(len(boxes), np.int64)})


PROBLEMS: dict[Callable[[int], Problem], str] = {
    label_ids: "`LabelEncoder`, 10,000 ids and 50,000 keys",
    label_words: "the same with strings",
    tf_idf: "`TfIdfVectorizer`, 32 texts of 300 tokens, 40,000 n-grams",
    text_pipeline: "110 texts of 1 KB: lower case, `Tokenizer`, `TfIdfVectorizer`",
    unique_rows: "`Unique` along axis 0 of 16×3,072",  # noqa: RUF001
    categories: "one row of 4 string categories through 300 trees",
    trees_batch: "2,600 trees of depth 4 and 26 classes, 2,000 rows",
    trees_row: "the same, one row",
    deep_trees: "100 trees of depth 10, 2,000 rows",
    uneven_regions: "`RoiAlign` with `sampling_ratio=0`, 50 boxes, one as large as the picture",
}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="cargo xtask bench host_kernels", description=__doc__)
    titles = {make.__name__: title for make, title in PROBLEMS.items()}
    two_sizes.run(parser, {make.__name__: make for make in PROBLEMS}, titles, seconds=0.3)
