//! Running a program on symbolic tensors.
//!
//! Nodes run in order and append to one module. A node that needs the elements of a computed
//! tensor waits, and so does all that depends on it; everything else still runs. The stage then
//! ends, and what is left becomes the source of the next one (see `carry`).

mod carry;
mod node;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;
use std::sync::Arc;

use tachylite_ir::{Argument, Axis, Result, Source, Stage, ValueId, bail, ensure, error};

use crate::program::{BodyId, Extent, Program, Slot, Step};
use crate::vocabulary::{Tape, Value, without_dead_code};
use carry::Remainders;
pub(crate) use node::{Node, Outputs};

/// What a slot holds. An optional that has a value is just that value.
#[derive(Clone)]
pub(crate) enum Item {
    Tensor(ValueId),
    Sequence(Rc<[Item]>),
    Absent,
}

impl From<Value<'_>> for Item {
    fn from(value: Value<'_>) -> Self {
        Self::Tensor(value.id)
    }
}

/// For each body that has been left half done, the positions of the steps still to run.
type Unfinished = BTreeMap<BodyId, Vec<usize>>;

/// The state of one specialisation.
pub(crate) struct Importer<'a> {
    program: &'a Program,
    tape: &'a Tape<'a>,
    slots: RefCell<HashMap<Slot, Item>>,
    unfinished: RefCell<Unfinished>,
}

pub(crate) fn source(program: Arc<Program>, pinned: BTreeSet<String>) -> Arc<dyn Source> {
    Arc::new(WholeGraph {
        remainders: Arc::default(),
        program,
        pinned,
    })
}

struct WholeGraph {
    program: Arc<Program>,
    pinned: BTreeSet<String>,
    remainders: Arc<Remainders>,
}

impl WholeGraph {
    fn axis<'a>(&self, extent: &'a Extent) -> Axis<'a> {
        match extent {
            Extent::Named(name) if !self.pinned.contains(name) => Axis::Named(name),
            Extent::Named(_) | Extent::Fixed(_) => Axis::Fixed,
            Extent::Unknown => Axis::Free,
        }
    }
}

impl Source for WholeGraph {
    fn specialize(&self, arguments: &[&dyn Argument]) -> Result<Stage> {
        let ports = &self.program.inputs;
        ensure!(
            arguments.len() == ports.len(),
            InvalidInput,
            "the model takes {} inputs, not {}",
            ports.len(),
            arguments.len()
        );
        let tape = Tape::new("main")?;
        let importer = Importer::new(&self.program, &tape, Unfinished::new());
        let inputs = ports.iter().zip(arguments).map(|(port, &argument)| {
            let axes = match &port.shape {
                Some(extents) => extents.iter().map(|extent| self.axis(extent)).collect(),
                None => vec![Axis::Free; argument.shape().len()],
            };
            tape.input(&port.name, argument, &axes).into()
        });
        let inputs = inputs.collect();
        importer.run_stage(inputs, &self.program, &self.remainders)
    }
}

impl<'a> Importer<'a> {
    fn new(program: &'a Program, tape: &'a Tape<'a>, unfinished: Unfinished) -> Self {
        Self {
            program,
            tape,
            slots: RefCell::default(),
            unfinished: RefCell::new(unfinished),
        }
    }

    fn run_stage(
        &'a self,
        inputs: Vec<Item>,
        program: &Arc<Program>,
        remainders: &Arc<Remainders>,
    ) -> Result<Stage> {
        self.tape.check()?;
        let (outputs, rest) = match self.run(program.main, inputs) {
            Ok(items) => {
                let outputs = items.iter().map(|item| Ok(self.tensor(item)?.id));
                (outputs.collect::<Result<_>>()?, None)
            }
            Err(_) if self.tape.is_waiting() => {
                self.tape.recover();
                let (outputs, rest) = carry::remainder(self, program, remainders)?;
                (outputs, Some(rest))
            }
            Err(error) => return Err(error),
        };
        let stage = self.tape.finish(&outputs)?;
        Ok(Stage {
            module: without_dead_code(&stage.module)?,
            rest,
            ..stage
        })
    }

