//! The public view of a compiled plan.

use std::fmt;
use std::sync::Arc;

use tachylite_ir::Result;

use super::{dot, lowering};
use crate::engine::CompiledPlan;

/// A model as it was compiled for a family of inputs. Printing it gives its regions, why each is
/// where it is, and its IR; that text is for people, and may change between releases.
///
/// ```
/// # use tachylite::{Session, Tensor, Value};
/// # let session = Session::load("examples/dense.onnx")?;
/// let inputs = [Value::from(Tensor::new([1, 2], [5.0_f32, 2.0])?)];
/// let plan = &session.prepare(&inputs)?[0];
/// assert!(plan.fallbacks().is_empty());
/// println!("{plan}");
/// # Ok::<(), tachylite::Error>(())
/// ```
#[derive(Clone)]
pub struct Plan(pub(crate) Arc<CompiledPlan>);

impl Plan {
    /// The parts of the model that each run on one target.
    pub fn regions(&self) -> &[Region] {
        &self.0.regions
    }

    /// The nodes that do not run on the target that was preferred for them.
    pub fn fallbacks(&self) -> &[Fallback] {
        &self.0.fallbacks
    }

    /// Checks that every instruction of each region was lowered to a kernel of that region's
    /// target, and that nothing inside a `run_on_target` has fallen back to another target.
    pub fn check_lowering(&self) -> Result<()> {
        lowering::check(&self.0.module, &self.0.targets, self.fallbacks())
    }

    /// The plan in Graphviz's language, coloured by target.
    pub fn to_dot(&self) -> String {
        dot::Drawing(&self.0).to_string()
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(formatter, "// for {}", self.0.signature)?;
        for region in self.regions() {
            writeln!(formatter, "// {region}")?;
        }
        let mut previous = None;
        for fallback in self.fallbacks() {
            // Once a budget is spent, everything after it moves for the same cause.
            let key = (fallback.reason, &fallback.wanted, &fallback.target);
            if previous.replace(key) != Some(key) || fallback.reason != Reason::OverBudget {
                writeln!(formatter, "// {fallback}")?;
            }
        }
        write!(formatter, "{}", self.0.module)
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("Plan"))
            .field("regions", &self.regions())
            .field("fallbacks", &self.fallbacks())
            .finish_non_exhaustive()
    }
}

/// Instructions that run together on one target.
///
/// The bytes copied are those of one run at the sizes that the plan was compiled for. Values that
/// pass through control flow are counted as if they were inputs and outputs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Region {
    /// The name of its module in the plan's text.
    pub name: String,
    /// The id of its target. The CPU's fallback, the reference evaluator, has the id after the listed ones.
    pub target_id: usize,
    /// The name of its target.
    pub target: String,
    /// How many of its instructions are there for each reason.
    pub reasons: Vec<(Reason, usize)>,
    /// The size of the weights that it reads.
    pub weight_bytes: u64,
    /// The bytes copied to its GPU.
    pub bytes_uploaded: u64,
    /// The bytes copied back from its GPU.
    pub bytes_downloaded: u64,
}

impl fmt::Display for Region {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let reasons = self
            .reasons
            .iter()
            .map(|(reason, count)| format!("{count} {reason}"));
        write!(
            formatter,
            "{} on {} (target {}): {}; bytes: {} of weights, {} uploaded, {} downloaded",
            self.name,
            self.target,
            self.target_id,
            reasons.collect::<Vec<_>>().join(", "),
            self.weight_bytes,
            self.bytes_uploaded,
            self.bytes_downloaded
        )
    }
}

/// Why an instruction is on its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Reason {
    /// The target is the first in the list.
    FirstChoice,
    /// A `run_on_target` put it there.
    ByHand,
    /// A pin put it there.
    Pinned,
    /// It is a view, such as a slice, of a value that is computed there.
    Follows,
    /// The preferred target cannot run it.
    Unsupported,
    /// The preferred target's weight budget has run out.
    OverBudget,
    /// It is next to work on the host, and too small to be worth the copies to a GPU and back.
    Island,
}

impl fmt::Display for Reason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::FirstChoice => "by first choice",
            Self::ByHand => "placed by hand",
            Self::Pinned => "pinned",
            Self::Follows => "following their input",
            Self::Unsupported => "unsupported on an earlier target",
            Self::OverBudget => "over an earlier target's budget",
            Self::Island => "too small to send to a GPU",
        })
    }
}

/// A node that does not run on the target that was preferred for it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fallback {
    /// The node's operator and, in quotes, its name.
    pub node: String,
    /// The name of the preferred target.
    pub wanted: String,
    /// The name of the target that runs it.
    pub target: String,
    /// [`Reason::Unsupported`] or [`Reason::OverBudget`].
    pub reason: Reason,
    /// What the preferred target lacks.
    pub cause: String,
    pub(crate) was_placed_by_hand: bool,
}

impl fmt::Display for Fallback {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "{} runs on {}, since {}",
            self.node, self.target, self.cause
        )
    }
}
