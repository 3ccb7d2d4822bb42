//! Computing in other number formats than a model's own. Unlike the other passes, these change
//! results, so they run only when a user asks.

mod calibrated;
mod half;
mod layer;
mod operands;
mod ranges;
mod weight_only;
mod widen;

use std::collections::BTreeSet;

use tachylite_ir::{Instruction, Module, ValueId};

pub use self::calibrated::quantize_layers;
pub use self::half::convert_to_half;
pub use self::layer::contractions;
pub use self::operands::narrow_operands;
pub use self::ranges::{Ranges, observe_ranges};
pub use self::weight_only::{quantize_tables, quantize_weights};
pub use self::widen::convert_to_f32;

/// Whether a contraction of a module is quicker with narrow operands.
pub type Gains<'a> = &'a dyn Fn(&Module, ValueId) -> bool;

/// The instructions that a conversion may touch.
#[derive(Clone, Copy, Debug)]
pub enum Scope<'a> {
    /// All but those that come from nodes with these names.
    Except(&'a BTreeSet<String>),
    /// This very instruction of the module, to learn how much error it causes.
    Only(&'a Instruction),
    /// None, to learn what a conversion does besides.
    Nothing,
}

impl Scope<'_> {
    /// Every instruction.
    pub const ALL: Scope<'static> = Scope::Except(&BTreeSet::new());

    fn includes(self, instruction: &Instruction) -> bool {
        match self {
            Self::Except(names) => {
                (instruction.origin.as_ref()).is_none_or(|origin| !names.contains(&*origin.name))
            }
            Self::Only(chosen) => std::ptr::eq(chosen, instruction),
            Self::Nothing => false,
        }
    }
}
