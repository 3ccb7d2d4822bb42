//! `OrtCustomOp`: a table of the caller's functions, and the schema that they state.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::{mem, ptr};

use ort_sys::OrtCustomOpInputOutputCharacteristic::{INPUT_OUTPUT_REQUIRED, INPUT_OUTPUT_VARIADIC};
use ort_sys::{OrtApi, OrtCustomOp, OrtStatusPtr};
use tachylite::DType;
use tachylite::compat::CPU_PROVIDER;

use super::context::Context;
use super::exceptions::catching;
use super::info::KernelInfo;
use crate::status::{Result, Status, require, status};
use crate::{element, table};

type Table = *const OrtCustomOp;

/// Calls a function of a table, if its version has that and it is not null. An older table is shorter, so
/// only that field is read. The signature differs from the header's only in that it may unwind, and in
/// having integers for enums.
macro_rules! call {
    ($table:expr, $since:literal, $name:ident($($argument:expr => $ty:ty),*) -> $result:ty) => {{
        let table: Table = $table;
        let function = ((*table).version >= $since).then(|| (*table).$name).flatten();
        let call = |function| {
            let function: unsafe extern "system-unwind" fn($($ty),*) -> $result =
                mem::transmute(function as *const ());
            catching(|| function($($argument),*))
        };
        function.map(call).transpose()
    }};
}

#[derive(Clone)]
pub struct Operator {
    table: Table,
    pub domain: Arc<str>,
    pub name: Arc<str>,
    /// Those of its domain that it serves.
    pub versions: RangeInclusive<i64>,
    pub inputs: Parameters,
    pub outputs: Parameters,
    /// Whether its variadic outputs may differ in type, so that only the model can tell their types.
    pub has_mixed_outputs: bool,
}

// SAFETY: onnxruntime too calls an operator from any thread.
unsafe impl Send for Operator {}
// SAFETY: as above.
unsafe impl Sync for Operator {}

/// The inputs or the outputs of an operator.
#[derive(Clone)]
pub struct Parameters(Vec<Parameter>);

#[derive(Clone, Copy)]
pub struct Parameter {
    /// `None` for any type.
    pub dtype: Option<DType>,
    characteristic: c_int,
}

impl Parameter {
    pub fn is_variadic(&self) -> bool {
        self.characteristic == INPUT_OUTPUT_VARIADIC as c_int
    }
}

impl Parameters {
    /// A last parameter that is variadic stands for all that follow.
    pub fn get(&self, position: usize) -> Option<Parameter> {
        let rest = self.0.last().filter(|last| last.is_variadic());
        self.0.get(position).or(rest).copied()
    }

    /// Whether a node with these types, and `None` for what it leaves out, may have the operator.
    pub fn admit(&self, dtypes: &[Option<DType>]) -> bool {
        (0..self.0.len().max(dtypes.len())).all(|position| {
            match (self.get(position), dtypes.get(position).copied().flatten()) {
                (Some(parameter), Some(dtype)) => parameter.dtype.is_none_or(|own| own == dtype),
                (Some(parameter), None) => {
                    parameter.characteristic != INPUT_OUTPUT_REQUIRED as c_int
                }
                (None, given) => given.is_none(),
            }
        })
    }
}

fn required<T>(outcome: Result<Option<T>>) -> Result<T> {
    outcome?.ok_or_else(|| {
        status!(
            ORT_INVALID_ARGUMENT,
            "the operator lacks a required function"
        )
    })
}

