//! Frames between ranks that share no memory. A transport delivers them once each, in order for each peer.

mod endpoint;
mod hub;
mod mpi;
mod one_sided;

use std::collections::VecDeque;
use std::sync::Arc;

pub use endpoint::{Connections, EndpointTransport};
pub use hub::HubTransport;
pub use mpi::{Messenger, MpiTransport};
pub use one_sided::{Exposure, OneSided, RemoteAccess};

use super::frame::OwnedFrame;
use crate::error::{Error, Result};
use crate::transfer::Endpoint;

/// Of a frame.
pub const MAX_PAYLOAD: usize = 64 << 10;

/// Frames that have come, each after its sender.
pub type Packets = VecDeque<(usize, OwnedFrame)>;

pub trait FrameTransport: Send {
    /// It never waits for the peer.
    fn send(&mut self, peer: usize, packet: OwnedFrame) -> Result<()>;

    fn poll(&mut self, arrived: &mut Packets) -> Result<()>;

    /// Whether something for `peer`, or for anyone, has yet to arrive and depends on our polling.
    fn is_busy(&self, peer: Option<usize>) -> bool;

    /// Whether all that was sent to `peer` would arrive if the transport were dropped now. It may wait briefly.
    fn flush(&mut self, peer: usize) -> bool {
        !self.is_busy(Some(peer))
    }

    /// The endpoint on which a rank can sleep until a frame comes.
    fn endpoint(&self) -> Option<&Arc<Endpoint>> {
        None
    }

    /// Why nothing more will come from `peer`.
    fn fault(&self, _peer: usize) -> Option<&Error> {
        None
    }
}
