//! What a kernel is told when it is launched: addresses, and the values of symbolic sizes.
//!
//! Arguments are push constants. If there are too many, the rest are in the argument table, and the
//! last two push constants point to them. All are read into variables as the kernel starts, so a
//! hook inside a loop never reads the table.

use rspirv::spirv::{Op, StorageClass};
use tachylite_ir::{Check, Dim, Origin};
use tachylite_target::Buffer;

use super::writer::ids;
use super::{Emitter, Id};
use crate::driver::PUSH_CONSTANT_WORDS;
use crate::kernel::Weight;

/// The words that stay in push constants when a kernel's arguments do not all fit.
pub(crate) const PUSHED_BEFORE_OVERFLOW: usize = PUSH_CONSTANT_WORDS - 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Argument {
    /// The address of an input or output can change with every run, so these give that of the table
    /// entry that holds it.
    Input(usize),
    Output(usize),
    /// The address of a temporary, or of a weight.
    Temporary(usize),
    Weight(Weight),
    /// A symbolic size, stride or offset, as an `i32`.
    Size(Dim),
    /// The same as an `i64`.
    WideSize(Dim),
    /// The address of memory that the passes of one kernel share, and that holds nothing before.
    Scratch,
    /// The address of counters for workgroups that split a sum. They must be left at zero.
    Arrivals,
    /// The address of the run's [`Status`](super::Status).
    Status,
    /// The number by which the status names a check of this node.
    Check(Check, Option<Origin>),
}

impl Argument {
    pub(super) fn address_of(buffer: &Buffer) -> Self {
        match buffer {
            Buffer::Input(position) => Self::Input(*position),
            Buffer::Output(position) => Self::Output(*position),
            Buffer::Temporary(position) => Self::Temporary(*position),
            Buffer::Constant(constant) => Self::Weight(constant.clone().into()),
        }
    }

    fn words(&self) -> usize {
        if matches!(self, Self::Size(_) | Self::Check(..)) {
            1
        } else {
            2
        }
    }
}

impl Emitter<'_> {
    fn argument_type(&self, argument: &Argument) -> Id {
        self.vector_type(self.word_type(), argument.words())
    }

    /// The value of an argument: a word, or a vector of two for an address.
    pub(super) fn argument(&self, argument: Argument) -> Id {
        let ty = self.argument_type(&argument);
        let mut arguments = self.arguments.borrow_mut();
        let position = arguments.iter().position(|known| known.0 == argument);
        let position = position.unwrap_or_else(|| {
            arguments.push((argument, self.variable(StorageClass::Private, ty)));
            arguments.len() - 1
        });
        self.op(Op::Load, ty, &[arguments[position].1])
    }

    /// Fills a hook that returns an address.
    pub fn address_hook(&self, name: &str, argument: Option<Argument>) {
        self.replace(name, |_, []| {
            let words = |argument| {
                let ty = self.argument_type(&argument);
                self.flatten(self.argument(argument), ty)
            };
            argument.map(words).unwrap_or_default()
        });
    }

    /// Fills the hooks of `split_k.glsl`, for so many workgroups to a tile.
    pub fn specialize_split_k(&self, splits: usize) {
        self.specialize("SPLIT_K", splits);
        self.address_hook("hook_scratch", (splits > 1).then_some(Argument::Scratch));
        self.address_hook("hook_arrivals", (splits > 1).then_some(Argument::Arrivals));
    }

    /// Fills the hook that reads the arguments, once all other hooks have asked for theirs.
    pub(super) fn read_arguments(&self) -> Vec<Argument> {
        let arguments = self.arguments.take();
        let count = arguments.iter().map(|(argument, _)| argument.words()).sum();
        self.replace("hook_read_arguments", |_, []| {
            let mut words = self.argument_words(count).into_iter();
            for (argument, variable) in &arguments {
                let ty = self.argument_type(argument);
                let mut value = self.compose(ty, &mut words);
                if let Argument::Input(_) | Argument::Output(_) = argument {
                    let address = self.load_unit(value, self.number(self.index_type, 0), 8);
                    value = self.compose(ty, &mut address.into_iter());
                }
                self.statement(Op::Store, ids(&[*variable, value]));
            }
            Vec::new()
        });
        arguments
            .into_iter()
            .map(|(argument, _)| argument)
            .collect()
    }

    fn argument_words(&self, count: usize) -> Vec<Id> {
        let word_type = self.word_type();
        let length = self.word(PUSH_CONSTANT_WORDS as u32);
        let array = self.declare_new(Op::TypeArray, None, ids(&[word_type, length]));
        let block = self.variable(StorageClass::PushConstant, self.block_type(array, 4, true));
        let pointer_type = self.pointer_type(StorageClass::PushConstant, word_type);
        let pushed = |position: usize| {
            let path = [block, self.word(0), self.word(position as u32)];
            let pointer = self.op(Op::AccessChain, pointer_type, &path);
            self.op(Op::Load, word_type, &[pointer])
        };
        if count <= PUSH_CONSTANT_WORDS {
            return (0..count).map(pushed).collect();
        }
        let mut address = (PUSHED_BEFORE_OVERFLOW..PUSH_CONSTANT_WORDS).map(pushed);
        let address = self.compose(self.vector_type(word_type, 2), &mut address);
        let rest = (0..count - PUSHED_BEFORE_OVERFLOW).flat_map(|position| {
            self.load_unit(address, self.number(self.index_type, position as i64), 4)
        });
        (0..PUSHED_BEFORE_OVERFLOW)
            .map(pushed)
            .chain(rest)
            .collect()
    }
}
