//! Prologues and epilogues, evaluated at a point.

use std::collections::HashMap;

use tachylite_ir::{DType, Expr, Fused, Layout, Node, NodeId, Scalar, ScalarOp, Store};

use super::memory::Access;
use super::{Emitter, Id, Point};

/// How a load hook returns its components.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    /// One register each.
    Registers,
    /// In words, as memory holds their type.
    Packed,
}

/// The size of `EpilogueInputs` in `kernel.glsl`.
const EPILOGUE_INPUT_WORDS: usize = 16;

/// A kernel's epilogue and stores, over the axes that its store hook has.
pub(crate) struct Epilogue {
    expr: Expr,
    stores: Vec<Store>,
}

impl Epilogue {
    /// Merges each group of the kernel's axes into one.
    pub fn new(fused: &Fused, groups: &[Vec<usize>]) -> Self {
        let regroup = |store: &Store| Store {
            layout: store.layout.regroup(groups),
            ..store.clone()
        };
        Self {
            expr: fused.epilogue.map_layouts(|layout| layout.regroup(groups)),
            stores: fused.stores.iter().map(regroup).collect(),
        }
    }

    /// Over the row-major index of the kernel's result.
    pub fn flat(fused: &Fused) -> Self {
        Self::new(fused, &[(0..fused.shape.len()).collect()])
    }

    /// Whether each store takes so many neighbours as whole words.
    pub fn stores_vectors(&self, width: usize) -> bool {
        let access = |store: &Store| Access::new(&store.layout, store.ty.dtype, width, width);
        self.stores.iter().all(|store| access(store).is_packed())
    }

    /// The bytes that it stores for each element, and loads for that element alone.
    pub fn bytes_per_element(&self) -> usize {
        let loads = self.expr.iter().filter_map(|(_, node, dtype)| match node {
            Node::Load { layout, .. } if !layout.is_broadcast() => Some(dtype),
            _ => None,
        });
        let stores = self.stores.iter().map(|store| store.ty.dtype);
        loads.chain(stores).map(|dtype| dtype.bytes_for(1)).sum()
    }
}

/// How many accesses it takes to evaluate `width` neighbours of an expression.
pub(crate) fn accesses(expr: &Expr, width: usize) -> usize {
    let count = |(_, node, dtype): (_, &Node, _)| match node {
        Node::Load { layout, .. } => Access::new(layout, dtype, width, width).count(width),
        _ => 0,
    };
    expr.iter().map(count).sum()
}

/// Whether each load of an expression over one axis takes `width` neighbours in a single access.
pub(crate) fn loads_vectors(expr: &Expr, width: usize) -> bool {
    accesses(expr, width) == expr.loads().count()
        && expr.loads().all(|(_, layout)| layout.stride(0).is_some())
}

/// The node to pack in place of one. Packing rounds, so a cast that only rounds is passed over.
fn before_packing(expr: &Expr, node: NodeId) -> NodeId {
    match &expr[node] {
        Node::Apply(ScalarOp::Cast(DType::F16 | DType::BF16), operands)
            if expr.dtype(operands[0]) == DType::F32 =>
        {
            operands[0]
        }
        _ => node,
    }
}

