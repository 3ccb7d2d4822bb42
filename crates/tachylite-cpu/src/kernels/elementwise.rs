//! Elementwise kernels, which have no anchor; and concat and pad, which are such kernels over parts
//! of their result.

use tachylite_ir::{DType, Expr, Padding, Result, Scalar, error};

use super::binder::Binder;
use super::copy;
use super::expr::{BoundExpr, Interpreter};
use super::launch::{Grid, Launch};
use super::worker::Worker;
use crate::base::axis::{Axis, Mode};
use crate::base::matrix::{Extent, MatrixPtr};
use crate::base::view::{Access, Grouping};

/// What moving one element and applying an operator or two costs, in multiply-adds of a GEMM.
pub const ELEMENT_COST: usize = 16;

/// Rows shorter than this leave most of a vector empty, so a longer axis makes better columns.
pub const NARROW: usize = 8;

struct Elementwise {
    interpreter: Interpreter,
    grid: Grid,
}

impl Launch for Elementwise {
    fn chunks(&self) -> usize {
        self.grid.len()
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        let nothing = MatrixPtr::dense(std::ptr::null_mut(), 0);
        // SAFETY: the grid's blocks are disjoint and cover the matrix. There is no given node.
        unsafe {
            self.interpreter
                .run(worker, &self.grid.block(chunk), nothing)
        };
    }
}

/// Chooses as columns the longest run of axes along which every access has a single stride.
fn arrange<'a>(accesses: impl Iterator<Item = &'a Access> + Clone, shape: &[usize]) -> Grouping {
    let run_before = |end: usize| {
        let merges = |start: &usize| {
            accesses
                .clone()
                .all(|access| access.join(*start..end).stride().is_some())
        };
        let last = (0..end).rfind(|&axis| shape[axis] > 1).unwrap_or(0);
        (0..last).rev().take_while(merges).last().unwrap_or(last)..end
    };
    let len = |axes: &std::ops::Range<usize>| shape[axes.clone()].iter().product::<usize>();
    let mut columns = run_before(shape.len());
    if len(&columns) < NARROW {
        columns = std::cmp::max_by_key(run_before(columns.start), columns, len);
    }
    let mut rows: Vec<_> = (0..shape.len())
        .filter(|axis| !columns.contains(axis))
        .collect();
    // An access that jumps from column to column uses its cache lines only if the axis along which
    // it is dense is the one that changes from row to row.
    if let Some(jumping) = accesses
        .clone()
        .find(|access| access.join(columns.clone()).inner_stride() > 1)
    {
        rows.sort_by_key(|&axis| jumping.axes[axis].inner_stride() == 1);
    }
    Grouping {
        rows,
        columns: columns.collect(),
    }
}

/// If some access reads the last axis in long runs, as it does the swapped halves of a row, splits
/// that axis so that a run is a row and can be read in place. The new axis goes outside the rows.
fn split_into_runs<'a>(
    bound: &BoundExpr<'a>,
    shape: &[usize],
) -> Option<(BoundExpr<'a>, Vec<usize>)> {
    let (&width, &[.., height]) = shape.split_last()? else {
        return None;
    };
    let last = shape.len() - 1;
    let runs = bound
        .accesses()
        .map(|access| access.axes[last].modes().last());
    let run = runs.flatten().map(|mode| mode.size).min()?;
    if run == width || run < 2 * NARROW || height < NARROW {
        return None;
    }
    let (mut split, mut shape) = (bound.clone(), shape.to_vec());
    let stores = split.stores.iter_mut().map(|(_, access)| access);
    for access in stores.chain(split.reads.iter_mut().flatten()) {
        let mut outer = Vec::from_iter(access.axes[last].modes());
        let Mode { size, stride } = outer.pop().filter(|mode| mode.size.is_multiple_of(run))?;
        outer.push(Mode {
            size: size / run,
            stride: stride * run as isize,
        });
        access.axes[last] = Axis::linear(run, stride);
        access.axes.insert(last - 1, Axis::new(outer));
    }
    shape[last] = run;
    shape.insert(last - 1, width / run);
    Some((split, shape))
}

