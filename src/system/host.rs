//! The program that has loaded this crate as a library, if one has.

use std::ffi::OsString;
use std::io;
use std::process::Command;
use std::sync::OnceLock;

#[derive(Default)]
pub(crate) struct Host {
    /// What it takes of a budget.
    pub(crate) bytes: usize,
    /// The words that start `leanburn` in another process.
    pub(crate) launcher: Vec<OsString>,
}

static HOST: OnceLock<Host> = OnceLock::new();

/// The first call counts. It must come before any forecast.
pub(crate) fn enter(host: Host) {
    HOST.get_or_init(|| host);
}

pub(super) fn get() -> Option<&'static Host> {
    HOST.get()
}

/// Starts this same `leanburn`.
pub(crate) fn own_command() -> io::Result<Command> {
    let Some([program, arguments @ ..]) = get().map(|host| &host.launcher[..]) else {
        return std::env::current_exe().map(Command::new);
    };
    let mut command = Command::new(program);
    command.args(arguments);
    Ok(command)
}
