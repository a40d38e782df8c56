//! The `leanburn` command.

use leanburn::memory::CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn main() -> std::process::ExitCode {
    leanburn::cli::run(std::env::args_os())
}
