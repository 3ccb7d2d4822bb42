//! The greedy pattern rewrite driver, with common subexpression elimination (CSE).
//!
//! A pass rebuilds its module front to back. Each instruction is first copied and then offered to
//! the pass's [`Rule`]s, one of which may return a replacement. What a rule emits is offered to the
//! rules in turn, so one sweep reaches a fixed point. Nothing is changed in place: a rule that
//! gives up halfway leaves only dead code, which is eliminated at the end. CSE is by hash-consing:
//! emitting an instruction that exists already returns the existing one.

use std::hash::BuildHasher;
use std::ops::Deref;
use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};
use tachylite_ir::{
    Constant, DType, Dim, Instruction, Module, Op, Origin, Reduction, Result, Scalar, ScalarOp,
    Shape, ValueId,
};

use crate::simplify;

/// How deeply rules may recurse through what they emit. A rule that follows a chain of instructions
/// stops here before the stack runs out, however long the chain is.
const MAX_DEPTH: usize = 48;

/// A rewrite pattern. Returns a replacement for the value, or `None` if it does not match.
pub(crate) type Rule = fn(&mut Rewriter<'_>, ValueId) -> Rewritten;

/// What a [`Rule`] returns.
pub(crate) type Rewritten = Result<Option<ValueId>>;

/// Returns from a [`Rule`] with no match unless a condition holds or a `let` pattern fits.
macro_rules! need {
    (let $pattern:pat = $value:expr) => {
        let $pattern = $value else {
            return Ok(None);
        };
    };
    ($condition:expr) => {
        match $condition {
            true => {}
            false => return Ok(None),
        }
    };
}
pub(crate) use need;

/// Applies the rules, earlier lists first, throughout a module and those nested in it.
pub(crate) fn rewrite(module: &Module, rules: &[&[Rule]]) -> Result<Module> {
    let nested = |_, nested: &Module| rewrite(nested, rules);
    let mut rewriter = Rewriter::new(module, rules);
    let outputs = rewriter.walk(nested, |rewriter, _, op, inputs| rewriter.emit(op, &inputs))?;
    rewriter.finish(&outputs)
}

/// Rebuilds a module with a callback for each instruction, as [`Rewriter::walk`] describes, for a
/// pass that has analysed the whole module first. What it emits is simplified, and outputs keep
/// their types.
pub(crate) fn rebuild(
    module: &Module,
    nested: impl Fn(ValueId, &Module) -> Result<Module>,
    replace: impl FnMut(&mut Rewriter<'_>, ValueId, Op, Vec<ValueId>) -> Result<ValueId>,
) -> Result<Module> {
    let mut rewriter = Rewriter::new(module, &simplify::RULES);
    let outputs = rewriter.walk(nested, replace)?;
    rewriter.finish(&outputs)
}

/// The module being rebuilt, which it dereferences to.
pub(crate) struct Rewriter<'a> {
    original: &'a Module,
    /// The number of uses of each original value.
    original_uses: Vec<usize>,
    rules: &'a [&'a [Rule]],
    module: Module,
    replacements: Vec<ValueId>,
    /// By the hash of an operator and its inputs: the instruction that has them, and what the rules made of
    /// it. Keys that held both would take a third of a pass to copy and to drop.
    emitted: HashMap<u64, [ValueId; 2]>,
    /// For each new value, the uses of the original values that it replaces.
    use_counts: Vec<usize>,
    origin: Option<Origin>,
    depth: usize,
}

