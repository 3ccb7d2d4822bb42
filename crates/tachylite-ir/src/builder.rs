//! Specialisation: building a module for particular inputs, with symbolic dims and guards.

use std::collections::HashMap;
use std::sync::Arc;

use crate::guard::ShapeEnv;
use crate::signature::{InputPattern, is_all_ones};
use crate::{
    Argument, Dim, Module, Op, Origin, Result, Scalar, Signature, Stage, Tensor, TensorType,
    ValueId, bail, ensure,
};

/// Whether one axis of an input has a static or a dynamic size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputAxis<'a> {
    /// The size is compiled in.
    Static,
    /// The size gets a symbol of its own.
    Dynamic,
    /// The size shares a symbol with the axes that have the same name and the same size.
    Named(&'a str),
}

/// Builds a [`Stage`]: a module together with the guards under which it is right.
///
/// Answering a question may eliminate a symbol from the whole module. Dims obtained earlier stay
/// valid, and may be passed back in; only their structure is out of date, so compare them with
/// [`Builder::equal`] and not with `==`.
pub struct Builder<'a> {
    module: Module,
    shape_env: ShapeEnv,
    inputs: Vec<(&'a dyn Argument, InputPattern)>,
    named: HashMap<(String, usize), Dim>,
    origin: Option<Origin>,
}

impl<'a> Builder<'a> {
    /// Starts a module with the given name.
    pub fn new(name: impl Into<Arc<str>>) -> Self {
        Self {
            module: Module::new(name),
            shape_env: ShapeEnv::default(),
            inputs: Vec::new(),
            named: HashMap::new(),
            origin: None,
        }
    }

    /// The instructions so far.
    pub fn module(&self) -> &Module {
        &self.module
    }

    /// Sets the origin of the instructions that follow, and returns the one before.
    pub fn set_origin(&mut self, origin: Option<Origin>) -> Option<Origin> {
        std::mem::replace(&mut self.origin, origin)
    }

