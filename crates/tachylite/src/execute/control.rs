//! The instructions that run on the host, because what they do depends on data.

use tachylite_ir::{
    Dim, Module, Op, Result, Scalar, Sizes, Symbol, Tensor, TensorType, bail, error,
};
use tachylite_target::{Data, Destination};

use super::{Block, Context, RuntimeTensor};

pub(super) enum Control {
    If {
        then_block: Block,
        else_block: Block,
    },
    Loop {
        body: Block,
    },
    Select {
        candidates: Vec<Candidate>,
    },
    Compress {
        length: Symbol,
    },
}

pub(super) struct Candidate {
    parameters: Vec<TensorType>,
    block: Block,
}

impl Candidate {
    fn takes(&self, inputs: &[RuntimeTensor], sizes: &Sizes) -> bool {
        let fits = |(ty, input): (&TensorType, &RuntimeTensor)| {
            ty.shape
                .evaluate(sizes)
                .is_ok_and(|shape| shape == input.shape())
        };
        self.parameters.iter().zip(inputs).all(fits)
    }
}

impl Control {
    /// The step for an operator whose nested modules have been compiled, in order, to `blocks`.
    pub fn new(op: &Op, mut blocks: Vec<Block>) -> Result<Self> {
        let mut next = || blocks.remove(0);
        Ok(match op {
            Op::If { .. } => Self::If {
                then_block: next(),
                else_block: next(),
            },
            Op::Loop { .. } => Self::Loop { body: next() },
            Op::SelectModule { modules, .. } => {
                let candidate = |module: &Module| Candidate {
                    parameters: module.parameter_types().map(|(_, ty)| ty.clone()).collect(),
                    block: next(),
                };
                let candidates = modules.iter().map(AsRef::as_ref).map(candidate).collect();
                Self::Select { candidates }
            }
            Op::Compress { length } => Self::Compress {
                length: (length.as_symbol())
                    .ok_or_else(|| error!(InvalidModel, "compress: {length} is not a symbol"))?,
            },
            other => bail!(Internal, "{} was not placed", other.name()),
        })
    }

    /// The symbol that takes its size from the first axis of the result, if one does.
    pub fn defines(&self) -> Option<Symbol> {
        match self {
            Self::Compress { length } => Some(*length),
            _ => None,
        }
    }

    pub fn run(
        &self,
        mut inputs: Vec<RuntimeTensor>,
        sizes: &Sizes,
        destinations: &[Destination],
        context: &Context<'_>,
    ) -> Result<Vec<RuntimeTensor>> {
        match self {
            Self::If {
                then_block,
                else_block,
            } => match integer(inputs.remove(0), context)? {
                0 => else_block.run(inputs, sizes, destinations, context),
                _ => then_block.run(inputs, sizes, destinations, context),
            },
            Self::Loop { body } => repeat(body, inputs, sizes, context),
            Self::Select { candidates } => {
                let mut fitting = candidates
                    .iter()
                    .filter(|candidate| candidate.takes(&inputs, sizes));
                let Some(chosen) = fitting.next() else {
                    let types: Vec<_> = inputs.iter().map(|input| input.ty().to_string()).collect();
                    bail!(
                        InvalidInput,
                        "select_module: no module takes ({})",
                        types.join(", ")
                    );
                };
                chosen.block.run(inputs, sizes, destinations, context)
            }
            Self::Compress { .. } => compress(&inputs, context),
        }
    }
}

/// The one element of a condition or a count.
fn integer(value: RuntimeTensor, context: &Context<'_>) -> Result<i64> {
    let tensor = value.into_tensor(context.counters)?;
    Ok(Scalar::elements_of(&tensor)
        .next()
        .map_or(0, Scalar::to_i64))
}

fn repeat(
    body: &Block,
    mut inputs: Vec<RuntimeTensor>,
    sizes: &Sizes,
    context: &Context<'_>,
) -> Result<Vec<RuntimeTensor>> {
    let limit = integer(inputs.remove(0), context)?;
    let mut proceeds = integer(inputs.remove(0), context)? != 0;
    let invariant = inputs.split_off(body.output_count() - 1);
    let mut carried = inputs;
    let mut destinations = vec![Destination::Resident; body.output_count()];
    destinations[0] = Destination::Host;
    let mut trip = 0;
    while proceeds && trip < limit {
        let number = RuntimeTensor::new(Data::Host(Tensor::scalar(trip)));
        let inputs = [number]
            .into_iter()
            .chain(carried)
            .chain(invariant.iter().cloned());
        carried = body.run(inputs.collect(), sizes, &destinations, context)?;
        proceeds = integer(carried.remove(0), context)? != 0;
        trip += 1;
    }
    Ok(carried)
}

fn compress(inputs: &[RuntimeTensor], context: &Context<'_>) -> Result<Vec<RuntimeTensor>> {
    let (data, keep) = (
        inputs[0].tensor(context.counters)?,
        inputs[1].tensor(context.counters)?,
    );
    let length = Dim::from(
        keep.as_slice::<bool>()?
            .iter()
            .filter(|&&kept| kept)
            .count(),
    );
    let results =
        tachylite_ref::evaluate(&Op::Compress { length }, &[data, keep], &Sizes::default())?;
    Ok(results
        .into_iter()
        .map(|result| RuntimeTensor::new(Data::Host(result)))
        .collect())
}
