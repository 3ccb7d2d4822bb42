//! Programs built in code.
//!
//! The IR's modules are closed and own those nested in them. A [`Program`] lets a user write
//! modules side by side and use any enclosing value, and closes each when it is first used.

mod call_log;
mod control;
mod module_builder;
mod numbering;
mod operator;
mod source;

#[cfg(feature = "unstable-text")]
mod text;

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tachylite_ir::{
    self as ir, Constant, DType, Dim, ExpandedSize, Op, Origin, Result, Source, Symbol, Tensor,
    TensorType, bail, ensure,
};

use self::call_log::Call;
pub(crate) use self::call_log::SavedCall;
use self::module_builder::ModuleBuilder;

pub use self::operator::{AttentionOptions, Combine, Operator, Windows};
use crate::model::Definition;
use crate::saved::{SavedModel, Writer};
use crate::{Extent, Port};

/// A module of a [`Program`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ModuleId {
    program: u64,
    index: usize,
}

/// A parameter, a literal or the result of an instruction in a [`Program`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ValueId {
    module: ModuleId,
    inner: ir::ValueId,
}

/// A model built in code: named modules of instructions, one of which is the main one.
///
/// Each instruction is checked as it is added. A module may use the values of any module that it
/// ends up nested in. It must be complete before an instruction runs it.
///
/// ```
/// use tachylite::{DType, Operator, Options, Program, Session, Target, Tensor};
///
/// let mut program = Program::new();
/// let main = program.main();
/// let x = program.add_parameter(main, "x", DType::F32, &["length".into()])?;
/// let one = program.add_literal(main, Tensor::scalar(1.0_f32))?;
/// program.add_instruction(main, Operator::add(), &[x, one])?;
///
/// let session = Session::new(program, &Options::new().targets([Target::cpu()]))?;
/// let outputs = session.run([("x", Tensor::vector([1.0_f32, 2.0]))])?;
/// assert_eq!(outputs[0].as_slice::<f32>()?, [2.0, 3.0]);
/// # Ok::<(), tachylite::Error>(())
/// ```
#[derive(Clone)]
pub struct Program {
    /// Tells this program's handles from those of others.
    id: u64,
    /// The main module comes first.
    modules: Vec<ModuleBuilder>,
    /// What each symbol stands for: a name, or an unknown size.
    symbols: Vec<Extent>,
    /// The symbol of each name.
    named: HashMap<String, Symbol>,
    /// How it was built, if that was through this interface.
    call_log: Option<Vec<Call>>,
    expanded_size: ExpandedSize,
}

impl Default for Program {
    fn default() -> Self {
        Self::new()
    }
}

