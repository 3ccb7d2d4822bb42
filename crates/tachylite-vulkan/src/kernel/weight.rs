//! Weight packing: constants in the layouts that kernels read.

use std::slice;

use half::f16;
use itertools::iproduct;
use rayon::prelude::*;
use tachylite_ir::{
    Blockwise, Constant, DType, Layout, Result, Sizes, Tensor, TensorMut, TensorType,
};
use tachylite_ref::materialize;
use tachylite_target::{CodeReader, ParameterReader, check_view};

use super::FragmentLayout;
use super::panels::Panels;

/// A constant and its layout on the device, which is also the key by which plans share it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Weight {
    RowMajor(Constant),
    /// For `gemm_packed.glsl`: a view of the constant's bytes as `[batch, N, K]` elements of 16
    /// bits, and the fragments whose order it is stored in.
    Fragments(Constant, Layout, FragmentLayout),
    /// The codes of a quantised matrix, plus `offset`.
    Codes {
        codes: Constant,
        panels: Panels,
        bits: usize,
        offset: u8,
    },
    /// Its scales or zero points, plus `offset`.
    Parameters {
        blockwise: Blockwise,
        panels: Panels,
        offset: u8,
        /// `f16` or `f32`.
        dtype: DType,
    },
}

impl From<Constant> for Weight {
    fn from(constant: Constant) -> Self {
        Self::RowMajor(constant)
    }
}

impl Weight {
    /// What the weight is made from.
    pub fn constant(&self) -> &Constant {
        match self {
            Self::RowMajor(constant) | Self::Fragments(constant, ..) => constant,
            Self::Codes { codes, .. } => codes,
            Self::Parameters { blockwise, .. } => &blockwise.values,
        }
    }

    pub fn bytes(&self) -> Result<usize> {
        Ok(match self {
            Self::RowMajor(constant) => constant.dtype().bytes_for(constant.count()),
            Self::Fragments(_, view, fragment_layout) => {
                DType::U16.bytes_for(packed_shape(view, fragment_layout)?.iter().product())
            }
            Self::Codes { panels, bits, .. } => panels.padded_columns() * (panels.depth * bits / 8),
            Self::Parameters {
                blockwise,
                panels,
                dtype,
                ..
            } => dtype.bytes_for(blockwise.values.shape()[0] * panels.padded_columns()),
        })
    }

    /// Fails unless the weight has every element of a view of it as `dtype`.
    pub fn check_view(&self, layout: &Layout, dtype: DType) -> Result<()> {
        let ty = TensorType::new(DType::U8, [self.bytes()?]);
        check_view(layout, dtype, &ty, &Sizes::default())
    }

    /// Packs the weight for `consume`, and then lets go of the files that it came from.
    pub fn evaluate(&self, consume: impl FnOnce(&[u8]) -> Result<()>) -> Result<()> {
        let tensor = match *self {
            Self::RowMajor(ref constant) => materialize(constant)?,
            Self::Fragments(ref constant, ref view, ref fragment_layout) => {
                pack_fragments(constant, view, fragment_layout)?
            }
            Self::Codes {
                ref codes,
                panels,
                bits,
                offset,
            } => {
                let reader = CodeReader::new(codes, bits, offset, materialize)?;
                match bits {
                    4 => panels.pack_codes::<4>(&reader),
                    _ => panels.pack_codes::<8>(&reader),
                }?
            }
            Self::Parameters {
                ref blockwise,
                panels,
                offset,
                dtype,
            } => {
                let (shape, rows) = ([panels.depth, panels.columns], blockwise.block[0]);
                let reader = ParameterReader::new(blockwise, shape, rows, materialize)?;
                // Adding −0 changes nothing, not even the sign of a 0.
                let offset = if offset == 0 { -0.0 } else { f32::from(offset) };
                let get = |column, block| reader.get(column, block) + offset;
                match dtype {
                    DType::F16 => {
                        panels.pack_parameters(rows, |at, block| f16::from_f32(get(at, block)))
                    }
                    _ => panels.pack_parameters(rows, get),
                }?
            }
        };
        consume(tensor.as_bytes())?;
        self.constant().release_pages();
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

fn pack_fragments(
    constant: &Constant,
    view: &Layout,
    fragment_layout: &FragmentLayout,
) -> Result<Tensor> {
    let sizes = Sizes::default();
    let shape = view.shape().evaluate(&sizes)?;
    // What each coordinate along an axis adds to an element's offset.
    let steps = |axis: usize| -> Result<Vec<i64>> {
        let line = view.regroup(&[[axis]]).evaluate(&sizes)?;
        let offsets = (0..shape[axis] as i64).map(|at| line.offset_of(at) - line.offset);
        Ok(offsets.collect())
    };
    let (batches, columns, mut depths) = (steps(0)?, steps(1)?, steps(2)?);
    let (side, origin) = (fragment_layout.block(), view.offset.evaluate(&sizes)?);

    // Merged matrices are read where they lie, if the view keeps to their rows.
    let width = constant.shape().last().map_or(1, |&width| width as i64);
    let is_merged = constant.side_by_side().len() > 1
        && constant.dtype().is_float()
        && (origin, &batches[..]) == (0, &[0])
        && columns.iter().all(|column| (0..width).contains(column))
        && depths.iter().all(|depth| depth % width == 0);
    let parts = match is_merged {
        true => constant.side_by_side(),
        false => slice::from_ref(constant),
    };
    let tensors = parts.iter().map(materialize).collect::<Result<Vec<_>>>()?;
    if is_merged {
        depths.iter_mut().for_each(|depth| *depth /= width);
    }
    // The elements that a column is among, its first, and what to multiply its steps of depth by.
    let locate = |mut offset: i64| {
        let mut tensors = tensors.iter();
        loop {
            let tensor = tensors.next().expect("a column is in one of the parts");
            let pitch = if is_merged {
                tensor.shape()[1] as i64
            } else {
                1
            };
            if !is_merged || offset < pitch {
                return (tensor.as_bytes().as_chunks::<2>().0, offset, pitch);
            }
            offset -= pitch;
        }
    };

    let mut packed = TensorMut::zeroed(DType::U16, packed_shape(view, fragment_layout)?)?;
    let panels = Vec::from_iter(iproduct!(batches, columns.chunks(side)));
    let elements = packed.as_bytes_mut().as_chunks_mut().0;
    let places = elements.par_chunks_mut(side * depths.len().next_multiple_of(side));
    places.zip(panels).for_each(|(panel, (batch, columns))| {
        let columns = Vec::from_iter(columns.iter().map(|column| locate(origin + batch + column)));
        for (depths, block) in depths.chunks(side).zip(panel.chunks_mut(side * side)) {
            for (element, &[column, depth]) in block.iter_mut().zip(&fragment_layout.weight_order) {
                let at = (columns.get(column as usize), depths.get(depth as usize));
                if let (Some(&(source, first, pitch)), Some(depth)) = at {
                    *element = source[(first + depth * pitch) as usize];
                }
            }
        }
    });
    Ok(packed.freeze())
}
