//! A stage as text, with the elements of its constants kept apart so that they need no copy.
//!
//! ```text
//! constants [f32[4, 2], transpose [1, 0] ($0)]
//! hints [8] symbols 1 inputs [f32[s0, 2]] definitions [] guards [non_negative s0 - 2]
//! module main { ... literal $1 ... }
//! ```

use std::collections::HashSet;
use std::fmt;

use bytes::Bytes;

use super::printer::joined;
use super::{Parser, Printer};
use crate::guard::Guard;
use crate::signature::InputPattern;
use crate::{
    Constant, Contents, DType, Dim, Module, Op, Result, Signature, Sizes, Stage, Symbol, ensure,
    verify,
};

impl Stage {
    /// All but the [rest](Self::rest) as text, and the elements of the constants that it names. A stage
    /// that has host kernels or strings has no text that could be read back.
    pub fn to_text(&self) -> Option<(String, Vec<Bytes>)> {
        let needs_host = |op: &Op| match op {
            Op::Literal(constant) => constant.dtype() == DType::String,
            Op::Parameter { ty, .. } => ty.dtype == DType::String,
            _ => matches!(op, Op::Host(_)),
        };
        if operators(&self.module).into_iter().any(needs_host) {
            return None;
        }
        let inputs = self.signature.inputs.iter();
        let exact = inputs.filter_map(|input| input.exact.clone().map(Constant::from));
        let constants = topological_order(literals(&self.module).chain(exact).collect());
        let text = fmt::from_fn(|formatter| Printer::new(formatter).stage(self, &constants));
        let elements = constants.iter().map(|constant| match constant.contents() {
            Contents::Stored(bytes) => Some(bytes.clone()),
            _ => None,
        });
        Some((format!("{text:#}"), elements.flatten().collect()))
    }

    /// Reads what [`Stage::to_text`] gave, for a stage that has not been lowered.
    pub fn from_text(text: &str, elements: Vec<Bytes>) -> Result<Self> {
        let stage = Parser::new(text).stage(&mut elements.into_iter())?;
        // A kernel's layouts are trusted with raw addresses.
        let is_kernel = |op: &&Op| matches!(op, Op::Fused(_) | Op::Assemble);
        ensure!(
            !operators(&stage.module).iter().any(is_kernel),
            InvalidModel,
            "the stage is lowered"
        );
        verify(&stage.module)?;
        Ok(stage)
    }
}

/// Those of a module and of all that are nested in it.
fn operators(module: &Module) -> Vec<&Op> {
    let (mut pending, mut all) = (vec![module], Vec::new());
    while let Some(module) = pending.pop() {
        for (_, instruction) in module.iter() {
            pending.extend(instruction.op.modules().into_iter().map(AsRef::as_ref));
            all.push(&instruction.op);
        }
    }
    all
}

fn literals(module: &Module) -> impl Iterator<Item = Constant> {
    operators(module).into_iter().filter_map(|op| match op {
        Op::Literal(constant) => Some(constant.clone()),
        _ => None,
    })
}

/// The distinct constants among these and all that they are made of, each after its parts.
fn topological_order(roots: Vec<Constant>) -> Vec<Constant> {
    let (mut seen, mut order) = (HashSet::new(), Vec::new());
    let mut pending = Vec::from_iter(roots.iter().rev().map(|root| (root, false)));
    while let Some((constant, is_ready)) = pending.pop() {
        if is_ready {
            order.push(constant.clone());
        } else if seen.insert(constant) {
            pending.push((constant, true));
            let parts = constant.contents().parts();
            pending.extend(parts.into_iter().map(|part| (part, false)));
        }
    }
    order
}

