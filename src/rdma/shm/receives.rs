//! Posted receives: a queue pair's own, or those of a shared receive queue.

use std::collections::VecDeque;
use std::sync::Arc;

use smallvec::SmallVec;

use super::hub::Hub;
use crate::device::heap;
use crate::error::Result;
use crate::rdma::abi::GPURDMA_EVENT_SRQ_LIMIT;
use crate::rdma::provider::{self, Object, queue_full};
use crate::rdma::{Buffer, ReceiveRequest};
use crate::sync::spin_lock::SpinLock;

pub type Buffers = SmallVec<[Buffer; 1]>;

#[inline(always)]
pub fn keep(buffers: &[Buffer]) -> Buffers {
    if let [only] = buffers { Buffers::from_buf([*only]) } else { Buffers::from_slice(buffers) }
}

pub struct Receive {
    pub id: u64,
    pub buffers: Buffers,
}

pub struct Receives {
    pub posted: VecDeque<Receive>,
    /// A receive has its place until its completion is polled.
    pub occupied: u32,
    depth: u32,
}

impl Receives {
    pub fn new(depth: u32) -> Self {
        Self { posted: VecDeque::new(), occupied: 0, depth }
    }

    #[inline(never)]
    fn make_room(&mut self) -> Result<()> {
        let count = self.posted.len() + 1;
        heap::check().and_then(|()| heap::reserve_queue(&mut self.posted, count))
    }

    /// # Safety
    /// The requests' lists are valid.
    #[inline(always)]
    pub unsafe fn post(&mut self, requests: &[ReceiveRequest], posted: &mut usize) -> Result<()> {
        for request in requests {
            if self.occupied == self.depth {
                return Err(queue_full("receive", self.depth));
            }
            if self.posted.len() == self.posted.capacity() || request.buffer_count > 1 {
                self.make_room()?;
            }
            // SAFETY: the caller's requests point at valid lists.
            self.posted.push_back(Receive { id: request.id, buffers: keep(unsafe { request.list() }) });
            self.occupied += 1;
            *posted += 1;
        }
        Ok(())
    }
}

pub struct SharedReceives {
    /// And the limit, or 0.
    queue: SpinLock<(Receives, u32)>,
    tag: u64,
}

impl SharedReceives {
    pub fn take(&self, hub: &Hub) -> Option<Receive> {
        let (receives, limit) = &mut *self.queue.lock();
        let receive = receives.posted.pop_front()?;
        if receives.posted.len() < *limit as usize {
            *limit = 0;
            hub.raise(GPURDMA_EVENT_SRQ_LIMIT, 0, self.tag);
        }
        Some(receive)
    }

    pub fn vacate(&self, places: u32) {
        self.queue.lock().0.occupied -= places;
    }
}

pub struct Srq(pub Arc<SharedReceives>);

impl Srq {
    pub fn new(depth: u32, tag: u64) -> Self {
        Self(Arc::new(SharedReceives { queue: SpinLock::new((Receives::new(depth), 0)), tag }))
    }
}

impl Object for Srq {}

impl provider::Srq for Srq {
    fn number(&self) -> u32 {
        0
    }

    fn set_limit(&self, limit: u32) -> Result<()> {
        self.0.queue.lock().1 = limit;
        Ok(())
    }

    unsafe fn post(&self, requests: &[ReceiveRequest], posted: &mut usize) -> Result<()> {
        // SAFETY: the caller's requests point at valid lists.
        unsafe { self.0.queue.lock().0.post(requests, posted) }
    }
}
