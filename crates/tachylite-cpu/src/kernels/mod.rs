//! The kernels, and the dispatch from operators to them.
//!
//! A kernel is bound to actual sizes as one or more [`launch`]es, which cut its work into chunks
//! for the threads and blocks for the caches. A new primitive needs a file here and an arm in
//! [`Kernel::of`].

pub mod algorithm;
mod arg_reduce;
mod attention;
pub mod binder;
mod contraction;
mod conv;
mod copy;
mod elementwise;
mod elimination;
mod expr;
mod gather;
mod gather_elements;
mod gather_matmul;
mod gather_reduce;
mod gemm;
mod indirection;
pub mod launch;
mod matmul;
mod naive;
mod nms;
mod nonzero;
mod operand;
mod pairwise;
mod recurrent;
mod reduce;
mod rowwise;
mod scan;
mod scatter;
mod top_k;
pub mod worker;

use tachylite_ir::{DType, Layout, Op, Operand, Result, TensorType, bail};
use tachylite_passes::Limits;

use self::binder::Binder;
pub use self::conv::depth_first;
use crate::elements::ComputeType;
use crate::microkernels::{LineOp, Microkernels};

/// What a kernel takes on besides its own operator.
#[derive(Clone, Copy)]
struct Fuses {
    /// Whether it computes the operand at a position as it loads it.
    prologue: fn(usize, &Operand) -> bool,
    /// Whether it takes any epilogue, and stores through any layout.
    epilogue: bool,
}

impl Fuses {
    const ALL: Self = Self {
        prologue: |_, _| true,
        epilogue: true,
    };

    /// For a kernel that copies its operands straight to the result.
    const PROLOGUES: Self = Self {
        epilogue: false,
        ..Self::ALL
    };

    /// For a kernel that reads an element more than once, or by address. It takes any view, and
    /// copies the few that it cannot read in place, but arithmetic is better done by the producer.
    const VIEWS_AND_EPILOGUE: Self = Self {
        prologue: |_, operand| operand.expr.as_load().is_some(),
        ..Self::ALL
    };

    const VIEWS: Self = Self {
        epilogue: false,
        ..Self::VIEWS_AND_EPILOGUE
    };

    /// For a gather that reads each index once.
    const INDICES: Self = Self {
        prologue: |position, operand| position == 1 || operand.expr.as_load().is_some(),
        ..Self::ALL
    };

    /// A convolution also combines tensors, a band of its input at a time.
    const CONV: Self = Self {
        prologue: |_, operand| operand.combines_tensors() || operand.expr.as_load().is_some(),
        ..Self::ALL
    };
}

type Bind<'a> = dyn Fn(&mut Binder<'_>) -> Result<()> + 'a;

/// The kernel of one anchor.
struct Kernel<'a> {
    fuses: Fuses,
    bind: Box<Bind<'a>>,
}