impl Printer<'_> {
    fn stage(&mut self, stage: &Stage, constants: &[Constant]) -> fmt::Result {
        write!(self, "constants [")?;
        for (number, constant) in constants.iter().enumerate() {
            write!(self, "{}", if number == 0 { "" } else { ",\n" })?;
            match constant.contents() {
                Contents::Stored(_) => write!(self, "{}", constant.ty())?,
                _ => self.constant(constant)?,
            }
            self.numbered.insert(constant.clone(), number);
        }
        writeln!(self, "]\nhints [{}]", joined(&stage.hints.0))?;
        self.signature(&stage.signature)?;
        self.module_list(&stage.module)
    }

    fn signature(&mut self, signature: &Signature) -> fmt::Result {
        write!(self, "symbols {} inputs [", signature.symbol_count)?;
        for (position, input) in signature.inputs.iter().enumerate() {
            let separator = if position == 0 { "" } else { ", " };
            write!(self, "{separator}{}", input.ty)?;
            if let Some(extents) = &input.extents {
                write!(self, " extents=[{}]", joined(extents))?;
            }
            if let Some(exact) = &input.exact {
                write!(self, " exact=")?;
                self.constant(&exact.clone().into())?;
            }
            if let Some(answer) = input.all_ones {
                write!(self, " all_ones={}", u8::from(answer))?;
            }
        }
        let definitions = signature.definitions.iter();
        let definitions = definitions.map(|(symbol, dim)| format!("{symbol}:{dim}"));
        write!(self, "] definitions [{}]", joined(definitions))?;
        let guards = signature.guards.iter().map(|guard| match guard {
            Guard::Zero(dim) => format!("zero {dim}"),
            Guard::NonZero(dim) => format!("non_zero {dim}"),
            Guard::NonNegative(dim) => format!("non_negative {dim}"),
        });
        writeln!(self, " guards [{}]", joined(guards))
    }
}

impl Parser<'_> {
    fn stage(&mut self, elements: &mut dyn Iterator<Item = Bytes>) -> Result<Stage> {
        self.expect("constants")?;
        self.list(|parser| {
            let constant = match DType::ALL.iter().any(|dtype| parser.sees(dtype.name())) {
                true => {
                    let (dtype, shape) = (parser.dtype()?, parser.list(Self::integer)?);
                    Constant::from_shared(dtype, shape, elements.next().unwrap_or_default())?
                }
                false => parser.constant()?,
            };
            parser.numbered.push(constant);
            Ok(())
        })?;
        self.expect("hints")?;
        let hints = Sizes(self.list(Self::integer)?);
        Ok(Stage {
            signature: self.signature(hints.0.len())?,
            module: self.module_list()?,
            hints,
            rest: None,
        })
    }

    fn signature(&mut self, hint_count: usize) -> Result<Signature> {
        type Fact = fn(Dim) -> Guard;
        const FACTS: [(&str, Fact); 3] = [
            ("zero", Guard::Zero),
            ("non_zero", Guard::NonZero),
            ("non_negative", Guard::NonNegative),
        ];
        let mark = self.mark();
        self.expect("symbols")?;
        let symbol_count = self.integer()?;
        self.expect("inputs")?;
        let inputs = self.list(Self::input_pattern)?;
        self.expect("definitions")?;
        let definitions = self.list(|parser| {
            let (mark, (defined, dim)) = (parser.mark(), parser.dim_pair()?);
            let symbol = defined.as_symbol();
            Ok((
                symbol.ok_or_else(|| parser.expected(mark, "a symbol"))?,
                dim,
            ))
        })?;
        self.expect("guards")?;
        let guards = self.list(|parser| Ok(parser.choice(&FACTS)?(parser.dim()?)))?;

        let patterns = (inputs.iter())
            .flat_map(|input| input.ty.shape.iter().chain(input.extents.iter().flatten()));
        let defined = definitions.iter().map(|(symbol, _)| *symbol);
        let is_counted = |Symbol(number)| (number as usize) < symbol_count;
        let bound = Vec::from_iter(patterns.filter_map(Dim::as_symbol).chain(defined));
        if symbol_count > hint_count || !bound.into_iter().all(is_counted) {
            return Err(self.error(mark, "the symbols are miscounted"));
        }
        Ok(Signature {
            inputs,
            symbol_count,
            definitions,
            guards,
        })
    }

    fn input_pattern(&mut self) -> Result<InputPattern> {
        Ok(InputPattern {
            ty: self.tensor_type()?,
            extents: self.optional("extents", |parser| parser.list(Self::dim))?,
            exact: (self.optional("exact", |parser| parser.constant()?.stored())?).flatten(),
            all_ones: self.optional("all_ones", |parser| Ok(parser.integer::<u8>()? != 0))?,
        })
    }
}
