"""Beam search, greedy search and sampling around tiny decoders, and attention over a shared buffer.

The subgraphs have the inputs and outputs that onnxruntime's converters give them. The vocabulary is
small, so that sequences often end and repeat themselves.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from transformers.models.t5.modeling_t5 import T5Attention

from testdata.data_sets import Array
from testdata.peer_tests.building import SIZES, Fed, PeerTest, codes, floats, ints, node

VOCABULARY = 20
PAD, END, START = 0, 3, 4
HEADS = "[B, 2, {}, 4]"
SHARED = ", int32[1] past_sequence_length, int32[1] beam_width, int32[B, W, M] cache_indirection"

# The node's inputs and outputs, in order.
BEAM_INPUTS = (
    "input_ids max_length min_length num_beams num_return_sequences length_penalty "
    "repetition_penalty vocab_mask prefix_vocab_mask attention_mask decoder_input_ids "
    "logits_processor cross_qk_layer_head extra_decoding_ids temperature"
)
GREEDY_INPUTS = (
    "input_ids max_length min_length repetition_penalty vocab_mask prefix_vocab_mask "
    "attention_mask presence_mask seed"
)


def weights() -> list[onnx.TensorProto]:
    """What the subgraphs capture."""
    random = np.random.default_rng(0)
    shapes = {
        "embedding": (VOCABULARY, 8),
        "positions": (40, 8),
        "projection": (8, 24),
        "bias": (24,),
        "head": (8, VOCABULARY),
        **dict.fromkeys(("to_key", "to_value"), (8, 8)),
    }
    arrays = {name: random.normal(0, 0.8, size).astype(np.float32) for name, size in shapes.items()}
    return [numpy_helper.from_array(array, name) for name, array in arrays.items()]


def gpt(attention: str = "Attention", *, is_shared: bool = False) -> onnx.GraphProto:
    settings = ", unidirectional = 1" * (attention == "Attention")
    further = ""
    if is_shared:
        settings += ", past_present_share_buffer = 1"
        further = ', "", past_sequence_length'
        further += ", beam_width, cache_indirection" * (attention != "Attention")
    return onnx.parser.parse_graph(f"""
        decoder (int32[B, S] input_ids, int32[B, S] position_ids, int32[B, T] attention_mask,
                 float[2, B, 2, P, 4] past_0 {SHARED * is_shared})
             => (float[B, S, {VOCABULARY}] logits, float[2, B, 2, T, 4] present_0) {{
            words = Gather(embedding, input_ids)
            places = Gather(positions, position_ids)
            x = Add(words, places)
            y, present_0 = com.microsoft.{attention} <num_heads = 2 {settings}>
                (x, projection, bias, attention_mask, past_0 {further})
            sum = Add(x, y)
            hidden = Tanh(sum)
            logits = MatMul(hidden, head)
        }}""")


def followed_by(subgraph: onnx.GraphProto, nodes: str) -> onnx.GraphProto:
    """The nodes make new logits from the `raw` ones."""
    subgraph.node[-1].output[0] = "raw"
    subgraph.node.extend(onnx.parser.parse_graph(f"further () => () {{ {nodes} }}").node)
    return subgraph


def with_padded_logits(subgraph: onnx.GraphProto) -> onnx.GraphProto:
    return followed_by(subgraph, "logits = Concat <axis = 2> (raw, raw)")


def with_graph_break(subgraph: onnx.GraphProto) -> onnx.GraphProto:
    """The logits pass through a branch on computed data, which changes them in some steps."""
    branch = """
        total = ReduceSum <keepdims = 0> (hidden)
        zero = Constant <value_float = 0.0> ()
        is_positive = Greater(total, zero)
        logits = If (is_positive) <
            then_branch = same () => (float[] kept) { kept = Identity(raw) },
            else_branch = sharper () => (float[] doubled) { doubled = Add(raw, raw) }>"""
    return followed_by(subgraph, branch)


def layer(tokens: str, mask: str, cross: str, self_attention: str) -> str:
    """The nodes of a decoder that follows an encoder."""
    return f"""
        x = Gather(embedding, {tokens})
        key = MatMul(x, to_key)
        value = MatMul(x, to_value)
        packed = Concat <axis = 2> (x, key, value)
        y, present_key_self_0, present_value_self_0 = {self_attention}
        query = Add(x, y)
        z = com.microsoft.MultiHeadAttention <num_heads = 2>
            (query, {cross}_key_cross_0, {cross}_value_cross_0, "", {mask})
        sum = Add(query, z)
        hidden = Tanh(sum)
        logits = MatMul(hidden, head)"""


def pair(name: str, length: str) -> str:
    """The declarations of keys and values."""
    return ", ".join(f"float{HEADS.format(length)} {name.format(x)}_0" for x in ("key", "value"))


def encoder(*, is_whisper: bool, runs_prompt: bool = True) -> onnx.GraphProto:
    if is_whisper:
        inputs, mask = "float[B, 8, E] encoder_input_ids", '""'
        nodes = "encoder_hidden_states = Transpose <perm = [0, 2, 1]> (encoder_input_ids)"
    else:
        inputs = "int32[B, E] encoder_input_ids, int32[B, E] encoder_attention_mask"
        mask = "encoder_attention_mask"
        nodes = "encoder_hidden_states = Gather(embedding, encoder_input_ids)"
    nodes += " split = Constant <value = int64[4] {0, 0, 2, 4}> ()"
    for x in ("key", "value"):
        nodes += f"""
            flat_{x} = MatMul(encoder_hidden_states, to_{x})
            split_{x} = Reshape(flat_{x}, split)
            present_{x}_cross_0 = Transpose <perm = [0, 2, 1, 3]> (split_{x})"""
    outputs = pair("present_{}_cross", "E")
    if runs_prompt:
        inputs += ", int32[B, S] decoder_input_ids"
        outputs = f"""float[B, S, {VOCABULARY}] logits, float[B, E, 8] encoder_hidden_states,
            {pair("present_{}_self", "S")}, {outputs}"""
        attention = """com.microsoft.MultiHeadAttention <num_heads = 2, unidirectional = 1>
            (x, key, value)"""
        nodes += layer("decoder_input_ids", mask, "present", attention)
    return onnx.parser.parse_graph(f"encoder ({inputs}) => ({outputs}) {{ {nodes} }}")


def decoder(inputs: str = "", *, tokens: str = "1", is_shared: bool = False) -> onnx.GraphProto:
    """`inputs` are declared between the tokens and the past."""
    mask = "encoder_attention_mask" if "mask" in inputs else '""'
    past = "past_key_self_0, past_value_self_0"
    attention = f"""com.microsoft.MultiHeadAttention <num_heads = 2>
        (x, key, value, "", "", "", {past})"""
    if is_shared:
        attention = f"""com.microsoft.DecoderMaskedMultiHeadAttention
            <num_heads = 2, past_present_share_buffer = 1>
            (packed, "", "", "", "", {past}, past_sequence_length, beam_width, cache_indirection)"""
    return onnx.parser.parse_graph(f"""
        decoder (int32[B, {tokens}] input_ids, {inputs}
                 {pair("past_{}_self", "P")}, {pair("past_{}_cross", "E")} {SHARED * is_shared})
             => (float[B, 1, {VOCABULARY}] logits, {pair("present_{}_self", "T")}) {{
            end = Constant <value = int64[1] {{-1}}> ()
            last = Gather <axis = 1> (input_ids, end)
            {layer("last", mask, "past", attention)}
        }}""")


def model_of(graph: onnx.GraphProto) -> onnx.ModelProto:
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def search(
    name: str,
    operator: str,
    inputs: dict[str, Fed],
    outputs: str = "sequences,sequences_scores",
    **attributes: object,
) -> PeerTest:
    is_greedy = operator in ("GreedySearch", "Sampling")
    order = (GREEDY_INPUTS if is_greedy else BEAM_INPUTS).split()
    names = [port if port in inputs else "" for port in order]
    while not names[-1]:
        names.pop()
    ports = []
    for port, make in inputs.items():
        first, second = (make(size) for size in SIZES)
        shape = [a if a == b else None for a, b in zip(first.shape, second.shape, strict=True)]
        element = helper.np_dtype_to_tensor_dtype(first.dtype)
        ports.append(helper.make_tensor_value_info(port, element, shape))
    results = ["sequences"] if is_greedy else outputs.split(",")
    settings: dict[str, Any] = {"eos_token_id": END, "pad_token_id": PAD, **attributes}
    only = helper.make_node(operator, names, results, domain="com.microsoft", **settings)
    types = {"sequences": onnx.TensorProto.INT32}
    declared = [
        helper.make_tensor_value_info(result, types.get(result, onnx.TensorProto.FLOAT), None)
        for result in results
        if result
    ]
    graph = helper.make_graph([only], name, ports, declared, weights())
    test = PeerTest(f"{operator.lower()}_{name}", model_of(graph), list(inputs.values()))

    def padded(fed: list[Array]) -> list[Array]:
        """onnxruntime leaves the rest unwritten once every row has ended."""
        [sequences] = test.run(fed)
        return [np.where(np.cumsum((sequences == PAD).all(axis=0)) > 0, PAD, sequences)]

    return replace(test, formula=padded) if is_greedy else test


def setting(first: float, second: float) -> Fed:
    """An input of one element, for each of the two sizes."""
    dtype = np.float32 if isinstance(first, float) else np.int32
    return lambda n: np.array([first if n == SIZES[0] else second], dtype)


def batch(n: int) -> int:
    return 2 + n % 2


def prompts(n: int) -> Array:
    """The first is padded on the left."""
    tokens = np.random.default_rng(n).integers(5, VOCABULARY, (batch(n), 3 + n % 4), np.int32)
    tokens[0, :2] = PAD
    return tokens


def features(n: int) -> Array:
    return np.random.default_rng(n).normal(0, 1, (batch(n), 8, 6)).astype(np.float32)


def searches() -> Iterator[PeerTest]:
    def allowed(*shape: int) -> Array:
        return (np.random.default_rng(1).random(shape) < 0.8).astype(np.int32)

    def mask(n: int) -> Array:
        """It hides a token that is not padding."""
        is_seen = (prompts(n) != PAD) & (np.arange(prompts(n).shape[1]) != 3)
        return np.asarray(is_seen, np.int32)

    lengths = {"input_ids": prompts, "max_length": setting(14, 17), "min_length": setting(0, 0)}
    beams = {
        **lengths,
        "num_beams": setting(3, 3),
        "num_return_sequences": setting(3, 2),
        "length_penalty": setting(1.0, 0.5),
    }
    rules: dict[str, Fed] = {
        "min_length": setting(9, 7),
        "repetition_penalty": setting(1.5, 0.8),
        "vocab_mask": lambda _: allowed(VOCABULARY),
        "prefix_vocab_mask": lambda n: allowed(batch(n), VOCABULARY)[:, ::-1].copy(),
        "attention_mask": mask,
    }

    # With these, when a member of the first batch stops depends on the others' scores.
    patient = {**beams, "max_length": setting(17, 14), "length_penalty": setting(1.5, 0.5)}
    plain = search("gpt", "BeamSearch", patient, decoder=gpt())
    yield plain
    yield search(
        "gpt_with_rules",
        "BeamSearch",
        {**beams, **rules},
        decoder=gpt(),
        no_repeat_ngram_size=2,
        early_stopping=1,
    )
    # onnxruntime does not write the scores of steps that it does not take, so no sequence may end.
    endless = {**beams, "min_length": setting(99, 99)}
    outputs = "sequences,sequences_scores,scores"
    yield search("gpt_step_scores", "BeamSearch", endless, outputs, decoder=gpt())
    yield search(
        "gpt_with_rules",
        "GreedySearch",
        {**lengths, **rules},
        decoder=gpt(),
        no_repeat_ngram_size=3,
        eos_token_id=10,
    )
    yield search("gpt_graph_break", "GreedySearch", lengths, decoder=with_graph_break(gpt()))
    # onnxruntime shares a buffer and pads logits only on CUDA. Neither changes the result.
    shared = search(
        "gpt_shared_buffer",
        "BeamSearch",
        patient,
        init_decoder=with_padded_logits(gpt(is_shared=True)),
        decoder=with_padded_logits(gpt("DecoderMaskedSelfAttention", is_shared=True)),
        vocab_size=VOCABULARY,
    )
    yield replace(shared, formula=plain.run)

    encoder_mask = "int32[B, E] encoder_attention_mask,"
    t5: dict[str, Any] = {"model_type": 1, "decoder_start_token_id": START}
    yield search(
        "t5",
        "BeamSearch",
        {**beams, "attention_mask": mask},
        encoder=encoder(is_whisper=False, runs_prompt=False),
        decoder=decoder(encoder_mask),
        no_repeat_ngram_size=1,
        **t5,
    )
    yield search(
        "t5_whole_sequences",
        "BeamSearch",
        {**beams, "num_beams": setting(1, 4), "num_return_sequences": setting(1, 1)},
        encoder=encoder(is_whisper=False),
        decoder=decoder(
            f"int32[B, E] encoder_input_ids, {encoder_mask} float[B, E, 8] encoder_hidden_states,",
            tokens="S",
        ),
        **t5,
    )

    whisper: dict[str, Any] = {
        "encoder": encoder(is_whisper=True),
        "decoder": decoder(),
        "decoder_start_token_id": START,
        "model_type": 2,
    }
    speech = {**beams, "input_ids": features}
    plain = search("whisper", "BeamSearch", speech, **whisper)
    masked = {**whisper, "decoder": decoder(is_shared=True)}
    shared = search("whisper_shared_buffer", "BeamSearch", speech, **masked)
    yield replace(shared, formula=plain.run)
    yield search(
        "timestamps",
        "WhisperBeamSearch",
        {
            **speech,
            "decoder_input_ids": lambda n: np.array([[START, 6]] * batch(n), np.int32),
            "logits_processor": setting(1, 1),
            "temperature": setting(0.7, 1.0),
        },
        translate_token_id=5,
        transcribe_token_id=6,
        start_of_lm_token_id=7,
        no_timestamps_token_id=8,
        beginning_timestamp_token_id=12,
        **whisper,
    )
    yield no_speech(speech, whisper)


def no_speech(inputs: dict[str, Fed], attributes: dict[str, Any]) -> PeerTest:
    """onnxruntime fills this output in only on CUDA, so it is worked out from the encoder's."""
    outputs = "sequences,,,,non_speech_probs"
    test = search(
        "no_speech", "WhisperBeamSearch", inputs, outputs, no_speech_token_id=9, **attributes
    )
    alone = encoder(is_whisper=True)
    alone.initializer.extend(weights())

    def formula(fed: list[Array]) -> list[Array]:
        starts = np.full((len(fed[0]), 1), START, np.int32)
        odds = np.exp(PeerTest("encoder", model_of(alone), []).run([fed[0], starts])[0][:, 0])
        return [test.run(fed)[0], odds[:, 9] / odds.sum(axis=1)]

    return replace(test, formula=formula)


