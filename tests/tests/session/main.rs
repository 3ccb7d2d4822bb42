//! What a session offers besides a plain run.

mod compare;
mod concurrency;
mod find_fault;
mod plans;
mod state;
