//! Compiling: a lowered module's schedule, with its weights packed.

use std::collections::HashMap;
use std::sync::Arc;

use tachylite_ir::{Constant, Module, Op, Result, Sizes};
use tachylite_passes::stack_as_matrix;
use tachylite_target::{self as target, Kernel, Order, Schedule};

use super::runtime::Runtime;
use crate::plan::in_place::reuse_dead_inputs;
use crate::weights::{Format, Request, Weight};

/// A module compiled for any sizes: what all its bindings share.
pub struct CompiledModule {
    pub runtime: Arc<Runtime>,
    pub schedule: Schedule,
    pub weights: Vec<Weight>,
    pub uses: Vec<WeightUses>,
    /// The elements of all the weights.
    pub all_weights: usize,
}

/// The weights of one kernel, as positions among the module's.
pub struct WeightUses {
    /// For each input that is a constant and is read in row-major order.
    pub inputs: Vec<Option<usize>>,
    /// For the second operand, if it is packed.
    pub packed: Option<(usize, Format)>,
}

/// The distinct weights of a module, in the order that kernels first need them.
#[derive(Default)]
struct Requests {
    list: Vec<Request>,
    positions: HashMap<Request, usize>,
}

impl Requests {
    fn add(&mut self, constant: &Constant, shape: &[usize], format: Format) -> usize {
        let request = Request {
            constant: constant.clone(),
            shape: shape.to_vec(),
            format,
        };
        *self.positions.entry(request).or_insert_with_key(|request| {
            self.list.push(request.clone());
            self.list.len() - 1
        })
    }

    fn add_packed(
        &mut self,
        kernel: &Kernel,
        hints: &Sizes,
        runtime: &Runtime,
    ) -> Option<(usize, Format)> {
        let operand = kernel.fused.operands.get(1)?;
        let ((input, layout), shape) = (operand.expr.as_load()?, operand.shape.as_constant()?);
        let target::Buffer::Constant(constant) = &kernel.inputs[input] else {
            return None;
        };
        if !layout.is_contiguous() || constant.count() != shape.iter().product() {
            return None;
        }
        let format = Format::choose(
            &kernel.fused,
            constant,
            &shape,
            hints,
            &*runtime.microkernels,
        )?;
        if let (Format::Matrix(_), &[count, depth, columns]) = (format, &shape[..]) {
            let matrix = stack_as_matrix(constant, [count, depth, columns]).ok()?;
            return Some((self.add(&matrix, matrix.shape(), format), format));
        }
        Some((self.add(constant, &shape, format), format))
    }

    fn add_kernel(&mut self, kernel: &Kernel, hints: &Sizes, runtime: &Runtime) -> WeightUses {
        let (fused, packed) = (&kernel.fused, self.add_packed(kernel, hints, runtime));
        let mut formats = vec![None; kernel.inputs.len()];
        for (position, expr) in fused.exprs().enumerate() {
            let is_table =
                position == 0 && matches!(fused.anchor, Some(Op::Gather { .. })) && expr.len() == 1;
            for (input, _) in expr.loads().filter(|_| position != 1 || packed.is_none()) {
                formats[input] = Some(if is_table {
                    Format::Table
                } else {
                    Format::Plain
                });
            }
        }
        let add = |(buffer, format): (&target::Buffer, Option<Format>)| match buffer {
            target::Buffer::Constant(constant) => {
                Some(self.add(constant, constant.shape(), format?))
            }
            _ => None,
        };
        WeightUses {
            inputs: kernel.inputs.iter().zip(formats).map(add).collect(),
            packed,
        }
    }
}

impl CompiledModule {
    pub fn new(runtime: Arc<Runtime>, module: &Module, hints: &Sizes) -> Result<Self> {
        let mut schedule = Schedule::new(module, Order::Sequential)?;
        reuse_dead_inputs(&mut schedule);
        let mut requests = Requests::default();
        let uses = schedule
            .kernels
            .iter()
            .map(|kernel| requests.add_kernel(kernel, hints, &runtime))
            .collect();
        let weights = runtime.weights.get(
            &requests.list,
            &*runtime.microkernels,
            &runtime.pool,
            runtime.guard_pages,
        )?;
        let counts = requests.list.iter().map(|request| request.constant.count());
        Ok(Self {
            all_weights: counts.fold(0, usize::saturating_add),
            runtime,
            schedule,
            weights,
            uses,
        })
    }
}