def shared_buffers() -> Iterator[PeerTest]:
    """Two sequences of two beams each, whose past has three rows to spare."""

    def new(positions: int) -> list[Fed]:
        return [lambda _: floats(4, positions, 8)] * 3

    past: list[Fed] = [lambda n: floats(4, 2, n + 3, 4)] * 2
    length = setting(*SIZES)
    beams: Fed = lambda n: codes(np.int32, 0, 2, 2, 2, n + 3)  # noqa: E731
    mask: Fed = lambda n: codes(np.int32, 0, 4, 4, n + 1).clip(max=1)  # noqa: E731
    bias: Fed = lambda n: floats(1, 2, 1, n + 1)  # noqa: E731
    plain, masked = (f"com.microsoft.{x}MultiHeadAttention" for x in ("", "DecoderMasked"))
    every: dict[str, Any] = {"outputs": "y,k,v,qk", "num_heads": 2}
    yield node("beams", plain, *new(1), floats(24), mask, bias, *past, length, beams, **every)
    yield node(
        "shared_chunk",
        plain,
        *new(2),
        *[None] * 3,
        *past,
        length,
        beams,
        unidirectional=1,
        **every,
    )
    every |= {"past_present_share_buffer": 1, "output_qk": 1}
    further = length, setting(2, 2), beams, floats(24)
    yield node("beams", masked, *new(1), mask, bias, *past, *further, scale=0.3, **every)
    yield node("cross", masked, new(1)[0], *past, outputs="y,,,qk", num_heads=2, output_qk=1)
    yield stacked_buffer("Attention")
    yield stacked_buffer("DecoderMaskedSelfAttention", setting(2, 2), beams)


