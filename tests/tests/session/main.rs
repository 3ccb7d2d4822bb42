//! What a session offers besides a plain run.

mod compare;
mod compat;
mod concurrency;
mod decoder;
mod find_fault;
mod interface;
mod plans;
mod precision;
mod state;
