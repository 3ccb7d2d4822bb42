//! Strided copies: an expression that only loads, or is a constant, is moved as bits, with no
//! interpreter and no compute type.
//!
//! The two layouts are cut into common modes, which make a nest of loops. The innermost two are a
//! tile that is copied by rows, filled or transposed.

use std::cmp::Reverse;
use std::slice;

use tachylite_ir::{DType, Node};

use super::binder::Binder;
use super::elementwise::{ELEMENT_COST, NARROW};
use super::expr::BoundExpr;
use super::launch::Launch;
use super::worker::Worker;
use crate::base::axis::{Axis, Mode};
use crate::base::matrix::{Extent, MatrixPtr};
use crate::base::partition::{Split, pieces};
use crate::base::view::{Access, Place};
use crate::microkernels::Microkernels;

/// A row of so many bytes pays for a call of `memcpy`, which can write whole cache lines without
/// first reading them.
const LONG_ROW: usize = 1024;

/// A transposition goes by squares of this side, or if the matrix is thinner by strips of this
/// length. Both copies of such a block stay in L1.
const SIDE: usize = 64;
const LENGTH: usize = 256;

/// One loop of the nest, with its strides in the source and in the destination.
#[derive(Clone, Copy)]
struct Loop {
    size: usize,
    from: isize,
    to: isize,
}

impl Loop {
    const ONCE: Self = Self {
        size: 1,
        from: 1,
        to: 1,
    };
}

struct StridedCopy {
    /// With no place, every element is `constant`.
    source: Access,
    constant: u64,
    destination: Access,
    /// Outermost first. The last two are a tile's rows and columns.
    loops: Vec<Loop>,
    /// The loop that the chunks share out, and their parts of it.
    shared: usize,
    parts: Split,
}

/// Adds the launch of an expression if that is a copy, and says whether it was.
pub fn try_bind(binder: &mut Binder<'_>, bound: &BoundExpr<'_>) -> bool {
    let [(node, destination)] = &bound.stores[..] else {
        return false;
    };
    let (source, constant) = match (&bound.expr[*node], &bound.reads[node.index()]) {
        (Node::Load { .. }, Some(source)) => (source.clone(), 0),
        (Node::Constant(value), _) => {
            let repeated = |axis: &Axis| Axis::linear(axis.len(), 0);
            let source = Access {
                place: Place::Nowhere,
                dtype: value.dtype(),
                offset: 0,
                axes: destination.axes.iter().map(repeated).collect(),
            };
            (source, value.bits())
        }
        _ => return false,
    };
    // A file may hold any byte for a truth value.
    let needs_reading = source.dtype == DType::Bool && matches!(source.place, Place::Weight(_));
    let is_copy = source.dtype == destination.dtype && !needs_reading;
    let Some(loops) = common_loops(&source, destination).filter(|_| is_copy) else {
        return false;
    };
    let loops = with_tile_last(loops);
    let sizes = || loops.iter().map(|each| each.size);
    let chunks = binder.chunks_for(sizes().chain([ELEMENT_COST]));
    // The outermost loop that is long enough keeps the threads' memory apart.
    let shared = (0..loops.len())
        .min_by_key(|&depth| Reverse(loops[depth].size.min(4 * chunks)))
        .unwrap_or(0);
    let grain = if shared + 2 < loops.len() { 1 } else { NARROW };
    binder.push(StridedCopy {
        source,
        constant,
        destination: destination.clone(),
        parts: Split::into_parts(loops[shared].size, grain, chunks),
        shared,
        loops,
    });
    true
}

/// The fewest loops that run through both layouts, outermost in the destination first. There are
/// none if the layouts cut an axis at sizes of which neither divides the other.
fn common_loops(source: &Access, destination: &Access) -> Option<Vec<Loop>> {
    let mut loops = Vec::new();
    for (from, to) in source.axes.iter().zip(&destination.axes) {
        let mut sides = [from, to].map(|axis| Vec::from_iter(axis.modes()));
        while let [Some(from), Some(to)] = sides.each_mut().map(Vec::pop) {
            let size = from.size.min(to.size);
            for (side, mode) in sides.iter_mut().zip([from, to]) {
                if mode.size > size {
                    side.push(Mode {
                        size: mode.size.is_multiple_of(size).then(|| mode.size / size)?,
                        stride: mode.stride * size as isize,
                    });
                }
            }
            let (from, to) = (from.stride, to.stride);
            loops.extend((size > 1).then_some(Loop { size, from, to }));
        }
    }
    loops.sort_by_key(|each| Reverse(each.to.abs()));
    loops.dedup_by(|inner, outer| {
        let size = inner.size as isize;
        let continues = (outer.from, outer.to) == (inner.from * size, inner.to * size);
        if continues {
            let size = outer.size * inner.size;
            *outer = Loop { size, ..*inner };
        }
        continues
    });
    Some(loops)
}

/// Puts a tile's rows and columns last. If the columns are not adjacent in the source, the rows
/// are the loop that is, so that the cache lines of both sides are used whole.
fn with_tile_last(mut loops: Vec<Loop>) -> Vec<Loop> {
    let columns = loops.pop().unwrap_or(Loop::ONCE);
    let is_fill = columns.from == 0 && columns.size >= NARROW;
    let adjacent = loops.iter().position(|each| each.from == 1);
    let rows = match adjacent.filter(|_| columns.from != 1 && !is_fill) {
        Some(depth) => loops.remove(depth),
        None => loops.pop().unwrap_or(Loop::ONCE),
    };
    loops.extend([rows, columns]);
    loops
}

