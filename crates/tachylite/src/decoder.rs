//! Autoregressive decoding over a KV cache: prefill for a prompt, then a decode step for each token.

use half::f16;
use half::slice::HalfFloatSliceExt;
use tachylite_ir::{DType, Op, Result, ScalarOp, Sizes, Tensor, bail, ensure};

use crate::arguments::quoted;
use crate::{Extent, KernelProfile, Model, Port, Session, State, Value};

/// What a decoder's input is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum InputKind {
    Tokens,
    Mask,
    Positions,
    /// Whether a merged decoder is to take its branch that reads the cache.
    HasCache,
    /// How many of the last positions need logits.
    LogitsKept,
}

/// The names that Hugging Face's and onnxruntime's exporters use.
const INPUT_KINDS: [(&str, InputKind); 7] = [
    ("input_ids", InputKind::Tokens),
    ("attention_mask", InputKind::Mask),
    ("position_ids", InputKind::Positions),
    ("cache_position", InputKind::Positions),
    ("use_cache_branch", InputKind::HasCache),
    ("num_logits_to_keep", InputKind::LogitsKept),
    ("logits_to_keep", InputKind::LogitsKept),
];

/// One sequence of a language model: it takes tokens, and scores those that may come next.
///
/// It keeps the model's [KV cache](crate::Model::cache_pairs) as a [`State`], and fills in the mask
/// and the positions. For batches, or models with other inputs, use a `State` directly.
///
/// ```
/// use tachylite::{Decoder, Session};
///
/// // This model has ten tokens, and predicts the last digit of the sum of those so far.
/// let session = Session::load("examples/digits.onnx")?;
/// let mut decoder = Decoder::new(&session)?;
/// let mut tokens = vec![1, 2];
/// for _ in 0..4 {
///     let logits = decoder.feed(&tokens[decoder.position()..])?;
///     let best = (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b]));
///     tokens.extend(best.map(|token| token as u32));
/// }
/// assert_eq!(tokens, [1, 2, 3, 6, 2, 4]);
/// # Ok::<(), tachylite::Error>(())
/// ```
#[derive(Debug)]
pub struct Decoder {
    session: Session,
    state: State,
    /// For each input that is not in the state.
    input_kinds: Vec<InputKind>,
    /// The position of the logits among the outputs that are not in the state.
    logits: usize,
    position: usize,
}

impl Decoder {
    /// Starts an empty sequence. Fails if the model has no KV cache, or has an input that a decoder
    /// cannot fill in.
    pub fn new(session: &Session) -> Result<Self> {
        let pairs = session.model().cache_pairs();
        ensure!(
            !pairs.is_empty(),
            Unsupported,
            "the model has no cache, such as an output \"present.0.key\" for an input \
             \"past_key_values.0.key\"; export it with one"
        );
        let mut pairing = session.pairing(pairs)?;
        let kind = |port: &Port| match INPUT_KINDS.iter().find(|(name, _)| *name == port.name()) {
            Some(&(_, kind)) => Ok(kind),
            None => bail!(
                Unsupported,
                "a decoder cannot fill in the input {port}; it knows {}",
                quoted(INPUT_KINDS.map(|(name, _)| name))
            ),
        };
        let (inputs, outputs) = (&pairing.inputs, &pairing.outputs);
        let input_kinds = inputs.iter().map(kind).collect::<Result<Vec<_>>>()?;
        ensure!(
            input_kinds.contains(&InputKind::Tokens) && !outputs.is_empty(),
            Unsupported,
            "a decoder needs the input \"input_ids\", and an output of logits"
        );
        let logits = outputs.iter().position(|port| port.name() == "logits");
        let logits = logits.unwrap_or(0);
        let mut all_outputs = session.model().outputs().iter();
        pairing.last_row_of = all_outputs.position(|port| *port == outputs[logits]);
        Ok(Self {
            session: session.clone(),
            input_kinds,
            logits,
            state: session.state_of(pairing),
            position: 0,
        })
    }

    /// The number of tokens in the sequence.
    pub fn position(&self) -> usize {
        self.position
    }

    /// Adds tokens to the sequence, and returns the logits of the next one. Feed a whole prompt for
    /// prefill, and then one token for each decode step.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        let inputs = self.inputs(tokens)?;
        let outputs = self.session.advance(&mut self.state, &inputs)?;
        self.position += tokens.len();
        last_row(&outputs[self.logits].to_tensor()?)
    }

    /// Times each kernel that [`feed`](Self::feed) would run. The sequence stays as it is.
    pub fn profile(&mut self, tokens: &[u32]) -> Result<Vec<KernelProfile>> {
        let inputs = self.inputs(tokens)?;
        self.session.profile_with_state(&mut self.state, &inputs)
    }

    /// Keeps only the first `length` tokens. A model with a recurrent state can be truncated only
    /// to 0.
    pub fn truncate(&mut self, length: usize) -> Result<()> {
        match length {
            0 => self.state.reset(),
            _ if length >= self.position => return Ok(()),
            _ => self.state.truncate(length)?,
        }
        self.position = length;
        Ok(())
    }

    fn inputs(&self, tokens: &[u32]) -> Result<Vec<Value>> {
        ensure!(
            !tokens.is_empty(),
            InvalidInput,
            "there are no tokens to feed"
        );
        let pairing = &self.state.pairing;
        if let Some([.., Extent::Fixed(count)]) = pairing.outputs[self.logits].shape()
            && let Some(token) = tokens.iter().find(|&&token| token as usize >= *count)
        {
            bail!(
                InvalidInput,
                "there is no token {token} in a vocabulary of {count}"
            );
        }
        let (past, total) = (self.position, self.position + tokens.len());
        let input = |(port, kind): (&Port, &InputKind)| {
            let elements = match kind {
                InputKind::Tokens => tokens.iter().copied().map(i64::from).collect(),
                InputKind::Mask => vec![1; total],
                InputKind::Positions => Vec::from_iter(past as i64..total as i64),
                InputKind::HasCache => vec![i64::from(past > 0)],
                InputKind::LogitsKept => vec![1],
            };
            let mut shape = vec![1; port.shape().map_or(2, <[_]>::len)];
            if let Some(last) = shape.last_mut() {
                *last = elements.len();
            }
            cast(
                Tensor::new(shape, elements)?,
                port.dtype().unwrap_or(DType::I64),
            )
            .map(Value::from)
        };
        pairing
            .inputs
            .iter()
            .zip(&self.input_kinds)
            .map(input)
            .collect()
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

fn cast(tensor: Tensor, dtype: DType) -> Result<Tensor> {
    if tensor.dtype() == dtype {
        return Ok(tensor);
    }
    let op = Op::from(ScalarOp::Cast(dtype));
    Ok(tachylite_ref::evaluate(&op, &[tensor], &Sizes::default())?.remove(0))
}

fn last_row(logits: &Tensor) -> Result<Vec<f32>> {
    let width = logits
        .shape()
        .last()
        .map_or(1, |&width| width.min(logits.len()));
    let start = logits.len() - width;
    Ok(match logits.dtype() {
        DType::F32 => logits.as_slice()?[start..].to_vec(),
        DType::F16 => logits.as_slice::<f16>()?[start..].to_f32_vec(),
        _ => cast(logits.clone(), DType::F32)?.as_slice()?[start..].to_vec(),
    })
}
