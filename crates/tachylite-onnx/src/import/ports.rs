//! A model's inputs as parameters, and its outputs as results.

use std::collections::BTreeSet;

use tachylite_frontend::Value;
use tachylite_ir::{Argument, InputAxis, Result, ValueId, ensure};

use super::{Importer, Item};
use crate::host_value::{Entry, Manifest, too_few_tensors};
use crate::model::{Container, Extent, Port};

impl<'a> Importer<'a> {
    pub(super) fn inputs(
        &self,
        arguments: &[&'a dyn Argument],
        pinned: &BTreeSet<String>,
    ) -> Result<Vec<Item>> {
        let Some(slot) = self.model.seed_argument() else {
            return self.declared_inputs(arguments, pinned);
        };
        let (&seed, arguments) = arguments.split_last().ok_or_else(too_few_tensors)?;
        let items = self.declared_inputs(arguments, pinned)?;
        let mut name = String::from("seed");
        while self.model.inputs.iter().any(|port| port.name == name) {
            name.push('_');
        }
        let seed = self.tracer.input(&name, seed, &[]);
        self.slots.borrow_mut().insert(slot, seed.into());
        Ok(items)
    }

    fn declared_inputs(
        &self,
        arguments: &[&'a dyn Argument],
        pinned: &BTreeSet<String>,
    ) -> Result<Vec<Item>> {
        let ports = &self.model.inputs;
        if self.model.is_plain() {
            ensure!(
                arguments.len() == ports.len(),
                InvalidInput,
                "the model takes {} inputs, not {}",
                ports.len(),
                arguments.len()
            );
            let input = |(port, &argument): (&Port, _)| {
                self.parameter(&port.name, port, argument, pinned).into()
            };
            return Ok(ports.iter().zip(arguments).map(input).collect());
        }

        let (&last, arguments) = arguments.split_last().ok_or_else(too_few_tensors)?;
        let manifest = Manifest::read(&last.contents()?)?;
        let mut arguments = arguments.iter().enumerate();
        let mut items = Vec::new();
        for (port, entry) in ports.iter().zip(&manifest.entries) {
            let mut port = port.clone();
            if let Some(shape) = port.shape.as_mut().filter(|_| entry.is_stacked) {
                shape.insert(0, Extent::Unknown);
            }
            let mut next = || {
                let (position, &argument) = arguments.next()?;
                Some(self.parameter(
                    &format!("{}#{position}", port.name),
                    &port,
                    argument,
                    pinned,
                ))
            };
            items.push(assemble(entry, &mut next)?);
        }
        self.tracer
            .input("manifest", last, &[InputAxis::Static])
            .contents()?;
        Ok(items)
    }

    fn parameter(
        &self,
        name: &str,
        port: &Port,
        argument: &'a dyn Argument,
        pinned: &BTreeSet<String>,
    ) -> Value<'a> {
        let rank = argument.shape().len();
        let is_map = matches!(port.containers.last(), Some(Container::Map(_)));
        // Files often declare the shape of one member of a sequence as that of all.
        // A scalar may come with axes, which it keeps, as in onnxruntime.
        let is_binding = |shape: &[Extent]| port.containers.is_empty() && !shape.is_empty();
        let extents = (port.shape.as_ref())
            .filter(|shape| is_binding(shape) || (shape.len() == rank && !is_map));
        let axes = match extents {
            Some(extents) => extents.iter().map(|extent| axis(extent, pinned)).collect(),
            None => vec![InputAxis::Dynamic; rank],
        };
        self.tracer.input(name, argument, &axes)
    }

    pub(super) fn outputs(&self, items: &[Item]) -> Result<Vec<ValueId>> {
        if self.model.is_plain() {
            let output = |(item, port): (_, &Port)| match self.tensor(item) {
                Ok(value) => Ok(value.id),
                Err(error) => Err(error.context(format_args!("the output {:?}", port.name))),
            };
            return items.iter().zip(&self.model.outputs).map(output).collect();
        }
        let mut results = Vec::new();
        let entries = items
            .iter()
            .map(|item| self.take_apart(item, &mut results))
            .collect();
        results.push(self.tracer.constant(Manifest::write(entries)).id);
        Ok(results)
    }

    fn take_apart(&self, item: &Item, results: &mut Vec<ValueId>) -> Entry {
        let (dtype, id) = match item {
            Item::Tensor(id) => (self.tracer.value(*id).dtype(), id),
            Item::Coded(dtype, id) => (*dtype, id),
            Item::Absent => return Entry::default(),
            Item::Sequence(members) => {
                let members = members
                    .iter()
                    .map(|member| self.take_apart(member, results));
                return Entry::sequence(members.collect());
            }
            Item::Stacked(rows) => {
                return self.take_apart(&Item::Tensor(*rows), results).stacked();
            }
            Item::Ragged(parts) => {
                results.extend(parts);
                return Entry::ragged();
            }
            Item::Map(parts) => {
                let [keys, values] = parts.each_ref().map(|part| self.take_apart(part, results));
                return Entry::map(keys, values);
            }
        };
        results.push(*id);
        Entry::tensor(dtype)
    }
}

fn axis<'a>(extent: &'a Extent, pinned: &BTreeSet<String>) -> InputAxis<'a> {
    match extent {
        Extent::Named(name) if !pinned.contains(name) => InputAxis::Named(name),
        Extent::Named(_) | Extent::Fixed(_) => InputAxis::Static,
        Extent::Unknown => InputAxis::Dynamic,
    }
}

fn assemble<'a>(entry: &Entry, next: &mut dyn FnMut() -> Option<Value<'a>>) -> Result<Item> {
    Ok(match entry.dtype()? {
        Some(_) if entry.is_stacked => Item::Stacked(next().ok_or_else(too_few_tensors)?.id),
        Some(dtype) => Item::of_type(dtype, next().ok_or_else(too_few_tensors)?),
        None if entry.is_sequence => {
            let members = entry.members.iter().map(|member| assemble(member, next));
            Item::Sequence(members.collect::<Result<_>>()?)
        }
        None if let [keys, values] = &entry.members[..] => {
            Item::map(assemble(keys, next)?, assemble(values, next)?)
        }
        None => Item::Absent,
    })
}
