"""The small models that the C++, Node and Rust clients run."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime

HEADER = '<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 3, "org.example" : 1]>'

GRAPHS = {
    "relu": "relu (float[4] x) => (float[4] y) { y = Relu(x) }",
    "dense": """dense (float[batch, 3] x) => (float[batch, 2] y, int64[batch] best)
        <float[3, 2] w = {1, -2, 0.5, 3, -1, 0.25}, float[2] b = {0.125, -1}>
        { y = Gemm(x, w, b)  best = ArgMax<axis = 1, keepdims = 0>(y) }""",
    "exchange": """exchange (float[2] a, float[2] b) => (float[2] new_a, float[2] new_b)
        { new_a = Identity(b)  new_b = Identity(a) }""",
    "types": """types (uint8[n] bytes, bool[n] mask, float16[n] halves)
        => (int64[n] kept, bool[n] inverse, float16[n] doubled)
        { wide = Cast<to = 7>(bytes)  factor = Cast<to = 7>(mask)  kept = Mul(wide, factor)
          inverse = Not(mask)  doubled = Add(halves, halves) }""",
    "nibbles": """nibbles (int4[5] codes) => (float[5] numbers, int4[5] halved)
        <float one = {1}, float two = {2}>
        { numbers = DequantizeLinear(codes, one)
          halved = QuantizeLinear<output_dtype = 22>(numbers, two) }""",
    "strings": """strings (string[n] words) => (string[m] twice)
        { twice = Concat<axis = 0>(words, words) }""",
    "sequence": """sequence (seq(float[n]) pieces) => (float[m] joined, seq(float[n]) longer)
        { joined = ConcatFromSequence<axis = 0>(pieces)
          longer = SequenceInsert(pieces, joined) }""",
    "optional": """optional_input (optional(float[2]) maybe) => (bool given)
        { given = OptionalHasElement(maybe) }""",
    "zip": """zip (float[rows, 3] scores) => (seq(map(string, float)) by_label)
        { by_label = ai.onnx.ml.ZipMap<classlabels_strings = ["owl", "cat", "dog"]>(scores) }""",
    "vectorize": """vectorize (map(int64, float) features) => (float[1, 3] row)
        { row = ai.onnx.ml.DictVectorizer<int64_vocabulary = [7, 3, 5]>(features) }""",
    "defaults": """defaults (float[2] x, float[2] scale) => (float[2] y) <float[2] scale = {2, 3}>
        { y = Mul(x, scale) }""",
    "lora": """lora (float[1, 2] x, float[2, rank] down, float[rank, 2] up) => (float[1, 2] y)
        <float[2, 0] down = {}, float[0, 2] up = {}>
        { narrow = MatMul(x, down)  change = MatMul(narrow, up)  y = Add(x, change) }""",
    "endless": """endless (int64 trips, float x) => (float y) { y = Loop(trips, , x)
        <body = step (int64 trip, bool again, float a) => (bool still, float b)
        { still = Identity(again)  b = Cos(a) }> }""",
    "custom": """custom (float[1] a, float[1] b, int64[n] unread)
        => (float[1] total, float[1] offset, float[1] half,
        float[1] ratio, int64[1] whole, string[3] words, int64[1] count)
        <string[1] word = {"lava"}, float[1] part>
        { [the_total] total = org.example.Total(a, b, a)
          [the_offset] offset = org.example.Offset<i = 10, f = 0.5, is = [1, 200],
            fs = [1.0, 0.25], s = "abc", t = float[1] {3000}>(a)
          half = org.example.Divide(a)  ratio = org.example.Divide(a, b)
          integer = Cast<to = 7>(a)  whole = org.example.Divide(integer)
          words = org.example.Echo(word)  part, count = org.example.Count(a, b) }""",
    "malformed": "malformed (float[4] x) => (float[4] y) { y = Concat(x, x) }",
}


def write(folder: Path) -> None:
    for name, graph in GRAPHS.items():
        model = onnx.parser.parse_model(HEADER + graph)
        model.producer_name, model.domain, model.model_version = "tests", "org.example", 7
        model.doc_string, model.graph.doc_string = "a model", "a graph"
        onnx.helper.set_model_props(model, {"labels": "owl,cat", "größe": "3"})
        onnx.save(model, folder / f"{name}.onnx")

    model = onnx.load(folder / "dense.onnx")
    for weight in model.graph.initializer:
        weight.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight), weight.name)
        )
    apart = folder / "external.onnx"
    onnx.save(model, apart, save_as_external_data=True, location="weights", size_threshold=0)

    adapter = onnxruntime.AdapterFormat()
    down, up = np.array([[3], [5]], np.float32), np.array([[10, 100]], np.float32)
    value = onnxruntime.OrtValue.ortvalue_from_numpy
    adapter.set_parameters({"down": value(down), "up": value(up)})
    adapter.export_adapter(str(folder / "lora.onnx_adapter"))
