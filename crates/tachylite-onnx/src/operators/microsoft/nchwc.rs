//! The `com.microsoft.nchwc` domain, in which onnxruntime saves a convolutional network that it has
//! optimised at its highest level.
//!
//! There an image is stored as `[batch, channels / block, height, width, block]`, from a `ReorderInput` or a
//! first `Conv` to a `ReorderOutput`. Here it keeps ONNX's layout, with only its channels padded to whole
//! blocks, and the weights are put back in order. Targets then choose layouts as for any model.

use std::collections::HashSet;

use tachylite_frontend::Value;
use tachylite_ir::{Dim, Result, ensure, error};

use super::fused;
use crate::import::{Node, Outputs};
use crate::model::{NodeDefinition, Slot};
use crate::operators::control;
use crate::operators::convolution::convolve;

pub const DOMAIN: &str = "com.microsoft.nchwc";

/// The channels in a block. A file does not state this: onnxruntime takes it from the processor, both
/// when it writes and when it reads.
pub fn block_of_this_processor() -> Option<usize> {
    #[cfg(target_arch = "x86_64")]
    return Some(if is_x86_feature_detected!("avx512f") {
        16
    } else {
        8
    });
    #[cfg(not(target_arch = "x86_64"))]
    None
}

fn block(node: Node) -> Result<usize> {
    let known = (node.files().nchwc_block).filter(|block| matches!(block, 8 | 16));
    known.ok_or_else(|| error!(Unsupported, "{OTHER_PROCESSOR}"))
}

const OTHER_PROCESSOR: &str = "onnxruntime optimised the model for another kind of processor; \
    use the original, or one saved at ORT_ENABLE_EXTENDED";

/// Fails unless `padded` is `channels` rounded up to whole blocks.
fn require_blocks(node: Node, padded: &Dim, channels: &Dim) -> Result<()> {
    let block = block(node)?;
    let fits = node.tracer.equal(padded, channels.div_ceil(block) * block);
    ensure!(fits, Unsupported, "{OTHER_PROCESSOR}");
    Ok(())
}

fn channel_axis(node: Node) -> usize {
    if node.flag("channels_last", false) {
        3
    } else {
        1
    }
}

pub fn reorder_input(node: Node) -> Result<Value> {
    let x = node.input(0).move_axis(channel_axis(node), 1);
    let ([_, channels, _, _], block) = (x.sizes()?, block(node)?);
    Ok(x.resized(1, channels.div_ceil(block) * block))
}

pub fn reorder_output(node: Node) -> Result<Value> {
    let (x, channels) = (node.input(0), node.positive("channels", None)?);
    let [_, padded, _, _] = x.sizes()?;
    require_blocks(node, &padded, &channels.into())?;
    Ok(x.slice(1, 0, channels).move_axis(1, channel_axis(node)))
}

pub fn conv(node: Node) -> Result<Value> {
    let ([x, stored], block) = (node.inputs(), block(node)?);
    let [outputs, inputs, height, width] = stored.sizes()?;
    require_blocks(node, &outputs, &outputs)?;
    // The input channels of a depthwise or a first convolution are too few to be in blocks.
    let input_block = match node.tracer.less(&inputs, block) {
        true => 1,
        false => require_blocks(node, &inputs, &inputs).map(|()| block)?,
    };
    let (outer, inner) = (outputs.div_floor(block), inputs.div_floor(input_block));
    let blocks = stored.reshape(&[
        outer,
        inner,
        height,
        width,
        input_block.into(),
        block.into(),
    ]);
    let weights = (blocks.transpose(&[0, 5, 1, 4, 2, 3])).reshape(&stored.shape());
    fused::after_conv(node, convolve(node, x, weights.folded())?)
}

/// Among sorted nodes, makes an identity of each `Reshape` of an image in blocks. `of_domain` has the
/// `saved` slots of the nodes of this domain.
///
/// The ordinary nodes that onnxruntime leaves on such images are elementwise, or join whole blocks, and so
/// are right in either layout. But around one that may broadcast it reshapes to the five axes and back.
pub fn skip_reshapes(nodes: &mut [NodeDefinition], of_domain: &HashSet<Slot>) {
    let mut blocked = HashSet::new();
    for node in nodes {
        let reads_blocks = node.reads().any(|slot| blocked.contains(&slot));
        match &*node.origin.operator {
            _ if !reads_blocks && !of_domain.contains(&node.saved) => continue,
            "ReorderOutput" => continue,
            "Reshape" => node.lowering = |node| control::identity(node).into_items(),
            _ => {}
        }
        blocked.extend(node.outputs.iter().flatten().copied());
    }
}
