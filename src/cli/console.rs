//! Notes and warnings on stderr.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::Write;
use std::sync::{Mutex, MutexGuard};

use indicatif::ProgressBar;
use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::system::lock;
use crate::system::ranks::{self, EVERY_RANK};

/// The progress bar that a terminal shows.
pub(super) fn bar() -> MutexGuard<'static, Option<ProgressBar>> {
    static BAR: Mutex<Option<ProgressBar>> = Mutex::new(None);
    lock(&BAR)
}

/// Routes the crate's log to stderr.
pub(super) fn install() {
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}

/// A line above the progress bar, if there is one. A closed stderr does not stop a run.
pub(super) fn say(line: &str) {
    let write = || drop(writeln!(std::io::stderr(), "{line}"));
    match &*bar() {
        Some(bar) => bar.suspend(write),
        None => write(),
    }
}

/// Data is looked through more than once, and its warnings are given once. Only so many are remembered.
fn is_new(warning: &Record) -> bool {
    static GIVEN: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(warning.args().to_string());
    let mut given = lock(&GIVEN);
    if given.len() < 4096 { given.insert(hash) } else { !given.contains(&hash) }
}

/// `message`, after this process's rank unless it is the first.
pub(super) fn of_this_rank(message: impl Display) -> String {
    match ranks::world().share.rank {
        0 => message.to_string(),
        rank => format!("rank {rank}: {message}"),
    }
}

struct Logger;

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target() == EVERY_RANK
            || metadata.target().starts_with("leanburn") && ranks::world().share.rank == 0
    }

    fn log(&self, record: &Record) {
        if self.enabled(record.metadata()) && (record.level() != Level::Warn || is_new(record)) {
            let kind = if record.level() == Level::Warn { "warning: " } else { "" };
            say(&format!("{kind}{}", of_this_rank(record.args())));
        }
    }

    fn flush(&self) {}
}
