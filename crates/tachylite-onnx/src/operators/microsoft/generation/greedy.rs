//! Searches that keep one sequence for each prompt: the likeliest token at every step, or a random one.

use tachylite_frontend::Value;
use tachylite_ir::{DType, Reduction, Result};

use super::logits::Processors;
use super::sampler::Sampler;
use super::{Architecture, Choice, Search, Strategy, Subgraphs};
use crate::import::{Item, Node};

pub fn greedy_search(node: Node) -> Result<Vec<Value>> {
    search(node, None)
}

pub fn sampling(node: Node) -> Result<Vec<Value>> {
    search(node, Some(Sampler::new(node)?))
}

fn search<'a>(node: Node<'a>, sampler: Option<Sampler<'a>>) -> Result<Vec<Value<'a>>> {
    let subgraphs = Subgraphs::new(node, Architecture::Gpt, node.optional(6))?;
    let temperature = node.optional_float("temperature");
    let greedy = Greedy {
        search: Search::new(node, subgraphs)?,
        processors: Processors {
            min_length: node.optional(2),
            repetition_penalty: node.optional(3),
            vocabulary_mask: node.optional(4),
            first_token_mask: node.optional(5),
            temperature: temperature.map(|value| node.tracer.number(DType::F32, value)),
            ..Processors::default()
        },
        sampler,
    };
    greedy.search.run(1, &greedy)
}

struct Greedy<'a> {
    search: Search<'a>,
    processors: Processors<'a>,
    sampler: Option<Sampler<'a>>,
}

/// The state is whether each row has ended, and then any sampler's generator.
impl<'a> Strategy<'a> for Greedy<'a> {
    fn choose(
        &self,
        logits: Value<'a>,
        sequences: Value<'a>,
        state: Option<&[Item]>,
    ) -> Result<Choice<'a>> {
        let search = &self.search;
        let scores = (self.processors).apply(search, logits, sequences, state.is_none())?;
        let state = search.node.tensors(state.unwrap_or_default());
        let (best, generator) = match &self.sampler {
            Some(sampler) => {
                let (tokens, generator) = sampler.draw(scores, state.get(1).copied())?;
                (tokens, Some(generator.opaque()))
            }
            None => (scores.arg_reduce(Reduction::Max, 1, false).squeeze(1), None),
        };
        let mut is_done = best.equal(search.end_token);
        if let Some(&was_done) = state.first() {
            is_done = is_done | was_done;
        }
        Ok(Choice {
            // onnxruntime leaves out the end token itself.
            tokens: best.replace_if(is_done, search.pad_token),
            parents: logits.tracer.iota(DType::I64, logits.dim(0)),
            is_done,
            state: [is_done]
                .into_iter()
                .chain(generator)
                .map(Item::from)
                .collect(),
        })
    }

    fn finish(&self, sequences: Value<'a>, _: &[Item]) -> Result<Vec<Value<'a>>> {
        Ok(vec![self.search.padded(sequences, &self.search.max_length)])
    }
}