impl<'a> Kernel<'a> {
    fn new(fuses: Fuses, bind: impl Fn(&mut Binder<'_>) -> Result<()> + 'a) -> Self {
        let bind = Box::new(bind);
        Self { fuses, bind }
    }

    /// The one list of the operators that have kernels. Placement, fusion and binding all ask it.
    fn of(op: &'a Op) -> Result<Self> {
        let rowwise = |op| Self::new(Fuses::ALL, move |binder| rowwise::bind(binder, op));
        Ok(match op {
            Op::BitCast(_) => Self::new(Fuses::VIEWS, elementwise::bit_cast),
            Op::Concat { axis } => Self::new(Fuses::PROLOGUES, |binder| {
                elementwise::concat(binder, *axis)
            }),
            Op::Pad { padding, value } => Self::new(Fuses::PROLOGUES, |binder| {
                elementwise::pad(binder, padding, *value)
            }),
            Op::Gather { axis: 0 } => Self::new(Fuses::INDICES, |binder| gather::bind(binder, 0)),
            Op::Gather { axis } => Self::new(Fuses::VIEWS_AND_EPILOGUE, |binder| {
                gather::bind(binder, *axis)
            }),
            Op::GatherElements => Self::new(Fuses::INDICES, |binder| {
                gather_elements::bind(binder, binder.shape.len() - 1, false)
            }),
            Op::GatherReduce { reduction, axis } => {
                Self::new(Fuses::VIEWS_AND_EPILOGUE, |binder| {
                    gather_reduce::bind(binder, *reduction, *axis)
                })
            }
            Op::Scatter { combine } => {
                Self::new(Fuses::PROLOGUES, |binder| scatter::bind(binder, *combine))
            }
            Op::ScatterInPlace => Self::new(Fuses::PROLOGUES, scatter::bind_in_place),
            Op::Reduce { reduction, axes } => {
                Self::new(Fuses::ALL, |binder| reduce::bind(binder, *reduction, axes))
            }
            Op::WindowReduce { reduction, windows } => {
                conv::check_windows(windows)?;
                Self::new(Fuses::VIEWS_AND_EPILOGUE, |binder| {
                    conv::pool::bind(binder, *reduction, windows)
                })
            }
            Op::Scan { reduction } => {
                Self::new(Fuses::ALL, |binder| scan::bind(binder, *reduction))
            }
            Op::ArgReduce(wanted) => {
                Self::new(Fuses::ALL, |binder| arg_reduce::bind(binder, *wanted))
            }
            Op::TopK { largest, .. } => {
                Self::new(Fuses::ALL, |binder| top_k::bind(binder, *largest))
            }
            Op::NonZero => Self::new(Fuses::VIEWS, nonzero::bind),
            Op::NonMaxSuppression => Self::new(Fuses::PROLOGUES, nms::bind),
            Op::MatMul { .. } => Self::new(Fuses::VIEWS_AND_EPILOGUE, matmul::bind),
            Op::GatherMatMul => Self::new(Fuses::VIEWS_AND_EPILOGUE, gather_matmul::bind),
            Op::Conv(conv) => {
                conv::check_windows(&conv.windows)?;
                Self::new(Fuses::CONV, |binder| conv::bind(binder, conv))
            }
            Op::Softmax => rowwise(LineOp::Softmax),
            Op::LogSoftmax => rowwise(LineOp::LogSoftmax),
            Op::Normalize { norm, epsilon } => {
                rowwise(LineOp::Normalize(*norm, epsilon.to_f64() as f32))
            }
            Op::Determinant | Op::Inverse => Self::new(Fuses::PROLOGUES, move |binder| {
                elimination::bind(binder, *op == Op::Inverse)
            }),
            Op::Attention(attention) => Self::new(Fuses::VIEWS_AND_EPILOGUE, |binder| {
                attention::bind(binder, attention)
            }),
            Op::PagedAttention(attention) => Self::new(Fuses::ALL, |binder| {
                attention::paged::bind(binder, attention)
            }),
            Op::Recurrent(layer) => Self::new(Fuses::ALL, |binder| recurrent::bind(binder, layer)),
            _ => bail!(
                Unsupported,
                "the CPU target has no kernel for {}",
                op.name()
            ),
        })
    }
}

/// Succeeds if there are kernels for this operator on these element types.
pub fn supports(op: &Op, mut dtypes: impl Iterator<Item = DType>) -> Result<()> {
    let is_too_wide = |dtype| dtype == DType::F64 && matches!(op, Op::Recurrent(_));
    if let Some(dtype) = dtypes.find(|&dtype| !ComputeType::exists_for(dtype) || is_too_wide(dtype))
    {
        bail!(Unsupported, "the CPU target does not compute with {dtype}");
    }
    // Lowering turns these into expressions, loads and stores.
    let needs_no_kernel =
        op.is_leaf() || op.is_view() || op.is_elementwise() || matches!(op, Op::Append);
    match needs_no_kernel {
        true => Ok(()),
        false => Kernel::of(op).map(drop),
    }
}

/// Adds the launches of the binder's kernel.
pub fn bind(binder: &mut Binder<'_>) -> Result<()> {
    match &binder.fused.anchor {
        _ if binder.shape.contains(&0) => Ok(()),
        Some(anchor) => (Kernel::of(anchor)?.bind)(binder),
        None => elementwise::bind(binder),
    }
}

/// What the kernels take on, for the passes that lower a module.
pub struct FusionLimits<'a>(pub &'a dyn Microkernels);

impl Limits for FusionLimits<'_> {
    fn has_composite(&self, op: &Op, inputs: &[&TensorType]) -> bool {
        matches!(
            op,
            Op::ArgReduce(_) | Op::GatherElements | Op::Determinant | Op::Inverse
        ) || inputs.iter().all(|input| input.dtype != DType::F64)
    }

    fn multiplies_integers(&self, _op: &Op, _inputs: &[&TensorType]) -> bool {
        let config = self.0.gemms().choose([DType::U8, DType::I8], DType::I32);
        config.is_some_and(|config| config.spec.lhs == DType::U8)
    }

    fn fuses_prologue(&self, anchor: &Op, position: usize, operand: &Operand) -> bool {
        Kernel::of(anchor).is_ok_and(|kernel| (kernel.fuses.prologue)(position, operand))
    }

    fn fuses_epilogue(&self, anchor: &Op) -> bool {
        Kernel::of(anchor).is_ok_and(|kernel| kernel.fuses.epilogue)
    }

    fn fuses_store(&self, anchor: &Op, _layout: &Layout) -> bool {
        self.fuses_epilogue(anchor)
    }

    fn max_buffers(&self) -> usize {
        // About as many streams as a core's prefetchers follow.
        32
    }
}
