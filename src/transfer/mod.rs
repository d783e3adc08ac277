//! One-sided reads and writes of lists of pieces, between processes that come and go.
//!
//! Two endpoints talk over a [`control`] socket, which opens and revokes publications and tells of a peer's
//! death. Data and notifications go through [`shm`] on one host, and over the [`network`] between hosts.
//!
//! All state is in one [`engine`] behind one lock. A caller that waits does the engine's work, and a thread
//! takes over when nobody does. A post that finds the lock taken leaves its job in a queue. The types in
//! [`endpoint`] and [`memory`] are handles to that state.

mod address;
mod config;
mod counters;
mod frame;
mod pieces;
mod poller;
mod signal;

mod control;
mod copy;
mod network;
mod shm;

mod publications;

mod peer;

mod engine;

mod endpoint;
mod memory;

#[cfg(any(test, fuzzing))]
pub mod fuzz;
#[cfg(test)]
mod tests;

pub use address::EndpointAddress;
pub use config::{Config, Transport};
pub use control::interfaces;
pub use counters::TransferCounters;
pub use endpoint::{Endpoint, Peer, Remote};
pub use memory::{Memory, Publication, Transfer, TransferRequest};
pub use peer::{Notification, Path, PeerEvent};
pub use pieces::{Direction, Piece, PieceList, Pieces};
pub use publications::Rights;

/// Of one endpoint.
pub const MAX_PEERS: usize = 4096;
/// Of one list, before they merge.
pub const MAX_PIECES: usize = 1 << 22;
pub const MAX_NAME_BYTES: usize = 63;
pub const MAX_NOTIFICATION_BYTES: usize = 4096;
/// Those for one peer that it has not taken.
pub const MAX_PENDING_NOTIFICATIONS: u64 = 4096;
/// Unfinished transfers with one peer.
pub const MAX_TRANSFERS: u64 = 1 << 16;
/// Of one endpoint, and also how many of a peer's can be open.
pub const MAX_PUBLICATIONS: usize = 1 << 16;

/// Bytes that cannot go straight to their place pass through this many slots for each peer and direction.
const SLOTS: usize = 8;
const SLOT_BYTES: usize = 256 << 10;
