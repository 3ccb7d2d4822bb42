//! A dynamic array that is handed from stage to stage: rows are written in place, and the capacity doubles
//! when it runs out. So appending takes amortised constant time, and seldom changes a size.

use tachylite_ir::{DType, Op, Result};

use crate::Value;

/// Rows that several stages append to. Nothing else may hold the storage.
#[derive(Clone, Copy)]
pub struct GrowingRows<'a> {
    /// The rows, and room for more.
    pub storage: Value<'a>,
    /// How many rows there are.
    pub length: Value<'a>,
}

impl<'a> GrowingRows<'a> {
    /// Starts with these rows, for the next stage.
    pub fn new(rows: Value<'a>) -> Self {
        let (tracer, length) = (rows.tracer, rows.dim(0));
        let room = tracer.zeros(rows.dtype(), &[vec![&length + 2], rows.dims(1..)].concat());
        Self {
            storage: tracer.concat(&[rows, room], 0).mark_dynamic(vec![0]),
            length: tracer.size(DType::I64, &length).opaque(),
        }
    }

    /// The rows that an earlier stage left.
    pub fn rows(self) -> Result<Value<'a>> {
        Ok(self.storage.slice(0, 0, self.length.to_dim()?))
    }

    /// The rows that an earlier stage left and then `more`, for the next stage.
    pub fn appended(self, more: Value<'a>) -> Result<Self> {
        let (tracer, count) = (more.tracer, more.dim(0));
        if count == 0 {
            return Ok(self);
        }
        if more.count() == 0 || tracer.less(self.storage.dim(0), self.length.to_dim()? + &count) {
            return Ok(Self::new(tracer.concat(&[self.rows()?, more], 0)));
        }
        more.require_shape(
            "each trip's result",
            &[vec![count.clone()], self.storage.dims(1..)].concat(),
        );
        let positions = tracer.iota(DType::I64, &count) + self.length;
        let storage = tracer.add(Op::ScatterInPlace, &[self.storage, positions, more]);
        tracer.dynamic_axes.borrow_mut().insert(storage.id, vec![0]);
        Ok(Self {
            storage,
            length: (self.length + &count).opaque(),
        })
    }
}
