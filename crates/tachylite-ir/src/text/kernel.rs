//! The body of a fused kernel: its operands, its anchor, its epilogue and its stores.

use std::collections::HashMap;
use std::fmt;

use super::printer::joined;
use super::{Input, Parser, Printer};
use crate::op::check::CHECK;
use crate::{
    Dim, Expr, Fused, Layout, Mode, Node, NodeId, Op, Operand, Result, ScalarOp, Shape, Store,
    TensorType,
};

fn node_name(node: &NodeId) -> String {
    format!("${}", node.index())
}

fn axis(modes: &[Mode]) -> String {
    let mode = |mode: &Mode| format!("{}:{}", mode.size, mode.stride);
    match modes {
        [] => "1".to_owned(),
        [only] => mode(only),
        _ => format!("({})", joined(modes.iter().map(mode))),
    }
}

/// The first input with the given name.
fn position_of(inputs: &[Input], name: &str) -> Option<usize> {
    (inputs.iter()).position(|input| input.name.as_deref() == Some(name))
}

fn anchor_inputs(operands: &[Operand]) -> Vec<Input> {
    let dtypes = operands.iter().map(Operand::dtype);
    dtypes.map(Input::unnamed).collect()
}

impl Printer<'_> {
    pub(super) fn kernel(&mut self, kernel: &Fused, inputs: &[Input]) -> fmt::Result {
        write!(self, " over {}", kernel.shape)?;
        self.block(|printer| {
            for operand in &kernel.operands {
                printer.line()?;
                printer.operand(operand, inputs)?;
            }
            if let Some(anchor) = &kernel.anchor {
                printer.line()?;
                printer.operation(anchor, &anchor_inputs(&kernel.operands), &mut |_| Ok(()))?;
            }
            printer.expr(&kernel.epilogue, &kernel.shape, inputs)?;
            for store in &kernel.stores {
                printer.line()?;
                write!(printer, "store {}", node_name(&store.node))?;
                printer.layout(&store.layout, &kernel.shape)?;
                printer.unless_default("shape", &store.ty.shape, &kernel.shape)?;
            }
            Ok(())
        })
    }

    fn operand(&mut self, operand: &Operand, inputs: &[Input]) -> fmt::Result {
        write!(self, "operand {}", operand.shape)?;
        let Some((input, layout)) = operand.expr.as_load() else {
            return self.block(|printer| printer.expr(&operand.expr, &operand.shape, inputs));
        };
        write!(self, " = ")?;
        self.load(input, inputs)?;
        self.layout(layout, &operand.shape)
    }

    fn expr(&mut self, expr: &Expr, shape: &Shape, inputs: &[Input]) -> fmt::Result {
        for (id, node, dtype) in expr.iter() {
            self.line()?;
            write!(self, "{} = ", node_name(&id))?;
            match node {
                Node::Load { input, layout } => {
                    self.load(*input, inputs)?;
                    self.layout(layout, shape)?;
                }
                Node::Constant(value) => write!(self, "constant {dtype} {}", self.scalar(*value))?,
                Node::Index(layout) => {
                    write!(self, "index {dtype}")?;
                    self.layout(layout, shape)?;
                }
                Node::Anchor => write!(self, "anchor {dtype}")?,
                Node::Apply(op, operands) => {
                    let operands = joined(operands.iter().map(node_name));
                    match op {
                        ScalarOp::Cast(_) => write!(self, "{op} {dtype} {operands}")?,
                        _ => write!(self, "{op} {operands}")?,
                    }
                }
                Node::Check {
                    check,
                    operand,
                    origin,
                } => {
                    self.operation(&Op::Check(check.clone()), &[], &mut |_| Ok(()))?;
                    write!(self, " {}", node_name(operand))?;
                    self.origin(origin.as_ref())?;
                }
            }
        }
        Ok(())
    }

    /// Names the input by its value where that is unambiguous, and else by its position.
    fn load(&mut self, input: usize, inputs: &[Input]) -> fmt::Result {
        match &inputs[input].name {
            Some(name) if position_of(inputs, name) == Some(input) => write!(self, "load %{name}"),
            _ => write!(self, "load {input}"),
        }
    }

    fn layout(&mut self, layout: &Layout, shape: &Shape) -> fmt::Result {
        if layout.axes != Layout::contiguous(shape).axes {
            let axes = joined(layout.axes.iter().map(|modes| axis(modes)));
            write!(self, " [{axes}]")?;
        }
        self.unless_default("offset", &layout.offset, &Dim::ZERO)
    }
}

/// An expression as it is being read.
struct Scope<'a, 'b> {
    shape: &'b Shape,
    inputs: &'b [Input],
    expr: Expr,
    names: HashMap<&'a str, NodeId>,
}

impl<'b> Scope<'_, 'b> {
    fn new(shape: &'b Shape, inputs: &'b [Input]) -> Self {
        Self {
            shape,
            inputs,
            expr: Expr::default(),
            names: HashMap::new(),
        }
    }
}

