//! A module that is still being written, and closure conversion: what it uses of the modules around it
//! becomes further parameters.

use std::collections::{HashMap, HashSet};

use tachylite_ir::{self as ir, Instruction, Module, Op, Result, TensorType, ensure};

use super::ValueId;

#[derive(Clone)]
pub(super) struct ModuleBuilder {
    /// Its parameters are the user's and the captures, in the order that they came.
    pub module: Module,
    /// The names of the user's parameters.
    names: HashSet<String>,
    /// Each value of another module that it uses, and the parameter that stands for it, in order.
    captures: Vec<(ValueId, ir::ValueId)>,
    /// The same, to look up.
    captured_as: HashMap<ValueId, ir::ValueId>,
    results: Option<Vec<ir::ValueId>>,
    /// What the user added last.
    pub last: Option<ir::ValueId>,
    /// Whether an instruction runs it.
    pub is_in_use: bool,
}

impl From<Module> for ModuleBuilder {
    fn from(module: Module) -> Self {
        Self {
            names: (module.parameter_types().map(|(name, _)| name.to_owned())).collect(),
            module,
            captures: Vec::new(),
            captured_as: HashMap::new(),
            results: None,
            last: None,
            is_in_use: false,
        }
    }
}

impl ModuleBuilder {
    pub fn new(name: &str) -> Self {
        Module::new(name).into()
    }

    /// The parameters that the user added.
    pub fn parameters(&self) -> impl Iterator<Item = (ir::ValueId, &str, &TensorType)> {
        let all = self
            .module
            .parameters()
            .iter()
            .zip(self.module.parameter_types());
        all.map(|(&value, (name, ty))| (value, name, ty))
            .filter(|(value, ..)| {
                let capture =
                    (self.captures).binary_search_by_key(value, |(_, parameter)| *parameter);
                capture.is_err()
            })
    }

    pub fn has_parameter(&self, name: &str) -> bool {
        self.names.contains(name)
    }

    pub fn add_parameter(&mut self, name: &str, ty: TensorType) -> Result<ir::ValueId> {
        super::check_computable(ty.dtype)?;
        let parameter = self.module.parameter(name, ty)?;
        self.names.insert(name.to_owned());
        Ok(parameter)
    }

    pub fn captures(&self) -> impl Iterator<Item = ValueId> {
        self.captures.iter().map(|(outer, _)| *outer)
    }

    pub fn capture(&mut self, outer: ValueId, ty: TensorType) -> Result<ir::ValueId> {
        if let Some(&parameter) = self.captured_as.get(&outer) {
            return Ok(parameter);
        }
        let parameter = self.module.parameter("", ty)?;
        self.captures.push((outer, parameter));
        self.captured_as.insert(outer, parameter);
        Ok(parameter)
    }

    pub fn set_results(&mut self, results: Vec<ir::ValueId>) -> Result<()> {
        ensure!(
            self.results.is_none(),
            InvalidModel,
            "the module {:?} already has a return",
            self.module.name()
        );
        self.module.set_outputs(&results)?;
        self.results = Some(results);
        Ok(())
    }

    fn results(&self) -> &[ir::ValueId] {
        self.results.as_deref().unwrap_or(self.last.as_slice())
    }

    pub fn result_types(&self) -> impl Iterator<Item = &TensorType> {
        self.results()
            .iter()
            .flat_map(|&result| self.module[result].ty.tensors())
    }

    /// The finished module: its parameters are the user's and then `captured`, which must include
    /// all that it captures.
    pub fn close(&self, captured: &[(ValueId, TensorType)]) -> Result<Module> {
        let name = self.module.name();
        ensure!(
            !self.results().is_empty(),
            InvalidModel,
            "the module {name:?} has no result"
        );
        let mut closed = Module::new(name);
        let mut copies = vec![None; self.module.len()];
        for (value, name, ty) in self.parameters() {
            copies[value.index()] = Some(closed.parameter(name, ty.clone())?);
        }
        let names = (0..).map(|number| format!("captured_{number}"));
        let names = names.filter(|name| !self.has_parameter(name));
        for ((outer, ty), name) in captured.iter().zip(names) {
            let parameter = closed.parameter(name, ty.clone())?;
            if let Some(capture) = self.captured_as.get(outer) {
                copies[capture.index()] = Some(parameter);
            }
        }
        let copies_of = |values: &[ir::ValueId], copies: &[Option<ir::ValueId>]| -> Vec<_> {
            values
                .iter()
                .filter_map(|value| copies[value.index()])
                .collect()
        };
        for (value, instruction) in self.module.iter() {
            if copies[value.index()].is_none() {
                let inputs = copies_of(&instruction.inputs, &copies);
                let (origin, op) = (instruction.origin.clone(), instruction.op.clone());
                copies[value.index()] = Some(closed.add_from(origin, op, &inputs)?);
            }
        }
        let mut outputs = Vec::new();
        for result in copies_of(self.results(), &copies) {
            let ir::Type::Tuple(members) = &closed[result].ty else {
                outputs.push(result);
                continue;
            };
            for index in 0..members.len() {
                outputs.push(closed.add(Op::GetTupleElem { index }, &[result])?);
            }
        }
        closed.set_outputs(&outputs)?;
        Ok(closed)
    }
}

/// The instructions of a module and of all those nested in it.
pub(super) fn all_instructions(module: &Module) -> Vec<&Instruction> {
    let (mut pending, mut all) = (vec![module], Vec::new());
    while let Some(module) = pending.pop() {
        for (_, instruction) in module.iter() {
            pending.extend(instruction.op.modules().into_iter().map(AsRef::as_ref));
            all.push(instruction);
        }
    }
    all
}
