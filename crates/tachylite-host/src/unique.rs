//! Finding distinct elements or rows by hashing. Only the distinct ones are sorted.

use std::hash::Hash;
use std::sync::Arc;

use foldhash::HashMap;
use tachylite_ir::{DType, HostKernel, Tensor, host_function};

use crate::keys::{map_floats, map_integers, ordered_bits};

/// Groups equal elements, or with `by_rows` equal slices along the first axis. All NaNs are equal, and
/// above every number.
///
/// Gives three vectors of `i64`: where each group first occurs, the group of each item, and the size
/// of each group. Groups are in ascending order if `is_sorted`, and else in order of appearance.
pub fn unique(by_rows: bool, is_sorted: bool) -> Arc<dyn HostKernel> {
    host_function("unique", move |inputs, _| {
        let (items, all) = (&inputs[0], 0..inputs[0].len());
        let rows = by_rows.then(|| items.shape()[0]);
        let vectors = match items.dtype() {
            DType::String => group_rows(&items.to_strings()?, rows, is_sorted),
            dtype => {
                let sign = u64::from(dtype.is_signed_integer()) << 63;
                let ordered = match dtype.is_float() {
                    true => map_floats(items, all, ordered_bits),
                    false => map_integers(items, all, |integer| integer as u64 ^ sign),
                };
                group_rows(&ordered, rows, is_sorted)
            }
        };
        Ok(vectors.map(Tensor::vector).into())
    })
}

fn group_rows<T: Copy + Ord + Hash>(
    elements: &[T],
    rows: Option<usize>,
    is_sorted: bool,
) -> [Vec<i64>; 3] {
    let Some(rows) = rows else {
        return group(elements.iter().copied(), is_sorted);
    };
    let width = elements.len() / rows.max(1);
    let rows = (0..rows).map(|row| &elements[row * width..][..width]);
    group(rows, is_sorted)
}

fn group<T: Ord + Hash>(items: impl Iterator<Item = T>, is_sorted: bool) -> [Vec<i64>; 3] {
    let (mut groups, mut firsts, mut sizes) = (HashMap::default(), Vec::new(), Vec::new());
    let mut inverse = Vec::from_iter(items.zip(0..).map(|(item, position)| {
        let group = *groups.entry(item).or_insert_with(|| {
            firsts.push(position);
            sizes.push(0);
            firsts.len() - 1
        });
        sizes[group] += 1;
        group as i64
    }));
    if !is_sorted {
        return [firsts, inverse, sizes];
    }
    let mut order = Vec::from_iter(groups);
    order.sort_unstable();
    let mut ranks = vec![0; order.len()];
    for ((_, group), rank) in order.iter().zip(0..) {
        ranks[*group] = rank;
    }
    for group in &mut inverse {
        *group = ranks[*group as usize];
    }
    let sorted = |values: &[i64]| order.iter().map(|(_, group)| values[*group]).collect();
    [sorted(&firsts), inverse, sorted(&sizes)]
}
