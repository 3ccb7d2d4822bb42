//! Greedy search: the likeliest token at every step.

use tachylite_frontend::Value;
use tachylite_ir::{DType, Reduction, Result};

use super::logits::Processors;
use super::{Architecture, Choice, Search, Strategy, Subgraphs};
use crate::import::{Item, Node};

pub fn greedy_search(node: Node) -> Result<Vec<Value>> {
    let subgraphs = Subgraphs::new(node, Architecture::Gpt, node.optional(6))?;
    let greedy = Greedy {
        search: Search::new(node, subgraphs)?,
        processors: Processors {
            min_length: node.optional(2),
            repetition_penalty: node.optional(3),
            vocabulary_mask: node.optional(4),
            first_token_mask: node.optional(5),
            ..Processors::default()
        },
    };
    greedy.search.run(1, &greedy)
}

struct Greedy<'a> {
    search: Search<'a>,
    processors: Processors<'a>,
}

/// The state is whether each row has ended.
impl<'a> Strategy<'a> for Greedy<'a> {
    fn choose(
        &self,
        logits: Value<'a>,
        sequences: Value<'a>,
        state: Option<&[Item]>,
    ) -> Result<Choice<'a>> {
        let search = &self.search;
        let scores = (self.processors).apply(search, logits, sequences, state.is_none())?;
        let best = scores.arg_reduce(Reduction::Max, 1, false).squeeze(1);
        let mut is_done = best.equal(search.end_token);
        if let Some([was_done]) = state {
            is_done = is_done | search.node.tensor(was_done);
        }
        Ok(Choice {
            // onnxruntime leaves out the end token itself.
            tokens: best.replace_if(is_done, search.pad_token),
            parents: logits.tracer.iota(DType::I64, logits.dim(0)),
            is_done,
            state: vec![is_done.into()],
        })
    }

    fn finish(&self, sequences: Value<'a>, _: &[Item]) -> Result<Vec<Value<'a>>> {
        Ok(vec![self.search.padded(sequences, &self.search.max_length)])
    }
}
