//! A language model of one layer, and an oracle that runs it with no `Decoder`.

use anyhow::Result;
use fastrand::Rng;
use tachylite::compare::{Tolerance, ordered};
use tachylite::{DType, Model, Session, Target, Tensor};

use crate::onnx_file::{FLOAT, INT64, Message, graph, integers, model, node, tensor};
use crate::{only, small_numbers};

/// The number of tokens, and of features.
const WIDTH: usize = 16;

/// The rows of the table of position embeddings.
const POSITIONS: usize = 1600;

/// What the model attends over.
#[derive(Clone, Copy, Debug)]
pub enum Values {
    /// The embeddings.
    Plain,
    /// A function of the running sum of the embeddings, which is a recurrent state.
    Recurrent,
    /// The embeddings, or their negatives in a run that ends after so many positions. An `If` chooses.
    SwitchByShape(i64),
    /// The same, where the highest position chooses.
    SwitchByData(i64),
    /// The embeddings, and in a run that ends after so many positions a function of all the past values too.
    ReadsCacheAfter(i64),
}

/// The model.
pub fn language_model(values: Values) -> Model {
    let branch = |nodes: Vec<Message>| graph(nodes, "chosen");
    let after = |length: i64, then: Vec<Message>| {
        let choice = node("If", "is_long", "values").subgraph("then_branch", branch(then));
        let nodes = vec![
            node("Shape", "past_value", "past")
                .int("start", 2)
                .int("end", 3),
            node("Shape", "input_ids", "new").int("start", 1),
            node("Add", "past,new", "total"),
            node("Greater", "total,limit", "is_long"),
            choice.subgraph("else_branch", branch(vec![node("Identity", "x", "chosen")])),
        ];
        (nodes, length)
    };
    let (nodes, limit) = match values {
        Values::Plain => (vec![node("Identity", "x", "values")], 0),
        Values::Recurrent => {
            let nodes = vec![
                node("CumSum", "x,limit", "sums"),
                node("Add", "sums,past_sum", "totals"),
                node("Sin", "totals", "values"),
                node("ReduceSum", "x,limit", "sum"),
                node("Add", "sum,past_sum", "present_sum"),
            ];
            (nodes, 1)
        }
        Values::SwitchByShape(length) => after(length, vec![node("Neg", "x", "chosen")]),
        Values::SwitchByData(length) => {
            let nodes = vec![
                node("ReduceMax", "position_ids", "last"),
                node("Less", "last,limit", "is_short"),
                node("Neg", "x", "negated"),
                node("Where", "is_short,x,negated", "values"),
            ];
            (nodes, length)
        }
        Values::ReadsCacheAfter(length) => {
            let peak = node("ReduceMax", "past_value", "peak").int("keepdims", 0);
            after(
                length,
                vec![
                    peak,
                    node("Sigmoid", "peak", "shift"),
                    node("Add", "x,shift", "chosen"),
                ],
            )
        }
    };
    let attention = node(
        "com.microsoft.MultiHeadAttention",
        "x,x,values,,,,past_key,past_value",
        "attended,present_key,present_value",
    );
    let first = [
        node("Gather", "words,input_ids", "word"),
        node("Gather", "places,position_ids", "place"),
        node("Add", "word,place", "x"),
    ];
    let last = [
        attention.int("num_heads", 2).int("unidirectional", 1),
        node("Add", "attended,values", "logits"),
    ];
    let nodes = first.into_iter().chain(nodes).chain(last);
    let is_recurrent = matches!(values, Values::Recurrent);
    let outputs = ["logits,present_key,present_value", ",present_sum"];
    let mut random = Rng::with_seed(1);
    let mut table = |rows: usize| {
        let elements = small_numbers(&mut random, DType::F32, &[rows, WIDTH]);
        tensor(FLOAT, &[rows as i64, WIDTH as i64], elements.as_bytes())
    };
    let cache = [1, 2, -1, WIDTH as i64 / 2];
    let mut graph = graph(nodes, &outputs[..=usize::from(is_recurrent)].concat())
        .constant("words", table(WIDTH))
        .constant("places", table(POSITIONS))
        .constant("limit", integers(&[1], &[limit]))
        .input("input_ids", INT64, &[1, -1])
        .input("position_ids", INT64, &[1, -1])
        .input("past_key", FLOAT, &cache)
        .input("past_value", FLOAT, &cache);
    if is_recurrent {
        graph = graph.input("past_sum", FLOAT, &[1, 1, WIDTH as i64]);
    }
    Model::from_bytes(model(graph, 18)).expect("the model is valid")
}

/// So many tokens, which differ with the seed.
pub fn tokens(count: usize, seed: u64) -> Vec<u32> {
    let mut random = Rng::with_seed(seed);
    (0..count).map(|_| random.u32(..WIDTH as u32)).collect()
}

/// One sequence, whose states go through ordinary runs on the CPU.
#[derive(Clone)]
pub struct Oracle {
    session: Session,
    states: Vec<Tensor>,
}

impl Oracle {
    /// An empty sequence.
    pub fn new(model: &Model) -> Result<Self> {
        let mut states = vec![Tensor::new([1, 2, 0, WIDTH / 2], Vec::<f32>::new())?; 2];
        states.push(Tensor::new([1, 1, WIDTH], [0.0_f32; WIDTH])?);
        states.truncate(model.inputs().len() - 2);
        let session = Session::new(model, &only(&Target::cpu()))?;
        Ok(Self { session, states })
    }

    /// Feeds the tokens in one run, and returns the logits of the next.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        let row = |numbers: Vec<i64>| Tensor::new([1, tokens.len()], numbers);
        let positions = (self.states[0].shape()[2] as i64..).take(tokens.len());
        let ids = row(tokens.iter().copied().map(i64::from).collect())?;
        let inputs = [&[ids, row(positions.collect())?], &self.states[..]].concat();
        let mut outputs = crate::run(&self.session, &inputs)?;
        self.states = outputs.split_off(1);
        Ok(outputs[0].as_slice()?[(tokens.len() - 1) * WIDTH..].to_vec())
    }

    /// Feeds the tokens, and fails unless the logits of the next are these.
    pub fn check(&mut self, tokens: &[u32], logits: Vec<f32>) -> Result<()> {
        let (actual, expected) = (Tensor::vector(logits), Tensor::vector(self.feed(tokens)?));
        Ok(ordered(&actual, &expected, Tolerance::new(1e-3, 1e-3))?)
    }
}
