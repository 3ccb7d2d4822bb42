"""A graph at run time: its sessions, whose constants follow the weights, and its results."""

import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch._prims_common import compute_elementwise_output_logical_to_physical_perm
from torch.fx import GraphModule, Node

from tachylite import InferenceSession, OrtValue, SessionOptions
from tachylite._arrays import Array
from tachylite._torch.export import export
from tachylite._torch.tensors import fingerprint, from_array, to_array


@dataclass
class Instance:
    """A session for the weights of one module. Dynamo shares a graph among modules of one class."""

    session: InferenceSession
    constants: dict[int, object]
    """The fingerprint of each argument that is compiled in, by its position."""
    inputs: list[tuple[str, int]]
    just_changed: set[int]
    """The constants that had changed at the latest call."""


class Result:
    """Gives an output the type and the order of axes in memory that it has in eager PyTorch."""

    def __init__(self, node: Node) -> None:
        self.example = node.meta["val"]
        self.order = None
        if isinstance(self.example, torch.Tensor) and not self.example.is_contiguous():
            self.order, _ = compute_elementwise_output_logical_to_physical_perm(self.example)

    def convert(self, array: Array) -> object:
        if not isinstance(self.example, torch.Tensor):
            return array.item()
        tensor = from_array(array, self.example)
        if self.order is None:
            return tensor
        # A later call of `view` may be valid only in that order.
        return torch.empty_permuted(tensor.shape, self.order, dtype=tensor.dtype).copy_(tensor)


class CompiledGraph:
    """What AOTAutograd calls, with the weights among the arguments."""

    _boxed_call = True

    def __init__(self, module: GraphModule, freeze_weights: bool = False, **keywords: Any) -> None:  # noqa: ANN401
        self.keywords, self.freeze_weights = keywords, freeze_weights
        inputs = module.graph.find_nodes(op="placeholder")
        self.positions = {node.name: position for position, node in enumerate(inputs)}
        outputs = list(module.graph.output_node().args[0])
        self.outputs = [Result(it) if isinstance(it, Node) else it for it in outputs]
        nodes = [it for it in outputs if isinstance(it, Node)]
        self.model = export(module, nodes) if nodes else None
        metadata = torch._guards.TracingContext.get().fw_metadata
        static = set(metadata.static_input_indices) - set(metadata.mutated_inp_runtime_indices)
        self.weights = {
            position: inputs[position].name for position in static if inputs[position].users
        }
        self.instances: dict[tuple[int, ...], Instance] = {}
        self.lock = threading.Lock()

    def __call__(self, arguments: list[Any]) -> list[object]:
        if self.model is None:
            return list(self.outputs)
        with self.lock:
            instance = self.instance_for(self.model, arguments)
        feed = {name: to_input(arguments[position]) for name, position in instance.inputs}
        arrays = iter(instance.session.run(None, feed))
        return [it.convert(next(arrays)) if isinstance(it, Result) else it for it in self.outputs]

    def instance_for(self, model: bytes, arguments: list[Any]) -> Instance:
        weights = [arguments[position] for position in self.weights]
        parameters = [weight for weight in weights if isinstance(weight, torch.nn.Parameter)]
        owners = weights if self.freeze_weights else parameters
        key = tuple(map(id, owners))
        if (instance := self.instances.get(key)) is None:
            instance = self.instances[key] = self.open(model, arguments, set(self.weights), set())
            for owner in owners:
                weakref.finalize(owner, self.instances.pop, key, None)
        elif not self.freeze_weights:
            constants = instance.constants
            changed = {it for it in constants if fingerprint(arguments[it]) != constants[it]}
            if changed:
                # What changes from each call to the next is an input, whatever PyTorch calls it.
                steady = constants.keys() - (changed & instance.just_changed)
                instance = self.instances[key] = self.open(model, arguments, steady, changed)
            instance.just_changed = changed
        return instance

    def open(
        self, model: bytes, arguments: list[Any], constants: set[int], changed: set[int]
    ) -> Instance:
        options = SessionOptions(intra_op_num_threads=torch.get_num_threads())
        for position in constants:
            options.add_initializer(self.weights[position], OrtValue(to_array(arguments[position])))
        session = InferenceSession(model, options, **self.keywords)
        # The session has its own copy, and must not keep the module alive.
        options._initializers.clear()
        return Instance(
            session,
            {position: fingerprint(arguments[position]) for position in constants},
            [(port.name, self.positions[port.name]) for port in session.get_inputs()],
            changed,
        )


def to_input(argument: object) -> object:
    return to_array(argument) if isinstance(argument, torch.Tensor) else argument
