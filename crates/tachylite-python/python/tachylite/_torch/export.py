"""From a graph of ATen operators to ONNX, with the translator of `torch.onnx.export`.

That function itself would trace the graph again, under assumptions about sizes that Dynamo would
not guard. So this calls its parts, which PyTorch keeps private.
"""

import onnx_ir as ir
import torch
from torch.fx import GraphModule, Node
from torch.onnx._internal.exporter import _core, _fx_passes, _ir_passes

from tachylite._errors import Unsupported
from tachylite._torch.operators import aten, registry

IR_VERSION = 10


def read_sizes_from_shapes(module: GraphModule) -> None:
    """A dynamic size comes as an integer, for each value of which a session would compile again."""
    inputs = module.graph.find_nodes(op="placeholder")
    axes = {
        str(size): (node, axis)
        for node in inputs
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ()))
    }
    for node in inputs:
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt) and str(value) in axes:
            with module.graph.inserting_after(inputs[-1]):
                size = module.graph.call_function(aten.sym_size.int, axes[str(value)])
            node.replace_all_uses_with(size, propagate_meta=True)


def translate(module: GraphModule, model: ir.Model, graph: ir.Graph | ir.Function) -> None:
    """The bodies of control flow become functions."""
    bodies = {}
    for name, body in module.named_children():
        empty = ir.Graph((), (), nodes=())
        function = ir.Function("torch", f"{name}_{id(body)}", graph=empty, attributes=())
        bodies[name] = model.functions[function.identifier()] = function
        translate(body, model, function)
    for node in module.graph.nodes:
        # The translator warns about every node that does not say which module it came from.
        node.meta["nn_module_stack"] = {}
        if node.op == "get_attr" and node.target not in bodies:
            node.meta["val"] = getattr(module, node.target)
    _core._translate_fx_graph(
        module.graph,
        model,
        graph_like=graph,
        owned_graphs=bodies,
        lower="at_conversion",
        registry=registry(),
    )


def export(module: GraphModule, results: list[Node]) -> bytes:
    """A model that gives `results`, and has an input for each placeholder that is used."""
    module.graph.output_node().args = (tuple(results),)
    read_sizes_from_shapes(module)
    _fx_passes.insert_type_promotion_nodes(module)
    _fx_passes.remove_assertion_nodes(module)
    module.graph.eliminate_dead_code()
    for node in module.graph.find_nodes(op="placeholder"):
        if not node.users:
            module.graph.erase_node(node)
    model = ir.Model(ir.Graph((), (), nodes=(), name="graph"), ir_version=IR_VERSION)
    try:
        translate(module, model, model.graph)
    except torch.onnx.OnnxExporterError as error:
        raise Unsupported(f"PyTorch cannot export this graph: {error.__cause__}") from error
    # An output needs a name of its own, even if it is an input or another output.
    for number, value in enumerate(model.graph.outputs):
        model.graph.append(copy := ir.node("Identity", [value]))
        model.graph.outputs[number] = copy.outputs[0]
    _ir_passes.add_opset_imports(model)
    model.opset_imports[""] = registry().opset_version
    ir.passes.common.InlinePass()(model)
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        data: bytes = ir.to_proto(model).SerializeToString()
    return data