/// Copies one element at a time.
///
/// # Safety
/// As for [`tile`].
unsafe fn strided<T: Copy>(from: *const T, to: *mut T, mut rows: Loop, mut columns: Loop) {
    if columns.size < NARROW.min(rows.size) {
        (rows, columns) = (columns, rows);
    }
    for row in 0..rows.size as isize {
        // SAFETY: every element is within the tile.
        unsafe {
            let (from, to) = (from.offset(row * rows.from), to.offset(row * rows.to));
            if (columns.from, columns.to) == (0, 1) {
                slice::from_raw_parts_mut(to, columns.size).fill(from.read_unaligned());
                continue;
            }
            for column in 0..columns.size as isize {
                let element = from.offset(column * columns.from).read_unaligned();
                *to.offset(column * columns.to) = element;
            }
        }
    }
}

/// # Safety
/// Both addresses must start a tile of these loops. Only the destination need be aligned.
unsafe fn tile<T: Copy>(
    microkernels: &dyn Microkernels,
    (from, to): (*mut T, *mut T),
    rows: Loop,
    columns: Loop,
) {
    let is_word = size_of::<T>() == size_of::<f32>();
    let matrix = |start: *mut T, stride| MatrixPtr { start, stride };
    let (bytes, is_dense) = (columns.size * size_of::<T>(), columns.from == 1);
    // SAFETY: every row and block is within the tile.
    unsafe {
        if is_dense && columns.to == 1 && is_word && bytes < LONG_ROW {
            let extent = Extent::new(rows.size, columns.size);
            let (from, to) = (matrix(from, rows.from), matrix(to, rows.to));
            return microkernels.copy(from.cast(), to.cast(), extent);
        }
        if is_dense && columns.to == 1 && columns.size >= NARROW {
            for row in 0..rows.size as isize {
                let (from, to) = (from.offset(row * rows.from), to.offset(row * rows.to));
                to.cast::<u8>().copy_from(from.cast(), bytes);
            }
            return;
        }
        let is_fill = columns.from == 0 && columns.size >= NARROW;
        if (rows.from, columns.to) != (1, 1) || is_fill || rows.size == 1 {
            return strided(from, to, rows, columns);
        }
        let (height, width) = match rows.size.min(columns.size) <= SIDE {
            true => (rows.size.min(LENGTH), columns.size.min(LENGTH)),
            false => (SIDE, SIDE),
        };
        for part in pieces(0..rows.size, height) {
            for across in pieces(0..columns.size, width) {
                let from = matrix(from, columns.from).from(across.start, part.start);
                let to = matrix(to, rows.to).from(part.start, across.start);
                let extent = Extent::new(across.len(), part.len());
                match size_of::<T>() {
                    1 => microkernels.transpose_bytes(from.cast(), to.cast(), extent),
                    2 => microkernels.transpose_halves(from.cast(), to.cast(), extent),
                    4 => microkernels.transpose(from.cast(), to.cast(), extent),
                    _ => {
                        let [rows, columns] = [(rows, part.len()), (columns, across.len())]
                            .map(|(whole, size)| Loop { size, ..whole });
                        strided(from.start, to.start, rows, columns);
                    }
                }
            }
        }
    }
}

impl StridedCopy {
    /// Runs the loops from `depth` inwards, with `len` steps of the shared one.
    ///
    /// # Safety
    /// Both addresses must start such a nest.
    unsafe fn nest<T: Copy>(
        &self,
        microkernels: &dyn Microkernels,
        (from, to): (*mut T, *mut T),
        (depth, len): (usize, usize),
    ) {
        let at = |depth: usize| match self.loops[depth] {
            whole if depth == self.shared => Loop { size: len, ..whole },
            whole => whole,
        };
        let outer = at(depth);
        // SAFETY: each step is within its loop.
        unsafe {
            if depth + 2 == self.loops.len() {
                return tile(microkernels, (from, to), outer, at(depth + 1));
            }
            for step in 0..outer.size as isize {
                let starts = (from.offset(step * outer.from), to.offset(step * outer.to));
                self.nest(microkernels, starts, (depth + 1, len));
            }
        }
    }

    /// # Safety
    /// As for [`Launch::run`], and `constant` must be as wide as an element.
    unsafe fn run_as<T: Copy>(&self, worker: &Worker<'_>, chunk: usize, mut constant: T) {
        let (shared, part) = (self.loops[self.shared], self.parts.part(chunk));
        let start = |access: &Access, stride: isize| {
            worker.element(access.place, access.offset + part.start as isize * stride)
        };
        let from = match self.source.place {
            Place::Nowhere => &raw mut constant,
            _ => start(&self.source, shared.from),
        };
        let to = start(&self.destination, shared.to);
        // SAFETY: binding checked both layouts, and the part is this chunk's.
        unsafe { self.nest(worker.microkernels, (from, to), (0, part.len())) }
    }
}

impl Launch for StridedCopy {
    fn chunks(&self) -> usize {
        self.parts.parts()
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        // SAFETY: each type is as wide as the elements.
        unsafe {
            match self.source.dtype.bytes_for(1) {
                1 => self.run_as(worker, chunk, self.constant as u8),
                2 => self.run_as(worker, chunk, self.constant as u16),
                4 => self.run_as(worker, chunk, self.constant as u32),
                _ => self.run_as(worker, chunk, self.constant),
            }
        }
    }
}
