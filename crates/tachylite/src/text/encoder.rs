//! The encoder of an encoder-decoder model, and cross-attention's keys and values.
//!
//! Those are computed once for a prompt. genai's encoder gives them. In optimum's exports the decoder
//! does, in its form without a cache, which is a branch of a merged decoder or a file of its own.

use std::collections::BTreeMap;
use std::path::Path;

use tachylite_ir::{DType, Op, Result, ScalarOp, Sizes, Tensor, TensorMut, bail, ensure};

use super::folder::Files;
use crate::{Cancellation, Decoder, Extent, Port, Session, Value};

/// Tensors under the names of the inputs that take them.
type Inputs = BTreeMap<String, Tensor>;

const HAS_CACHE: &str = "use_cache_branch";

#[derive(Clone)]
pub(super) struct Encoder {
    session: Session,
    first_decoder: Option<Session>,
}

impl Encoder {
    /// `None` for a model that is a decoder alone.
    pub fn open(
        files: &Files,
        decoder: &Session,
        open: impl Fn(&Path) -> Result<Session>,
    ) -> Result<Option<Self>> {
        let Some(encoder) = &files.encoder else {
            let is_encoded = |port: &Port| port.name().contains("encoder");
            ensure!(
                !decoder.inputs().iter().any(is_encoded),
                InvalidModel,
                "{:?} is the decoder of an encoder-decoder, but has no encoder_model.onnx beside it",
                files.decoder
            );
            return Ok(None);
        };
        Ok(Some(Self {
            session: open(encoder)?,
            first_decoder: files.first_decoder.as_deref().map(open).transpose()?,
        }))
    }

    pub fn sessions(&self) -> impl Iterator<Item = &Session> {
        [&self.session].into_iter().chain(&self.first_decoder)
    }

    pub fn text_inputs(&self, tokens: &[u32]) -> Result<Inputs> {
        ensure!(
            takes(&self.session, "input_ids"),
            InvalidInput,
            "the model takes the features of speech, not text"
        );
        ensure!(!tokens.is_empty(), InvalidInput, "the prompt has no tokens");
        let shape = [1, tokens.len()];
        let mask = Tensor::new(shape, vec![1_i64; tokens.len()])?;
        Ok(Inputs::from([
            ("input_ids".to_owned(), Tensor::new(shape, tokens)?),
            ("attention_mask".to_owned(), mask.clone()),
            ("encoder_attention_mask".to_owned(), mask),
        ]))
    }

    pub fn speech_inputs(&self, features: &Tensor) -> Result<Inputs> {
        let port = match self.session.model().inputs() {
            [port] if port.name() != "input_ids" => port,
            _ => bail!(InvalidInput, "the model takes text, not speech"),
        };
        let (dtype, shape) = (features.dtype(), features.shape());
        match (dtype.is_float(), shape) {
            (true, &([bins, frames] | [1, bins, frames])) => {
                Ok([(port.name().to_owned(), features.reshape([1, bins, frames])?)].into())
            }
            _ => bail!(
                InvalidInput,
                "the features of speech are floats [bins, frames], not {dtype}{shape:?}"
            ),
        }
    }

    /// Encodes a prompt, and gives an empty decoder that attends to it.
    pub fn run(
        &self,
        mut known: Inputs,
        start_token: u32,
        decoder: &Session,
        cancellation: &Cancellation,
    ) -> Result<Decoder> {
        let encoded = run(&self.session, &known, cancellation)?;
        known.retain(|name, _| name.starts_with("encoder_"));
        let is_hidden = |(name, _): &&(String, Tensor)| name.contains("hidden_state");
        if let Some((_, states)) = encoded.iter().find(is_hidden) {
            known.insert("encoder_hidden_states".to_owned(), states.clone());
        }
        known.extend(cross_attention(encoded));

        let ports = decoder.model().inputs();
        let is_missing =
            |port: &Port| is_cross_cache(port.name()) && !known.contains_key(port.name());
        if ports.iter().any(is_missing) {
            let first = self.first_decoder.as_ref().unwrap_or(decoder);
            let mut inputs = first_step(first, start_token)?;
            inputs.extend(known.clone());
            known.extend(cross_attention(run(first, &inputs, cancellation)?));
        }
        known.insert(HAS_CACHE.to_owned(), Tensor::vector([true]));
        let given = ports.iter().filter(|port| known.contains_key(port.name()));
        let given = given.map(|port| Ok((port.name(), value_for(port, &known)?)));
        Decoder::with_inputs(decoder, given.collect::<Result<Vec<_>>>()?)
    }
}

fn takes(session: &Session, input: &str) -> bool {
    (session.model().inputs().iter()).any(|port| port.name() == input)
}

fn is_cross_cache(name: &str) -> bool {
    name.starts_with("past") && (name.contains("encoder") || name.contains("cross"))
}

/// The outputs that are cross-attention's keys and values, under both names that their inputs may have.
fn cross_attention(outputs: Vec<(String, Tensor)>) -> impl Iterator<Item = (String, Tensor)> {
    let renamed = |(name, tensor): (String, Tensor)| {
        ["past", "past_key_values"].map(|past| (name.replacen("present", past, 1), tensor.clone()))
    };
    (outputs.into_iter().flat_map(renamed)).filter(|(name, _)| is_cross_cache(name))
}

/// A decoder's own inputs for its first token, with empty caches.
fn first_step(decoder: &Session, start_token: u32) -> Result<Inputs> {
    let mut inputs = Inputs::from([
        ("input_ids".to_owned(), Tensor::new([1, 1], [start_token])?),
        ("cache_position".to_owned(), Tensor::vector([0_i64])),
        (HAS_CACHE.to_owned(), Tensor::vector([false])),
    ]);
    let ports = decoder.model().inputs().iter();
    for port in ports.filter(|port| port.name().starts_with("past")) {
        let size = |(axis, extent): (usize, &Extent)| match extent {
            Extent::Fixed(size) => *size,
            _ => usize::from(axis == 0),
        };
        let shape = Vec::from_iter(port.shape().into_iter().flatten().enumerate().map(size));
        let empty = TensorMut::zeroed(port.dtype().unwrap_or(DType::F32), shape)?;
        inputs.insert(port.name().to_owned(), empty.freeze());
    }
    Ok(inputs)
}

fn run(
    session: &Session,
    inputs: &Inputs,
    cancellation: &Cancellation,
) -> Result<Vec<(String, Tensor)>> {
    let values = (session.model().inputs().iter()).map(|port| value_for(port, inputs));
    let outputs = session.run_cancellable(&values.collect::<Result<Vec<_>>>()?, cancellation)?;
    Ok(outputs
        .names()
        .map(str::to_owned)
        .zip(outputs.to_tensors()?)
        .collect())
}

/// The tensor of the port's name, in the port's type.
fn value_for(port: &Port, inputs: &Inputs) -> Result<Value> {
    let Some(tensor) = inputs.get(port.name()) else {
        bail!(
            Unsupported,
            "text generation cannot fill in the input {port}"
        );
    };
    let Some(dtype) = port.dtype().filter(|&dtype| dtype != tensor.dtype()) else {
        return Ok(tensor.into());
    };
    let (cast, operands) = (
        Op::from(ScalarOp::Cast(dtype)),
        std::slice::from_ref(tensor),
    );
    Ok(tachylite_ref::evaluate(&cast, operands, &Sizes::default())?
        .remove(0)
        .into())
}