    /// Adds the next parameter, shaped like `argument`. Sizes 0 and 1 are always compiled in.
    pub fn input(
        &mut self,
        name: &str,
        argument: &'a dyn Argument,
        axes: &[InputAxis<'_>],
    ) -> Result<ValueId> {
        ensure!(
            axes.len() == argument.shape().len(),
            InvalidInput,
            "the input {name:?} should have {} axes, but is {}",
            axes.len(),
            TensorType::of(argument)
        );
        let dims = (axes.iter().zip(argument.shape())).map(|(axis, &size)| match axis {
            InputAxis::Static => size.into(),
            InputAxis::Dynamic => self.shape_env.new_symbol(size as i64),
            InputAxis::Named(name) => (self.named.entry((name.to_string(), size)))
                .or_insert_with(|| self.shape_env.new_symbol(size as i64))
                .clone(),
        });
        let ty = TensorType::new(argument.dtype(), dims);
        let pattern = InputPattern {
            ty: ty.clone(),
            extents: None,
            exact: None,
            all_ones: None,
        };
        self.inputs.push((argument, pattern));
        let name = name.into();
        self.add(Op::Parameter { name, ty }, &[])
    }

    fn position_of(&self, parameter: ValueId) -> Result<usize> {
        match self.module.parameters().binary_search(&parameter) {
            Ok(position) if position < self.inputs.len() => Ok(position),
            _ => bail!(Internal, "{parameter} is not an input"),
        }
    }

    /// The elements of a small input. The plan will serve only inputs with exactly these.
    pub fn input_contents(&mut self, parameter: ValueId) -> Result<Tensor> {
        let position = self.position_of(parameter)?;
        let (argument, pattern) = &mut self.inputs[position];
        // The plan outlives the run, after which memory that the caller lent may change.
        let contents = argument.contents()?.into_exclusive()?;
        Ok(pattern.exact.insert(contents).clone())
    }

    /// The elements of a small integer input, as sizes: those above 1 become symbols, and the rest
    /// are guarded by value.
    pub fn input_extents(&mut self, parameter: ValueId) -> Result<Vec<Dim>> {
        let position = self.position_of(parameter)?;
        let (argument, pattern) = &mut self.inputs[position];
        if let Some(extents) = &pattern.extents {
            return Ok(extents.clone());
        }
        let contents = argument.contents()?;
        let elements = Scalar::elements_of(&contents);
        let extents = elements.map(|element| self.shape_env.new_symbol(element.to_i64()));
        Ok(pattern.extents.insert(extents.collect()).clone())
    }

    /// Whether every element of an integer input is 1, as in a mask that hides nothing. The plan
    /// will serve only inputs that give the same answer.
    pub fn input_is_all_ones(&mut self, parameter: ValueId) -> Result<bool> {
        let position = self.position_of(parameter)?;
        let (argument, pattern) = &mut self.inputs[position];
        Ok(*pattern.all_ones.insert(is_all_ones(&argument.contents()?)))
    }

    /// Appends an instruction, guarding that its sizes are not negative and that a slice stays
    /// inside its input.
    pub fn add(&mut self, op: impl Into<Op>, inputs: &[ValueId]) -> Result<ValueId> {
        let op = op.into().map_dims(&|dim| self.shape_env.resolve(dim));
        let value = self.module.add_from(self.origin.clone(), op, inputs)?;
        let instruction = &self.module[value];
        for ty in instruction.ty.tensors() {
            for dim in ty.shape.iter().filter(|dim| dim.as_symbol().is_none()) {
                ensure!(
                    self.shape_env.non_negative(dim)?,
                    InvalidInput,
                    "the input is too small: the result would be {}",
                    ty.map_dims(&|dim| self.at_hints(dim))
                );
            }
        }
        if let Op::Slice(slice) = &instruction.op {
            let (slice, input) = (slice.clone(), self.module.ty(inputs[0]).clone());
            if self.less(&Dim::ZERO, &slice.length)? {
                let last = &slice.start + (&slice.length - 1) * slice.step;
                for position in [&slice.start, &last] {
                    ensure!(
                        !self.less(position, &Dim::ZERO)?
                            && self.less(position, &input.shape[slice.axis])?,
                        InvalidInput,
                        "axis {} of {} has no position {}",
                        slice.axis,
                        input.map_dims(&|dim| self.at_hints(dim)),
                        self.at_hints(position)
                    );
                }
            }
        }
        Ok(value)
    }

    /// The dim's value for the present inputs, for use in messages. Adds no guard.
    pub fn at_hints(&self, dim: &Dim) -> Dim {
        (dim.evaluate(&self.shape_env.hints)).map_or_else(|_| dim.clone(), Dim::from)
    }

    /// The dim in terms of the symbols that remain.
    pub fn resolve(&self, dim: &Dim) -> Dim {
        self.shape_env.resolve(dim)
    }

    /// Whether two dims are equal. If so, they are the same dim throughout the module from now on.
    pub fn equal(&mut self, left: &Dim, right: &Dim) -> Result<bool> {
        if left == right {
            return Ok(true);
        }
        let eliminated = self.shape_env.eliminated();
        let answer = self.shape_env.is_zero(&(left - right))?;
        if self.shape_env.eliminated() > eliminated {
            self.module = self.module.map_dims(&|dim| self.shape_env.resolve(dim));
        }
        Ok(answer)
    }

    /// Whether `left < right`.
    pub fn less(&mut self, left: &Dim, right: &Dim) -> Result<bool> {
        Ok(!self.shape_env.non_negative(&(left - right))?)
    }

    /// The dim's value. The plan will serve only inputs that give exactly this one.
    pub fn pin(&mut self, dim: &Dim) -> Result<i64> {
        let value = dim.evaluate(&self.shape_env.hints)?;
        self.equal(dim, &value.into())?;
        Ok(value)
    }

    /// The finished stage, with nothing left over.
    pub fn finish(mut self, outputs: &[ValueId]) -> Result<Stage> {
        self.module.set_outputs(outputs)?;
        let ShapeEnv {
            hints,
            guards,
            definitions,
            ..
        } = self.shape_env;
        let signature = Signature {
            inputs: self.inputs.into_iter().map(|input| input.1).collect(),
            symbol_count: hints.0.len(),
            definitions,
            guards: guards.into_iter().collect(),
        };
        Ok(Stage {
            module: self.module,
            signature,
            hints,
            rest: None,
        })
    }
}
