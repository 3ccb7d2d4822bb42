//! The operators that a program is built from.
//!
//! Each is one entry of an `operators!` table. An [`Operator`] is the entry's name with its arguments as
//! a saved model holds them, so whatever can be added to a program can be saved and loaded.

/// Defines operators. An entry is the docs and the signature of a public function of [`Operator`], whose
/// name and [arguments](Argument) are what a saved model holds, and then its lowering:
///
/// - `|[x, y]| value` takes exactly these inputs, and is a formula in [`tachylite_frontend`]'s vocabulary.
/// - `|node| result` is given the [`Node`].
///
/// An argument that is written `name: Type as Saved` is converted with `into` first.
macro_rules! operators {
    ($(
        $(#[$docs:meta])+
        fn $name:ident($($argument:ident: $ty:ty $(as $saved:ty)?),*) => |$inputs:tt| $body:expr;
    )*) => {
        pub(super) const TABLE: &[(&str, super::Lowering)] = &[$((stringify!($name), |node| {
            $(let $argument =
                <operators!(@saved $ty $(, $saved)?) as super::Argument>::load(node)?;)*
            node.check_arguments_are_used()?;
            operators!(@lower node, $inputs, $body)
        })),*];

        impl super::Operator {$(
            $(#[$docs])+
            pub fn $name($($argument: $ty),*) -> Self {
                $($(let $argument: $saved = $argument.into();)?)*
                Self::new(stringify!($name))$(.with($argument))*
            }
        )*}
    };
    (@saved $ty:ty) => { $ty };
    (@saved $ty:ty, $saved:ty) => { $saved };
    (@lower $node:ident, [$($input:ident),+], $body:expr) => {
        $node.trace(|_, inputs| {
            let [$($input),+] = super::node::exactly(inputs)?;
            Ok($body)
        })
    };
    (@lower $node:ident, $name:ident, $body:expr) => {{
        let $name = $node;
        $body
    }};
}

mod arguments;
mod control;
mod elementwise;
mod indexing;
mod layers;
mod node;
mod reduction;
mod settings;
mod shape;

use std::collections::HashMap;
use std::sync::LazyLock;

use serde_json::Value as Json;
use tachylite_ir::{self as ir, Origin, Result};

use self::arguments::Argument;
use self::node::Node;
pub use self::settings::{AttentionOptions, Combine, Windows};
use super::{ModuleId, Program};
use crate::saved::unknown;

/// Appends the instructions of a node, and gives its result.
type Lowering = fn(&mut Node) -> Result<ir::ValueId>;

static LOWERINGS: LazyLock<HashMap<&str, Lowering>> = LazyLock::new(|| {
    let tables = [
        control::TABLE,
        elementwise::TABLE,
        indexing::TABLE,
        layers::TABLE,
        reduction::TABLE,
        shape::TABLE,
    ];
    tables.into_iter().flatten().copied().collect()
});

/// What an instruction of a [`Program`](crate::Program) does.
///
/// Elementwise operators broadcast their inputs as NumPy does. Types are never promoted. The IR's
/// manual gives the outcome of each edge case.
///
/// ```
/// use tachylite::{DType, Extent, Operator, Program};
///
/// let mut program = Program::new();
/// let main = program.main();
/// let x = program.add_parameter(main, "x", DType::F32, &["rows".into(), 8.into()])?;
/// let sums = program.add_instruction(main, Operator::reduce_sum(&[1]).named("sums"), &[x])?;
/// assert_eq!(program.type_of(sums)?, (DType::F32, vec![Extent::from("rows")]));
/// # Ok::<(), tachylite::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Operator {
    /// The function that made it, by whose name pins and saved models know it.
    pub(super) function: &'static str,
    pub(super) arguments: Vec<Json>,
    pub(super) node_name: String,
}

impl Operator {
    fn new(function: &'static str) -> Self {
        Self {
            function,
            arguments: Vec::new(),
            node_name: String::new(),
        }
    }

    fn with(mut self, argument: impl Argument) -> Self {
        argument.save(&mut self.arguments);
        self
    }

    /// The operator of a saved model. Its arguments are checked when it is lowered.
    pub(super) fn from_saved(function: &str, arguments: Vec<Json>) -> Result<Self> {
        match LOWERINGS.get_key_value(function) {
            Some((function, _)) => Ok(Self {
                arguments,
                ..Self::new(function)
            }),
            None => Err(unknown(format_args!("unknown operator {function}"))),
        }
    }

    /// Appends the operator to a module of a program, with inputs that are that module's own.
    pub(super) fn lower(
        &self,
        program: &mut Program,
        module: ModuleId,
        inputs: Vec<ir::ValueId>,
        modules: &[ModuleId],
    ) -> Result<ir::ValueId> {
        LOWERINGS[self.function](&mut Node {
            program,
            module,
            origin: self.origin(),
            arguments: &self.arguments,
            inputs,
            modules,
        })
    }

    pub(super) fn origin(&self) -> Origin {
        Origin {
            operator: self.function.into(),
            name: self.node_name.as_str().into(),
        }
    }

    /// Names the instruction, for messages, profiles and [pins](crate::Options::pin_node). To
    /// [pin an operator](crate::Options::pin_operator), give the name of the function that makes it.
    #[must_use]
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.node_name = name.into();
        self
    }
}
