//! Schema checks: refusing a node that has more inputs or attributes than its operator reads.
//!
//! onnxruntime adds inputs and attributes to its operators without a new version, and one that is
//! passed over may change the result.

use tachylite_ir::{Result, bail, ensure};

use super::Operator;
use crate::model::{Attribute, Slot};

/// Attributes that do not bear on the result, each with the operator that it is so for.
const WITHOUT_EFFECT: &[(&str, Option<&str>)] = &[
    // Hints about memory and speed.
    ("consumed_inputs", None),
    ("nodes_hitrates", None),
    ("nodes_hitrates_as_tensor", None),
    ("chunk_size", Some("LinearAttention")),
    ("chunk_size", Some("com.microsoft.LinearAttention")),
    // Permission to do less: every output is made, sorted, and broadcast if need be.
    ("broadcast", None),
    ("output_sequence", None),
    ("sorted", Some("TopK")),
    (
        "mask_index_type",
        Some("com.microsoft.EmbedLayerNormalization"),
    ),
    // The type of the intermediate values, which is never narrower than `f32`.
    ("softmax_precision", Some("Attention")),
    ("stash_type", Some("GroupNormalization")),
    ("stash_type", Some("Range")),
    ("accuracy_level", Some("com.microsoft.MatMulNBits")),
    ("accuracy_level", Some("com.microsoft.MatMulNBitsMlp")),
    ("accuracy_level", Some("com.microsoft.MatMulNBitsQkv")),
    ("accuracy_level", Some("com.microsoft.QMoE")),
    // The type of members that there are none of.
    ("type", Some("Optional")),
    ("dtype", Some("SequenceEmpty")),
    // How the model is trained.
    ("is_test", Some("Dropout")),
    ("ratio", Some("Dropout")),
    ("multi_class", Some("ai.onnx.ml.LinearClassifier")),
    ("training_mode", Some("com.microsoft.MatMulBnb4")),
    // Permission for more tokens than the tables of angles have rows.
    ("is_packed_batching", None),
    // onnxruntime accepts it, and applies it nowhere.
    ("scale", Some("com.microsoft.RotaryEmbedding")),
    // Whether the decoder has outputs that only `cross_qk`, which is refused, would need.
    (
        "decoder_output_cross_qk",
        Some("com.microsoft.WhisperBeamSearch"),
    ),
    // A setting of `do_rotary`, which is refused.
    ("rotary_embedding_dim", Some("com.microsoft.Attention")),
];

/// The schemas of these let a node have any attribute, and give no meaning to the others.
const TAKE_ANY_ATTRIBUTE: [&str; 2] = ["LayerNormalization", "SimplifiedLayerNormalization"];

impl Operator {
    /// Fails if a node has an input or an attribute that the lowering knows nothing of.
    pub fn check_schema(
        &self,
        inputs: &[Option<Slot>],
        attributes: &[(String, Attribute)],
    ) -> Result<()> {
        if let Some(last) = inputs.iter().rposition(Option::is_some) {
            ensure!(
                last < self.inputs,
                Unsupported,
                "input {last} is not supported"
            );
        }
        match attributes.iter().find(|(name, _)| !self.knows(name)) {
            Some((name, _)) => bail!(Unsupported, "the attribute {name:?} is not supported"),
            None => Ok(()),
        }
    }

    fn knows(&self, attribute: &str) -> bool {
        let mut read = self.attributes.iter().flat_map(|names| names.split(' '));
        let is_this = |&(name, operator): &(&str, Option<&str>)| {
            name == attribute && operator.is_none_or(|operator| operator == self.name)
        };
        // Tools keep notes of their own under names that start with an underscore.
        read.any(|name| name == attribute)
            || WITHOUT_EFFECT.iter().any(is_this)
            || attribute.starts_with('_')
            || TAKE_ANY_ATTRIBUTE.contains(&self.name)
    }
}
