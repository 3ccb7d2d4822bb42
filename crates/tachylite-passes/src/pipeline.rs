//! The pass pipeline: the order of the passes, and which of them are disabled.

use std::time::Instant;

use tachylite_ir::{Error, Instruction, Module, Op, Result, bail, verify};

use crate::fuse::make_separate_kernels;
use crate::quantized::is_byte;
use crate::{
    Limits, decompose, eliminate_dead_code, fold_conv_scales, fuse, fuse_projections, hoist_slices,
    lower_qdq, merge_sibling_matmuls, move_channels_last, recognize_composites, simplify,
    sink_transposes,
};

/// The passes that can be disabled, in the order that they run. Saved options hold these names.
const OPTIONAL: [&str; 9] = [
    "simplify",
    "fold-conv-scales",
    "recognize-composites",
    "narrow-to-slices",
    "merge-sibling-matmuls",
    "use-integer-products",
    "fuse-projections",
    "sink-transposes",
    "fuse",
];

/// A name, what a module must hold for the pass to have any work, and the pass.
type Pass<'a> = (&'static str, Trigger, &'a dyn Fn(&Module) -> Result<Module>);

type Trigger = fn(&Instruction) -> bool;

const ANYTHING: Trigger = |_| true;
const BYTES: Trigger = |each| each.ty.tensors().iter().any(|ty| is_byte(ty.dtype));
const CONV: Trigger = |each| matches!(each.op, Op::Conv(_));
const MATMUL: Trigger = |each| matches!(each.op, Op::MatMul { .. });
const SLICE: Trigger = |each| matches!(each.op, Op::Slice(_));
const TRANSPOSE: Trigger = |each| matches!(each.op, Op::Transpose(_));

fn holds(module: &Module, trigger: Trigger) -> bool {
    module.iter().any(|(_, each)| {
        trigger(each) || (each.op.modules().into_iter()).any(|nested| holds(nested, trigger))
    })
}

/// A choice of passes. The default has them all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Pipeline {
    is_disabled: [bool; OPTIONAL.len()],
}

impl Pipeline {
    /// Only the passes that lowering needs. Each operator becomes a kernel of its own.
    pub const MINIMAL: Self = Self {
        is_disabled: [true; OPTIONAL.len()],
    };

    /// The passes that can be disabled, in the order that they run.
    pub fn names() -> &'static [&'static str] {
        &OPTIONAL
    }

    /// This pipeline with one pass disabled.
    pub fn without(mut self, name: &str) -> Result<Self> {
        let Some(position) = OPTIONAL.iter().position(|&known| known == name) else {
            let known = OPTIONAL.join(", ");
            bail!(InvalidInput, "there is no pass {name:?}; there are {known}");
        };
        self.is_disabled[position] = true;
        Ok(self)
    }

    /// The pipeline that has all passes but these.
    pub fn without_all(names: &[&str]) -> Result<Self> {
        (names.iter()).try_fold(Self::default(), |pipeline, name| pipeline.without(name))
    }

    /// Simplifies a module, nested modules included, and recognises its composite operators.
    pub fn optimize(self, module: &Module) -> Result<Module> {
        self.run(
            module,
            &[
                ("simplify", ANYTHING, &simplify),
                ("fold-conv-scales", CONV, &fold_conv_scales),
                ("recognize-composites", ANYTHING, &recognize_composites),
                ("narrow-to-slices", SLICE, &hoist_slices),
            ],
        )
    }

    /// Turns a module without control operators into parameters, literals and fused kernels.
    pub fn lower(self, module: &Module, limits: &dyn Limits) -> Result<Module> {
        let make_kernels = |module: &Module| match self.runs("fuse") {
            true => fuse(module, limits),
            false => make_separate_kernels(module, limits),
        };
        self.run(
            module,
            &[
                ("decompose", ANYTHING, &|module| decompose(module, limits)),
                ("merge-sibling-matmuls", MATMUL, &merge_sibling_matmuls),
                ("use-integer-products", BYTES, &|module| {
                    lower_qdq(module, limits)
                }),
                ("fuse-projections", MATMUL, &|module| {
                    fuse_projections(module, limits)
                }),
                ("move-channels-last", CONV, &move_channels_last),
                ("sink-transposes", TRANSPOSE, &sink_transposes),
                ("make-kernels", ANYTHING, &make_kernels),
            ],
        )
    }

    /// Whether a pass is enabled.
    pub fn runs(self, name: &str) -> bool {
        !(OPTIONAL.iter().zip(self.is_disabled))
            .any(|(&known, is_disabled)| known == name && is_disabled)
    }

    fn run(self, module: &Module, passes: &[Pass<'_>]) -> Result<Module> {
        let mut module = eliminate_dead_code(module)?;
        for &(name, trigger, pass) in passes {
            if !self.runs(name) || !holds(&module, trigger) {
                continue;
            }
            let (start, before) = (Instant::now(), module.len());
            let in_pass = |error: Error| error.context(format_args!("pass {name}"));
            module = pass(&module).map_err(in_pass)?;
            let (time, after) = (start.elapsed(), module.len());
            tracing::debug!("pass {name}: {before} instructions to {after} ({time:.2?})");
            if cfg!(debug_assertions) {
                verify(&module).map_err(in_pass)?;
            }
        }
        Ok(module)
    }
}
