//! How each type of argument is saved. These forms are part of the file format, and never change.

use std::ops::Range;

use serde_json::{Value as Json, json};
use tachylite_frontend::{WindowOptions, padding_of};
use tachylite_ir::{DType, Dim, Padding, Reduction, Result};

use super::settings::SavedAttention;
use super::{AttentionOptions, Combine, Node, Windows};
use crate::Extent;
use crate::program::call_log::SavedExtent;
use crate::saved::unknown;

/// What a function of [`Operator`](super::Operator) may take.
pub(super) trait Argument {
    /// What the operator's lowering gets.
    type Loaded;

    fn save(self, saved: &mut Vec<Json>);

    fn load(node: &mut Node) -> Result<Self::Loaded>;
}

/// A row is `Type => Loaded`, what `save` writes, and the body of `load`.
macro_rules! arguments {
    ($($ty:ty => $loaded:ty, |$value:ident| [$($save:expr),+], |$node:ident| $load:expr;)*) => {$(
        impl Argument for $ty {
            type Loaded = $loaded;

            fn save(self, saved: &mut Vec<Json>) {
                let $value = self;
                saved.extend([$(json!($save)),+]);
            }

            fn load($node: &mut Node) -> Result<$loaded> {
                $load
            }
        }
    )*};
}

arguments! {
    bool => bool, |flag| [flag], |node| node.next_argument();
    i64 => i64, |number| [number], |node| node.next_argument();
    usize => usize, |number| [number], |node| node.next_argument();
    &str => String, |text| [text], |node| node.next_argument();
    &[usize] => Vec<usize>, |numbers| [numbers], |node| node.next_argument();

    // A target's id.
    Option<usize> => usize, |id| [id.unwrap_or(0)], |node| node.next_argument();

    // JSON has no infinity, so a float is the bits of an `f64`.
    f64 => f64, |number| [number.to_bits()], |node| node.next_argument().map(f64::from_bits);
    f32 => f64, |number| [f64::from(number).to_bits()], |node| f64::load(node);

    Range<usize> => Range<usize>,
        |range| [range.start, range.end],
        |node| Ok(node.next_argument()?..node.next_argument()?);

    DType => DType,
        |dtype| [dtype.name()],
        |node| <&str>::load(node)?.parse().map_err(unknown);

    &[(usize, usize)] => Vec<Padding>, |padding| [padding], |node| {
        let padding: Vec<(usize, usize)> = node.next_argument()?;
        Ok(padding.into_iter().map(padding_of).collect())
    };

    Extent => Option<Dim>, |extent| [SavedExtent::from(&extent)], |node| {
        let saved = node.next_argument()?;
        Ok(known_dim(node, saved))
    };

    &[Extent] => Vec<Option<Dim>>,
        |shape| [Vec::from_iter(shape.iter().map(SavedExtent::from))],
        |node| {
            let saved: Vec<SavedExtent> = node.next_argument()?;
            Ok(saved.into_iter().map(|saved| known_dim(node, saved)).collect())
        };

    Windows => WindowOptions,
        |windows| [(windows.0.strides, windows.0.dilations, windows.0.padding)],
        |node| {
            let (strides, dilations, padding) = node.next_argument()?;
            Ok(WindowOptions { strides, dilations, padding })
        };

    Combine => Option<Reduction>,
        |combine| [combine.name()],
        |node| Combine::reduction_named(&<&str>::load(node)?);

    AttentionOptions => SavedAttention, |options| [options.0], |node| node.next_argument();
}

fn known_dim(node: &mut Node, saved: SavedExtent) -> Option<Dim> {
    let extent = Extent::from(saved);
    (extent != Extent::Unknown).then(|| node.program.dim(&extent))
}
