//! Each pass on small programs, and all of them on random ones.

mod limits;
mod random;
