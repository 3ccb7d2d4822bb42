//! Ragged tensors: members of any shapes, as one vector of all their elements and a matrix, the layout.
//!
//! The layout has a row for each member: its number of elements, its rank, its sizes, and then zeros.

use std::sync::Arc;

use tachylite_ir::{HostKernel, Result, Tensor, bail, ensure, host_function};

/// The most axes of a member.
pub const MAX_RANK: usize = 8;

/// The length of a row of the layout.
pub const LAYOUT_WIDTH: usize = 2 + MAX_RANK;

/// The members, which share the memory of the elements.
pub fn members(elements: &Tensor, layout: &Tensor) -> Result<Vec<Tensor>> {
    let (dtype, mut bytes) = (elements.dtype(), elements.shared_bytes());
    let member = |row: &[i64]| {
        let sizes = row[2..][..row[1] as usize]
            .iter()
            .map(|&size| size as usize);
        let own = bytes.split_to(dtype.bytes_for(row[0] as usize));
        Tensor::from_shared(dtype, sizes.collect(), own)
    };
    layout
        .as_slice()?
        .chunks(LAYOUT_WIDTH)
        .map(member)
        .collect()
}

/// Maps the elements and the layout to the members' concatenation along an axis, which may be new.
pub fn concat(axis: i64, is_new: bool) -> Arc<dyn HostKernel> {
    host_function("concat_ragged", move |inputs, _| {
        let members = members(&inputs[0], &inputs[1])?;
        let Some(first) = members.first().map(Tensor::shape) else {
            bail!(InvalidInput, "the sequence is empty");
        };
        let rank = (first.len() + usize::from(is_new)) as i64;
        ensure!(
            (-rank..rank).contains(&axis),
            InvalidModel,
            "the axis {axis} is out of range for rank {rank}"
        );
        let axis = axis.rem_euclid(rank) as usize;
        let (outer, inner) = (&first[..axis], &first[axis + usize::from(!is_new)..]);
        let mut length = 0;
        for shape in members.iter().map(Tensor::shape) {
            ensure!(
                shape.len() == first.len() && shape.starts_with(outer) && shape.ends_with(inner),
                InvalidInput,
                "cannot join members of the shapes {first:?} and {shape:?}"
            );
            length += if is_new { 1 } else { shape[axis] };
        }
        let (shape, blocks) = ([outer, &[length], inner].concat(), outer.iter().product());
        if blocks == 1 || inputs[0].is_empty() {
            return Ok(vec![inputs[0].reshape(shape)?]);
        }
        let mut bytes = Vec::with_capacity(inputs[0].as_bytes().len());
        for block in 0..blocks {
            for member in members.iter().map(Tensor::as_bytes) {
                let size = member.len() / blocks;
                bytes.extend_from_slice(&member[block * size..][..size]);
            }
        }
        Ok(vec![Tensor::from_bytes(inputs[0].dtype(), shape, &bytes)?])
    })
}
