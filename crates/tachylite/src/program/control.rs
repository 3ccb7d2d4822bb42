//! Adding the instructions that run other modules.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use tachylite_ir::{
    self as ir, Dim, ExpandedSize, Module, Op, Origin, Result, Symbol, TensorType, bail, ensure,
    error,
};

use super::{ModuleId, Program, ValueId, module_builder};
use crate::Extent;

/// As deep as modules may nest, which bounds the recursion of everything that walks them.
const MAX_NESTING: usize = 48;

/// How an instruction runs its modules.
#[derive(Clone, Copy)]
pub(super) enum Control {
    RunOnTarget(usize),
    If,
    Loop,
    Select,
}

impl Program {
    pub(super) fn append_control(
        &mut self,
        module: ModuleId,
        origin: &Origin,
        control: Control,
        mut inputs: Vec<ir::ValueId>,
        modules: &[ModuleId],
    ) -> Result<ir::ValueId> {
        self.check_modules(module, control, inputs.len(), modules)?;
        let expanded_size = self.expanded_size_with(modules)?;
        let captured = self.captured_by(modules)?;
        for (outer, _) in &captured {
            inputs.push(self.localize(module, *outer)?);
        }
        let bodies = modules
            .iter()
            .map(|&body| self.instantiate(body, &captured));
        let bodies = bodies.collect::<Result<Vec<_>>>()?;
        let builder = &mut self.modules[module.index];
        let op = match control {
            Control::RunOnTarget(target_id) => Op::RunOnTarget {
                target_id,
                body: bodies[0].clone(),
            },
            Control::If => Op::If {
                then_branch: bodies[0].clone(),
                else_branch: bodies[1].clone(),
            },
            Control::Loop => Op::Loop {
                body: bodies[0].clone(),
            },
            Control::Select => {
                let types = inputs
                    .iter()
                    .map(|&input| builder.module.checked_type(input));
                let types = types.collect::<Result<Vec<_>>>()?;
                let results = selected_types(&bodies, &types)?;
                select_module(bodies, results, &types)?
            }
        };
        let added = builder.module.add_from(Some(origin.clone()), op, &inputs)?;
        for body in modules {
            self.modules[body.index].is_in_use = true;
        }
        self.expanded_size = expanded_size;
        Ok(added)
    }

    fn check_modules(
        &self,
        module: ModuleId,
        control: Control,
        input_count: usize,
        modules: &[ModuleId],
    ) -> Result<()> {
        let (fits, wanted) = match control {
            Control::RunOnTarget(_) | Control::Loop => (modules.len() == 1, "exactly one module"),
            Control::If => (modules.len() == 2, "exactly two modules"),
            Control::Select => (!modules.is_empty(), "at least one module"),
        };
        ensure!(
            fits,
            InvalidModel,
            "takes {wanted}, but gets {}",
            modules.len()
        );
        // A branch does not see the condition, and a body sees one trip number for two controls.
        let unseen = usize::from(matches!(control, Control::If | Control::Loop));
        for &body in modules {
            let builder = self.builder(body)?;
            let name = builder.module.name();
            ensure!(
                body != module && body != self.main(),
                InvalidModel,
                "the module {name:?} cannot run inside itself"
            );
            let count = builder.parameters().count();
            ensure!(
                input_count == count + unseen,
                InvalidModel,
                "the number of inputs is {input_count}, but must be {} for the module {name:?}",
                count + unseen
            );
        }
        Ok(())
    }

    /// The program's size once these modules have one more use each, if that is within the limits.
    fn expanded_size_with(&self, modules: &[ModuleId]) -> Result<ExpandedSize> {
        let (mut expanded_size, mut listed) = (self.expanded_size, HashSet::new());
        for body in modules {
            let builder = &self.modules[body.index];
            if !listed.insert(body) || builder.is_in_use {
                expanded_size.add_module(&builder.module)?;
            }
            ensure!(
                depth(&builder.module) < MAX_NESTING,
                Unsupported,
                "modules may nest only {MAX_NESTING} deep"
            );
        }
        Ok(expanded_size)
    }

    /// Each outer value that any of the modules uses.
    fn captured_by(&self, modules: &[ModuleId]) -> Result<Vec<(ValueId, TensorType)>> {
        let (mut captured, mut seen) = (Vec::new(), HashSet::new());
        for outer in modules
            .iter()
            .flat_map(|body| self.modules[body.index].captures())
        {
            if seen.insert(outer) {
                let ty = self
                    .builder(outer.module)?
                    .module
                    .checked_type(outer.inner)?;
                captured.push((outer, ty.clone()));
            }
        }
        Ok(captured)
    }

