"""English text that needs no download: the language reference that ships with Python."""

import re
import textwrap
from pydoc_data.topics import topics


def paragraphs() -> list[str]:
    """Each once, without code, tables, lists or headings."""
    blocks = (block for name in sorted(topics) for block in topics[name].split("\n\n"))
    unindented = (block for block in blocks if block == textwrap.dedent(block))
    lines = (" ".join(block.split()) for block in unindented)
    return list(dict.fromkeys(line for line in lines if re.fullmatch(r"[A-Z][^|>]{80,}\.", line)))


def sentences(paragraphs: list[str], count: int) -> list[str]:
    """Up to `count` different ones of 5 to 30 words, taken evenly from all the paragraphs."""
    parts = (part for text in paragraphs for part in re.split(r"(?<=\.) (?=[A-Z])", text))
    suited = list(dict.fromkeys(part for part in parts if 5 <= len(part.split()) <= 30))
    return suited[:: max(1, len(suited) // count)][:count]
