//! The ledger behind weight budgets.

use std::collections::HashSet;

use tachylite_ir::Constant;

/// The distinct constants on each site.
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
    pub fn new(site_count: usize) -> Self {
        Self(vec![Account::default(); site_count])
    }

    pub fn bytes(&self, site: usize) -> u64 {
        self.0[site].bytes
    }

    /// The bytes that adding the constants would add.
    pub fn cost(&self, site: usize, constants: &[&Constant]) -> u64 {
        let new = constants
            .iter()
            .filter(|constant| !self.0[site].constants.contains(constant));
        let distinct: HashSet<_> = new.collect();
        distinct
            .into_iter()
            .map(|constant| bytes_of(constant))
            .sum()
    }

    pub fn add(&mut self, site: usize, constant: &Constant) {
        let account = &mut self.0[site];
        if account.constants.insert(constant.clone()) {
            account.bytes += bytes_of(constant);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        for (site, account) in other.0.iter().enumerate() {
            for constant in &account.constants {
                self.add(site, constant);
            }
        }
    }
}
