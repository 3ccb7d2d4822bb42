//! What a model says about itself.

use std::collections::BTreeMap;

/// The descriptive fields of an ONNX file. Any may be empty, and a [`Program`](crate::Program) has none.
/// Bytes that are not UTF-8 become U+FFFD.
///
/// ```
/// let model = tachylite::Model::load("examples/dense.onnx")?;
/// let labels = model.metadata()?.properties.remove("labels");
/// assert_eq!(labels, None);
/// # Ok::<(), tachylite::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metadata {
    /// The program that wrote the model.
    pub producer_name: String,
    /// That program's version.
    pub producer_version: String,
    /// The model's namespace, such as `org.example`.
    pub domain: String,
    /// The model's own version.
    pub version: Option<i64>,
    /// The model's documentation.
    pub description: String,
    /// The name of the main graph.
    pub graph_name: String,
    /// The main graph's documentation.
    pub graph_description: String,
    /// Whatever else the producer recorded, such as class names or a sample rate.
    pub properties: BTreeMap<String, String>,
}
