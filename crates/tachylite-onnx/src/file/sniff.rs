//! Format sniffing: names the files that turn up in place of an ONNX file, and says what to do.
//!
//! A signature is looked at only once a file has failed as ONNX, so no model is refused for it.

/// What a file is, and how to get an ONNX model instead.
pub(super) struct OtherFormat {
    pub kind: &'static str,
    pub remedy: &'static str,
}

const FROM_CHECKPOINT: &str = "it holds weights and no graph, so export the model to ONNX, as \
     `torch.onnx.export` or `optimum-cli export onnx` does";
const FROM_ORIGINAL: &str = "use the ONNX file that it was made from, or export one";
const FROM_PYTORCH: &str = "load it in PyTorch, and export it with `torch.onnx.export`";
const FROM_TENSORFLOW: &str = "convert it with tf2onnx";
const UNPACK: &str = "unpack it first";

/// What a download often leaves in place of a file. These starts are too long for data to have them
/// by chance.
pub(super) fn failed_download(bytes: &[u8]) -> Option<OtherFormat> {
    let starts_with = |text: &str| {
        (bytes.get(..text.len())).is_some_and(|start| start.eq_ignore_ascii_case(text.as_bytes()))
    };
    let (kind, remedy) = if starts_with("version https://git-lfs") {
        ("a Git LFS pointer", "fetch the file with `git lfs pull`")
    } else if starts_with("<!doctype html") {
        ("an HTML page", "download the file itself, not its page")
    } else {
        return None;
    };
    Some(OtherFormat { kind, remedy })
}

pub(super) fn identify(bytes: &[u8]) -> Option<OtherFormat> {
    let start = &bytes[..bytes.len().min(4096)];
    let found = || binary(start).or_else(|| text(start));
    failed_download(start).or_else(|| found().map(|(kind, remedy)| OtherFormat { kind, remedy }))
}

fn contains(bytes: &[u8], text: &str) -> bool {
    (bytes.windows(text.len())).any(|window| window == text.as_bytes())
}

fn binary(start: &[u8]) -> Option<(&'static str, &'static str)> {
    let at = |offset: usize, signature: &[u8]| {
        (start.get(offset..)).is_some_and(|rest| rest.starts_with(signature))
    };
    let is_zip = at(0, b"PK\x03\x04");
    Some(match start {
        _ if at(4, b"ORTM") => ("a model in onnxruntime's ORT format", FROM_ORIGINAL),
        _ if at(4, b"TFL3") => ("a TensorFlow Lite model", FROM_TENSORFLOW),
        [_, _, _, _, b'E', b'T', b'0'..=b'9', b'0'..=b'9', ..] => {
            ("an ExecuTorch program", FROM_ORIGINAL)
        }
        _ if at(0, b"ftrt") || at(0, b"ptrt") => ("a TensorRT engine", FROM_ORIGINAL),
        _ if at(0, b"GGUF") => (
            "a GGUF file",
            "it holds weights and no graph, so export the model that it was made from, as \
             `optimum-cli export onnx` does",
        ),
        // The length of a header in JSON, and that header.
        _ if at(4, b"\0\0\0\0{") => ("a safetensors file", FROM_CHECKPOINT),
        _ if at(0, b"\x89HDF\r\n") => ("an HDF5 file, such as a Keras model", FROM_TENSORFLOW),
        _ if at(0, b"\x93NUMPY") => ("a NumPy array", "that is an input, not a model"),
        _ if is_zip && (contains(start, "data.pkl") || contains(start, "/data/")) => {
            ("a PyTorch file", FROM_PYTORCH)
        }
        _ if is_zip && contains(start, "keras_version") => ("a Keras model", FROM_TENSORFLOW),
        _ if is_zip && contains(start, ".npy") => {
            ("a NumPy archive", "that is an input, not a model")
        }
        _ if is_zip => ("a ZIP archive", UNPACK),
        // The number that PyTorch pickled first, before it wrote ZIP archives.
        _ if at(0, b"\x80\x02\x8a\x0a\x6c\xfc") => ("a PyTorch file", FROM_PYTORCH),
        [0x80, 2..=5, ..] => (
            "a Python pickle",
            "load it in Python and export it, as skl2onnx does for scikit-learn",
        ),
        _ if at(0, b"\x1f\x8b") => ("a gzip file", "decompress it with `gunzip`"),
        _ if at(0, b"\x28\xb5\x2f\xfd") => ("a Zstandard file", "decompress it with `unzstd`"),
        _ if at(0, b"\xfd7zXZ\0") => ("an xz file", "decompress it with `unxz`"),
        _ if at(0, b"BZh") => ("a bzip2 file", "decompress it with `bunzip2`"),
        _ if at(0, b"7z\xbc\xaf") => ("a 7-Zip archive", UNPACK),
        _ if at(257, b"ustar") => ("a tar archive", UNPACK),
        _ => return None,
    })
}

fn text(start: &[u8]) -> Option<(&'static str, &'static str)> {
    let is_binary = |byte: &u8| byte.is_ascii_control() && !byte.is_ascii_whitespace();
    if start.iter().any(is_binary) {
        return None;
    }
    let text = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start);
    let mentions = |words: &[&str]| words.iter().any(|word| contains(text, word));
    let is_onnx = mentions(&["ir_version", "irVersion", "op_type", "opType"]);
    Some(match text.trim_ascii_start().first()? {
        b'{' if is_onnx => (
            "ONNX as JSON",
            "convert it with `onnx.save(onnx.load(FILE, format=\"json\"), \"model.onnx\")`",
        ),
        b'<' if is_onnx => (
            "ONNX in its textual syntax",
            "convert it with `onnx.save(onnx.load(FILE, format=\"onnxtxt\"), \"model.onnx\")`",
        ),
        _ if is_onnx => (
            "ONNX in protobuf's text format",
            "convert it with `onnx.save(onnx.load(FILE, format=\"textproto\"), \"model.onnx\")`",
        ),
        b'<' if mentions(&["<net "]) => ("an OpenVINO model", FROM_ORIGINAL),
        b'<' => (
            "an HTML or XML page",
            "download the file itself, not its page",
        ),
        _ if text.starts_with(b"7767517") => ("an ncnn model", FROM_ORIGINAL),
        b'{' => (
            "JSON text",
            "it may be a model's configuration, or a server's error",
        ),
        _ => ("text", "it may be a server's error, so read it"),
    })
}
