//! An operand seen through the sliding window of a convolution or a pool.

use tachylite_ir::{self as ir, Result};

use crate::base::view::{Access, Grouping};
use crate::base::window::{Window, WindowAxis, Windowed};
use crate::kernels::binder::Binder;

/// Whether windows can slide over an input's rows, with its columns as the channels.
pub fn can_slide(access: &Access, grouping: &Grouping) -> bool {
    let is_even = |&axis: &usize| access.axes[axis].stride().is_some();
    grouping.rows.iter().all(is_even) && access.join(grouping.columns.iter().copied()).is_dense()
}

/// An input under a window for each of some axes.
pub fn windowed<'a>(
    binder: &Binder<'_>,
    input: &Access,
    windows: impl Iterator<Item = (usize, &'a ir::Window)>,
) -> Result<Windowed> {
    let window_axis = |(axis, window): (usize, &ir::Window)| {
        Ok(WindowAxis {
            inputs: input.axes[axis].len(),
            input_stride: input.axes[axis].inner_stride(),
            outputs: binder.shape[axis],
            taps: window.size,
            stride: window.stride,
            dilation: window.dilation,
            padding: window.padding.before.length(binder.sizes)?,
        })
    };
    let axes = windows.map(window_axis).collect::<Result<_>>()?;
    Ok(Windowed {
        place: input.place,
        offset: input.offset,
        window: Window::new(axes),
    })
}
