//! Graph breaks: the values that are live at the end of a stage, and the continuation that takes them.
//!
//! Only tensors that had to be computed travel as outputs and inputs. Constants stay constants, so
//! that weights are still packed at compile time, and tracked sizes stay expressions, so that the
//! next stage knows which of them are fixed and which are equal.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tachylite_frontend::{Dependence, Tracer, Value};
use tachylite_ir::{
    Argument, Constant, DType, Dim, InputAxis, Result, Source, Stage, Symbol, TensorType, ValueId,
    ensure,
};

use super::{Importer, Item, Unfinished};
use crate::model::{Model, Slot};

/// An [`Item`] between two stages.
#[derive(Clone, PartialEq, Eq, Hash)]
enum LiveValue {
    /// The next stage's input at this position.
    Input(usize),
    Constant(Constant),
    Sizes(TensorType, Vec<Dim>),
    Coded(DType, Box<LiveValue>),
    Sequence(Vec<LiveValue>),
    Stacked(Box<LiveValue>),
    Ragged(Box<[LiveValue; 2]>),
    Map(Box<[LiveValue; 2]>),
    Absent,
}

/// All that tells one continuation of a model from another. Its symbols are the finished stage's.
#[derive(Clone, PartialEq, Eq, Hash)]
struct LiveState {
    unfinished: Unfinished,
    slots: Vec<(Slot, LiveValue)>,
    /// The sizes of each input, but for those that may be anything. So may the rank of some.
    inputs: Vec<Option<Vec<Option<Dim>>>>,
    /// Symbols that tracked sizes use but no input has as a size. One more input holds them.
    unbound_symbols: Vec<Symbol>,
}

/// The continuations that are in use. Equal ones are one source, so that the trips of a loop share
/// their plans.
#[derive(Default)]
pub(super) struct ContinuationCache(Mutex<HashMap<LiveState, Weak<Continuation>>>);

struct Continuation {
    model: Arc<Model>,
    continuations: Arc<ContinuationCache>,
    state: LiveState,
}

/// The outputs of a stage that has ended early, and the source that takes them.
pub(super) fn capture<'a>(
    importer: &'a Importer<'a>,
    model: &Arc<Model>,
    continuations: &Arc<ContinuationCache>,
) -> Result<(Vec<ValueId>, Arc<dyn Source>)> {
    let unfinished = importer.unfinished.take();
    let mut live = BTreeSet::from_iter(model.seed);
    for (id, positions) in &unfinished {
        let body = &model.bodies[id.0];
        live.extend(&body.outputs);
        for definition in positions.iter().map(|&position| &body.nodes[position]) {
            live.extend(definition.reads().chain([definition.saved]));
        }
    }

    let mut live_outs = LiveOuts {
        tracer: importer.tracer,
        outputs: Vec::new(),
        positions: HashMap::new(),
        symbols: BTreeSet::new(),
    };
    let mut slots = Vec::new();
    for slot in live {
        let item = importer.slots.borrow().get(&slot).cloned();
        if let Some(item) = item.filter(|_| !model.initializers.contains_key(&slot)) {
            slots.push((slot, live_outs.add(&item)?));
        }
    }
    let inputs: Vec<_> = live_outs
        .outputs
        .iter()
        .map(|output| output.guarded_sizes())
        .collect();
    for size in inputs.iter().flatten().flatten().flatten() {
        live_outs
            .symbols
            .retain(|&symbol| size.as_symbol() != Some(symbol));
    }
    let unbound_symbols = Vec::from_iter(live_outs.symbols);
    if !unbound_symbols.is_empty() {
        let dims: Vec<_> = unbound_symbols
            .iter()
            .map(|&symbol| symbol.into())
            .collect();
        live_outs
            .outputs
            .push(importer.tracer.vector(DType::I64, &dims));
    }

    let state = LiveState {
        unfinished,
        slots,
        inputs,
        unbound_symbols,
    };
    let mut in_use = continuations
        .0
        .lock()
        .unwrap_or_else(PoisonError::into_inner);
    let rest = in_use.get(&state).and_then(Weak::upgrade);
    let rest = rest.unwrap_or_else(|| {
        let rest = Arc::new(Continuation {
            model: model.clone(),
            continuations: continuations.clone(),
            state: state.clone(),
        });
        in_use.retain(|_, continuation| continuation.strong_count() > 0);
        in_use.insert(state, Arc::downgrade(&rest));
        rest
    });
    Ok((
        live_outs.outputs.iter().map(|output| output.id).collect(),
        rest,
    ))
}

struct LiveOuts<'a> {
    tracer: &'a Tracer<'a>,
    outputs: Vec<Value<'a>>,
    positions: HashMap<ValueId, usize>,
    symbols: BTreeSet<Symbol>,
}

