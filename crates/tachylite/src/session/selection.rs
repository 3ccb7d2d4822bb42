//! Runs that want only some outputs. Each such set has a session of the model pruned to it, which
//! shares the whole one's targets, weights and plan cache.

use std::sync::Arc;

use parking_lot::Mutex;
use tachylite_ir::{Result, ensure};

use super::Session;
use crate::execute::Context;
use crate::{Outputs, Value, arguments};

/// The most sets of outputs that a session remembers.
const MAX_SELECTIONS: usize = 16;

/// The pruned sessions by the positions of their outputs, least recently used first.
#[derive(Default)]
pub(super) struct Selections(Mutex<Vec<(Vec<usize>, Arc<Session>)>>);

/// Where a caller wants an output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    /// On the host, unless a target's offload copy is off.
    Default,
    /// On the host.
    Host,
    /// On one of the session's devices, if it has any.
    Device,
}

impl Session {
    /// As [`Session::run`], but gives only the named outputs, in that order. Nothing is computed that
    /// they do not need.
    ///
    /// ```
    /// # use tachylite::{Session, Tensor};
    /// # let session = Session::load("examples/dense.onnx")?;
    /// let outputs = session.run_for([("x", Tensor::new([1, 2], [5.0_f32, 2.0])?)], ["y"])?;
    /// assert_eq!(outputs[0].as_slice::<f32>()?, [3.0]);
    /// # Ok::<(), tachylite::Error>(())
    /// ```
    pub fn run_for(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Value>)>,
        outputs: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Outputs> {
        let (inputs, all) = (
            arguments::in_order(&self.inputs, inputs)?,
            self.model.outputs(),
        );
        let find = |name: &str| Ok((arguments::position(all, name, "output")?, Location::Default));
        let wanted = outputs.into_iter().map(|name| find(name.as_ref()));
        let wanted = wanted.collect::<Result<Vec<_>>>()?;
        Ok(Outputs {
            values: self.run_selected(&inputs, &wanted, &Context::new(&self.counters))?,
            ports: (wanted.iter().map(|&(position, _)| all[position].clone())).collect(),
        })
    }

    /// The outputs at some positions, in any order. One that is named twice is computed once.
    pub(crate) fn run_selected(
        &self,
        inputs: &[Value],
        wanted: &[(usize, Location)],
        context: &Context<'_>,
    ) -> Result<Vec<Value>> {
        let count = self.model.outputs.len();
        if wanted.iter().map(|&(position, _)| position).eq(0..count) {
            return self.run_to(inputs, wanted.iter().map(|&(_, place)| place), context);
        }
        let mut distinct = wanted.to_vec();
        distinct.sort_by_key(|&(position, _)| position);
        distinct.dedup_by_key(|&mut (position, _)| position);
        let (positions, locations): (Vec<_>, Vec<_>) = distinct.into_iter().unzip();
        ensure!(
            positions.last().is_some_and(|&last| last < count),
            InvalidInput,
            "a run needs one or more of the model's {count} outputs"
        );
        let values = match positions.len() == count {
            true => self.run_to(inputs, locations.into_iter(), context),
            false => (self.pruned(&positions)?).run_to(inputs, locations.into_iter(), context),
        }?;
        let value = |&(position, _): &(usize, _)| {
            values[positions.partition_point(|&other| other < position)].clone()
        };
        Ok(wanted.iter().map(value).collect())
    }

    fn pruned(&self, positions: &[usize]) -> Result<Arc<Self>> {
        let mut known = self.selections.0.lock();
        let entry = match known.iter().position(|(other, _)| other == positions) {
            Some(index) => known.remove(index),
            None => (positions.to_vec(), Arc::new(self.prune(positions)?)),
        };
        if known.len() == MAX_SELECTIONS {
            known.remove(0);
        }
        Ok(known.push_mut(entry).1.clone())
    }

    fn prune(&self, positions: &[usize]) -> Result<Self> {
        let model = self.model.with_outputs(positions)?;
        let source = model.source(self.options.pinned_names())?;
        let declared = super::declared_arguments(&model, &self.inputs);
        let engines = (self.engines.iter())
            .map(|engine| engine.with_source(source.clone(), declared.clone()));
        Ok(Self {
            engines: engines.collect(),
            model,
            selections: Arc::default(),
            ..self.clone()
        })
    }
}
