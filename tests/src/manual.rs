//! The manual's examples, compiled and run as doc tests.

#[doc = include_str!("../../README.md")]
mod readme {}

#[doc = include_str!("../../docs/getting-started.md")]
mod getting_started {}

#[doc = include_str!("../../docs/saved-models.md")]
mod saved_models {}

#[doc = include_str!("../../docs/rust.md")]
mod rust {}

#[doc = include_str!("../../docs/custom-operators.md")]
mod custom_operators {}

#[doc = include_str!("../../docs/programs.md")]
mod programs {}

#[doc = include_str!("../../docs/targets.md")]
mod targets {}

#[doc = include_str!("../../docs/language-models.md")]
mod language_models {}

#[doc = include_str!("../../docs/text-generation.md")]
mod text_generation {}

#[doc = include_str!("../../docs/precision.md")]
mod precision {}
