//! Custom operators: your own code for the nodes of an ONNX model.
//!
//! An operator is either a [function](Operators::function) of the builder's operators, which is optimised
//! with the rest of the model and runs on every target, or a [`Kernel`] that runs on the host.
//!
//! ```no_run
//! use tachylite::custom::Operators;
//! use tachylite::{Operator, Options, Session};
//!
//! let operators = Operators::new().function("org.example", "Swish", |_, program, inputs| {
//!     let main = program.main();
//!     let gate = program.add_instruction(main, Operator::sigmoid(), inputs)?;
//!     Ok(vec![program.add_instruction(main, Operator::mul(), &[inputs[0], gate])?])
//! });
//! let session = Session::new(operators.load("model.onnx")?, &Options::new())?;
//! # Ok::<(), tachylite::Error>(())
//! ```

mod axes;
mod function;
mod kernel;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tachylite_ir::{ErrorKind, Loader, Result, catch_panic};
pub use tachylite_onnx::{CustomAttribute as Attribute, CustomNode as Node};
use tachylite_onnx::{CustomLowering, CustomOperators};

pub use self::axes::Type;
use self::function::Function;
pub use self::kernel::Kernel;
use self::kernel::KernelCall;
use crate::{Model, Program, ValueId};

/// Some custom operators, by their domains and names. One takes the place of any other of its name, be
/// that Tachylite's or a function of the model.
#[derive(Clone, Default)]
pub struct Operators(pub(crate) CustomOperators);

impl Operators {
    /// None yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an operator that is made of others. `build` gets a node, a program whose parameters are the
    /// node's inputs, and those. It adds to the program's main module, and returns the node's outputs.
    ///
    /// It is called whenever a plan is compiled. An axis whose size may vary has a name. If `build` fails
    /// for that, it is called again with the actual sizes, and the plan then serves only those.
    #[must_use]
    pub fn function(
        self,
        domain: &str,
        name: &str,
        build: impl Fn(&Node, &mut Program, &[ValueId]) -> Result<Vec<ValueId>> + Send + Sync + 'static,
    ) -> Self {
        let build = Arc::new(build);
        self.with(domain, name, move |node| {
            let build = build.clone();
            Ok(Function { node, build })
        })
    }

    /// Adds an operator that runs on the host. `create` makes the kernel of each node as a model is loaded.
    #[must_use]
    pub fn kernel<K: Kernel + 'static>(
        self,
        domain: &str,
        name: &str,
        create: impl Fn(&Node) -> Result<K> + Send + Sync + 'static,
    ) -> Self {
        let label = name.to_owned();
        self.with(domain, name, move |node| {
            let kernel = without_panic(|| create(&node))?;
            Ok(KernelCall::new(label.clone(), kernel))
        })
    }

    /// Adds all of another set.
    #[must_use]
    pub fn and(mut self, others: &Self) -> Self {
        self.0.extend(others.0.clone());
        self
    }

    fn with<L: CustomLowering + 'static>(
        mut self,
        domain: &str,
        name: &str,
        instantiate: impl Fn(Node) -> Result<L> + Send + Sync + 'static,
    ) -> Self {
        let boxed = move |node| Ok(Box::new(instantiate(node)?) as Box<dyn CustomLowering>);
        let domain = if domain == "ai.onnx" { "" } else { domain };
        self.0.insert((domain.into(), name.into()), Arc::new(boxed));
        self
    }

    /// As [`Model::load`], for a model that may use these operators. A saved model holds none of them, so
    /// it too is loaded this way.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Model> {
        Model::load_with(path.as_ref(), Loader::default(), &self.0)
    }

    /// As [`Model::from_bytes`], for a model that may use these operators.
    pub fn read(&self, bytes: impl Into<Vec<u8>>) -> Result<Model> {
        Model::read_with(bytes.into().into(), &self.0)
    }
}

impl fmt::Debug for Operators {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_set().entries(self.0.keys()).finish()
    }
}

/// Calls the user's code, and turns a panic into an error.
fn without_panic<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_panic(ErrorKind::CustomOperator, call)
}
