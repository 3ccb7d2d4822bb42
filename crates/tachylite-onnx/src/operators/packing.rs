//! Codes packed into bytes: `Pack`, `Unpack`, and GGUF's block formats.

use tachylite_frontend::Value;
use tachylite_ir::{DType, Dim, Result, Tensor, bail};

use crate::import::Node;

/// How `Pack` and `Unpack` lay codes out along an axis: in groups, each of which is one number
/// whose digits are the codes. The bits of those numbers follow each other without gaps.
struct Packing {
    axis: usize,
    radix: i64,
    /// The codes of a group.
    digits: usize,
    /// The bits of a group.
    width: usize,
}

impl Packing {
    fn of(node: Node) -> Result<Self> {
        let (radix, digits): (i64, _) = match node.optional_int("bits") {
            Some(bits @ 1..=8) => (1 << bits, 1),
            Some(bits) => bail!(InvalidModel, "bits should be from 1 to 8, not {bits}"),
            None => (
                node.positive("radix", None)? as i64,
                node.positive("group_size", None)?,
            ),
        };
        let values = (u32::try_from(digits).ok()).and_then(|digits| radix.checked_pow(digits));
        let Some(values @ 2..) = values.filter(|_| radix <= 256) else {
            bail!(
                InvalidModel,
                "cannot pack groups of {digits} digits of the radix {radix}"
            );
        };
        Ok(Self {
            axis: node.input(0).axis(node.int("axis", -1))?,
            radix,
            digits,
            width: (values - 1).ilog2() as usize + 1,
        })
    }

    fn words_for(&self, codes: &Dim, word: DType) -> Dim {
        (codes.div_ceil(self.digits) * self.width).div_ceil(word.bits())
    }

    fn pack<'a>(&self, codes: Value<'a>, word: DType) -> Value<'a> {
        let count = codes.dim(codes.last_axis());
        let groups = from_digits(codes, self.radix, self.digits, count.div_ceil(self.digits));
        regrouped(
            groups,
            self.width,
            word.bits(),
            self.words_for(&count, word),
        )
    }

    fn unpack<'a>(&self, words: Value<'a>, word: DType, count: &Dim) -> Value<'a> {
        let groups = regrouped(words, word.bits(), self.width, count.div_ceil(self.digits));
        to_digits(groups, self.radix, self.digits).slice(words.last_axis(), 0, count)
    }
}

fn powers(like: Value, radix: i64, count: usize) -> Value {
    let powers = (0..count as u32).map(|exponent| radix.pow(exponent));
    like.tracer
        .constant(Tensor::vector(powers.collect::<Vec<_>>()))
}

/// Each number of the last axis as `count` digits, the lowest first.
fn to_digits(x: Value, radix: i64, count: usize) -> Value {
    (x.unsqueeze(x.rank()) / powers(x, radix, count) % radix).merge(x.last_axis()..x.rank() + 1)
}

/// The first `numbers` numbers that the digits of the last axis spell, `count` to each.
fn from_digits(x: Value, radix: i64, count: usize, numbers: Dim) -> Value {
    let groups = x
        .resized(x.last_axis(), &numbers * count)
        .split_axis(x.last_axis(), &[numbers, count.into()]);
    (groups * powers(x, radix, count)).sum(x.rank())
}

/// The bits of numbers of one width, as `count` numbers of another.
fn regrouped(x: Value, from_width: usize, to_width: usize, count: Dim) -> Value {
    from_digits(to_digits(x, 2, from_width), 2, to_width, count)
}

fn word_type(dtype: DType) -> Result<DType> {
    require!(
        matches!(dtype, DType::U8 | DType::U32),
        "packed words are u8 or u32, not {dtype}"
    );
    Ok(dtype)
}

pub fn pack(node: Node) -> Result<Value> {
    let (codes, packing) = (node.input(0).cast(DType::I64), Packing::of(node)?);
    let word = word_type(node.dtype("output_type", DType::U8)?)?;
    let codes = codes.between("code", 0, packing.radix - 1);
    let words = codes.on_axis(packing.axis, |codes| packing.pack(codes, word));
    Ok(words.cast(word))
}

pub fn unpack(node: Node) -> Result<Value> {
    let (words, packing) = (node.input(0).cast(DType::I64), Packing::of(node)?);
    let (word, count) = (word_type(node.dtype_of(0))?, node.input(1).to_dim()?);
    let needed = packing.words_for(&count, word);
    node.tracer
        .require_equal(&needed, &words.dim(packing.axis), || {
            let [count, needed] = [&count, &needed].map(|size| node.tracer.at_hints(size));
            format!(
                "{count} codes take {needed} words along axis {}, not those of {}",
                packing.axis,
                node.input(0)
            )
        });
    let codes = words.on_axis(packing.axis, |words| packing.unpack(words, word, &count));
    Ok(codes.cast(DType::U8))
}

/// The values of the 4-bit codes of `iq4_nl` and, doubled, of `mxfp4`.
const NON_LINEAR: [i8; 16] = [
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
];
const DOUBLED_FP4: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// Bytes as `[blocks, bytes of a block]`. Each method reads a field as `[blocks, elements]`.
#[derive(Clone, Copy)]
struct Blocks<'a>(Value<'a>);

