//! Bounds checks at bind: each load and store layout of each kernel must fit its buffer.
//!
//! The verifier can check only layouts of constant sizes. Kernels trust the rest with raw addresses,
//! so a mistake in a pass would read or write other memory.

use std::collections::HashSet;

use tachylite_ir::{DType, Dim, Layout, Node, Result, Sizes, TensorType, ensure};

use crate::{Kernel, Schedule};

/// The distinct views of a schedule's kernels. A model's layers repeat them, so there are few.
pub struct BoundsCheck {
    /// Each with the position of the first kernel that has it.
    views: Vec<(View, usize)>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct View {
    layout: Layout,
    dtype: DType,
    buffer: TensorType,
    /// The elements of the kernel's result. Without any, it does not run.
    results: Dim,
}

impl BoundsCheck {
    /// Collects the views, once for all bindings.
    pub fn new(schedule: &Schedule) -> Self {
        let (mut views, mut seen) = (Vec::new(), HashSet::new());
        for (position, kernel) in schedule.kernels.iter().enumerate() {
            let nodes = kernel.fused.exprs().flat_map(|expr| expr.iter());
            let loads = nodes.filter_map(|(_, node, dtype)| match node {
                Node::Load { input, layout } => Some((layout, dtype, &kernel.inputs[*input])),
                _ => None,
            });
            let stores = (kernel.fused.stores.iter().zip(&kernel.outputs))
                .map(|(store, buffer)| (&store.layout, store.ty.dtype, buffer));
            let results = kernel.fused.shape.count();
            for (layout, dtype, buffer) in loads.chain(stores) {
                let view = View {
                    layout: layout.clone(),
                    dtype,
                    buffer: schedule.ty(buffer).clone(),
                    results: results.clone(),
                };
                if seen.insert(view.clone()) {
                    views.push((view, position));
                }
            }
        }
        Self { views }
    }

    /// An `Internal` error that names a kernel of the schedule, if one would leave a buffer.
    pub fn check(&self, schedule: &Schedule, sizes: &Sizes) -> Result<()> {
        for (view, kernel) in &self.views {
            if view.results.evaluate(sizes)? > 0 {
                check_view(&view.layout, view.dtype, &view.buffer, sizes)
                    .map_err(|error| error.context(schedule.kernels[*kernel].label()))?;
            }
        }
        Ok(())
    }
}

/// An `Internal` error, unless every element of type `dtype` that a layout visits is in the buffer.
pub fn check_view(layout: &Layout, dtype: DType, buffer: &TensorType, sizes: &Sizes) -> Result<()> {
    let Some(reach) = layout.evaluate(sizes)?.reach() else {
        return Ok(());
    };
    let (lowest, highest) = reach.into_inner();
    let capacity = buffer.bytes(sizes)? / dtype.bytes_for(1);
    ensure!(
        lowest >= 0 && (highest as u64) < capacity as u64,
        Internal,
        "a view reaches elements {lowest} to {highest} of a buffer of {capacity}"
    );
    Ok(())
}

impl Kernel {
    /// What errors call the kernel.
    pub fn label(&self) -> String {
        match self.origin.as_str() {
            "" => format!("the {} kernel", self.fused.name()),
            origin => format!("the {} kernel of {origin}", self.fused.name()),
        }
    }
}

#[cfg(test)]
mod tests {
    use tachylite_ir::{ErrorKind, Expr, Fused, Mode, Shape, Store, Symbol};

    use super::*;
    use crate::Buffer;

    /// Checks a copy of `count` elements between buffers of 10, with these offsets and strides.
    fn copy(count: i64, load: [i64; 2], store: [i64; 2]) -> Result<()> {
        let symbol = |number| Dim::from(Symbol(number));
        let layout = |offset, stride| {
            Layout::new(
                symbol(offset),
                [vec![Mode {
                    size: symbol(0),
                    stride: symbol(stride),
                }]],
            )
        };
        let ty = TensorType::new(DType::F16, [10_usize]);
        let mut epilogue = Expr::default();
        let node = epilogue.load(0, layout(1, 2), ty.dtype);
        let fused = Fused {
            anchor: None,
            operands: Vec::new(),
            shape: Shape::new([symbol(0)]),
            epilogue,
            stores: vec![Store {
                node,
                layout: layout(3, 4),
                ty: ty.clone(),
            }],
        };
        let schedule = Schedule {
            inputs: vec![ty.clone()],
            outputs: vec![ty],
            temporaries: Vec::new(),
            kernels: vec![Kernel {
                fused: fused.into(),
                inputs: vec![Buffer::Input(0)],
                outputs: vec![Buffer::Output(0)],
                step: 0,
                origin: "Slice \"tail\"".to_owned(),
            }],
        };
        let sizes = Sizes([&[count][..], &load, &store].concat());
        BoundsCheck::new(&schedule).check(&schedule, &sizes)
    }

    #[test]
    fn loads_and_stores_may_reach_each_end_of_a_buffer_and_no_further() {
        // For each stride, the lowest and the highest offset at which four elements fit.
        for (stride, first, last) in [(1, 0, 6), (3, 0, 0), (0, 0, 9), (-2, 6, 9)] {
            for offset in first - 1..=last + 1 {
                let (view, fits) = ([offset, stride], (first..=last).contains(&offset));
                assert_eq!(copy(4, view, [0, 1]).is_ok(), fits, "loading {view:?}");
                assert_eq!(copy(4, [0, 1], view).is_ok(), fits, "storing {view:?}");
            }
        }
    }

    #[test]
    fn an_overrun_is_an_internal_error_that_names_the_kernel() {
        let error = copy(10, [1, 1], [0, 1]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Internal);
        let expected = "the elementwise kernel of Slice \"tail\": a view reaches elements 1 to 10";
        assert!(error.to_string().contains(expected), "{error}");
    }

    #[test]
    fn a_kernel_without_elements_touches_nothing() {
        copy(0, [11, 1], [-1, 1]).unwrap();
    }
}
