//! Scalars and constants.

use std::fmt::{self, Display};

use super::parser::is_word_character;
use super::printer::joined;
use super::{Input, Parser, Printer};
use crate::{Blockwise, Constant, Contents, DType, Quantized, Result, Scalar, TensorMut};

/// The most elements of a literal that the abridged form shows.
const SHOWN_ELEMENTS: usize = 16;

fn read_scalar(dtype: DType, token: &str) -> Option<Scalar> {
    if let Some(digits) = token.strip_prefix("0x") {
        let bits = u64::from_str_radix(digits, 16).ok()?;
        return Some(Scalar::from_bits(dtype, bits)).filter(|scalar| scalar.bits() == bits);
    }
    match dtype {
        DType::Bool => token.parse::<bool>().ok().map(Scalar::from),
        DType::F64 => token.parse::<f64>().ok().map(Scalar::from),
        _ if dtype.is_float() => Some(Scalar::from_f64(dtype, token.parse::<f32>().ok()?.into())),
        _ => {
            let value: i128 = token.parse().ok()?;
            Some(Scalar::from_bits(dtype, value as u64)).filter(|scalar| scalar.to_i128() == value)
        }
    }
}

/// The element at `index` of the literal with the given seed: a multiple of 1/128 in [−1, 1), which
/// every float type holds exactly, or an integer of four bits.
fn seeded(dtype: DType, seed: u64, index: u64) -> Scalar {
    /// 2⁶⁴ divided by the golden ratio, whose multiples are evenly spread.
    const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;
    let mix = |state: u64| (state ^ state >> 31).wrapping_add(1).wrapping_mul(SPREAD);
    let byte = (mix(mix(mix(seed).wrapping_add(index))) >> 56) as i64;
    match dtype {
        DType::Bool => Scalar::from(byte >= 128),
        _ if dtype.is_float() => Scalar::from_f64(dtype, (byte - 128) as f64 / 128.0),
        _ if dtype.is_signed_integer() => Scalar::from_i64(dtype, byte / 16 - 8),
        _ => Scalar::from_i64(dtype, byte / 16),
    }
}

impl Printer<'_> {
    /// A scalar in decimal, or as its bits if it is a NaN that `NaN` would not bring back.
    pub(super) fn scalar(&self, scalar: Scalar) -> impl Display + use<> {
        let needs_bits = self.is_complete
            && scalar.to_f64().is_nan()
            && read_scalar(scalar.dtype(), "NaN") != Some(scalar);
        fmt::from_fn(move |formatter| match needs_bits {
            true => write!(formatter, "{:#x}", scalar.bits()),
            false => write!(formatter, "{scalar}"),
        })
    }

    pub(super) fn constant(&mut self, constant: &Constant) -> fmt::Result {
        if let Some(&number) = self.numbered.get(constant) {
            return write!(self, "${number}");
        }
        let (ty, dtype) = (constant.ty(), constant.dtype());
        match constant.contents() {
            Contents::Stored(_) if !self.is_complete && constant.count() > SHOWN_ELEMENTS => {
                write!(self, "{ty} {{...}}")
            }
            Contents::Stored(_) if dtype == DType::String => {
                let tensor = constant.stored().ok().flatten().ok_or(fmt::Error)?;
                let strings = tensor.strings().map_err(|_| fmt::Error)?;
                let quoted = joined(strings.map(|text| format!("{text:?}"))).to_string();
                write!(self, "{ty} {{{quoted}}}")
            }
            Contents::Stored(bytes) => {
                let elements = bytes.chunks(dtype.bytes_for(1));
                let elements =
                    elements.map(|bytes| self.scalar(Scalar::from_le_bytes(dtype, bytes)));
                let elements = joined(elements).to_string();
                write!(self, "{ty} {{{elements}}}")
            }
            Contents::Packed { bits, bytes } => {
                write!(self, "packed {ty} bits={bits} (")?;
                self.constant(bytes)?;
                write!(self, ")")
            }
            Contents::Quantized(quantized) => {
                write!(self, "quantized {dtype} (")?;
                self.constant(quantized.codes())?;
                self.blockwise("scales", quantized.scales())?;
                if *quantized.zero_points() != no_zero_points(constant.shape()) {
                    self.blockwise("zero_points", quantized.zero_points())?;
                }
                write!(self, ")")
            }
            Contents::Lazy { op, inputs } => {
                let dtypes = inputs.iter().map(|input| Input::unnamed(input.dtype()));
                self.operation(op, &dtypes.collect::<Vec<_>>(), &mut |printer| {
                    write!(printer, " (")?;
                    for (position, input) in inputs.iter().enumerate() {
                        write!(printer, "{}", if position == 0 { "" } else { ", " })?;
                        printer.constant(input)?;
                    }
                    write!(printer, ")")
                })
            }
        }
    }

    fn blockwise(&mut self, key: &str, Blockwise { values, block }: &Blockwise) -> fmt::Result {
        write!(self, ", {key} block=[{}] ", joined(block))?;
        self.constant(values)
    }
}

