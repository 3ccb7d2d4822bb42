//! Weight packing: constants in the layouts that kernels read.

use half::f16;
use rayon::prelude::*;
use tachylite_ir::{
    Blockwise, Constant, DType, Element, Layout, Result, Sizes, Tensor, TensorMut, TensorType,
};
use tachylite_ref::materialize;
use tachylite_target::{CodeReader, ParameterReader, check_view};

use super::FragmentLayout;

/// The rows of a quantised weight that share a scale. A larger block is stored as several.
pub(super) const BLOCK: usize = 32;

/// The blocks that one thread packs. Their codes are whole cache lines of each stored column.
const BLOCKS_PER_JOB: usize = 8;

/// A constant and its layout on the device, which is also the key by which plans share it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Weight {
    RowMajor(Constant),
    /// For `gemm_packed.glsl`: a view of the constant's bytes as `[batch, N, K]` elements of 16
    /// bits, and the fragments whose order it is stored in.
    Fragments(Constant, Layout, FragmentLayout),
    /// The codes of `[K, N]` plus `offset`, as `[block, column, word]` with the first code lowest.
    Codes {
        codes: Constant,
        bits: usize,
        offset: u8,
    },
    /// The scales or zero points of a matrix of `shape`, plus `offset`, as `[block, column]`.
    Parameters {
        blockwise: Blockwise,
        shape: [usize; 2],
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
            Self::Codes { codes, bits, .. } => codes.count() / (8 / bits),
            Self::Parameters { shape, dtype, .. } => dtype.bytes_for(shape[0] / BLOCK * shape[1]),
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
                pack_fragments(&materialize(constant)?, view, fragment_layout)?
            }
            Self::Codes {
                ref codes,
                bits,
                offset,
            } => {
                let reader = CodeReader::new(codes, bits, offset, materialize)?;
                let shape = [codes.shape()[0], codes.shape()[1]];
                let read = |column, first: usize, words: &mut [u32]| {
                    let start = first * BLOCK;
                    reader.read(column, start..start + words.len() * 32 / bits, words);
                };
                match bits {
                    4 => pack_blocks::<_, { BLOCK / 8 }>(shape, read),
                    _ => pack_blocks::<_, { BLOCK / 4 }>(shape, read),
                }?
            }
            Self::Parameters {
                ref blockwise,
                shape,
                offset,
                dtype,
            } => {
                let reader = ParameterReader::new(blockwise, shape, BLOCK, materialize)?;
                // Adding −0 changes nothing, not even the sign of a 0.
                let offset = if offset == 0 { -0.0 } else { f32::from(offset) };
                let get = |column, block| reader.get(column, block) + offset;
                match dtype {
                    DType::F16 => pack_parameters(shape, |at, block| f16::from_f32(get(at, block))),
                    _ => pack_parameters(shape, get),
                }?
            }
        };
        consume(tensor.as_bytes())?;
        self.constant().release_pages();
        Ok(())
    }
}

/// Makes `[block, column, LENGTH]` in parallel. `read` gets a column, a block, and room for the
/// elements of that block and of some after it.
fn pack_blocks<T: Element, const LENGTH: usize>(
    [depth, columns]: [usize; 2],
    read: impl Fn(usize, usize, &mut [T]) + Sync,
) -> Result<Tensor> {
    let mut packed = TensorMut::zeroed(T::DTYPE, [depth / BLOCK, columns, LENGTH])?;
    let all = packed.as_mut_slice::<T>()?.as_chunks_mut().0;
    let jobs = all.par_chunks_mut(BLOCKS_PER_JOB * columns).enumerate();
    jobs.for_each(|(job, packed)| {
        let mut blocks = vec![[T::default(); LENGTH]; packed.len() / columns];
        for column in 0..columns {
            read(column, job * BLOCKS_PER_JOB, blocks.as_flattened_mut());
            for (index, block) in blocks.iter().enumerate() {
                packed[index * columns + column] = *block;
            }
        }
    });
    Ok(packed.freeze())
}

fn pack_parameters<T: Element>(
    shape: [usize; 2],
    get: impl Fn(usize, usize) -> T + Sync,
) -> Result<Tensor> {
    pack_blocks::<T, 1>(shape, |column, first, values| {
        for (block, value) in (first..).zip(values) {
            *value = get(column, block);
        }
    })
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
    tensor: &Tensor,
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
