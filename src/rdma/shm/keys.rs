//! A device's regions and windows by key, and the loans of them that peers hold.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::channel::Channel;
use super::link::{Link, LoanTerms};
use super::loans::RegionLoan;
use crate::device::cpu;
use crate::device::cuda::Gpu;
use crate::error::{Result, ensure};
use crate::os::pages::overlap;
use crate::os::reserve;
use crate::rdma::abi::*;
use crate::sync::wait::Deadline;

pub const MAX_KEYS: u32 = 1 << 24;
/// Set in the keys of regions that can be lent, so that requesters do not ask for the others.
pub const LENDABLE: u32 = 1 << 31;

/// What a key opens.
#[derive(Clone, Copy, Default)]
pub struct KeyedRange {
    pub key: u32,
    pub access: u32,
    pub address: u64,
    pub length: u64,
    pub gpu: Option<&'static Gpu>,
}

impl KeyedRange {
    #[inline(always)]
    pub fn allows(&self, address: u64, length: u64, rights: u32) -> bool {
        self.access & rights == rights
            && length <= self.length
            && address.wrapping_sub(self.address) <= self.length - length
    }
}

struct RegionRecord {
    extent: KeyedRange,
    domain: u64,
    terms: Option<Box<LoanTerms>>,
    loans: Vec<RegionLoan>,
}

pub struct WindowRecord {
    pub domain: u64,
    pub window_type: u32,
    /// Of its latest binding.
    pub key: AtomicU32,
    /// A bind that was posted earlier may still be waiting.
    pub is_destroyed: AtomicBool,
    /// How many [`WindowUse`]s it has.
    pub uses: AtomicU32,
}

/// A copy through a window, by any queue pair. Unbinding waits for it.
pub struct WindowUse(Arc<WindowRecord>);

impl Drop for WindowUse {
    fn drop(&mut self) {
        self.0.uses.fetch_sub(1, Ordering::Release);
    }
}

/// A window over part of a region.
#[derive(Clone)]
pub struct BoundWindow {
    pub window: Arc<WindowRecord>,
    pub region_key: u32,
    pub extent: KeyedRange,
    /// The only queue pair through which a window of type 2 can be used.
    pub qp_number: u32,
}

#[derive(Default)]
pub struct KeyTable {
    issued: u32,
    regions: FxHashMap<u32, RegionRecord>,
    bindings: FxHashMap<u32, BoundWindow>,
}

impl KeyTable {
    pub fn starting_at(issued: u32) -> Self {
        Self { issued, ..Self::default() }
    }

    /// A key comes again only after 2^31 others, and a slip of one does not give its neighbour's.
    pub fn fresh(&mut self, lendable: bool) -> u32 {
        loop {
            self.issued = self.issued.wrapping_add(1);
            let key = self.issued.wrapping_mul(0x9e37_79b1) & !LENDABLE | if lendable { LENDABLE } else { 0 };
            if key & !LENDABLE != 0 && !self.regions.contains_key(&key) && !self.bindings.contains_key(&key) {
                return key;
            }
        }
    }

    pub fn register(&mut self, domain: u64, extent: KeyedRange, terms: Option<LoanTerms>) -> Result<u32> {
        ensure!(self.regions.len() < MAX_KEYS as usize, Limit, "the device has its {MAX_KEYS} regions");
        ensure!(
            reserve::without(|| self.regions.try_reserve(1)).is_ok(),
            OutOfMemory,
            "the heap has no room for more regions"
        );
        let key = self.fresh(terms.is_some());
        let record = RegionRecord {
            extent: KeyedRange { key, ..extent },
            domain,
            terms: terms.map(Box::new),
            loans: Vec::new(),
        };
        self.regions.insert(key, record);
        Ok(key)
    }

    pub fn deregister(&mut self, key: u32) -> Vec<RegionLoan> {
        self.regions.remove(&key).map_or_else(Vec::new, |record| record.loans)
    }

    pub fn region(&self, domain: u64, key: u32) -> Option<KeyedRange> {
        self.regions.get(&key).filter(|record| record.domain == domain).map(|record| record.extent)
    }

    pub fn window(&self, domain: u64, key: u32, qp_number: u32) -> Option<(KeyedRange, WindowUse)> {
        let binding = self.bindings.get(&key)?;
        let usable = binding.window.window_type == 1 || binding.qp_number == qp_number;
        let region = self.region(domain, binding.region_key).filter(|_| usable)?;
        binding.window.uses.fetch_add(1, Ordering::Relaxed);
        Some((KeyedRange { gpu: region.gpu, ..binding.extent }, WindowUse(Arc::clone(&binding.window))))
    }

    /// Returns whether the rules allow it.
    pub fn bind(&mut self, domain: u64, binding: &BoundWindow) -> bool {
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

    pub fn unbind(&mut self, window: &WindowRecord) {
        self.bindings.remove(&window.key.swap(0, Ordering::Relaxed));
        // A use is one piece of a message, which a thread of this process copies under a limit of its own.
        let _ = Deadline::after(Duration::MAX).poll(|| Ok(window.uses.load(Ordering::Acquire) == 0));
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
    ) -> Option<LoanTerms> {
        let record = self.regions.get_mut(&key).filter(|record| record.domain == domain)?;
        let terms = **record.terms.as_ref()?;
        let start = terms.address as usize;
        let host_bytes = (terms.path == GPURDMA_PATH_SHARED).then_some(start..start + terms.length as usize);
        if !host_bytes.as_ref().is_none_or(cpu::is_shared) {
            return None;
        }
        record.loans.retain(|loan| loan.is_in_use() || !(loan.channel.is_closed() || loan.link.is_dead()));
        if let Some(loan) = record.loans.iter().find(|loan| loan.channel.is(channel)) {
            return Some(LoanTerms { slot: loan.slot as u64, ..terms });
        }
        let slot = channel.loans.iter().position(|slot| slot.load(Ordering::Relaxed) == 0)?;
        channel.loans[slot].store(key, Ordering::SeqCst);
        record.loans.push(RegionLoan {
            key,
            host_bytes,
            channel: channel.clone(),
            link: Arc::clone(link),
            borrower,
            slot,
        });
        Some(LoanTerms { slot: slot as u64, ..terms })
    }

    /// The loan that the channel's requester says it is touching, if it has that.
    pub fn loan_in_use(&self, channel: &Channel) -> Option<RegionLoan> {
        self.regions.get(&channel.key_in_use()?)?.loans.iter().find(|loan| loan.channel.is(channel)).cloned()
    }

    pub fn loans_on(&self, pages: &Range<usize>) -> Vec<RegionLoan> {
        let loans = self.regions.values().flat_map(|record| &record.loans);
        loans
            .filter(|loan| loan.host_bytes.as_ref().is_some_and(|bytes| overlap(bytes, pages)))
            .cloned()
            .collect()
    }

    pub fn forget_loans_within(&mut self, pages: &Range<usize>) {
        let is_within = |bytes: &Range<usize>| pages.start <= bytes.start && bytes.end <= pages.end;
        for record in self.regions.values_mut() {
            record.loans.retain(|loan| !loan.host_bytes.as_ref().is_some_and(is_within));
        }
    }
}
