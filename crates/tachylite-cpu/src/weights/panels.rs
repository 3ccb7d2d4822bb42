//! Where the panels of packed weights lie.

use crate::base::matrix::{Extent, MatrixPtr};
use crate::microkernels::{Compressed, GemmMicrokernel, GemmSpec, Microkernels};

/// Matrices one after another, each cut into panels of `width` columns. The last panel of a matrix
/// is only as wide as it needs to be.
#[derive(Clone, Copy)]
pub struct Panels {
    /// The words that a column takes.
    pub depth: usize,
    pub width: usize,
    /// The columns of a matrix, with the padding of its last panel.
    pub padded_columns: usize,
}

impl Panels {
    /// Panels as wide as a microkernel's, that are plain rows of words.
    pub fn row_major(spec: &GemmSpec, k: usize, columns: usize) -> Self {
        Self {
            depth: k,
            width: spec.nr,
            padded_columns: columns.next_multiple_of(spec.n_step),
        }
    }

    pub fn compressed(
        form: Compressed,
        k: usize,
        columns: usize,
        microkernels: &dyn Microkernels,
    ) -> Self {
        Self {
            depth: form.words_before(k),
            width: microkernels.tile_width(),
            padded_columns: columns.next_multiple_of(microkernels.lanes()),
        }
    }

    /// What row-major panels become in a microkernel's own layout.
    pub fn packed(self, spec: &GemmSpec) -> Self {
        Self {
            depth: spec.padded_k(self.depth),
            ..self
        }
    }

    /// Where the panel with the given first column starts, in words.
    pub fn offset(self, matrix: usize, column: usize) -> usize {
        (matrix * self.padded_columns + column) * self.depth
    }

    /// Fills `packed` with matrices in a microkernel's layout, which `write` gives as these
    /// row-major panels over zeros.
    pub fn pack(
        self,
        microkernel: &dyn GemmMicrokernel,
        packed: &mut [f32],
        write: impl FnOnce(&mut [f32]),
    ) {
        if !microkernel.spec().needs_packing() {
            return write(packed);
        }
        let layout = self.packed(microkernel.spec());
        let mut rows = vec![0.0; self.offset(packed.len() / layout.offset(1, 0), 0)];
        write(&mut rows);
        let matrices = rows.chunks_mut(self.offset(1, 0));
        for (rows, packed) in matrices.zip(packed.chunks_mut(layout.offset(1, 0))) {
            let panels = packed.chunks_mut(self.width * layout.depth);
            for (rows, panel) in rows.chunks_mut(self.width * self.depth).zip(panels) {
                let extent = Extent::new(self.depth, rows.len() / self.depth);
                let rows = MatrixPtr::dense(rows.as_mut_ptr(), extent.columns);
                // SAFETY: both slices hold this panel, each in its layout.
                unsafe { microkernel.pack_rhs(rows, extent, panel.as_mut_ptr()) };
            }
        }
    }
}
