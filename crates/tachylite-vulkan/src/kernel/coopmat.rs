//! Cooperative matrices, the host's side of `coopmat.glsl`.

use tachylite_ir::DType;

use crate::driver::FragmentShape;
use crate::link::Emitter;

/// Shared memory is laid out in `vec4`s or `uvec4`s.
pub(super) const VECTOR_BYTES: usize = 16;
/// The 16-bit operands in one of those.
pub(super) const WIDTH: usize = 8;

/// Sets the constants of `coopmat.glsl`.
pub(super) fn specialize(
    emitter: &Emitter,
    fragment: FragmentShape,
    dtype: DType,
    shared_bytes: usize,
) {
    emitter.use_coopmat(dtype);
    emitter.specialize("FRAGMENT_M", fragment.rows);
    emitter.specialize("FRAGMENT_N", fragment.columns);
    emitter.specialize("FRAGMENT_K", fragment.depth);
    let vectors = shared_bytes / VECTOR_BYTES;
    emitter.specialize("SHARED_VECTORS", vectors.max(1));
}
