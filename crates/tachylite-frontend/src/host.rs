//! Calls of host kernels.

use std::sync::Arc;

use tachylite_ir::{DType, Host, HostKernel, Op, Shape, SharedKernel, TensorType};

use crate::{Tracer, Value};

impl<'a> Tracer<'a> {
    /// The results of a host kernel, which have the given types.
    pub fn call(
        &'a self,
        kernel: Arc<dyn HostKernel>,
        inputs: &[Value<'a>],
        results: &[TensorType],
    ) -> Vec<Value<'a>> {
        self.add_host(kernel, inputs, results.to_vec(), false)
    }

    /// The results of a host kernel that decides their shapes. They are fit only to be outputs of
    /// this stage, so that the next one sees them as inputs, with shapes to guard on.
    pub fn call_unranked(
        &'a self,
        kernel: Arc<dyn HostKernel>,
        inputs: &[Value<'a>],
        dtypes: &[DType],
    ) -> Vec<Value<'a>> {
        let without_axes = |&dtype| TensorType {
            dtype,
            shape: Shape::default(),
        };
        let results = dtypes.iter().map(without_axes).collect();
        self.add_host(kernel, inputs, results, true)
    }

    fn add_host(
        &'a self,
        kernel: Arc<dyn HostKernel>,
        inputs: &[Value<'a>],
        results: Vec<TensorType>,
        is_unranked: bool,
    ) -> Vec<Value<'a>> {
        let count = results.len();
        let host = Host {
            kernel: SharedKernel(kernel),
            results,
            is_unranked,
        };
        let tuple = self.add(Op::Host(host), inputs);
        Vec::from_iter((0..count).map(|index| self.add(Op::GetTupleElem { index }, &[tuple])))
    }
}