impl<'a> Rewriter<'a> {
    pub fn new(original: &'a Module, rules: &'a [&'a [Rule]]) -> Self {
        let mut original_uses = vec![0; original.len()];
        let inputs = original.iter().flat_map(|(_, each)| &each.inputs);
        (inputs.chain(original.outputs())).for_each(|value| original_uses[value.index()] += 1);
        Self {
            original,
            original_uses,
            rules,
            module: Module::new(original.name()),
            replacements: Vec::with_capacity(original.len()),
            emitted: HashMap::with_capacity(original.len()),
            use_counts: Vec::new(),
            origin: None,
            depth: 0,
        }
    }

    /// Visits the original's instructions in order, and returns the replacements of its outputs.
    ///
    /// `nested` rewrites each module that an operator holds. `replace` then gets the original value,
    /// its operator with the new modules, and the replacements of its inputs, and returns the value's
    /// own replacement.
    pub fn walk(
        &mut self,
        nested: impl Fn(ValueId, &Module) -> Result<Module>,
        mut replace: impl FnMut(&mut Self, ValueId, Op, Vec<ValueId>) -> Result<ValueId>,
    ) -> Result<Vec<ValueId>> {
        let original = self.original;
        for (value, _) in original.iter() {
            let (mut op, inputs) = self.begin(value);
            for module in op.modules_mut() {
                *module = Arc::new(nested(value, module)?);
            }
            let replacement = replace(self, value, op, inputs)?;
            self.end(value, replacement);
        }
        let mut outputs = self.replacements_of(original.outputs());
        for (output, ty) in outputs.iter_mut().zip(original.output_types()) {
            *output = self.cast(*output, ty.dtype)?;
        }
        Ok(outputs)
    }

    /// Starts on the original's next instruction, and returns its operator and its inputs' replacements.
    pub fn begin(&mut self, value: ValueId) -> (Op, Vec<ValueId>) {
        let instruction = &self.original[value];
        self.origin.clone_from(&instruction.origin);
        (
            instruction.op.clone(),
            self.replacements_of(&instruction.inputs),
        )
    }

    /// Records the replacement of the instruction that was [begun](Self::begin).
    pub fn end(&mut self, value: ValueId, replacement: ValueId) {
        self.replacements.push(replacement);
        self.use_counts[replacement.index()] += self.original_uses[value.index()];
    }

    /// The replacement of each of these original values.
    pub fn replacements_of(&self, originals: &[ValueId]) -> Vec<ValueId> {
        let replacement = |original: &ValueId| self.replacements[original.index()];
        originals.iter().map(replacement).collect()
    }

    /// The new module with these outputs.
    pub fn finish(mut self, outputs: &[ValueId]) -> Result<Module> {
        self.module.set_outputs(outputs)?;
        self.module.remove_dead_code();
        Ok(self.module)
    }

    /// Adds an instruction, applying CSE and the rules, and returns the value that results.
    pub fn emit(&mut self, op: impl Into<Op>, inputs: &[ValueId]) -> Result<ValueId> {
        let op = op.into();
        // Different constants may have one hash, so a key that is taken leads on to the next.
        let mut key = self.emitted.hasher().hash_one((&op, inputs));
        while let Some(&[known, result]) = self.emitted.get(&key) {
            if self[known].inputs == inputs && self[known].op == op {
                return Ok(result);
            }
            key = key.wrapping_add(1);
        }
        let is_unique = matches!(op, Op::Parameter { .. }) || !op.is_pure();
        let appended = self.append(op, inputs)?;
        if is_unique {
            return Ok(appended);
        }
        let mut value = appended;
        if self.depth < MAX_DEPTH {
            self.depth += 1;
            let mut rules = self.rules.iter().copied().flatten();
            let found = rules.find_map(|rule| rule(self, value).transpose());
            self.depth -= 1;
            value = found.transpose()?.unwrap_or(value);
        }
        while self.emitted.contains_key(&key) {
            key = key.wrapping_add(1);
        }
        self.emitted.insert(key, [appended, value]);
        Ok(value)
    }

    /// Emits a value's operator on other inputs, under that value's origin.
    pub fn emit_copy(&mut self, value: ValueId, inputs: &[ValueId]) -> Result<ValueId> {
        let Instruction { op, origin, .. } = self.module[value].clone();
        let current = std::mem::replace(&mut self.origin, origin);
        let emitted = self.emit(op, inputs);
        self.origin = current;
        emitted
    }

    /// Adds an instruction without applying CSE or the rules.
    pub fn append(&mut self, op: Op, inputs: &[ValueId]) -> Result<ValueId> {
        let value = self.module.add_from(self.origin.clone(), op, inputs)?;
        self.use_counts.push(0);
        Ok(value)
    }

    /// Whether several instructions use the value, so that rewriting it for one would repeat work.
    pub fn is_shared(&self, value: ValueId) -> bool {
        self.use_counts[value.index()] > 1
    }

    /// The operator of a value.
    pub fn op(&self, value: ValueId) -> &Op {
        &self.module[value].op
    }

    /// The input of a value that has one.
    pub fn input(&self, value: ValueId) -> ValueId {
        self.module[value].inputs[0]
    }

    /// The shape of a tensor.
    pub fn shape(&self, value: ValueId) -> Shape {
        self.ty(value).shape.clone()
    }

    /// The operator and the inputs of a value, if it has `N` inputs.
    pub fn parts<const N: usize>(&self, value: ValueId) -> Option<(&Op, [ValueId; N])> {
        Some((self.op(value), self[value].inputs[..].try_into().ok()?))
    }

    /// The inputs of a value, if it applies `op`.
    pub fn operands<const N: usize>(&self, value: ValueId, op: ScalarOp) -> Option<[ValueId; N]> {
        let (found, inputs) = self.parts(value)?;
        (*found == Op::Elementwise(op)).then_some(inputs)
    }

    /// The tensor of the given shape whose elements are all `scalar`.
    pub fn splat(&mut self, scalar: Scalar, shape: &Shape) -> Result<ValueId> {
        let literal = self.emit(Op::Literal(scalar.into()), &[])?;
        self.repeated(literal, shape)
    }

    /// A value of one element, repeated to fill a shape.
    pub fn repeated(&mut self, value: ValueId, shape: &[Dim]) -> Result<ValueId> {
        let reshaped = self.reshape(value, &vec![Dim::ONE; shape.len()])?;
        self.broadcast(reshaped, shape)
    }

    /// A vector that lies along one axis of a shape, and is repeated along the others.
    pub fn along(&mut self, vector: ValueId, axis: usize, shape: &[Dim]) -> Result<ValueId> {
        let aligned = Shape(vec![Dim::ONE; shape.len()]).with(axis, &shape[axis]);
        let reshaped = self.reshape(vector, &aligned)?;
        self.broadcast(reshaped, shape)
    }

    /// A dim as an `i64` tensor of the same shape as `like`.
    pub fn dim_like(&mut self, dim: &Dim, like: ValueId) -> Result<ValueId> {
        let value = self.emit(Op::DimValue(dim.clone()), &[])?;
        self.repeated(value, &self.shape(like))
    }

    /// The `i64` vector 0, 1, 2, ... of a length.
    pub fn iota(&mut self, length: &Dim) -> Result<ValueId> {
        let (dtype, length) = (DType::I64, length.clone());
        self.emit(Op::Iota { dtype, length }, &[])
    }

    /// Indices of a gather, with `size` added to those that count from the end.
    pub fn wrap_indices(&mut self, indices: ValueId, size: ValueId) -> Result<ValueId> {
        let is_negative = self.with_scalar(ScalarOp::Less, indices, 0.0)?;
        let wrapped = self.emit(ScalarOp::Add, &[indices, size])?;
        self.emit(ScalarOp::Select, &[is_negative, wrapped, indices])
    }

    /// Indices into an axis as `i64`s from its start, and the same within its range.
    pub fn wrapped_and_clamped(
        &mut self,
        indices: ValueId,
        size: &Dim,
    ) -> Result<(ValueId, ValueId)> {
        let indices = self.cast(indices, DType::I64)?;
        let (size, last) = (
            self.dim_like(size, indices)?,
            self.dim_like(&(size - 1), indices)?,
        );
        let wrapped = self.wrap_indices(indices, size)?;
        let at_most_last = self.emit(ScalarOp::Min, &[wrapped, last])?;
        Ok((wrapped, self.with_scalar(ScalarOp::Max, at_most_last, 0.0)?))
    }

    /// The tensor of the same type as `like` whose elements are all `number`.
    pub fn splat_like(&mut self, number: f64, like: ValueId) -> Result<ValueId> {
        let scalar = Scalar::from_f64(self.ty(like).dtype, number);
        self.splat(scalar, &self.shape(like))
    }

    /// Emits a constant.
    pub fn literal(&mut self, constant: &Constant) -> Result<ValueId> {
        self.emit(Op::Literal(constant.clone()), &[])
    }

    /// `value op number`.
    pub fn with_scalar(&mut self, op: ScalarOp, value: ValueId, number: f64) -> Result<ValueId> {
        let splat = self.splat_like(number, value)?;
        self.emit(op, &[value, splat])
    }

    /// The value converted to a type that it may already have.
    pub fn cast(&mut self, value: ValueId, dtype: DType) -> Result<ValueId> {
        match self.ty(value).dtype == dtype {
            true => Ok(value),
            false => self.emit(ScalarOp::Cast(dtype), &[value]),
        }
    }

    /// The value under another shape.
    pub fn reshape(&mut self, value: ValueId, shape: &[Dim]) -> Result<ValueId> {
        self.emit(Op::Reshape(Shape::new(shape)), &[value])
    }

    /// The value with its axes reordered.
    pub fn transpose(&mut self, value: ValueId, permutation: &[usize]) -> Result<ValueId> {
        self.emit(Op::Transpose(permutation.to_vec()), &[value])
    }

    /// The value with its axes of size 1 repeated.
    pub fn broadcast(&mut self, value: ValueId, shape: &[Dim]) -> Result<ValueId> {
        self.emit(Op::Broadcast(Shape::new(shape)), &[value])
    }

    /// The reduction along some axes, which stay with size 1.
    pub fn reduce_keep_dims(
        &mut self,
        reduction: Reduction,
        value: ValueId,
        axes: &[usize],
    ) -> Result<ValueId> {
        let kept = (axes.iter()).fold(self.shape(value), |kept, &axis| kept.with(axis, 1));
        let axes = axes.to_vec();
        let reduced = self.emit(Op::Reduce { reduction, axes }, &[value])?;
        self.reshape(reduced, &kept)
    }

    /// The value with its last two axes swapped.
    pub fn transpose_matrices(&mut self, value: ValueId) -> Result<ValueId> {
        let rank = self.ty(value).rank();
        let mut permutation: Vec<_> = (0..rank).collect();
        permutation.swap(rank - 2, rank - 1);
        self.transpose(value, &permutation)
    }
}

impl Deref for Rewriter<'_> {
    type Target = Module;

    fn deref(&self) -> &Module {
        &self.module
    }
}

/// The constant that a value is, or is a broadcast of.
pub(crate) fn broadcast_constant(module: &Module, value: ValueId) -> Option<&Constant> {
    let source = match module[value].op {
        Op::Broadcast(_) => module[value].inputs[0],
        _ => value,
    };
    match &module[source].op {
        Op::Literal(constant) => Some(constant),
        _ => None,
    }
}

/// The scalar, if the value is a constant whose elements are all that one.
pub(crate) fn splat_value(module: &Module, value: ValueId) -> Option<Scalar> {
    broadcast_constant(module, value)?.as_scalar()
}

/// Both orders of a commutative operator's inputs.
pub(crate) fn either_order([left, right]: [ValueId; 2]) -> [(ValueId, ValueId); 2] {
    [(left, right), (right, left)]
}
