//! The inputs and outputs of a language model, found by the names that exporters give them.

use std::sync::Arc;

use tachylite_ir::{Argument, DType, Result, Scalar, Tensor, bail, ensure};
use tachylite_passes::DecoderInput;
use tachylite_target::Data;

use super::step::with_batch;
use crate::arguments::{self, quoted};
use crate::execute::RuntimeTensor;
use crate::state::{Pair, Pairing};
use crate::{Extent, Model, Port, Session, Value};

/// An input that a decoder fills in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Filled {
    Tokens,
    Mask,
    Positions,
    /// Whether a merged decoder is to take its branch that reads the cache.
    HasCache,
    PastLength,
    /// The number of last positions that need logits, or of beams.
    One,
    /// The beam that each position comes from.
    Zero,
}

/// The names that Hugging Face's and onnxruntime's exporters use.
const FILLED: [(&str, Filled); 10] = [
    ("input_ids", Filled::Tokens),
    ("attention_mask", Filled::Mask),
    ("position_ids", Filled::Positions),
    ("cache_position", Filled::Positions),
    ("use_cache_branch", Filled::HasCache),
    ("num_logits_to_keep", Filled::One),
    ("logits_to_keep", Filled::One),
    ("past_sequence_length", Filled::PastLength),
    ("beam_width", Filled::One),
    ("cache_indirection", Filled::Zero),
];

enum Supply {
    Filled(Filled),
    /// The user's tensor, which keeps its copies on the targets.
    Given(RuntimeTensor),
}

/// How a session's model is called as a decoder.
pub(super) struct Interface {
    pub session: Session,
    pub pairing: Arc<Pairing>,
    /// For each input that is in no pair.
    supplies: Vec<Supply>,
    /// For each of the model's inputs.
    pub roles: Arc<[DecoderInput]>,
    /// The position of the logits among the model's outputs.
    pub logits: usize,
}

/// The tokens of one run of the model, and how many came before them.
#[derive(Clone, Copy)]
pub(super) struct Step<'a> {
    pub past: usize,
    pub tokens: &'a [u32],
}

impl Interface {
    pub fn new(session: &Session, given: Vec<(String, Value)>) -> Result<Self> {
        let model = session.model();
        let pairs = model.cache_pairs();
        ensure!(
            !pairs.is_empty(),
            Unsupported,
            "the model has no cache, such as an output \"present.0.key\" for an input \
             \"past_key_values.0.key\"; export it with one"
        );
        let mut pairing = session.pairing(pairs)?;

        let mut supplies = Vec::from_iter(pairing.inputs.iter().map(|_| None));
        for (name, value) in given {
            let position = arguments::position(&pairing.inputs, &name, "input")?;
            let port = std::slice::from_ref(&pairing.inputs[position]);
            let tensor = session.runtime_inputs_for(port, &[value])?.swap_remove(0);
            arguments::check(port, &[tensor.original()])?;
            let earlier = supplies[position].replace(Supply::Given(tensor));
            ensure!(
                earlier.is_none(),
                InvalidInput,
                "the input {name:?} is given twice"
            );
        }
        let supply = |(port, given): (&Port, Option<Supply>)| {
            let filled = FILLED.iter().find(|(name, _)| *name == port.name());
            match given.or(filled.map(|&(_, filled)| Supply::Filled(filled))) {
                Some(supply) => Ok(supply),
                None => bail!(
                    Unsupported,
                    "a decoder cannot fill in the input {port}; it knows {}",
                    quoted(FILLED.map(|(name, _)| name))
                ),
            }
        };
        let supplies = pairing.inputs.iter().zip(supplies).map(supply);
        let supplies = supplies.collect::<Result<Vec<_>>>()?;

        let mut roles = Vec::from_iter(supplies.iter().map(Supply::role));
        ensure!(
            roles.contains(&DecoderInput::Tokens) && !pairing.outputs.is_empty(),
            Unsupported,
            "a decoder needs the input \"input_ids\", and an output of logits"
        );
        for pair in &pairing.pairs {
            roles.insert(pair.input, role_of(pair));
        }
        let logits = pairing.outputs.iter().find(|port| port.name() == "logits");
        let logits = logits.unwrap_or(&pairing.outputs[0]).name();
        let logits = arguments::position(model.outputs(), logits, "output")?;
        pairing.last_row_of = Some(logits);
        Ok(Self {
            session: session.clone(),
            pairing: pairing.into(),
            supplies,
            roles: roles.into(),
            logits,
        })
    }