impl Program {
    /// A program with an empty main module.
    pub fn new() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            modules: vec![ModuleBuilder::new("main")],
            symbols: Vec::new(),
            named: HashMap::new(),
            call_log: Some(Vec::new()),
            expanded_size: ExpandedSize::default(),
        }
    }

    /// The module that a session runs. Its parameters are the inputs, and its results are the
    /// outputs, named `output_0`, `output_1` and so on.
    pub fn main(&self) -> ModuleId {
        ModuleId {
            program: self.id,
            index: 0,
        }
    }

    /// Adds an empty module, for [`Program::add_control`] to run.
    pub fn add_module(&mut self, name: &str) -> ModuleId {
        self.modules.push(ModuleBuilder::new(name));
        self.record(Call::Module(name.to_owned()));
        ModuleId {
            program: self.id,
            index: self.modules.len() - 1,
        }
    }

    /// Adds the next parameter of a module. Axes with one name have one size throughout the program.
    pub fn add_parameter(
        &mut self,
        module: ModuleId,
        name: &str,
        dtype: DType,
        shape: &[Extent],
    ) -> Result<ValueId> {
        let builder = self.open_module(module)?;
        ensure!(
            !builder.has_parameter(name),
            InvalidModel,
            "the module {:?} already has a parameter {name:?}",
            builder.module.name()
        );
        let dims: Vec<_> = shape.iter().map(|extent| self.dim(extent)).collect();
        let inner = self.modules[module.index].add_parameter(name, TensorType::new(dtype, dims))?;
        let value = self.added(module, inner);
        self.record(Call::Parameter(
            value,
            name.to_owned(),
            dtype,
            shape.to_vec(),
        ));
        Ok(value)
    }

    /// Adds a constant.
    pub fn add_literal(&mut self, module: ModuleId, tensor: Tensor) -> Result<ValueId> {
        check_computable(tensor.dtype())?;
        let (builder, constant) = (self.open_module(module)?, Constant::from(tensor));
        let inner = builder.module.add(Op::Literal(constant.clone()), &[])?;
        let value = self.added(module, inner);
        self.record(Call::Literal(value, constant));
        Ok(value)
    }

    /// Adds an instruction, or says why the inputs do not fit the operator.
    pub fn add_instruction(
        &mut self,
        module: ModuleId,
        operator: Operator,
        inputs: &[ValueId],
    ) -> Result<ValueId> {
        self.add_control(module, operator, inputs, &[])
    }

    /// Adds an instruction that runs other modules, which cannot be changed afterwards.
    ///
    /// ```
    /// use tachylite::{DType, Operator, Options, Program, Session, Tensor};
    ///
    /// let mut program = Program::new();
    /// let main = program.main();
    /// let flag = program.add_parameter(main, "flag", DType::Bool, &[])?;
    /// let x = program.add_parameter(main, "x", DType::F32, &[])?;
    /// let (yes, no) = (program.add_module("yes"), program.add_module("no"));
    /// program.add_instruction(yes, Operator::neg(), &[x])?;
    /// program.add_instruction(no, Operator::exp(), &[x])?;
    /// program.add_control(main, Operator::if_else(), &[flag], &[yes, no])?;
    ///
    /// let session = Session::new(program, &Options::new())?;
    /// let outputs = session.run([("flag", Tensor::scalar(true)), ("x", Tensor::scalar(2.0_f32))])?;
    /// assert_eq!(outputs[0].as_slice::<f32>()?, [-2.0]);
    /// # Ok::<(), tachylite::Error>(())
    /// ```
    pub fn add_control(
        &mut self,
        module: ModuleId,
        operator: Operator,
        inputs: &[ValueId],
        modules: &[ModuleId],
    ) -> Result<ValueId> {
        let added = self.open_module(module).map(drop).and_then(|()| {
            let inputs = self.localize_all(module, inputs)?;
            operator.lower(self, module, inputs, modules)
        });
        let value = self.added(
            module,
            added.map_err(|error| error.context(operator.origin()))?,
        );
        self.record(Call::Instruction(
            value,
            operator,
            inputs.to_vec(),
            modules.to_vec(),
        ));
        Ok(value)
    }

    /// Makes these tensors a module's results. Without this, its result is the last thing added to
    /// it, or all the members if that is a tuple.
    pub fn add_return(&mut self, module: ModuleId, values: &[ValueId]) -> Result<()> {
        self.open_module(module)?;
        let results = self.localize_all(module, values)?;
        self.modules[module.index].set_results(results)?;
        self.record(Call::Return(module, values.to_vec()));
        Ok(())
    }

    /// The element type and the axes of a tensor.
    pub fn type_of(&self, value: ValueId) -> Result<(DType, Vec<Extent>)> {
        let ty = self
            .builder(value.module)?
            .module
            .checked_type(value.inner)?;
        Ok((ty.dtype, self.extents(ty)))
    }

    fn builder(&self, module: ModuleId) -> Result<&ModuleBuilder> {
        match self.modules.get(module.index) {
            Some(builder) if module.program == self.id => Ok(builder),
            _ => bail!(InvalidModel, "a module or value belongs to another program"),
        }
    }

    fn open_module(&mut self, module: ModuleId) -> Result<&mut ModuleBuilder> {
        let builder = self.builder(module)?;
        ensure!(
            !builder.is_in_use,
            InvalidModel,
            "the module {:?} cannot change, since an instruction already runs it",
            builder.module.name()
        );
        Ok(&mut self.modules[module.index])
    }

    fn added(&mut self, module: ModuleId, inner: ir::ValueId) -> ValueId {
        self.modules[module.index].last = Some(inner);
        ValueId { module, inner }
    }

    fn localize_all(&mut self, module: ModuleId, values: &[ValueId]) -> Result<Vec<ir::ValueId>> {
        values
            .iter()
            .map(|&value| self.localize(module, value))
            .collect()
    }

    /// What stands for a value inside a module, which captures it if it is another's.
    fn localize(&mut self, module: ModuleId, value: ValueId) -> Result<ir::ValueId> {
        let owner = &self.builder(value.module)?.module;
        if value.module == module {
            return Ok(value.inner);
        }
        let ty = owner.checked_type(value.inner)?.clone();
        ensure!(
            module != self.main(),
            InvalidModel,
            "a value of the module {:?} is used outside it",
            owner.name()
        );
        match owner[value.inner].op.clone() {
            // A weight is compiled into each region that uses it.
            literal @ Op::Literal(_) => self.modules[module.index].module.add(literal, &[]),
            _ => self.modules[module.index].capture(value, ty),
        }
    }

    fn dim(&mut self, extent: &Extent) -> Dim {
        let mut new_symbol = || {
            self.symbols.push(extent.clone());
            Symbol(self.symbols.len() as u32 - 1)
        };
        match extent {
            Extent::Fixed(size) => (*size).into(),
            Extent::Named(name) => {
                (*self.named.entry(name.clone()).or_insert_with(new_symbol)).into()
            }
            Extent::Unknown => new_symbol().into(),
        }
    }

    fn extents(&self, ty: &TensorType) -> Vec<Extent> {
        let extent = |dim: &Dim| match (dim.as_constant(), dim.as_symbol()) {
            (Some(size), _) => Extent::Fixed(size as usize),
            (_, Some(Symbol(number))) => self.symbols[number as usize].clone(),
            _ => Extent::Unknown,
        };
        ty.shape.iter().map(extent).collect()
    }

    fn port(&self, name: String, ty: &TensorType) -> Port {
        Port {
            name,
            dtype: Some(ty.dtype),
            containers: Vec::new(),
            shape: Some(self.extents(ty)),
        }
    }
}