impl<'a> Blocks<'a> {
    fn bytes(self, start: usize, count: usize) -> Value<'a> {
        self.0.slice(1, start, count)
    }

    fn half(self, start: usize) -> Value<'a> {
        let [low, high] = self.bytes(start, 2).cast(DType::U16).chunks(1);
        (low | (high << 8)).bit_cast(DType::F16).cast(DType::F32)
    }

    fn signed(self, start: usize, count: usize) -> Value<'a> {
        self.bytes(start, count).cast(DType::I8).cast(DType::F32)
    }

    /// Codes of `bits` bits. Each run of bytes gives all its lowest codes first.
    fn codes(self, start: usize, count: usize, run: usize, bits: usize) -> Value<'a> {
        let runs = self
            .bytes(start, count)
            .split_into(1, count / run)
            .unsqueeze(3);
        runs.unpacked(bits)
            .transposed()
            .merge(1..4)
            .cast(DType::F32)
    }

    fn looked_up(self, start: usize, table: [i8; 16]) -> Value<'a> {
        let table = self
            .0
            .tracer
            .constant(Tensor::vector(table))
            .cast(DType::F32);
        table.gather(0, self.codes(start, 16, 16, 4).cast(DType::I32))
    }

    /// Applies the 6-bit scales and minima that `q4_k` and `q5_k` have for each 32 codes.
    fn scale_groups(self, codes: Value<'a>) -> Value<'a> {
        let [scales, minima, low_bits] = self.bytes(4, 12).chunks(1);
        let whole = |first: Value<'a>, low_bits: Value<'a>| {
            let parts = [first & 63, low_bits | (first >> 6 << 4)];
            self.0
                .tracer
                .concat(&parts, 1)
                .cast(DType::F32)
                .repeat_interleave(1, 32)
        };
        self.half(0) * whole(scales, low_bits & 15) * codes
            - self.half(2) * whole(minima, low_bits >> 4)
    }
}

type Decoder = for<'a> fn(Blocks<'a>) -> Value<'a>;

/// The bytes of a block, and how it is decoded.
fn block_format(name: &str) -> Result<(usize, Decoder)> {
    Ok(match name.strip_prefix("gguf:").unwrap_or_default() {
        "q4_0" => (18, |block| {
            block.half(0) * (block.codes(2, 16, 16, 4) - 8.0)
        }),
        "q4_1" => (20, |block| {
            block.half(0) * block.codes(4, 16, 16, 4) + block.half(2)
        }),
        "q5_0" => (22, |block| {
            block.half(0) * (block.codes(6, 16, 16, 4) + block.codes(2, 4, 1, 1) * 16.0 - 16.0)
        }),
        "q5_1" => (24, |block| {
            block.half(0) * (block.codes(8, 16, 16, 4) + block.codes(4, 4, 1, 1) * 16.0)
                + block.half(2)
        }),
        "q8_0" => (34, |block| block.half(0) * block.signed(2, 32)),
        "q8_1" => (36, |block| block.half(0) * block.signed(4, 32)),
        "iq4_nl" => (18, |block| block.half(0) * block.looked_up(2, NON_LINEAR)),
        "mxfp4" => (17, |block| {
            let exponent = block.bytes(0, 1);
            let halved = (exponent - 1)
                .decoded(DType::F8E8M0)
                .replace_if(exponent.equal(0), 0.5_f64.powi(128));
            halved * block.looked_up(1, DOUBLED_FP4)
        }),
        "q2_k" => (84, |block| {
            let [scales, minima] = block.codes(0, 16, 16, 4).repeat_interleave(1, 16).chunks(1);
            block.half(80) * scales * block.codes(16, 64, 32, 2) - block.half(82) * minima
        }),
        "q4_k" => (144, |block| block.scale_groups(block.codes(16, 128, 32, 4))),
        "q5_k" => (176, |block| {
            block.scale_groups(block.codes(48, 128, 32, 4) + block.codes(16, 32, 32, 1) * 16.0)
        }),
        "q6_k" => (210, |block| {
            let codes = block.codes(0, 128, 64, 4) + block.codes(128, 64, 32, 2) * 16.0 - 32.0;
            block.half(208) * block.signed(192, 16).repeat_interleave(1, 16) * codes
        }),
        _ => bail!(Unsupported, "the format {name:?} is not supported"),
    })
}

pub fn dequantize_packed(node: Node) -> Result<Value> {
    let x = node.input(0);
    let (size, decode) = block_format(node.required("format", Node::optional_text)?)?;
    let shape: Vec<Dim> = node
        .required("shape", Node::ints)?
        .iter()
        .map(|&size| size.into())
        .collect();
    let blocks = Blocks(x.reshape(&[x.count().div_floor(size), size.into()]));
    Ok(decode(blocks)
        .reshape(&shape)
        .cast(node.dtype("output_dtype", DType::F32)?)
        .folded())
}
