//! Tachylite's Vulkan target.
