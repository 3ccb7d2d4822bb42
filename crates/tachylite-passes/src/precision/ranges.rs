//! Measuring the values that reach each layer.
//!
//! What is measured with one plan must serve all others, whose instructions are numbered
//! differently and whose nodes need have no names. So a layer is known by its weights.

use std::collections::BTreeMap;
use std::sync::Arc;

use tachylite_ir::{Constant, Contents, DType, Module, Op, Reduction, Result, ValueId};

use super::layer::Layer;
use crate::recipe::axes_but;
use crate::rewrite::{Rewriter, Step};

/// For each layer's key, the lowest and the highest value in each channel of its input.
pub type Ranges = BTreeMap<u64, Vec<[f32; 2]>>;

/// The module with two more outputs for each layer, and the layers' keys. The outputs are the
/// lowest and the highest value in each channel of the layer's input, as `f32`.
///
/// Layers within branches and loops are left out.
pub fn observe_ranges(module: &Module) -> Result<(Module, Vec<u64>)> {
    let mut rewriter = Rewriter::new(module, &[]);
    let (mut keys, mut observed) = (Vec::new(), Vec::new());
    let unchanged = |_, nested: &Module| Ok(nested.clone());
    let outputs = rewriter.walk(unchanged, |rewriter, step| {
        let Step {
            value,
            mut op,
            inputs,
        } = step;
        let mut added_members = 0..0;
        if let Op::RunOnTarget { body, .. } = &mut op {
            let (extended, inner_keys) = observe_ranges(body)?;
            added_members = body.outputs().len()..extended.outputs().len();
            *body = Arc::new(extended);
            keys.extend(inner_keys);
        }
        let copy = rewriter.emit(op, &inputs)?;
        for index in added_members {
            observed.push(rewriter.emit(Op::GetTupleElem { index }, &[copy])?);
        }
        if let Some(layer) = Layer::find(module, value) {
            keys.push(key_of(layer.weights));
            for reduction in [Reduction::Min, Reduction::Max] {
                observed.push(by_channel(rewriter, reduction, inputs[0], &layer)?);
            }
        }
        Ok(copy)
    })?;
    Ok((rewriter.finish(&[outputs, observed].concat())?, keys))
}

fn by_channel(
    rewriter: &mut Rewriter<'_>,
    reduction: Reduction,
    input: ValueId,
    layer: &Layer<'_>,
) -> Result<ValueId> {
    let axes = axes_but(layer.channels, rewriter.ty(input).rank());
    let reduced = rewriter.emit(Op::Reduce { reduction, axes }, &[input])?;
    rewriter.cast(reduced, DType::F32)
}

/// A digest of some weights. Saved models hold these, so it depends on nothing that a release of
/// Rust could change. Layers that share a key share their ranges, which is safe.
pub(super) fn key_of(weights: &Constant) -> u64 {
    /// Enough to tell weights apart without paging them all in.
    const SAMPLES: usize = 32;
    const SAMPLE_BYTES: usize = 16;
    /// Bounds the walk through a recipe whose steps are shared many times.
    const MAX_STEPS: usize = 256;

    let mut digest = Digest::default();
    let mut pending = vec![weights];
    for _ in 0..MAX_STEPS {
        let Some(constant) = pending.pop() else {
            break;
        };
        (constant.shape().iter()).for_each(|&size| digest.add_number(size as i64));
        match constant.contents() {
            Contents::Stored(bytes) => {
                for piece in bytes.chunks(bytes.len().div_ceil(SAMPLES).max(SAMPLE_BYTES)) {
                    digest.add(&piece[..piece.len().min(SAMPLE_BYTES)]);
                }
            }
            Contents::Recipe { op, inputs } => {
                if let Op::Slice(slice) = op {
                    digest.add_number(slice.start.as_constant().unwrap_or(0));
                }
                pending.extend(inputs);
            }
        }
    }
    digest.0
}

/// The 64-bit FNV-1a hash.
struct Digest(u64);

impl Default for Digest {
    fn default() -> Self {
        Self(0xcbf2_9ce4_8422_2325)
    }
}

impl Digest {
    fn add(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            self.0 = (self.0 ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
        }
    }

    fn add_number(&mut self, number: i64) {
        self.add(&number.to_le_bytes());
    }
}
