//! Guard checking: whether a plan serves a set of inputs, and the sizes that they give its symbols.

use std::fmt;

use crate::guard::Guard;
use crate::{DType, Dim, Result, Scalar, Sizes, Symbol, Tensor, TensorType};

/// An actual input, wherever it is stored.
pub trait Argument {
    /// The element type.
    fn dtype(&self) -> DType;
    /// The sizes of the axes.
    fn shape(&self) -> &[usize];
    /// The elements, fetched to the host if need be.
    fn contents(&self) -> Result<Tensor>;
}

impl Argument for Tensor {
    fn dtype(&self) -> DType {
        self.dtype()
    }

    fn shape(&self) -> &[usize] {
        self.shape()
    }

    fn contents(&self) -> Result<Tensor> {
        Ok(self.clone())
    }
}

/// What a plan assumes of one input. Every dim here is a constant or a lone symbol.
#[derive(Clone, Debug)]
pub(crate) struct InputPattern {
    pub ty: TensorType,
    /// The elements, if the source read them as sizes.
    pub extents: Option<Vec<Dim>>,
    /// The elements, if the source relied on their exact values.
    pub exact: Option<Tensor>,
    /// Whether every element is 1, if the source asked.
    pub all_ones: Option<bool>,
}

/// Compares bytes, since a decoder's mask is read again for every token.
pub(crate) fn is_all_ones(tensor: &Tensor) -> bool {
    let (bytes, width) = (tensor.as_bytes(), tensor.dtype().bytes_for(1));
    let first = Scalar::elements_of(tensor).next();
    first.is_none_or(|first| first.to_i64() == 1 && bytes[width..] == bytes[..bytes.len() - width])
}

/// The condition under which a plan serves a set of inputs, and how its symbols get their sizes.
#[derive(Clone, Debug)]
pub struct Signature {
    pub(crate) inputs: Vec<InputPattern>,
    pub(crate) symbol_count: usize,
    pub(crate) definitions: Vec<(Symbol, Dim)>,
    pub(crate) guards: Vec<Guard>,
}

/// No symbol takes this value, since all are guarded to be positive.
const UNBOUND: i64 = i64::MIN;

fn unify(patterns: &[Dim], actual: impl Iterator<Item = i64>, sizes: &mut Sizes) -> bool {
    (patterns.iter().zip(actual)).all(|(pattern, actual)| {
        if let Some(constant) = pattern.as_constant() {
            return constant == actual;
        }
        pattern.as_symbol().is_some_and(|symbol| {
            let size = &mut sizes.0[symbol.0 as usize];
            [UNBOUND, actual].contains(&std::mem::replace(size, actual)) && actual != UNBOUND
        })
    })
}

impl InputPattern {
    fn admits(&self, argument: &dyn Argument, sizes: &mut Sizes) -> Result<bool> {
        let shape = argument.shape();
        let fits = argument.dtype() == self.ty.dtype
            && shape.len() == self.ty.rank()
            && unify(&self.ty.shape, shape.iter().map(|&size| size as i64), sizes);
        if !fits || (self.extents.is_none() && self.exact.is_none() && self.all_ones.is_none()) {
            return Ok(fits);
        }
        let contents = argument.contents()?;
        let elements = Scalar::elements_of(&contents).map(Scalar::to_i64);
        Ok(self.exact.as_ref().is_none_or(|exact| *exact == contents)
            && (self.all_ones).is_none_or(|answer| answer == is_all_ones(&contents))
            && (self.extents.as_ref()).is_none_or(|extents| {
                extents.len() == contents.len() && unify(extents, elements, sizes)
            }))
    }
}

impl Signature {
    /// The size of each symbol, if the plan serves these inputs.
    pub fn bind(&self, arguments: &[impl Argument]) -> Result<Option<Sizes>> {
        if arguments.len() != self.inputs.len() {
            return Ok(None);
        }
        let mut sizes = Sizes(vec![UNBOUND; self.symbol_count]);
        for (pattern, argument) in self.inputs.iter().zip(arguments) {
            if !pattern.admits(argument, &mut sizes)? {
                return Ok(None);
            }
        }
        for (symbol, definition) in &self.definitions {
            sizes.0[symbol.0 as usize] = definition.evaluate(&sizes)?;
        }
        for guard in &self.guards {
            if !guard.holds(&sizes)? {
                return Ok(None);
            }
        }
        Ok(Some(sizes))
    }
}

/// Prints the input types and then the guards: `(f32[s0, 3]) if s0 >= 2`.
impl fmt::Display for Signature {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let input = |input: &InputPattern| match (&input.exact, &input.extents) {
            (Some(exact), _) => format!("{exact:?}"),
            (None, Some(extents)) => format!("{} = {extents:?}", input.ty),
            (None, None) => match input.all_ones {
                Some(true) => format!("{} of ones", input.ty),
                Some(false) => format!("{} not of ones", input.ty),
                None => input.ty.to_string(),
            },
        };
        let inputs: Vec<_> = self.inputs.iter().map(input).collect();
        write!(formatter, "({})", inputs.join(", "))?;
        let definitions = self.definitions.iter();
        let definitions = definitions.map(|(symbol, dim)| format!("{symbol} = {dim}"));
        let facts = definitions.chain(self.guards.iter().map(Guard::to_string));
        for (position, fact) in facts.enumerate() {
            let separator = if position == 0 { " if" } else { "," };
            write!(formatter, "{separator} {fact}")?;
        }
        Ok(())
    }
}
