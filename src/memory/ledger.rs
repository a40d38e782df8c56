//! A dry run's allocations. It has these in place of real buffers, and Rust's ownership
//! frees them where it would free the real ones.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use serde::Serialize;

use crate::size::page_size;

/// What a block of memory is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Floor,
    Weights,
    Optimizer,
    Gradients,
    Data,
    Activations,
    Scratch,
}

impl Kind {
    pub(crate) const ALL: [Self; 7] = [
        Self::Floor,
        Self::Weights,
        Self::Optimizer,
        Self::Gradients,
        Self::Data,
        Self::Activations,
        Self::Scratch,
    ];

    pub(crate) fn name(self) -> &'static str {
        ["floor", "weights", "optimizer", "gradients", "data", "activations", "scratch"][self as usize]
    }
}

/// The most that is live during one layer's turn in one phase.
#[derive(Clone, Debug, Default)]
pub(crate) struct Moment {
    pub(crate) phase: String,
    pub(crate) layer: String,
    /// By [`Kind`].
    pub(crate) bytes: [usize; Kind::ALL.len()],
}

impl Moment {
    pub(crate) fn total(&self) -> usize {
        self.bytes.iter().sum()
    }
}

/// One layer, in the pass that asks most of it.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct LayerUse {
    pub(crate) name: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) parameters: usize,
    pub(crate) buffer_bytes: usize,
    pub(crate) saved_bytes: usize,
    pub(crate) scratch_bytes: usize,
    /// Whether the fused strategy has no kernel for some of it, and runs Burn's ops.
    pub(crate) falls_back: bool,
}

/// The outcome of a dry run.
#[derive(Clone, Debug, Default)]
pub(crate) struct Forecast {
    pub(crate) timeline: Vec<Moment>,
    pub(crate) layers: Vec<LayerUse>,
    /// With it, the timeline is of the device's memory.
    pub(crate) gpu: Option<GpuNeeds>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct GpuNeeds {
    pub(crate) host_bytes: usize,
    pub(crate) largest_buffer: usize,
}

impl Forecast {
    /// The first of the highest moments.
    pub(crate) fn peak(&self) -> &Moment {
        self.timeline.iter().rev().max_by_key(|moment| moment.total()).expect("a ledger starts with a moment")
    }

    pub(crate) fn peak_bytes(&self) -> usize {
        self.peak().total()
    }
}

struct Book {
    now: Moment,
    /// What the host holds beside a GPU.
    host: usize,
    forecast: Forecast,
    /// Of the forecast's layers, by name.
    places: HashMap<String, usize>,
}

#[derive(Clone)]
pub(crate) struct Ledger(Rc<RefCell<Book>>);

/// Live until its last clone is dropped.
#[derive(Clone)]
#[must_use = "the block is freed when this is dropped"]
pub(crate) struct Block(Rc<Held>);

struct Held {
    ledger: Ledger,
    kind: Kind,
    is_on_host: bool,
    bytes: usize,
    is_saved: Cell<bool>,
}

impl Ledger {
    pub(crate) fn new(phase: &str, is_on_gpu: bool) -> Self {
        let now = Moment { phase: phase.into(), ..Moment::default() };
        let forecast = Forecast {
            timeline: vec![now.clone()],
            layers: Vec::new(),
            gpu: is_on_gpu.then(GpuNeeds::default),
        };
        Self(Rc::new(RefCell::new(Book { now, host: 0, forecast, places: HashMap::new() })))
    }

    pub(crate) fn is_on_gpu(&self) -> bool {
        self.0.borrow().forecast.gpu.is_some()
    }

    /// Notes that so many bytes lie in one piece.
    pub(crate) fn buffer(&self, bytes: usize) {
        self.0
            .borrow_mut()
            .forecast
            .gpu
            .iter_mut()
            .for_each(|gpu| gpu.largest_buffer = gpu.largest_buffer.max(bytes));
    }

    pub(crate) fn phase(&self, phase: impl Into<String>) {
        let now = &mut self.0.borrow_mut().now;
        (now.phase, now.layer) = (phase.into(), String::new());
    }

    pub(crate) fn layer(&self, layer: &str) {
        self.0.borrow_mut().now.layer = layer.into();
    }

