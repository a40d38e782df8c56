//! Results that have been worked out, by what they depend on.

use std::sync::Mutex;

use crate::system::lock;

pub(crate) struct Memo<K, V>(Mutex<Vec<(K, V)>>);

impl<K: PartialEq, V: Clone> Memo<K, V> {
    pub(crate) fn new() -> Self {
        Self(Mutex::default())
    }

    pub(super) fn clear(&self) {
        *lock(&self.0) = Vec::new();
    }

    pub(crate) fn get(&self, key: K, make: impl FnOnce() -> V) -> V {
        let known = lock(&self.0).iter().find(|entry| entry.0 == key).map(|entry| entry.1.clone());
        known.unwrap_or_else(|| {
            let value = make();
            lock(&self.0).push((key, value.clone()));
            value
        })
    }
}
