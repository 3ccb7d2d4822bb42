"""Language models that take and give text."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from numpy.typing import ArrayLike

from tachylite import _native
from tachylite._arrays import to_tensor
from tachylite._decoder import GenerationOptions, all_options
from tachylite._errors import InvalidInput
from tachylite._options import RunOptions, cancellation_of
from tachylite._settings import target_list
from tachylite._state import check_process

Message = Mapping[str, str]
"""A `role` and a `content`."""


@dataclass(frozen=True)
class Speech:
    """Up to 30 seconds of speech, for Whisper."""

    features: ArrayLike
    """Its `input_features`: a log-mel spectrogram `[bins, 3000]` or `[1, bins, 3000]`."""
    language: str | None = None
    """A code such as `"de"`. By default the model detects it."""
    translate: bool = False
    """Whether to write it in English."""


Prompt = str | Sequence[Message] | Sequence[int] | Speech


@dataclass(frozen=True)
class Reply:
    """What a model added to a prompt."""

    text: str
    tokens: list[int]
    """With the end token, if there was one."""
    finish_reason: str
    """`"end_token"`, `"max_new_tokens"`, `"context_length"` or `"stopped"`."""


def pairs_of(messages: Iterable[Message]) -> list[tuple[str, str]]:
    def pair(message: Message) -> tuple[str, str]:
        is_plain = message.keys() == {"role", "content"}
        if not (is_plain and all(isinstance(value, str) for value in message.values())):
            raise InvalidInput(
                f"a message has only the strings 'role' and 'content', unlike {message!r:.200}"
            )
        return message["role"], message["content"]

    return [pair(message) for message in messages]


def native_prompt(prompt: Prompt, raw: bool) -> "_native.Prompt":
    if isinstance(prompt, str):
        return prompt, raw
    if isinstance(prompt, Speech):
        return to_tensor(prompt.features, "f32"), prompt.language, prompt.translate
    items: list[Any] = list(prompt)
    if any(isinstance(item, str) for item in items):
        raise InvalidInput("several prompts are for generate_batch")
    return pairs_of(items) if items and isinstance(items[0], Mapping) else items


class TextModel:
    """A language model with its tokenizer, chat template and generation config.

    Threads may share it. Ctrl-C, or `run_options.terminate`, stops generation.

    Args:
        path: a model's folder or its decoder's file, or `"hf:OWNER/REPO[/PATH]"` on the Hub.
        targets, precision, weight_budget: as for `InferenceSession`.
        threads: the CPU's threads. The default is the cores that the process may use.
        template_variables: more for the chat template, such as `{"enable_thinking": False}`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        targets: str | Sequence[str] | None = None,
        precision: str | None = None,
        weight_budget: int | None = None,
        threads: int = 0,
        template_variables: Mapping[str, object] | None = None,
    ) -> None:
        settings = target_list(targets), precision, threads, weight_budget
        variables = json.dumps(dict(template_variables)) if template_variables else None
        self._model = _native.TextModel(os.fspath(path), settings, variables)
        self._process = os.getpid()

    @property
    def context_length(self) -> int | None:
        """The most tokens that a prompt and its reply may have together, if the model says."""
        return self._model.context_length()

    @property
    def has_chat_template(self) -> bool:
        """Whether it can chat. Without a template it continues text."""
        return self._model.has_chat_template()

    @property
    def targets(self) -> list[str]:
        """The targets that are in use, such as `["gpu:0", "cpu"]`."""
        return self._model.targets()

    def encode(self, text: str) -> list[int]:
        """The tokens of a text, with any that the tokenizer puts around it."""
        return self._model.encode(text)

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of some tokens, without the special ones."""
        return self._model.decode(list(tokens))

    def apply_chat_template(self, messages: Iterable[Message]) -> str:
        """The prompt that the chat template makes of a conversation."""
        return self._model.apply_chat_template(pairs_of(messages))

    def chat(self, messages: Iterable[Message] = ()) -> "Chat":
        """Starts a conversation, perhaps with a system message or earlier turns."""
        check_process(self._process)
        return Chat(self._model.chat(), list(messages))

    def generate(
        self,
        prompt: Prompt,
        *,
        raw: bool = False,
        on_text: Callable[[str], object] | None = None,
        run_options: RunOptions | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Reply:
        """The reply to a text, to a list of messages, to token ids or to speech.

        A text is a user's message, unless it is `raw` or the model has no chat template.
        `on_text` is called with each new piece of the reply, and may return `False` to end it.
        """
        callback = (lambda _, text: on_text(text)) if on_text else None
        (reply,) = self.generate_batch(
            [prompt], raw=raw, on_text=callback, run_options=run_options, **options
        )
        return reply

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        *,
        raw: bool = False,
        on_text: Callable[[int, str], object] | None = None,
        run_options: RunOptions | None = None,
        **options: Unpack[GenerationOptions],
    ) -> list[Reply]:
        """As `generate` for several prompts. `on_text` first gets the number of the prompt."""
        check_process(self._process)
        if isinstance(prompts, str):
            raise InvalidInput("one prompt is for generate")
        replies = self._model.generate_batch(
            [native_prompt(prompt, raw) for prompt in prompts],
            all_options(options),
            on_text,
            cancellation_of(run_options),
        )
        return [Reply(*fields) for fields in replies]


class Chat:
    """A conversation, which keeps its KV cache between turns. `TextModel.chat` starts one."""

    def __init__(self, native: _native.Chat, messages: list[Message]) -> None:
        self._chat, self._process = native, os.getpid()
        self.messages = messages
        """The conversation so far, which may be changed in any way."""

    @property
    def reused_tokens(self) -> int:
        """How many tokens of the last turn's prompt were in the cache already."""
        return self._chat.reused_tokens()

    def send(
        self,
        text: str,
        *,
        on_text: Callable[[str], object] | None = None,
        run_options: RunOptions | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Reply:
        """Adds a user's message and the model's reply. If this raises, neither is added."""
        check_process(self._process)
        callback = (lambda _, piece: on_text(piece)) if on_text else None
        earlier, cancellation = pairs_of(self.messages), cancellation_of(run_options)
        reply = Reply(*self._chat.send(earlier, text, all_options(options), callback, cancellation))
        self.messages.append({"role": "user", "content": text})
        self.messages.append({"role": "assistant", "content": reply.text})
        return reply
