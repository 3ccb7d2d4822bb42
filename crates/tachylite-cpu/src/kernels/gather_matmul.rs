//! Gathered matmul as a grouped GEMM: a counting sort groups the rows by their matrix, and each
//! group goes through the GEMM driver, which takes a few rows as a GEMV.
//!
//! The matrices are packed side by side as one, so a group reads only its own range of columns.
//! Rows are read where they lie, through an indirection buffer.

use std::ops::Range;

use tachylite_ir::{DType, Result};

use super::algorithm::Algorithm;
use super::binder::Binder;
use super::contraction::Weights;
use super::expr::Epilogue;
use super::gemm::{Driver, MAX_ROWS, MAX_SUMS, PackedRhs, Rhs, input_words, max_compressed_rows};
use super::indirection::rows_at;
use super::launch::Launch;
use super::matmul::{choose_gemm, weights};
use super::worker::{Slot, Worker};
use crate::base::matrix::{Block, Extent, MatrixPtr};
use crate::base::partition::Split;
use crate::base::view::{Grouping, Place, View};
use crate::microkernels::{Compressed, PostOps};
use crate::weights::Panels;

/// Some rows that share a matrix, as a range of the sorted rows. It may be empty.
#[derive(Clone, Default)]
struct Group {
    matrix: usize,
    rows: Range<usize>,
}

/// The temporaries that sorting fills.
#[derive(Clone, Copy)]
struct Sorted {
    /// The rows, in order of their matrix.
    rows: Place,
    groups: Place,
    /// As many as any indices could need.
    group_count: usize,
}

struct SortRows {
    /// A column of `i64`s.
    indices: View,
    matrices: usize,
    /// The rows of a microkernel's tile.
    grain: usize,
    ends: Slot<usize>,
    sorted: Sorted,
}

struct GroupedGemm {
    input: View,
    sorted: Sorted,
    weights: Weights,
    panels: Panels,
    compression: Option<Compressed>,
    /// The columns of all the matrices.
    all_columns: usize,
    /// Those of one matrix.
    width: usize,
    /// The most panels that a matrix touches, cut into chunks.
    columns: Split,
    driver: Driver,
    epilogue: Epilogue,
    addresses: Slot<*const f32>,
    sums: Slot<f32>,
    row: Slot<()>,
}

pub fn bind(binder: &mut Binder<'_>) -> Result<()> {
    let (last, stack) = (binder.shape.len() - 1, binder.operand_shape(1)?);
    let (matrices, depth, width) = (stack[0], stack[1], stack[2]);
    let by_row = Grouping::by_last_axis(last + 1);
    let config = choose_gemm(binder, depth)
        .unwrap_or_else(|| binder.microkernels.gemms().for_floats(DType::F32));
    let (input, pending) = input_words(binder, config, |access| access.axes[last].is_dense())?;
    pending.map_or(Ok(()), |pending| pending.write(binder))?;
    let side_by_side = Grouping {
        rows: vec![1],
        columns: vec![0, 2],
    };
    let weights = weights(binder, Some(config), &side_by_side)?;
    let indices = binder.operand_as(2, DType::I64, |_| true)?;

    let (input, spec, compression) = (input.view(&by_row), config.spec, binder.compression);
    let (rows, all_columns) = (input.rows.len(), matrices * width);
    let group_count = rows.min(matrices + rows / (MAX_ROWS / spec.mr * spec.mr));
    let mut temporary = |bytes| binder.temporary(DType::U8, &[bytes]).place;
    let sorted = Sorted {
        rows: temporary(rows * size_of::<usize>()),
        groups: temporary(group_count * size_of::<Group>()),
        group_count,
    };
    let sort = SortRows {
        indices: indices.view(&Grouping::split(last, last)),
        matrices,
        grain: spec.mr,
        ends: binder.scratch(matrices),
        sorted,
    };
    binder.push(sort);

    let panels = match compression {
        Some(form) => Panels::compressed(form, depth, all_columns, binder.microkernels),
        None => Panels::row_major(spec, depth / spec.per_word(), all_columns).packed(spec),
    };
    let usual_rows = rows.div_ceil(matrices);
    binder.set_algorithm(match compression {
        Some(form) if usual_rows <= max_compressed_rows(form, binder.microkernels) => {
            Algorithm::Gemv(compression)
        }
        _ => Algorithm::Gemm(spec, compression),
    });
    let chunks = binder.chunks_for([rows.max(group_count * spec.mr), depth, width]);
    let longest = (MAX_SUMS / usual_rows.min(MAX_ROWS)).next_multiple_of(panels.width);
    let span = (width.div_ceil(panels.width) + usize::from(!width.is_multiple_of(panels.width)))
        * panels.width;
    let columns =
        Split::at_most(span, panels.width, longest).at_least(chunks.div_ceil(group_count));
    let most_rows = rows.min(MAX_ROWS);
    let launch = GroupedGemm {
        input,
        sorted,
        weights,
        panels,
        compression,
        all_columns,
        columns,
        width,
        driver: Driver::flat(binder, config, most_rows, depth),
        epilogue: Epilogue::new(binder, &by_row)?,
        addresses: binder.scratch(most_rows),
        sums: binder.scratch(most_rows * columns.longest()),
        row: binder.values(DType::F32, columns.longest()),
    };
    binder.push(launch);
    Ok(())
}

