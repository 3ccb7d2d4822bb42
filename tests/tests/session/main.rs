//! What a session offers besides a plain run.

mod compare;
mod concurrency;
mod decoder;
mod find_fault;
mod plans;
mod state;
