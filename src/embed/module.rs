//! The caller's PyTorch module as a graph, and the resources that its calls share.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use super::call::Held;
use super::error::{Error, Result};
use super::planning::{Planned, Wanted};
use crate::config::Settings;
use crate::formats::pt2::Pt2File;
use crate::graph::{Op, Role};
use crate::import::{self, Imported};
use crate::schedule::plan::{MemoryConfig, Strategy};
use crate::system::device::Processor;
use crate::system::lock;

/// The plans that a module remembers.
const MAX_PLANS: usize = 16;

/// What the calls of one model may use, in all its modes and for all its sizes.
pub struct Resources {
    pub(super) memory: MemoryConfig,
    pub(super) device: Processor,
    /// What earlier calls hold for their backward passes, oldest first.
    waiting: Mutex<Vec<Weak<Mutex<Option<Held>>>>>,
}

impl Resources {
    /// `budget` and `device` are spelt as in a config.
    ///
    /// # Errors
    /// If one of those is not valid.
    pub fn new(budget: Option<&str>, spill: Option<PathBuf>, device: &str) -> Result<Self> {
        let mut settings = Settings::default();
        budget.iter().try_for_each(|budget| settings.set(&format!("memory.budget={budget}")))?;
        settings.set(&format!("device={device}"))?;
        let memory =
            MemoryConfig { spill, strategy: Some(Strategy::Fused), ..MemoryConfig::read(&mut settings)? };
        Ok(Self { memory, device: Processor::read(&mut settings)?, waiting: Mutex::default() })
    }

    pub(super) fn wait(&self, held: &Arc<Mutex<Option<Held>>>) {
        lock(&self.waiting).push(Arc::downgrade(held));
    }

    /// Frees what the oldest waiting calls hold, until a pass with this peak fits the budget beside the others. Their
    /// backward passes then start by going forward again.
    pub(super) fn make_room(&self, peak_bytes: usize) {
        let mut room = self.memory.budget.map_or(usize::MAX, |budget| budget.saturating_sub(peak_bytes));
        let mut waiting = lock(&self.waiting);
        for call in waiting.iter().rev().filter_map(Weak::upgrade) {
            let mut held = lock(&call);
            match room.checked_sub(held.as_ref().map_or(0, |held| held.bytes)) {
                Some(rest) => room = rest,
                None => *held = None,
            }
        }
        waiting.retain(|call| call.upgrade().is_some_and(|held| lock(&held).is_some()));
    }
}

/// How a call takes an entry of the state dictionary.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StateKind {
    /// It can have a gradient.
    Parameter,
    /// A call may give it new values.
    Buffer,
    /// A norm's count of batches. A call takes 0, and gives what is to be added.
    Counter,
}

/// One export of the caller's model: in one mode, and for one shape of each input's samples.
pub struct Module {
    pub(super) imported: Imported,
    pub(super) resources: Arc<Resources>,
    /// Each for the largest batch so far.
    plans: Mutex<HashMap<Wanted, Arc<Planned>>>,
}

impl Module {
    /// From a `.pt2` file, whose weights are not read.
    ///
    /// # Errors
    /// If the model has layers that leanburn cannot run.
    pub fn open(path: &Path, resources: Arc<Resources>) -> Result<Self> {
        let program = Pt2File::open(path)?.program().map_err(|error| match error {
            crate::error::Error::File { problem, .. } => Error::value(problem).of("model"),
            other => other.into(),
        })?;
        let imported =
            import::with_all_outputs(&program).map_err(|problem| Error::value(problem).of("model"))?;
        if imported.graph.has_tiled_matmuls() {
            crate::memory::gemm::keep_matmuls_on_their_threads();
        }
        Ok(Self { imported, resources, plans: Mutex::default() })
    }

    /// The state dictionary, in the order in which calls take it. A tied tensor is listed once.
    pub fn state(&self) -> Vec<(String, StateKind)> {
        let kind = |role| match role {
            Role::Parameter | Role::NormParameter => StateKind::Parameter,
            Role::Buffer => StateKind::Buffer,
            Role::Counter => StateKind::Counter,
        };
        self.imported.graph.tensors.iter().map(|spec| (spec.name.clone(), kind(spec.role))).collect()
    }

    /// Whether a call needs a seed.
    pub fn is_random(&self) -> bool {
        self.imported.graph.nodes.iter().any(|node| matches!(&node.op, Op::Layer(layer) if layer.is_random()))
    }

    /// For a batch of up to so many `samples`, on the threads of rayon's current pool. `tracked` says which of the
    /// inputs, and then of the state, get a gradient.
    pub(super) fn plan(&self, samples: usize, tracked: &[bool]) -> Result<Arc<Planned>> {
        let (wanted, mut plans) =
            (Wanted { tracked: tracked.into(), threads: rayon::current_num_threads() }, lock(&self.plans));
        if let Some(known) = plans.get(&wanted).filter(|known| known.samples >= samples) {
            return Ok(known.clone());
        }
        let planned = Arc::new(Planned::new(self, &wanted, samples)?);
        if plans.len() == MAX_PLANS {
            plans.clear();
        }
        plans.insert(wanted, planned.clone());
        Ok(planned)
    }

    /// Plans such a call now.
    ///
    /// # Errors
    /// If no plan fits the budget.
    pub fn prepare(&self, samples: usize, tracked: &[bool]) -> Result<()> {
        self.plan(samples, tracked).map(drop)
    }
}
