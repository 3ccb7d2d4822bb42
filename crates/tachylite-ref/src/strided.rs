//! Copies between strided arrays of any element type.
//!
//! Elements move as byte arrays, so nothing here needs its memory aligned. Callers keep every
//! position of a shape inside its buffer.

use tachylite_ir::DType;

/// The side of the square that a transposing copy finishes before it moves on: long enough to use
/// whole cache lines, and short enough that the lines it touches stay cached.
const TILE: i64 = 32;

/// Calls a function that is generic over the size of an element.
macro_rules! by_element_size {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {
        match $dtype.bytes_for(1) {
            1 => $function::<1>($($argument),*),
            2 => $function::<2>($($argument),*),
            4 => $function::<4>($($argument),*),
            _ => $function::<8>($($argument),*),
        }
    };
}

/// Where the coordinates of a shape lie in a flat buffer, counted in elements.
#[derive(Clone, PartialEq)]
pub(crate) struct StridedLayout {
    pub offset: i64,
    pub strides: Vec<i64>,
}

impl StridedLayout {
    pub fn row_major(shape: &[usize]) -> Self {
        let mut strides = vec![1_i64; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis].saturating_mul(shape[axis] as i64);
        }
        Self { offset: 0, strides }
    }

    /// Moves the origin along an axis.
    pub fn advance(&mut self, axis: usize, positions: i64) {
        self.offset += positions * self.strides[axis];
    }
}

/// One loop of a copy.
#[derive(Clone, Copy)]
struct Loop {
    size: i64,
    from: i64,
    to: i64,
}

impl Loop {
    const UNIT: Self = Self {
        size: 1,
        from: 1,
        to: 1,
    };
}

/// The fewest loops that visit a non-empty shape in row-major order in two layouts at once.
pub(crate) struct LoopNest {
    from: i64,
    to: i64,
    outer: Vec<Loop>,
    inner: Loop,
}

impl LoopNest {
    pub fn new(shape: &[usize], from: &StridedLayout, to: &StridedLayout) -> Self {
        let mut loops: Vec<Loop> = Vec::new();
        for (axis, &size) in shape.iter().enumerate().filter(|(_, size)| **size != 1) {
            let (size, from, to) = (size as i64, from.strides[axis], to.strides[axis]);
            let outer = loops.pop_if(|outer| outer.from == from * size && outer.to == to * size);
            let size = size * outer.map_or(1, |outer| outer.size);
            loops.push(Loop { size, from, to });
        }
        Self {
            from: from.offset,
            to: to.offset,
            inner: loops.pop().unwrap_or(Loop::UNIT),
            outer: loops,
        }
    }

    /// Whether the source is one run of consecutive elements.
    pub fn is_dense(&self) -> bool {
        self.outer.is_empty() && self.inner.from == 1
    }

    /// The outer loop that moves least through the source, if it moves less than the inner one.
    pub fn transposed_axis(&self) -> Option<usize> {
        let distance = |&axis: &usize| self.outer[axis].from.abs();
        let shorter = |axis: &usize| (1..self.inner.from.abs()).contains(&distance(axis));
        (0..self.outer.len()).filter(shorter).min_by_key(distance)
    }

    /// The source and destination offsets at which one run of the inner loop starts.
    fn start_of(&self, mut run: i64) -> (i64, i64) {
        let (mut from, mut to) = (self.from, self.to);
        for axis in self.outer.iter().rev() {
            from += run % axis.size * axis.from;
            to += run % axis.size * axis.to;
            run /= axis.size;
        }
        (from, to)
    }

    /// Copies every element.
    pub fn copy(self, dtype: DType, source: &[u8], destination: &mut [u8]) {
        by_element_size!(dtype, copy_tiles(self, source, destination));
    }

    /// Fills `block` with the source's elements, from the given row-major index on.
    pub fn read(&self, dtype: DType, source: &[u8], first: usize, block: &mut [u8]) {
        by_element_size!(dtype, read_runs(self, source, first as i64, block));
    }
}

fn copy_tiles<const SIZE: usize>(mut loop_nest: LoopNest, source: &[u8], destination: &mut [u8]) {
    let source = source.as_chunks::<SIZE>().0;
    let destination = destination.as_chunks_mut::<SIZE>().0;
    let inner = loop_nest.inner;
    let (across, tile) = match loop_nest.transposed_axis() {
        Some(axis) => (loop_nest.outer.remove(axis), TILE),
        None => (Loop::UNIT, inner.size),
    };
    for run in 0..loop_nest.outer.iter().map(|axis| axis.size).product() {
        let (from, to) = loop_nest.start_of(run);
        for top in (0..across.size).step_by(tile as usize) {
            for left in (0..inner.size).step_by(tile as usize) {
                let size = tile.min(inner.size - left);
                for row in top..across.size.min(top + tile) {
                    let from = from + row * across.from + left * inner.from;
                    let to = to + row * across.to + left * inner.to;
                    copy_run(source, from, destination, to, Loop { size, ..inner });
                }
            }
        }
    }
}

fn read_runs<const SIZE: usize>(loop_nest: &LoopNest, source: &[u8], first: i64, block: &mut [u8]) {
    let (source, block) = (source.as_chunks::<SIZE>().0, block.as_chunks_mut().0);
    let (inner, wanted) = (loop_nest.inner, block.len() as i64);
    let (mut run, mut skipped, mut filled) = (first / inner.size, first % inner.size, 0);
    while filled < wanted {
        let size = (inner.size - skipped).min(wanted - filled);
        let from = loop_nest.start_of(run).0 + skipped * inner.from;
        let axis = Loop {
            size,
            to: 1,
            ..inner
        };
        copy_run(source, from, block, filled, axis);
        (run, skipped, filled) = (run + 1, 0, filled + size);
    }
}

#[inline]
fn copy_run<T: Copy>(source: &[T], from: i64, destination: &mut [T], to: i64, axis: Loop) {
    let element = |step: i64| source[(from + step * axis.from) as usize];
    if axis.to != 1 {
        for step in 0..axis.size {
            destination[(to + step * axis.to) as usize] = element(step);
        }
        return;
    }
    let run = &mut destination[to as usize..][..axis.size as usize];
    match axis.from {
        0 => run.fill(element(0)),
        1 => run.copy_from_slice(&source[from as usize..][..run.len()]),
        _ => (run.iter_mut().zip(0..)).for_each(|(slot, step)| *slot = element(step)),
    }
}
