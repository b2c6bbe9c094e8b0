//! The `relay-bridge` binary.

use std::process::ExitCode;

/// glibc's allocator took a fifth of the time spent on an event.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    relay_bridge::main()
}
