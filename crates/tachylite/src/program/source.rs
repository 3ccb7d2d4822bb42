//! A finished program as a source of modules.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tachylite_ir::{
    Argument, Builder, Dim, InputAxis, Module, Op, Result, Source, Stage, Symbol, TensorType, bail,
    ensure,
};

use super::control::select_module;
use super::{Program, module_builder};
use crate::Extent;

struct ProgramSource {
    main: Module,
    /// What each symbol stands for.
    symbols: Vec<Extent>,
    /// The symbols whose sizes are compiled in.
    pinned: BTreeSet<Symbol>,
}

impl Program {
    /// The main module, and what each symbol stands for.
    #[cfg(feature = "onnx")]
    pub(crate) fn into_main(self) -> Result<(Module, Vec<Extent>)> {
        Ok((self.modules[0].close(&[])?, self.symbols))
    }

    /// Dims whose names are in `pinned` are compiled in.
    pub(super) fn finish(&self, pinned: &BTreeSet<String>) -> Result<Arc<dyn Source>> {
        let main = self.modules[0].close(&[])?;
        let given = main.parameter_types().flat_map(|(_, ty)| ty.shape.iter());
        let computed = super::control::computed_symbols(&main);
        let known: BTreeSet<_> = given.filter_map(Dim::as_symbol).chain(computed).collect();
        let instructions = module_builder::all_instructions(&main).into_iter();
        let types = instructions.flat_map(|instruction| instruction.ty.tensors());
        let mut used = types.flat_map(|ty| ty.shape.iter()).flat_map(Dim::symbols);
        if let Some(Symbol(number)) = used.find(|symbol| !known.contains(symbol)) {
            let name = &self.symbols[number as usize];
            bail!(
                InvalidModel,
                "the dim {name} is not an axis of any parameter of the main module"
            );
        }
        let is_pinned = |symbol: &Symbol| matches!(&self.symbols[symbol.0 as usize], Extent::Named(name) if pinned.contains(name));
        Ok(Arc::new(ProgramSource {
            main,
            symbols: self.symbols.clone(),
            pinned: known.into_iter().filter(is_pinned).collect(),
        }))
    }
}

impl ProgramSource {
    /// Declares the arguments to a builder, and gives the dim that stands for each of the symbols.
    fn declare<'a>(
        &self,
        builder: &mut Builder<'a>,
        arguments: &[&'a dyn Argument],
    ) -> Result<BTreeMap<Symbol, Dim>> {
        let (mut dims, mut sizes) = (BTreeMap::new(), BTreeMap::new());
        for ((name, ty), &argument) in self.main.parameter_types().zip(arguments) {
            let labels: Vec<_> = ty.shape.iter().map(Dim::to_string).collect();
            let axes = ty
                .shape
                .iter()
                .zip(&labels)
                .map(|(dim, label)| match dim.as_symbol() {
                    Some(symbol) if !self.pinned.contains(&symbol) => InputAxis::Named(label),
                    _ => InputAxis::Static,
                });
            let input = builder.input(name, argument, &axes.collect::<Vec<_>>())?;
            let declared = builder
                .module()
                .ty(input)
                .shape
                .iter()
                .zip(argument.shape());
            for (dim, (new, &size)) in ty.shape.iter().zip(declared) {
                let Some(symbol) = dim.as_symbol() else {
                    continue;
                };
                let earlier = *sizes.entry(symbol).or_insert(size);
                ensure!(
                    earlier == size,
                    InvalidInput,
                    "the input {name:?} is {}, but its dim {} is {earlier} elsewhere",
                    TensorType::of(argument),
                    self.symbols[symbol.0 as usize]
                );
                dims.insert(symbol, new.clone());
            }
        }
        Ok(dims)
    }
}

impl Source for ProgramSource {
    fn specialize(&self, arguments: &[&dyn Argument]) -> Result<Stage> {
        let mut builder = Builder::new(self.main.name());
        let mut dims = self.declare(&mut builder, arguments)?;
        let mut stage = builder.finish(&[])?;
        for symbol in super::control::computed_symbols(&self.main) {
            /// A guess at a size that depends on data. It steers only tuning.
            const TYPICAL_COUNT: i64 = 64;
            dims.insert(symbol, Symbol(stage.hints.0.len() as u32).into());
            stage.hints.0.push(TYPICAL_COUNT);
        }
        let substitute = |dim: &Dim| dim.substitute(&|symbol| dims.get(&symbol).cloned());
        stage.module = recheck(&self.main.map_dims(&substitute))?;
        Ok(stage)
    }
}

/// The module, checked again now that some of its dims are constants.
fn recheck(module: &Module) -> Result<Module> {
    let mut checked = Module::new(module.name());
    for (_, instruction) in module.iter() {
        let in_node = |error: crate::Error| error.at(instruction.origin.as_ref());
        let mut op = match instruction.op.clone() {
            Op::SelectModule { modules, results } => {
                let inputs: Vec<_> = instruction
                    .inputs
                    .iter()
                    .map(|&input| module.ty(input))
                    .collect();
                select_module(modules, results, &inputs).map_err(in_node)?
            }
            op => op,
        };
        for nested in op.modules_mut() {
            *nested = Arc::new(recheck(nested)?);
        }
        (checked.add_from(instruction.origin.clone(), op, &instruction.inputs)).map_err(in_node)?;
    }
    checked.set_outputs(module.outputs())?;
    Ok(checked)
}
