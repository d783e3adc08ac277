//! Cards for the fuzzer, which decides when their work ends and what they receive.

use std::net::Ipv4Addr;
use std::sync::Arc;

use parking_lot::Mutex;

use super::card::*;
use super::{Network, OpenCard};
use crate::device::Span;
use crate::error::{Result, ensure, error};
use crate::transfer::Piece;
use crate::transfer::control::CardInfo;
use crate::transfer::poller::Urgency;

/// The unfinished work of all cards: its id, and for a receive its buffer.
type Posted = Vec<(u64, Option<Piece>)>;

#[derive(Default)]
pub struct Puppeteer(Arc<Mutex<Posted>>);

struct PuppetCard {
    posted: Arc<Mutex<Posted>>,
    connected: Vec<LaneId>,
    is_libfabric: bool,
}

impl Puppeteer {
    /// Two cards for verbs and one for libfabric, so that no real one is opened.
    pub fn network(&self) -> Network {
        let card = |(link, rank): (&str, u8)| OpenCard {
            inner: Box::new(PuppetCard {
                posted: Arc::clone(&self.0),
                connected: Vec::new(),
                is_libfabric: link == "tcp",
            }),
            info: CardInfo { name: "puppet".into(), link: link.into(), rank },
            counters: Default::default(),
        };
        let cards = [("RoCE", 0), ("RoCE", 1), ("tcp", 0)].map(card).into();
        let sets = [(None, 0..2), (Some(Ipv4Addr::LOCALHOST.into()), 2..3)].into_iter().collect();
        Network { cards, sets, ..Network::default() }
    }

    /// Ends the work that is `age` from the newest. It fails if there are no `bytes`, and a receive gets them.
    pub fn finish(&self, age: u8, bytes: &[u8]) -> Option<Completion> {
        let mut posted = self.0.lock();
        let index = posted.len().checked_sub(1 + usize::from(age))?;
        let (id, buffer) = posted.remove(index);
        if let Some(Piece { local, len, .. }) = buffer {
            // SAFETY: the buffer of a receive is the card's until that ends.
            let buffer = unsafe { std::slice::from_raw_parts_mut(local as *mut u8, len) };
            buffer[..bytes.len()].copy_from_slice(bytes);
        }
        let result = if bytes.is_empty() { Err(error!(Network, "the link failed")) } else { Ok(bytes.len()) };
        Some(Completion::new(id, result))
    }
}

impl CardRegistration for () {
    fn keys(&self) -> MemoryKeys {
        MemoryKeys::default()
    }

    fn close(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

impl Card for PuppetCard {
    fn open_lane(&mut self, _: LaneId) -> Result<Vec<u8>> {
        Ok(vec![1])
    }

    fn connect(&mut self, lane: LaneId, address: &[u8]) -> Result<()> {
        assert!(lane != 0 && !self.connected.contains(&lane));
        ensure!(!address.is_empty(), Format, "that is no lane's address");
        self.connected.push(lane);
        Ok(())
    }

    fn close_lane(&mut self, lane: LaneId) {
        self.connected.retain(|&other| other != lane);
        self.posted.lock().retain(|(id, _)| id >> 32 != u64::from(lane));
    }

    fn registers_per_lane(&self) -> bool {
        self.is_libfabric
    }

    fn is_tcp(&self) -> bool {
        self.is_libfabric
    }

    fn register(&mut self, _: LaneId, _: &Span, _: AccessScope) -> Result<Box<dyn CardRegistration>> {
        Ok(Box::new(()))
    }

    fn post(&mut self, work: &WorkRequest) -> Result<()> {
        let mut posted = self.posted.lock();
        assert!(self.connected.contains(&work.lane) && posted.iter().all(|(id, _)| *id != work.id()));
        posted.push((work.id(), (work.operation == NetworkOp::Receive).then(|| work.segments[0])));
        Ok(())
    }

    fn poll(&mut self, _: &mut Vec<Completion>) -> Result<()> {
        Ok(())
    }

    fn arm(&mut self) -> Urgency {
        Urgency::Never
    }
}