impl LiveOuts<'_> {
    fn add(&mut self, item: &Item) -> Result<LiveValue> {
        let value = match item {
            Item::Absent => return Ok(LiveValue::Absent),
            Item::Sequence(items) => {
                let items = items.iter().map(|item| self.add(item));
                return items.collect::<Result<_>>().map(LiveValue::Sequence);
            }
            Item::Stacked(rows) => {
                return Ok(LiveValue::Stacked(Box::new(
                    self.add(&Item::Tensor(*rows))?,
                )));
            }
            Item::Ragged(parts) => {
                let [elements, layout] = parts.map(|part| self.add(&Item::Tensor(part)));
                return Ok(LiveValue::Ragged(Box::new([elements?, layout?])));
            }
            Item::Map(parts) => {
                let parts = [self.add(&parts[0])?, self.add(&parts[1])?];
                return Ok(LiveValue::Map(Box::new(parts)));
            }
            Item::Coded(dtype, id) => {
                return Ok(LiveValue::Coded(
                    *dtype,
                    Box::new(self.add(&Item::Tensor(*id))?),
                ));
            }
            Item::Tensor(id) => self.tracer.value(*id),
        };
        if let Some(constant) = value.as_constant() {
            return Ok(LiveValue::Constant(constant));
        }
        if value.dependence() == Dependence::Sizes {
            let dims = value.to_dims()?;
            self.symbols.extend(dims.iter().flat_map(Dim::symbols));
            return Ok(LiveValue::Sizes(value.ty(), dims));
        }
        let position = self.positions.entry(value.id).or_insert_with(|| {
            self.outputs.push(value);
            self.outputs.len() - 1
        });
        Ok(LiveValue::Input(*position))
    }
}

impl Source for Continuation {
    fn specialize(&self, arguments: &[&dyn Argument]) -> Result<Stage> {
        let state = &self.state;
        ensure!(
            arguments.len() == state.inputs.len() + state.unbound_symbols.len().min(1),
            InvalidInput,
            "a stage takes the outputs of the one before it"
        );
        let tracer = Tracer::new("stage")?;
        let (mut inputs, mut symbols) = (Vec::new(), BTreeMap::new());
        for (position, (sizes, &argument)) in state.inputs.iter().zip(arguments).enumerate() {
            let open = vec![None; argument.shape().len()];
            let sizes = sizes.as_ref().unwrap_or(&open);
            let names: Vec<_> = sizes.iter().map(|size| format!("{size:?}")).collect();
            let axes = sizes.iter().zip(&names).map(|(size, name)| match size {
                None => InputAxis::Dynamic,
                Some(size) if size.as_constant().is_some() => InputAxis::Static,
                Some(_) => InputAxis::Named(name),
            });
            let axes: Vec<_> = axes.collect();
            let input = tracer.input(&format!("carried_{position}"), argument, &axes);
            let sizes = sizes.iter().zip(input.shape());
            symbols.extend(sizes.filter_map(|(old, new)| Some((old.as_ref()?.as_symbol()?, new))));
            inputs.push(input);
        }
        if let Some(&argument) = arguments.get(inputs.len()) {
            let sizes = tracer
                .input("sizes", argument, &[InputAxis::Static])
                .to_dims()?;
            symbols.extend(state.unbound_symbols.iter().copied().zip(sizes));
        }

        let importer = Importer::new(&self.model, &tracer, state.unfinished.clone());
        for (slot, live) in &state.slots {
            let item = restore(live, &tracer, &inputs, &symbols);
            importer.slots.borrow_mut().insert(*slot, item);
        }
        importer.run_stage(Vec::new(), &self.model, &self.continuations)
    }
}

fn restore<'a>(
    live: &LiveValue,
    tracer: &'a Tracer<'a>,
    inputs: &[Value<'a>],
    symbols: &BTreeMap<Symbol, Dim>,
) -> Item {
    match live {
        LiveValue::Absent => Item::Absent,
        LiveValue::Input(position) => inputs[*position].into(),
        LiveValue::Constant(constant) => tracer.constant(constant.clone()).into(),
        LiveValue::Coded(dtype, codes) => match restore(codes, tracer, inputs, symbols) {
            Item::Tensor(id) => Item::Coded(*dtype, id),
            other => other,
        },
        LiveValue::Sequence(items) => {
            let items = items
                .iter()
                .map(|item| restore(item, tracer, inputs, symbols));
            Item::Sequence(items.collect())
        }
        LiveValue::Stacked(rows) => match restore(rows, tracer, inputs, symbols) {
            Item::Tensor(rows) => Item::Stacked(rows),
            other => other,
        },
        LiveValue::Ragged(parts) => {
            match (parts.each_ref()).map(|part| restore(part, tracer, inputs, symbols)) {
                [Item::Tensor(elements), Item::Tensor(layout)] => Item::Ragged([elements, layout]),
                [other, _] => other,
            }
        }
        LiveValue::Map(parts) => {
            let [keys, values] = parts
                .each_ref()
                .map(|part| restore(part, tracer, inputs, symbols));
            Item::map(keys, values)
        }
        LiveValue::Sizes(ty, dims) => {
            let renamed = |dim: &Dim| dim.substitute(&|symbol| symbols.get(&symbol).cloned());
            let dims: Vec<_> = dims.iter().map(renamed).collect();
            tracer.vector(ty.dtype, &dims).reshape(&ty.shape).into()
        }
    }
}
