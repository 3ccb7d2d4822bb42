//! State that is carried from one run to the next: a KV cache, or a recurrent state.

mod pairing;
mod rewrite;

use std::fmt;
use std::sync::Arc;

use tachylite_ir::{Argument, Result, Tensor, bail, ensure, error, inverse_permutation, permuted};
use tachylite_target::Data;

pub(crate) use self::pairing::{Pair, Pairing, Restored};
pub(crate) use self::rewrite::{StateRewrite, with_last_row};
use crate::execute::{Counters, RuntimeTensor};
use crate::{Port, arguments};

/// Outputs of a model that are inputs of its next run, such as a language model's KV cache.
///
/// [`Session::new_state`](crate::Session::new_state) makes one, and
/// [`run_with_state`](crate::Session::run_with_state) advances it. Its tensors stay on their
/// targets, and one that the model extends by concatenation grows in place. A run that fails leaves
/// it as it was. Threads that share a session each have a state of their own.
///
/// ```
/// use tachylite::{Session, Tensor};
///
/// // This model's KV cache holds the tokens themselves.
/// let session = Session::load("examples/digits.onnx")?;
/// let mut state = session.new_state([("present_0", "past_0")])?;
/// for tokens in [[1_i64, 2], [3, 4]] {
///     session.run_with_state(&mut state, [("input_ids", Tensor::new([1, 2], tokens)?)])?;
/// }
/// state.truncate(3)?;
/// assert_eq!(state.get("past_0")?, Some(Tensor::new([1, 3], [1.0_f32, 2.0, 3.0])?));
/// # Ok::<(), tachylite::Error>(())
/// ```
pub struct State {
    pub(crate) pairing: Arc<Pairing>,
    /// Its session's inputs, whose address identifies that session.
    pub(crate) owner: Arc<[Port]>,
    /// For each pair.
    slots: Vec<Slot>,
}

#[derive(Clone, Default)]
struct Slot {
    /// The tensor in its stored form. No other slot shares its memory.
    data: Option<Data>,
    /// If not, the data is kept only for its memory.
    is_current: bool,
}

impl Slot {
    fn holding(data: Data) -> Self {
        Self {
            data: Some(data),
            is_current: true,
        }
    }

    fn current(&self) -> Option<&Data> {
        self.data.as_ref().filter(|_| self.is_current)
    }
}

impl State {
    pub(crate) fn new(pairing: Arc<Pairing>, owner: Arc<[Port]>) -> Self {
        Self {
            slots: pairing.pairs.iter().map(|_| Slot::default()).collect(),
            pairing,
            owner,
        }
    }

    /// Empties the state, but keeps the memory of the tensors that grow.
    pub fn reset(&mut self) {
        for slot in &mut self.slots {
            slot.is_current = false;
        }
    }

    /// Keeps only the first `length` positions of every tensor. Nothing is copied on a target. If some
    /// tensor has no growing axis, this fails and changes nothing.
    pub fn truncate(&mut self, length: usize) -> Result<()> {
        let truncated = |(pair, slot): (&Pair, &Slot)| {
            let port = &pair.port;
            ensure!(
                pair.axis.is_some(),
                InvalidInput,
                "{port} has no positions to forget"
            );
            let data = slot.current().filter(|data| data.shape()[0] > length);
            data.map(|data| first_rows(data, length)).transpose()
        };
        let cuts = self.pairing.pairs.iter().zip(&self.slots).map(truncated);
        let cuts = cuts.collect::<Result<Vec<_>>>()?;
        for (slot, cut) in self.slots.iter_mut().zip(cuts) {
            slot.data = cut.or(slot.data.take());
        }
        Ok(())
    }

    /// A copy of what the next run will get for an input, in the model's own type and layout. It is
    /// `None` until the state has been run or set.
    pub fn get(&self, input: &str) -> Result<Option<Tensor>> {
        let number = self.number_of(input)?;
        let restore = |data: &Data| self.pairing.pairs[number].restore(data.contents()?);
        self.slots[number].current().map(restore).transpose()
    }

    /// Replaces what the next run will get for an input.
    pub fn set(&mut self, input: &str, tensor: &Tensor) -> Result<()> {
        let number = self.number_of(input)?;
        let pair = &self.pairing.pairs[number];
        arguments::check(
            std::slice::from_ref(&pair.port),
            std::slice::from_ref(tensor),
        )?;
        self.slots[number] = Slot::holding(Data::Host(pair.to_stored(tensor)?));
        Ok(())
    }

