//! State that is carried from run to run, and the language models that need it.

mod decoders;
mod programs;
