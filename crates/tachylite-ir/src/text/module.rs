//! Lists of named modules, each before its users, and their instructions.
//!
//! A module's label is its name, followed by `#2`, `#3`, ... where several share one.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::ptr;
use std::sync::Arc;

use super::parser::MAX_DEPTH;
use super::printer::{joined, name};
use super::{Input, Parser, Printer};
use crate::{Contents, Instruction, Module, Op, Origin, Result, ValueId};

fn input(module: &Module, value: ValueId, name: String) -> Input {
    match module.checked_type(value) {
        Ok(ty) => Input {
            name: Some(name),
            dtype: ty.dtype,
        },
        // Nothing that depends on its input's type takes a tuple.
        Err(_) => Input::unnamed(crate::DType::F32),
    }
}

impl Printer<'_> {
    pub(super) fn module_list(&mut self, main: &Module) -> fmt::Result {
        self.module_after_nested(main, &mut HashMap::new())
    }

    fn module_after_nested<'m>(
        &mut self,
        module: &'m Module,
        name_counts: &mut HashMap<&'m str, usize>,
    ) -> fmt::Result {
        for nested in (module.iter()).flat_map(|(_, instruction)| instruction.op.modules()) {
            if !self.labels.contains_key(&Arc::as_ptr(nested)) {
                self.module_after_nested(nested, name_counts)?;
                write!(self, "\n\n")?;
            }
        }
        let number = name_counts.entry(module.name()).or_default();
        *number += 1;
        let label = match number {
            1 => name(module.name()),
            _ => format!("{}#{number}", name(module.name())),
        };
        write!(self, "module {label}")?;
        self.labels.insert(ptr::from_ref(module), label);
        self.block(|printer| {
            for (value, instruction) in module.iter() {
                printer.line()?;
                write!(printer, "{value} = ")?;
                printer.instruction(module, instruction)?;
            }
            printer.line()?;
            write!(printer, "return")?;
            printer.values(module.outputs())
        })
    }

    pub(super) fn reference(&self, module: &Arc<Module>) -> String {
        let label = self.labels.get(&Arc::as_ptr(module));
        format!("@{}", label.cloned().unwrap_or_else(|| name(module.name())))
    }

    fn values(&mut self, values: &[ValueId]) -> fmt::Result {
        match values {
            [] => Ok(()),
            _ => write!(self, " {}", joined(values)),
        }
    }

    fn instruction(&mut self, module: &Module, instruction: &Instruction) -> fmt::Result {
        let Instruction { op, ty, .. } = instruction;
        let values = &instruction.inputs;
        let named = |&value: &ValueId| input(module, value, value.index().to_string());
        let inputs: Vec<_> = values.iter().map(named).collect();
        self.operation(op, &inputs, &mut |printer| printer.values(values))?;
        let shows_type = match op {
            Op::Literal(constant) => matches!(constant.contents(), Contents::Stored(_)),
            _ => matches!(op, Op::Parameter { .. }),
        };
        if !shows_type {
            write!(self, " : {ty}")?;
        }
        self.origin(instruction.origin.as_ref())
    }

    pub(super) fn origin(&mut self, origin: Option<&Origin>) -> fmt::Result {
        if let Some(origin) = origin.filter(|_| self.is_complete) {
            write!(self, " from {}", name(&origin.operator))?;
            if !origin.name.is_empty() {
                write!(self, " {:?}", origin.name)?;
            }
        }
        Ok(())
    }
}

/// A module as it is being read.
struct Scope<'a> {
    module: Module,
    names: HashMap<&'a str, ValueId>,
}

impl<'a> Parser<'a> {
    pub(super) fn module_list(&mut self) -> Result<Module> {
        loop {
            self.expect("module")?;
            let (mark, label) = (self.mark(), self.label()?);
            self.module_depth = 0;
            let module = self.module(&label.0)?;
            if self.is_at_end() {
                return Ok(module);
            }
            let Entry::Vacant(entry) = self.modules.entry(label) else {
                return Err(self.expected(mark, "a new name"));
            };
            entry.insert((module.into(), self.module_depth));
        }
    }

    fn label(&mut self) -> Result<(String, usize)> {
        let name = self.name()?;
        Ok((name, if self.eat("#") { self.integer()? } else { 1 }))
    }

    pub(super) fn reference(&mut self) -> Result<Arc<Module>> {
        self.expect("@")?;
        let (mark, label) = (self.mark(), self.label()?);
        match self.modules.get(&label) {
            None => Err(self.expected(mark, "an earlier module")),
            Some((_, MAX_DEPTH)) => Err(self.error(mark, "modules nest too deeply")),
            Some((module, depth)) => {
                self.module_depth = self.module_depth.max(depth + 1);
                if !self.used_modules.insert(Arc::as_ptr(module)) {
                    (self.expanded_size.add_module(module))
                        .map_err(|error| self.locate(mark, error))?;
                }
                Ok(Arc::clone(module))
            }
        }
    }

    fn module(&mut self, name: &str) -> Result<Module> {
        let mut scope = Scope {
            module: Module::new(name),
            names: HashMap::new(),
        };
        self.expect("{")?;
        while self.eat("%") {
            let name = self.word("a new name", |name| {
                (!scope.names.contains_key(name)).then_some(name)
            })?;
            self.expect("=")?;
            let value = self.instruction(&mut scope)?;
            scope.names.insert(name, value);
        }
        let mark = self.mark();
        self.expect("return")?;
        let outputs: Vec<_> = (self.values(&scope)?.into_iter())
            .map(|(_, value)| value)
            .collect();
        (scope.module.set_outputs(&outputs)).map_err(|error| self.locate(mark, error))?;
        self.expect("}")?;
        Ok(scope.module)
    }

    /// Any number of earlier values. A name before `=` starts the next instruction instead.
    fn values(&mut self, scope: &Scope<'a>) -> Result<Vec<(&'a str, ValueId)>> {
        let mark = self.mark();
        let is_use = self.eat("%") && !(self.word("a name", Some).is_ok() && self.sees("="));
        self.rewind(mark);
        if !is_use {
            return Ok(Vec::new());
        }
        self.separated(|parser| {
            parser.expect("%")?;
            parser.word("an earlier value", |name| {
                Some((name, *scope.names.get(name)?))
            })
        })
    }

    fn instruction(&mut self, scope: &mut Scope<'a>) -> Result<ValueId> {
        let (mark, mut values) = (self.mark(), Vec::new());
        let op = self.operation(&mut |parser| {
            let named = parser.values(scope)?.into_iter();
            values = named.clone().map(|(_, value)| value).collect();
            let inputs = named.map(|(name, value)| input(&scope.module, value, name.to_owned()));
            Ok(inputs.collect())
        })?;
        let stated = self.eat(":").then(|| self.ty()).transpose()?;
        let origin = self.eat("from").then(|| self.origin()).transpose()?;
        let name = op.name();
        let added = scope.module.add_from(origin, op, &values);
        let value = added.map_err(|error| self.locate(mark, error.context(name)))?;
        match (stated, &scope.module[value].ty) {
            (Some(stated), ty) if stated != *ty => {
                Err(self.error(mark, format!("{name} gives {ty}, not {stated}")))
            }
            _ => Ok(value),
        }
    }

    pub(super) fn origin(&mut self) -> Result<Origin> {
        let operator = self.name()?.into();
        let name = self.sees("\"").then(|| self.string()).transpose()?;
        Ok(Origin {
            operator,
            name: name.unwrap_or_default().into(),
        })
    }
}
