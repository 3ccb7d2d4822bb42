//! The layouts in which `MoE` and `QMoE` store the weights of their experts. Each is brought to
//! `[experts, K, N]`, as views of the file's bytes where it can be.

use tachylite_frontend::{Operand, Value};
use tachylite_ir::{DType, Dim, Result, StorageFormat, Tensor, bail, ensure};

use crate::import::Node;
use crate::operators::elementwise::numbers;
use crate::operators::quantization::QuantizedValue;

/// The steps of K that CUTLASS keeps together in a column.
const CUTLASS_TILE: usize = 64;

/// The inputs before the zero points of fc1, and before its global scales.
const ZERO_POINTS: usize = 10;
const GLOBAL_SCALES: usize = 14;
/// The first of the inputs with which CUDA quantises activations to 8-bit floats.
const ACTIVATION_SCALES: usize = 17;

/// One of the layers fc1, fc2 and fc3.
#[derive(Clone, Copy)]
pub struct Projection {
    pub number: usize,
    /// The position of its weights among the inputs.
    pub weights: usize,
}

/// The experts and the columns of matrices with `per_element` weights in each element. Their shape
/// may have K and N in either order, which does not tell how they are stored.
fn sizes_of(stack: Value, depth: usize, per_element: usize) -> Result<[usize; 2]> {
    let [experts, outer, inner] = stack.sizes()?.map(|size| stack.tracer.pin(&size) as usize);
    require!(
        experts.min(outer).min(inner) > 0 && [outer, inner * per_element].contains(&depth),
        "the experts {stack} do not fit rows of {depth}"
    );
    Ok([experts, outer * inner * per_element / depth])
}

pub fn floats(node: Node, projection: Projection, depth: usize) -> Result<Value> {
    let stack = node.input(projection.weights);
    let [experts, columns] = sizes_of(stack, depth, 1)?;
    let stack = stack.reshape(&[experts, columns, depth].map(Dim::from));
    Ok(stack.require_dtype_of(node.input(0))?.transposed())
}

fn code_type(node: Node) -> Result<&'static str> {
    let name = node.choice("quant_type", &["int", "fp4", "nvfp4", "fp8", "wfp4afp8"])?;
    ensure!(
        !name.ends_with("fp8"),
        Unsupported,
        "the quant_type {name} is not supported"
    );
    ensure!(
        (ACTIVATION_SCALES..)
            .take(4)
            .all(|position| node.item(position).is_none()),
        Unsupported,
        "scales for activations are not supported"
    );
    Ok(name)
}

fn code_bits(node: Node, number: usize) -> Result<usize> {
    let shared = node.int("expert_weight_bits", 4);
    let bits = node.int(&format!("fc{number}_expert_weight_bits"), shared);
    ensure!(
        [2, 4, 8].contains(&bits),
        Unsupported,
        "codes of {bits} bits are not supported"
    );
    Ok(bits as usize)
}

/// Whether the codes are integers in the order `[experts, N, K]`.
///
/// By default each provider reads its own layout. Files for CUDA then show themselves only by their
/// shape, `[experts, K, N]`, in whichever of fc1 and fc2 is not square.
pub fn are_raw_integers(node: Node) -> Result<bool> {
    let (x, [first, second]) = (node.input(0), [2, 5].map(|at| node.input(at)));
    let (hidden, per_byte) = (x.dim(x.last_axis()), 8 / code_bits(node, 1)?);
    let has_raw_shape = node.tracer.equal(first.dim(2) * per_byte, &hidden)
        && node.tracer.equal(second.dim(1), &hidden);
    match node.int("weights_prepacked", -1) {
        _ if code_type(node)? != "int" => Ok(false),
        -1 => Ok(has_raw_shape),
        0 if has_raw_shape => Ok(true),
        0 => bail!(
            InvalidModel,
            "the experts {first} and {second} do not fit {x}"
        ),
        1 => Ok(false),
        other => bail!(
            Unsupported,
            "a weights_prepacked of {other} is not supported"
        ),
    }
}

