//! An instruction of a program as its operator's lowering sees it.

use serde::de::DeserializeOwned;
use serde_json::Value as Json;
use tachylite_frontend::{Tracer, Value, trace_into};
use tachylite_ir::{Dim, Module, Op, Origin, Result, ScalarOp, ValueId, ensure, error};

use crate::program::control::Control;
use crate::saved::unknown;
use crate::{Extent, ModuleId, Program};

pub(super) struct Node<'a> {
    pub program: &'a mut Program,
    pub module: ModuleId,
    pub origin: Origin,
    /// Those that have not been read yet.
    pub arguments: &'a [Json],
    pub inputs: Vec<ValueId>,
    /// The modules that it is to run.
    pub modules: &'a [ModuleId],
}

impl Node<'_> {
    pub fn next_argument<T: DeserializeOwned>(&mut self) -> Result<T> {
        let next = self.arguments.split_off_first();
        T::deserialize(next.ok_or_else(|| unknown("an argument is missing"))?).map_err(unknown)
    }

    pub fn check_arguments_are_used(&self) -> Result<()> {
        match self.arguments.first() {
            Some(extra) => Err(unknown(format_args!("unknown argument {extra}"))),
            None => Ok(()),
        }
    }

    /// A size that only running the instruction will give.
    pub fn data_dependent_size(&mut self) -> Dim {
        self.program.dim(&Extent::Unknown)
    }

    /// Appends a formula of the inputs.
    pub fn trace(
        &mut self,
        formula: impl for<'a> FnOnce(&'a Tracer<'a>, &[Value<'a>]) -> Result<Value<'a>>,
    ) -> Result<ValueId> {
        self.append(|module, origin, inputs| trace_into(module, origin, inputs, formula))
    }

    /// Appends a scalar operator on the inputs, which it broadcasts.
    pub fn elementwise(&mut self, op: ScalarOp) -> Result<ValueId> {
        self.trace(|tracer, inputs| Ok(tracer.elementwise(op, inputs)))
    }

    /// Appends one primitive on the inputs as they are, so that the IR's typing rule is the operator's.
    pub fn primitive(&mut self, op: Op) -> Result<ValueId> {
        self.append(|module, origin, inputs| module.add_from(Some(origin.clone()), op, inputs))
    }

    /// Appends an instruction that runs the modules.
    pub fn control(&mut self, control: Control) -> Result<ValueId> {
        let inputs = std::mem::take(&mut self.inputs);
        (self.program).append_control(self.module, &self.origin, control, inputs, self.modules)
    }

    fn append(
        &mut self,
        append: impl FnOnce(&mut Module, &Origin, &[ValueId]) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let count = self.modules.len();
        ensure!(
            count == 0,
            InvalidModel,
            "takes no module, but gets {count}"
        );
        let module = &mut self.program.modules[self.module.index].module;
        append(module, &self.origin, &self.inputs)
    }
}

pub(super) fn exactly<'a, const COUNT: usize>(inputs: &[Value<'a>]) -> Result<[Value<'a>; COUNT]> {
    let given = inputs.len();
    (inputs.try_into()).map_err(|_| error!(InvalidModel, "takes {COUNT} inputs, not {given}"))
}
