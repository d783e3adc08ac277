//! What a network back end does. A lane is one reliable connection through one card.

use crate::device::Span;
use crate::error::Result;
use crate::transfer::control::RemoteKey;
use crate::transfer::poller::Urgency;
use crate::transfer::{Piece, Rights};

/// A lane has at most this many reads and writes under way, each of at most [`MAX_SEGMENTS`].
pub const MAX_SLICES: usize = 8;
pub const MAX_SEGMENTS: usize = 32;
/// It has at most this many sends under way, and as many receives.
pub const MAX_MESSAGES: usize = 20;

/// Unique within an endpoint, and never 0.
pub type LaneId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NetworkOp {
    /// It completes once its bytes are at the peer, as does a read once they are here.
    Write,
    Read,
    /// Unless it is `confirmed`, it may complete earlier on a lane that keeps its order.
    Send {
        confirmed: bool,
    },
    Receive,
}

pub struct WorkRequest<'a> {
    pub lane: LaneId,
    /// Unique among the lane's unfinished work.
    pub tag: u32,
    pub operation: NetworkOp,
    /// With addresses, not offsets. A send or a receive has one.
    pub segments: &'a [Piece],
    pub local_key: u64,
    pub remote_key: u64,
}

impl WorkRequest<'_> {
    pub fn id(&self) -> u64 {
        u64::from(self.lane) << 32 | u64::from(self.tag)
    }
}

pub struct Completion {
    pub lane: LaneId,
    pub tag: u32,
    /// The length of a receive. After a failure the lane is of no more use.
    pub result: Result<usize>,
}

impl Completion {
    pub fn new(id: u64, result: Result<usize>) -> Self {
        Self { lane: (id >> 32) as u32, tag: id as u32, result }
    }
}

/// Who may touch registered memory.
#[derive(Clone, Copy)]
pub enum AccessScope {
    /// This side's own work. It is true if that may write.
    Local(bool),
    Remote(Rights),
}

#[derive(Clone, Copy, Default)]
pub struct MemoryKeys {
    pub local: u64,
    pub remote: RemoteKey,
}

/// It keeps its memory alive, and is dropped before its card.
pub trait CardRegistration: Send {
    fn keys(&self) -> MemoryKeys;
    /// After a failure the memory may still be in use.
    fn close(self: Box<Self>) -> Result<()>;
}

pub trait Card: Send {
    /// The address of a new lane.
    fn open_lane(&mut self, lane: LaneId) -> Result<Vec<u8>>;
    fn connect(&mut self, lane: LaneId, address: &[u8]) -> Result<()>;
    /// Ends all access to memory through it. Completions for it may still come, and mean nothing.
    fn close_lane(&mut self, lane: LaneId);

    /// Whether a registration serves only the lane that it was made for.
    fn registers_per_lane(&self) -> bool {
        false
    }
    /// TCP takes a system call for every few segments, which costs more than copying small ones together.
    fn is_tcp(&self) -> bool {
        false
    }
    /// Gives `Unsupported` for memory that has to be staged.
    fn register(
        &mut self,
        lane: LaneId,
        span: &Span,
        usage: AccessScope,
    ) -> Result<Box<dyn CardRegistration>>;

    fn post(&mut self, work: &WorkRequest) -> Result<()>;
    /// Appends all completions that are ready.
    fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<()>;
    /// Reads its events, and fails the lanes of a port that has gone down.
    fn check_events(&mut self, _completions: &mut Vec<Completion>) {}
    /// Lets the next completion make one of its descriptors ready. One more poll follows before the sleep.
    fn arm(&mut self) -> Urgency;
}
