"""How each client is prepared, and how its library is replaced."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import onnx
import onnxruntime
from huggingface_hub import hf_hub_download, snapshot_download

HERE = Path(__file__).parent
ONNXRUNTIME = next((Path(onnxruntime.__file__).parent / "capi").glob("libonnxruntime.so.*"))


@dataclass
class Places:
    installed: Path
    """What xtask has installed."""
    scratch: Path
    """A new folder in that, with the small models."""
    library: Path
    """Tachylite's."""


@dataclass
class Client:
    command: list[str | Path]
    slot: Path
    """The file that the client loads as its library."""
    original: Path = ONNXRUNTIME
    """The library that it comes with."""
    environment: dict[str, str | Path] = field(default_factory=dict)
    tolerance: float = 1e-4
    """For the numbers of a line, as a share of the largest."""


def build(places: Places, program: str, name: str, *options: str) -> Path:
    """A C++ file, linked against onnxruntime's own library."""
    headers = places.installed / "c-headers/include/onnxruntime/core/session"
    source, path = HERE / f"cpp/{program}.cc", places.scratch / name
    if not path.exists():
        command = ["c++", "-std=c++17", "-pthread", f"-I{headers}", *options]
        subprocess.run([*command, source, ONNXRUNTIME, "-o", path], check=True)
    return path


def compiled(places: Places, program: str, *arguments: str | Path) -> Client:
    options = {"calls": ["-O1"], "custom": ["-Wl,--export-dynamic-symbol=RegisterCustomOps"]}
    path = build(places, program, program, *options.get(program, []))
    slot = places.scratch / "libonnxruntime.so.1"
    search = os.pathsep.join(filter(None, [str(slot.parent), os.getenv("LD_LIBRARY_PATH")]))
    return Client([path, places.scratch, *arguments], slot, environment={"LD_LIBRARY_PATH": search})


def custom(places: Places) -> Client:
    library = build(places, "custom", "libcustom.so", "-shared", "-fPIC")
    return compiled(places, "custom", library)


def linked_copy(places: Places, name: str, library: str) -> tuple[Path, Path, Path]:
    """A copy of an installed folder, the library's place in that, and the original library."""
    source, copy = places.installed / name, places.scratch / name
    shutil.copytree(source, copy, copy_function=os.link)
    original = next(source.glob(library))
    return copy, copy / original.relative_to(source), original


def minilm() -> Path:
    files = ["*.json", "onnx/model.onnx"]
    return Path(snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=files))


def node(places: Places) -> Client:
    machine = {"x86_64": "x64", "aarch64": "arm64"}[os.uname().machine]
    library = f"node_modules/onnxruntime-node/bin/*/linux/{machine}/libonnxruntime.so.1"
    copy, slot, original = linked_copy(places, "c-node", library)
    command: list[str | Path] = ["node", HERE / "node.cjs", places.scratch, minilm()]
    return Client(command, slot, original, {"NODE_PATH": copy / "node_modules"})


def rust(places: Places) -> Client:
    slot = places.scratch / "libonnxruntime.so"
    program = places.installed / "c-rust/target/debug/client"
    return Client([program, places.scratch, minilm()], slot, environment={"ORT_DYLIB_PATH": slot})


def sherpa(places: Places) -> Client:
    """sherpa-onnx takes a voice's settings from the model's metadata, and its words from a list."""
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    model = onnx.load(hf_hub_download("rhasspy/piper-voices", name))
    config = json.loads(Path(hf_hub_download("rhasspy/piper-voices", f"{name}.json")).read_bytes())
    about = {"model_type": "vits", "comment": "piper", "language": "English", "add_blank": "1"}
    about |= {"n_speakers": "1", "sample_rate": str(config["audio"]["sample_rate"])}
    onnx.helper.set_model_props(model, about)
    onnx.save(model, places.scratch / "voice.onnx")
    tokens = (f"{token} {ids[0]}\n" for token, ids in config["phoneme_id_map"].items())
    (places.scratch / "tokens.txt").write_text("".join(tokens), "utf-8")
    words = {"lava": "lavə", "cools": "kulz", "into": "intu", "glass": "ɡlæs"}  # noqa: RUF001
    lexicon = (f"{word} {' '.join(sounds)}\n" for word, sounds in words.items())
    (places.scratch / "lexicon.txt").write_text("".join(lexicon), "utf-8")

    copy, slot, original = linked_copy(places, "c-sherpa", "sherpa_onnx/lib/libonnxruntime.so")
    command: list[str | Path] = [sys.executable, HERE / "speak.py", places.scratch]
    return Client(command, slot, original, {"PYTHONPATH": copy}, tolerance=1e-3)


def genai(places: Places, tokens: int, *models: Path) -> Client:
    """onnxruntime-genai loads the library that it finds in the Python package `onnxruntime`."""
    package = places.scratch / "packages/onnxruntime"
    (package / "capi").mkdir(parents=True, exist_ok=True)
    (package / "__init__.py").touch()
    search = f"{package.parent}{os.pathsep}{places.installed / 'genai'}"
    command: list[str | Path] = [sys.executable, HERE / "generate.py", str(tokens), *models]
    return Client(command, package / "capi/libonnxruntime.so", environment={"PYTHONPATH": search})


def exported(places: Places, *names: str) -> list[Path]:
    return [places.installed / f"exports/genai_{name}" for name in names]


CLIENTS: dict[str, Callable[[Places], Client]] = {
    "cpp": lambda places: compiled(places, "tour"),
    "custom": custom,
    "genai": lambda places: genai(places, 20, *exported(places, "llama_cpu_f32")),
    "calls": lambda places: compiled(places, "calls", "100000", "200"),
    "node": node,
    "rust": rust,
    "sherpa": sherpa,
    "smollm": lambda places: genai(places, 64, places.installed / "c-smollm/SmolLM2-135M"),
}
