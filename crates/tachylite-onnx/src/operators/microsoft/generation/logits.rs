//! Logits processors: the rules that penalise or forbid tokens, in onnxruntime's order.

use tachylite_frontend::Value;
use tachylite_ir::{Allowed, Check, DType, Dim, Reduction, Result};

use super::{Search, one_value, require_shape};
use crate::import::Node;

/// The score of a token that may not be chosen.
const FORBIDDEN: f64 = f32::MIN as f64;

/// How many steps after 0 s the first timestamp may lie: one second's worth.
const LATEST_FIRST_TIMESTAMP: i64 = 50;

#[derive(Default)]
pub struct Processors<'a> {
    pub repetition_penalty: Option<Value<'a>>,
    pub vocabulary_mask: Option<Value<'a>>,
    pub first_token_mask: Option<Value<'a>>,
    pub min_length: Option<Value<'a>>,
    pub temperature: Option<Value<'a>>,
    pub timestamps: Option<Timestamps>,
}

impl<'a> Processors<'a> {
    /// Adjusts the scores of the next token, which are `f32[rows, vocabulary]`.
    pub(super) fn apply(
        &self,
        search: &Search<'a>,
        mut scores: Value<'a>,
        sequences: Value<'a>,
        is_first: bool,
    ) -> Result<Value<'a>> {
        let (tracer, [rows, vocabulary]) = (scores.tracer, scores.sizes()?);
        let sequences = sequences.cast(DType::I64);
        if let Some(penalty) = self.repetition_penalty {
            let penalty = positive(penalty, "repetition_penalty")?;
            let seen = scores.take_along_axis(1, sequences);
            let lowered = (seen * penalty).only_if(seen.less(0), seen / penalty);
            scores = scores.write_along(1, sequences, lowered);
        }
        let size = search.node.int("no_repeat_ngram_size", 0);
        if size > 0 && tracer.less(size, &search.max_length) {
            scores = without_repeats(scores, sequences, size, FORBIDDEN);
        }
        if let Some(mask) = self.vocabulary_mask {
            let mask = require_shape(mask, "vocab_mask", std::slice::from_ref(&vocabulary))?;
            scores = scores.replace_if(mask.equal(0), FORBIDDEN);
        }
        if let Some(mask) = self.first_token_mask.filter(|_| is_first) {
            let batch = search.subgraphs.prompt().dim(0);
            let mask = require_shape(mask, "prefix_vocab_mask", &[batch.clone(), vocabulary])?;
            let mask = mask.repeat_interleave(0, rows.div_floor(batch));
            scores = scores.replace_if(mask.equal(0), FORBIDDEN);
        }
        if let Some(least) = self.min_length {
            let is_short = one_value(least, "min_length")?.greater(sequences.dim(1));
            let is_end = scores.positions(1).equal(search.end_token);
            scores = scores.replace_if(is_short & is_end, FORBIDDEN);
        }
        if let Some(temperature) = self.temperature {
            let temperature = one_value(temperature, "temperature")?.cast(DType::F32);
            scores = scores / temperature.only_if(temperature.greater(0), 1);
        }
        Ok(match &self.timestamps {
            Some(timestamps) => timestamps.apply(scores, sequences, search.end_token),
            None => scores,
        })
    }
}

/// A setting that fails the run unless it is positive. It stays data, so that its values share a plan.
fn positive<'a>(setting: Value<'a>, name: &str) -> Result<Value<'a>> {
    let setting = one_value(setting, name)?.cast(DType::F32);
    let sign = setting.sign().cast(DType::I32).checked(Check {
        complaint: Some("is not positive".into()),
        ..Check::new(
            &format!("{name} of sign"),
            Allowed::Range(Dim::ONE..=Dim::ONE),
        )
    });
    Ok(setting * sign.cast(DType::F32))
}

/// `NGramRepeatBlock`, which is one of the rules as an operator.
pub fn block_repeats(node: Node) -> Result<Value> {
    let [sequences, scores] = node.inputs();
    let ([rows, vocabulary], size) = (scores.sizes()?, node.positive("ngram_size", None)?);
    let sequences = require_shape(sequences, "input_ids", &[rows, sequences.dim(1)])?;
    let tokens = sequences.position_in("token", &vocabulary);
    Ok(match node.tracer.less(tokens.dim(1), size) {
        true => scores,
        false => without_repeats(scores, tokens, size as i64, f64::NEG_INFINITY),
    })
}

