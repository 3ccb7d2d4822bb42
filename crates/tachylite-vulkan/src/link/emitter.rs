//! One kernel while its hooks are being filled.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ops::Deref;

use tachylite_ir::{DType, Dim, Result, Scalar, error};
use tachylite_target::Buffer;

use super::{Argument, Id, Index, Template, Writer};
use crate::driver::{Hardware, Shader};
use crate::kernel::Weight;

pub(crate) struct Emitter<'a> {
    writer: Writer,
    pub(super) hardware: &'a Hardware,
    /// `i32` or `i64`.
    pub(super) index_type: DType,
    /// The addresses of the kernel's `own_inputs` inputs, and then of rearranged weights.
    pub(super) inputs: Vec<Argument>,
    pub(super) own_inputs: usize,
    pub(super) outputs: &'a [Buffer],
    /// Each argument so far, and the variable that holds it.
    pub(super) arguments: RefCell<Vec<(Argument, Id)>>,
    /// The pointer type for each size of access, and whether it writes.
    pub(super) array_pointers: RefCell<HashMap<(usize, bool), Id>>,
    /// Whether every load is pinned where it stands.
    pub pins_loads: bool,
    is_cooperative: Cell<bool>,
}

/// A finished kernel.
pub(crate) struct Linked {
    pub shader: Shader,
    pub config: LaunchConfig,
}

/// How to launch a kernel, at any sizes.
pub(crate) struct LaunchConfig {
    /// The algorithm and its tiling, for profiles.
    pub algorithm: String,
    pub arguments: Vec<Argument>,
    pub workgroups: Dim,
    /// The size of [`Argument::Scratch`].
    pub scratch_bytes: Dim,
    /// The length of [`Argument::Arrivals`].
    pub arrivals: Dim,
}

impl<'a> Emitter<'a> {
    pub fn new(
        template: &'static Template,
        inputs: &[Buffer],
        outputs: &'a [Buffer],
        hardware: &'a Hardware,
    ) -> Self {
        let writer = Writer::new(template);
        writer.control_floats(&hardware.float_controls);
        Self {
            writer,
            hardware,
            index_type: DType::I32,
            inputs: inputs.iter().map(Argument::address_of).collect(),
            own_inputs: inputs.len(),
            outputs,
            arguments: RefCell::default(),
            pins_loads: false,
            is_cooperative: Cell::new(false),
            array_pointers: RefCell::default(),
        }
    }

    /// Marks a kernel that uses cooperative matrices of a type.
    pub fn use_coopmat(&self, dtype: DType) {
        if dtype == DType::BF16 {
            self.use_bf16();
        }
        self.is_cooperative.set(true);
        // An emulated multiplication is hundreds of instructions, and a tile of them unrolled takes
        // a minute to compile.
        if self.hardware.is_software {
            self.keep_loops_rolled();
        }
    }

    #[must_use]
    pub fn with_64_bit_offsets(mut self, are_needed: bool) -> Self {
        if are_needed {
            self.index_type = DType::I64;
            if !self.hardware.int64 {
                let lack = "64-bit integers, which the device lacks";
                self.fail(error!(Unsupported, "so large a tensor needs {lack}"));
            }
        }
        self
    }

    /// Makes rearranged weights the inputs after the kernel's own.
    #[must_use]
    pub fn with_weights(mut self, weights: &[Weight]) -> Self {
        (self.inputs).extend(weights.iter().cloned().map(Argument::Weight));
        self
    }

    /// Fills a hook whose last `N` parameters are coordinates. `body` gets the scalars of the other
    /// parameters, and gives those of the result.
    pub fn hook<'e, const N: usize>(
        &'e self,
        name: &str,
        body: impl FnOnce(&[Id], [Index<'e>; N]) -> Vec<Id>,
    ) {
        self.replace(name, |values, coordinates| {
            body(values, coordinates.map(|id| Index::new(self, id)))
        });
    }

    /// Fills a hook that returns a size.
    pub fn size_hook(&self, name: &str, size: &Dim) {
        self.hook(name, |_, []| vec![self.size(size)]);
    }

    /// Fills a hook that returns a constant.
    pub fn constant_hook(&self, name: &str, value: Scalar) {
        self.hook(name, |_, []| vec![self.constant(value)]);
    }

    pub fn finish(self, algorithm: String, threads: usize, workgroups: Dim) -> Result<Linked> {
        self.specialize("THREADS", threads);
        self.size_hook("hook_workgroups", &workgroups);
        let arguments = self.read_arguments();
        let (spirv, constants) = self.writer.finish()?;
        Ok(Linked {
            shader: Shader {
                allows_dispatch_base: false,
                spirv,
                constants,
                full_subgroups: self.is_cooperative.get(),
            },
            config: LaunchConfig {
                algorithm,
                arguments,
                workgroups,
                scratch_bytes: Dim::ZERO,
                arrivals: Dim::ZERO,
            },
        })
    }
}

impl Deref for Emitter<'_> {
    type Target = Writer;

    fn deref(&self) -> &Writer {
        &self.writer
    }
}
