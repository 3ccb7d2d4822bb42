//! What one stage hands to the next.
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
use crate::host_value::Strings;
use crate::model::{Model, Slot};

/// An [`Item`] between two stages.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Carried {
    /// The next stage's input at this position.
    Input(usize),
    Constant(Constant),
    Sizes(TensorType, Vec<Dim>),
    Coded(DType, Box<Carried>),
    Sequence(Vec<Carried>),
    Absent,
}

/// All that tells one remainder of a model from another. Its symbols are the finished stage's.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Handover {
    unfinished: Unfinished,
    slots: Vec<(Slot, Carried)>,
    /// The sizes of each input, but for those that may be anything.
    inputs: Vec<Vec<Option<Dim>>>,
    strings: Vec<Arc<str>>,
    /// Symbols that tracked sizes use but no input has as a size. One more input holds them.
    loose_symbols: Vec<Symbol>,
}

/// The remainders that are in use. Equal ones are one source, so that the trips of a loop share
/// their plans.
#[derive(Default)]
pub(super) struct Remainders(Mutex<HashMap<Handover, Weak<Remainder>>>);

struct Remainder {
    model: Arc<Model>,
    remainders: Arc<Remainders>,
    handover: Handover,
}

/// The outputs of a stage that has ended early, and the source that takes them.
pub(super) fn remainder<'a>(
    importer: &'a Importer<'a>,
    model: &Arc<Model>,
    remainders: &Arc<Remainders>,
) -> Result<(Vec<ValueId>, Arc<dyn Source>)> {
    let unfinished = importer.unfinished.take();
    let mut live = BTreeSet::from_iter(model.seed);
    for (id, positions) in &unfinished {
        let body = &model.bodies[id.0];
        live.extend(&body.outputs);
        for step in positions.iter().map(|&position| &body.steps[position]) {
            live.extend(step.reads().chain([step.saved]));
        }
    }

    let mut packer = Packer {
        tracer: importer.tracer,
        outputs: Vec::new(),
        positions: HashMap::new(),
        symbols: BTreeSet::new(),
    };
    let mut slots = Vec::new();
    for slot in live {
        let item = importer.slots.borrow().get(&slot).cloned();
        if let Some(item) = item.filter(|_| !model.initializers.contains_key(&slot)) {
            slots.push((slot, packer.pack(&item)?));
        }
    }
    let inputs: Vec<_> = packer
        .outputs
        .iter()
        .map(|output| output.guarded_sizes())
        .collect();
    for size in inputs.iter().flatten().flatten() {
        packer
            .symbols
            .retain(|&symbol| size.as_symbol() != Some(symbol));
    }
    let loose_symbols = Vec::from_iter(packer.symbols);
    if !loose_symbols.is_empty() {
        let dims: Vec<_> = loose_symbols.iter().map(|&symbol| symbol.into()).collect();
        packer
            .outputs
            .push(importer.tracer.vector(DType::I64, &dims));
    }

    let handover = Handover {
        unfinished,
        slots,
        inputs,
        strings: importer.strings.borrow().list().to_vec(),
        loose_symbols,
    };
    let mut in_use = remainders.0.lock().unwrap_or_else(PoisonError::into_inner);
    let rest = in_use.get(&handover).and_then(Weak::upgrade);
    let rest = rest.unwrap_or_else(|| {
        let rest = Arc::new(Remainder {
            model: model.clone(),
            remainders: remainders.clone(),
            handover: handover.clone(),
        });
        in_use.retain(|_, remainder| remainder.strong_count() > 0);
        in_use.insert(handover, Arc::downgrade(&rest));
        rest
    });
    Ok((
        packer.outputs.iter().map(|output| output.id).collect(),
        rest,
    ))
}

struct Packer<'a> {
    tracer: &'a Tracer<'a>,
    outputs: Vec<Value<'a>>,
    positions: HashMap<ValueId, usize>,
    symbols: BTreeSet<Symbol>,
}

impl Packer<'_> {
    fn pack(&mut self, item: &Item) -> Result<Carried> {
        let value = match item {
            Item::Absent => return Ok(Carried::Absent),
            Item::Sequence(items) => {
                let items = items.iter().map(|item| self.pack(item));
                return items.collect::<Result<_>>().map(Carried::Sequence);
            }
            Item::Coded(dtype, id) => {
                return Ok(Carried::Coded(
                    *dtype,
                    Box::new(self.pack(&Item::Tensor(*id))?),
                ));
            }
            Item::Tensor(id) => self.tracer.value(*id),
        };
        if let Some(constant) = value.as_constant() {
            return Ok(Carried::Constant(constant));
        }
        if value.dependence() == Dependence::Sizes {
            let dims = value.to_dims()?;
            self.symbols.extend(dims.iter().flat_map(Dim::symbols));
            return Ok(Carried::Sizes(value.ty(), dims));
        }
        let position = self.positions.entry(value.id).or_insert_with(|| {
            self.outputs.push(value);
            self.outputs.len() - 1
        });
        Ok(Carried::Input(*position))
    }
}

impl Source for Remainder {
    fn specialize(&self, arguments: &[&dyn Argument]) -> Result<Stage> {
        let handover = &self.handover;
        ensure!(
            arguments.len() == handover.inputs.len() + handover.loose_symbols.len().min(1),
            InvalidInput,
            "a stage takes the outputs of the one before it"
        );
        let tracer = Tracer::new("stage")?;
        let (mut inputs, mut symbols) = (Vec::new(), BTreeMap::new());
        for (position, (sizes, &argument)) in handover.inputs.iter().zip(arguments).enumerate() {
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
            symbols.extend(handover.loose_symbols.iter().copied().zip(sizes));
        }

        let importer = Importer::new(&self.model, &tracer, handover.unfinished.clone());
        importer.strings.replace(Strings::new(&handover.strings));
        for (slot, carried) in &handover.slots {
            let item = unpack(carried, &tracer, &inputs, &symbols);
            importer.slots.borrow_mut().insert(*slot, item);
        }
        importer.run_stage(Vec::new(), &self.model, &self.remainders)
    }
}

fn unpack<'a>(
    carried: &Carried,
    tracer: &'a Tracer<'a>,
    inputs: &[Value<'a>],
    symbols: &BTreeMap<Symbol, Dim>,
) -> Item {
    match carried {
        Carried::Absent => Item::Absent,
        Carried::Input(position) => inputs[*position].into(),
        Carried::Constant(constant) => tracer.constant(constant.clone()).into(),
        Carried::Coded(dtype, codes) => match unpack(codes, tracer, inputs, symbols) {
            Item::Tensor(id) => Item::Coded(*dtype, id),
            other => other,
        },
        Carried::Sequence(items) => {
            let items = items
                .iter()
                .map(|item| unpack(item, tracer, inputs, symbols));
            Item::Sequence(items.collect())
        }
        Carried::Sizes(ty, dims) => {
            let renamed = |dim: &Dim| dim.substitute(&|symbol| symbols.get(&symbol).cloned());
            let dims: Vec<_> = dims.iter().map(renamed).collect();
            tracer.vector(ty.dtype, &dims).reshape(&ty.shape).into()
        }
    }
}
