//! The optimised IR and the guards of a saved model's plans.
//!
//! They are taken before placement, so they suit any targets. They are only a cache: whatever is
//! wrong with them costs the time of importing and optimising the model again.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tachylite_ir::{Result, Stage, error};

use super::{Reader, Span, Writer, to_json};

/// Plans may add this to a file, and a share of its size. They exceed that if they hold converted
/// copies of the weights.
const ALLOWANCE_BYTES: usize = 4 << 20;
const ALLOWANCE_DIVISOR: usize = 10;

#[derive(Serialize, Deserialize)]
struct SavedPlan {
    text: String,
    constants: Vec<Span>,
}

/// Adds the stages that have a text and fit the allowance, if any do.
pub(super) fn save(stages: &[Arc<Stage>], writer: &mut Writer) -> Result<Option<Span>> {
    let limit = writer.len() + writer.len() / ALLOWANCE_DIVISOR + ALLOWANCE_BYTES;
    let (mut plans, mut text_bytes) = (Vec::new(), 0);
    for stage in stages {
        let Some((text, constants)) = stage.to_text() else {
            continue;
        };
        let mut grown = writer.clone();
        let constants = Vec::from_iter(constants.into_iter().map(|bytes| grown.add(bytes)));
        if grown.len() + text_bytes + text.len() <= limit {
            (*writer, text_bytes) = (grown, text_bytes + text.len());
            plans.push(SavedPlan { text, constants });
        }
    }
    let add = || Ok(writer.add(to_json(&plans)?.into()));
    (!plans.is_empty()).then(add).transpose()
}

/// The plans of a file that this build wrote. They are read once a session can use them.
#[derive(Clone)]
pub(crate) struct Plans {
    reader: Reader,
    span: Span,
}

impl Plans {
    pub(super) fn new(reader: Reader, span: Span) -> Self {
        Self { reader, span }
    }

    pub(super) fn stages(&self) -> Vec<Arc<Stage>> {
        self.read().unwrap_or_else(|error| {
            tracing::info!("the saved plans are compiled anew: {error}");
            Vec::new()
        })
    }

    fn read(&self) -> Result<Vec<Arc<Stage>>> {
        let plans: Vec<SavedPlan> = serde_json::from_slice(&self.reader.get(self.span)?)
            .map_err(|cause| error!(InvalidModel, "{cause}"))?;
        let stage = |SavedPlan { text, constants }| {
            let constants = constants.into_iter().map(|span| self.reader.get(span));
            Stage::from_text(&text, constants.collect::<Result<_>>()?).map(Arc::new)
        };
        plans.into_iter().map(stage).collect()
    }
}
