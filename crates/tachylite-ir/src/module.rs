//! Modules: ordered lists of SSA instructions.
//!
//! A model is one main module. Control operators own the modules that they run, and those are
//! closed: everything they use from outside arrives as a parameter.

use std::collections::BTreeSet;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Index;
use std::sync::Arc;

use crate::{Dim, Op, Result, Symbol, TensorType, Type, bail, ensure, error};

/// An instruction of a [`Module`], and the value it gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ValueId(u32);

impl ValueId {
    /// The instruction's position in its module, for indexing side tables.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for ValueId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "%{}", self.0)
    }
}

/// The node of the user's model that an instruction came from.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Origin {
    /// The node's operator, in the model's own terms.
    pub operator: Arc<str>,
    /// The node's name; may be empty.
    pub name: Arc<str>,
}

impl fmt::Display for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", self.operator.escape_debug())?;
        match self.name.is_empty() {
            true => Ok(()),
            false => write!(formatter, " {:?}", self.name),
        }
    }
}

/// An operator applied to earlier values. Its origin takes no part in comparisons.
#[derive(Clone, Debug)]
pub struct Instruction {
    /// What it does.
    pub op: Op,
    /// What it does it to.
    pub inputs: Vec<ValueId>,
    /// The type of its result.
    pub ty: Type,
    /// Where it came from, for messages, profiles and placement.
    pub origin: Option<Origin>,
}

impl PartialEq for Instruction {
    fn eq(&self, other: &Self) -> bool {
        (&self.op, &self.inputs) == (&other.op, &other.inputs)
    }
}

impl Eq for Instruction {}

impl Hash for Instruction {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (&self.op, &self.inputs).hash(hasher);
    }
}

/// A named function from tensors to tensors.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Module {
    name: Arc<str>,
    instructions: Vec<Instruction>,
    parameters: Vec<ValueId>,
    outputs: Vec<ValueId>,
}

impl Module {
    /// A module with no instructions and no outputs.
    pub fn new(name: impl Into<Arc<str>>) -> Self {
        Self {
            name: name.into(),
            instructions: Vec::new(),
            parameters: Vec::new(),
            outputs: Vec::new(),
        }
    }

    /// Appends an instruction. Fails, changing nothing, if the inputs do not fit the operator.
    pub fn add(&mut self, op: impl Into<Op>, inputs: &[ValueId]) -> Result<ValueId> {
        self.add_from(None, op.into(), inputs)
    }

    /// As [`Module::add`], recording where the instruction came from.
    pub fn add_from(
        &mut self,
        origin: Option<Origin>,
        op: Op,
        inputs: &[ValueId],
    ) -> Result<ValueId> {
        let ty = self.result_type(&op, inputs)?;
        let value = u32::try_from(self.len())
            .map(ValueId)
            .map_err(|_| error!(Unsupported, "a module is limited to 2^32 instructions"))?;
        if matches!(op, Op::Parameter { .. }) {
            self.parameters.push(value);
        }
        self.instructions.push(Instruction {
            op,
            inputs: inputs.to_vec(),
            ty,
            origin,
        });
        Ok(value)
    }

    /// Appends a parameter.
    pub fn parameter(&mut self, name: impl Into<Arc<str>>, ty: TensorType) -> Result<ValueId> {
        let name = name.into();
        self.add(Op::Parameter { name, ty }, &[])
    }

    /// The type that `op` would give on `inputs`, or why they do not fit.
    pub fn result_type(&self, op: &Op, inputs: &[ValueId]) -> Result<Type> {
        if let (Op::GetTupleElem { index }, &[input]) = (op, inputs)
            && let ty @ Type::Tuple(members) = &self.get(input)?.ty
        {
            ensure!(
                *index < members.len(),
                InvalidModel,
                "the index {index} is out of range for {ty}"
            );
            return Ok(Type::Tensor(members[*index].clone()));
        }
        let types = inputs.iter().map(|&input| self.checked_type(input));
        let types = types.collect::<Result<Vec<_>>>()?;
        ensure!(
            !inputs.iter().any(|&input| self.is_unranked(input)),
            InvalidModel,
            "an unranked result can only be an output"
        );
        op.infer(&types)
    }

    /// Makes these tensors the module's results. A value may be listed more than once.
    pub fn set_outputs(&mut self, outputs: &[ValueId]) -> Result<()> {
        for &output in outputs {
            self.checked_type(output)?;
        }
        self.outputs = outputs.to_vec();
        Ok(())
    }

