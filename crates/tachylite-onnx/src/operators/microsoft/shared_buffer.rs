//! A KV cache whose past and present share a buffer, of which only the first positions are in use.
//!
//! The length in use is read as a size, so attention sees no spare row. A buffer that is exactly full
//! grows, which makes it an ordinary KV cache: that is how a `Decoder` and a search feed one.

use tachylite_frontend::Value;
use tachylite_ir::{Allowed, Check, DType, Dim, Result};

/// The inputs that say what the buffer holds. With no length, all of the past is in use.
#[derive(Clone, Copy, Default)]
pub struct SharedBuffer<'a> {
    pub length: Option<Value<'a>>,
    pub beam_width: Option<Value<'a>>,
    /// `[batch, beams, positions]`: the beam in whose row of the buffer each position lies.
    pub indirection: Option<Value<'a>>,
}

/// The keys or values after an update.
#[derive(Clone, Copy)]
pub struct Updated<'a> {
    /// What the queries attend to.
    pub seen: Value<'a>,
    pub present: Value<'a>,
}

impl<'a> SharedBuffer<'a> {
    /// Adds keys or values to a past of `[.., batch, heads, positions, features]`.
    pub fn update(self, past: Option<Value<'a>>, new: Value<'a>) -> Result<Updated<'a>> {
        let (tracer, axis) = (new.tracer, new.axis(-2)?);
        let appended = |past: Value<'a>| match axis {
            2 => new.appended_to_kv_cache(Some(past)),
            _ => tracer.concat(&[past, new], axis),
        };
        let (Some(past), Some(length)) = (past, self.length) else {
            let seen = past.map_or(new, appended);
            return Ok(Updated {
                seen,
                present: seen,
            });
        };
        let (used, capacity) = (length.to_dim()?, past.dim(axis));
        let total = &used + new.dim(axis);
        let present = if tracer.equal(&used, &capacity) {
            appended(past)
        } else {
            let fits = Allowed::Range(Dim::ZERO..=&capacity - new.dim(axis));
            tracer.guard(&Check::new("past_sequence_length", fits), &used)?;
            let spare = past.slice(axis, &total, capacity - &total);
            tracer.concat(&[past.slice(axis, 0, &used), new, spare], axis)
        };
        let seen = match self.source_rows(new, &used)? {
            None => present.slice(axis, 0, total),
            Some(rows) => {
                let rows =
                    (rows.unsqueeze(1)).broadcast_to(&[past.dims(..axis), vec![used]].concat());
                tracer.concat(&[past.take_along_axis(axis - 2, rows), new], axis)
            }
        };
        Ok(Updated { seen, present })
    }

    /// The row of the buffer for each beam and past position, unless that is the beam's own.
    fn source_rows(self, new: Value<'a>, used: &Dim) -> Result<Option<Value<'a>>> {
        let tracer = new.tracer;
        let stated = self.beam_width.map(Value::to_dim).transpose()?;
        let Some(indirection) = self.indirection else {
            require!(
                stated.is_none_or(|width| tracer.equal(width, 1)),
                "a beam_width other than 1 needs cache_indirection"
            );
            return Ok(None);
        };
        let [batch, width, positions] = indirection.sizes()?;
        if let Some(stated) = stated {
            tracer.require_equal(&stated, &width, || {
                let stated = tracer.at_hints(&stated);
                format!("cache_indirection {indirection} does not have {stated} beams")
            });
        }
        // onnxruntime follows beams only in decode.
        let is_decode = tracer.equal(new.dim(new.axis(-2)?), 1) && tracer.less(0, used);
        if tracer.equal(&width, 1) || !is_decode {
            return Ok(None);
        }
        let misfit = || {
            let used = tracer.at_hints(used);
            format!("cache_indirection {indirection} does not fit {used} past positions of {new}")
        };
        tracer.require_equal(&(&batch * &width), &new.dim(new.axis(-4)?), misfit);
        tracer.require_at_most(used, &positions, misfit)?;
        let beams = (indirection.slice(2, 0, used)).position_in("beam", &width);
        let first_rows = tracer.iota(DType::I64, batch).along(0, 3) * width;
        Ok(Some((first_rows + beams).merge(0..2)))
    }
}
