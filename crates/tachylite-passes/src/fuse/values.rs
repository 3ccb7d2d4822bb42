//! The value map: how each value of the original module is read in the fused one.
//!
//! Each value has an [`Operand`]: one load for a stored value or a view of one, and a longer
//! expression for an inlined one. Until a kernel is emitted, the input number of a load is a
//! position in the table of buffers here.

use std::collections::HashMap;
use std::sync::Arc;

use tachylite_ir::{Expr, Fused, Layout, Module, Op, Operand, Result, Shape, Store, ValueId, bail};

use super::in_place_concat::{Place, Slot, places_of_inputs};
use super::rounding::round_before_discontinuities;

pub(super) struct Values<'a> {
    original: &'a Module,
    fused: Module,
    /// The parameters, literals and stored results of the fused module.
    buffers: Vec<ValueId>,
    operands: Vec<Option<Operand>>,
    /// For each original value, a kernel's result that holds just that value and is not yet an
    /// output.
    unclaimed: Vec<Option<ValueId>>,
    /// The results that hold a value in a slot of a concatenation's buffer.
    parts: HashMap<Place, ValueId>,
}

impl<'a> Values<'a> {
    /// Starts the fused module with the parameters of the original.
    pub fn new(original: &'a Module) -> Result<Self> {
        let mut values = Self {
            original,
            fused: Module::new(original.name()),
            buffers: Vec::new(),
            operands: vec![None; original.len()],
            unclaimed: vec![None; original.len()],
            parts: HashMap::new(),
        };
        for &parameter in original.parameters() {
            values.operand_of(parameter)?;
        }
        Ok(values)
    }

    /// How to read a value whose group, or whose views' group, has been added.
    pub fn operand_of(&mut self, value: ValueId) -> Result<Operand> {
        let mut views = Vec::new();
        let mut base = value;
        while self.operands[base.index()].is_none() && self.original[base].op.is_view() {
            views.push(base);
            base = self.original[base].inputs[0];
        }
        let mut operand = match &self.operands[base.index()] {
            Some(known) => known.clone(),
            None => self.operand_of_leaf(base)?,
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

    fn operand_of_leaf(&mut self, leaf: ValueId) -> Result<Operand> {
        let instruction = &self.original[leaf];
        let ty = self.original.ty(leaf);
        let mut layout = Layout::contiguous(&ty.shape);
        match &instruction.op {
            Op::Iota { .. } => {}
            Op::DimValue(dim) => layout.offset = dim.clone(),
            op @ (Op::Parameter { .. } | Op::Literal(_)) => {
                let buffer = self.fused.add(op.clone(), &[])?;
                return Ok(self.define_as_buffer(&Place::own(leaf), buffer));
            }
            op => bail!(Internal, "{leaf} = {} is read before it runs", op.name()),
        }
        let mut expr = Expr::default();
        expr.offset(layout, ty.dtype);
        let shape = ty.shape.clone();
        Ok(self.define(leaf, Operand { shape, expr }))
    }

    /// Records how to read a value.
    pub fn define(&mut self, value: ValueId, operand: Operand) -> Operand {
        self.operands[value.index()].insert(operand).clone()
    }

    fn define_as_buffer(&mut self, place: &Place, buffer: ValueId) -> Operand {
        let ty = self.original.ty(place.value);
        let mut expr = Expr::default();
        expr.load(self.buffers.len(), place.layout(self.original), ty.dtype);
        self.buffers.push(buffer);
        let shape = ty.shape.clone();
        self.define(place.value, Operand { shape, expr })
    }

    /// Records that a result of the fused module holds a value in the given place.
    fn record(&mut self, place: &Place, buffer: ValueId) {
        self.define_as_buffer(place, buffer);
        match place.slot {
            Some(_) => _ = self.parts.insert(place.clone(), buffer),
            None => self.unclaimed[place.value.index()] = Some(buffer),
        }
    }

    /// Computes a value into a buffer of its own, and returns a contiguous load of that.
    pub fn store(&mut self, value: ValueId) -> Result<Operand> {
        self.store_in(&Place::own(value))?;
        self.operand_of(value)
    }

    fn store_in(&mut self, place: &Place) -> Result<()> {
        let Operand { shape, expr } = self.operand_of(place.value)?;
        let store = Store {
            node: expr.last(),
            layout: place.layout(self.original),
            ty: place.buffer_type(self.original),
        };
        let kernel = Fused {
            anchor: None,
            operands: Vec::new(),
            shape,
            epilogue: expr,
            stores: vec![store],
        };
        self.emit(kernel, place.value, std::slice::from_ref(place))
    }

    /// Makes a concatenation of inputs that lie side by side in its slot, copying those that no
    /// kernel has stored there.
    pub fn assemble(&mut self, concat: ValueId, slot: &Slot) -> Result<()> {
        let mut parts = Vec::new();
        let mut places = places_of_inputs(self.original, concat, slot);
        if self.original[concat].op == Op::Append {
            parts.push(self.state(places.remove(0).value)?);
        }
        for place in places {
            if !self.parts.contains_key(&place) {
                // The copy is for the concatenation. Other readers need not wait for it.
                let operand = self.operand_of(place.value)?;
                self.store_in(&place)?;
                if operand.expr.as_load().is_some() {
                    self.define(place.value, operand);
                }
            }
            parts.push(self.parts[&place]);
        }
        let origin = self.original[concat].origin.clone();
        let buffer = self.fused.add_from(origin, Op::Assemble, &parts)?;
        let slot = (slot.whole != concat).then(|| slot.clone());
        let value = concat;
        self.record(&Place { value, slot }, buffer);
        Ok(())
    }

    /// The parameter of the fused module that an append continues.
    fn state(&self, state: ValueId) -> Result<ValueId> {
        match self.original.parameters().binary_search(&state) {
            Ok(position) => Ok(self.fused.parameters()[position]),
            Err(_) => bail!(
                InvalidModel,
                "an append continues {state}, which is no parameter"
            ),
        }
    }

    /// A value's expression over another shape with as many elements.
    pub fn reshaped(&mut self, value: ValueId, shape: &Shape) -> Result<Expr> {
        let reshape =
            |operand: Operand| operand.expr.try_map_layouts(|layout| layout.reshape(shape));
        if let Some(expr) = reshape(self.operand_of(value)?) {
            return Ok(expr);
        }
        let stored = self.store(value)?;
        Ok(stored.expr.map_layouts(|_| Layout::contiguous(shape)))
    }

    /// Adds a kernel that takes its origin from `head` and whose stores hold `results`.
    pub fn emit(&mut self, mut kernel: Fused, head: ValueId, results: &[Place]) -> Result<()> {
        round_before_discontinuities(&mut kernel)?;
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
        for (index, result) in results.iter().enumerate() {
            let buffer = match results.len() {
                1 => kernel,
                _ => self.fused.add(Op::GetTupleElem { index }, &[kernel])?,
            };
            self.record(result, buffer);
        }
        Ok(())
    }

    /// The fused module. An output that no kernel has stored in its final layout gets a kernel of
    /// its own.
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
pub(super) fn is_contiguous_load(operand: &Operand) -> bool {
    (operand.expr.as_load()).is_some_and(|(_, layout)| layout.is_contiguous())
}
