//! The values of a saved program, by their numbers in its file.
//!
//! A number is the position of the call that gave the value, with one exception in files of release
//! 0.1.0. A `broadcast` that changed nothing gave back its input there, and every use of that input,
//! earlier ones too, was saved under the broadcast's number. The input's own number is then never used,
//! which is how it is found again.

use std::collections::{HashMap, HashSet};

use tachylite_ir::{Result, bail, ensure};

use super::ValueId;
use super::call_log::SavedCall;

#[derive(Default)]
pub(super) struct Numbering {
    values: Vec<ValueId>,
    /// The numbers that some call uses.
    used: HashSet<usize>,
    /// The numbers of the calls of `broadcast`.
    broadcasts: HashSet<usize>,
    /// The values so far whose own numbers no call uses.
    unused: Vec<ValueId>,
    /// The inputs of broadcasts that are still to come.
    aliases: HashMap<usize, ValueId>,
}

impl Numbering {
    pub fn new(calls: &[SavedCall]) -> Self {
        let (mut numbering, mut number) = (Self::default(), 0);
        for call in calls {
            match call {
                SavedCall::Module { .. } => {}
                SavedCall::Return { values, .. } => numbering.used.extend(values),
                SavedCall::Parameter { .. } | SavedCall::Literal { .. } => number += 1,
                SavedCall::Instruction {
                    operator, inputs, ..
                } => {
                    numbering.used.extend(inputs);
                    if operator == "broadcast" {
                        numbering.broadcasts.insert(number);
                    }
                    number += 1;
                }
            }
        }
        numbering
    }

    /// Gives the next number to a value.
    pub fn push(&mut self, value: ValueId) {
        if !self.used.contains(&self.values.len()) {
            self.unused.push(value);
        }
        self.values.push(value);
    }

    pub fn values(&mut self, numbers: &[usize]) -> Result<Vec<ValueId>> {
        numbers.iter().map(|&number| self.value(number)).collect()
    }

    fn value(&mut self, number: usize) -> Result<ValueId> {
        if let Some(&value) = self.values.get(number).or(self.aliases.get(&number)) {
            return Ok(value);
        }
        ensure!(
            self.broadcasts.contains(&number),
            InvalidModel,
            "a value is used before it is added"
        );
        let [input] = self.unused[..] else {
            bail!(
                InvalidModel,
                "release 0.1.0 did not record the input of a `broadcast` that changes nothing, \
                 and no one value fits; build and save the program again"
            );
        };
        self.unused.clear();
        self.aliases.insert(number, input);
        Ok(input)
    }
}
