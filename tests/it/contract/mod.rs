//! The contract in `src/broker`, clause by clause, on every broker.

mod consuming;
mod dead_letters;
mod leading;
pub mod losses;
mod publishing;
mod reading;
pub mod rig;
mod sessions;