impl<'e> Emitter<'e> {
    /// The first loads of an epilogue whose words for `width` components fit in `capacity`.
    fn preloaded_inputs<'a>(
        &self,
        epilogue: &'a Epilogue,
        width: usize,
        mut capacity: usize,
    ) -> Vec<(NodeId, usize, &'a Layout, Access)> {
        let loads = epilogue.expr.iter().filter_map(|(id, node, dtype)| {
            let Node::Load { input, layout } = node else {
                return None;
            };
            let mut access = self.access(layout, dtype, width);
            access.is_pinned = true;
            capacity = capacity.checked_sub(access.words(width))?;
            Some((id, *input, layout, access))
        });
        loads.collect()
    }

    /// The components of every node. `loaded` has those of any loads that are already done.
    fn evaluate(
        &'e self,
        expr: &Expr,
        point: &Point<'e>,
        anchor: &[Id],
        mut loaded: HashMap<NodeId, Vec<Id>>,
    ) -> Vec<Vec<Id>> {
        let mut values: Vec<Vec<Id>> = Vec::with_capacity(expr.len());
        for (id, node, dtype) in expr.iter() {
            let components = 0..point.width;
            values.push(match node {
                Node::Load { input, layout } => loaded.remove(&id).unwrap_or_else(|| {
                    let access = self.access(layout, dtype, point.width);
                    self.decode(access, &self.fetch(*input, layout, access, point))
                }),
                Node::Constant(value) => vec![self.constant(*value); point.width],
                Node::Index(layout) => components
                    .map(|component| self.offset(layout, &point.component(component)).position())
                    .map(|offset| self.cast(offset, self.index_type, dtype))
                    .collect(),
                Node::Anchor => anchor.to_vec(),
                Node::Apply(op, operands) => {
                    let operand_type = expr.dtype(operands[operands.len() - 1]);
                    let apply = |component: usize| {
                        let operands = operands.iter().map(|node| values[node.index()][component]);
                        self.apply(*op, operand_type, &operands.collect::<Vec<_>>())
                    };
                    components.map(apply).collect()
                }
                Node::Check {
                    check,
                    operand,
                    origin,
                } => {
                    let components = &values[operand.index()];
                    self.check(check, origin.as_ref(), dtype, components, point.guard);
                    components.clone()
                }
            });
        }
        values
    }

    /// The components of an operand, or `filler` where the point's guard fails.
    pub fn read_or(&'e self, expr: &Expr, point: &Point<'e>, filler: Scalar) -> Vec<Id> {
        self.read_node(expr, expr.last(), point, filler)
    }

    fn read_node(
        &'e self,
        expr: &Expr,
        node: NodeId,
        point: &Point<'e>,
        filler: Scalar,
    ) -> Vec<Id> {
        let components =
            (self.evaluate(expr, point, &[], HashMap::new())).swap_remove(node.index());
        let is_filled = expr.as_load().is_some() && filler.bits() == 0;
        let Some(guard) = point.guard.filter(|_| !is_filled) else {
            return components;
        };
        let fill = |component| self.select(filler.dtype(), guard, component, self.constant(filler));
        components.into_iter().map(fill).collect()
    }

    /// The components of an operand, or zeros where the point's guard fails.
    pub fn read(&'e self, expr: &Expr, point: &Point<'e>) -> Vec<Id> {
        self.read_or(expr, point, Scalar::from_bits(expr.dtype(expr.last()), 0))
    }

    /// The components of several runs one after the other, each padded with zeros to `pitch`
    /// components.
    pub fn read_runs(
        &'e self,
        expr: &Expr,
        runs: &[Point<'e>],
        pitch: usize,
        form: Form,
    ) -> Vec<Id> {
        let dtype = expr.dtype(expr.last());
        if let (Form::Packed, Some((input, layout))) = (form, expr.as_load()) {
            let access = self.access(layout, dtype, pitch);
            if access.is_packed() && runs.iter().all(|run| run.width == pitch) {
                let fetch = |run| self.fetch(input, layout, access, run);
                return runs.iter().flat_map(fetch).collect();
            }
        }
        let node = match form {
            Form::Registers => expr.last(),
            Form::Packed => before_packing(expr, expr.last()),
        };
        let mut components = Vec::new();
        for run in runs {
            components.extend(self.read_node(expr, node, run, Scalar::from_bits(dtype, 0)));
            components.resize(components.len() + pitch - run.width, self.number(dtype, 0));
        }
        match form {
            Form::Registers => components,
            Form::Packed => self.pack(dtype, &components),
        }
    }

    /// Does as many of the epilogue's loads as fit in `EpilogueInputs`, for [`Emitter::write_with`].
    pub fn load_epilogue_inputs(&'e self, epilogue: &Epilogue, runs: &[Point<'e>]) -> Vec<Id> {
        let [point] = runs else { return Vec::new() };
        let loads = self.preloaded_inputs(epilogue, point.width, EPILOGUE_INPUT_WORDS);
        let fetch = |(_, input, layout, access)| self.fetch(input, layout, access, point);
        loads.into_iter().flat_map(fetch).collect()
    }

    /// Evaluates the epilogue on the anchor's components, and performs its stores.
    pub fn write(&'e self, epilogue: &Epilogue, point: &Point<'e>, anchor: &[Id]) {
        self.write_point(epilogue, point, anchor, &[]);
    }

    /// As [`Emitter::write_runs`], with what [`Emitter::load_epilogue_inputs`] gave for the same runs.
    pub fn write_with(
        &'e self,
        epilogue: &Epilogue,
        runs: &[Point<'e>],
        anchor: &[Id],
        epilogue_inputs: &[Id],
    ) {
        match runs {
            [whole] => self.write_point(epilogue, whole, anchor, epilogue_inputs),
            _ => self.write_runs(epilogue, runs, anchor),
        }
    }

    fn write_point(
        &'e self,
        epilogue: &Epilogue,
        point: &Point<'e>,
        anchor: &[Id],
        mut early: &[Id],
    ) {
        let mut loaded = HashMap::new();
        for (node, _, _, access) in self.preloaded_inputs(epilogue, point.width, early.len()) {
            let words;
            (words, early) = early.split_at(access.words(point.width));
            loaded.insert(node, self.decode(access, words));
        }
        let values = self.evaluate(&epilogue.expr, point, anchor, loaded);
        for (output, store) in epilogue.stores.iter().enumerate() {
            let components = &values[before_packing(&epilogue.expr, store.node).index()];
            self.store(output, &store.layout, store.ty.dtype, point, components);
        }
    }

    /// As [`Emitter::write`], for runs that divide the anchor's components among them.
    pub fn write_runs(&'e self, epilogue: &Epilogue, runs: &[Point<'e>], anchor: &[Id]) {
        for (run, components) in runs.iter().zip(anchor.chunks(anchor.len() / runs.len())) {
            self.write(epilogue, run, components);
        }
    }
}
