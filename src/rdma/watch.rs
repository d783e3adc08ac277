//! Requests on the memory of tensors and exchanges, which must be ordered with their other uses.
//!
//! A request that holds an exchange travels under a token in place of its id, so that its
//! completion ends exactly its own hold.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::abi::GPURDMA_WC_SUCCESS;
use super::{Buffer, Completion, Nic};
use crate::device::{Access, Hold, Span};
use crate::error::Result;
use crate::sync::wait::{Deadline, uncancelled};

pub type Holds = SmallVec<[Hold; 1]>;

struct WatchedRegion {
    span: Span,
    /// It was registered by its address, and needs watching only while a tensor lies over it.
    is_plain: bool,
}

/// A domain's watched regions, by local key.
#[derive(Default)]
pub struct Watchlist {
    any: AtomicBool,
    spans: RwLock<FxHashMap<u32, WatchedRegion>>,
}

impl Watchlist {
    pub fn insert(&self, key: u32, span: Span, is_plain: bool) {
        let mut spans = self.spans.write();
        spans.insert(key, WatchedRegion { span, is_plain });
        self.any.store(true, Ordering::Relaxed);
    }

    pub fn remove(&self, key: u32) {
        let mut spans = self.spans.write();
        let _span = spans.remove(&key);
        self.any.store(!spans.is_empty(), Ordering::Relaxed);
    }

    /// Gives a plain region its fast path back if no tensor lies over it any more.
    fn review(&self, key: u32) {
        // The look comes under the lock, so that a new import's insertion cannot be undone.
        let mut spans = self.spans.write();
        let others = spans.get(&key).map(|region| region.span.aliases()).unwrap_or_default();
        let is_needed = others.iter().any(|other| other.storage.is_shared());
        let removed = if is_needed { None } else { spans.remove(&key) };
        self.any.store(!spans.is_empty(), Ordering::Relaxed);
        // Freeing imported memory calls its owner back.
        drop((spans, others, removed));
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        !self.any.load(Ordering::Relaxed)
    }

    /// Readies the buffers for `access` by a card. One that leaves its region is the card's to refuse.
    pub fn begin(&self, buffers: &[Buffer], access: Access, nic: &Nic) -> Result<Holds> {
        if self.is_empty() {
            Ok(Holds::new())
        } else {
            uncancelled(|| self.begin_watched(buffers, access, nic))
        }
    }

    fn begin_watched(&self, buffers: &[Buffer], access: Access, nic: &Nic) -> Result<Holds> {
        let mut holds = Holds::new();
        for buffer in buffers {
            let part = self.spans.read().get(&buffer.key).and_then(|WatchedRegion { span, is_plain }| {
                let start = (buffer.address as usize).checked_sub(span.address())?;
                let end = start.checked_add(buffer.length as usize).filter(|&end| end <= span.len())?;
                Some((span.part(start..end), *is_plain))
            });
            let Some((part, is_plain)) = part else { continue };
            if is_plain && part.shared_aliases().is_empty() {
                self.review(buffer.key);
                continue;
            }
            // First, so that no move can start between the check of the gate and the hold.
            holds.extend(part.storage.is_gated().then(|| part.storage.hold(access)));
            part.begin_on_host(access, &Deadline::after(nic.timeout()))?;
        }
        Ok(holds)
    }
}

struct WatchedRequest {
    id: u64,
    /// It was signaled only for our sake.
    is_silent: bool,
    _holds: Holds,
}

/// A device's requests that travel under tokens.
pub struct Ledger {
    /// Random, so that no caller's id is mistaken for a token.
    first_token: u64,
    issued: AtomicU64,
    /// With the address of their [`Account`].
    entries: Mutex<FxHashMap<u64, (usize, WatchedRequest)>>,
}

impl Ledger {
    pub fn new() -> Self {
        Self {
            first_token: RandomState::new().hash_one(0),
            issued: AtomicU64::new(0),
            entries: Mutex::default(),
        }
    }

    #[inline(always)]
    pub fn is_in_use(&self) -> bool {
        self.issued.load(Ordering::Relaxed) != 0
    }

    /// Puts the ids back, and moves the completions that the caller expects to the front. Counts those.
    pub fn settle(&self, completions: &mut [Completion]) -> usize {
        let mut kept = 0;
        for index in 0..completions.len() {
            let mut completion = completions[index];
            if completion.id.wrapping_sub(self.first_token) < self.issued.load(Ordering::Relaxed) {
                match self.entries.lock().remove(&completion.id) {
                    Some((_, entry)) if !entry.is_silent || completion.status != GPURDMA_WC_SUCCESS => {
                        completion.id = entry.id
                    }
                    _ => continue,
                }
            }
            completions[kept] = completion;
            kept += 1;
        }
        kept
    }
}

/// A queue's part of the ledger. Dropping it ends the queue's holds.
#[expect(clippy::redundant_allocation, reason = "the box's address is the queue's identity")]
pub struct Account(Box<Arc<Nic>>);

impl Account {
    pub fn new(nic: &Arc<Nic>) -> Self {
        Self(Box::new(Arc::clone(nic)))
    }

    fn identity(&self) -> usize {
        std::ptr::from_ref(&*self.0) as usize
    }

    /// The token for a request.
    pub fn enter(&self, id: u64, is_silent: bool, holds: Holds) -> u64 {
        let ledger = &self.0.ledger;
        let token = ledger.first_token.wrapping_add(ledger.issued.fetch_add(1, Ordering::Relaxed));
        ledger
            .entries
            .lock()
            .insert(token, (self.identity(), WatchedRequest { id, is_silent, _holds: holds }));
        token
    }

    /// For requests that were not posted after all.
    pub fn withdraw(&self, ids: impl Iterator<Item = u64>) {
        if self.0.ledger.is_in_use() {
            let mut entries = self.0.ledger.entries.lock();
            ids.for_each(|id| drop(entries.remove(&id)));
        }
    }

    pub fn clear(&self) {
        self.0.ledger.entries.lock().retain(|_, (account, _)| *account != self.identity());
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.clear();
    }
}
