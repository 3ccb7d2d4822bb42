//! Operators: a name, attributes in a fixed order, and then the inputs.
//!
//! An operator's [`Definition`] describes its attributes once, as calls of a [`Visitor`]. Each call
//! names one attribute's syntax, takes a function that picks that attribute out of all of them, and
//! returns its value. When parsing, that is the value read. When printing, it is the value picked,
//! which the call has written. When replacing dims, it is the value picked with its dims replaced.

use std::fmt;
use std::sync::Arc;

use super::attribute::Attribute;
use super::{Input, Parser, Printer};
use crate::op::Definition;
use crate::op::elementwise::ELEMENTWISE;
use crate::{DType, Dim, Fused, Op, Result, Scalar, ScalarOp, error};

// Inputs look different in an instruction, in a lazy constant and in an anchor, so the caller prints
// or reads them when called back.
pub(crate) type PrintInputs<'a, 'text> = &'a mut dyn FnMut(&mut Printer<'text>) -> fmt::Result;
type ReadInputs<'a, 'text> = &'a mut dyn FnMut(&mut Parser<'text>) -> Result<Vec<Input>>;

/// Reads what follows an operator's name.
pub(crate) type ParseOp =
    for<'a, 'text> fn(&'a mut Parser<'text>, ReadInputs<'a, 'text>) -> Result<Op>;

impl<'text> Printer<'text> {
    pub(super) fn operation(
        &mut self,
        op: &Op,
        inputs: &[Input],
        print_inputs: PrintInputs<'_, 'text>,
    ) -> fmt::Result {
        write!(self, "{}", op.name())?;
        op.print(self, inputs, print_inputs)
    }
}

impl<'text> Parser<'text> {
    pub(super) fn operation(&mut self, read_inputs: ReadInputs<'_, 'text>) -> Result<Op> {
        self.nested(|parser| {
            let mut named = Op::PARSERS
                .iter()
                .filter(|(name, _)| *name != ELEMENTWISE.name);
            match named.find(|(name, _)| parser.eat(name)) {
                Some((_, parse)) => parse(parser, read_inputs),
                None => ELEMENTWISE.parse(parser, read_inputs).map(Op::Elementwise),
            }
        })
    }
}

impl<A> Definition<A> {
    pub(crate) fn print<'a, 'text>(
        &self,
        attributes: &'a A,
        printer: &'a mut Printer<'text>,
        inputs: &'a [Input],
        print_inputs: PrintInputs<'a, 'text>,
    ) -> fmt::Result {
        let printing = Printing {
            printer,
            inputs,
            pending_inputs: Some(print_inputs),
        };
        let printed = self.visit(Visitor::Print(attributes, printing));
        printed.map(drop).map_err(|_| fmt::Error)
    }

    pub(crate) fn parse<'a, 'text>(
        &self,
        parser: &'a mut Parser<'text>,
        read_inputs: ReadInputs<'a, 'text>,
    ) -> Result<A> {
        self.visit(Visitor::Parse(Parsing {
            parser,
            pending_inputs: Some(read_inputs),
        }))
    }

    pub(crate) fn map_dims(&self, attributes: &A, map: &dyn Fn(&Dim) -> Dim) -> A {
        let mapped = self.visit(Visitor::MapDims(attributes, map));
        mapped.expect("only reading or writing text can fail")
    }

    fn visit(&self, mut visitor: Visitor<'_, '_, A>) -> Result<A> {
        let attributes = (self.attributes)(&mut visitor)?;
        match visitor {
            Visitor::Print(_, mut printing) => written(printing.print_inputs(), &())?,
            Visitor::Parse(mut parsing) => drop(parsing.read_inputs()?),
            Visitor::MapDims(..) => {}
        }
        Ok(attributes)
    }
}

/// An operator that is being printed.
pub(crate) struct Printing<'a, 'text> {
    printer: &'a mut Printer<'text>,
    inputs: &'a [Input],
    /// Present until the inputs have been printed.
    pending_inputs: Option<PrintInputs<'a, 'text>>,
}

impl Printing<'_, '_> {
    fn print_inputs(&mut self) -> fmt::Result {
        (self.pending_inputs.take()).map_or(Ok(()), |print| print(self.printer))
    }

    fn print(&mut self, prefix: fmt::Arguments<'_>, value: &impl Attribute) -> fmt::Result {
        write!(self.printer, " {prefix}")?;
        value.print(self.printer)
    }
}

/// An operator that is being parsed.
pub(crate) struct Parsing<'a, 'text> {
    parser: &'a mut Parser<'text>,
    /// Present until the inputs have been read.
    pending_inputs: Option<ReadInputs<'a, 'text>>,
}

impl Parsing<'_, '_> {
    fn read_inputs(&mut self) -> Result<Vec<Input>> {
        (self.pending_inputs.take()).map_or(Ok(Vec::new()), |read| read(self.parser))
    }
}

/// What is being done with attributes of the type `A`.
pub(crate) enum Visitor<'a, 'text, A> {
    Print(&'a A, Printing<'a, 'text>),
    Parse(Parsing<'a, 'text>),
    MapDims(&'a A, &'a dyn Fn(&Dim) -> Dim),
}

/// Picks one attribute out of all of an operator's.
type Pick<A, T> = fn(&A) -> &T;

impl<A> Visitor<'_, '_, A> {
    /// `value`.
    pub fn positional<T: Attribute>(&mut self, pick: Pick<A, T>) -> Result<T> {
        match self {
            Self::Print(all, out) => written(out.print(format_args!(""), pick(all)), pick(all)),
            Self::Parse(text) => T::parse(text.parser),
            Self::MapDims(all, map) => Ok(pick(all).map_dims(map)),
        }
    }