impl Definition for Program {
    fn inputs(&self) -> Vec<Port> {
        let parameters = self.modules[0].module.parameter_types();
        parameters
            .map(|(name, ty)| self.port(name.to_owned(), ty))
            .collect()
    }

    fn outputs(&self) -> Vec<Port> {
        let results = self.modules[0].result_types().enumerate();
        results
            .map(|(position, ty)| self.port(format!("output_{position}"), ty))
            .collect()
    }

    fn nodes(&self) -> Vec<Origin> {
        let instructions = module_builder::all_instructions(&self.modules[0].module).into_iter();
        instructions
            .filter_map(|instruction| instruction.origin.clone())
            .collect()
    }

    fn with_outputs(&self, positions: &[usize], _: &[usize]) -> Result<Arc<dyn Definition>> {
        let main = self.modules[0].close(&[])?;
        let outputs = Vec::from_iter(positions.iter().map(|&position| main.outputs()[position]));
        let mut program = self.clone();
        program.modules[0] = ModuleBuilder::from(main);
        program.modules[0].set_results(outputs)?;
        Ok(Arc::new(program))
    }

    fn source(&self, pinned: BTreeSet<String>) -> Result<Arc<dyn Source>> {
        self.finish(&pinned)
    }

    fn save(&self, writer: &mut Writer) -> Result<SavedModel> {
        self.calls(writer).map(SavedModel::Program)
    }

    fn highest_target_id(&self) -> Option<usize> {
        let instructions = module_builder::all_instructions(&self.modules[0].module).into_iter();
        let ids = instructions.filter_map(|instruction| match instruction.op {
            Op::RunOnTarget { target_id, .. } => Some(target_id),
            _ => None,
        });
        ids.max()
    }
}

/// Prints the main module and those that it runs, for people to read.
impl fmt::Debug for Program {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.modules[0].close(&[]) {
            Ok(module) => write!(formatter, "{module}"),
            Err(_) => write!(formatter, "{}", self.modules[0].module),
        }
    }
}

/// The IR can pass strings to host kernels, but a program has no operator that calls one.
fn check_computable(dtype: DType) -> Result<()> {
    ensure!(
        !dtype.is_storage(),
        InvalidModel,
        "nothing computes in {dtype}"
    );
    Ok(())
}
