//! Operators that run other modules.

use tachylite_ir::Op;

use crate::program::control::Control;

operators! {
    /// Runs one module on the target with this id, which is 0 for `None`. It takes as many inputs
    /// as the module has parameters, and gives the tuple of its results.
    fn run_on_target(target_id: impl Into<Option<usize>> as Option<usize>)
        => |node| node.control(Control::RunOnTarget(target_id));

    /// `(condition, inputs..)`: runs the first of two modules if the condition, one `bool`, is
    /// true, and else the second. It gives the tuple of that one's results.
    fn if_else() => |node| node.control(Control::If);

    /// `(trip limit, condition, carried..)`: runs one module while the condition holds, at most
    /// `trip limit` times, and gives the tuple of the last carried values.
    ///
    /// The module maps `(trip number, carried..)` to `(condition, carried..)`. The limit and the
    /// trip number are `i64`s with no axes.
    fn loop_while() => |node| node.control(Control::Loop);

    /// Runs the first of its modules whose parameters have the inputs' actual shapes, and gives the
    /// tuple of its results. It is an error if none has.
    fn select_module() => |node| node.control(Control::Select);

    /// One member of a tuple.
    fn get_tuple_elem(index: usize) => |node| node.primitive(Op::GetTupleElem { index });
}
