"""States, decoders and text, on a model that predicts the last digit of the sum of its tokens."""

import json
import multiprocessing
import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from models import model
from test_signals import signalled

import tachylite
from tachylite import Completion, Decoder, InvalidInput, Reply, Speech, TextModel

DIGITS = Path(__file__).parents[2] / "tachylite/examples/digits.onnx"

OFFSET = model(
    "(int64[1, new] input_ids, float[1, old] past_0, float[1, 1] encoder_hidden_states) "
    "=> (float[1, 1, 10] logits, float[1, all] present_0) "
    "<float ten = {10}, float[1, 1, 10] digits = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9}> {"
    "  rows = Cast<to=1>(input_ids)  present_0 = Concat<axis=1>(past_0, rows)"
    "  own = ReduceSum(present_0)  sum = Add(own, encoder_hidden_states)"
    "  digit = Mod<fmod=1>(sum, ten)  hit = Equal(digit, digits)  logits = Cast<to=1>(hit) }"
)
"""It adds one more input to the sum."""


@pytest.fixture
def session() -> tachylite.InferenceSession:
    return tachylite.InferenceSession(DIGITS, targets="cpu")


@pytest.fixture
def folder(tmp_path: Path) -> Path:
    vocabulary = {str(digit): digit for digit in range(10)}
    template = "{{ messages | map(attribute='content') | join }}{{ end | default(1) }}"
    files = {
        "tokenizer.json": {
            "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
            "decoder": {"type": "Fuse"},
        },
        "tokenizer_config.json": {"chat_template": template},
        "config.json": {"eos_token_id": 0, "decoder_start_token_id": 1},
    }
    for name, contents in files.items():
        (tmp_path / name).write_text(json.dumps(contents))
    (tmp_path / "model.onnx").write_bytes(DIGITS.read_bytes())
    return tmp_path


def test_a_state_is_carried_between_runs(session: tachylite.InferenceSession) -> None:
    assert session.cache_pairs() == [("present_0", "past_0")]
    state = session.new_state()
    assert state.names == ["past_0"]
    assert state.get("past_0") is None
    past = np.array([[1, 2]], np.float32)
    state.set("past_0", past)
    past[:] = 0
    outputs = session.run_with_state(state, {"input_ids": [[3, 1]]})
    assert list(outputs) == ["logits"]
    assert outputs["logits"].argmax() == 7
    state.truncate(3)
    np.testing.assert_array_equal(state.get("past_0"), [[1, 2, 3]])
    with pytest.raises(InvalidInput, match="another session"):
        tachylite.InferenceSession(DIGITS).run_with_state(state, {"input_ids": [[3]]})
    state.reset()
    assert session.run_with_state(state, {"input_ids": [[3]]})["logits"].argmax() == 3


def test_decoders_fork_and_share_steps(session: tachylite.InferenceSession) -> None:
    first = Decoder(session, context_length=4)
    logits = first.feed(np.array([1, 2]))
    np.testing.assert_array_equal(logits, np.eye(10, dtype=np.float32)[3], strict=True)
    second = first.fork()
    assert Decoder.feed_batch_greedy([(first, [1]), (second, [2, 4])]) == [4, 9]
    with pytest.raises(InvalidInput, match="context"):
        second.feed([1])
    with pytest.raises(InvalidInput, match="twice"):
        Decoder.feed_batch([(first, [1]), (first, [1])])
    second.truncate(1)
    assert sum(kernel.bytes for kernel in second.profile([1])) > 0
    assert (second.position, second.context_length, second.is_recurrent) == (1, 4, False)
    assert second.feed_greedy([5]) == 6


def test_a_decoder_keeps_a_copy_of_its_constant_inputs() -> None:
    offset = np.array([[5]], np.float32)
    session = tachylite.InferenceSession(OFFSET, targets="cpu")
    decoder = Decoder(session, {"encoder_hidden_states": offset})
    offset[:] = 0
    assert decoder.feed_greedy([1]) == 6


def test_generation_on_token_ids(session: tachylite.InferenceSession) -> None:
    seen: list[int] = []
    completion = Decoder(session).generate([1, 2], end_tokens=[8], on_token=seen.append)
    assert completion == Completion(seen, "end_token")
    assert seen == [3, 6, 2, 4, 8]
    prompts = [(Decoder(session), [1]), (Decoder(session), [3])]
    assert Decoder.generate_batch(prompts, max_new_tokens=2, on_token=lambda n, _: n == 0) == [
        Completion([1, 2], "max_new_tokens"),
        Completion([3], "stopped"),
    ]


