//! A program as the calls that built it, which is how it is saved.
//!
//! The builder's interface is stable and the IR is not, so a later release can make the same calls
//! again. An operator is the name of the function that makes it, with that function's arguments.

use std::collections::HashMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};
use tachylite_ir::{Constant, Contents, DType, Op, Result, ScalarOp, Tensor, bail, error};

use super::operator::{Control, Kind, TensorOp};
use super::{ModuleId, Operator, Program, ValueId, Windows};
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
        shape: Vec<Axis>,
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
        arguments: Json,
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
pub(crate) enum Axis {
    Fixed(usize),
    Named(String),
    Unknown,
}

fn axes(extents: &[Extent]) -> Vec<Axis> {
    let axis = |extent: &Extent| match extent {
        Extent::Fixed(size) => Axis::Fixed(*size),
        Extent::Named(name) => Axis::Named(name.clone()),
        Extent::Unknown => Axis::Unknown,
    };
    extents.iter().map(axis).collect()
}

fn extents(axes: Vec<Axis>) -> Vec<Extent> {
    let extent = |axis| match axis {
        Axis::Fixed(size) => Extent::Fixed(size),
        Axis::Named(name) => Extent::Named(name),
        Axis::Unknown => Extent::Unknown,
    };
    axes.into_iter().map(extent).collect()
}

impl Program {
    pub(super) fn record(&mut self, call: Call) {
        if let Some(history) = &mut self.history {
            history.push(call);
        }
    }

