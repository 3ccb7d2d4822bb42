//! Feeding the `encoder`, `init_decoder` and `decoder` subgraphs by onnxruntime's conventions.
//!
//! A decoder's inputs are known by name, but for its **memory**, which goes by position: the encoder's
//! hidden states if it takes them, the KV cache, and the keys and values of cross-attention.

use std::ops::Range;

use tachylite_frontend::Value;
use tachylite_ir::{DType, Dim, Reduction, Result, bail, ensure};

use super::require_shape;
use crate::import::Node;
use crate::model::{BodyId, Extent, Port};
use crate::operators::loops::items;

/// The position of Whisper's prompt among the node's inputs.
const DECODER_PROMPT: usize = 10;

const HIDDEN_STATES: &str = "encoder_hidden_states";

/// The inputs of a decoder that are not its memory.
const NAMED_INPUTS: [&str; 8] = [
    "input_ids",
    "position_ids",
    "attention_mask",
    "encoder_input_ids",
    "encoder_attention_mask",
    "past_sequence_length",
    "beam_width",
    "cache_indirection",
];

/// The values of the attribute `model_type`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Architecture {
    Gpt = 0,
    T5 = 1,
    Whisper = 2,
}

/// The logits of each row's next token, and the decoder's memory for the step after.
pub type Step<'a> = (Value<'a>, Vec<Value<'a>>);

pub struct Subgraphs<'a> {
    node: Node<'a>,
    pub architecture: Architecture,
    decoder: BodyId,
    memory_ports: Vec<&'a Port>,
    /// The place of the KV cache in the memory.
    cache: Range<usize>,
    prompt: Value<'a>,
    /// For each of the node's `input_ids`, whether it is not padding.
    mask: Option<Value<'a>>,
}

impl<'a> Subgraphs<'a> {
    pub fn new(node: Node<'a>, default: Architecture, mask: Option<Value<'a>>) -> Result<Self> {
        let architecture = match node.int("model_type", default as i64) {
            0 => Architecture::Gpt,
            1 => Architecture::T5,
            2 => Architecture::Whisper,
            other => bail!(InvalidModel, "model_type is {other}, not 0, 1 or 2"),
        };
        let decoder = node.required("decoder", Node::optional_graph)?;
        let ports = node.body(decoder).declared_inputs.iter();
        let memory_ports =
            Vec::from_iter(ports.filter(|port| !NAMED_INPUTS.contains(&&*port.name)));
        let first = usize::from(
            memory_ports
                .first()
                .is_some_and(|port| port.name == HIDDEN_STATES),
        );
        let cache = match architecture {
            Architecture::Gpt => 0..memory_ports.len(),
            _ => first..first + (memory_ports.len() - first) / 2,
        };
        require!(!cache.is_empty(), "the decoder takes no KV cache");

        let input = node.input(0);
        let (rank, batch) = (
            2 + usize::from(architecture == Architecture::Whisper),
            input.dim(0),
        );
        require!(
            input.rank() == rank,
            "input_ids is {input}, but needs {rank} axes"
        );
        let prompt = match (architecture, node.optional(DECODER_PROMPT)) {
            (Architecture::Gpt, _) => input,
            (Architecture::Whisper, Some(given)) => {
                require_shape(given, "decoder_input_ids", &[batch, given.dim(1)])?
            }
            _ => {
                let start = node.int("decoder_start_token_id", -1);
                require!(start >= 0, "decoder_start_token_id is missing");
                (node.tracer.size(DType::I32, &start.into())).broadcast_to(&[batch, Dim::ONE])
            }
        };
        require!(
            prompt.dtype() == DType::I32,
            "the prompt is {prompt}, not i32"
        );
        for given in [input, prompt] {
            ensure!(
                given.count() != 0,
                InvalidInput,
                "the input {given} is empty"
            );
        }
        let mask = mask.filter(|_| architecture != Architecture::Whisper);
        let mask = mask.map(|mask| require_shape(mask, "attention_mask", &input.shape()));
        Ok(Self {
            node,
            architecture,
            decoder,
            memory_ports,
            cache,
            prompt,
            mask: mask.transpose()?,
        })
    }

