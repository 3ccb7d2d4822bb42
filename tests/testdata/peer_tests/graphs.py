"""Control flow, and other things that take several nodes, in ONNX's text form."""

from collections.abc import Iterator

import numpy as np

from testdata.peer_tests.building import (
    Fed,
    PeerTest,
    floats,
    ints,
    scalar,
    text,
)

# Each takes `x`, of the shape [n, 3]. One that takes `m` too gets the integer 2n.
GRAPHS = {
    "loop_until_large": """
        (float[N, 3] x) => (y) <bool go = {1}, float top = {1000}> {
            y = Loop("", go, x) <body = step (int64 i, bool c, a) => (d, b) {
                b = Add(a, a)
                largest = ReduceMax<keepdims = 0>(b)
                d = Less(largest, top)
            }>
        }""",
    "loop_scans_until_large": """
        (float[N, 3] x) => (y, z) <bool go = {1}, float top = {1000}> {
            y, z = Loop("", go, x) <body = step (int64 i, bool c, a) => (d, b, largest) {
                b = Add(a, a)
                largest = ReduceMax<keepdims = 0>(b)
                d = Less(largest, top)
            }>
        }""",
    "loop_casts_what_it_carries": """
        (float[N, 3] x, int64 m) => (y) <float step = {1.5}, int64 zero = {0}> {
            last, y = Loop(m, "", step, zero) <body = add (int64 i, bool c, a, s) => (d, b, t) {
                whole = Cast<to = 7>(a)
                t = Add(s, whole)
                b = Add(a, step)
                d = Identity(c)
            }>
        }""",
    "loop_grows": """
        (float[N, 3] x, int64 m) => (y) <int64[1] axis = {0}> {
            y = Loop(m, "", x) <body = step (int64 i, bool c, float[?, 3] a) => (d, float[?, 3] b) {
                mean = ReduceMean(a, axis)
                b = Concat<axis = 0>(a, mean)
                d = Identity(c)
            }>
        }""",
    "loop_slices_by_its_counter": """
        (float[N, 3] x, int64 m) => (y) <int64[1] zero = {0}, int64[1] one = {1}> {
            y = Loop(m, "") <body = step (int64 i, bool c) => (d, sum) {
                end = Add(i, one)
                part = Slice(x, zero, end)
                sum = ReduceSum<keepdims = 0>(part)
                d = Identity(c)
            }>
        }""",
    "loop_waits_inside_each_trip": """
        (float[N, 3] x, int64 m) => (y, z) <float fall = {0.125}, float start = {1}> {
            y, z = Loop(m, "", start) <body = step (int64 i, bool c, level) => (d, lower, size) {
                above = Greater(x, level)
                found = NonZero(above)
                size = Size(found)
                lower = Sub(level, fall)
                d = Identity(c)
            }>
        }""",
    "loop_fills_a_sequence": """
        (float[N, 3] x, int64 m) => (y) {
            empty = SequenceEmpty()
            all = Loop(m, "", empty) <body = step (int64 i, bool c, a) => (d, b) {
                factor = Cast<to = 1>(i)
                next = Mul(x, factor)
                b = SequenceInsert(a, next)
                d = Identity(c)
            }>
            rest = SequenceErase(all)
            y = ConcatFromSequence<axis = -1, new_axis = 1>(rest)
        }""",
    "loops_nested_around_a_branch": """
        (float[N, 3] x, int64 m) => (y) <int64 twelve = {12}, int64 one = {1}> {
            y = Loop(twelve, "", x) <body = outer (int64 i, bool c, a) => (d, b) {
                d = Identity(c)
                first = Less(i, one)
                e = If(first) <
                    then_branch = yes () => (p) { p = Neg(a) },
                    else_branch = no () => (q) { q = Abs(a) }
                >
                b = Loop(m, "", e) <body = inner (int64 j, bool g, r) => (h, s) {
                    h = Identity(g)
                    sum = Add(r, x)
                    s = Tanh(sum)
                }>
            }>
        }""",
    "scan_backwards_into_columns": """
        (float[N, 3] x) => (y, z) <float[3] start = {0, 1, 2}> {
            y, z = Scan(start, x) <
                num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [-1],
                body = step (a, row) => (b, column) {
                    b = Add(a, row)
                    column = Mul(b, row)
                }
            >
        }""",
    "branches_on_data_to_different_shapes": """
        (float[N, 3] x) => (y) <float many = {40}> {
            size = Abs(x)
            total = ReduceSum<keepdims = 0>(size)
            is_small = Less(total, many)
            y = If(is_small) <
                then_branch = yes () => (p) { p = Transpose(x) },
                else_branch = no () => (q) { q = Concat<axis = 1>(x, size) }
            >
        }""",
    "sizes_through_floats": """
        (float[N, 3] x) => (y) <float[2] parts = {3.5, 7}, float seven = {7}> {
            no = Constant<value_ints = [0, 0]>()
            shape = Shape(x)
            real = Cast<to = 1>(shape)
            sevenths = Div(real, seven)
            up = Ceil(sevenths)
            amounts = Mul(up, parts)
            whole = Cast<to = 7>(amounts)
            pads = Concat<axis = 0>(no, whole)
            y = Pad(x, pads)
        }""",
    "elements_moved_by_rows": """
        (float[N, 3] x) => (y, z) <int64[3, 1] rows = {-1, 2, 2}, int64[2] full = {3, 3}> {
            places = Expand(rows, full)
            y = GatherElements(x, places)
            z = ScatterElements<reduction = "add">(x, places, y)
        }""",
    "sequence_in_an_optional": """
        (float[N, 3] x) => (y) <int64 last = {-1}> {
            turned = Transpose(x)
            both = SequenceConstruct(x, turned)
            maybe = Optional(both)
            surely = OptionalGetElement(maybe)
            y = SequenceAt(surely, last)
        }""",
    "random_draws_with_one_outcome": """
        (float[N, 3] x) => (y, z) <float[1, 3] logits = {-500, 0, -500}> {
            a = RandomUniform<shape = [3], low = 2.0, high = 2.000001>()
            b = RandomUniformLike<low = -5.0, high = -4.999999>(x)
            c = RandomNormal<shape = [3], mean = 7.0, scale = 1e-9>()
            d = RandomNormalLike<mean = 11.0, scale = 1e-9>(x)
            chance = Sigmoid(x)
            coin = Bernoulli(chance)
            square = Mul(coin, coin)
            nothing = Sub(square, coin)
            y = Sum(a, b, c, d, nothing)
            z = Multinomial<sample_size = 4>(logits)
        }""",
    "cast_to_text_and_back": """
        (float[N, 3] x, int64 m) => (string y, z) {
            y = Cast<to = 8>(m)
            number = Cast<to = 1>(y)
            z = Mul(x, number)
        }""",
}

RAGGED_SCAN = """
    (int64[2] lengths, float[2, 3] start, float[2, N, 3] x) => (y, z) {
        y, z = Scan(lengths, start, x, x) <
            num_scan_inputs = 2, directions = [1, 0],
            body = step (float[3] a, float[3] last, float[3] first) => (float[3] b, float[3] row) {
                b = Add(a, last)
                row = Mul(b, first)
            }
        >
    }"""


def graphs() -> Iterator[PeerTest]:
    inputs: list[Fed] = [lambda n: floats(n, 3), lambda n: scalar(2 * n, np.int64)]
    for name, graph in GRAPHS.items():
        yield text(name, graph, *inputs[: 2 if "int64 m" in graph else 1])
    ragged: list[Fed] = [
        lambda n: ints(n - 2, n),
        lambda _: floats(2, 3),
        lambda n: floats(2, n, 3),
    ]
    yield text("scan_opset8_with_lengths", RAGGED_SCAN, *ragged, opset=8)
