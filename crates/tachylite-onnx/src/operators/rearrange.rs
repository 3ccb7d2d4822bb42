//! Padding, cropping and reordering.

use tachylite_frontend::{Dependence, PadMode, Value};
use tachylite_ir::{DType, Dim, Padding, Reduction, Result, Scalar, error};

use super::window::{settings, stated_windows};
use crate::import::Node;

/// The axes that an attribute or input names, or else all.
pub fn chosen_axes<'a>(x: Value<'a>, axes: Option<&[i64]>) -> Result<Vec<usize>> {
    axes.map_or_else(|| Ok((0..x.rank()).collect()), |axes| x.axes(axes))
}

pub fn pad(node: Node) -> Result<Value> {
    let (x, tracer) = (node.input(0), node.tracer);
    let amounts = node
        .dims_from("pads", 1)?
        .ok_or_else(|| error!(InvalidModel, "the pads are missing"))?;
    let axes = chosen_axes(x, node.ints_from("axes", 3)?.as_deref())?;
    require!(
        amounts.len() == 2 * axes.len(),
        "{} pads do not fit {} axes",
        amounts.len(),
        axes.len()
    );
    let mut padding = vec![Padding::NONE; x.rank()];
    for (position, &axis) in axes.iter().enumerate() {
        let before = amounts[position].clone();
        let after = amounts[axes.len() + position].clone();
        padding[axis] = Padding { before, after };
    }

    let mode = node.choice("mode", &["constant", "reflect", "edge", "wrap"])?;
    if mode == "constant" {
        let stated = Scalar::from_f64(x.dtype(), node.float("value", 0.0));
        return Ok(match node.optional(2).filter(|value| value.count() != 0) {
            None => x.pad(&padding, stated),
            Some(value)
                if value.dependence() == Dependence::Constants && x.dtype() != DType::String =>
            {
                x.pad(&padding, value.cast(x.dtype()).to_scalar()?)
            }
            Some(value) => {
                let inside = tracer.number(DType::Bool, 1.0).broadcast_to(&x.shape());
                x.pad(&padding, stated)
                    .only_if(inside.pad(&padding, false.into()), value.reshape(&[]))
            }
        });
    }
    let mode = match mode {
        "edge" => PadMode::Edge,
        "wrap" => PadMode::Wrap,
        _ => PadMode::Reflect,
    };
    x.pad_from_self(&padding, mode)
}

pub fn center_crop_pad(node: Node) -> Result<Value> {
    let (mut x, sizes) = (node.input(0), node.input(1).to_dims()?);
    let axes = chosen_axes(x, node.ints("axes"))?;
    require!(
        sizes.len() == axes.len(),
        "{} sizes do not fit {} axes",
        sizes.len(),
        axes.len()
    );
    for (axis, size) in axes.into_iter().zip(sizes) {
        let growth = size - x.dim(axis);
        let before = if node.tracer.less(&growth, 0) {
            growth.div_ceil(2)
        } else {
            growth.div_floor(2)
        };
        x = x.pad_axis(axis, before.clone(), growth - before, 0.0);
    }
    Ok(x)
}

/// The size of a block, and whether its elements are next to each other among the channels.
fn blocks(node: Node) -> Result<(Dim, bool)> {
    Ok((
        node.positive("blocksize", None)?.into(),
        node.choice("mode", &["DCR", "CRD"])? == "CRD",
    ))
}

pub fn depth_to_space(node: Node) -> Result<Value> {
    let (x, (block, is_adjacent)) = (node.input(0), blocks(node)?);
    let [_, channels, _, _] = x.sizes()?;
    let depth = channels.div_floor(&block * &block);
    let spread = match is_adjacent {
        true => x
            .split_axis(1, &[depth, block.clone(), block])
            .transpose(&[0, 1, 4, 2, 5, 3]),
        false => x
            .split_axis(1, &[block.clone(), block, depth])
            .transpose(&[0, 3, 4, 1, 5, 2]),
    };
    Ok(spread.merge(4..6).merge(2..4))
}