    /// Whether the two give their model the same inputs for the same tokens.
    pub fn is_like(&self, other: &Self) -> bool {
        let is_given = |supply: &Supply| matches!(supply, Supply::Given(_));
        std::ptr::eq(self, other)
            || Arc::ptr_eq(self.session.paging(), other.session.paging())
                && !self.supplies.iter().chain(&other.supplies).any(is_given)
    }

    /// The number of tokens that the model takes at once, if it declares that.
    pub fn fixed_length(&self) -> Option<usize> {
        let mut inputs = self.pairing.inputs.iter().zip(&self.supplies);
        let (port, _) = inputs.find(|(_, supply)| supply.role() == DecoderInput::Tokens)?;
        last_size(port)
    }

    pub fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        ensure!(
            !tokens.is_empty(),
            InvalidInput,
            "there are no tokens to feed"
        );
        if let Some(count) = last_size(&self.session.model().outputs()[self.logits])
            && let Some(token) = tokens.iter().find(|&&token| token as usize >= count)
        {
            bail!(
                InvalidInput,
                "there is no token {token} in a vocabulary of {count}"
            );
        }
        Ok(())
    }

    /// The inputs that are in no pair, and then any seed that the model takes.
    pub fn inputs(&self, step: Step<'_>) -> Result<Vec<RuntimeTensor>> {
        let inputs = self.pairing.inputs.iter().zip(&self.supplies);
        self.with_seed(inputs.map(|(port, supply)| supply.input(port, step)))
    }

    /// Those of the [inputs](Self::inputs) that a paged step still takes, with the tokens of all its
    /// sequences stacked.
    pub fn paged_inputs(&self, steps: &[Step<'_>]) -> Result<Vec<RuntimeTensor>> {
        let input = |(port, supply): (&Port, &Supply)| {
            if supply.role() != DecoderInput::Tokens {
                return supply.input(port, steps[0]);
            }
            let rows = steps.iter().map(|&step| Filled::Tokens.tensor(port, step));
            let rows = rows.collect::<Result<Vec<_>>>()?;
            let shape = with_batch(rows.len(), rows[0].shape());
            let bytes = Vec::from_iter(rows.iter().map(Tensor::as_bytes)).concat();
            let stacked = Tensor::from_bytes(rows[0].dtype(), shape, &bytes)?;
            Ok(RuntimeTensor::new(Data::Host(stacked)))
        };
        let inputs = self.pairing.inputs.iter().zip(&self.supplies);
        let kept = inputs.filter(|(_, supply)| supply.role().stays_a_parameter());
        self.with_seed(kept.map(input))
    }

    fn with_seed(
        &self,
        inputs: impl Iterator<Item = Result<RuntimeTensor>>,
    ) -> Result<Vec<RuntimeTensor>> {
        let seed = arguments::to_runtime(self.session.model(), &[], &[])?;
        inputs.chain(seed.into_iter().map(Ok)).collect()
    }

    /// All the model's arguments, as far as guards need them. `shape_of` gives the shape of the tensor of
    /// each pair, by number, or `None` for its initial one.
    pub fn arguments(
        &self,
        step: Step<'_>,
        shape_of: impl Fn(usize) -> Option<Vec<usize>>,
    ) -> Result<Vec<StepArgument>> {
        let inputs = self.inputs(step)?;
        let shapes = Vec::from_iter(inputs.iter().map(RuntimeTensor::shape));
        let known = |input: &RuntimeTensor| StepArgument::Input(input.original());
        let mut arguments = Vec::from_iter(inputs.iter().map(known));
        for (number, pair) in self.pairing.pairs.iter().enumerate() {
            let shape =
                shape_of(number).map_or_else(|| self.pairing.initial_shape(pair, &shapes), Ok);
            arguments.insert(pair.input, StepArgument::State(pair.model_dtype, shape?));
        }
        Ok(arguments)
    }
}

fn last_size(port: &Port) -> Option<usize> {
    match port.shape()?.last()? {
        Extent::Fixed(size) => Some(*size),
        _ => None,
    }
}

fn role_of(pair: &Pair) -> DecoderInput {
    let (output, dtype) = (pair.output, pair.stored_dtype);
    match pair.axis {
        Some(axis) => DecoderInput::Cache {
            output,
            axis,
            dtype,
        },
        None => DecoderInput::Recurrent { output },
    }
}