    pub(super) fn calls(&self, writer: &mut Writer) -> Result<Vec<SavedCall>> {
        let Some(history) = &self.history else {
            bail!(Unsupported, "a program from IR text cannot be saved");
        };
        let given = history.iter().filter_map(|call| match call {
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
                    shape: axes(shape),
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
                    operator: operator.type_name.to_owned(),
                    arguments: operator.arguments()?,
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
        history.iter().map(save).collect()
    }

    pub(crate) fn replay(calls: Vec<SavedCall>, reader: &Reader) -> Result<Self> {
        let (mut program, mut given) = (Self::new(), Vec::new());
        let main = program.main();
        let id = |index| ModuleId { index, ..main };
        for call in calls {
            let values = |numbers: Vec<usize>| {
                let values = numbers.into_iter().map(|number| given.get(number).copied());
                (values.collect::<Option<Vec<ValueId>>>())
                    .ok_or_else(|| error!(InvalidModel, "a value is used before it is added"))
            };
            let value = match call {
                SavedCall::Module { name } => {
                    program.add_module(&name);
                    continue;
                }
                SavedCall::Return {
                    module,
                    values: numbers,
                } => {
                    program.add_return(id(module), &values(numbers)?)?;
                    continue;
                }
                SavedCall::Parameter {
                    module,
                    name,
                    dtype,
                    shape,
                } => {
                    let dtype = dtype.parse().map_err(unknown)?;
                    program.add_parameter(id(module), &name, dtype, &extents(shape))?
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
                    let operator = Operator::from_call(&operator, arguments)?.named(name);
                    let modules = Vec::from_iter(modules.into_iter().map(id));
                    program.add_control(id(module), operator, &values(inputs)?, &modules)?
                }
            };
            given.push(value);
        }
        Ok(program)
    }
}

/// Strides, dilations and padding.
type SavedWindows = (
    Option<Vec<usize>>,
    Option<Vec<usize>>,
    Option<Vec<(usize, usize)>>,
);

impl Windows {
    fn saved(&self) -> SavedWindows {
        (
            self.strides.clone(),
            self.dilations.clone(),
            self.padding.clone(),
        )
    }

    fn from_saved((strides, dilations, padding): SavedWindows) -> Self {
        Self {
            strides,
            dilations,
            padding,
        }
    }
}

impl Operator {
    /// The arguments of the function that made it. A float is the bits of an `f64`, since JSON has
    /// no infinity.
    fn arguments(&self) -> Result<Json> {
        let op = match &self.kind {
            Kind::Control(Control::RunOnTarget(target_id)) => return Ok(json!([target_id])),
            Kind::Control(Control::If | Control::Loop | Control::Select) => return Ok(json!([])),
            Kind::Tensor(op) => op,
        };
        Ok(match op {
            TensorOp::Elementwise(ScalarOp::Cast(dtype)) => json!([dtype.name()]),
            TensorOp::Elementwise(_) | TensorOp::MatMul | TensorOp::NonMaxSuppression => json!([]),
            TensorOp::Reshape(shape) | TensorOp::Broadcast(shape) => json!([axes(shape)]),
            TensorOp::Slice { axis, range } => json!([axis, range.start, range.end]),
            TensorOp::Pad { padding, value } => json!([padding, value.to_bits()]),
            TensorOp::Conv { windows, groups } => json!([windows.saved(), groups]),
            TensorOp::MaxPool { sizes, windows } => json!([sizes, windows.saved()]),
            TensorOp::Plain(op) => match op {
                Op::Softmax | Op::Scan { .. } => json!([]),
                Op::GetTupleElem { index } => json!([index]),
                Op::Concat { axis } | Op::Gather { axis } => json!([axis]),
                Op::Transpose(axes) | Op::Reduce { axes, .. } => json!([axes]),
                Op::TopK { count, .. } => json!([count.as_constant()]),
                Op::Normalize { epsilon, .. } => json!([epsilon.to_f64().to_bits()]),
                other => bail!(Internal, "{} cannot be saved", other.name()),
            },
        })
    }

    fn from_call(function: &str, arguments: Json) -> Result<Self> {
        fn take<Arguments: DeserializeOwned>(arguments: Json) -> Result<Arguments> {
            serde_json::from_value(arguments).map_err(unknown)
        }
        fn one<Argument: DeserializeOwned>(arguments: Json) -> Result<Argument> {
            take(arguments).map(|(only,)| only)
        }
        let epsilon = |arguments| one(arguments).map(|bits| f64::from_bits(bits) as f32);
        let list = one::<Vec<usize>>;
        let bare = (Self::ELEMENTWISE.iter().map(|make| make()))
            .chain([Self::if_else(), Self::loop_while(), Self::select_module()])
            .chain([Self::cumulative_sum(), Self::matmul(), Self::softmax()])
            .chain([Self::non_max_suppression()])
            .find(|operator| operator.type_name == function);
        if let Some(operator) = bare {
            return take::<[Json; 0]>(arguments).map(|[]| operator);
        }
        Ok(match function {
            "run_on_target" => Self::run_on_target(one::<usize>(arguments)?),
            "get_tuple_elem" => Self::get_tuple_elem(one(arguments)?),
            "cast" => Self::cast(one::<String>(arguments)?.parse().map_err(unknown)?),
            "reshape" => Self::reshape(&extents(one(arguments)?)),
            "transpose" => Self::transpose(&list(arguments)?),
            "broadcast" => Self::broadcast(&extents(one(arguments)?)),
            "concat" => Self::concat(one(arguments)?),
            "gather" => Self::gather(one(arguments)?),
            "reduce_sum" => Self::reduce_sum(&list(arguments)?),
            "reduce_mean" => Self::reduce_mean(&list(arguments)?),
            "reduce_product" => Self::reduce_product(&list(arguments)?),
            "reduce_min" => Self::reduce_min(&list(arguments)?),
            "reduce_max" => Self::reduce_max(&list(arguments)?),
            "top_k" => Self::top_k(one(arguments)?),
            "layer_norm" => Self::layer_norm(epsilon(arguments)?),
            "rms_norm" => Self::rms_norm(epsilon(arguments)?),
            "slice" => {
                let (axis, start, end) = take(arguments)?;
                Self::slice(axis, start..end)
            }
            "pad" => {
                let (padding, bits): (Vec<_>, _) = take(arguments)?;
                Self::pad(&padding, f64::from_bits(bits))
            }
            "conv" => {
                let (windows, groups) = take(arguments)?;
                Self::conv(Windows::from_saved(windows), groups)
            }
            "max_pool" => {
                let (sizes, windows): (Vec<_>, _) = take(arguments)?;
                Self::max_pool(&sizes, Windows::from_saved(windows))
            }
            _ => return Err(unknown(format_args!("unknown operator {function}"))),
        })
    }
}
