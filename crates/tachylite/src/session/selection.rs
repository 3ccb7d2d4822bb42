//! Runs that want only some outputs, or only the changed part of some. Each such set has a session of
//! the model pruned to it, which shares the whole one's targets, weights and plan cache.

use std::sync::Arc;

use parking_lot::Mutex;
use tachylite_ir::{Result, ensure};

use super::Session;
use crate::execute::Context;
use crate::{Outputs, Value, arguments};

/// The most sets of outputs that a session remembers.
const MAX_SELECTIONS: usize = 16;

/// The pruned sessions, least recently used first.
#[derive(Default)]
pub(super) struct Selections(Mutex<Vec<(Selection, Arc<Session>)>>);

/// Positions among the model's outputs, in order.
#[derive(PartialEq)]
struct Selection {
    outputs: Vec<usize>,
    in_place: Vec<usize>,
}

/// Where a caller wants an output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(
    not(feature = "onnx"),
    expect(dead_code, reason = "only `compat` chooses")
)]
pub enum Location {
    /// On the host, unless a target's offload copy is off.
    Default,
    /// On the host.
    Host,
    /// On one of the session's devices, if it has any.
    Device,
    /// On the host, where the caller writes it over the start of each axis of an input. It may be shorter
    /// than that along one axis.
    InPlace,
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
        let in_place =
            |&(position, place): &(usize, _)| (place == Location::InPlace).then_some(position);
        if wanted.iter().map(|&(position, _)| position).eq(0..count)
            && wanted.iter().find_map(in_place).is_none()
        {
            return self.run_to(inputs, wanted.iter().map(|&(_, place)| place), context);
        }
        // Of two requests for one output, the one that needs all of it counts.
        let mut distinct = wanted.to_vec();
        distinct.sort_by_key(|request| (request.0, in_place(request)));
        distinct.dedup_by_key(|&mut (position, _)| position);
        ensure!(
            distinct.last().is_some_and(|&(last, _)| last < count),
            InvalidInput,
            "a run needs one or more of the model's {count} outputs"
        );
        let selection = Selection {
            outputs: distinct.iter().map(|&(position, _)| position).collect(),
            in_place: distinct.iter().filter_map(in_place).collect(),
        };
        let locations = distinct.iter().map(|&(_, place)| place);
        let values = match selection.outputs.len() == count && selection.in_place.is_empty() {
            true => self.run_to(inputs, locations, context),
            false => self.pruned(selection)?.run_to(inputs, locations, context),
        }?;
        let value = |&(position, _): &(usize, _)| {
            values[distinct.partition_point(|&(other, _)| other < position)].clone()
        };
        Ok(wanted.iter().map(value).collect())
    }

    fn pruned(&self, selection: Selection) -> Result<Arc<Self>> {
        let mut known = self.selections.0.lock();
        let session = match known.iter().position(|(other, _)| *other == selection) {
            Some(index) => known.remove(index).1,
            None => Arc::new(self.prune(&selection)?),
        };
        if known.len() == MAX_SELECTIONS {
            known.remove(0);
        }
        known.push((selection, session.clone()));
        Ok(session)
    }

    fn prune(&self, selection: &Selection) -> Result<Self> {
        let model = self
            .model
            .with_outputs(&selection.outputs, &selection.in_place)?;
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
