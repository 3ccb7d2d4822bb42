//! Min-max calibration: measuring the values that reach each layer.
//!
//! What is measured with one plan must serve all others, whose instructions are numbered
//! differently and whose nodes need have no names. So a layer is known by its weights.

use std::collections::BTreeMap;
use std::sync::Arc;

use tachylite_ir::{Constant, Contents, DType, Module, Op, Reduction, Result, ValueId};

use super::layer::Layer;
use crate::lazy::axes_but;
use crate::rewrite::Rewriter;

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
    let outputs = rewriter.walk(unchanged, |rewriter, value, mut op, inputs| {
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

/// A digest of some weights: their shape, the largest stored tensor that they are made from, and
/// where they are cut from it. Layers that share a key share their ranges, which is safe.
///
/// Saved models hold these. So it leaves out the other steps of a lazy constant, which change with
/// the passes, and depends on nothing that a release of Rust could change.
pub(super) fn key_of(weights: &Constant) -> u64 {
    /// Bounds the walk through a lazy constant whose steps are shared many times.
    const MAX_STEPS: usize = 256;

    let (mut largest, mut starts) = ((0, 0), 0_i64);
    let mut pending = vec![weights];
    for _ in 0..MAX_STEPS {
        let Some(constant) = pending.pop() else {
            break;
        };
        match constant.contents() {
            Contents::Stored(bytes) => largest = largest.max((bytes.len(), sample(bytes))),
            Contents::Lazy {
                op: Op::Slice(slice),
                ..
            } => {
                starts = starts.wrapping_add(slice.start.as_constant().unwrap_or(0));
            }
            _ => {}
        }
        pending.extend(constant.contents().parts());
    }
    let sizes = weights.shape().iter().map(|&size| size as u64);
    let numbers = sizes.chain([largest.1, starts as u64]);
    digest(numbers.flat_map(u64::to_le_bytes))
}

/// A digest of enough bytes to tell weights apart, without paging them all in.
fn sample(bytes: &[u8]) -> u64 {
    const SAMPLES: usize = 32;
    const SAMPLE_BYTES: usize = 16;
    let pieces = bytes.chunks(bytes.len().div_ceil(SAMPLES).max(SAMPLE_BYTES));
    digest(pieces.flat_map(|piece| piece.iter().copied().take(SAMPLE_BYTES)))
}

/// The 64-bit FNV-1a hash.
fn digest(bytes: impl Iterator<Item = u8>) -> u64 {
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
    })
}
