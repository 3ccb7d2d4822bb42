//! The ledger behind weight budgets.

use std::collections::HashSet;

use tachylite_ir::Constant;

/// The distinct constants on each target.
#[derive(Clone)]
pub(crate) struct Weights(Vec<Account>);

#[derive(Clone, Default)]
struct Account {
    constants: HashSet<Constant>,
    bytes: u64,
}

pub(super) fn bytes_of(constant: &Constant) -> u64 {
    constant.dtype().bytes_for(constant.count()) as u64
}

impl Weights {
    pub fn new(target_count: usize) -> Self {
        Self(vec![Account::default(); target_count])
    }

    pub fn bytes(&self, target: usize) -> u64 {
        self.0[target].bytes
    }

    /// The bytes that adding the constants would add.
    pub fn cost(&self, target: usize, constants: &[&Constant]) -> u64 {
        let new = constants
            .iter()
            .filter(|constant| !self.0[target].constants.contains(constant));
        let distinct: HashSet<_> = new.collect();
        distinct
            .into_iter()
            .map(|constant| bytes_of(constant))
            .sum()
    }

    pub fn add(&mut self, target: usize, constant: &Constant) {
        let account = &mut self.0[target];
        if account.constants.insert(constant.clone()) {
            account.bytes += bytes_of(constant);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        for (target, account) in other.0.iter().enumerate() {
            for constant in &account.constants {
                self.add(target, constant);
            }
        }
    }
}
