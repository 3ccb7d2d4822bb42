//! Weights as kernels read them.

use tachylite_ir::{Constant, DType, Layout, Result, Sizes, Tensor, TensorMut};

use super::FragmentLayout;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Weight {
    constant: Constant,
    /// For `gemm_packed.glsl`: a view of the constant's bytes as `[batch, columns, depth]` elements of 16
    /// bits, and the fragments whose order it is to be stored in.
    packing: Option<(Layout, FragmentLayout)>,
}

impl From<Constant> for Weight {
    fn from(constant: Constant) -> Self {
        Self {
            constant,
            packing: None,
        }
    }
}

impl Weight {
    pub(super) fn packed(
        constant: Constant,
        view: Layout,
        fragment_layout: &FragmentLayout,
    ) -> Self {
        Self {
            constant,
            packing: Some((view, fragment_layout.clone())),
        }
    }

    pub fn bytes(&self) -> Result<usize> {
        Ok(match &self.packing {
            None => self.constant.dtype().bytes_for(self.constant.count()),
            Some((view, fragment_layout)) => {
                DType::U16.bytes_for(packed_shape(view, fragment_layout)?.iter().product())
            }
        })
    }

    /// Computes the elements for `consume`, and then lets go of the files that they came from.
    pub fn evaluate(&self, consume: impl FnOnce(&[u8]) -> Result<()>) -> Result<()> {
        let mut tensor = tachylite_ref::materialize(&self.constant)?;
        if let Some((view, fragment_layout)) = &self.packing {
            tensor = pack(&tensor, view, fragment_layout)?;
        }
        consume(tensor.as_bytes())?;
        self.constant.release_pages();
        Ok(())
    }
}

/// So many blocks, and their sides.
fn packed_shape(view: &Layout, fragment_layout: &FragmentLayout) -> Result<[usize; 3]> {
    let (shape, side) = (
        view.shape().evaluate(&Sizes::default())?,
        fragment_layout.block(),
    );
    let blocks = shape[0] * shape[1].div_ceil(side) * shape[2].div_ceil(side);
    Ok([blocks, side, side])
}

fn pack(tensor: &Tensor, view: &Layout, fragment_layout: &FragmentLayout) -> Result<Tensor> {
    let sizes = Sizes::default();
    let shape = view.shape().evaluate(&sizes)?;
    // What each coordinate along an axis adds to an element's offset.
    let steps = |axis: usize| -> Result<Vec<i64>> {
        let line = view.regroup(&[[axis]]).evaluate(&sizes)?;
        let offsets = (0..shape[axis] as i64).map(|at| line.offset_of(at) - line.offset);
        Ok(offsets.collect())
    };
    let (batches, columns, depths) = (steps(0)?, steps(1)?, steps(2)?);
    let (side, origin) = (fragment_layout.block(), view.offset.evaluate(&sizes)?);

    let source = tensor.as_bytes().as_chunks::<2>().0;
    let mut packed = TensorMut::zeroed(DType::U16, packed_shape(view, fragment_layout)?)?;
    let mut blocks = packed
        .as_bytes_mut()
        .as_chunks_mut()
        .0
        .chunks_mut(side * side);
    for batch in batches {
        for columns in columns.chunks(side) {
            for (depths, block) in depths.chunks(side).zip(&mut blocks) {
                for (element, &[column, depth]) in
                    block.iter_mut().zip(&fragment_layout.weight_order)
                {
                    let at = (columns.get(column as usize), depths.get(depth as usize));
                    if let (Some(column), Some(depth)) = at {
                        *element = source[(origin + batch + column + depth) as usize];
                    }
                }
            }
        }
    }
    Ok(packed.freeze())
}
