//! Hierarchical layouts, as in CuTe: views as index arithmetic.
//!
//! A [`Layout`] maps a coordinate to an element of a flat buffer. Plain strides cannot describe a
//! reshape that merges transposed or broadcast axes, so here an axis is a list of [`Mode`]s. The
//! coordinate along the axis is split among its modes in mixed radix, and each mode has its own
//! stride.
//!
//! Layouts are kept coalesced: no mode has size 1, and neighbours that could be one mode are merged.

use std::ops::RangeInclusive;

use crate::{Dim, Op, Result, Shape, Sizes, Slice, permuted};

/// One factor of an axis, with a stride of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mode<Size = Dim> {
    /// The number of positions.
    pub size: Size,
    /// The distance in elements between neighbouring positions. May be 0 or negative.
    pub stride: Size,
}

/// A map from coordinates to element offsets, with symbolic or (as `Layout<i64>`) actual sizes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout<Size = Dim> {
    /// The offset of the coordinate that is 0 throughout.
    pub offset: Size,
    /// The modes of each axis, outermost first. An axis of size 1 has none.
    pub axes: Vec<Vec<Mode<Size>>>,
}

fn coalesce(modes: impl IntoIterator<Item = Mode>) -> Vec<Mode> {
    let mut merged: Vec<Mode> = Vec::new();
    for inner in modes.into_iter().filter(|mode| mode.size != 1) {
        match merged.last_mut() {
            Some(outer) if outer.stride == &inner.stride * &inner.size => {
                outer.size = &outer.size * inner.size;
                outer.stride = inner.stride;
            }
            _ => merged.push(inner),
        }
    }
    merged
}

impl Layout {
    /// The canonical layout with the given modes.
    pub fn new(offset: Dim, axes: impl IntoIterator<Item = Vec<Mode>>) -> Self {
        let axes = axes.into_iter().map(coalesce).collect();
        Self { offset, axes }
    }

    /// The row-major layout of a whole buffer.
    pub fn contiguous(shape: &[Dim]) -> Self {
        let mode = |axis: usize| Mode {
            size: shape[axis].clone(),
            stride: shape[axis + 1..].iter().product(),
        };
        Self::new(Dim::ZERO, (0..shape.len()).map(|axis| vec![mode(axis)]))
    }

    /// The sizes of the axes.
    pub fn shape(&self) -> Shape {
        let size = |modes: &Vec<Mode>| modes.iter().map(|mode| &mode.size).product();
        self.axes.iter().map(size).collect()
    }

    /// The modes of the row-major index over all axes.
    pub fn flattened(&self) -> Vec<Mode> {
        coalesce(self.axes.iter().flatten().cloned())
    }

    /// Whether the layout visits consecutive elements in order, from any offset.
    pub fn is_dense(&self) -> bool {
        match &self.flattened()[..] {
            [] => true,
            [mode] => mode.stride == 1,
            _ => false,
        }
    }

    /// Whether the layout visits consecutive elements in order, from the start of the buffer.
    pub fn is_contiguous(&self) -> bool {
        self.offset == 0 && self.is_dense()
    }

    /// Whether some element is visited more than once.
    pub fn is_broadcast(&self) -> bool {
        self.axes.iter().flatten().any(|mode| mode.stride == 0)
    }

    /// The stride of an axis that is a single mode. An axis of size 1 has stride 0.
    pub fn stride(&self, axis: usize) -> Option<Dim> {
        match &self.axes[axis][..] {
            [] => Some(Dim::ZERO),
            [mode] => Some(mode.stride.clone()),
            _ => None,
        }
    }

    /// Merges each group of axes, in the order given, into one. Axes in no group stay at
    /// coordinate 0.
    #[must_use]
    pub fn regroup(&self, groups: &[impl AsRef<[usize]>]) -> Self {
        let merge = |group: &[usize]| permuted(&self.axes, group).concat();
        let axes = groups.iter().map(|group| merge(group.as_ref()));
        Self::new(self.offset.clone(), axes)
    }

    /// The layout after a view operator. `None` if no layout can describe it.
    pub fn view(&self, op: &Op) -> Option<Self> {
        match op {
            Op::Reshape(shape) => self.reshape(shape),
            Op::Transpose(permutation) => Some(self.transpose(permutation)),
            Op::Broadcast(shape) => Some(self.broadcast(shape)),
            Op::Slice(slice) => self.slice(slice),
            _ => None,
        }
    }

    /// The layout after [`Op::Transpose`].
    #[must_use]
    pub fn transpose(&self, permutation: &[usize]) -> Self {
        Self {
            offset: self.offset.clone(),
            axes: permuted(&self.axes, permutation),
        }
    }

    /// The layout after [`Op::Broadcast`].
    #[must_use]
    pub fn broadcast(&self, shape: &[Dim]) -> Self {
        let axis = |(modes, size): (&Vec<Mode>, &Dim)| match modes.is_empty() {
            true => vec![Mode {
                size: size.clone(),
                stride: Dim::ZERO,
            }],
            false => modes.clone(),
        };
        Self::new(self.offset.clone(), self.axes.iter().zip(shape).map(axis))
    }

    /// The layout after [`Op::Slice`]. `None` if that cuts any mode of the axis but the outermost.
    pub fn slice(&self, slice: &Slice) -> Option<Self> {
        let (stride, inner) = match &self.axes[slice.axis][..] {
            [] => (Dim::ZERO, &[][..]),
            [outer, inner @ ..] if inner.is_empty() || slice.step == 1 => {
                (outer.stride.clone(), inner)
            }
            _ => return None,
        };
        let block: Dim = inner.iter().map(|mode| &mode.size).product();
        let outer = Mode {
            size: slice.length.div_exact(&block)?,
            stride: &stride * slice.step,
        };
        let mut sliced = self.clone();
        sliced.offset = &self.offset + slice.start.div_exact(&block)? * &stride;
        sliced.axes[slice.axis] = coalesce([outer].into_iter().chain(inner.iter().cloned()));
        Some(sliced)
    }

