//! `BeamSearch`, `WhisperBeamSearch`, `GreedySearch` and `Sampling`: text generation around a decoder subgraph.
//!
//! The KV cache grows, so the search cannot be the IR's loop, whose values keep their shapes. Each token is
//! a stage instead, which runs the decoder, chooses, and ends at a graph break. All that grows crosses the
//! break with a dynamic size, so the steps share one plan. The host reads only whether to go on.
//!
//! A **row** is one beam of one member of the batch.

mod beams;
mod greedy;
mod logits;
mod sampler;
mod subgraphs;

use tachylite_frontend::Value;
use tachylite_ir::{Allowed, Check, DType, Dim, Reduction, Result, ensure};

pub use self::beams::beam_search;
pub use self::greedy::{greedy_search, sampling};
pub use self::logits::block_repeats;
pub use self::subgraphs::Architecture;
use self::subgraphs::Subgraphs;
use crate::import::{Item, Node};
use crate::operators::loops::items;

const MAX_LENGTH: usize = 1;

/// How the next tokens are chosen. `sequences` are the tokens so far, as `i32[rows, length]`.
trait Strategy<'a> {
    /// `logits` are `f32[rows, vocabulary]`. The first step has no state.
    fn choose(
        &self,
        logits: Value<'a>,
        sequences: Value<'a>,
        state: Option<&[Item]>,
    ) -> Result<Choice<'a>>;

    /// The node's outputs.
    fn finish(&self, sequences: Value<'a>, state: &[Item]) -> Result<Vec<Value<'a>>>;
}

struct Choice<'a> {
    /// The next token of each row.
    tokens: Value<'a>,
    /// The row that each row goes on from.
    parents: Value<'a>,
    /// For each member of the batch, whether its search is over.
    is_done: Value<'a>,
    /// What the strategy keeps for its next step.
    state: Vec<Item>,
}

/// What every search has.
struct Search<'a> {
    node: Node<'a>,
    subgraphs: Subgraphs<'a>,
    max_length: Dim,
    end_token: i64,
    pad_token: i64,
}

impl<'a> Search<'a> {
    fn new(node: Node<'a>, subgraphs: Subgraphs<'a>) -> Result<Self> {
        let end_token = node.required("eos_token_id", Node::optional_int)?;
        let pad_token = node.required("pad_token_id", Node::optional_int)?;
        let max_length = one_value(node.input(MAX_LENGTH), "max_length")?.to_dim()?;
        let (tracer, prompt) = (node.tracer, subgraphs.prompt().dim(1));
        ensure!(
            tracer.less(&prompt, &max_length),
            InvalidInput,
            "max_length is {}, which leaves no room after a prompt of {}",
            tracer.at_hints(&max_length),
            tracer.at_hints(&prompt)
        );
        Ok(Self {
            node,
            subgraphs,
            max_length,
            end_token,
            pad_token,
        })
    }

    /// Takes the next step and breaks the graph, or gives the outputs if the search is over.
    fn run(&self, beams: usize, strategy: &impl Strategy<'a>) -> Result<Vec<Value<'a>>> {
        let (node, saved) = (self.node, self.node.saved());
        let (sequences, state, (logits, memory)) = match saved.as_deref() {
            Some(
                [
                    proceed,
                    sequences,
                    parents,
                    Item::Sequence(memory),
                    Item::Sequence(state),
                ],
            ) => {
                let sequences = node.tensor(sequences);
                // A product of sizes crosses the break as one symbol, so its factors are stated again.
                let rows = self.subgraphs.prompt().dim(0) * beams;
                require_shape(sequences, "the search", &[rows, sequences.dim(1)])?;
                if node.tensor(proceed).to_int()? == 0 {
                    return strategy.finish(sequences, state);
                }
                let (parents, memory) = (node.tensor(parents), node.tensors(memory));
                let step = self.subgraphs.decode(beams, sequences, parents, memory)?;
                (sequences, Some(&state[..]), step)
            }
            _ => {
                let sequences = self.subgraphs.prompt().repeat_interleave(0, beams);
                (sequences, None, self.subgraphs.prefill(beams)?)
            }
        };
        let choice = strategy.choose(logits, sequences, state)?;
        let tokens = choice.tokens.cast(DType::I32).unsqueeze(1);
        let longer = (node.tracer).concat(&[sequences.gather(0, choice.parents), tokens], 1);
        let has_room = (node.tracer.size(DType::I64, &longer.dim(1))).less(&self.max_length);
        let proceed = has_room & (!choice.is_done).reduce_all(Reduction::Max);
        node.tracer.check()?;
        Err(node.graph_break_with(vec![
            proceed.into(),
            longer.mark_dynamic(vec![1]).into(),
            choice.parents.opaque().into(),
            Item::Sequence(items(memory).into()),
            Item::Sequence(choice.state.into()),
        ]))
    }

    /// Sequences with the pad token after them, up to a length.
    fn padded(&self, sequences: Value<'a>, length: &Dim) -> Value<'a> {
        let axis = sequences.last_axis();
        let missing = length - sequences.dim(axis);
        sequences.pad_axis(axis, Dim::ZERO, missing, self.pad_token as f64)
    }
}

/// A setting that comes as an input, with no axes.
fn one_value<'a>(setting: Value<'a>, name: &str) -> Result<Value<'a>> {
    require_shape(setting.flatten(), name, &[Dim::ONE])?;
    Ok(setting.reshape(&[]))
}

/// A setting from 1 to `most`, which the plan is guarded on.
fn count(setting: Value, name: &str, most: usize) -> Result<Dim> {
    let count = one_value(setting, name)?.to_dim()?;
    let check = Check::new(name, Allowed::Range(Dim::ONE..=most.into()));
    setting.tracer.guard(&check, &count)?;
    Ok(count)
}

fn require_shape<'a>(value: Value<'a>, name: &str, shape: &[Dim]) -> Result<Value<'a>> {
    let (tracer, sizes) = (value.tracer, value.shape());
    tracer.check()?;
    if sizes.len() == shape.len() && sizes.iter().zip(shape).all(|(x, y)| tracer.equal(x, y)) {
        return Ok(value);
    }
    let message = format!("{name} is {value}, not {}", tracer.shape_at_hints(shape));
    Err(tracer.shape_error(&Vec::from_iter(sizes.iter().chain(shape)), message))
}
