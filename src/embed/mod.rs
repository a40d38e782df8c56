//! What the Python package calls. Like `cli`, it is no part of the public API.

mod array;
mod call;
mod error;
mod host;
mod module;
mod ops;
mod planning;
mod scans;
mod summary;

pub use array::{Array, Values};
pub use call::{Backward, Call, Forward};
pub use error::{Error, Kind};
pub use host::{check_machine, enter, release_memory, run_command, set_interrupted};
pub use module::{Module, Resources, StateKind};
pub use ops::{Pullback, RunningMax, chamfer, masked_max, sliding_max, window_count};
pub use scans::{TrainedModel, read_scan};
pub use summary::Summary;