    /// A closed copy of a module. Its sizes that depend on data get new symbols, since they may
    /// differ from one use of the module to the next.
    fn instantiate(
        &mut self,
        body: ModuleId,
        captured: &[(ValueId, TensorType)],
    ) -> Result<Arc<Module>> {
        let closed = self.modules[body.index].close(captured)?;
        let renamed: BTreeMap<_, _> = (computed_symbols(&closed).into_iter())
            .map(|symbol| (symbol, self.dim(&Extent::Unknown)))
            .collect();
        if renamed.is_empty() {
            return Ok(Arc::new(closed));
        }
        let rename = |dim: &Dim| dim.substitute(&|symbol| renamed.get(&symbol).cloned());
        Ok(Arc::new(closed.map_dims(&rename)))
    }
}

/// The symbols that get their sizes from data, in a module and those nested in it.
pub(super) fn computed_symbols(module: &Module) -> Vec<Symbol> {
    let instructions = module_builder::all_instructions(module).into_iter();
    let defined = instructions.filter_map(|instruction| match &instruction.op {
        Op::Compress { length } => length.as_symbol(),
        _ => None,
    });
    defined.collect()
}

fn depth(module: &Module) -> usize {
    let nested = module
        .iter()
        .flat_map(|(_, instruction)| instruction.op.modules());
    1 + nested.map(|nested| depth(nested)).max().unwrap_or(0)
}

/// A `select_module` over those of the modules that inputs of these types could choose.
pub(super) fn select_module(
    mut modules: Vec<Arc<Module>>,
    results: Vec<TensorType>,
    inputs: &[&TensorType],
) -> Result<Op> {
    modules.retain(|module| {
        let mut pairs = module.parameter_types().zip(inputs);
        // A wrong type or rank stays, for the IR to report.
        pairs.all(|((_, parameter), input)| {
            parameter.rank() != input.rank() || parameter.shape.may_equal(&input.shape)
        })
    });
    if modules.is_empty() {
        let types: Vec<_> = inputs.iter().map(ToString::to_string).collect();
        bail!(InvalidInput, "no module takes ({})", types.join(", "));
    }
    Ok(Op::SelectModule { modules, results })
}

/// The types of the results, whichever module runs. Each axis must be the same in all of them, or
/// in all of them the same multiple of some axis of an input.
fn selected_types(modules: &[Arc<Module>], inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
    let first = &modules[0];
    let result_axis = |module: &Module, result: usize, axis: usize| {
        Some(module.output_types().nth(result)?.shape.get(axis)?.clone())
    };
    let parameter_axis = |module: &Module, position: usize, axis: usize| {
        Some(
            module
                .parameter_types()
                .nth(position)?
                .1
                .shape
                .get(axis)?
                .clone(),
        )
    };
    let size = |result: usize, axis: usize| {
        let in_first = result_axis(first, result, axis)?;
        let all_give = |size: &dyn Fn(&Module) -> Option<Dim>| {
            (modules.iter()).all(|module| result_axis(module, result, axis) == size(module))
        };
        if all_give(&|_| Some(in_first.clone())) {
            return Some(in_first);
        }
        let axes = (inputs.iter().enumerate())
            .flat_map(|(position, ty)| (0..ty.rank()).map(move |axis| (position, axis)));
        axes.into_iter().find_map(|(position, input_axis)| {
            let factor = in_first.div_exact(&parameter_axis(first, position, input_axis)?)?;
            all_give(&|module| Some(parameter_axis(module, position, input_axis)? * &factor))
                .then(|| &inputs[position].shape[input_axis] * &factor)
        })
    };
    let selected = |(result, ty): (usize, &TensorType)| {
        let dims = (0..ty.rank()).map(|axis| {
            size(result, axis).ok_or_else(|| {
                error!(
                    InvalidModel,
                    "the modules disagree: axis {axis} of result {result} is not the same in all of \
                     them, and does not grow with an axis of an input"
                )
            })
        });
        Ok(TensorType::new(ty.dtype, dims.collect::<Result<Vec<_>>>()?))
    };
    first.output_types().enumerate().map(selected).collect()
}
