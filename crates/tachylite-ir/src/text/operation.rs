//! Operators: a name, attributes in a fixed order, and then the inputs.
//!
//! Inputs look different in an instruction, in a recipe and in an anchor, so the caller prints or
//! reads them when called back.

use std::fmt::{self, Display};

use super::printer::joined;
use super::{Input, Parser, Printer};
use crate::{
    Allowed, Attention, Check, Conv, ConvLayout, DType, Norm, Op, Padding, Reduction, Result,
    ScalarOp, Slice, Window,
};

const CONV_LAYOUTS: [(&str, ConvLayout); 2] = [
    ("channels_first", ConvLayout::ChannelsFirst),
    ("channels_last", ConvLayout::ChannelsLast),
];
const ORDERS: [(&str, bool); 2] = [("largest", true), ("smallest", false)];
const NORMS: [(&str, Norm); 2] = [("layer", Norm::Layer), ("rms", Norm::Rms)];

fn name_of<T: PartialEq>(options: &[(&'static str, T)], chosen: &T) -> &'static str {
    let option = options.iter().find(|(_, value)| value == chosen);
    option.map_or("", |(name, _)| name)
}

/// The type of the first input. Without one the operator is refused whatever its attributes are.
fn first_dtype(inputs: &[Input]) -> DType {
    inputs.first().map_or(DType::F32, |input| input.dtype)
}

fn padding(ends: &Padding) -> String {
    format!("{}:{}", ends.before, ends.after)
}

impl Printer<'_> {
    pub(super) fn operation(
        &mut self,
        op: &Op,
        inputs: &[Input],
        print_inputs: &mut dyn FnMut(&mut Self) -> fmt::Result,
    ) -> fmt::Result {
        write!(self, "{}", op.name())?;
        self.attributes(op, first_dtype(inputs))?;
        print_inputs(self)?;
        match op {
            Op::Fused(kernel) => self.kernel(kernel, inputs),
            _ => Ok(()),
        }
    }

    fn attributes(&mut self, op: &Op, dtype: DType) -> fmt::Result {
        match op {
            Op::Parameter { name, ty } => write!(self, " {name:?} : {ty}"),
            Op::Literal(constant) => {
                write!(self, " ")?;
                self.constant(constant)
            }
            Op::Iota { dtype, length } => write!(self, " {dtype} {length}"),
            Op::DimValue(dim) => write!(self, " {dim}"),
            Op::Reshape(shape) | Op::Broadcast(shape) => write!(self, " {shape}"),
            Op::Transpose(permutation) => write!(self, " {permutation:?}"),
            Op::Slice(slice) => {
                let Slice { start, length, .. } = slice;
                write!(self, " axis={} start={start} length={length}", slice.axis)?;
                self.unless_default("step", slice.step, 1)
            }
            Op::Elementwise(ScalarOp::Cast(dtype)) | Op::BitCast(dtype) => write!(self, " {dtype}"),
            Op::Elementwise(_)
            | Op::NonMaxSuppression
            | Op::Softmax
            | Op::Fused(_)
            | Op::Append
            | Op::Assemble => Ok(()),
            Op::Check(check) => self.check(check),
            Op::Concat { axis } | Op::Gather { axis } => write!(self, " axis={axis}"),
            Op::Pad {
                padding: ends,
                value,
            } => {
                let (ends, value) = (joined(ends.iter().map(padding)), self.scalar(*value));
                write!(self, " padding=[{ends}] value={value}")
            }
            Op::Reduce { reduction, axes } => write!(self, " {} axes={axes:?}", reduction.name()),
            Op::WindowReduce { reduction, windows } => {
                write!(self, " {}", reduction.name())?;
                self.windows(windows)
            }
            Op::Scatter { combine } => {
                write!(self, " {}", combine.map_or("replace", Reduction::name))
            }
            Op::Scan { reduction } => write!(self, " {}", reduction.name()),
            Op::Compress { length } => write!(self, " length={length}"),
            Op::TopK { count, largest } => {
                write!(self, " {} count={count}", name_of(&ORDERS, largest))
            }
            Op::MatMul { accumulator } => {
                self.unless_default("accumulator", *accumulator, dtype.accumulator())
            }
            Op::Conv(conv) => {
                write!(self, " {}", name_of(&CONV_LAYOUTS, &conv.layout))?;
                self.windows(&conv.windows)?;
                self.unless_default("groups", conv.groups, 1)?;
                self.unless_default("accumulator", conv.accumulator, dtype.accumulator())
            }
            Op::Normalize { norm, epsilon } => {
                let epsilon = self.scalar(*epsilon);
                write!(self, " {} epsilon={epsilon}", name_of(&NORMS, norm))
            }
            Op::Attention(attention) => {
                write!(self, " scale={}", self.scalar(attention.scale))?;
                self.flag("zero_nan_rows", attention.zero_nan_rows)
            }
            Op::If {
                then_branch,
                else_branch,
            } => {
                let [first, second] =
                    [then_branch, else_branch].map(|module| self.reference(module));
                write!(self, " then={first} else={second}")
            }
            Op::Loop { body } => write!(self, " {}", self.reference(body)),
            Op::SelectModule { modules, results } => {
                let modules: Vec<_> = modules
                    .iter()
                    .map(|module| self.reference(module))
                    .collect();
                write!(
                    self,
                    " [{}] results=[{}]",
                    joined(&modules),
                    joined(results)
                )
            }
            Op::RunOnTarget { target_id, body } => {
                write!(self, " {target_id} {}", self.reference(body))
            }
            Op::GetTupleElem { index } => write!(self, " {index}"),
        }
    }

    pub(super) fn check(&mut self, check: &Check) -> fmt::Result {
        write!(self, " {:?}", check.subject)?;
        match &check.allowed {
            Allowed::Range(range) => write!(self, " range={}:{}", range.start(), range.end())?,
            Allowed::NonZero => write!(self, " non_zero")?,
        }
        match &check.complaint {
            Some(complaint) => write!(self, " complaint={complaint:?}"),
            None => Ok(()),
        }
    }

    pub(super) fn unless_default<T: Display + PartialEq>(
        &mut self,
        key: &str,
        value: T,
        default: T,
    ) -> fmt::Result {
        match value == default {
            true => Ok(()),
            false => write!(self, " {key}={value}"),
        }
    }

    fn flag(&mut self, name: &str, is_set: bool) -> fmt::Result {
        match is_set {
            true => write!(self, " {name}"),
            false => Ok(()),
        }
    }

    fn windows(&mut self, windows: &[Window]) -> fmt::Result {
        type Field = fn(&Window) -> String;
        const OPTIONAL: [(&str, Field); 3] = [
            ("stride", |window| window.stride.to_string()),
            ("dilation", |window| window.dilation.to_string()),
            ("padding", |window| padding(&window.padding)),
        ];
        let sizes = joined(windows.iter().map(|window| window.size));
        write!(self, " size=[{sizes}]")?;
        for (key, field) in OPTIONAL {
            if windows
                .iter()
                .any(|window| field(window) != field(&Window::UNIT))
            {
                write!(self, " {key}=[{}]", joined(windows.iter().map(field)))?;
            }
        }
        Ok(())
    }
}

/// Reads an operator's inputs.
type ReadInputs<'f, P> = &'f mut dyn FnMut(&mut P) -> Result<Vec<Input>>;

impl Parser<'_> {
    pub(super) fn operation(&mut self, inputs: ReadInputs<Self>) -> Result<Op> {
        self.nested(|parser| {
            if parser.eat("fused") {
                let inputs = inputs(parser)?;
                Ok(Op::Fused(parser.kernel(&inputs)?.into()))
            } else if parser.eat("literal") {
                let constant = parser.constant()?;
                inputs(parser).map(|_| Op::Literal(constant))
            } else if parser.eat("pad") {
                parser.pad(inputs)
            } else if parser.eat("matmul") {
                let accumulator = parser.accumulator(inputs)?;
                Ok(Op::MatMul { accumulator })
            } else if parser.eat("conv") {
                parser.conv(inputs)
            } else {
                let op = parser.plain_operator()?;
                inputs(parser).map(|_| op)
            }
        })
    }

    /// An operator that neither contains others nor depends on its inputs.
    fn plain_operator(&mut self) -> Result<Op> {
        let mark = self.mark();
        Ok(match self.word("an operator", Some)? {
            "parameter" => {
                let name = self.string()?.into();
                self.expect(":")?;
                let ty = self.tensor_type()?;
                Op::Parameter { name, ty }
            }
            "iota" => Op::Iota {
                dtype: self.dtype()?,
                length: self.dim()?,
            },
            "dim_value" => Op::DimValue(self.dim()?),
            "reshape" => Op::Reshape(self.shape()?),
            "transpose" => Op::Transpose(self.list(Self::integer)?),
            "broadcast" => Op::Broadcast(self.shape()?),
            "slice" => Op::Slice(Slice {
                axis: self.axis()?,
                start: self.key("start")?.dim()?,
                length: self.key("length")?.dim()?,
                step: self.optional("step", Self::integer)?.unwrap_or(1),
            }),
            "check" => Op::Check(self.check()?),
            "concat" => Op::Concat { axis: self.axis()? },
            "gather" => Op::Gather { axis: self.axis()? },
            "reduce" => Op::Reduce {
                reduction: self.reduction()?,
                axes: self.key("axes")?.list(Self::integer)?,
            },
            "window_reduce" => Op::WindowReduce {
                reduction: self.reduction()?,
                windows: self.windows()?,
            },
            "bit_cast" => Op::BitCast(self.dtype()?),
            "scatter" => Op::Scatter {
                combine: (!self.eat("replace"))
                    .then(|| self.reduction())
                    .transpose()?,
            },
            "scan" => Op::Scan {
                reduction: self.reduction()?,
            },
            "compress" => Op::Compress {
                length: self.key("length")?.dim()?,
            },
            "top_k" => Op::TopK {
                largest: self.choice(&ORDERS)?,
                count: self.key("count")?.dim()?,
            },
            "append" => Op::Append,
            "assemble" => Op::Assemble,
            "non_max_suppression" => Op::NonMaxSuppression,
            "softmax" => Op::Softmax,
            "normalize" => Op::Normalize {
                norm: self.choice(&NORMS)?,
                epsilon: self.key("epsilon")?.scalar(DType::F32)?,
            },
            "attention" => Op::Attention(Attention {
                scale: self.key("scale")?.scalar(DType::F32)?,
                zero_nan_rows: self.eat("zero_nan_rows"),
            }),
            "if" => Op::If {
                then_branch: self.key("then")?.reference()?,
                else_branch: self.key("else")?.reference()?,
            },
            "loop" => Op::Loop {
                body: self.reference()?,
            },
            "select_module" => Op::SelectModule {
                modules: self.list(Self::reference)?,
                results: self.key("results")?.list(Self::tensor_type)?,
            },
            "run_on_target" => Op::RunOnTarget {
                target_id: self.integer()?,
                body: self.reference()?,
            },
            "get_tuple_elem" => Op::GetTupleElem {
                index: self.integer()?,
            },
            _ => {
                self.rewind(mark);
                self.scalar_operator()?.into()
            }
        })
    }

    pub(super) fn scalar_operator(&mut self) -> Result<ScalarOp> {
        if self.eat("cast") {
            return self.dtype().map(ScalarOp::Cast);
        }
        self.word("an operator", |word| {
            ScalarOp::PLAIN.iter().copied().find(|op| op.name() == word)
        })
    }

    pub(super) fn check(&mut self) -> Result<Check> {
        let subject = self.string()?.into();
        let allowed = match self.eat("non_zero") {
            true => Allowed::NonZero,
            false => {
                let (low, high) = self.key("range")?.dim_pair()?;
                Allowed::Range(low..=high)
            }
        };
        let complaint = self.optional("complaint", Self::string)?.map(Into::into);
        Ok(Check {
            subject,
            allowed,
            complaint,
        })
    }

    fn axis(&mut self) -> Result<usize> {
        self.key("axis")?.integer()
    }

    fn reduction(&mut self) -> Result<Reduction> {
        self.choice(&Reduction::ALL.map(|reduction| (reduction.name(), reduction)))
    }

    fn padding(&mut self) -> Result<Padding> {
        let (before, after) = self.dim_pair()?;
        Ok(Padding { before, after })
    }

    fn pad(&mut self, inputs: ReadInputs<Self>) -> Result<Op> {
        let padding = self.key("padding")?.list(Self::padding)?;
        // The value has the input's type, so it is read once that is known.
        let value_mark = self.key("value")?.mark();
        self.scalar_token();
        let dtype = first_dtype(&inputs(self)?);
        let end = self.mark();
        self.rewind(value_mark);
        let value = self.scalar(dtype)?;
        self.rewind(end);
        Ok(Op::Pad { padding, value })
    }

    /// The last attribute of a contraction, and the inputs that give its default.
    fn accumulator(&mut self, inputs: ReadInputs<Self>) -> Result<DType> {
        let given = self.optional("accumulator", Self::dtype)?;
        Ok(given.unwrap_or(first_dtype(&inputs(self)?).accumulator()))
    }

    fn conv(&mut self, inputs: ReadInputs<Self>) -> Result<Op> {
        Ok(Op::Conv(Conv {
            layout: self.choice(&CONV_LAYOUTS)?,
            windows: self.windows()?,
            groups: self.optional("groups", Self::integer)?.unwrap_or(1),
            accumulator: self.accumulator(inputs)?,
        }))
    }

    fn windows(&mut self) -> Result<Vec<Window>> {
        let sizes = self.key("size")?.list(Self::integer)?.into_iter();
        let sized = |size| Window {
            size,
            ..Window::UNIT
        };
        let mut windows: Vec<_> = sizes.map(sized).collect();
        self.window_field("stride", &mut windows, Self::integer, |window| {
            &mut window.stride
        })?;
        self.window_field("dilation", &mut windows, Self::integer, |window| {
            &mut window.dilation
        })?;
        self.window_field("padding", &mut windows, Self::padding, |window| {
            &mut window.padding
        })?;
        Ok(windows)
    }

    /// An optional list with an item for each window.
    fn window_field<T>(
        &mut self,
        key: &str,
        windows: &mut [Window],
        item: fn(&mut Self) -> Result<T>,
        field: fn(&mut Window) -> &mut T,
    ) -> Result<()> {
        let mark = self.mark();
        let Some(items) = self.optional(key, |parser| parser.list(item))? else {
            return Ok(());
        };
        if items.len() != windows.len() {
            return Err(self.error(mark, format!("{key} must have {} items", windows.len())));
        }
        (windows.iter_mut().zip(items)).for_each(|(window, item)| *field(window) = item);
        Ok(())
    }
}
