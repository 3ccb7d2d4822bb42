//! Def-use chains: the users of each value.

use tachylite_ir::{Module, ValueId};

/// The uses of each value of a module.
pub(crate) struct Users {
    instructions: Vec<Vec<ValueId>>,
    outputs: Vec<usize>,
}

impl Users {
    pub fn new(module: &Module) -> Self {
        let mut users = Self {
            instructions: vec![Vec::new(); module.len()],
            outputs: vec![0; module.len()],
        };
        for (value, instruction) in module.iter() {
            for input in &instruction.inputs {
                users.instructions[input.index()].push(value);
            }
        }
        for output in module.outputs() {
            users.outputs[output.index()] += 1;
        }
        users
    }

    /// The instructions that use the value, once for each use.
    pub fn of(&self, value: ValueId) -> &[ValueId] {
        &self.instructions[value.index()]
    }

    pub fn is_output(&self, value: ValueId) -> bool {
        self.outputs[value.index()] > 0
    }

    /// The number of uses, as an output included.
    pub fn count(&self, value: ValueId) -> usize {
        self.of(value).len() + self.outputs[value.index()]
    }

    /// The instruction that makes the only use of the value.
    pub fn only(&self, value: ValueId) -> Option<ValueId> {
        (self.of(value).first().copied()).filter(|_| self.count(value) == 1)
    }

    /// For each value, the number of uses when a transparent user counts as all of its own.
    pub fn counts_through(
        &self,
        module: &Module,
        is_transparent: impl Fn(ValueId) -> bool,
    ) -> Vec<usize> {
        let mut counts = self.outputs.clone();
        for (value, instruction) in module.iter().rev() {
            let weight = match is_transparent(value) {
                true => counts[value.index()],
                false => 1,
            };
            for input in &instruction.inputs {
                counts[input.index()] += weight;
            }
        }
        counts
    }
}
