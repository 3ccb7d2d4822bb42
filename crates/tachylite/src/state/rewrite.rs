//! The rewrite for in-place KV cache updates.
//!
//! A stage is made to take and give its states in their stored form, and an exporter's
//! `present = concat(past, new)` becomes an append into the spare capacity of `past`.

use std::collections::HashMap;

use tachylite_ir::{
    Module, Op, Origin, Result, ScalarOp, Slice, TensorType, ValueId, ensure, permuted,
};
use tachylite_passes::{Pipeline, eliminate_dead_code, hoist_slices};

use super::pairing::{Pair, Pairing};

/// The rewrite of one stage of a model that runs with a state.
#[derive(Clone, Copy)]
pub(crate) struct StateRewrite<'a> {
    pub pairing: &'a Pairing,
    /// Whether the stage's parameters are the model's inputs.
    pub is_first: bool,
    /// Whether its outputs are the model's.
    pub is_last: bool,
}

/// The rewritten module so far.
struct Rewriter {
    module: Module,
    origin: Option<Origin>,
}

impl Rewriter {
    fn add(&mut self, op: Op, inputs: &[ValueId]) -> Result<ValueId> {
        self.module.add_from(self.origin.clone(), op, inputs)
    }

    fn chain(&mut self, mut ops: impl Iterator<Item = Op>, value: ValueId) -> Result<ValueId> {
        ops.try_fold(value, |value, op| self.add(op, &[value]))
    }

    fn store(&mut self, pair: &Pair, value: ValueId) -> Result<ValueId> {
        self.chain(pair.storing(self.module.ty(value).dtype), value)
    }

    fn state(&self, pair: &Pair) -> ValueId {
        self.module.parameters()[pair.input]
    }

    /// Whether the state is empty and the value could be its first rows.
    fn would_start(&self, pair: &Pair, rows: ValueId) -> bool {
        let [state, rows] = [self.state(pair), rows].map(|value| &self.module.ty(value).shape);
        pair.axis.is_some() && rows.count() != 0 && *state == rows.with(0, 0)
    }
}

/// The value, less a conversion between the model's element type and the stored one.
fn before_conversion(module: &Module, pair: &Pair, value: ValueId) -> ValueId {
    let (Op::Elementwise(ScalarOp::Cast(to)), &[input]) =
        (&module[value].op, &module[value].inputs[..])
    else {
        return value;
    };
    let (from, types) = (
        module.ty(input).dtype,
        [pair.model_dtype, pair.stored_dtype],
    );
    if [[from, *to], [*to, from]].contains(&types) {
        input
    } else {
        value
    }
}

/// The concatenation that makes a pair's output of its input and some more rows.
fn extension(module: &Module, pair: &Pair) -> Option<ValueId> {
    let concat = before_conversion(module, pair, module.outputs()[pair.output]);
    let (first, rest) = module[concat].inputs.split_first()?;
    let is_extension = module[concat].op == Op::Concat { axis: pair.axis? }
        && before_conversion(module, pair, *first) == module.parameters()[pair.input]
        && rest.iter().any(|&rows| module.ty(rows).shape.count() != 0);
    is_extension.then_some(concat)
}

/// The module with an output cut down to the last row of each of its matrices. Prefill then computes
/// the logits of the last token only.
pub(crate) fn with_last_row(module: &Module, output: usize, pipeline: Pipeline) -> Result<Module> {
    let (mut cut, mut outputs) = (module.clone(), module.outputs().to_vec());
    let shape = &module.ty(outputs[output]).shape;
    let has_several = |&axis: &usize| shape[axis].as_constant().is_none_or(|rows| rows > 1);
    let Some(axis) = shape.len().checked_sub(2).filter(has_several) else {
        return Ok(cut);
    };
    let last = Slice::run(axis, &shape[axis] - 1, 1);
    outputs[output] = cut.add(Op::Slice(last), &[outputs[output]])?;
    cut.set_outputs(&outputs)?;
    match pipeline.runs("narrow-to-slices") {
        true => hoist_slices(&cut),
        false => Ok(cut),
    }
}

impl StateRewrite<'_> {
    pub fn apply(self, module: &Module, pipeline: Pipeline) -> Result<Module> {
        match self.pairing.last_row_of.filter(|_| self.is_last) {
            Some(output) => self.rewrite_states(&with_last_row(module, output, pipeline)?),
            None => self.rewrite_states(module),
        }
    }

    fn rewrite_states(self, module: &Module) -> Result<Module> {
        let pairs = &self.pairing.pairs;
        let is_whole = self.is_first && self.is_last;
        let extension = |pair| Some((extension(module, pair)?, pair));
        let extensions: HashMap<_, _> = pairs
            .iter()
            .filter(|_| is_whole)
            .filter_map(extension)
            .collect();
        // By the position of their output.
        let mut appends = HashMap::new();

        let mut rewriter = Rewriter {
            module: Module::new(module.name()),
            origin: None,
        };
        let mut copies: Vec<ValueId> = Vec::with_capacity(module.len());
        for (value, instruction) in module.iter() {
            rewriter.origin.clone_from(&instruction.origin);
            let inputs =
                Vec::from_iter(instruction.inputs.iter().map(|input| copies[input.index()]));
            let number = self.pairing.number_of(rewriter.module.parameters().len());
            copies.push(match &instruction.op {
                Op::Parameter { name, ty }
                    if let Some(number) = number.filter(|_| self.is_first) =>
                {
                    let pair = &pairs[number];
                    let stored =
                        TensorType::new(pair.stored_dtype, permuted(&ty.shape, &pair.order));
                    let state = rewriter.module.parameter(name.clone(), stored)?;
                    rewriter.chain(pair.restoring(ty.dtype), state)?
                }
                concat if let Some(pair) = extensions.get(&value) => {
                    let rows = match inputs[1..] {
                        [rows] => rows,
                        _ => rewriter.add(concat.clone(), &inputs[1..])?,
                    };
                    let rows = rewriter.store(pair, rows)?;
                    let whole = rewriter.add(Op::Append, &[rewriter.state(pair), rows])?;
                    appends.insert(pair.output, whole);
                    rewriter.chain(pair.restoring(module.ty(value).dtype), whole)?
                }
                op => rewriter.add(op.clone(), &inputs)?,
            });
        }

        let mut outputs =
            Vec::from_iter(module.outputs().iter().map(|output| copies[output.index()]));
        for pair in pairs.iter().filter(|_| self.is_last) {
            if let Some(&whole) = appends.get(&pair.output) {
                outputs[pair.output] = whole;
                continue;
            }
            let output = module.outputs()[pair.output];
            let ty = module.ty(output);
            ensure!(
                (ty.dtype, ty.rank()) == (pair.model_dtype, pair.order.len()),
                InvalidInput,
                "the output that is paired with {} is {ty}",
                pair.port
            );
            rewriter.origin.clone_from(&module[output].origin);
            let rows = rewriter.store(
                pair,
                copies[before_conversion(module, pair, output).index()],
            )?;
            // A concatenation with nothing has vanished by now, but the rows need room to grow.
            outputs[pair.output] = match is_whole && rewriter.would_start(pair, rows) {
                true => rewriter.add(Op::Append, &[rewriter.state(pair), rows])?,
                false => rows,
            };
        }
        rewriter.module.set_outputs(&outputs)?;
        eliminate_dead_code(&rewriter.module)
    }
}
