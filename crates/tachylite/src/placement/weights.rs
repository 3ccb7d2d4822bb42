//! Accounting for weight budgets.

use std::collections::HashSet;

use tachylite_ir::Constant;

/// The distinct constants on each target.
#[derive(Clone)]
pub(crate) struct WeightUsage(Vec<Usage>);

#[derive(Clone, Default)]
struct Usage {
    constants: HashSet<Constant>,
    bytes: u64,
}

/// Every target keeps a quantised matrix compressed if it comes in whole blocks of so many rows.
const COMPRESSED_BLOCK: usize = 32;

/// What a weight takes on a target. Any other quantised weight may become floats, and counts as those.
pub(super) fn bytes_of(constant: &Constant) -> u64 {
    let compressed = constant.as_quantized().filter(|quantized| {
        let [.., depth, columns] = *constant.shape() else {
            return false;
        };
        depth.is_multiple_of(COMPRESSED_BLOCK)
            && columns >= COMPRESSED_BLOCK
            && quantized.is_constant_within(constant.shape().len() - 2, COMPRESSED_BLOCK)
    });
    match compressed {
        Some(quantized) => quantized.bytes() as u64,
        None => constant.dtype().bytes_for(constant.count()) as u64,
    }
}

impl WeightUsage {
    pub fn new(target_count: usize) -> Self {
        Self(vec![Usage::default(); target_count])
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
        let usage = &mut self.0[target];
        if usage.constants.insert(constant.clone()) {
            usage.bytes += bytes_of(constant);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        for (target, usage) in other.0.iter().enumerate() {
            for constant in &usage.constants {
                self.add(target, constant);
            }
        }
    }
}