impl<'a> Parser<'a> {
    pub(super) fn kernel(&mut self, inputs: &[Input]) -> Result<Fused> {
        self.expect("over")?;
        let shape = self.shape()?;
        self.expect("{")?;
        let mut operands = Vec::new();
        while self.eat("operand") {
            operands.push(self.operand(inputs)?);
        }
        let anchor = match self.sees("$") {
            true => None,
            false => Some(self.operation(&mut |_| Ok(anchor_inputs(&operands)))?),
        };
        let mut scope = Scope::new(&shape, inputs);
        self.expr(&mut scope)?;
        let mut stores = Vec::new();
        while self.eat("store") {
            let (node, layout) = (self.node_use(&scope)?, self.layout(&shape)?);
            let ty = TensorType {
                dtype: scope.expr.dtype(node),
                shape: (self.optional("shape", Self::shape)?).unwrap_or_else(|| shape.clone()),
            };
            stores.push(Store { node, layout, ty });
        }
        self.expect("}")?;
        Ok(Fused {
            anchor,
            operands,
            epilogue: scope.expr,
            shape,
            stores,
        })
    }

    fn operand(&mut self, inputs: &[Input]) -> Result<Operand> {
        let shape = self.shape()?;
        let mut scope = Scope::new(&shape, inputs);
        if self.eat("=") {
            self.node(&mut scope)?;
        } else {
            self.expect("{")?;
            self.expr(&mut scope)?;
            self.expect("}")?;
        }
        Ok(Operand {
            expr: scope.expr,
            shape,
        })
    }

    /// One or more named nodes.
    fn expr(&mut self, scope: &mut Scope<'a, '_>) -> Result<()> {
        while self.sees("$") || scope.expr.is_empty() {
            self.expect("$")?;
            let name = self.word("a new name", |name| {
                (!scope.names.contains_key(name)).then_some(name)
            })?;
            self.expect("=")?;
            let node = self.node(scope)?;
            scope.names.insert(name, node);
        }
        Ok(())
    }

    fn node(&mut self, scope: &mut Scope<'a, '_>) -> Result<NodeId> {
        let mark = self.mark();
        if self.eat("load") {
            let input = self.loaded_input(scope.inputs)?;
            let layout = self.layout(scope.shape)?;
            Ok(scope.expr.load(input, layout, scope.inputs[input].dtype))
        } else if self.eat("constant") {
            let dtype = self.dtype()?;
            Ok(scope.expr.constant(self.scalar(dtype)?))
        } else if self.eat("index") {
            let dtype = self.dtype()?;
            Ok(scope.expr.offset(self.layout(scope.shape)?, dtype))
        } else if self.eat("anchor") {
            Ok(scope.expr.anchor(self.dtype()?))
        } else if self.eat("check") {
            let check = CHECK.parse(self, &mut |_| Ok(Vec::new()))?;
            let operand = self.node_use(scope)?;
            let origin = self.eat("from").then(|| self.origin()).transpose()?;
            (scope.expr.check(check, operand, origin)).map_err(|error| self.locate(mark, error))
        } else {
            let op = self.scalar_operator()?;
            let operands = self.separated(|parser| parser.node_use(scope))?;
            (scope.expr.apply(op, &operands)).map_err(|error| self.locate(mark, error))
        }
    }

    pub(super) fn scalar_operator(&mut self) -> Result<ScalarOp> {
        if self.eat("cast") {
            return self.dtype().map(ScalarOp::Cast);
        }
        self.word("an operator", |word| {
            ScalarOp::PLAIN.iter().copied().find(|op| op.name() == word)
        })
    }

    fn node_use(&mut self, scope: &Scope<'a, '_>) -> Result<NodeId> {
        self.expect("$")?;
        self.word("an earlier node", |name| scope.names.get(name).copied())
    }

    fn loaded_input(&mut self, inputs: &[Input]) -> Result<usize> {
        let is_named = self.eat("%");
        self.word("an input of the kernel", |word| match is_named {
            true => position_of(inputs, word),
            false => word
                .parse()
                .ok()
                .filter(|&position| position < inputs.len()),
        })
    }

    fn layout(&mut self, shape: &Shape) -> Result<Layout> {
        let axes = match self.sees("[") {
            true => self.list(Self::modes)?,
            false => Layout::contiguous(shape).axes,
        };
        let offset = self.optional("offset", Self::dim)?.unwrap_or(Dim::ZERO);
        Ok(Layout { offset, axes })
    }

    fn modes(&mut self) -> Result<Vec<Mode>> {
        if self.sees("(") {
            return self.enclosed(["(", ")"], Self::mode);
        }
        let mark = self.mark();
        if self.dim()? == 1 && !self.sees(":") {
            return Ok(Vec::new());
        }
        self.rewind(mark);
        Ok(vec![self.mode()?])
    }

    fn mode(&mut self) -> Result<Mode> {
        let (size, stride) = self.dim_pair()?;
        Ok(Mode { size, stride })
    }
}