impl Supply {
    fn input(&self, port: &Port, step: Step<'_>) -> Result<RuntimeTensor> {
        Ok(match self {
            Self::Filled(filled) => RuntimeTensor::new(Data::Host(filled.tensor(port, step)?)),
            Self::Given(tensor) => tensor.clone(),
        })
    }

    fn role(&self) -> DecoderInput {
        match self {
            Self::Filled(Filled::Tokens) => DecoderInput::Tokens,
            Self::Filled(Filled::Mask) => DecoderInput::Mask,
            Self::Filled(Filled::Positions) => DecoderInput::Positions,
            Self::Filled(Filled::PastLength) => DecoderInput::PastLength,
            _ => DecoderInput::Other,
        }
    }
}

impl Filled {
    /// The input's elements along its last axis. They are repeated along any other whose size is fixed, as
    /// a multimodal rotary embedding has three positions for each token.
    fn tensor(self, port: &Port, Step { past, tokens }: Step<'_>) -> Result<Tensor> {
        let dtype = port.dtype().unwrap_or(DType::I64);
        let bytes = |number: usize| {
            let bits = Scalar::from_i64(dtype, number as i64).bits();
            bits.to_le_bytes().into_iter().take(dtype.bytes_for(1))
        };
        let total = past + tokens.len();
        let row = match self {
            Self::Tokens => tokens
                .iter()
                .flat_map(|&token| bytes(token as usize))
                .collect(),
            Self::Mask => Vec::from_iter(bytes(1)).repeat(total),
            Self::Positions => (past..total).flat_map(bytes).collect(),
            Self::HasCache => bytes((past > 0).into()).collect(),
            Self::PastLength => bytes(past).collect(),
            Self::One => bytes(1).collect(),
            Self::Zero => bytes(0).collect(),
        };
        let size = |extent: &Extent| match extent {
            Extent::Fixed(size) if self == Self::Positions => *size,
            _ => 1,
        };
        let mut shape = (port.shape()).map_or(vec![1, 1], |shape| shape.iter().map(size).collect());
        if let Some(last) = shape.last_mut() {
            *last = row.len() / dtype.bytes_for(1);
        }
        let rows = shape.iter().rev().skip(1).product::<usize>();
        ensure!(
            rows <= MOST_ROWS,
            Unsupported,
            "a decoder cannot fill in the input {port}"
        );
        Tensor::from_bytes(dtype, shape, &row.repeat(rows))
    }
}

/// More rows of positions than any model has.
const MOST_ROWS: usize = 16;

/// An argument of the model in one step. A state's elements stay where they are.
pub(super) enum StepArgument {
    Input(Data),
    State(DType, Vec<usize>),
}

impl Argument for StepArgument {
    fn dtype(&self) -> DType {
        match self {
            Self::Input(data) => data.dtype(),
            Self::State(dtype, _) => *dtype,
        }
    }

    fn shape(&self) -> &[usize] {
        match self {
            Self::Input(data) => data.shape(),
            Self::State(_, shape) => shape,
        }
    }

    fn contents(&self) -> Result<Tensor> {
        match self {
            Self::Input(data) => data.contents(),
            Self::State(..) => bail!(Unsupported, "a shape depends on the elements of a state"),
        }
    }
}

impl Model {
    /// The (output, input) pairs of names that make up a decoder's KV cache, found by the names
    /// that exporters give them: `present.0.key` and `past_key_values.0.key`, or `present_0` and
    /// `past_0`. The keys and values of an encoder do not change, and are left out.
    ///
    /// ```
    /// let model = tachylite::Model::load("examples/digits.onnx")?;
    /// assert_eq!(model.cache_pairs(), [("present_0", "past_0")]);
    /// # Ok::<(), tachylite::Error>(())
    /// ```
    pub fn cache_pairs(&self) -> Vec<(&str, &str)> {
        let pair = |output: &'_ Port| {
            let rest = output.name().strip_prefix("present")?;
            let is_past = |input: &&Port| {
                let mut prefixes = ["past", "past_key_values"].into_iter();
                prefixes.any(|prefix| input.name().strip_prefix(prefix) == Some(rest))
            };
            let is_encoders = rest.contains("encoder") || rest.contains("cross");
            self.inputs().iter().find(is_past).filter(|_| !is_encoders)
        };
        let pairs = self.outputs().iter();
        pairs
            .filter_map(|output| Some((output.name(), pair(output)?.name())))
            .collect()
    }
}
