//! Beam search, with the rules of Hugging Face's `BeamSearchScorer` as onnxruntime has them.
//!
//! Each step ranks twice as many candidates as there are beams, so that enough of them go on however many
//! end. One that ends among the first half becomes a **hypothesis**, and the best hypotheses are kept.

use tachylite_frontend::Value;
use tachylite_ir::{DType, Dim, Reduction, Result, bail, ensure};

use super::logits::{Processors, Timestamps};
use super::{Architecture, Choice, Search, Strategy, Subgraphs, count, one_value};
use crate::import::{Item, Node};
use crate::operators::microsoft::attention::refuse_inputs;

/// onnxruntime's limit.
const MAX_BEAMS: usize = 128;

/// The score that every beam but the first starts from, so that they do not all choose alike.
const HANDICAP: f64 = -1e9;

/// The positions of outputs.
const STEP_SCORES: usize = 2;
const CROSS_ATTENTION: usize = 3;
const NO_SPEECH: usize = 4;

/// `default` is the architecture if the node names none.
pub fn beam_search(node: Node, default: Architecture) -> Result<Vec<Value>> {
    refuse_inputs(
        node,
        &[(12, "cross_qk_layer_head"), (13, "extra_decoding_ids")],
    )?;
    ensure!(
        !node.wants(CROSS_ATTENTION),
        Unsupported,
        "the output cross_qk is not supported"
    );
    let subgraphs = Subgraphs::new(node, default, node.optional(9))?;
    let switch = (node.optional(11)).filter(|_| subgraphs.architecture == Architecture::Whisper);
    let search = Search::new(node, subgraphs)?;
    let width = node
        .tracer
        .pin(&count(node.input(3), "num_beams", MAX_BEAMS)?) as usize;
    let beams = Beams {
        search,
        width,
        returned: count(node.input(4), "num_return_sequences", width)?,
        length_penalty: match node.optional(5) {
            Some(penalty) => one_value(penalty, "length_penalty")?,
            None => node.tracer.number(DType::F32, 1.0),
        },
        processors: Processors {
            min_length: node.optional(2),
            repetition_penalty: node.optional(6),
            vocabulary_mask: node.optional(7),
            first_token_mask: node.optional(8),
            temperature: node.optional(14),
            timestamps: Timestamps::new(node, switch)?,
        },
    };
    beams.search.run(width, &beams)
}

struct Beams<'a> {
    search: Search<'a>,
    processors: Processors<'a>,
    width: usize,
    returned: Dim,
    /// Its type is that of the outputs' scores.
    length_penalty: Value<'a>,
}

/// As many sequences as there are beams, for each member of the batch, best first.
#[derive(Clone, Copy)]
struct Hypotheses<'a> {
    /// `i32[batch, beams, length]`, padded.
    tokens: Value<'a>,
    /// `f32[batch, beams]`, with the length penalty, and −∞ where there is no hypothesis yet.
    scores: Value<'a>,
}

impl<'a> Hypotheses<'a> {
    /// The best of both. Among equals these come first.
    fn merged(self, others: Self) -> Self {
        let tracer = self.scores.tracer;
        let scores = tracer.concat(&[self.scores, others.scores], 1);
        let best = scores.top_k_indices(1, &self.scores.dim(1), true);
        Self {
            tokens: (tracer.concat(&[self.tokens, others.tokens], 1)).take_along_axis(1, best),
            scores: scores.take_along_axis(1, best),
        }
    }
}

struct State<'a> {
    /// `f32[batch, beams]`: the log-probability of each beam.
    scores: Value<'a>,
    hypotheses: Hypotheses<'a>,
    /// `bool[batch, 1]`.
    is_done: Value<'a>,
    /// The optional outputs, if the model uses them.
    step_scores: Option<Value<'a>>,
    no_speech: Option<Value<'a>>,
}

impl<'a> State<'a> {
    fn save(self) -> Vec<Item> {
        let Hypotheses { tokens, scores } = self.hypotheses;
        let values = [
            self.scores,
            tokens.mark_dynamic(vec![2]),
            scores,
            self.is_done,
        ];
        let optional = [self.step_scores, self.no_speech];
        let optional = optional.map(|value| value.map_or(Item::Absent, Item::from));
        values.map(Item::from).into_iter().chain(optional).collect()
    }

    fn restore(node: Node<'a>, saved: &[Item]) -> Result<Self> {
        let [scores, tokens, best, is_done, step_scores, no_speech] = saved else {
            bail!(Internal, "the state of the search is lost");
        };
        Ok(Self {
            scores: node.tensor(scores),
            hypotheses: Hypotheses {
                tokens: node.tensor(tokens),
                scores: node.tensor(best),
            },
            is_done: node.tensor(is_done),
            step_scores: node.wants(STEP_SCORES).then(|| node.tensor(step_scores)),
            no_speech: node.wants(NO_SPEECH).then(|| node.tensor(no_speech)),
        })
    }
}

