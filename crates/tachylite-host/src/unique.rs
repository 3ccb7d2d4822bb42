//! Finding distinct elements or rows by a stable sort. Rows are compared where they lie, and only as
//! far as they agree.

use std::cmp::Ordering;
use std::sync::Arc;

use tachylite_ir::{DType, HostKernel, Scalar, Tensor, host_function};

use crate::keys::{map_floats, map_integers, ordered_bits};

/// Groups equal elements, or with `by_rows` equal slices along the first axis. All NaNs are equal, and
/// above every number.
///
/// Gives three vectors of `i64`: where each group first occurs, the group of each item, and the size
/// of each group. Groups are in ascending order if `is_sorted`, and else in order of appearance.
pub fn unique(by_rows: bool, is_sorted: bool) -> Arc<dyn HostKernel> {
    host_function("unique", move |inputs, _| {
        let (x, dtype) = (&inputs[0], inputs[0].dtype());
        let count = if by_rows { x.shape()[0] } else { x.len() };
        let width = x.len() / count.max(1);
        let vectors = match dtype {
            DType::String => group(rows(&x.to_strings()?, count), Ord::cmp, is_sorted),
            _ if width != 1 => {
                let compare = |left: &&[u8], right: &&[u8]| compare_rows(dtype, left, right);
                group(rows(x.as_bytes(), count), compare, is_sorted)
            }
            _ if dtype.is_float() => {
                group(map_floats(x, 0..count, ordered_bits), Ord::cmp, is_sorted)
            }
            _ => {
                let ordered = map_integers(x, 0..count, |value| ordered_integer(dtype, value));
                group(ordered, Ord::cmp, is_sorted)
            }
        };
        Ok(vectors.map(Tensor::vector).into())
    })
}

/// So many rows, which may be empty.
fn rows<T>(elements: &[T], count: usize) -> impl Iterator<Item = &[T]> {
    let width = elements.len() / count.max(1);
    (0..count).map(move |row| &elements[row * width..][..width])
}

/// Bits that are ordered as the integers of a type are.
fn ordered_integer(dtype: DType, value: i64) -> u64 {
    value as u64 ^ u64::from(dtype.is_signed_integer()) << 63
}

fn compare_rows(dtype: DType, left: &[u8], right: &[u8]) -> Ordering {
    /// Equal blocks of so many bytes are skipped at the speed of `memcmp`.
    const BLOCK: usize = 256;
    let ordered = |bytes| match Scalar::from_le_bytes(dtype, bytes) {
        float if dtype.is_float() => ordered_bits(float.to_f64()),
        integer => ordered_integer(dtype, integer.to_i64()),
    };
    let differing = |left, right, size| {
        let pairs = <[u8]>::chunks(left, size).zip(<[u8]>::chunks(right, size));
        pairs.filter(|(left, right)| left != right)
    };
    differing(left, right, BLOCK)
        .flat_map(|(left, right)| differing(left, right, dtype.bytes_for(1)))
        .map(|(left, right)| ordered(left).cmp(&ordered(right)))
        .find(|ordering| ordering.is_ne())
        .unwrap_or(Ordering::Equal)
}

fn group<T>(
    items: impl IntoIterator<Item = T>,
    compare: impl Fn(&T, &T) -> Ordering,
    is_sorted: bool,
) -> [Vec<i64>; 3] {
    let mut numbered = Vec::from_iter(items.into_iter().enumerate());
    numbered.sort_by(|(_, left), (_, right)| compare(left, right));
    let groups = numbered.chunk_by(|(_, left), (_, right)| compare(left, right).is_eq());
    let mut groups = Vec::from_iter(groups);
    if !is_sorted {
        groups.sort_unstable_by_key(|members| members[0].0);
    }
    let mut inverse = vec![0; numbered.len()];
    for (members, number) in groups.iter().zip(0..) {
        for (position, _) in *members {
            inverse[*position] = number;
        }
    }
    let firsts = groups.iter().map(|members| members[0].0 as i64);
    let sizes = groups.iter().map(|members| members.len() as i64);
    [firsts.collect(), inverse, sizes.collect()]
}
