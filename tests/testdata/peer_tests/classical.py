"""The `ai.onnx.ml` domain."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy as np
import onnx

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


def branches() -> Iterator[PeerTest]:
    """Each test of a feature, on values that are often missing or equal to the threshold."""

    def x(n: int) -> Array:
        return RANDOM.choice(np.array([np.nan, -1, -0.0, 0, 1, 2], np.float32), (n, 4))

    regressor = "ai.onnx.ml.TreeEnsembleRegressor"
    for mode in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ"):
        settings: dict[str, Any] = forest("target", 2, -1) | {
            "nodes_modes": [f"BRANCH_{mode}", "LEAF", f"BRANCH_{mode}", "LEAF", "LEAF"] * 3,
            "nodes_values": [0.0, 0.0, 1.0, 0.0, 0.0] * 3,
            "nodes_missing_value_tracks_true": [1] * 7 + [0] * 8,
        }
        yield node(mode.lower(), regressor, x, n_targets=2, **settings)
    # skl2onnx writes this for `decision_leaf`.
    repeated: dict[str, Any] = forest("target", 3, -1) | {"target_ids": [0] * 27}
    yield node("repeated_votes", regressor, x, n_targets=1, **repeated)

    # One threshold is the nearest f32 to the other.
    def near(n: int) -> Array:
        return RANDOM.choice([0.1, float(np.float32(0.1))], (n, 4))

    doubles = forest("target", 1, -1)
    del doubles["nodes_values"]
    doubles["nodes_values_as_tensor"] = onnx.numpy_helper.from_array(np.full(15, 0.1))
    yield node("doubles", regressor, near, n_targets=1, **doubles)


def probits() -> Iterator[PeerTest]:
    def x(n: int) -> Array:
        return floats(n, 4)

    def shares(n: int) -> Array:
        return RANDOM.choice(np.array([0, 1e-3, 0.2, 0.5, 0.9, 1], np.float32), (n, 2))

    ml, identity = "ai.onnx.ml.", [1.0, 0.0, 0.0, 1.0]
    probit: dict[str, Any] = {"post_transform": "PROBIT"}
    linear: dict[str, Any] = probit | {"coefficients": identity, "intercepts": [0.0, 0.0]}
    yield node("probit", ml + "LinearRegressor", shares, targets=2, **linear)
    linear |= {"classlabels_ints": [4, 5]}
    yield node("probit", ml + "LinearClassifier", shares, outputs="y,z", **linear)
    # onnxruntime's own rounding is this large near a probability of one half.
    probit |= {"atol": 5e-4}
    trees = probit | forest("target", 1, 0)
    yield node("probit", ml + "TreeEnsembleRegressor", x, n_targets=1, **trees)
    trees = probit | forest("class", 3, 0) | {"classlabels_int64s": [4, 5, 6]}
    yield node("probit", ml + "TreeEnsembleClassifier", x, outputs="y,z", **trees)


def maps() -> Iterator[PeerTest]:
    def case(name: str, ports: str, call: str, make: Callable[[int], Any]) -> PeerTest:
        header = '<ir_version: 10, opset_import: ["" : 18, "ai.onnx.ml" : 1]> main '
        model = onnx.parser.parse_model(f"{header}{ports} {{ y = ai.onnx.ml.{call} (x) }}")
        return PeerTest(name, model, [make])

    def scores(n: int) -> Array:
        return floats(n, 3)

    def numbered(n: int) -> dict[int, float]:
        return {int(key): float(floats(1)[0] * 9) for key in RANDOM.permutation(2 * n)[:n]}

    def named(n: int) -> dict[str, float]:
        return {f"k{key}": value for key, value in numbered(n).items()}

    for key, labels in (("int64", "[7, -1, 3]"), ("string", '["b", "é", "a"]')):
        ports = f"(float[n, 3] x) => (seq(map({key}, float)) y)"
        yield case(f"zipmap_{key}", ports, f"ZipMap <classlabels_{key}s = {labels}>", scores)

    words = 'DictVectorizer <string_vocabulary = ["k3", "none", "k0", "k1", "k3", "k2"]>'
    yield case("dictvectorizer_words", "(map(string, float) x) => (float[1, 6] y)", words, named)
    ids = "DictVectorizer <int64_vocabulary = [3, 99, 0, 1, 4, 2]>"
    yield case("dictvectorizer_ids", "(map(int64, float) x) => (float[1, 6] y)", ids, numbered)

    for to, form in product(("float", "int64", "string"), ("DENSE", "SPARSE")):
        ports = f"(map(int64, float) x) => ({to}[1, m] y)"
        call = f'CastMap <cast_to = "TO_{to.upper()}", map_form = "{form}", max_map = 7>'
        yield case(f"castmap_to_{to}_{form.lower()}", ports, call, numbered)