pub fn quantized<'a>(node: Node<'a>, projection: Projection, depth: usize) -> Result<Value<'a>> {
    let Projection { number, weights } = projection;
    let (bytes, scale) = (node.input(weights), numbers(node, weights + 1));
    require!(
        bytes.dtype() == DType::U8,
        "the experts {bytes} are not bytes"
    );
    let (code_type, bits) = (code_type(node)?, code_bits(node, number)?);
    let [experts, columns] = sizes_of(bytes, depth, 8 / bits)?;
    let shape = [experts, columns, depth];
    let block = match (code_type, node.int("block_size", 0)) {
        ("fp4", _) => 32,
        ("nvfp4", _) => 16,
        (_, block @ 1..) if scale.rank() > 2 => block as usize,
        _ => depth,
    };
    let blocks = [experts, columns, depth.div_ceil(block)].map(Dim::from);
    node.tracer.require_equal(&scale.dim(1), &blocks[1], || {
        format!("the scales {scale} do not fit the experts {bytes}")
    });
    let scale = scale.reshape(&blocks);

    let matrices = if code_type == "int" {
        let codes = bytes.unpacked(bits);
        let unpack = |zero: Value<'a>| {
            let (zero, last) = (zero.unpacked(bits), zero.last_axis());
            let size = blocks[last.min(2)].clone();
            zero.slice(last, 0, size).reshape(&blocks)
        };
        let middle = || (1 << (bits - 1)).like(codes);
        QuantizedValue {
            codes: match are_raw_integers(node)? {
                true => codes.reshape(&shape.map(Dim::from)),
                false => from_cutlass(codes, shape, bits)?,
            },
            scale,
            zero: Some((node.optional(ZERO_POINTS + number)).map_or_else(middle, unpack)),
        }
    } else {
        require!(
            bits == 4 && number < 3,
            "{code_type} takes codes of 4 bits, and no fc3"
        );
        let global = node.input(GLOBAL_SCALES + number);
        let codes = doubled_fp4(bytes);
        QuantizedValue {
            codes: match node.int("weights_prepacked", -1) {
                1 => codes.reshape(&shape.map(Dim::from)),
                _ => (codes.reshape(&[experts, depth, columns].map(Dim::from))).transposed(),
            },
            scale: scale.cast(DType::F32) * (global.cast(DType::F32) * 0.5).along(0, 3),
            zero: None,
        }
    };
    let matrices = matrices.dequantize_blocks(2, block as i64, node.input(0).dtype());
    Ok(matrices.transposed().folded())
}

/// Undoes the interleaving of CUTLASS's mixed-input GEMM for Ampere, to give `[experts, N, K]`.
///
/// As many columns as there are codes in 16 bits take turns, a tile of K at a time. Within a tile
/// each 16 bytes are transposed, so that 16 bits hold codes that are 8 steps apart.
fn from_cutlass(codes: Value, shape: [usize; 3], bits: usize) -> Result<Value> {
    let ([experts, columns, depth], group) = (shape, 16 / bits);
    require!(
        columns.is_multiple_of(group) && depth.is_multiple_of(CUTLASS_TILE),
        "matrices of {depth} by {columns} cannot have been packed for CUDA"
    );
    let (groups, tiles) = (experts * columns / group, depth / CUTLASS_TILE);
    let stored = [groups, tiles, group, CUTLASS_TILE / 8 / group, 8, group];
    let codes = codes.reshape(&stored.map(Dim::from));
    Ok((codes.transpose(&[0, 2, 1, 3, 5, 4])).reshape(&shape.map(Dim::from)))
}

/// Twice the two 4-bit floats in each byte. Those are integers up to 12, and so 8-bit codes.
fn doubled_fp4(bytes: Value) -> Value {
    let format = StorageFormat::of(DType::F4E2M1);
    let doubled = |code: u8| format.map_or(0, |format| (2.0 * format.decode(code)) as i8);
    let pairs = (0..=u8::MAX).flat_map(|byte| [doubled(byte & 15), doubled(byte >> 4)]);
    let pairs = bytes.tracer.constant(Tensor::vector(Vec::from_iter(pairs)));
    pairs.split_into(0, 256).gather(0, bytes.cast(DType::I32))
}
