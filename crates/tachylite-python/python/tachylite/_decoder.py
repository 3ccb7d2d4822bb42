"""Language models on token ids."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self, TypedDict, Unpack

from tachylite import _native
from tachylite._arrays import Array, to_array
from tachylite._errors import InvalidInput
from tachylite._options import RunOptions, cancellation_of
from tachylite._runner import Feed
from tachylite._session import InferenceSession
from tachylite._state import check_process, named_tensors


class GenerationOptions(TypedDict, total=False):
    """The keywords that choose tokens. They mean what they do in transformers.

    Any of `temperature`, `top_k`, `top_p` and `min_p` turns sampling on, but a temperature of 0
    is greedy. What is left out or `None` stays as the model's generation config has it.
    """

    max_new_tokens: int | None
    end_tokens: Sequence[int] | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    beams: int | None
    length_penalty: float | None
    early_stopping: bool | None


def all_options(given: GenerationOptions) -> dict[str, object]:
    names = GenerationOptions.__annotations__
    if unknown := sorted(given.keys() - names):
        raise TypeError(f"unexpected keywords {unknown}: generation takes {list(names)}")
    return {name: given.get(name) for name in names}


@dataclass(frozen=True)
class Completion:
    """The tokens that a model added to a prompt."""

    tokens: list[int]
    """With the end token, if there was one."""
    finish_reason: str
    """`"end_token"`, `"max_new_tokens"`, `"context_length"` or `"stopped"`."""


@dataclass(frozen=True)
class KernelProfile:
    """One kernel of a step."""

    name: str
    node: str
    target: str
    seconds: float
    flops: int
    bytes: int


Steps = Iterable[tuple["Decoder", Iterable[int]]]


def native_steps(steps: Steps) -> list[tuple[_native.Decoder, list[int]]]:
    pairs = [(decoder._checked, list(tokens)) for decoder, tokens in steps]
    if len({id(decoder) for decoder, _ in pairs}) < len(pairs):
        raise InvalidInput("a decoder is in the batch twice; fork it")
    return pairs


class Decoder:
    """One sequence of a language model, with its KV cache. One thread may use it at a time.

    Ctrl-C, or `run_options.terminate`, stops a feed and leaves the sequence as it was.

    Args:
        session: a model that was exported with a KV cache.
        inputs: those that are the same in every step, such as an encoder's states.
        context_length: the most tokens that the sequence may have.
    """

    def __init__(
        self,
        session: InferenceSession,
        inputs: Feed | None = None,
        *,
        context_length: int | None = None,
    ) -> None:
        native = session._sess.native
        tensors = named_tensors(inputs or {}, native)
        self._decoder, self._process = _native.Decoder(native, tensors), os.getpid()
        if context_length is not None:
            self.context_length = context_length

    @property
    def _checked(self) -> _native.Decoder:
        check_process(self._process)
        return self._decoder

    @property
    def position(self) -> int:
        """The number of tokens in the sequence."""
        return self._checked.position()

    @property
    def is_recurrent(self) -> bool:
        """Whether the model has a state that can be truncated only to 0."""
        return self._checked.is_recurrent()

    @property
    def slow_path(self) -> str | None:
        """Why the KV cache is not paged, or sequences do not share steps, if that is so."""
        return self._checked.slow_path()

    @property
    def context_length(self) -> int | None:
        """Feeding more tokens than this raises `InvalidInput`."""
        return self._checked.context_length()

    @context_length.setter
    def context_length(self, length: int) -> None:
        self._checked.set_context_length(length)

    def feed(self, tokens: Iterable[int], run_options: RunOptions | None = None) -> Array:
        """Adds tokens to the sequence, and returns the logits of the next one."""
        return self.feed_batch([(self, tokens)], run_options)[0]

    def feed_greedy(self, tokens: Iterable[int], run_options: RunOptions | None = None) -> int:
        """As `feed`, but returns the likeliest next token, which is picked on the device."""
        return self.feed_batch_greedy([(self, tokens)], run_options)[0]

    @staticmethod
    def feed_batch(steps: Steps, run_options: RunOptions | None = None) -> list[Array]:
        """Feeds several decoders of one session in one step, each with its own tokens."""
        rows = _native.Decoder.feed_batch(native_steps(steps), cancellation_of(run_options))
        return [to_array(row) for row in rows]

    @staticmethod
    def feed_batch_greedy(steps: Steps, run_options: RunOptions | None = None) -> list[int]:
        """As `feed_batch`, but returns the likeliest next token of each."""
        return _native.Decoder.feed_batch_greedy(native_steps(steps), cancellation_of(run_options))

    def truncate(self, length: int) -> None:
        """Keeps only the first `length` tokens."""
        self._checked.truncate(length)

    def fork(self) -> Self:
        """A decoder that goes on from the same tokens by itself."""
        fork = object.__new__(type(self))
        fork._decoder, fork._process = self._checked.fork(), self._process
        return fork

    __copy__ = fork

    def profile(self, tokens: Iterable[int]) -> list[KernelProfile]:
        """Times each kernel that `feed` would run. The sequence stays as it is."""
        return self.profile_batch([(self, tokens)])

    @staticmethod
    def profile_batch(steps: Steps) -> list[KernelProfile]:
        """As `profile`, for `feed_batch`."""
        kernels = _native.Decoder.profile_batch(native_steps(steps))
        return [KernelProfile(*fields) for fields in kernels]

    def generate(
        self,
        prompt: Iterable[int],
        *,
        on_token: Callable[[int], object] | None = None,
        run_options: RunOptions | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Completion:
        """Continues a prompt, which begins with the tokens that the decoder already has.

        `on_token` is called with each new token, and may return `False` to end there.
        """
        callback = (lambda _, token: on_token(token)) if on_token else None
        prompts = [(self, prompt)]
        return self.generate_batch(prompts, on_token=callback, run_options=run_options, **options)[
            0
        ]

    @staticmethod
    def generate_batch(
        prompts: Steps,
        *,
        on_token: Callable[[int, int], object] | None = None,
        run_options: RunOptions | None = None,
        **options: Unpack[GenerationOptions],
    ) -> list[Completion]:
        """As `generate` for several decoders. `on_token` first gets the number of the prompt."""
        completions = _native.Decoder.generate_batch(
            native_steps(prompts), all_options(options), on_token, cancellation_of(run_options)
        )
        return [Completion(*fields) for fields in completions]
