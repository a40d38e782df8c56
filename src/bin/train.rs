//! `train` is `leanburn train`.

use leanburn::memory::CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn main() -> std::process::ExitCode {
    leanburn::cli::run(["leanburn".into(), "train".into()].into_iter().chain(std::env::args_os().skip(1)))
}
