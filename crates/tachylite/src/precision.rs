//! The number formats that a session can compute in, and the passes that lead to each.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use tachylite_ir::{DType, Dim, Error, Module, Op, Result, Sizes, ValueId, ensure, error};
use tachylite_passes::{
    Ranges, Scope, convert_to_f32, convert_to_half, narrow_operands, quantize_layers,
    quantize_weights,
};

use crate::Model;
use crate::open_target::OpenTarget;

/// The number format that a model computes in. Its inputs and outputs always keep their types.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// The model's own types.
    #[default]
    Original,
    /// The model's `f16` and `bf16` arithmetic is done in `f32`.
    F32,
    /// `f32` weights and activations are stored as `f16` wherever that is safe, and on the CPU only
    /// where it is also quicker. Sums stay `f32`.
    F16,
    /// As [`F16`](Self::F16), with `bf16`: fewer digits, and the range of `f32`.
    BF16,
    /// With a [`Calibration`], matmuls and convolutions multiply 8-bit integers. Without
    /// one, the weights of matmuls are stored in 8 bits, and the arithmetic stays as it is.
    Int8,
    /// The weights of matmuls are stored in 4 bits, and the arithmetic stays as it is.
    Int4,
}

impl Precision {
    const ALL: [Self; 6] = [
        Self::Original,
        Self::F32,
        Self::F16,
        Self::BF16,
        Self::Int8,
        Self::Int4,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Original => "original",
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::Int8 => "int8",
            Self::Int4 => "int4",
        }
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|known| known.name() == name);
        found.ok_or_else(|| {
            let known = Self::ALL.map(Self::name).join(", ");
            error!(
                InvalidInput,
                "unknown precision {name:?}; give one of {known}"
            )
        })
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

/// The observed range of each layer's input, which [`Precision::Int8`] needs to quantise
/// activations. [`Session::calibrate`](crate::Session::calibrate) makes one. Cheap to clone.
#[derive(Clone, PartialEq)]
pub struct Calibration {
    pub(crate) ranges: Arc<Ranges>,
}

impl fmt::Debug for Calibration {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("Calibration"))
            .field("layers", &self.ranges.len())
            .finish_non_exhaustive()
    }
}

/// The error in a model's outputs when only one layer's precision is lowered.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LayerError {
    /// The operator of the node that the layer came from; may be empty.
    pub operator: String,
    /// The node's name, as [`Options::keep_precision`](crate::Options::keep_precision) takes it; may
    /// be empty.
    pub name: String,
    /// The norm of the change over the norm of the output, for the float output that changes most.
    /// Infinite if an element is no longer finite.
    pub error: f64,
}

/// The options that affect precision.
#[derive(Clone, Debug, Default)]
pub(crate) struct PrecisionOptions {
    pub precision: Precision,
    pub calibration: Option<Calibration>,
    pub kept_nodes: BTreeSet<String>,
}

impl PrecisionOptions {
    /// Checks that the model has the nodes that are to be kept.
    pub fn check(&self, model: &Model) -> Result<()> {
        if self.kept_nodes.is_empty() {
            return Ok(());
        }
        let nodes = model.nodes();
        let names: BTreeSet<_> = nodes.iter().map(|node| &*node.name).collect();
        for name in &self.kept_nodes {
            ensure!(
                !name.is_empty() && names.contains(name.as_str()),
                InvalidInput,
                "cannot keep the precision of {name:?}: no node has that name"
            );
        }
        Ok(())
    }

    pub fn quantizes(&self) -> bool {
        matches!(self.precision, Precision::Int8 | Precision::Int4)
    }

    /// All but the nodes that are kept.
    pub fn scope(&self) -> Scope<'_> {
        Scope::Except(&self.kept_nodes)
    }

    /// Converts the part of an optimised module that is in `scope`.
    pub fn convert(&self, module: &Module, scope: Scope<'_>, usage: Usage<'_>) -> Result<Module> {
        let to_half = |half| match usage.only_target() {
            Some(target) if !target.gains_from_half_activations() => {
                narrow_operands(module, half, scope, &|module, value| {
                    usage.may_read_cache(module, value) || usage.gains_from(half, module, value)
                })
            }
            _ => convert_to_half(module, half, scope),
        };
        match (self.precision, &self.calibration) {
            (Precision::Original, _) => Ok(module.clone()),
            (Precision::F32, _) => convert_to_f32(module, scope),
            (Precision::F16, _) => to_half(DType::F16),
            (Precision::BF16, _) => to_half(DType::BF16),
            (Precision::Int8, Some(seen)) => {
                quantize_layers(module, &seen.ranges, scope, &|module, value| {
                    usage.gains_from(DType::U8, module, value)
                })
            }
            (Precision::Int8, None) => quantize_weights(module, 8, scope),
            (Precision::Int4, _) => quantize_weights(module, 4, scope),
        }
    }
}

/// Where and how a module is to run, which decides the layers that gain from a lower precision.
#[derive(Clone, Copy)]
pub(crate) struct Usage<'a> {
    pub targets: &'a [OpenTarget],
    pub hints: &'a Sizes,
    /// Whether the session keeps its KV cache, which then has the lower precision.
    pub has_cache: bool,
}

impl Usage<'_> {
    /// The target that gets the work, unless placement may give some to a device.
    fn only_target(&self) -> Option<&OpenTarget> {
        let has_device = self.targets.iter().any(OpenTarget::is_device);
        self.targets.first().filter(|_| !has_device)
    }

    fn gains_from(&self, dtype: DType, module: &Module, contraction: ValueId) -> bool {
        /// What stands for a size that only a run can tell.
        const TYPICAL: usize = 64;

        let size = |dim: &Dim| dim.length(self.hints).unwrap_or(TYPICAL);
        let (op, inputs) = (&module[contraction].op, &module[contraction].inputs);
        let [input, weights, result] = [inputs[0], inputs[1], contraction]
            .map(|value| Vec::from_iter(module.ty(value).shape.iter().map(size)));
        (self.only_target())
            .is_none_or(|target| target.gains_from(dtype, op, [&input, &weights, &result]))
    }

    /// Widening a whole cache for each token would take longer than any kernel saves.
    fn may_read_cache(&self, module: &Module, contraction: ValueId) -> bool {
        let (op, inputs) = (&module[contraction].op, &module[contraction].inputs);
        let is_batched = matches!(op, Op::MatMul { .. }) && module.ty(inputs[1]).rank() > 2;
        self.has_cache && (is_batched || matches!(op, Op::Attention(_)))
    }
}
