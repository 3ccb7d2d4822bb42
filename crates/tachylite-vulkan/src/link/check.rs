//! Checks, and the status word through which a kernel reports one that fails.
//!
//! A run that passes its checks pays only their comparisons: nothing is written, and nothing is
//! copied back. An invocation that finds a bad value claims the status in device memory, where a
//! million others can lose that race cheaply. The winner writes the host's copy.

use bytemuck::{Pod, Zeroable};
use rspirv::spirv::Op;
use tachylite_ir::{Allowed, Check, DType, Dim, Origin, Scalar, ScalarOp};

use super::{Argument, Emitter, Id};

/// What a run has found wrong. The host and the device each have a copy.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Status {
    /// The number of the check that failed, counted from 1; or else 0.
    pub check: u32,
    unused: u32,
    /// The value that did not pass.
    pub value: i64,
    /// The address of the host's copy.
    pub on_host: u64,
}

impl Status {
    /// The status with which a run starts.
    pub fn clear(on_host: u64) -> Self {
        Self {
            on_host,
            ..Self::zeroed()
        }
    }
}

impl Emitter<'_> {
    /// Reports the first of some components that does not pass, if there is no guard or it holds.
    pub(super) fn check(
        &self,
        check: &Check,
        origin: Option<&Origin>,
        dtype: DType,
        components: &[Id],
        guard: Option<Id>,
    ) {
        let (mut fails, mut value) = (self.constant(false.into()), self.number(dtype, 0));
        for &component in components.iter().rev() {
            let fails_check = self.fails_check(&check.allowed, dtype, component);
            fails = self.test(Op::LogicalOr, &[fails, fails_check]);
            value = self.select(dtype, fails_check, component, value);
        }
        let fails = guard.map_or(fails, |guard| self.test(Op::LogicalAnd, &[guard, fails]));
        self.when(Some(fails), self.word_type(), || {
            let number = self.argument(Argument::Check(check.clone(), origin.cloned()));
            self.report(number, self.as_i64(dtype, value));
            Vec::new()
        });
    }

    fn fails_check(&self, allowed: &Allowed, dtype: DType, value: Id) -> Id {
        let Allowed::Range(range) = allowed else {
            return self.apply(ScalarOp::Equal, dtype, &[value, self.number(dtype, 0)]);
        };
        let bound = |bound: &Dim| match bound.as_constant() {
            Some(bound) => {
                let (lowest, highest) = (Scalar::lowest(dtype), Scalar::highest(dtype));
                self.number(dtype, bound.clamp(lowest.to_i64(), highest.to_i64()))
            }
            None => self.cast(self.size(bound), DType::I32, dtype),
        };
        let outside = [[value, bound(range.start())], [bound(range.end()), value]];
        let outside = outside.map(|pair| self.apply(ScalarOp::Less, dtype, &pair));
        self.test(Op::LogicalOr, &outside)
    }

    /// The two words of a value that failed, which needs no 64-bit type if it has none.
    fn as_i64(&self, dtype: DType, value: Id) -> Vec<Id> {
        match dtype.bits() {
            64 => self.pack(dtype, &[value]),
            _ => {
                let sign = [value, self.word(31)];
                vec![
                    value,
                    self.op(Op::ShiftRightArithmetic, self.word_type(), &sign),
                ]
            }
        }
    }

    /// Fills in the status, unless another invocation has come first.
    fn report(&self, number: Id, value: Vec<Id>) {
        let (status, word) = (self.argument(Argument::Status), self.word_type());
        // The status as pairs of words: the number, the value and the address.
        let [first, second, third] = [0, 1, 2].map(|pair| self.number(self.index_type, pair));
        let claim = self.unit_pointer(status, first, size_of::<u32>(), true);
        let (scope, relaxed) = (self.word(self.device_scope() as u32), self.word(0));
        let if_unclaimed = |before: Id, body: &dyn Fn()| {
            let is_unclaimed = self.test(Op::IEqual, &[before, self.word(0)]);
            self.when(Some(is_unclaimed), word, || {
                body();
                Vec::new()
            });
        };
        // Loads of one word are served together, but exchanges one after the other.
        if_unclaimed(
            self.op(Op::AtomicLoad, word, &[claim, scope, relaxed]),
            &|| {
                let before = self.op(Op::AtomicExchange, word, &[claim, scope, relaxed, number]);
                if_unclaimed(before, &|| {
                    let mut on_host = self.load_unit(status, third, size_of::<u64>()).into_iter();
                    let on_host = self.compose(self.vector_type(word, 2), &mut on_host);
                    self.store_unit(on_host, first, size_of::<u32>(), vec![number]);
                    self.store_unit(on_host, second, size_of::<u64>(), value.clone());
                });
            },
        );
    }
}