/// Adds the launch that performs an expression's stores over `shape`.
fn add_launch(binder: &mut Binder<'_>, bound: &BoundExpr<'_>, shape: &[usize]) {
    if shape.contains(&0) || copy::try_bind(binder, bound) {
        return;
    }
    let split = split_into_runs(bound, shape);
    let (bound, shape) = (split.as_ref()).map_or((bound, shape), |(bound, shape)| (bound, shape));
    let grouping = arrange(bound.accesses(), shape);
    let len = |axes: &[usize]| axes.iter().map(|&axis| shape[axis]).product();
    let extent = Extent::new(len(&grouping.rows), len(&grouping.columns));
    let chunks = binder.chunks_for([extent.len(), ELEMENT_COST]);
    // Blocks of whole cache lines in both directions suit transposed accesses too.
    let grid = Grid::new(extent, chunks, Extent::new(16, 64), extent);
    let interpreter = Interpreter::new(binder, bound, &grouping);
    binder.push(Elementwise { interpreter, grid });
}

/// Adds a launch that stores an expression, evaluated over `shape`.
pub fn write(
    binder: &mut Binder<'_>,
    expr: &Expr,
    shape: &[usize],
    destination: Access,
) -> Result<()> {
    let mut bound = BoundExpr::new(binder, expr)?;
    bound.stores.push((expr.last(), destination));
    add_launch(binder, &bound, shape);
    Ok(())
}

/// Binds a kernel that has no anchor.
pub fn bind(binder: &mut Binder<'_>) -> Result<()> {
    let (bound, shape) = (BoundExpr::epilogue(binder)?, binder.shape.clone());
    add_launch(binder, &bound, &shape);
    Ok(())
}

/// Writes an expression to the box of the result that starts at `corner`.
pub fn write_box(
    binder: &mut Binder<'_>,
    expr: &Expr,
    corner: &[usize],
    shape: &[usize],
) -> Result<()> {
    let mut store = binder.store(0)?;
    for ((axis, &start), &size) in store.axes.iter_mut().zip(corner).zip(shape) {
        let stride = axis
            .stride()
            .ok_or_else(|| error!(Internal, "the store is not contiguous"))?;
        store.offset += start as isize * stride;
        *axis = Axis::linear(size, stride);
    }
    write(binder, expr, shape, store)
}

/// Copies the operand as integers, which keep every bit on their way through the compute type.
pub fn bit_cast(binder: &mut Binder<'_>) -> Result<()> {
    let operand = &binder.fused.operands[0];
    let (input, layout) =
        (operand.expr.as_load()).ok_or_else(|| error!(Internal, "a bit cast has a prologue"))?;
    let dtype = match operand.dtype().bits() {
        8 => DType::I8,
        16 => DType::I16,
        32 => DType::I32,
        _ => DType::I64,
    };
    (binder.inputs[input].dtype, binder.outputs[0].dtype) = (dtype, dtype);
    let (mut copy, shape) = (Expr::default(), binder.shape.clone());
    copy.load(input, layout.clone(), dtype);
    write_box(binder, &copy, &vec![0; shape.len()], &shape)
}

pub fn concat(binder: &mut Binder<'_>, axis: usize) -> Result<()> {
    let mut corner = vec![0; binder.shape.len()];
    for (position, operand) in binder.fused.operands.iter().enumerate() {
        let shape = binder.operand_shape(position)?;
        write_box(binder, &operand.expr, &corner, &shape)?;
        corner[axis] += shape[axis];
    }
    Ok(())
}

pub fn pad(binder: &mut Binder<'_>, padding: &[Padding], value: Scalar) -> Result<()> {
    let mut constant = Expr::default();
    constant.constant(value);
    // Peel the two margins off each axis in turn. What is left is the operand's place.
    let (mut corner, mut shape) = (vec![0; padding.len()], binder.shape.clone());
    for (axis, (ends, size)) in padding.iter().zip(binder.operand_shape(0)?).enumerate() {
        let before = ends.before.length(binder.sizes)?;
        for (start, len) in [
            (0, before),
            (before + size, ends.after.length(binder.sizes)?),
        ] {
            (corner[axis], shape[axis]) = (start, len);
            write_box(binder, &constant, &corner, &shape)?;
        }
        (corner[axis], shape[axis]) = (before, size);
    }
    write_box(binder, &binder.fused.operands[0].expr, &corner, &shape)
}
