//! How each value of the original module can be read in the fused one.
//!
//! A value is described by an [`Operand`]: one load for a stored value or a view of one, and a
//! longer expression for an inlined one. Until a kernel is emitted, the input number of a load is a
//! position in the table of buffers here.

use std::sync::Arc;

use tachylite_ir::{Expr, Fused, Layout, Module, Op, Operand, Result, Shape, Store, ValueId, bail};

pub(super) struct Values<'a> {
    original: &'a Module,
    fused: Module,
    /// The parameters, literals and stored results of the fused module.
    buffers: Vec<ValueId>,
    descriptions: Vec<Option<Operand>>,
    /// For each original value, a kernel's result that is exactly it and is no output yet.
    unclaimed: Vec<Option<ValueId>>,
}

impl<'a> Values<'a> {
    /// Starts the fused module with the parameters of the original.
    pub fn new(original: &'a Module) -> Result<Self> {
        let mut values = Self {
            original,
            fused: Module::new(original.name()),
            buffers: Vec::new(),
            descriptions: vec![None; original.len()],
            unclaimed: vec![None; original.len()],
        };
        for &parameter in original.parameters() {
            values.describe(parameter)?;
        }
        Ok(values)
    }

    /// How to read a value whose group, or whose views' group, has been added.
    pub fn describe(&mut self, value: ValueId) -> Result<Operand> {
        let mut views = Vec::new();
        let mut base = value;
        while self.descriptions[base.index()].is_none() && self.original[base].op.is_view() {
            views.push(base);
            base = self.original[base].inputs[0];
        }
        let mut operand = match &self.descriptions[base.index()] {
            Some(known) => known.clone(),
            None => self.describe_source(base)?,
        };
        for view in views.into_iter().rev() {
            let op = &self.original[view].op;
            // Work under a broadcast would be done again for each repetition.
            let repeats_work = matches!(op, Op::Broadcast(_)) && operand.expr.len() > 1;
            let viewed = |operand: &Operand| operand.expr.try_map_layouts(|layout| layout.view(op));
            let expr = match viewed(&operand).filter(|_| !repeats_work) {
                Some(expr) => Some(expr),
                None => viewed(&self.store(self.original[view].inputs[0])?),
            };
            let Some(expr) = expr else {
                bail!(Internal, "{} cannot view a contiguous buffer", op.name());
            };
            let shape = self.original.ty(view).shape.clone();
            operand = self.define(view, Operand { shape, expr });
        }
        Ok(operand)
    }

    fn describe_source(&mut self, source: ValueId) -> Result<Operand> {
        let instruction = &self.original[source];
        let ty = self.original.ty(source);
        let mut layout = Layout::contiguous(&ty.shape);
        match &instruction.op {
            Op::Iota { .. } => {}
            Op::DimValue(dim) => layout.offset = dim.clone(),
            op @ (Op::Parameter { .. } | Op::Literal(_)) => {
                let buffer = self.fused.add(op.clone(), &[])?;
                return Ok(self.define_as_buffer(source, buffer));
            }
            op => bail!(Internal, "{source} = {} is read before it runs", op.name()),
        }
        let mut expr = Expr::default();
        expr.offset(layout, ty.dtype);
        let shape = ty.shape.clone();
        Ok(self.define(source, Operand { shape, expr }))
    }

    /// Records how to read a value.
    pub fn define(&mut self, value: ValueId, operand: Operand) -> Operand {
        self.descriptions[value.index()].insert(operand).clone()
    }

    fn define_as_buffer(&mut self, value: ValueId, buffer: ValueId) -> Operand {
        let ty = self.original.ty(value);
        let mut expr = Expr::default();
        expr.load(self.buffers.len(), Layout::contiguous(&ty.shape), ty.dtype);
        self.buffers.push(buffer);
        let shape = ty.shape.clone();
        self.define(value, Operand { shape, expr })
    }

    /// Computes a value into a buffer of its own, and describes it as a contiguous load of that.
    pub fn store(&mut self, value: ValueId) -> Result<Operand> {
        let Operand { shape, expr } = self.describe(value)?;
        let store = Store {
            node: expr.last(),
            layout: Layout::contiguous(&shape),
            ty: self.original.ty(value).clone(),
        };
        let kernel = Fused {
            anchor: None,
            operands: Vec::new(),
            shape,
            epilogue: expr,
            stores: vec![store],
        };
        self.emit(kernel, value, &[value])?;
        self.describe(value)
    }

    /// A value's expression over another shape with as many elements.
    pub fn reshaped(&mut self, value: ValueId, shape: &Shape) -> Result<Expr> {
        let reshape =
            |operand: Operand| operand.expr.try_map_layouts(|layout| layout.reshape(shape));
        if let Some(expr) = reshape(self.describe(value)?) {
            return Ok(expr);
        }
        let stored = self.store(value)?;
        Ok(stored.expr.map_layouts(|_| Layout::contiguous(shape)))
    }

    /// Adds a kernel that takes its origin from `head` and whose stores hold `results`.
    pub fn emit(&mut self, mut kernel: Fused, head: ValueId, results: &[ValueId]) -> Result<()> {
        let mut inputs = Vec::new();
        let prologues = kernel.operands.iter_mut().map(|operand| &mut operand.expr);
        for expr in prologues.chain([&mut kernel.epilogue]) {
            expr.renumber_inputs(|buffer| {
                let buffer = self.buffers[buffer];
                let known = inputs.iter().position(|&input| input == buffer);
                known.unwrap_or_else(|| {
                    inputs.push(buffer);
                    inputs.len() - 1
                })
            });
        }
        let origin = self.original[head].origin.clone();
        let kernel = (self.fused).add_from(origin, Op::Fused(Arc::new(kernel)), &inputs)?;
        for (index, &result) in results.iter().enumerate() {
            let buffer = match results.len() {
                1 => kernel,
                _ => self.fused.add(Op::GetTupleElem { index }, &[kernel])?,
            };
            self.define_as_buffer(result, buffer);
            self.unclaimed[result.index()] = Some(buffer);
        }
        Ok(())
    }

    /// The fused module. An output that no kernel has stored just so gets a kernel of its own.
    pub fn finish(mut self) -> Result<Module> {
        let mut outputs = Vec::new();
        for &output in self.original.outputs() {
            if self.unclaimed[output.index()].is_none() {
                self.store(output)?;
            }
            outputs.extend(self.unclaimed[output.index()].take());
        }
        self.fused.set_outputs(&outputs)?;
        Ok(self.fused)
    }
}

/// Whether an operand is a whole buffer read in order, which every anchor can take.
pub(super) fn is_plain(operand: &Operand) -> bool {
    (operand.expr.as_load()).is_some_and(|(_, layout)| layout.is_contiguous())
}