    /// The layout after [`Op::Reshape`]. `None` if a new axis would cut a mode unevenly.
    pub fn reshape(&self, shape: &[Dim]) -> Option<Self> {
        if shape.contains(&Dim::ZERO) {
            return Some(Self::contiguous(shape));
        }
        let mut unused = self.flattened();
        let mut axes = vec![Vec::new(); shape.len()];
        for (modes, size) in axes.iter_mut().zip(shape).rev() {
            let mut missing = size.clone();
            while missing != 1 {
                let mut mode = unused.pop()?;
                if let Some(outer_size) = mode.size.div_exact(&missing).filter(|size| *size != 1) {
                    unused.push(Mode {
                        size: outer_size,
                        stride: &mode.stride * &missing,
                    });
                    mode.size = missing.clone();
                }
                missing = missing.div_exact(&mode.size)?;
                modes.insert(0, mode);
            }
        }
        Some(Self::new(self.offset.clone(), axes))
    }

    /// This layout with every dim replaced.
    #[must_use]
    pub fn map_dims(&self, map: &dyn Fn(&Dim) -> Dim) -> Self {
        let mode = |mode: &Mode| Mode {
            size: map(&mode.size),
            stride: map(&mode.stride),
        };
        let axes = self.axes.iter();
        let axes = axes.map(|modes| modes.iter().map(mode).collect());
        Self::new(map(&self.offset), axes)
    }

    /// The layout at the given sizes, mode for mode.
    pub fn evaluate(&self, sizes: &Sizes) -> Result<Layout<i64>> {
        let mode = |mode: &Mode| {
            Ok(Mode {
                size: mode.size.evaluate(sizes)?,
                stride: mode.stride.evaluate(sizes)?,
            })
        };
        let axes = self.axes.iter();
        let axes = axes.map(|modes| modes.iter().map(mode).collect());
        Ok(Layout {
            offset: self.offset.evaluate(sizes)?,
            axes: axes.collect::<Result<_>>()?,
        })
    }
}

impl Layout<i64> {
    /// The offset of the element with the given row-major index, which must exist.
    pub fn offset_of(&self, mut index: i64) -> i64 {
        let mut offset = self.offset;
        for mode in self.axes.iter().flatten().rev() {
            offset += index % mode.size * mode.stride;
            index /= mode.size;
        }
        offset
    }

    /// The lowest and highest offsets visited, or `None` if there are no elements.
    pub fn reach(&self) -> Option<RangeInclusive<i64>> {
        let (mut lowest, mut highest) = (self.offset, self.offset);
        for mode in self.axes.iter().flatten() {
            if mode.size <= 0 {
                return None;
            }
            let distance = (mode.size - 1).saturating_mul(mode.stride);
            lowest = lowest.saturating_add(distance.min(0));
            highest = highest.saturating_add(distance.max(0));
        }
        Some(lowest..=highest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Symbol;

    fn offsets(layout: &Layout) -> Vec<i64> {
        let count = layout.shape().count().as_constant().unwrap();
        let layout = layout.evaluate(&Sizes::default()).unwrap();
        (0..count).map(|index| layout.offset_of(index)).collect()
    }

    #[test]
    fn a_reshape_may_merge_transposed_axes() {
        let transposed = Layout::contiguous(&Shape::new([2, 3])).transpose(&[1, 0]);
        let merged = transposed.reshape(&Shape::new([6])).unwrap();
        assert_eq!(offsets(&merged), [0, 3, 1, 4, 2, 5]);
        assert_eq!(merged.stride(0), None);
        assert_eq!(merged.reshape(&Shape::new([3, 2])), Some(transposed));
        assert_eq!(merged.reshape(&Shape::new([2, 3])), None);
    }

    #[test]
    fn a_slice_may_run_backwards() {
        let backwards = Slice {
            axis: 1,
            start: 3.into(),
            length: 2.into(),
            step: -2,
        };
        let layout = Layout::contiguous(&Shape::new([2, 4]));
        assert_eq!(offsets(&layout.slice(&backwards).unwrap()), [3, 1, 7, 5]);
    }

    #[test]
    fn a_slice_may_take_whole_blocks_of_a_merged_axis() {
        let range = |start: i64, length: i64| Slice::run(0, start, length);
        let transposed = Layout::contiguous(&Shape::new([2, 3])).transpose(&[1, 0]);
        let merged = transposed.reshape(&Shape::new([6])).unwrap();
        assert_eq!(offsets(&merged.slice(&range(2, 4)).unwrap()), [1, 4, 2, 5]);
        assert_eq!(merged.slice(&range(1, 4)), None);
    }

    #[test]
    fn symbolic_axes_split_and_merge() {
        let (batch, length) = (Dim::from(Symbol(0)), Dim::from(Symbol(1)));
        let bias = Layout::contiguous(&Shape::new([1, 1, 8]));
        let bias = bias.broadcast(&[batch.clone(), length.clone(), 8.into()]);
        let rows = bias.reshape(&[batch * length, 8.into()]).unwrap();
        assert_eq!(rows, bias.regroup(&[vec![0, 1], vec![2]]));
        assert_eq!(rows.stride(0), Some(Dim::ZERO));
        assert!(rows.is_broadcast() && !rows.is_dense());
    }
}
