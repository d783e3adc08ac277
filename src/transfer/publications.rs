//! Registered memory, what of it is published, and who has it open.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::shm::Borrower;
use super::{Direction, MAX_PUBLICATIONS, Transport};
use crate::device::cpu::Anchor;
use crate::device::{Span, heap};
use crate::error::{Result, ensure};

/// What peers may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rights {
    pub read: bool,
    pub write: bool,
}

impl Rights {
    pub const ALL: Self = Self { read: true, write: true };

    pub(super) fn allow(self, direction: Direction) -> bool {
        if direction == Direction::Write { self.write } else { self.read }
    }
}

/// Registered memory. Its handle holds it, and so does each transfer and publication that still uses it.
pub struct Local {
    pub id: u64,
    pub span: Span,
    pub is_writable: bool,
    /// No card and no peer gets at it: its bytes pass through slots.
    pub is_staged: bool,
    pub is_closed: AtomicBool,
}

impl Local {
    pub fn check_open(&self) -> Result<()> {
        ensure!(!self.is_closed.load(Ordering::Relaxed), InvalidHandle, "the memory has been destroyed");
        Ok(())
    }
}

/// How a peer reaches a publication, which decides how that is ended.
pub enum AccessPath {
    Served,
    Mapped(Arc<Borrower>),
    CudaIpc(Arc<Borrower>),
    Keys(Transport),
}

pub struct Holder {
    pub peer: u64,
    pub remote: u64,
    pub loan: AccessPath,
    pub is_connected: bool,
}

impl Holder {
    /// Whether it is in the middle of a copy on mapped memory.
    pub fn is_copying(&self) -> bool {
        match &self.loan {
            AccessPath::Mapped(borrower) => borrower.is_copying(self.remote),
            AccessPath::CudaIpc(borrower) => borrower.has_launched(),
            AccessPath::Served | AccessPath::Keys(_) => false,
        }
    }
}

pub struct PublicationState {
    pub name: String,
    pub memory: Arc<Local>,
    /// A GPU's copy for a peer holds it too.
    pub span: Arc<Span>,
    pub rights: Rights,
    pub holders: Vec<Holder>,
    /// While peers map it.
    pub anchor: Option<Anchor>,
    pub is_revoked: bool,
    /// When a revocation stops waiting for the peers' answers.
    pub force_at: Option<Instant>,
}

#[derive(Default)]
pub struct Publications {
    /// One stays until its revocation is complete.
    pub by_id: FxHashMap<u64, PublicationState>,
    /// Those that have not been revoked.
    pub by_name: FxHashMap<String, u64>,
    room: heap::TableRoom,
}

impl Publications {
    pub fn add(&mut self, id: u64, name: &str, memory: Arc<Local>, span: Span, rights: Rights) -> Result<()> {
        ensure!(!self.by_name.contains_key(name), InvalidArgument, "{name:?} is published already");
        ensure!(
            self.by_id.len() < MAX_PUBLICATIONS,
            Limit,
            "an endpoint has at most {MAX_PUBLICATIONS} publications"
        );
        self.room.check(self.by_id.len())?;
        self.by_name.insert(name.into(), id);
        let (name, span, holders) = (name.into(), Arc::new(span), Vec::new());
        let published = PublicationState {
            name,
            memory,
            span,
            rights,
            holders,
            anchor: None,
            is_revoked: false,
            force_at: None,
        };
        self.by_id.insert(id, published);
        Ok(())
    }

    /// The peer has closed the publication, or the connection has ended.
    pub fn release(&mut self, id: u64, peer: u64, remote: u64) {
        let Some(PublicationState { holders, .. }) = self.by_id.get_mut(&id) else { return };
        holders.retain_mut(|holder| {
            holder.is_connected &= (holder.peer, holder.remote) != (peer, remote);
            holder.is_connected || holder.is_copying()
        });
    }
}
