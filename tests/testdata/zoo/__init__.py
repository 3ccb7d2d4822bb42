"""The models that Tachylite is tested and timed on. Adding one is a builder and a row.

The model libraries take seconds to import, so each builder imports only its own.
"""

from testdata.zoo.kinds import KINDS
from testdata.zoo.named import NAMED

MODELS = NAMED | KINDS

GROUPS = {
    "all": list(MODELS),
    "named": list(NAMED),
    "kinds": list(KINDS),
}


def expand(names: list[str]) -> list[str]:
    """The models that `names` stand for, each once."""
    return list(dict.fromkeys(model for name in names for model in GROUPS.get(name, [name])))