    /// The floor and data are the host's, and all else is the device's.
    pub(crate) fn hold(&self, kind: Kind, bytes: usize) -> Block {
        if kind == Kind::Activations {
            self.buffer(bytes);
        }
        self.enter(kind, bytes, self.is_on_gpu() && matches!(kind, Kind::Floor | Kind::Data))
    }

    /// Data as a tensor. On its way to a GPU it is on the host twice.
    pub(crate) fn hold_input(&self, bytes: usize) -> Block {
        self.buffer(bytes);
        self.transfer(bytes, 0);
        self.hold_many(Kind::Data, bytes)
    }

    /// Many tensors on the device.
    pub(crate) fn hold_many(&self, kind: Kind, bytes: usize) -> Block {
        self.enter(kind, bytes, false)
    }

    /// What the host needs to bring so many bytes to the device or back, with `filling` for making them.
    pub(crate) fn transfer(&self, bytes: usize, filling: usize) {
        self.touch(Kind::Data, filling + if self.is_on_gpu() { 2 * bytes } else { 0 });
    }

    /// How many more bytes the device can hold without passing a peak of `limit`.
    pub(crate) fn room(&self, limit: usize) -> usize {
        let book = self.0.borrow();
        let usable = book.forecast.gpu.map_or(limit, |gpu| super::gpu::usable(limit, gpu.largest_buffer));
        // Each kind is rounded up to whole pages.
        usable.saturating_sub(book.now.total() + Kind::ALL.len() * page_size())
    }

    fn enter(&self, kind: Kind, bytes: usize, is_on_host: bool) -> Block {
        let bytes = bytes.next_multiple_of(page_size());
        let block = Block(Rc::new(Held {
            ledger: self.clone(),
            kind,
            is_on_host,
            bytes,
            is_saved: Cell::new(false),
        }));
        let Book { now, host, forecast, .. } = &mut *self.0.borrow_mut();
        if let Some(gpu) = forecast.gpu.as_mut().filter(|_| is_on_host) {
            *host += bytes;
            gpu.host_bytes = gpu.host_bytes.max(*host);
            return block;
        }
        now.bytes[kind as usize] += bytes;
        match forecast.timeline.last_mut().filter(|last| last.phase == now.phase && last.layer == now.layer) {
            Some(last) if last.total() < now.total() => last.bytes = now.bytes,
            Some(_) => {}
            None => forecast.timeline.push(now.clone()),
        }
        block
    }

    /// Allocates and frees again.
    pub(crate) fn touch(&self, kind: Kind, bytes: usize) {
        drop(self.hold(kind, bytes));
    }

    pub(crate) fn record(&self, usage: LayerUse) {
        let Book { forecast: Forecast { layers, .. }, places, .. } = &mut *self.0.borrow_mut();
        let place = *places.entry(usage.name.clone()).or_insert(layers.len());
        match layers.get_mut(place) {
            Some(layer) => {
                layer.saved_bytes = layer.saved_bytes.max(usage.saved_bytes);
                layer.scratch_bytes = layer.scratch_bytes.max(usage.scratch_bytes);
                layer.falls_back |= usage.falls_back;
            }
            None => layers.push(usage),
        }
    }

    /// On a GPU, the floor is what the pool reserves beyond the most that is live.
    pub(crate) fn forecast(&self) -> Forecast {
        let mut forecast = self.0.borrow().forecast.clone();
        if let Some(gpu) = forecast.gpu {
            let slack =
                super::gpu::reserved(forecast.peak_bytes(), gpu.largest_buffer) - forecast.peak_bytes();
            forecast.timeline.iter_mut().for_each(|moment| moment.bytes[Kind::Floor as usize] = slack);
        }
        forecast
    }
}

impl Block {
    pub(super) fn is_unique(&self) -> bool {
        Rc::strong_count(&self.0) == 1
    }

    /// Whether saving this block for the backward pass costs anything: it is an activation, and no
    /// earlier layer has saved it.
    pub(super) fn is_newly_saved(&self) -> bool {
        self.0.kind == Kind::Activations && !self.0.is_saved.replace(true)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let Book { now, host, .. } = &mut *self.ledger.0.borrow_mut();
        *if self.is_on_host { host } else { &mut now.bytes[self.kind as usize] } -= self.bytes;
    }
}
