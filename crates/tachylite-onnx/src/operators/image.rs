//! Decoding image files, which takes the cargo feature `images`.

use tachylite_frontend::Value;
use tachylite_ir::Result;

use crate::import::Node;

#[cfg(feature = "images")]
pub fn decode(node: Node) -> Result<Value> {
    use tachylite_host::{Channels, decode_image};
    use tachylite_ir::DType;

    let file = node.input(0);
    require!(file.dtype() == DType::U8, "takes bytes, not {file}");
    let channels = match node.choice("pixel_format", &["RGB", "BGR", "Grayscale"])? {
        "RGB" => Channels::Rgb,
        "BGR" => Channels::Bgr,
        _ => Channels::Gray,
    };
    Ok(node.call_unranked(decode_image(channels), &[file], &[DType::U8])?[0])
}

#[cfg(not(feature = "images"))]
pub fn decode(_: Node) -> Result<Value> {
    tachylite_ir::bail!(Unsupported, "decoding needs the cargo feature `images`")
}
