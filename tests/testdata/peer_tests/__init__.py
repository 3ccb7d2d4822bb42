"""Small models for what ONNX's node tests leave out, whose expected outputs are onnxruntime's.

Those tests have fixed shapes and no constants. Here sizes are dynamic and met twice, settings are
initializers as in real files, and there are older opsets and the `com.microsoft` domain.
"""

from collections.abc import Iterator

from testdata.peer_tests import (
    classical,
    experts,
    generation,
    gpu_fusions,
    graphs,
    microsoft,
    optimised,
    standard,
    stateful,
    strings,
)
from testdata.peer_tests.building import PeerTest


def every_test() -> Iterator[PeerTest]:
    for group in (
        standard.resizes,
        standard.windows,
        standard.recurrences,
        standard.others,
        graphs.graphs,
        microsoft.quantised,
        microsoft.fused,
        microsoft.attention,
        classical.classical,
        classical.support_vectors,
        microsoft.others,
        standard.leniencies,
        optimised.optimised,
        experts.experts,
        stateful.linear_attentions,
        stateful.convolutions,
        stateful.gates,
        stateful.rotations,
        stateful.sliding_caches,
        generation.shared_buffers,
        generation.searches,
        generation.position_biases,
        classical.branches,
        classical.probits,
        classical.maps,
        generation.samplings,
        microsoft.converted,
        gpu_fusions.images,
        gpu_fusions.rows,
        gpu_fusions.packed,
        optimised.for_other_hardware,
        standard.uneven_regions,
        strings.movements,
        strings.texts,
        strings.tables,
        standard.long_recurrences,
    ):
        yield from group()