def test_every_kind_of_prompt(folder: Path) -> None:
    digits = TextModel(folder, targets="cpu")
    messages = [{"role": "system", "content": "3"}, {"role": "user", "content": "2"}]
    assert digits.apply_chat_template(messages) == "321"
    assert digits.decode(digits.encode("42")) == "42"
    replies = digits.generate_batch(["2", messages, [4]], max_new_tokens=2)
    assert [reply.text for reply in replies] == ["36", "62", "48"]
    assert digits.generate("5", raw=True) == Reply("5", [5, 0], "end_token")
    varied = TextModel(folder, targets=["cpu"], template_variables={"end": 6})
    assert varied.generate("2", beams=2, max_new_tokens=2).text == "86"

    def sample(seed: int) -> list[int]:
        return digits.generate("2", top_p=0.9, seed=seed, end_tokens=[], max_new_tokens=9).tokens

    assert sample(1) == sample(1) != sample(2)
    with pytest.raises(TypeError, match="max_tokens"):
        digits.generate("2", max_tokens=2)  # type: ignore[call-arg]
    with pytest.raises(InvalidInput, match="only the strings"):
        digits.generate([{"role": "user", "content": "2", "name": "me"}])


def test_speech_goes_through_an_encoder(folder: Path) -> None:
    (folder / "decoder_with_past_model.onnx").write_bytes(OFFSET)
    (folder / "encoder_model.onnx").write_bytes(
        model(
            "(float[n, 2, 1] input_features) => (float[1, 1] last_hidden_state) "
            "{ row = Flatten(input_features) last_hidden_state = ReduceSum(row) }"
        )
    )
    reply = TextModel(folder, targets="cpu").generate(Speech([[2], [3]]), max_new_tokens=2)
    assert reply.tokens == [6, 2]


def test_a_chat_goes_on_after_its_callback_raises(folder: Path) -> None:
    chat, pieces = TextModel(folder, targets="cpu").chat(), list[str]()
    assert chat.send("2", max_new_tokens=2, on_text=pieces.append).text == "36"
    assert pieces == ["3", "6"]
    with pytest.raises(ZeroDivisionError):
        chat.send("9", on_text=lambda _: 1 / 0)
    assert chat.send("2", max_new_tokens=2).text == "48"
    assert [message["content"] for message in chat.messages] == ["2", "36", "2", "48"]
    assert chat.reused_tokens == 3


def test_another_thread_can_end_generation(folder: Path) -> None:
    digits, options = TextModel(folder, targets="cpu"), tachylite.RunOptions()
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(tachylite.Cancelled):
        digits.generate("2", run_options=options)


@pytest.mark.skipif(os.name != "posix", reason="sends itself a signal")
def test_ctrl_c_stops_a_prefill_and_leaves_the_sequence() -> None:
    endless_after_a_nine = model(
        "(int64[1, new] input_ids, float[1, old] past_0) "
        "=> (float[1, 10] logits, float[1, all] present_0) "
        "<float nine = {9}, int64[2] shape = {1, 10}> {"
        "  rows = Cast<to=1>(input_ids)  present_0 = Concat<axis=1>(past_0, rows)"
        "  most = ReduceMax<keepdims=0>(rows)  go = Equal(most, nine)  sum = ReduceSum(present_0)"
        '  last = Loop("", go, sum) <body = body (int64 trip, bool going, float[1, 1] a) '
        "=> (bool still, float[1, 1] b) { still = Identity(going) b = Neg(a) }>"
        "  logits = Expand(last, shape) }"
    )
    decoder = Decoder(tachylite.InferenceSession(endless_after_a_nine, targets="cpu"))
    decoder.feed([1, 2])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), signalled():
        decoder.feed([3, 9])
    assert (decoder.position, decoder.feed([4])[0]) == (2, 7)


@pytest.mark.skipif(os.name != "posix", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_cannot_use_a_decoder(session: tachylite.InferenceSession) -> None:
    decoder = Decoder(session)

    def use() -> None:
        with pytest.raises(tachylite.Error, match="after a fork"):
            decoder.feed([1])
        assert Decoder(session).feed_greedy([1]) == 1

    child = multiprocessing.get_context("fork").Process(target=use)
    child.start()
    child.join()
    assert child.exitcode == 0
