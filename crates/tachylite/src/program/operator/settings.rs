//! The public types of operators' settings.

use serde::{Deserialize, Serialize};
use tachylite_frontend::WindowOptions;
use tachylite_ir::{Reduction, Result};

use crate::saved::unknown;

/// How the windows of a convolution or a pool move. Each list has one entry for each spatial axis.
///
/// ```
/// use tachylite::{DType, Extent, Operator, Program, Windows};
///
/// let mut program = Program::new();
/// let main = program.main();
/// let x = program.add_parameter(main, "x", DType::F32, &[8.into(), 8.into()])?;
/// let windows = Windows::new().strides(&[2, 2]).padding(&[(1, 1), (0, 0)]);
/// let pooled = program.add_instruction(main, Operator::max_pool(&[3, 3], windows), &[x])?;
/// assert_eq!(program.type_of(pooled)?.1, [4, 3].map(Extent::from));
/// # Ok::<(), tachylite::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Windows(pub(super) WindowOptions);

impl Windows {
    /// Windows at every position, with no gaps and no padding.
    pub fn new() -> Self {
        Self::default()
    }

    /// The distance between windows.
    #[must_use]
    pub fn strides(mut self, strides: &[usize]) -> Self {
        self.0.strides = Some(strides.to_vec());
        self
    }

    /// The distance between the taps of a window.
    #[must_use]
    pub fn dilations(mut self, dilations: &[usize]) -> Self {
        self.0.dilations = Some(dilations.to_vec());
        self
    }

    /// The positions added before and after the input.
    #[must_use]
    pub fn padding(mut self, padding: &[(usize, usize)]) -> Self {
        self.0.padding = Some(padding.to_vec());
        self
    }
}

/// What a scatter makes of an element and its update. Updates of one element apply in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Combine {
    /// The update, so that the last one stays.
    Replace,
    /// The sum.
    Sum,
    /// The product.
    Product,
    /// The smaller.
    Min,
    /// The larger.
    Max,
}

impl Combine {
    /// The name in a saved model.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Replace => "replace",
            Self::Sum => "sum",
            Self::Product => "product",
            Self::Min => "min",
            Self::Max => "max",
        }
    }

    pub(super) fn reduction_named(name: &str) -> Result<Option<Reduction>> {
        Ok(Some(match name {
            "replace" => return Ok(None),
            "sum" => Reduction::Sum,
            "product" => Reduction::Product,
            "min" => Reduction::Min,
            "max" => Reduction::Max,
            _ => return Err(unknown(format_args!("unknown way to combine {name}"))),
        }))
    }
}

/// The settings of [`Operator::attention`](crate::Operator::attention).
///
/// ```
/// use tachylite::{AttentionOptions, DType, Extent, Operator, Program};
///
/// let mut program = Program::new();
/// let main = program.main();
/// let heads = |count: usize, length: &str| [1.into(), count.into(), length.into(), Extent::from(64)];
/// let query = program.add_parameter(main, "query", DType::F32, &heads(8, "new"))?;
/// let key = program.add_parameter(main, "key", DType::F32, &heads(2, "total"))?;
/// let value = program.add_parameter(main, "value", DType::F32, &heads(2, "total"))?;
/// let attention = Operator::attention(AttentionOptions::new().causal(true));
/// let output = program.add_instruction(main, attention, &[query, key, value])?;
/// assert_eq!(program.type_of(output)?.1, heads(8, "new"));
/// # Ok::<(), tachylite::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct AttentionOptions(pub(super) SavedAttention);

/// A setting at its default is left out, so a release refuses only the files that use one that it lacks.
/// Floats are the bits of `f64`s.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct SavedAttention {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scale: Option<u64>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub causal: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sliding_window: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub softcap: Option<u64>,
}

impl AttentionOptions {
    /// Every query sees every key, and scores are scaled by 1 / √features.
    pub fn new() -> Self {
        Self::default()
    }

    /// What the scores are multiplied by.
    #[must_use]
    pub fn scale(mut self, scale: f32) -> Self {
        self.0.scale = Some(f64::from(scale).to_bits());
        self
    }

    /// Whether a query sees only the keys up to its own position. The last query is at the last key, so
    /// the keys may begin with a KV cache.
    #[must_use]
    pub fn causal(mut self, causal: bool) -> Self {
        self.0.causal = causal;
        self
    }

    /// Lets a query of a causal attention see only so many keys, its own included.
    #[must_use]
    pub fn sliding_window(mut self, keys: usize) -> Self {
        self.0.sliding_window = Some(keys);
        self
    }

    /// Turns each scaled score x into `cap * tanh(x / cap)` before the mask is applied.
    #[must_use]
    pub fn softcap(mut self, cap: f32) -> Self {
        self.0.softcap = Some(f64::from(cap).to_bits());
        self
    }
}
