//! Which outputs are fed back to which inputs, and the layout and type in which each is stored.
//!
//! A tensor that grows, such as a KV cache, is stored with its growing axis outermost. Spare capacity is
//! then simply more memory at its end, so no kernel needs to know of it, and truncating moves nothing.

use std::borrow::Cow;
use std::sync::Arc;

use tachylite_ir::{
    Argument, DType, Op, Result, ScalarOp, Sizes, Tensor, TensorMut, bail, ensure, error,
    inverse_permutation, permuted,
};

use crate::arguments::position;
use crate::{Extent, Port};

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Pairing {
    /// In the order of their inputs.
    pub pairs: Vec<Pair>,
    /// The inputs and the outputs that are in no pair.
    pub inputs: Vec<Port>,
    pub outputs: Arc<[Port]>,
    /// The position among the model's outputs of one of which only the last row is wanted: the logits.
    pub last_row_of: Option<usize>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Pair {
    /// The positions among the model's inputs and outputs.
    pub input: usize,
    pub output: usize,
    pub port: Port,
    /// The axis along which it grows, if it does.
    pub axis: Option<usize>,
    /// The model's axes in the order that they are stored.
    pub order: Vec<usize>,
    pub model_dtype: DType,
    pub stored_dtype: DType,
}

fn without(ports: &[Port], is_paired: impl Fn(usize) -> bool) -> Vec<Port> {
    let free = (0..ports.len()).filter(|&position| !is_paired(position));
    free.map(|position| ports[position].clone()).collect()
}

/// The first of the ports that has an axis with this name, and that axis.
fn axis_named(ports: &[Port], extent: &Extent) -> Option<(usize, usize)> {
    let Extent::Named(_) = extent else {
        return None;
    };
    let axis = |port: &Port| port.shape()?.iter().position(|other| other == extent);
    (ports.iter().enumerate()).find_map(|(position, port)| Some((position, axis(port)?)))
}

/// The last open axis that takes its size from no other input, and that the `output` declares
/// differently if any such does. Some exporters give the past and the new positions one name, so of
/// several open axes one always grows.
fn growing_axis(shape: &[Extent], output: &Port, others: &[Port]) -> Option<usize> {
    let is_open = |&axis: &usize| !matches!(shape[axis], Extent::Fixed(_));
    let open = Vec::from_iter((0..shape.len()).filter(is_open));
    let mut own = open
        .iter()
        .filter(|&&axis| axis_named(others, &shape[axis]).is_none());
    let changes = |&&axis: &&usize| output.shape().is_some_and(|next| next[axis] != shape[axis]);
    let last_of_several = open.last().filter(|_| open.len() > 1);
    (own.clone()
        .rfind(changes)
        .or(own.next_back())
        .or(last_of_several))
    .copied()
}

impl Pairing {
    /// `names` are of an output and its input. An `f32` tensor that grows is stored as `float`.
    pub fn new(
        inputs: &[Port],
        outputs: &[Port],
        names: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
        float: DType,
    ) -> Result<Self> {
        let mut links: Vec<(usize, usize)> = Vec::new();
        for (output, input) in names {
            let (output, input) = (output.as_ref(), input.as_ref());
            let link = (
                position(inputs, input, "input")?,
                position(outputs, output, "output")?,
            );
            ensure!(
                !links
                    .iter()
                    .any(|other| other.0 == link.0 || other.1 == link.1),
                InvalidInput,
                "the output {output:?} or the input {input:?} is paired twice"
            );
            links.push(link);
        }
        links.sort_unstable();
        let others = without(inputs, |input| links.iter().any(|link| link.0 == input));
        let pair = |&(input, output): &(usize, usize)| {
            let (port, source) = (&inputs[input], &outputs[output]);
            let (Some(dtype), Some(shape)) = (port.dtype, port.shape()) else {
                bail!(
                    Unsupported,
                    "a state needs a type and a number of axes, unlike {port}"
                );
            };
            ensure!(
                source.dtype.is_none_or(|other| other == dtype)
                    && source
                        .shape()
                        .is_none_or(|other| other.len() == shape.len()),
                InvalidInput,
                "the output {source} does not fit the input {port}"
            );
            let axis = growing_axis(shape, source, &others);
            let inner = (0..shape.len()).filter(|&other| Some(other) != axis);
            Ok(Pair {
                input,
                output,
                port: port.clone(),
                axis,
                order: axis.into_iter().chain(inner).collect(),
                model_dtype: dtype,
                stored_dtype: if axis.is_some() && dtype == DType::F32 {
                    float
                } else {
                    dtype
                },
            })
        };
        Ok(Self {
            pairs: links.iter().map(pair).collect::<Result<_>>()?,
            outputs: without(outputs, |output| links.iter().any(|link| link.1 == output)).into(),
            inputs: others,
            last_row_of: None,
        })
    }

    /// The number of the pair that has the input at this position.
    pub fn number_of(&self, input: usize) -> Option<usize> {
        self.pairs
            .binary_search_by_key(&input, |pair| pair.input)
            .ok()
    }

    /// The shape that a pair starts with, which is empty if it grows. Its other open axes take the sizes
    /// of the axes of the same name in `shapes`, those of the unpaired inputs. An empty tensor has 0 for
    /// a size that none of them tells.
    pub fn initial_shape(&self, pair: &Pair, shapes: &[&[usize]]) -> Result<Vec<usize>> {
        let size = |(axis, extent): (usize, &Extent)| match extent {
            _ if pair.axis == Some(axis) => Ok(0),
            Extent::Fixed(size) => Ok(*size),
            open => axis_named(&self.inputs, open)
                .and_then(|(input, axis)| shapes[input].get(axis).copied())
                .or(pair.axis.map(|_| 0))
                .ok_or_else(|| {
                    let port = &pair.port;
                    error!(
                        InvalidInput,
                        "no input tells the size of axis {axis} of {port}; set that state first"
                    )
                }),
        };
        let extents = pair.port.shape().into_iter().flatten();
        extents.enumerate().map(size).collect()
    }

    /// What a pair starts as, in its stored form: zeros of its [initial shape](Self::initial_shape).
    pub fn initial_value(&self, pair: &Pair, shapes: &[&[usize]]) -> Result<Tensor> {
        let shape = permuted(&self.initial_shape(pair, shapes)?, &pair.order);
        Ok(TensorMut::zeroed(pair.stored_dtype, shape)?.freeze())
    }
}

impl Pair {
    /// The operators that turn the model's form, with elements of `dtype`, into the stored one.
    pub fn storing(&self, dtype: DType) -> impl Iterator<Item = Op> {
        conversion(dtype, self.stored_dtype, self.order.clone())
    }

    /// The operators that do the reverse.
    pub fn restoring(&self, dtype: DType) -> impl Iterator<Item = Op> {
        conversion(self.stored_dtype, dtype, inverse_permutation(&self.order))
    }

    pub fn to_stored(&self, tensor: &Tensor) -> Result<Tensor> {
        apply(self.storing(self.model_dtype), tensor.clone())
    }

    pub fn restore(&self, stored: Tensor) -> Result<Tensor> {
        apply(self.restoring(self.model_dtype), stored)
    }
}

fn conversion(from: DType, to: DType, permutation: Vec<usize>) -> impl Iterator<Item = Op> {
    let cast = (from != to).then(|| ScalarOp::Cast(to).into());
    let transpose = (!permutation.is_sorted()).then_some(Op::Transpose(permutation));
    cast.into_iter().chain(transpose)
}

fn apply(mut ops: impl Iterator<Item = Op>, tensor: Tensor) -> Result<Tensor> {
    ops.try_fold(tensor, |tensor, op| {
        Ok(tachylite_ref::evaluate(&op, &[tensor], &Sizes::default())?.remove(0))
    })
}

/// An argument as the model sees it, whatever form it is stored in.
pub(crate) struct Restored<'a, Stored> {
    stored: &'a Stored,
    pair: Option<&'a Pair>,
    shape: Cow<'a, [usize]>,
}

impl<'a, Stored: Argument> Restored<'a, Stored> {
    pub fn all(arguments: &'a [Stored], pairing: Option<&'a Pairing>) -> Vec<Self> {
        let restored = |(position, stored): (usize, &'a Stored)| {
            let pair =
                pairing.and_then(|pairing| Some(&pairing.pairs[pairing.number_of(position)?]));
            let mut shape = Cow::Borrowed(stored.shape());
            if let Some(axis) = pair.and_then(|pair| pair.axis) {
                shape.to_mut()[..=axis].rotate_left(1);
            }
            Self {
                stored,
                pair,
                shape,
            }
        };
        arguments.iter().enumerate().map(restored).collect()
    }
}

impl<Stored: Argument> Argument for Restored<'_, Stored> {
    fn dtype(&self) -> DType {
        self.pair
            .map_or(self.stored.dtype(), |pair| pair.model_dtype)
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn contents(&self) -> Result<Tensor> {
        let stored = self.stored.contents()?;
        match self.pair {
            Some(pair) => pair.restore(stored),
            None => Ok(stored),
        }
    }
}