def stacked_buffer(operator: str, *further: Fed) -> PeerTest:
    """onnxruntime runs these only on CUDA, so it gets the rows in use as an ordinary past."""
    x: Fed = lambda _: floats(4, 1, 8)  # noqa: E731
    first = (x, floats(8, 24), floats(24), None, lambda n: floats(2, 4, 2, n + 3, 4))
    settings: dict[str, Any] = {"outputs": "y,p", "num_heads": 2}
    plain = node("plain", "com.microsoft.Attention", *first, **settings)

    def formula(fed: list[Array]) -> list[Array]:
        buffer, length = fed[1].copy(), fed[2].item()
        rows = np.arange(4)[:, None]
        if further:
            rows = rows // 2 * 2 + fed[4].reshape(4, -1)[:, :length]
        past = np.take_along_axis(buffer[..., :length, :], rows[None, :, None, :, None], axis=1)
        y, present = plain.run([fed[0], past])
        buffer[..., length, :] = present[..., length, :]
        return [y, buffer]

    inputs = (*first, None, setting(*SIZES), *further)
    settings["past_present_share_buffer"] = 1
    test = node("shared_buffer", f"com.microsoft.{operator}", *inputs, **settings)
    return replace(test, formula=formula)


def position_bias(name: str, *, is_bidirectional: bool) -> PeerTest:
    """onnxruntime has the operator only on CUDA, so the buckets are transformers'."""
    table = floats(16, 2)

    def formula(fed: list[Array]) -> list[Array]:
        positions = torch.arange(fed[0].item())
        ahead = positions - positions[:, None]
        buckets = T5Attention._relative_position_bucket(ahead, is_bidirectional, 16, 32)
        return [table[buckets.numpy()].transpose(2, 0, 1)[None]]

    test = node(
        name,
        "com.microsoft.RelativePositionBias",
        table.T.reshape(table.shape),
        ints,
        ints,
        max_distance=32,
        is_bidirectional=int(is_bidirectional),
    )
    return replace(test, formula=formula)


