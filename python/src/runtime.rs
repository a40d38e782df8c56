//! Runs the library's work on its own threads, while the caller waits without the GIL.
//!
//! Calls take turns. Each uses all its threads anyway, and a budget would not hold for two at once.

use std::collections::HashMap;
use std::ffi::CString;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Once, PoisonError};
use std::time::Duration;

use leanburn::embed::{self, Error, Kind};
use pyo3::exceptions::{PyKeyboardInterrupt, PyRuntimeError, PyTypeError, PyUserWarning, PyValueError};
use pyo3::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

pyo3::import_exception!(leanburn._errors, BudgetError);

/// Between two looks for a signal.
const PATIENCE: Duration = Duration::from_millis(50);
const MAX_THREADS: usize = 4096;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What one process has. A forked child has none of its parent's threads, so it starts its own.
#[derive(Default)]
struct Runtime {
    process: u32,
    is_busy: Mutex<bool>,
    freed: Condvar,
    /// By their threads.
    pools: Mutex<HashMap<usize, Arc<ThreadPool>>>,
}

impl Runtime {
    /// It takes the GIL, which a fork holds too.
    fn current(_: Python) -> &'static Self {
        static CURRENT: Mutex<Option<&'static Runtime>> = Mutex::new(None);
        static FIRST_USE: Once = Once::new();
        FIRST_USE.call_once(|| {
            embed::enter();
            if log::set_logger(&Warnings).is_ok() {
                log::set_max_level(log::LevelFilter::Warn);
            }
        });
        let (mut current, process) = (lock(&CURRENT), std::process::id());
        current.take_if(|runtime| runtime.process != process);
        current.get_or_insert_with(|| Box::leak(Box::new(Self { process, ..Self::default() })))
    }

    fn pool(&self, threads: usize) -> PyResult<Arc<ThreadPool>> {
        let mut pools = lock(&self.pools);
        if let Some(pool) = pools.get(&threads) {
            return Ok(pool.clone());
        }
        let pool = ThreadPoolBuilder::new().num_threads(threads).thread_name(|_| "leanburn".into()).build();
        let pool = pool
            .map_err(|error| PyRuntimeError::new_err(format!("cannot start {threads} threads: {error}")))?;
        Ok(pools.entry(threads).or_insert(pool.into()).clone())
    }

    /// Without the GIL.
    fn take_turn(&self) -> PyResult<Turn<'_>> {
        loop {
            let waited = self.freed.wait_timeout_while(lock(&self.is_busy), PATIENCE, |is_busy| *is_busy);
            if !std::mem::replace(&mut *waited.unwrap_or_else(PoisonError::into_inner).0, true) {
                embed::set_interrupted(false);
                return Ok(Turn(self));
            }
            Python::attach(|py| py.check_signals())?;
        }
    }
}

struct Turn<'a>(&'a Runtime);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        *lock(&self.0.is_busy) = false;
        self.0.freed.notify_one();
    }
}

/// Keeps the library's warnings until its call ends.
struct Warnings;

static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());

impl log::Log for Warnings {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with("leanburn")
    }

    fn log(&self, record: &log::Record) {
        let (mut all, warning) = (lock(&WARNINGS), record.args().to_string());
        if self.enabled(record.metadata()) && !all.contains(&warning) {
            all.push(warning);
        }
    }

    fn flush(&self) {}
}

/// Puts PyTorch's threads to sleep if they are LLVM's or Intel's OpenMP, which spin for 200 ms after each op.
fn rest_openmp() {
    #[cfg(unix)]
    // SAFETY: a symbol of this name is OpenMP 5's function, which any thread may call outside a parallel region.
    unsafe {
        const SOFT: libc::c_int = 1;
        let [spins, pause] = [c"kmp_get_blocktime", c"omp_pause_resource_all"]
            .map(|name| libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()));
        if !spins.is_null() && !pause.is_null() {
            std::mem::transmute::<*mut libc::c_void, extern "C" fn(libc::c_int) -> libc::c_int>(pause)(SOFT);
        }
    }
}

pub(crate) fn exception(Error { kind, message }: Error) -> PyErr {
    match kind {
        Kind::Value => PyValueError::new_err(message),
        Kind::Type => PyTypeError::new_err(message),
        Kind::Io(kind) => std::io::Error::new(kind, message).into(),
        Kind::Memory(needed) => BudgetError::new_err((message, needed)),
        Kind::Interrupted => PyKeyboardInterrupt::new_err(message),
        Kind::Failed => PyRuntimeError::new_err(message),
    }
}

/// Runs `work` on so many `threads`. A signal whose handler raises, as that of Ctrl-C does, stops it at its next chance.
pub(crate) fn run<T: Send>(
    py: Python,
    threads: usize,
    work: impl FnOnce() -> Result<T, Error> + Send,
) -> PyResult<T> {
    if !(1..=MAX_THREADS).contains(&threads) {
        return Err(PyValueError::new_err(format!(
            "threads: expected from 1 to {MAX_THREADS}, found {threads}"
        )));
    }
    let runtime = Runtime::current(py);
    let (pool, (sender, receiver)) = (runtime.pool(threads)?, channel());
    let (outcome, warnings) = py.detach(move || -> PyResult<_> {
        let _turn = runtime.take_turn()?;
        rest_openmp();
        let outcome =
            pool.in_place_scope(|scope| {
                scope.spawn(move |_| {
                    drop(sender.send(catch_unwind(AssertUnwindSafe(|| {
                        embed::check_machine().and_then(|()| work())
                    }))))
                });
                loop {
                    match receiver.recv_timeout(PATIENCE) {
                        Err(RecvTimeoutError::Timeout) => Python::attach(|py| py.check_signals())
                            .inspect_err(|_| embed::set_interrupted(true))?,
                        done => return PyResult::Ok(done.expect("the work sends its outcome")),
                    }
                }
            });
        Ok((outcome, std::mem::take(&mut *lock(&WARNINGS))))
    })?;
    let outcome = outcome?;
    for warning in warnings {
        PyErr::warn(py, &py.get_type::<PyUserWarning>(), &CString::new(warning.replace('\0', ""))?, 2)?;
    }
    let bug =
        |_| PyRuntimeError::new_err("an internal error stopped leanburn; please report the message above");
    outcome.map_err(bug)?.map_err(exception)
}