    /// `key=value`.
    pub fn named<T: Attribute>(&mut self, key: &str, pick: Pick<A, T>) -> Result<T> {
        match self {
            Self::Print(all, out) => {
                written(out.print(format_args!("{key}="), pick(all)), pick(all))
            }
            Self::Parse(text) => T::parse(text.parser.key(key)?),
            Self::MapDims(..) => self.positional(pick),
        }
    }

    /// `key=value`, or nothing for the default.
    pub fn optional<T>(&mut self, key: &str, default: T, pick: Pick<A, T>) -> Result<T>
    where
        T: Attribute + PartialEq,
    {
        match self {
            Self::Print(all, _) if *pick(all) == default => Ok(default),
            Self::Parse(text) if !text.parser.sees(key) => Ok(default),
            _ => self.named(key, pick),
        }
    }

    /// The word if the attribute is true, and else nothing.
    pub fn flag(&mut self, word: &str, pick: Pick<A, bool>) -> Result<bool> {
        match self {
            Self::Print(all, out) if *pick(all) => written(write!(out.printer, " {word}"), &true),
            Self::Print(all, _) | Self::MapDims(all, _) => Ok(*pick(all)),
            Self::Parse(text) => Ok(text.parser.eat(word)),
        }
    }

    /// The name of one of the options.
    pub fn choice<T>(&mut self, options: &[(&str, T)], pick: Pick<A, T>) -> Result<T>
    where
        T: Copy + PartialEq,
    {
        match self {
            Self::Print(all, out) => {
                let option = options.iter().find(|(_, value)| value == pick(all));
                let (name, value) =
                    option.ok_or_else(|| error!(Internal, "a value has no name"))?;
                written(write!(out.printer, " {name}"), value)
            }
            Self::Parse(text) => text.parser.choice(options),
            Self::MapDims(all, _) => Ok(*pick(all)),
        }
    }

    /// A token between two attributes.
    pub fn punctuation(&mut self, token: &str) -> Result<()> {
        match self {
            Self::Print(_, out) => written(write!(out.printer, " {token}"), &()),
            Self::Parse(text) => text.parser.expect(token),
            Self::MapDims(..) => Ok(()),
        }
    }

    /// `key=value` for a scalar of the first input's type. It must be the last attribute.
    pub fn element(&mut self, key: &str, pick: Pick<A, Scalar>) -> Result<Scalar> {
        let Self::Parse(text) = self else {
            return self.named(key, pick);
        };
        // The value is read once the inputs have given its type.
        let start = text.parser.key(key)?.mark();
        text.parser.scalar_token();
        let dtype = first_dtype(&text.read_inputs()?);
        let end = text.parser.mark();
        text.parser.rewind(start);
        let value = text.parser.scalar(dtype)?;
        text.parser.rewind(end);
        Ok(value)
    }

    /// `accumulator=type`, or nothing for the first input's usual one. It must be the last attribute.
    pub fn accumulator(&mut self, pick: Pick<A, DType>) -> Result<DType> {
        const KEY: &str = "accumulator";
        let inputs_dtype = match self {
            Self::Print(_, out) => first_dtype(out.inputs),
            Self::Parse(text) if !text.parser.sees(KEY) => {
                return Ok(first_dtype(&text.read_inputs()?).accumulator());
            }
            _ => return self.named(KEY, pick),
        };
        self.optional(KEY, inputs_dtype.accumulator(), pick)
    }

    /// A scalar operator, whose name stands for that of the instruction's operator.
    pub fn scalar_op(&mut self, pick: Pick<A, ScalarOp>) -> Result<ScalarOp> {
        match self {
            Self::Print(all, out) if let op @ ScalarOp::Cast(dtype) = pick(all) => {
                written(write!(out.printer, " {dtype}"), op)
            }
            Self::Print(all, _) | Self::MapDims(all, _) => Ok(*pick(all)),
            Self::Parse(text) => text.parser.scalar_operator(),
        }
    }

    /// The body of a fused kernel, which follows the inputs.
    pub fn kernel_body(&mut self, pick: Pick<A, Arc<Fused>>) -> Result<Arc<Fused>> {
        match self {
            Self::Print(all, out) => {
                written(out.print_inputs(), &())?;
                written(out.printer.kernel(pick(all), out.inputs), pick(all))
            }
            Self::Parse(text) => {
                let inputs = text.read_inputs()?;
                text.parser.kernel(&inputs).map(Arc::new)
            }
            Self::MapDims(all, map) => Ok(Arc::new(pick(all).map_dims(map))),
        }
    }
}

/// What a visitor returns for a value that it has printed.
fn written<T: Clone>(outcome: fmt::Result, value: &T) -> Result<T> {
    outcome.map_err(|error| error!(Io, "{error}"))?;
    Ok(value.clone())
}

/// The type of the first input. Without one the operator is refused whatever its attributes are.
fn first_dtype(inputs: &[Input]) -> DType {
    inputs.first().map_or(DType::F32, |input| input.dtype)
}
