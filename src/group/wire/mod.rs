//! Wires: what each engine contributes. A wire moves frames and fills slots, in order for each peer.
//!
//! Collectives, tagged messages and windows are written once on top, so they behave alike everywhere.

mod frame;
mod mpi;
mod queue_pairs;
mod relay;
mod slots;

use std::any::Any;
use std::collections::VecDeque;

pub use frame::{Frame, Header, Kind};
pub use mpi::{Messenger, MpiWire};
pub use queue_pairs::QueuePairWire;
pub use relay::RelayWire;
pub use slots::{DEPTH, Geometry, Ring, Slot, Slots};

use super::buffer::Bytes;
use crate::device::Span;
use crate::error::{Error, Result};

/// Frames that have come, each after its sender.
pub type Arrivals = VecDeque<(usize, Frame)>;

/// Memory that peers can map while this lives.
pub struct Exposure {
    /// What they need for that. It fits a frame.
    pub descriptor: Vec<u8>,
    _registration: Box<dyn Any + Send>,
}

/// A peer's memory, at an address of ours while this lives.
pub struct Mapped {
    pub bytes: Bytes,
    _mapping: Box<dyn Any + Send>,
}

pub trait Wire: Send {
    /// Sends `frame`, after putting `cargo` into that slot of the peer's. Never waits for the peer,
    /// and is done with the cargo's bytes when it returns.
    fn send(&mut self, peer: usize, frame: &Frame, cargo: Option<(Bytes, Slot)>) -> Result<()>;

    fn poll(&mut self, arrivals: &mut Arrivals) -> Result<()>;

    /// Whether something for `peer`, or for anyone, would stall if we stopped polling.
    fn is_busy(&self, peer: Option<usize>) -> bool;

    /// Whether all that was sent to `peer` would arrive if the wire were dropped now.
    fn is_flushed(&mut self, peer: usize) -> Result<bool> {
        Ok(!self.is_busy(Some(peer)))
    }

    /// Why nothing more will come from `peer`.
    fn fault(&self, _peer: usize) -> Option<&Error> {
        None
    }

    /// Lets all peers map `span`, if they can.
    fn expose(&self, _span: &Span) -> Option<Exposure> {
        None
    }

    fn map(&self, _peer: usize, _descriptor: &[u8], _on_gpu: bool) -> Result<Option<Mapped>> {
        Ok(None)
    }
}

/// The wire of a group of one, and of a closed group.
pub struct NoWire;

impl Wire for NoWire {
    fn send(&mut self, _: usize, _: &Frame, _: Option<(Bytes, Slot)>) -> Result<()> {
        Ok(())
    }

    fn poll(&mut self, _: &mut Arrivals) -> Result<()> {
        Ok(())
    }

    fn is_busy(&self, _: Option<usize>) -> bool {
        false
    }
}