impl Launch for SortRows {
    fn chunks(&self) -> usize {
        1
    }

    unsafe fn run(&self, worker: &Worker<'_>, _chunk: usize) {
        let (indices, sorted, matrices) = (&self.indices, self.sorted, self.matrices as i64);
        let count = indices.rows.len();
        let matrix_of = |row: usize| {
            let offset = indices.offset + indices.rows.offset(row);
            // SAFETY: the view was checked against its buffer.
            let index = unsafe { *worker.element::<i64>(indices.place, offset) };
            (if index < 0 { index + matrices } else { index }).clamp(0, matrices - 1) as usize
        };
        // SAFETY: each has that length and is this chunk's alone, and any bits are valid in them.
        let (ends, rows, groups) = unsafe {
            use std::slice::from_raw_parts_mut;
            (
                from_raw_parts_mut(worker.scratch(self.ends), self.matrices),
                from_raw_parts_mut(worker.element::<usize>(sorted.rows, 0), count),
                from_raw_parts_mut(worker.element(sorted.groups, 0), sorted.group_count),
            )
        };
        ends.fill(0);
        (0..count).for_each(|row| ends[matrix_of(row)] += 1);
        let cut = |len: usize| Split::at_most(len, self.grain, MAX_ROWS);
        let needed: usize = ends.iter().map(|&len| cut(len).parts()).sum();

        // Threads start on equal shares of the groups, so the empty ones are spread among them.
        groups.fill(Group::default());
        let (mut start, mut placed) = (0, 0);
        for (matrix, end) in ends.iter_mut().enumerate() {
            let parts = cut(*end);
            for part in (0..parts.parts()).map(|part| parts.part(part)) {
                let rows = start + part.start..start + part.end;
                groups[placed * sorted.group_count / needed] = Group { matrix, rows };
                placed += 1;
            }
            (*end, start) = (start, start + *end);
        }
        for row in 0..count {
            let end = &mut ends[matrix_of(row)];
            rows[*end] = row;
            *end += 1;
        }
    }
}

impl Launch for GroupedGemm {
    fn chunks(&self) -> usize {
        self.sorted.group_count * self.columns.parts()
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        let (Self { input, sorted, .. }, across) = (self, self.columns.parts());
        // SAFETY: the launch before this one wrote every group, and the rows in their ranges.
        let (matrix, rows) = unsafe {
            let group = &*worker.element::<Group>(sorted.groups, (chunk / across) as isize);
            let first = worker.element::<usize>(sorted.rows, group.rows.start as isize);
            let rows = std::slice::from_raw_parts(first, group.rows.len());
            (group.matrix, rows)
        };
        // Whole panels are computed, though the first and the last may reach into other matrices.
        let own = matrix * self.width..(matrix + 1) * self.width;
        let (panel, part) = (self.panels.width, self.columns.part(chunk % across));
        let start = own.start / panel * panel + part.start;
        let covered = start..self.all_columns.min(start + part.len());
        let kept = start.max(own.start)..covered.end.min(own.end);
        if rows.is_empty() || kept.is_empty() {
            return;
        }
        let columns = kept.start - own.start..kept.end - own.start;
        let rhs = match &self.weights {
            Weights::Packed(place) => Rhs::Packed(PackedRhs {
                compression: self.compression,
                ..PackedRhs::new(worker.base(*place), self.panels, (0, start), None)
            }),
            Weights::Unpacked(view) => Rhs::Unpacked {
                view,
                corner: (0, start),
            },
        };
        let post_ops = PostOps::plain(MatrixPtr::dense(worker.scratch(self.sums), covered.len()));
        let address =
            |&row: &usize| worker.element(input.place, input.offset + input.rows.offset(row));
        // SAFETY: scratch memory was sized for the most rows and columns. Each row is in one group,
        // so these columns of it are this chunk's.
        unsafe {
            let taps = rows_at(worker.scratch(self.addresses), rows.iter().map(address));
            let extent = Extent::new(rows.len(), covered.len());
            (self.driver.activate(worker)).multiply(taps, &rhs, extent, &post_ops);
            for (position, &row) in rows.iter().enumerate() {
                let block = Block::new(row..row + 1, columns.clone());
                let values = self.epilogue.output(worker, &block, self.row);
                let sums = post_ops.output.at(position, kept.start - start);
                sums.copy_to_nonoverlapping(values.cast().at(0, 0), columns.len());
                self.epilogue.complete(worker, &block, values);
            }
        }
    }
}
