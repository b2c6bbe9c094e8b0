//! The commands other than `run`, through the real binary.

mod backfill;
mod check;
mod commands;
mod dead_letters;
mod demo;
mod generated;
mod send;
mod tail;
mod webhook;