/// Gives the score `low` to each token that would repeat an n-gram of `size` tokens.
fn without_repeats<'a>(scores: Value<'a>, sequences: Value<'a>, size: i64, low: f64) -> Value<'a> {
    let repeats = sequences.only_if(would_repeat(sequences, size), -1);
    scores.write_along(1, repeats, scores.tracer.number(scores.dtype(), low))
}

/// For each token of the sequences, whether the `size - 1` before it are also the last ones, so that
/// choosing it again would repeat an n-gram.
fn would_repeat<'a>(sequences: Value<'a>, size: i64) -> Value<'a> {
    let (tracer, length) = (sequences.tracer, sequences.dim(1));
    let places = sequences.positions(1);
    let is_late_enough = places.greater_equal(size - 1);
    if size == 1 {
        return is_late_enough;
    }
    let distances = tracer.iota(DType::I64, size - 1) + 1;
    let before = |places: Value<'a>| sequences.gather(1, (places - distances).max(0));
    let last = before(tracer.size(DType::I64, &length)).unsqueeze(1);
    let is_same = before(places.transposed()).equal(last);
    is_late_enough & is_same.reduce(Reduction::Min, &[2])
}

/// Whisper's rules for timestamps, which are the last tokens of its vocabulary. They come in pairs that
/// end one segment of text and start the next, and never go back.
pub struct Timestamps {
    first: i64,
    /// The tokens that are never chosen.
    banned: [i64; 2],
    /// The tokens that are not chosen once the transcript has begun.
    headers: [i64; 3],
}

impl Timestamps {
    /// The rules, if the input `logits_processor` asks for them.
    pub fn new(node: Node, switch: Option<Value>) -> Result<Option<Self>> {
        let Some(switch) = switch else {
            return Ok(None);
        };
        match one_value(switch, "logits_processor")?.to_int()? {
            0 => return Ok(None),
            other => require!(other == 1, "logits_processor is {other}, not 0 or 1"),
        }
        let token = |name| node.int(name, -1);
        Ok(Some(Self {
            first: node.required("beginning_timestamp_token_id", Node::optional_int)?,
            banned: ["no_timestamps_token_id", "start_of_lm_token_id"].map(token),
            headers: [
                "decoder_start_token_id",
                "translate_token_id",
                "transcribe_token_id",
            ]
            .map(token),
        }))
    }

    fn apply<'a>(&self, scores: Value<'a>, sequences: Value<'a>, end_token: i64) -> Value<'a> {
        let any = |flags: Value<'a>| flags.reduce_keepdims(Reduction::Max, &[1]);
        let was_timestamp = sequences.greater_equal(self.first);
        let age = -(sequences.positions(1) - sequences.dim(1));
        let has_begun = any(was_timestamp & age.greater(1));
        let ends_in_one = any(was_timestamp & age.equal(1));
        let needs_text = ends_in_one & (!has_begun | any(was_timestamp & age.equal(2)));
        let needs_partner = ends_in_one & !needs_text;
        let newest = (age.only_if(was_timestamp, i64::MAX)).reduce_keepdims(Reduction::Min, &[1]);
        let latest =
            (sequences.only_if(age.equal(newest), 0)).reduce_keepdims(Reduction::Max, &[1]);
        let earliest = latest.only_if(needs_partner, latest + 1);

        let tokens = scores.positions(1);
        let is_among = |list: &[i64]| {
            let none = tokens.tracer.number(DType::Bool, 0.0);
            (list.iter()).fold(none, |found, &token| found | tokens.equal(token))
        };
        let is_timestamp = tokens.greater_equal(self.first);
        let is_forbidden = is_among(&self.banned)
            | (has_begun & is_among(&self.headers))
            | (!has_begun & tokens.greater(self.first.saturating_add(LATEST_FIRST_TIMESTAMP)))
            | (needs_partner & tokens.less(end_token))
            | (is_timestamp & (needs_text | tokens.less(earliest)));
        let scores = scores.replace_if(is_forbidden, FORBIDDEN);

        // A timestamp it is, if all of them together are likelier than any other token.
        let [timestamps, others] =
            [is_timestamp, !is_timestamp].map(|is_kind| scores.only_if(is_kind, FORBIDDEN));
        let together = timestamps.log_sum_exp(&[1]).unsqueeze(1);
        let is_due = together.greater(others.reduce_keepdims(Reduction::Max, &[1]));
        timestamps.only_if(is_due, scores)
    }
}
