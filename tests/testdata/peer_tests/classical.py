"""The `ai.onnx.ml` domain."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from testdata.data_sets import Array
from testdata.peer_tests.building import RANDOM, PeerTest, codes, floats, node


def forest(prefix: str, targets: int, lowest: float) -> dict[str, Any]:
    """Three trees, in each of which the root leads to a leaf and another branch."""
    leaves = list(product(range(3), (1, 3, 4), range(targets)))
    return {
        "nodes_treeids": [tree for tree in range(3) for _ in range(5)],
        "nodes_nodeids": [0, 1, 2, 3, 4] * 3,
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "BRANCH_GT", "LEAF", "LEAF"] * 3,
        "nodes_featureids": codes(np.int64, 0, 4, 15).tolist(),
        "nodes_values": (floats(15) / 2).tolist(),
        "nodes_truenodeids": [1, 0, 3, 0, 0] * 3,
        "nodes_falsenodeids": [2, 0, 4, 0, 0] * 3,
        f"{prefix}_treeids": [leaf[0] for leaf in leaves],
        f"{prefix}_nodeids": [leaf[1] for leaf in leaves],
        f"{prefix}_ids": [leaf[2] for leaf in leaves],
        f"{prefix}_weights": RANDOM.uniform(lowest, 1 / 3, len(leaves)).tolist(),
    }


def classical() -> Iterator[PeerTest]:
    def x(n: int) -> Array:
        return floats(n, 4)

    def whole(n: int) -> Array:
        return codes(np.int64, 0, 4, n, 1)

    def listed(count: int) -> list[float]:
        return [float(value) for value in floats(count)]

    ml, names = "ai.onnx.ml.", ["a", "b", "c"]
    yield node("columns", ml + "Scaler", x, offset=listed(4), scale=listed(4))
    yield node("rows", ml + "Normalizer", x, norm="L1")
    yield node("zeros", ml + "Imputer", whole, imputed_value_int64s=[9], replaced_value_int64=2)
    yield node("numbers", ml + "OneHotEncoder", whole, cats_int64s=[3, 0, 1])
    yield node(
        "to_text",
        ml + "CategoryMapper",
        whole,
        outputs="text",
        cats_int64s=[3, 0, 1],
        cats_strings=names,
    )
    yield node(
        "targets",
        ml + "LinearRegressor",
        x,
        coefficients=listed(8),
        intercepts=listed(2),
        targets=2,
    )
    yield node(
        "named",
        ml + "LinearClassifier",
        x,
        outputs="text,z",
        coefficients=listed(12),
        intercepts=listed(3),
        classlabels_strings=names,
        post_transform="SOFTMAX",
    )
    for aggregate in ("SUM", "AVERAGE", "MAX"):
        yield node(
            aggregate.lower(),
            ml + "TreeEnsembleRegressor",
            x,
            n_targets=2,
            aggregate_function=aggregate,
            base_values=listed(2),
            **forest("target", 2, -1),
        )
    trees, labels = ml + "TreeEnsembleClassifier", "classlabels_int64s"
    classifiers: dict[str, dict[str, Any]] = {
        "three_classes": {labels: [4, 5, 6], **forest("class", 3, 0)},
        "one_probability": {labels: [0, 1], **forest("class", 1, 0)},
        "one_margin": {
            labels: [0, 1],
            "post_transform": "LOGISTIC",
            "base_values": [0.2],
            **forest("class", 1, -0.4),
        },
    }
    for name, settings in classifiers.items():
        yield node(name, trees, x, outputs="y,z", **settings)


def support_vectors() -> Iterator[PeerTest]:
    def x(n: int) -> Array:
        return floats(n, 4)

    def machine(kernel: str, vectors: int, rivals: int, pairs: int) -> dict[str, Any]:
        return {
            "kernel_type": kernel,
            "kernel_params": [0.4, 0.3, 3.0],
            "support_vectors": floats(4 * vectors).tolist(),
            "coefficients": floats(rivals * vectors).tolist(),
            "rho": (floats(pairs) / 4).tolist(),
        }

    regressor, classifier = "ai.onnx.ml.SVMRegressor", "ai.onnx.ml.SVMClassifier"
    for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID"):
        yield node(kernel.lower(), regressor, x, n_supports=5, **machine(kernel, 5, 1, 1))
    yield node("novelty", regressor, x, n_supports=5, one_class=1, **machine("RBF", 5, 1, 1))
    plain: dict[str, Any] = {"coefficients": floats(4).tolist(), "rho": [0.2]}
    yield node("without_vectors", regressor, x, kernel_params=[0.0] * 3, **plain)
    for classes in (2, 4):
        counts, pairs = [2, 3, 1, 2][:classes], classes * (classes - 1) // 2
        settings = machine("RBF", sum(counts), classes - 1, pairs)
        settings |= {"vectors_per_class": counts, "classlabels_ints": [7, 5, 9, 3][:classes]}
        yield node(f"{classes}_classes", classifier, x, outputs="y,z", **settings)
        settings |= {"prob_a": (floats(pairs) - 3).tolist(), "prob_b": floats(pairs).tolist()}
        yield node(f"{classes}_probabilities", classifier, x, outputs="y,z", **settings)
    yield node("resized", "ai.onnx.ml.FeatureVectorizer", x, x, inputdimensions=[3, 6])