impl Operator {
    /// `None` for an operator of another provider than the CPU's.
    ///
    /// # Safety
    ///
    /// The table must stay valid for as long as the operator is used.
    pub unsafe fn read(table: Table, domain: Arc<str>) -> Result<Option<Self>> {
        macro_rules! parameters {
            ($count:ident, $dtype:ident, $characteristic:ident) => {{
                let count = required(call!(table, 1, $count(table => Table) -> usize))?;
                let parameter = |at| {
                    let number = required(call!(table, 1, $dtype(table => Table, at => usize) -> c_int))?;
                    let kind = call!(table, 8, $characteristic(table => Table, at => usize) -> c_int)?;
                    Ok(Parameter {
                        dtype: (number != 0).then(|| element::dtype(number)).transpose()?,
                        characteristic: kind.unwrap_or(INPUT_OUTPUT_REQUIRED as c_int),
                    })
                };
                Parameters((0..count).map(parameter).collect::<Result<_>>()?)
            }};
        }
        // SAFETY: the table is valid, and its functions give C strings or null.
        unsafe {
            let provider =
                call!(table, 1, GetExecutionProviderType(table => Table) -> *const c_char)?;
            let provider = provider.filter(|name| !name.is_null());
            if provider
                .is_some_and(|name| CStr::from_ptr(name).to_bytes() != CPU_PROVIDER.as_bytes())
            {
                return Ok(None);
            }
            let name = required(call!(table, 1, GetName(table => Table) -> *const c_char))?;
            require!(!name.is_null(), "the operator's name is null");
            let first = call!(table, 17, GetStartVersion(table => Table) -> c_int)?;
            let last = call!(table, 17, GetEndVersion(table => Table) -> c_int)?;
            let is_uniform =
                call!(table, 14, GetVariadicOutputHomogeneity(table => Table) -> c_int)?;
            Ok(Some(Self {
                has_mixed_outputs: is_uniform == Some(0),
                table,
                domain,
                name: CStr::from_ptr(name).to_string_lossy().into(),
                versions: first.unwrap_or(1).into()..=last.unwrap_or(c_int::MAX).into(),
                inputs: parameters!(GetInputTypeCount, GetInputType, GetInputCharacteristic),
                outputs: parameters!(GetOutputTypeCount, GetOutputType, GetOutputCharacteristic),
            }))
        }
    }
}

/// What an operator has made for one node.
pub struct Instance {
    /// The kernel may have kept its address.
    pub info: Arc<KernelInfo>,
    kernel: *mut c_void,
}

// SAFETY: onnxruntime too runs a kernel on any threads, and on several at once.
unsafe impl Send for Instance {}
// SAFETY: as above.
unsafe impl Sync for Instance {}

impl Instance {
    pub fn new(info: KernelInfo) -> Result<Self> {
        let (table, info) = (info.operator.table, Arc::new(info));
        let (api, handle) = (table::api(), Arc::as_ptr(&info));
        let mut kernel = ptr::null_mut();
        let place = &raw mut kernel;
        // SAFETY: the table is valid, and the information outlives the kernel.
        unsafe {
            if (*table).version >= 16 && (*table).KernelComputeV2.is_some() {
                Status::take(required(call!(table, 16, CreateKernelV2(
                    table => Table, api => *const OrtApi, handle => *const KernelInfo, place => *mut *mut c_void
                ) -> OrtStatusPtr))?)?;
            } else {
                kernel = required(call!(table, 1, CreateKernel(
                    table => Table, api => *const OrtApi, handle => *const KernelInfo
                ) -> *mut c_void))?;
            }
        }
        Ok(Self { info, kernel })
    }

    pub fn compute(&self, context: &Context) -> Result {
        let (table, kernel, context) = (
            self.info.operator.table,
            self.kernel,
            ptr::from_ref(context),
        );
        // SAFETY: the table is valid, and the kernel is its own.
        unsafe {
            match call!(table, 16, KernelComputeV2(kernel => *mut c_void, context => *const Context) -> OrtStatusPtr)?
            {
                Some(status) => Status::take(status),
                None => required(
                    call!(table, 1, KernelCompute(kernel => *mut c_void, context => *const Context) -> ()),
                ),
            }
        }
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // SAFETY: as above, and the kernel is not used again.
        _ = unsafe {
            call!(self.info.operator.table, 1, KernelDestroy(self.kernel => *mut c_void) -> ())
        };
    }
}
