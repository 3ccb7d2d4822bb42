//! Reductions, cumulative ones, and choices by order.

use tachylite_ir::{Op, Reduction};

operators! {
    /// The sum along some axes, which the result lacks.
    fn reduce_sum(axes: &[usize]) => |node| node.primitive(reduce(Reduction::Sum, axes));

    /// The mean along some axes, which the result lacks.
    fn reduce_mean(axes: &[usize]) => |node| node.primitive(reduce(Reduction::Mean, axes));

    /// The product along some axes, which the result lacks.
    fn reduce_product(axes: &[usize]) => |node| node.primitive(reduce(Reduction::Product, axes));

    /// The smallest element along some axes, which the result lacks.
    fn reduce_min(axes: &[usize]) => |node| node.primitive(reduce(Reduction::Min, axes));

    /// The largest element along some axes, which the result lacks.
    fn reduce_max(axes: &[usize]) => |node| node.primitive(reduce(Reduction::Max, axes));

    /// log Σ eˣ along some axes, which the result lacks. It does not overflow.
    fn reduce_log_sum_exp(axes: &[usize]) => |[x]| {
        let axes = x.require_float()?.axes(&axes)?;
        x.with_upcast(|x| x.log_sum_exp(&axes))
    };

    /// The `i64` position of the first largest element along an axis, which the result lacks. NaN wins,
    /// and an empty axis is an error.
    fn argmax(axis: usize)
        => |[x]| x.checked_arg_reduce(Reduction::Max, x.axis(axis)?, false)?.squeeze(axis);

    /// As [`Self::argmax`], for the smallest element.
    fn argmin(axis: usize)
        => |[x]| x.checked_arg_reduce(Reduction::Min, x.axis(axis)?, false)?.squeeze(axis);

    /// The `i64` positions of the largest few elements along the last axis, largest first.
    fn top_k(count: usize) => |node| node.primitive(Op::TopK { count: count.into(), largest: true });

    /// The running sum along the last axis.
    fn cumulative_sum() => |node| node.primitive(Op::Scan { reduction: Reduction::Sum });

    /// The running product along the last axis.
    fn cumulative_product()
        => |node| node.primitive(Op::Scan { reduction: Reduction::Product });

    /// The running minimum along the last axis.
    fn cumulative_min() => |node| node.primitive(Op::Scan { reduction: Reduction::Min });

    /// The running maximum along the last axis.
    fn cumulative_max() => |node| node.primitive(Op::Scan { reduction: Reduction::Max });
}

fn reduce(reduction: Reduction, mut axes: Vec<usize>) -> Op {
    axes.sort_unstable();
    Op::Reduce { reduction, axes }
}