    /// The names of the model's inputs that the state supplies.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.pairing.pairs.iter().map(|pair| pair.port.name())
    }

    /// A state with these tensors in their stored form, one for each pair.
    pub(crate) fn holding(self, tensors: impl IntoIterator<Item = Tensor>) -> Self {
        let slots = tensors.into_iter().map(Data::Host).map(Slot::holding);
        Self {
            slots: slots.collect(),
            ..self
        }
    }

    /// A state in the same memory, to go back to. Only one of the two may be advanced.
    pub(crate) fn checkpoint(&self) -> Self {
        Self {
            pairing: self.pairing.clone(),
            owner: self.owner.clone(),
            slots: self.slots.clone(),
        }
    }

    /// A state with the same contents, and its own copy of what grows in place.
    pub(crate) fn fork(&self) -> Result<Self> {
        let mut fork = self.checkpoint();
        for (pair, slot) in self.pairing.pairs.iter().zip(&mut fork.slots) {
            if pair.axis.is_some() {
                let copy = slot.current().map(Data::contents).transpose()?;
                *slot = copy.map(Data::Host).map(Slot::holding).unwrap_or_default();
            }
        }
        Ok(fork)
    }

    /// The shape that a pair's tensor has in the model, unless the state is empty.
    pub(crate) fn shape(&self, number: usize) -> Option<Vec<usize>> {
        let order = inverse_permutation(&self.pairing.pairs[number].order);
        Some(permuted(self.slots[number].current()?.shape(), &order))
    }

    fn number_of(&self, input: &str) -> Result<usize> {
        self.names().position(|name| name == input).ok_or_else(|| {
            let known = arguments::quoted(self.names());
            error!(
                InvalidInput,
                "the state has no input {input:?}; it has {known}"
            )
        })
    }

    /// Inserts the state's tensors at their positions among the other arguments.
    pub(crate) fn insert_into(
        &self,
        mut arguments: Vec<RuntimeTensor>,
    ) -> Result<Vec<RuntimeTensor>> {
        let shapes = Vec::from_iter(arguments.iter().map(RuntimeTensor::shape));
        let data = |(pair, slot): (&Pair, &Slot)| {
            if let Some(data) = slot.current() {
                return Ok(data.clone());
            }
            let start = self.pairing.initial_value(pair, &shapes)?;
            Ok(match &slot.data {
                Some(Data::Device(spare))
                    if pair.axis.is_some()
                        && let Some(empty) = spare.resized(start.shape()) =>
                {
                    Data::Device(empty)
                }
                _ => Data::Host(start),
            })
        };
        let pairs = &self.pairing.pairs;
        let data = pairs.iter().zip(&self.slots).map(data);
        for (pair, data) in pairs.iter().zip(data.collect::<Result<Vec<_>>>()?) {
            arguments.insert(pair.input, RuntimeTensor::borrowed(data));
        }
        Ok(arguments)
    }

    /// Stores the paired results of a run, once `deliver` has accepted the others.
    pub(crate) fn advance<Delivered>(
        &mut self,
        results: Vec<RuntimeTensor>,
        counters: &Counters,
        deliver: impl FnOnce(Vec<RuntimeTensor>) -> Result<Delivered>,
    ) -> Result<Delivered> {
        let mut results = Vec::from_iter(results.into_iter().map(Some));
        let paired = self
            .pairing
            .pairs
            .iter()
            .map(|pair| results[pair.output].take());
        let paired = Vec::from_iter(paired);
        let delivered = deliver(results.into_iter().flatten().collect())?;
        let next = |(result, slot): (Option<RuntimeTensor>, &Slot)| {
            let Some(result) = result else {
                bail!(Internal, "an output is paired twice");
            };
            let data = result.original();
            let is_unchanged = matches!(
                (&data, &slot.data),
                (Data::Device(new), Some(Data::Device(old))) if new.aliases(old)
            );
            // A model may give an input, or one value twice. Memory that grows cannot be shared.
            Ok(Slot::holding(match is_unchanged || result.is_exclusive() {
                true => data,
                false => Data::Host(result.into_tensor(counters)?),
            }))
        };
        self.slots = paired
            .into_iter()
            .zip(&self.slots)
            .map(next)
            .collect::<Result<_>>()?;
        Ok(delivered)
    }
}

pub(crate) fn first_rows(data: &Data, length: usize) -> Result<Data> {
    let shape = [&[length], &data.shape()[1..]].concat();
    if let Data::Device(buffer) = data
        && let Some(shorter) = buffer.resized(&shape)
    {
        return Ok(Data::Device(shorter));
    }
    let (dtype, tensor) = (data.dtype(), data.contents()?);
    let bytes = &tensor.as_bytes()[..dtype.bytes_for(shape.iter().product())];
    Tensor::from_bytes(dtype, shape, bytes).map(Data::Host)
}

impl fmt::Debug for State {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("State"))
            .field("inputs", &Vec::from_iter(self.names()))
            .finish_non_exhaustive()
    }
}
