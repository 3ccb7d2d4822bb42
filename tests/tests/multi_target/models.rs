//! Real models, half on the GPU and half on the CPU.
