//! The one kind of table that grows with a capture, and its limit.

use std::hash::Hash;
use std::ops::{Index, IndexMut};

use foldhash::HashMap;

/// Entries in each table: flows, iWARP connections, handshakes and conversations.
pub const MAX_ENTRIES: usize = 65_536;

/// A map that keeps its entries in order of appearance, and refuses new ones when it is full.
pub struct Table<K, V> {
    indices: HashMap<K, usize>,
    entries: Vec<(K, V)>,
    /// The last one looked up. Packets come in runs.
    latest: usize,
    refused: u64,
}

impl<K, V> Default for Table<K, V> {
    fn default() -> Self {
        Self { indices: HashMap::default(), entries: Vec::new(), latest: 0, refused: 0 }
    }
}

impl<K: Copy + Eq + Hash, V> Table<K, V> {
    pub fn find(&mut self, key: &K) -> Option<usize> {
        if self.entries.get(self.latest).is_none_or(|(latest, _)| latest != key) {
            self.latest = *self.indices.get(key)?;
        }
        Some(self.latest)
    }

    /// Finds the entry or adds it, if there is room.
    pub fn index(&mut self, key: K, new: impl FnOnce() -> V) -> Option<usize> {
        self.find(&key).or_else(|| {
            if self.entries.len() == MAX_ENTRIES {
                self.refused += 1;
                return None;
            }
            self.indices.insert(key, self.entries.len());
            self.entries.push((key, new()));
            Some(self.entries.len() - 1)
        })
    }

    /// Frees the key for a new entry. The old one stays in [`Self::iter`].
    pub fn retire(&mut self, key: &K) {
        self.indices.remove(key);
        self.latest = usize::MAX;
    }

    pub fn key(&self, index: usize) -> &K {
        &self.entries[index].0
    }

    /// Calls of [`Self::index`] that found no room.
    pub fn refused(&self) -> u64 {
        self.refused
    }

    pub fn iter(&self) -> impl Iterator<Item = &(K, V)> {
        self.entries.iter()
    }

    pub fn into_entries(self) -> Vec<(K, V)> {
        self.entries
    }
}

impl<K, V> Index<usize> for Table<K, V> {
    type Output = V;
    fn index(&self, index: usize) -> &V {
        &self.entries[index].1
    }
}

impl<K, V> IndexMut<usize> for Table<K, V> {
    fn index_mut(&mut self, index: usize) -> &mut V {
        &mut self.entries[index].1
    }
}