pub fn space_to_depth(node: Node) -> Result<Value> {
    let (x, (block, is_adjacent)) = (node.input(0), blocks(node)?);
    let [_, _, height, width] = x.sizes()?;
    let tiles = x
        .split_axis(3, &[width.div_floor(&block), block.clone()])
        .split_axis(2, &[height.div_floor(&block), block]);
    let order = if is_adjacent {
        [0, 1, 3, 5, 2, 4]
    } else {
        [0, 3, 5, 1, 2, 4]
    };
    Ok(tiles.transpose(&order).merge(1..4))
}

pub fn reverse_sequence(node: Node) -> Result<Value> {
    let [x, lengths] = node.inputs();
    let batch = x.axis(node.int("batch_axis", 1))?;
    let time = x.axis(node.int("time_axis", 0))?;
    require!(
        batch + time == 1,
        "the batch and time axes must be the first two"
    );
    let steps = node.tracer.iota(DType::I64, x.dim(time)).along(time, 2);
    let lengths = lengths
        .lengths("sequence length", &x.dim(batch), &x.dim(time))
        .along(batch, 2);
    let mut coordinates = [node.tracer.iota(DType::I64, x.dim(batch)).along(batch, 2); 2];
    coordinates[time] = steps.replace_if(steps.less(lengths), lengths - 1 - steps);
    Ok(x.gather_points(&coordinates))
}

pub fn col2im(node: Node) -> Result<Value> {
    let (x, tracer, image) = (node.input(0), node.tracer, node.input(1).to_dims()?);
    let block: Vec<_> = node
        .input(2)
        .to_ints()?
        .iter()
        .map(|&size| size.max(0) as usize)
        .collect();
    require!(
        block.len() == image.len(),
        "the image and the block differ in rank"
    );
    let [batch, rows, _] = x.sizes()?;
    let (rank, pixels) = (image.len(), image.iter().product::<Dim>());
    let (mut places, mut inside) = (
        tracer.number(DType::I64, 0.0),
        tracer.number(DType::Bool, 1.0),
    );
    for (axis, (window, size)) in stated_windows(node, &block)?.iter().zip(&image).enumerate() {
        let mut shape = vec![Dim::ONE; 2 * rank];
        (shape[axis], shape[rank + axis]) = (window.size.into(), window.output_size(size));
        let taps = tracer.taps(window, size).transposed().reshape(&shape);
        (places, inside) = (places * size + taps, inside & taps.is_within(size));
    }
    let channels = rows.div_floor(block.into_iter().product::<Dim>());
    let updates = x
        .upcast()
        .split_into(1, &channels)
        .transpose(&[2, 3, 0, 1])
        .merge(0..2);
    let zeros = tracer.zeros(updates.dtype(), &[pixels.clone(), batch, channels]);
    let sums = zeros.scatter(
        places.only_if(inside, pixels).flatten(),
        updates,
        Some(Reduction::Sum),
    );
    Ok(sums.cast(x.dtype()).move_axis(0, 2).split_axis(2, &image))
}

/// An operator that never left the experimental stage, but is in models converted from Core ML.
pub fn crop(node: Node) -> Result<Value> {
    let (x, border) = (node.input(0), settings(node, "border", 4, 0)?);
    let mut sizes = [
        x.dim(2) - border[1] - border[3],
        x.dim(3) - border[0] - border[2],
    ];
    if node.ints("scale").is_some_and(|scale| !scale.is_empty()) {
        let scale = settings(node, "scale", 2, 0)?;
        sizes = [scale[0].into(), scale[1].into()];
    }
    Ok(x.slice(2, border[1], &sizes[0])
        .slice(3, border[0], &sizes[1]))
}

/// PyTorch's `Tensor.unfold`: the windows along an axis, with their elements along a new last one.
pub fn unfold(node: Node) -> Result<Value> {
    let x = node.input(0);
    let axis = x.axis(node.int("dim", -1))?;
    let (size, step) = (
        node.positive("size", None)?,
        node.positive("step", Some(1))?,
    );
    let spare = x.dim(axis) - size;
    if node.tracer.less(&spare, 0) {
        let message = format!("a window of {size} does not fit axis {axis} of {x}");
        return Err(node.tracer.shape_error(&[&spare], message));
    }
    let starts = node.tracer.iota(DType::I64, spare.div_floor(step) + 1) * step as i64;
    let taps = starts.unsqueeze(1) + node.tracer.iota(DType::I64, size);
    Ok(x.gather(axis, taps).move_axis(axis + 1, x.rank()))
}
