//! Collectives on NCCL, under our deadlines and our control channel.

mod communicator;
mod library;
mod stragglers;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

pub use communicator::Communicator;

use super::collective::Collective;
use super::control::{Control, Need};
use super::transfers::Outcome;
use crate::device::{Device, Fence};
use crate::error::Result;
use crate::wait::Deadline;

/// Why NCCL cannot be used, if it cannot.
pub fn probe() -> Result<()> {
    library::Library::get().map(drop)
}

struct Pending {
    need: Need,
    fence: Fence,
    outcome: Outcome,
    /// Runs from when it is the oldest.
    deadline: Option<Deadline>,
    noticed_trouble: Option<Instant>,
}

pub struct Nccl {
    control: Arc<Control>,
    collectives: Arc<Communicator>,
    /// For the relay wire, whose order is independent of the collectives'.
    pub transfers: Option<Arc<Communicator>>,
    pending: Mutex<VecDeque<Pending>>,
}

impl Nccl {
    /// All ranks call it together.
    pub fn connect(control: &Arc<Control>, device: &'static Device, with_transfers: bool) -> Result<Self> {
        let collectives = Communicator::connect(control, device)?;
        let transfers = with_transfers.then(|| Communicator::connect(control, device)).transpose()?;
        Ok(Self { control: Arc::clone(control), collectives, transfers, pending: Mutex::default() })
    }

    /// Enqueues a collective after `start`. [`Nccl::watch`] sets its outcome.
    pub fn run(&self, collective: &Collective, call: u64, start: &Fence, outcome: Outcome) -> Result<Fence> {
        let need = Need::Collective { call, peer: None };
        self.collectives.stream.wait_for(start)?;
        let fence = self.collectives.run(collective, need)?;
        let pending = Pending { need, fence: fence.clone(), outcome, deadline: None, noticed_trouble: None };
        self.pending.lock().push_back(pending);
        Ok(fence)
    }

    /// Notes which collectives have ended, aborts those that never will, and says whether any are left.
    pub fn watch(&self) -> bool {
        let mut pending = self.pending.lock();
        while let Some(oldest) = pending.front_mut() {
            match self.has_ended(oldest) {
                Ok(false) => return true,
                Ok(true) => drop(pending.pop_front().map(|ended| ended.outcome.set(Ok(())))),
                Err(failure) => {
                    self.abort();
                    pending.drain(..).for_each(|broken| drop(broken.outcome.set(Err(failure.clone()))));
                }
            }
        }
        false
    }

    fn has_ended(&self, pending: &mut Pending) -> Result<bool> {
        let (control, need) = (&self.control, pending.need);
        if self.collectives.has_passed(&pending.fence).map_err(|cause| control.fail_engine(need, cause))? {
            return Ok(true);
        }
        control.check_pending(need, &mut pending.noticed_trouble)?;
        let deadline = pending.deadline.get_or_insert_with(|| Deadline::after(control.timeout));
        if deadline.remaining().is_zero() { Err(control.give_up(need, deadline)) } else { Ok(false) }
    }

    pub fn is_idle(&self) -> bool {
        self.pending.try_lock().is_some_and(|pending| pending.is_empty())
    }

    /// Waits for `outcome`, or with `None` for all collectives. Each has a deadline of its own.
    pub fn wait(&self, outcome: Option<&Outcome>, deadline: &Deadline) {
        let has_ended = || Ok(!self.watch() || outcome.is_some_and(|outcome| outcome.get().is_some()));
        let _ = deadline.poll(has_ended);
    }

    pub fn abort(&self) {
        self.collectives.abort();
        self.transfers.iter().for_each(|transfers| transfers.abort());
    }
}
