//! `perf --sweep`: the cost of the first run at each size of a dynamic axis.

use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use tachylite::{Session, Value};

use super::report::milliseconds;
use crate::inputs;
use crate::text::figure;

/// The sizes that a named dimension takes in turn.
#[derive(Clone)]
pub struct Sweep {
    dim: String,
    sizes: RangeInclusive<usize>,
}

#[derive(Serialize)]
pub struct NewSize {
    size: usize,
    first_ms: f64,
    /// The quicker of the next two runs.
    again_ms: f64,
}

impl NewSize {
    pub fn summary(sizes: &[Self]) -> Option<String> {
        let extra = |new: &Self| (new.first_ms - new.again_ms).max(0.0);
        let mut extras: Vec<f64> = sizes.iter().map(extra).collect();
        extras.sort_by(f64::total_cmp);
        let [median, most] = [*extras.get(extras.len() / 2)?, *extras.last()?].map(figure);
        Some(format!(
            "adds {median} ms in the median, and at most {most}"
        ))
    }
}

impl FromStr for Sweep {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let parts = text.rsplit_once('=');
        let parts = parts.and_then(|(dim, sizes)| Some((dim, sizes.split_once("..")?)));
        let (dim, (first, last)) = parts.context("write NAME=FIRST..LAST")?;
        let sizes = first.parse()?..=last.parse()?;
        ensure!(!sizes.is_empty(), "{first} is above {last}");
        Ok(Self {
            dim: dim.to_owned(),
            sizes,
        })
    }
}

impl Sweep {
    /// `place` puts an input where the session takes it from, which is not timed.
    pub fn measure(
        &self,
        session: &Session,
        inputs: &[Value],
        place: impl Fn(Value) -> Result<Value>,
    ) -> Result<Vec<NewSize>> {
        let measure = |size| {
            let inputs = inputs::resized(session.model(), inputs, &self.dim, size)?;
            let inputs = inputs.into_iter().map(&place).collect::<Result<Vec<_>>>()?;
            let time = || -> Result<f64> {
                let start = Instant::now();
                session.run_ordered(&inputs)?;
                Ok(milliseconds(start.elapsed()))
            };
            Ok(NewSize {
                size,
                first_ms: time()?,
                again_ms: time()?.min(time()?),
            })
        };
        self.sizes.clone().map(measure).collect()
    }
}