impl<'a> Beams<'a> {
    /// Splits the axis of rows into the batch and the beams.
    fn by_beam(&self, rows: Value<'a>) -> Value<'a> {
        rows.split_axis(0, &[self.batch(), self.width.into()])
    }

    fn batch(&self) -> Dim {
        self.search.subgraphs.prompt().dim(0)
    }

    fn start(&self, logits: Value<'a>, sequences: Value<'a>) -> Result<State<'a>> {
        let (node, tracer) = (self.search.node, logits.tracer);
        let zeros = tracer.zeros(DType::F32, &[self.batch(), self.width.into()]);
        let steps = &self.search.max_length - sequences.dim(1);
        let no_speech = || {
            let token = node.required("no_speech_token_id", Node::optional_int)?;
            let token = tracer.size(DType::I64, &token.into());
            let token = token.position_in("no_speech_token_id", &logits.dim(1));
            Ok(self.by_beam(logits).at(1, 0).softmax().gather(1, token))
        };
        Ok(State {
            scores: zeros.replace_if(zeros.positions(1).greater(0), HANDICAP),
            hypotheses: Hypotheses {
                tokens: self.by_beam(sequences),
                scores: zeros + f64::NEG_INFINITY,
            },
            is_done: tracer.zeros(DType::Bool, &[self.batch(), Dim::ONE]),
            step_scores: (node.wants(STEP_SCORES)).then(|| {
                tracer.zeros(
                    DType::F32,
                    &[vec![steps], self.by_beam(logits).shape()].concat(),
                )
            }),
            no_speech: node.wants(NO_SPEECH).then(no_speech).transpose()?,
        })
    }

    /// Log-probabilities of sequences as the scores of hypotheses.
    fn penalized(&self, scores: Value<'a>, length: &Dim) -> Value<'a> {
        let length = scores.tracer.size(DType::F32, length);
        scores / length.pow(self.length_penalty.cast(DType::F32))
    }

    /// Whether the hypotheses are all there, and no candidate is expected to displace one.
    fn is_settled(&self, kept: Hypotheses<'a>, candidates: Value<'a>, length: &Dim) -> Value<'a> {
        let worst = kept.scores.slice(1, self.width - 1, 1);
        let is_full = worst.greater(f64::NEG_INFINITY);
        if self.search.node.flag("early_stopping", false) {
            return is_full;
        }
        // onnxruntime steps through the candidates by `width`, though each member of the batch has twice as
        // many. All but the first so look at those of others, and its sequences depend on that.
        let places = candidates.positions(0) * self.width as i64 + candidates.positions(1);
        let best = (candidates.flatten().gather(0, places)).reduce_keepdims(Reduction::Max, &[1]);
        is_full & !worst.less(self.penalized(best, length))
    }
}

impl<'a> Strategy<'a> for Beams<'a> {
    fn choose(
        &self,
        logits: Value<'a>,
        sequences: Value<'a>,
        saved: Option<&[Item]>,
    ) -> Result<Choice<'a>> {
        let (search, width) = (&self.search, Dim::from(self.width));
        let (tracer, length, vocabulary) = (logits.tracer, sequences.dim(1), logits.dim(1));
        tracer.require_at_most(&2.into(), &vocabulary, || {
            format!("the logits {logits} leave nothing to choose from")
        })?;
        let state = match saved {
            Some(saved) => State::restore(search.node, saved)?,
            None => self.start(logits, sequences)?,
        };
        let scores =
            (self.processors).apply(search, logits.log_softmax(), sequences, saved.is_none())?;
        let scores = self.by_beam(scores) + state.scores.unsqueeze(2);

        let ranked = scores.merge(1..3).top_k_indices(1, &(&width * 2), true);
        let candidates = scores.merge(1..3).take_along_axis(1, ranked);
        let parents = ranked.positions(0) * &width + ranked / &vocabulary;
        let tokens = ranked % &vocabulary;
        let ends = tokens.equal(search.end_token);

        let first_half = |all: Value<'a>| all.slice(1, 0, &width);
        let ended = self.penalized(candidates, &length);
        let hypotheses = state.hypotheses.merged(Hypotheses {
            tokens: sequences.gather(0, first_half(parents)),
            scores: first_half(ended.only_if(ends & !state.is_done, f64::NEG_INFINITY)),
        });
        let is_done = state.is_done | self.is_settled(hypotheses, candidates, &length);

        let survivors = ends.top_k_indices(1, &width, false);
        let next = |all: Value<'a>, idle: i64| {
            (all.take_along_axis(1, survivors)).replace_if(state.is_done, idle)
        };
        let step = tracer.size(DType::I64, &(&length - search.subgraphs.prompt().dim(1)));
        let next_state = State {
            scores: next(candidates, 0),
            hypotheses: Hypotheses {
                tokens: search.padded(hypotheses.tokens, &(length + 1)),
                ..hypotheses
            },
            is_done,
            step_scores: state
                .step_scores
                .map(|all| all.carried_with_row(step, scores)),
            no_speech: state.no_speech,
        };
        Ok(Choice {
            tokens: next(tokens, search.pad_token).flatten(),
            parents: next(parents, 0).flatten(),
            is_done,
            state: next_state.save(),
        })
    }

    fn finish(&self, sequences: Value<'a>, saved: &[Item]) -> Result<Vec<Value<'a>>> {
        let (search, state) = (&self.search, State::restore(self.search.node, saved)?);
        let open = self.penalized(state.scores, &sequences.dim(1));
        let best = state.hypotheses.merged(Hypotheses {
            tokens: self.by_beam(sequences),
            scores: open.replace_if(state.is_done, f64::NEG_INFINITY),
        });
        let [tokens, scores] =
            [best.tokens, best.scores].map(|all| all.slice(1, 0, &self.returned));
        // An output that the model does not use only keeps the others' places.
        let floats = [Some(scores), state.step_scores, None, state.no_speech]
            .map(|output| output.unwrap_or(scores).cast(self.length_penalty.dtype()));
        Ok([&[search.padded(tokens, &search.max_length)], &floats[..]].concat())
    }
}
