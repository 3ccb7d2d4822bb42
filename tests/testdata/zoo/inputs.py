"""What the models take: the names of the dynamic axes, and seeded values at two shapes."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from testdata.data_sets import Array, Arrays


class Inputs(Protocol):
    """What a family of models takes."""

    def axes(self) -> dict[str, dict[int, str]]:
        """The names of the dynamic axes of each input, in the order the model takes them."""

    def timed(self, batch: int) -> Arrays:
        """Inputs of the shape that benchmarks use."""

    def irregular(self) -> Arrays:
        """Inputs that differ from `timed(1)` in every dynamic axis."""


@dataclass(frozen=True)
class Pixels:
    """A batch of normalised pictures or clips."""

    shape: tuple[int, ...] = (3, 224, 224)

    def axes(self) -> dict[str, dict[int, str]]:
        return {"pixels": {0: "batch"}}

    def timed(self, batch: int) -> Arrays:
        random = np.random.default_rng(batch)
        noise = random.standard_normal((batch, *self.shape))
        # Pooling averages white noise away. A tint for each picture keeps their outputs apart, so
        # that mixing up two entries of a batch shows.
        tint = random.standard_normal((batch, self.shape[0]) + (1,) * (len(self.shape) - 1))
        return {"pixels": (0.8 * noise + 0.5 * tint).astype(np.float32)}

    def irregular(self) -> Arrays:
        return self.timed(2)


@dataclass(frozen=True)
class Tokens:
    """A batch of token sequences in BERT's vocabulary."""

    length: int = 128

    def axes(self) -> dict[str, dict[int, str]]:
        names = ("input_ids", "attention_mask", "token_type_ids")
        return {name: {0: "batch", 1: "sequence"} for name in names}

    def timed(self, batch: int) -> Arrays:
        return self._padded([self.length] * batch)

    def irregular(self) -> Arrays:
        return self._padded([19, 7, 12])

    def _padded(self, lengths: list[int]) -> Arrays:
        positions = np.arange(max(lengths))
        ends = np.array(lengths)[:, None]
        mask = (positions < ends).astype(np.int64)
        # Identifiers below 1000 are reserved and mostly untrained.
        words = np.random.default_rng(len(lengths)).integers(1000, 30000, mask.shape)
        segments = positions >= ends // 2
        return dict(zip(self.axes(), (words * mask, mask, segments * mask), strict=True))


@dataclass(frozen=True)
class History:
    """New tokens for a decoder, and its keys and values for the tokens before them."""

    layers: int
    heads: int
    head_size: int
    vocabulary: int

    def cache(self, prefix: str) -> list[str]:
        layers = range(self.layers)
        return [f"{prefix}.{layer}.{part}" for layer in layers for part in ("key", "value")]

    def axes(self) -> dict[str, dict[int, str]]:
        return {
            "input_ids": {0: "batch", 1: "sequence"},
            "attention_mask": {0: "batch", 1: "total"},
            "position_ids": {0: "batch", 1: "sequence"},
            **{name: {0: "batch", 2: "past"} for name in self.cache("past_key_values")},
        }

    def timed(self, batch: int) -> Arrays:
        return self._after(128, 1, np.ones((batch, 129), np.int64))

    def irregular(self) -> Arrays:
        mask = np.ones((2, 12), np.int64)
        mask[1, :2] = 0
        return self._after(7, 5, mask)

    def _after(self, past: int, new: int, mask: Array) -> Arrays:
        random, batch = np.random.default_rng(past), len(mask)
        shape = (batch, self.heads, past, self.head_size)
        return {
            "input_ids": random.integers(0, self.vocabulary, (batch, new)),
            "attention_mask": mask,
            "position_ids": mask.cumsum(1)[:, past:] - 1,
            **{
                name: random.standard_normal(shape, np.float32)
                for name in self.cache("past_key_values")
            },
        }


@dataclass(frozen=True)
class Field:
    """One input. Its axes are sizes or names; it holds indices if there is a `limit`."""

    shape: tuple[int | str, ...]
    limit: int | None = None


@dataclass(frozen=True)
class Fields:
    """Any inputs that may be drawn independently of each other."""

    fields: dict[str, Field]
    sizes: dict[str, tuple[int, int]]
    """The timed and the irregular size of each named axis but `batch`."""

    def axes(self) -> dict[str, dict[int, str]]:
        return {
            name: {axis: size for axis, size in enumerate(field.shape) if isinstance(size, str)}
            for name, field in self.fields.items()
        }

    def timed(self, batch: int) -> Arrays:
        return self._draw({"batch": batch} | {name: pair[0] for name, pair in self.sizes.items()})

    def irregular(self) -> Arrays:
        return self._draw({"batch": 2} | {name: pair[1] for name, pair in self.sizes.items()})

    def _draw(self, sizes: dict[str, int]) -> Arrays:
        random = np.random.default_rng(sizes["batch"])
        arrays: Arrays = {}
        for name, field in self.fields.items():
            shape = [sizes[size] if isinstance(size, str) else size for size in field.shape]
            if field.limit is None:
                arrays[name] = random.standard_normal(shape, np.float32)
            else:
                arrays[name] = random.integers(0, field.limit, shape)
        return arrays
