//! Canonicalisation of chains of views. Broadcasts sink, so that work is done before it is repeated.

use tachylite_ir::{Dim, Layout, Op, Slice, ValueId, permuted};

use crate::rewrite::{Rewriter, Rewritten, Rule, need, splat_value};

pub(super) const RULES: &[Rule] = &[
    drop_identity,
    merge_consecutive_views,
    transpose_unit_axes,
    view_splat,
    view_before_broadcast,
    cancel_chain,
    compute_before_broadcast,
];

fn drop_identity(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    let keeps_order = match rewriter.op(value) {
        Op::Reshape(_) | Op::Broadcast(_) => true,
        Op::Transpose(permutation) => permutation.is_sorted(),
        Op::Slice(slice) => slice.step == 1 && slice.start == 0,
        _ => false,
    };
    need!(keeps_order);
    let input = rewriter.input(value);
    Ok((rewriter.ty(input) == rewriter.ty(value)).then_some(input))
}

/// Two views of one kind are one view.
fn merge_consecutive_views(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(rewriter.op(value).is_view());
    let input = rewriter.input(value);
    let merged = match (rewriter.op(input), rewriter.op(value)) {
        (Op::Reshape(_), outer @ Op::Reshape(_)) | (Op::Broadcast(_), outer @ Op::Broadcast(_)) => {
            outer.clone()
        }
        (Op::Transpose(inner), Op::Transpose(outer)) => Op::Transpose(permuted(inner, outer)),
        (Op::Slice(inner), Op::Slice(outer)) if inner.axis == outer.axis => {
            need!(let Some(step) = inner.step.checked_mul(outer.step));
            Op::Slice(Slice {
                start: &inner.start + &outer.start * inner.step,
                step,
                ..outer.clone()
            })
        }
        _ => return Ok(None),
    };
    rewriter.emit(merged, &[rewriter.input(input)]).map(Some)
}

/// Moving only axes of size 1 moves no element.
fn transpose_unit_axes(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Op::Transpose(permutation) = rewriter.op(value));
    let input = rewriter.input(value);
    let shape = &rewriter.ty(input).shape;
    let moved = permutation.iter().filter(|&&axis| shape[axis] != 1);
    need!(moved.is_sorted());
    let reshape = Op::Reshape(rewriter.shape(value));
    rewriter.emit(reshape, &[input]).map(Some)
}

/// Any view of one repeated scalar is that scalar repeated.
fn view_splat(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(rewriter.op(value).is_view());
    let input = rewriter.input(value);
    need!(let Op::Broadcast(_) = rewriter.op(input));
    need!(let Some(scalar) = splat_value(rewriter, input));
    rewriter.splat(scalar, &rewriter.shape(value)).map(Some)
}

fn view_before_broadcast(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(rewriter.op(value).is_view());
    let input = rewriter.input(value);
    need!(let Op::Broadcast(repeated) = rewriter.op(input));
    let source = rewriter.input(input);
    let viewed = match rewriter.op(value).clone() {
        Op::Slice(slice) if rewriter.ty(source).shape[slice.axis] == 1 => source,
        op @ (Op::Slice(_) | Op::Transpose(_)) => rewriter.emit(op, &[source])?,
        Op::Reshape(shape) if !shape.contains(&Dim::ZERO) => {
            let layout = Layout::contiguous(&rewriter.ty(source).shape).broadcast(repeated);
            need!(let Some(layout) = layout.reshape(&shape));
            // An axis that merges a repeated one with another has no such form.
            let unrepeated = |axis: usize| match layout.stride(axis)? == 0 {
                true => Some(Dim::ONE),
                false => Some(shape[axis].clone()),
            };
            need!(let Some(own) = (0..shape.len()).map(unrepeated).collect::<Option<Vec<_>>>());
            rewriter.reshape(source, &own)?
        }
        _ => return Ok(None),
    };
    rewriter.broadcast(viewed, &rewriter.shape(value)).map(Some)
}

/// Reshapes and transposes that leave every element where it was are one reshape.
fn cancel_chain(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    /// Enough for a transpose that is undone in two steps, each between reshapes.
    const LONGEST_CHAIN: usize = 7;
    let is_link = |link: &ValueId| matches!(rewriter.op(*link), Op::Reshape(_) | Op::Transpose(_));
    let input_of = |&link: &ValueId| rewriter[link].inputs.first().copied();
    let links = std::iter::successors(Some(value), input_of).take_while(is_link);
    let links: Vec<_> = links.take(LONGEST_CHAIN).collect();
    let source = (3..=links.len()).rev().find_map(|length| {
        let source = rewriter.input(links[length - 1]);
        let stored = Layout::contiguous(&rewriter.ty(source).shape);
        let mut views = links[..length].iter().rev().map(|&link| rewriter.op(link));
        let layout = views.try_fold(stored, |layout, view| layout.view(view))?;
        layout.is_contiguous().then_some(source)
    });
    need!(let Some(source) = source);
    rewriter.reshape(source, &rewriter.shape(value)).map(Some)
}

/// An elementwise operator need not run along an axis on which all its inputs repeat.
fn compute_before_broadcast(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let &Op::Elementwise(op) = rewriter.op(value));
    let mut sources = Vec::new();
    for &input in &rewriter[value].inputs {
        need!(let Op::Broadcast(_) = rewriter.op(input));
        sources.push(rewriter.input(input));
    }
    let shape = rewriter.shape(value);
    let is_broadcast =
        |axis: usize| (sources.iter()).all(|&source| rewriter.ty(source).shape[axis] == 1);
    let needed = (0..shape.len())
        .filter(|&axis| is_broadcast(axis))
        .fold(shape.clone(), |needed, axis| needed.with(axis, 1));
    need!(needed != shape);
    for source in &mut sources {
        *source = rewriter.emit(Op::Broadcast(needed.clone()), &[*source])?;
    }
    let result = rewriter.emit(op, &sources)?;
    rewriter.emit(Op::Broadcast(shape), &[result]).map(Some)
}
