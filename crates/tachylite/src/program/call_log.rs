//! Record and replay: a program is saved as the log of the calls that built it.
//!
//! The builder's interface is stable and the IR is not, so a later release can make the same calls
//! again. An operator is the name of the function that makes it, with that function's arguments.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use tachylite_ir::{Constant, Contents, DType, Result, Tensor, bail, error};

use super::numbering::Numbering;
use super::{ModuleId, Operator, Program, ValueId};
use crate::Extent;
use crate::saved::{Reader, Span, Writer, unknown};

/// A call of the builder that succeeded, and what it gave.
#[derive(Clone)]
pub(super) enum Call {
    Module(String),
    Parameter(ValueId, String, DType, Vec<Extent>),
    Literal(ValueId, Constant),
    Instruction(ValueId, Operator, Vec<ValueId>, Vec<ModuleId>),
    Return(ModuleId, Vec<ValueId>),
}

/// Modules and values are numbered in the order that they were added, the main module first.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum SavedCall {
    Module {
        name: String,
    },
    Parameter {
        module: usize,
        name: String,
        dtype: String,
        shape: Vec<SavedExtent>,
    },
    Literal {
        module: usize,
        dtype: String,
        shape: Vec<usize>,
        elements: Span,
    },
    Instruction {
        module: usize,
        operator: String,
        arguments: Vec<Json>,
        name: String,
        inputs: Vec<usize>,
        modules: Vec<usize>,
    },
    Return {
        module: usize,
        values: Vec<usize>,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum SavedExtent {
    Fixed(usize),
    Named(String),
    Unknown,
}

impl From<&Extent> for SavedExtent {
    fn from(extent: &Extent) -> Self {
        match extent {
            Extent::Fixed(size) => Self::Fixed(*size),
            Extent::Named(name) => Self::Named(name.clone()),
            Extent::Unknown => Self::Unknown,
        }
    }
}

impl From<SavedExtent> for Extent {
    fn from(saved: SavedExtent) -> Self {
        match saved {
            SavedExtent::Fixed(size) => Self::Fixed(size),
            SavedExtent::Named(name) => Self::Named(name),
            SavedExtent::Unknown => Self::Unknown,
        }
    }
}

impl Program {
    pub(super) fn record(&mut self, call: Call) {
        if let Some(call_log) = &mut self.call_log {
            call_log.push(call);
        }
    }

    pub(super) fn calls(&self, writer: &mut Writer) -> Result<Vec<SavedCall>> {
        let Some(call_log) = &self.call_log else {
            bail!(Unsupported, "a program from IR text cannot be saved");
        };
        let given = call_log.iter().filter_map(|call| match call {
            Call::Parameter(value, ..) | Call::Literal(value, _) => Some(value),
            Call::Instruction(value, ..) => Some(value),
            Call::Module(_) | Call::Return(..) => None,
        });
        let numbers: HashMap<&ValueId, usize> = given.zip(0..).collect();
        let numbered = |values: &[ValueId]| {
            let numbers = values.iter().map(|value| numbers.get(value).copied());
            (numbers.collect::<Option<_>>())
                .ok_or_else(|| error!(InvalidModel, "a value belongs to a copy of the program"))
        };
        let save = |call: &Call| {
            Ok(match call {
                Call::Module(name) => SavedCall::Module { name: name.clone() },
                Call::Parameter(value, name, dtype, shape) => SavedCall::Parameter {
                    module: value.module.index,
                    name: name.clone(),
                    dtype: dtype.to_string(),
                    shape: shape.iter().map(SavedExtent::from).collect(),
                },
                Call::Literal(value, constant) => SavedCall::Literal {
                    module: value.module.index,
                    dtype: constant.dtype().to_string(),
                    shape: constant.shape().to_vec(),
                    elements: match constant.contents() {
                        Contents::Stored(bytes) => writer.add(bytes.clone()),
                        _ => bail!(Internal, "a literal has no elements"),
                    },
                },
                Call::Instruction(value, operator, inputs, modules) => SavedCall::Instruction {
                    module: value.module.index,
                    operator: operator.function.to_owned(),
                    arguments: operator.arguments.clone(),
                    name: operator.node_name.clone(),
                    inputs: numbered(inputs)?,
                    modules: modules.iter().map(|module| module.index).collect(),
                },
                Call::Return(module, values) => SavedCall::Return {
                    module: module.index,
                    values: numbered(values)?,
                },
            })
        };
        call_log.iter().map(save).collect()
    }

    pub(crate) fn replay(calls: Vec<SavedCall>, reader: &Reader) -> Result<Self> {
        let (mut program, mut given) = (Self::new(), Numbering::new(&calls));
        let main = program.main();
        let id = |index| ModuleId { index, ..main };
        for call in calls {
            let value = match call {
                SavedCall::Module { name } => {
                    program.add_module(&name);
                    continue;
                }
                SavedCall::Return { module, values } => {
                    program.add_return(id(module), &given.values(&values)?)?;
                    continue;
                }
                SavedCall::Parameter {
                    module,
                    name,
                    dtype,
                    shape,
                } => {
                    let dtype = dtype.parse().map_err(unknown)?;
                    let shape = Vec::from_iter(shape.into_iter().map(Extent::from));
                    program.add_parameter(id(module), &name, dtype, &shape)?
                }
                SavedCall::Literal {
                    module,
                    dtype,
                    shape,
                    elements,
                } => {
                    let dtype = dtype.parse().map_err(unknown)?;
                    let tensor = Tensor::from_owner(dtype, shape, reader.get(elements)?)?;
                    program.add_literal(id(module), tensor)?
                }
                SavedCall::Instruction {
                    module,
                    operator,
                    arguments,
                    name,
                    inputs,
                    modules,
                } => {
                    let operator = Operator::from_saved(&operator, arguments)?.named(name);
                    let modules = Vec::from_iter(modules.into_iter().map(id));
                    program.add_control(id(module), operator, &given.values(&inputs)?, &modules)?
                }
            };
            given.push(value);
        }
        Ok(program)
    }
}