def position_biases() -> Iterator[PeerTest]:
    yield position_bias("causal", is_bidirectional=False)
    yield position_bias("bidirectional", is_bidirectional=True)


def samplings() -> Iterator[PeerTest]:
    inputs = {"input_ids": prompts, "max_length": setting(14, 17), "min_length": setting(9, 7)}
    seeded = {**inputs, "seed": setting(7, 123456)}
    yield search("seeded", "Sampling", seeded, decoder=gpt(), top_p=0.9, temperature=3.0)
    yield search("fewest", "Sampling", inputs, decoder=gpt(), top_p=0.1, min_tokens_to_keep=3)
    yield search("custom", "Sampling", inputs, decoder=gpt(), top_p=0.8, custom=1)

    # onnxruntime's CPU kernel misapplies this penalty. One so large forbids what a mask would.
    def marked(n: int) -> Array:
        return np.tile(np.arange(VOCABULARY, dtype=np.int32) % 2, (batch(n), 1))

    settings: dict[str, Any] = {"decoder": gpt(), "top_p": 0.9}
    unmarked = {**inputs, "vocab_mask": lambda n: 1 - marked(n)[0]}
    masked = search("masked", "Sampling", unmarked, **settings)
    present = {**inputs, "presence_mask": marked}
    penalised = search("penalised", "Sampling", present, presence_penalty=1e4, **settings)
    yield replace(penalised, formula=lambda fed: masked.run([*fed[:-1], 1 - fed[-1][0]]))
