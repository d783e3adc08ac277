//! A device's regions and windows by key, and the loans of them that peers hold.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::channel::Channel;
use super::link::{Link, Message, RECALL, Terms};
use crate::device::cuda::Gpu;
use crate::error::{Result, ensure};
use crate::rdma::abi::*;
use crate::wait::Deadline;

pub const MOST_KEYS: u32 = 1 << 24;
/// Set in the keys of regions that can be lent, so that requesters do not ask for the others.
pub const LENDABLE: u32 = 1 << 31;

/// What a key opens.
#[derive(Clone, Copy, Default)]
pub struct Extent {
    pub key: u32,
    pub access: u32,
    pub address: u64,
    pub length: u64,
    pub gpu: Option<&'static Gpu>,
}

impl Extent {
    #[inline(always)]
    pub fn allows(&self, address: u64, length: u64, rights: u32) -> bool {
        self.access & rights == rights
            && length <= self.length
            && address.wrapping_sub(self.address) <= self.length - length
    }
}

/// A region that a requester may have mapped.
pub struct Loan {
    channel: Channel,
    link: Arc<Link>,
    borrower: u32,
    slot: usize,
}

impl Loan {
    /// Longer than any one copy takes, unless the borrower is stopped.
    const PATIENCE: Duration = Duration::from_secs(10);

    fn is_in_use(&self, key: u32) -> bool {
        self.channel.is_using(key) && !self.link.is_dead()
    }

    /// Returns once no borrower touches the region.
    pub fn recall_all(loans: &[Self], key: u32) -> Result<()> {
        for loan in loans {
            loan.channel.loans[loan.slot].store(0, Ordering::SeqCst);
            loan.link.send(Message::new(RECALL, loan.borrower, key), None);
        }
        let deadline = Deadline::after(Self::PATIENCE);
        let returned = deadline.poll(|| Ok(!loans.iter().any(|loan| loan.is_in_use(key))))?;
        if returned {
            Ok(())
        } else {
            Err(deadline.missed("a peer to finish its copy to or from the region; it may be stopped"))
        }
    }
}

struct RegionRecord {
    extent: Extent,
    domain: u64,
    terms: Option<Box<Terms>>,
    loans: Vec<Loan>,
}

pub struct Window {
    pub domain: u64,
    pub window_type: u32,
    /// Of its latest binding.
    pub key: AtomicU32,
    /// A bind that was posted earlier may still be waiting.
    pub is_destroyed: AtomicBool,
}

/// A window over part of a region.
#[derive(Clone)]
pub struct Binding {
    pub window: Arc<Window>,
    pub region_key: u32,
    pub extent: Extent,
    /// The only queue pair through which a window of type 2 can be used.
    pub qp_number: u32,
}

#[derive(Default)]
pub struct Keys {
    issued: u32,
    regions: FxHashMap<u32, RegionRecord>,
    bindings: FxHashMap<u32, Binding>,
}

impl Keys {
    pub fn starting_at(issued: u32) -> Self {
        Self { issued, ..Self::default() }
    }

    /// A key comes again only after 2^31 others, and a slip of one does not give its neighbour's.
    pub fn fresh(&mut self, lendable: bool) -> u32 {
        loop {
            self.issued = self.issued.wrapping_add(1);
            let key = self.issued.wrapping_mul(0x9e37_79b1) & !LENDABLE | if lendable { LENDABLE } else { 0 };
            if key != 0 && !self.regions.contains_key(&key) && !self.bindings.contains_key(&key) {
                return key;
            }
        }
    }

    pub fn register(&mut self, domain: u64, extent: Extent, terms: Option<Terms>) -> Result<u32> {
        ensure!(self.regions.len() < MOST_KEYS as usize, Limit, "the device has its {MOST_KEYS} regions");
        let key = self.fresh(terms.is_some());
        let record = RegionRecord {
            extent: Extent { key, ..extent },
            domain,
            terms: terms.map(Box::new),
            loans: Vec::new(),
        };
        self.regions.insert(key, record);
        Ok(key)
    }

    pub fn deregister(&mut self, key: u32) -> Vec<Loan> {
        self.regions.remove(&key).map_or_else(Vec::new, |record| record.loans)
    }

    pub fn region(&self, domain: u64, key: u32) -> Option<Extent> {
        self.regions.get(&key).filter(|record| record.domain == domain).map(|record| record.extent)
    }

    pub fn window(&self, domain: u64, key: u32, qp_number: u32) -> Option<Extent> {
        let binding = self.bindings.get(&key)?;
        let usable = binding.window.window_type == 1 || binding.qp_number == qp_number;
        self.region(domain, binding.region_key)
            .filter(|_| usable)
            .map(|region| Extent { gpu: region.gpu, ..binding.extent })
    }

    /// Returns whether the rules allow it.
    pub fn bind(&mut self, domain: u64, binding: &Binding) -> bool {
        let (window, extent) = (&binding.window, &binding.extent);
        let writes = extent.access & (GPURDMA_ACCESS_REMOTE_WRITE | GPURDMA_ACCESS_REMOTE_ATOMIC) != 0;
        let rights = GPURDMA_ACCESS_WINDOW_BIND | if writes { GPURDMA_ACCESS_LOCAL_WRITE } else { 0 };
        let region = self.region(domain, binding.region_key);
        let fits = extent.length == 0
            || region.is_some_and(|region| region.allows(extent.address, extent.length, rights));
        let is_free =
            window.window_type == 1 || !self.bindings.contains_key(&window.key.load(Ordering::Relaxed));
        let allowed =
            fits && is_free && window.domain == domain && !window.is_destroyed.load(Ordering::Relaxed);
        if allowed {
            self.unbind(window);
            window.key.store(extent.key, Ordering::Relaxed);
            self.bindings.insert(extent.key, binding.clone());
        }
        allowed
    }

    pub fn unbind(&mut self, window: &Window) {
        self.bindings.remove(&window.key.swap(0, Ordering::Relaxed));
    }

    /// Returns whether `key` was that of a bound window of type 2.
    pub fn invalidate(&mut self, domain: u64, key: u32) -> bool {
        let window = self.bindings.get(&key).map(|binding| Arc::clone(&binding.window));
        window
            .filter(|window| window.window_type == 2 && window.domain == domain)
            .map(|window| self.unbind(&window))
            .is_some()
    }

    pub fn lend(
        &mut self,
        domain: u64,
        key: u32,
        channel: &Channel,
        link: &Arc<Link>,
        borrower: u32,
    ) -> Option<Terms> {
        let record = self.regions.get_mut(&key).filter(|record| record.domain == domain)?;
        let terms = **record.terms.as_ref()?;
        record.loans.retain(|loan| loan.is_in_use(key) || !(loan.channel.is_closed() || loan.link.is_dead()));
        if let Some(loan) = record.loans.iter().find(|loan| std::ptr::eq(&*loan.channel, &**channel)) {
            return Some(Terms { slot: loan.slot as u64, ..terms });
        }
        let slot = channel.loans.iter().position(|slot| slot.load(Ordering::Relaxed) == 0)?;
        channel.loans[slot].store(key, Ordering::SeqCst);
        record.loans.push(Loan { channel: channel.clone(), link: Arc::clone(link), borrower, slot });
        Some(Terms { slot: slot as u64, ..terms })
    }
}