    fn tensor(&self, item: &Item) -> Result<Value<'a>> {
        match item {
            Item::Tensor(id) => Ok(self.tape.value(*id)),
            Item::Sequence(_) => bail!(InvalidModel, "expected a tensor, not a sequence"),
            Item::Absent => bail!(InvalidModel, "expected a tensor, not an empty optional"),
        }
    }

    fn is_ready(&self, slot: Slot) -> bool {
        self.slots.borrow().contains_key(&slot) || self.program.initializers.contains_key(&slot)
    }

    fn read(&self, slot: Slot) -> Option<Item> {
        if let Some(item) = self.slots.borrow().get(&slot) {
            return Some(item.clone());
        }
        let constant = self.program.initializers.get(&slot)?;
        let item = Item::from(self.tape.constant(constant.clone()));
        if self.tape.check().is_ok() {
            self.slots.borrow_mut().insert(slot, item.clone());
        }
        Some(item)
    }

    /// Runs a body on `inputs`, or goes on with it if an earlier stage left it half done.
    fn run(&'a self, id: BodyId, inputs: Vec<Item>) -> Result<Vec<Item>> {
        let body = &self.program.bodies[id.0];
        let resumed = self.unfinished.borrow_mut().remove(&id);
        if resumed.is_none() {
            require!(
                inputs.len() == body.inputs.len(),
                "the subgraph takes {} inputs, not {}",
                body.inputs.len(),
                inputs.len()
            );
            let mut slots = self.slots.borrow_mut();
            // What an earlier trip of a loop left behind must not pass for ready.
            for step in &body.steps {
                for slot in step.outputs.iter().flatten().chain([&step.saved]) {
                    slots.remove(slot);
                }
            }
            slots.extend(body.inputs.iter().copied().zip(inputs));
        }

        let mut waiting = Vec::new();
        for position in resumed.unwrap_or_else(|| (0..body.steps.len()).collect()) {
            let step = &body.steps[position];
            let is_ready = waiting.is_empty() || step.reads().all(|slot| self.is_ready(slot));
            if !is_ready || !self.try_step(step)? {
                waiting.push(position);
            }
        }
        if !waiting.is_empty() {
            self.unfinished.borrow_mut().insert(id, waiting);
            return Err(self.tape.wait());
        }
        let output = |&slot| {
            self.read(slot)
                .ok_or_else(|| error!(Internal, "an output is missing"))
        };
        body.outputs.iter().map(output).collect()
    }

    /// Runs a node, and says whether it finished or has to wait.
    fn try_step(&'a self, step: &'a Step) -> Result<bool> {
        self.tape.check()?;
        let outer = self.tape.set_origin(Some(step.origin.clone()));
        let lowered = (step.lowering)(Node::new(self, step));
        let stored = (self.tape.check().and(lowered)).and_then(|items| self.store(step, items));
        self.tape.set_origin(outer);
        if self.tape.is_waiting() {
            self.tape.recover();
            return Ok(false);
        }
        stored.map(|()| true).map_err(|error| {
            // The message travels in the result from here on, gaining each enclosing node's name.
            self.tape.recover();
            error.context(&step.origin)
        })
    }

    fn store(&self, step: &Step, items: Vec<Item>) -> Result<()> {
        require!(
            step.outputs.iter().skip(items.len()).all(Option::is_none),
            "has {} outputs, not {}",
            items.len(),
            step.outputs.len()
        );
        for (slot, item) in step.outputs.iter().zip(items) {
            let Some(slot) = slot else { continue };
            let item = match item {
                Item::Tensor(id) => self.tape.value(id).respelled()?.into(),
                other => other,
            };
            self.slots.borrow_mut().insert(*slot, item);
        }
        self.tape.check()
    }
}