    /// The tokens that every sequence starts with, as `i32[batch, length]`.
    pub fn prompt(&self) -> Value<'a> {
        self.prompt
    }

    /// Runs the prompt once for each member of the batch, and gives every beam a copy of the results.
    pub fn prefill(&self, beams: usize) -> Result<Step<'a>> {
        let (logits, mut memory) = match self.architecture {
            Architecture::Gpt => {
                let first = self.node.optional_graph("init_decoder");
                let empty = self.memory_ports.iter().map(|port| self.empty_past(port));
                let empty = empty.collect::<Result<_>>()?;
                self.run(first.unwrap_or(self.decoder), 1, self.prompt, empty)?
            }
            _ => self.encode()?,
        };
        for part in &mut memory {
            *part = part.repeat_interleave(self.row_axis(), beams);
        }
        self.for_next_stage(logits.repeat_interleave(0, beams), memory, beams)
    }

    /// Runs the last tokens of the sequences. Each row goes on from the KV cache of its parent.
    pub fn decode(
        &self,
        beams: usize,
        sequences: Value<'a>,
        parents: Value<'a>,
        mut memory: Vec<Value<'a>>,
    ) -> Result<Step<'a>> {
        // Reordered here, and not at the end of the last step, the rows are copied straight into the
        // decoder's concatenation.
        for past in memory[self.cache.clone()].iter_mut().filter(|_| beams > 1) {
            *past = past.gather(self.row_axis(), parents);
        }
        let (logits, memory) = self.run(self.decoder, beams, sequences, memory)?;
        self.for_next_stage(logits, memory, beams)
    }

    /// GPT-2 stacks its keys and values along a first axis.
    fn row_axis(&self) -> usize {
        usize::from(self.architecture == Architecture::Gpt)
    }

    fn length_axis(&self) -> usize {
        self.row_axis() + 2
    }

    fn for_next_stage(
        &self,
        logits: Value<'a>,
        mut memory: Vec<Value<'a>>,
        beams: usize,
    ) -> Result<Step<'a>> {
        let (tracer, rows) = (logits.tracer, self.prompt.dim(0) * beams);
        let [_, positions, mut vocabulary] = logits.sizes()?;
        require_shape(
            logits,
            "logits",
            &[rows, positions.clone(), vocabulary.clone()],
        )?;
        // The converter pads the logits to a size that suits matrix units.
        if let size @ 1.. = self.node.int("vocab_size", -1) {
            tracer.require_at_most(&size.into(), &vocabulary, || {
                format!("vocab_size is {size}, but the logits are {logits}")
            })?;
            vocabulary = size.into();
        }
        for present in &mut memory[self.cache.clone()] {
            *present = present.mark_dynamic(vec![self.length_axis()]);
        }
        let last = logits.at(1, positions - 1).slice(1, 0, vocabulary);
        Ok((last.cast(DType::F32), memory))
    }

    fn empty_past(&self, port: &Port) -> Result<Value<'a>> {
        let (Some(dtype), Some([_, _, Extent::Fixed(heads), _, Extent::Fixed(features)])) =
            (port.dtype, port.shape.as_deref())
        else {
            bail!(
                InvalidModel,
                "the decoder's input {:?} is not declared as a past with fixed heads and features",
                port.name
            );
        };
        let shape = [
            2.into(),
            self.prompt.dim(0),
            (*heads).into(),
            Dim::ZERO,
            (*features).into(),
        ];
        Ok(self.node.tracer.zeros(dtype, &shape))
    }

    /// An encoder gives only the keys and values of cross-attention, or else runs the prompt too, and
    /// gives logits, its hidden states and the KV cache before them.
    fn encode(&self) -> Result<Step<'a>> {
        let node = self.node;
        let id = node.required("encoder", Node::optional_graph)?;
        let mut inputs = match self.architecture {
            Architecture::Whisper => vec![node.input(0), self.prompt],
            _ => vec![node.input(0), self.encoder_mask(), self.prompt],
        };
        let encoder = node.body(id);
        inputs.truncate(encoder.inputs.len());
        let mut outputs = node.tensors(&node.run(id, items(inputs))?);
        let first = encoder.declared_outputs.first().and_then(Option::as_ref);
        let has_logits = first.is_some_and(|port| port.name == "logits");
        let count = if has_logits {
            2 + 2 * self.cache.len()
        } else {
            self.cache.len()
        };
        require!(
            outputs.len() == count && self.memory_ports.len() == self.cache.end + self.cache.len(),
            "the encoder's {} outputs do not fit the decoder's {} past inputs",
            outputs.len(),
            self.memory_ports.len() - self.cache.start
        );
        if has_logits {
            let memory = outputs.split_off(2 - self.cache.start);
            return Ok((outputs[0], memory));
        }
        require!(
            self.cache.start == 0,
            "the encoder gives no {HIDDEN_STATES}"
        );
        let empty = outputs.iter().map(|cross| cross.slice(2, 0, 0));
        self.run(
            self.decoder,
            1,
            self.prompt,
            empty.chain(outputs.clone()).collect(),
        )
    }

    /// For each of the node's `input_ids`, 0 if it is the pad token and else 1.
    fn is_token(&self) -> Value<'a> {
        (!self.node.input(0).equal(self.node.int("pad_token_id", -1))).cast(DType::I32)
    }

    /// Only padding on the left is hidden, since T5's end token may be the pad token.
    fn encoder_mask(&self) -> Value<'a> {
        (self.mask).unwrap_or_else(|| self.is_token().cumulative(1, Reduction::Max))
    }

    /// Runs a decoder on those tokens of the sequences that are not in the KV cache.
    fn run(
        &self,
        id: BodyId,
        beams: usize,
        sequences: Value<'a>,
        mut memory: Vec<Value<'a>>,
    ) -> Result<Step<'a>> {
        let (node, tracer) = (self.node, self.node.tracer);
        let [rows, length] = sequences.sizes()?;
        let cached = memory[self.cache.start].dim(self.length_axis());
        let new = if cached == 0 {
            length.clone()
        } else {
            Dim::ONE
        };
        let newest = |all: Value<'a>| all.slice(1, &length - &new, &new);
        let for_beams = |x: Value<'a>| x.repeat_interleave(0, beams);
        let with_ones = |x: Value<'a>| for_beams(x).pad_axis(1, Dim::ZERO, &length - x.dim(1), 1.0);
        let mut remembered = memory.iter().copied();
        let mut input = |port: &Port| {
            Ok(match &*port.name {
                "input_ids" if self.takes_whole_sequences(port) => sequences,
                "input_ids" => newest(sequences),
                "position_ids" => {
                    let counts = with_ones(self.is_token());
                    newest((counts.cumulative(1, Reduction::Sum) - 1) * counts)
                }
                "attention_mask" => with_ones(self.mask.unwrap_or_else(|| self.is_token())),
                "encoder_input_ids" => for_beams(node.input(0)),
                "encoder_attention_mask" => for_beams(self.encoder_mask()),
                // A shared buffer is always exactly full, and its rows are in order.
                "past_sequence_length" => tracer.vector(DType::I32, std::slice::from_ref(&cached)),
                "beam_width" => tracer.vector(DType::I32, &[Dim::ONE]),
                "cache_indirection" => {
                    tracer.zeros(DType::I32, &[rows.clone(), Dim::ONE, length.clone()])
                }
                name => match remembered.next() {
                    Some(part) => part,
                    None => bail!(InvalidModel, "the input {name:?} is one too many"),
                },
            })
        };
        let inputs = node.body(id).declared_inputs.iter().map(&mut input);
        let inputs = inputs.collect::<Result<_>>()?;
        tracer.check()?;
        let outputs = node.tensors(&node.run(id, items(inputs))?);
        let Some([logits, presents @ ..]) = outputs.get(..=self.cache.len()) else {
            bail!(
                InvalidModel,
                "the decoder has {} outputs, too few for logits and {} presents",
                outputs.len(),
                self.cache.len()
            );
        };
        memory[self.cache.clone()].copy_from_slice(presents);
        Ok((*logits, memory))
    }

    /// After an encoder, a decoder gets only the last token if it is declared to take just one.
    fn takes_whole_sequences(&self, tokens: &Port) -> bool {
        self.architecture != Architecture::Gpt
            && !matches!(tokens.shape.as_deref(), Some([_, Extent::Fixed(1)]))
    }
}