/// What the text means by leaving the zero points out.
fn no_zero_points(shape: &[usize]) -> Blockwise {
    Blockwise::uniform(0.0_f32.into(), shape)
}

impl Parser<'_> {
    /// Reads a scalar's text, whatever its type.
    pub(super) fn scalar_token(&mut self) -> &str {
        self.run(|c| is_word_character(c) || "+-.".contains(c))
    }

    pub(super) fn scalar(&mut self, dtype: DType) -> Result<Scalar> {
        let mark = self.mark();
        (read_scalar(dtype, self.scalar_token()))
            .ok_or_else(|| self.expected(mark, format_args!("a value of {dtype}")))
    }

    pub(super) fn constant(&mut self) -> Result<Constant> {
        if self.eat("$") {
            let (mark, number) = (self.mark(), self.integer::<usize>()?);
            let constant = self.numbered.get(number).cloned();
            let constant = constant.ok_or_else(|| self.expected(mark, "an earlier constant"))?;
            if !self.used_constants.insert(number) {
                (self.expanded_size.add_constant(&constant))
                    .map_err(|error| self.locate(mark, error))?;
            }
            return Ok(constant);
        }
        if DType::ALL.iter().any(|dtype| self.sees(dtype.name())) {
            return self.stored();
        }
        if self.eat("packed") {
            return self.nested(Self::packed);
        }
        if self.eat("quantized") {
            return self.nested(Self::quantized);
        }
        let (mark, mut inputs) = (self.mark(), Vec::new());
        let op = self.operation(&mut |parser| {
            inputs = parser.enclosed(["(", ")"], Self::constant)?;
            let dtypes = inputs.iter().map(|input| Input::unnamed(input.dtype()));
            Ok(dtypes.collect())
        })?;
        Constant::lazy(op, inputs).map_err(|error| self.locate(mark, error))
    }

    fn packed(&mut self) -> Result<Constant> {
        let mark = self.mark();
        let (dtype, shape) = (self.dtype()?, self.list(Self::integer)?);
        let bits = self.key("bits")?.integer()?;
        self.expect("(")?;
        let bytes = self.constant()?;
        self.expect(")")?;
        Constant::packed(dtype, shape, bits, bytes).map_err(|error| self.locate(mark, error))
    }

    fn quantized(&mut self) -> Result<Constant> {
        let (mark, dtype) = (self.mark(), self.dtype()?);
        self.expect("(")?;
        let codes = self.constant()?;
        self.expect(",")?;
        let scales = self.blockwise("scales")?;
        let zero_points = match self.eat(",") {
            true => self.blockwise("zero_points")?,
            false => no_zero_points(codes.shape()),
        };
        self.expect(")")?;
        (Quantized::new(dtype, codes, scales, zero_points).and_then(Constant::quantized))
            .map_err(|error| self.locate(mark, error))
    }

    fn blockwise(&mut self, key: &str) -> Result<Blockwise> {
        self.expect(key)?;
        Ok(Blockwise {
            block: self.key("block")?.list(Self::integer)?,
            values: self.constant()?,
        })
    }

    fn stored(&mut self) -> Result<Constant> {
        let mark = self.mark();
        let (dtype, shape) = (self.dtype()?, self.list(Self::integer::<usize>)?);
        let tensor = TensorMut::zeroed(dtype, shape);
        let mut tensor = tensor.map_err(|error| self.locate(mark, error))?;
        let slots = tensor.as_bytes_mut().chunks_mut(dtype.bytes_for(1));
        let store = |(slot, scalar): (&mut [u8], Scalar)| {
            slot.copy_from_slice(&scalar.bits().to_le_bytes()[..slot.len()]);
        };
        if let Some(seed) = self.optional("seed", Self::integer)? {
            let elements = (0..).map(|index| seeded(dtype, seed, index));
            slots.zip(elements).for_each(store);
            return Ok(tensor.freeze().into());
        }
        let elements = self.enclosed(["{", "}"], |parser| match parser.sees("...") {
            true => Err(parser.error(parser.mark(), "an abridged literal cannot be read back")),
            false => parser.scalar(dtype),
        })?;
        let (given, wanted) = (elements.len(), slots.len());
        if given != wanted {
            return Err(self.error(
                mark,
                format!("the literal takes {wanted} elements, not {given}"),
            ));
        }
        slots.zip(elements).for_each(store);
        Ok(tensor.freeze().into())
    }
}
