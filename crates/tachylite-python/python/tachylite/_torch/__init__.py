"""The backend of `torch.compile`: Dynamo's graph, through AOTAutograd and ONNX, to a session.

AOTAutograd gives a graph of ATen operators without mutations, and replays the mutations and
aliasing around each call. Whatever it assumes about sizes joins Dynamo's guards.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule, Node

from tachylite._errors import Unsupported
from tachylite._torch.graph import CompiledGraph
from tachylite._torch.operators import decompositions


def backend(
    module: GraphModule,
    example_inputs: Sequence[object],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Sequence[object]]:
    """`options` are `freeze_weights` and a session's keywords. `mode` has no effect."""
    wants_gradient = list(map(requires_grad, module.graph.output_node().args[0]))
    detach_inputs(module)

    def compile_graph(graph: GraphModule, _: object) -> CompiledGraph:
        return CompiledGraph(graph, **options or {})

    compiler = aot_autograd(fw_compiler=compile_graph, decompositions=decompositions())
    forward: Callable[..., Sequence[object]] = compiler(module, example_inputs)
    if not any(wants_gradient):
        return forward

    def forward_only(*inputs: object) -> list[object]:
        outputs = zip(forward(*inputs), wants_gradient, strict=True)
        return [NoGradient.apply([it], *inputs) if wanted else it for it, wanted in outputs]

    return forward_only


def requires_grad(node: object) -> bool:
    example = node.meta.get("example_value") if isinstance(node, Node) else None
    return isinstance(example, torch.Tensor) and example.requires_grad


def detach_inputs(module: GraphModule) -> None:
    """AOTAutograd then traces no backward pass, and keeps no activations for one."""
    inputs = module.graph.find_nodes(op="placeholder")
    for node in filter(requires_grad, inputs):
        users = list(node.users)
        with module.graph.inserting_after(inputs[-1]):
            detached = module.graph.call_method("detach", (node,))
        for user in users:
            user.replace_input_with(node, detached)
    module.recompile()


class NoGradient(torch.autograd.Function):
    """Makes a backward pass fail, where it would otherwise leave the compiled part out."""

    @staticmethod
    def forward(context: object, output: list[torch.Tensor], *inputs: object) -> torch.Tensor:
        # The list hides it from autograd, which forbids writing to an input that is returned.
        return output[0].detach()

    @staticmethod
    def backward(context: object, *gradients: torch.Tensor) -> None:
        raise Unsupported('the backend "tachylite" is for inference, and computes no gradients')
