//! Completion queues. A completion stays in its queue pair until it is polled, so none can overflow.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::bell::Alarm;
use super::engine::Pair;
use crate::error::Result;
use crate::rdma::latch::Latch;
use crate::rdma::provider::{self, Object};
use crate::rdma::{Completion, Kind};

pub struct Member {
    pub pair: Arc<Pair>,
    /// Which of its completions come here.
    pub sends: bool,
    pub receives: bool,
}

impl Member {
    #[inline(always)]
    fn poll(&self, out: &mut [Completion]) -> usize {
        let engine = &mut *self.pair.lock_politely();
        engine.context.activity.polled = true;
        engine.advance(if self.receives { out.len() } else { usize::MAX });
        let (number, mut count) = (engine.context.number, 0);
        if self.sends {
            count += engine.requester.harvest(number, out);
        }
        if self.receives {
            count += engine.responder.inbox.harvest(number, &mut out[count..]);
        }
        count
    }
}

#[derive(Default)]
pub struct Members {
    list: Vec<Member>,
    /// Where the next poll starts, so that a busy queue pair cannot starve the others.
    next: usize,
}

impl Members {
    pub fn add(&mut self, member: Member) {
        self.list.push(member);
    }

    pub fn remove(&mut self, pair: &Arc<Pair>) {
        self.list.retain(|member| !Arc::ptr_eq(&member.pair, pair));
    }
}

pub struct Cq {
    pub kind: Kind,
    pub members: Arc<Latch<Members>>,
    pub alarm: Arc<Alarm>,
}

impl Object for Cq {}

impl provider::Cq for Cq {
    fn kind(&self) -> Kind {
        self.kind
    }

    fn resize(&self, _depth: u32) -> Result<()> {
        Ok(())
    }

    fn poll(&self, out: &mut [Completion]) -> Result<usize> {
        let (Members { list, next }, mut count) = (&mut *self.members.lock_politely(), 0);
        for _ in 0..list.len() {
            *next = if *next + 1 < list.len() { *next + 1 } else { 0 };
            count += list[*next].poll(&mut out[count..]);
            if count == out.len() {
                break;
            }
        }
        Ok(count)
    }

    fn fd(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.alarm.bell()?.fd())
    }

    fn arm(&self, solicited_only: bool) -> Result<()> {
        self.alarm.arm(solicited_only)?;
        for member in &self.members.lock().list {
            let mut engine = member.pair.lock();
            engine.raise_wake_flags();
            if engine.requester.is_copying() {
                engine.context.hub.summon(engine.context.number);
            }
        }
        Ok(())
    }
}
