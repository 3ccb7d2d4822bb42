//! Tachylite's Vulkan target.
mod driver;
mod error;
mod options;