    /// Drops the instructions that no output depends on, and renumbers the rest. Parameters stay, since
    /// arguments bind by position, and so does [`Op::Compress`], whose symbol others may use.
    pub fn remove_dead_code(&mut self) {
        let mut is_live = vec![false; self.len()];
        for root in self.outputs.iter().chain(&self.parameters) {
            is_live[root.index()] = true;
        }
        for (value, instruction) in self.iter().rev() {
            is_live[value.index()] |= matches!(instruction.op, Op::Compress { .. });
            if is_live[value.index()] {
                (instruction.inputs.iter()).for_each(|input| is_live[input.index()] = true);
            }
        }
        let number = |live: &mut u32, &is_live: &bool| {
            Some(ValueId(std::mem::replace(live, *live + u32::from(is_live))))
        };
        let numbers = Vec::from_iter(is_live.iter().scan(0, number));
        let mut is_live = is_live.into_iter();
        self.instructions.retain(|_| is_live.next() == Some(true));
        let inputs = self
            .instructions
            .iter_mut()
            .flat_map(|each| &mut each.inputs);
        for value in inputs.chain(&mut self.parameters).chain(&mut self.outputs) {
            *value = numbers[value.index()];
        }
    }

    fn get(&self, value: ValueId) -> Result<&Instruction> {
        (self.instructions.get(value.index()))
            .ok_or_else(|| error!(InvalidModel, "{value} is not defined"))
    }

    /// The type of a value. Fails if it is not a tensor of this module.
    pub fn checked_type(&self, value: ValueId) -> Result<&TensorType> {
        match &self.get(value)?.ty {
            Type::Tensor(ty) => Ok(ty),
            tuple => bail!(InvalidModel, "{value} is the tuple {tuple}, not a tensor"),
        }
    }

    /// The type of a value that is known to be a tensor, as are all outputs and all inputs of
    /// anything but [`Op::GetTupleElem`].
    pub fn ty(&self, value: ValueId) -> &TensorType {
        &self[value].ty.tensors()[0]
    }

    /// Whether a value is a result of a host kernel that [decides its shape](crate::Host::is_unranked).
    pub fn is_unranked(&self, value: ValueId) -> bool {
        let Instruction { op, inputs, .. } = &self[value];
        matches!(op, Op::GetTupleElem { .. })
            && matches!(&self[inputs[0]].op, Op::Host(host) if host.is_unranked)
    }

    /// The module's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The number of instructions.
    pub fn len(&self) -> usize {
        self.instructions.len()
    }

    /// Whether there are no instructions.
    pub fn is_empty(&self) -> bool {
        self.instructions.is_empty()
    }

    /// The instructions in order.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (ValueId, &Instruction)> {
        let numbered = self.instructions.iter().enumerate();
        numbered.map(|(index, instruction)| (ValueId(index as u32), instruction))
    }

    /// The modules nested in the instructions, to be replaced by ones of the same types.
    pub fn modules_mut(&mut self) -> impl Iterator<Item = &mut Arc<Self>> {
        (self.instructions.iter_mut()).flat_map(|instruction| instruction.op.modules_mut())
    }

    /// The parameters in order.
    pub fn parameters(&self) -> &[ValueId] {
        &self.parameters
    }

    /// The name and type of each parameter.
    pub fn parameter_types(&self) -> impl Iterator<Item = (&str, &TensorType)> {
        (self.parameters.iter()).filter_map(|&parameter| match &self[parameter].op {
            Op::Parameter { name, ty } => Some((&**name, ty)),
            _ => None,
        })
    }

    /// The results in order.
    pub fn outputs(&self) -> &[ValueId] {
        &self.outputs
    }

    /// The type of each result.
    pub fn output_types(&self) -> impl Iterator<Item = &TensorType> {
        self.outputs.iter().map(|&output| self.ty(output))
    }

    /// The symbols that the module mentions, those of nested modules included.
    pub fn symbols(&self) -> BTreeSet<Symbol> {
        // A result's type is made of the dims of its operator and of its inputs.
        let operators = self.instructions.iter().map(|instruction| &instruction.op);
        operators.flat_map(Op::symbols).collect()
    }

    /// This module with every dim replaced. `map` must keep equal dims equal, as a substitution does.
    #[must_use]
    pub fn map_dims(&self, map: &dyn Fn(&Dim) -> Dim) -> Self {
        let mut module = self.clone();
        for instruction in &mut module.instructions {
            instruction.op = instruction.op.map_dims(map);
            instruction.ty = instruction.ty.map_dims(map);
        }
        module
    }
}

impl Index<ValueId> for Module {
    type Output = Instruction;

    fn index(&self, value: ValueId) -> &Instruction {
        &self.instructions[value.index()]
    }
}
