//! A rank's connection to the others: what callers and the library's threads share.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::Thread;
use std::time::{Duration, Instant};

use super::buffer::BlockingCopier;
use super::channels::{Channels, NextFrame};
use super::collective::{Signature, abandon};
use super::control::{Control, Need};
use super::local::{Doorbell, MailboxLayout};
use super::nccl::Nccl;
use super::p2p::PointToPoint;
use crate::device::SpareKeeper;
use crate::error::{Result, catch_panic};
use crate::sync::spin_lock::{SpinGuard, SpinLock};
use crate::sync::wait::{self, Deadline};
use crate::transfer::Endpoint;

/// All that moves data. Whoever waits advances it, for everyone.
pub struct Plane {
    pub channels: Channels,
    pub p2p: PointToPoint,
    /// The collective under way, and the rank whose step it waits for.
    pub collective: Option<(Signature, Option<usize>)>,
    /// The latest that has ended, with the channels' events then.
    pub last_collective: Option<(u64, Signature)>,
    is_closed: bool,
}

impl Plane {
    /// Acts on frames until `look` finds something. What has come after that keeps its slot, so the caller's next
    /// receive can still take it from there.
    #[inline]
    fn advance<T>(&mut self, look: &mut impl FnMut(&mut Self) -> Result<Option<T>>) -> Result<Option<T>> {
        /// So that a busy peer cannot keep a wait from its deadline.
        const MAX_FRAMES: usize = 256;
        self.channels.poll()?;
        for _ in 0..MAX_FRAMES {
            match self.channels.next()? {
                NextFrame::Nothing => break,
                NextFrame::Sorted => {}
                NextFrame::PointToPoint(peer, arrival) => {
                    self.p2p.accept(&mut self.channels, peer, arrival)?
                }
            }
            if let found @ Some(_) = look(self)? {
                return Ok(found);
            }
        }
        self.p2p.pump(&mut self.channels)?;
        look(self)
    }

    fn advance_all(&mut self) -> Result<()> {
        self.advance(&mut |_| Ok(None::<()>)).map(drop)
    }

    #[inline]
    fn needs_thread(&self) -> bool {
        self.p2p.needs_thread() || self.channels.is_busy(None)
    }
}

/// How a look that found nothing left the plane.
#[derive(Default)]
struct Pulse {
    events: u64,
    /// Whether only a frame, or an access's end, can change anything.
    is_waiting: bool,
    /// Whether it has to be a neighbour's frame.
    is_local: bool,
    has_accesses: bool,
}

pub struct Mesh {
    pub control: Arc<Control>,
    pub copier: BlockingCopier,
    pub layout: MailboxLayout,
    pub nccl: Option<Nccl>,
    pub plane: SpinLock<Plane>,
    /// By rank: the nanoseconds that calls have waited for it.
    pub waited: Vec<AtomicU64>,
    /// Rounds of communication in collectives.
    pub steps: AtomicU64,
    /// This rank's, and by rank those of its neighbours.
    doorbells: (Option<Doorbell>, Vec<Option<Doorbell>>),
    /// Callers in a long wait, who do the progress thread's work.
    waiters: AtomicUsize,
    pub progress_thread: OnceLock<Thread>,
    /// Whether that sleeps with no time limit.
    is_parked: AtomicBool,
    /// Whether the host has more ranks than cores.
    is_crowded: bool,
    /// That of the network, while the plane has it.
    endpoint: Weak<Endpoint>,
    /// When a yield last cost a whole time slice, which shows that other threads keep the cores busy.
    slice_lost: SpinLock<Option<Instant>>,
}

impl Mesh {
    pub fn new(control: Arc<Control>, channels: Channels, nccl: Option<Nccl>) -> Self {
        let (ranks, mailboxes) = (0..control.size(), &channels.mailboxes);
        let neighbours = ranks.clone().filter(|&rank| control.shares_host(rank)).count();
        // Not this process's own cores, since launchers pin each rank to one.
        // SAFETY: it only reads a number.
        let is_crowded = neighbours as i64 > unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) };
        Self {
            copier: channels.copier.clone(),
            layout: mailboxes.layout,
            nccl,
            waited: ranks.clone().map(|_| AtomicU64::new(0)).collect(),
            steps: AtomicU64::new(0),
            doorbells: (mailboxes.doorbell.clone(), ranks.map(|rank| mailboxes.doorbell_of(rank)).collect()),
            endpoint: channels
                .network
                .as_ref()
                .and_then(|it| it.endpoint())
                .map_or_else(Weak::new, Arc::downgrade),
            slice_lost: SpinLock::default(),
            plane: SpinLock::new(Plane {
                channels,
                p2p: PointToPoint::default(),
                collective: None,
                last_collective: None,
                is_closed: false,
            }),
            control,
            waiters: AtomicUsize::new(0),
            progress_thread: OnceLock::new(),
            is_parked: AtomicBool::new(false),
            is_crowded,
        }
    }

    pub fn has_mailboxes(&self) -> bool {
        self.doorbells.0.is_some()
    }

    /// Unlocks the plane, and leaves to the progress thread what no caller may poll for.
    #[inline]
    fn release(&self, plane: SpinGuard<Plane>) {
        let has_cache = || plane.channels.one_sided.as_ref().is_some_and(|one_sided| one_sided.has_cached());
        let is_needed = self.is_parked.load(Relaxed) && (plane.needs_thread() || has_cache());
        drop(plane);
        if is_needed {
            self.wake();
        }
    }

    /// How often to look at the mailbox before letting go of the plane: for about two microseconds.
    #[inline]
    pub fn quick_looks(&self) -> usize {
        if self.is_crowded { 1 } else { 256 }
    }

    /// What `look` finds now, or else once the plane has advanced. If that is cheap, it tries up to `looks` times.
    #[inline]
    fn poll_once<T>(
        &self,
        need: Need,
        looks: usize,
        pulse: &mut Pulse,
        look: &mut impl FnMut(&mut Plane) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let mut plane = self.plane.lock_politely();
        let mut found = look(&mut plane);
        for _ in 0..if plane.channels.network.is_none() && !plane.p2p.has_accesses() { looks } else { 1 } {
            let Ok(None) = found else { break };
            found = plane.advance(look);
        }
        let fault = match found {
            Ok(Some(found)) => {
                self.release(plane);
                return Ok(Some(found));
            }
            Ok(None) => match need.peer().and_then(|peer| plane.channels.fault(peer)) {
                Some(fault) => fault.clone(),
                None => {
                    let Plane { channels, p2p, .. } = &*plane;
                    let (is_waiting, has_accesses) = (!channels.is_busy(None), p2p.has_accesses());
                    let is_local = is_waiting && channels.network.is_none() && !has_accesses;
                    *pulse = Pulse { events: channels.events, is_waiting, is_local, has_accesses };
                    return Ok(None);
                }
            },
            Err(fault) => fault,
        };
        drop(plane);
        Err(self.control.fail_engine(need, fault))
    }

    /// Advances the plane until `look` finds something, or gives `None` at the deadline.
    pub fn poll<T>(
        &self,
        need: Need,
        deadline: &Deadline,
        mut look: impl FnMut(&mut Plane) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let start = Instant::now();
        self.waiters.fetch_add(1, Relaxed);
        let found = self.poll_from(start, need, deadline, &mut look);
        self.waiters.fetch_sub(1, Relaxed);
        if let Some(peer) = need.peer() {
            self.waited[peer].fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
        }
        found
    }

    fn poll_from<T>(
        &self,
        mut last_event: Instant,
        need: Need,
        deadline: &Deadline,
        look: &mut impl FnMut(&mut Plane) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        /// Several times what a sleep and a wake-up cost.
        const SPIN: Duration = Duration::from_micros(300);
        /// They bound the time until a failure is noticed.
        const NAPS: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(10)];
        let (mut pulse, mut events, mut noticed, mut is_armed) = (Pulse::default(), 0, None, false);
        let (awaited, mut news) = (need.peer().and_then(|peer| self.doorbells.1[peer].as_ref()), 0);
        loop {
            if let found @ Some(_) = self.poll_once(need, 1, &mut pulse, look)? {
                return Ok(found);
            }
            self.control.check_pending(need, &mut noticed)?;
            let now = Instant::now();
            if now >= deadline.instant() {
                return self.control.check_lasting(need).map(|()| None);
            }
            if std::mem::replace(&mut events, pulse.events) != pulse.events {
                (last_event, is_armed) = (now, false);
                continue;
            }
            let idle = now - last_event;
            // No sleep ends both at a neighbour's frame and at the network's, so it is only the lesser evil.
            let must_sleep = !pulse.is_local && pulse.is_waiting && self.are_cores_busy(now);
            let nap = if pulse.is_local { (idle / 16).clamp(NAPS[0], NAPS[1]) } else { NAPS[0] };
            let nap = nap.min(deadline.instant() - now);
            let can_ring = pulse.is_local || (must_sleep && awaited.is_some() && !pulse.has_accesses);
            match self.doorbells.0.as_ref().filter(|_| can_ring) {
                Some(doorbell) if std::mem::take(&mut is_armed) => doorbell.sleep(nap),
                Some(doorbell)
                    if self.is_crowded || idle > SPIN || doorbell.shares_processor_with(awaited) =>
                {
                    doorbell.arm();
                    is_armed = true;
                }
                Some(_) => std::hint::spin_loop(),
                None => match must_sleep.then(|| self.endpoint.upgrade()).flatten() {
                    Some(endpoint) => news = endpoint.await_news(news, &Deadline::after(nap)),
                    None => self.pause(idle, now),
                },
            }
        }
    }

    fn pause(&self, idle: Duration, now: Instant) {
        const TIME_SLICE: Duration = Duration::from_micros(700);
        wait::pause(if self.is_crowded { idle.max(wait::SPIN) } else { idle });
        // After a longer wait the pause is itself a nap.
        if idle < wait::YIELD && now.elapsed() > TIME_SLICE {
            *self.slice_lost.lock() = Some(now);
        }
    }

    fn are_cores_busy(&self, now: Instant) -> bool {
        const MEMORY: Duration = Duration::from_millis(100);
        self.slice_lost.lock().is_some_and(|lost| now.saturating_duration_since(lost) < MEMORY)
    }

    /// [`Mesh::poll`] under the group's time-out, which breaks the group if it passes.
    #[inline]
    pub fn wait<T>(&self, need: Need, mut look: impl FnMut(&mut Plane) -> Result<Option<T>>) -> Result<T> {
        // Most waits end before a look at the clock would pay.
        if let Some(found) = self.poll_once(need, self.quick_looks(), &mut Pulse::default(), &mut look)? {
            return Ok(found);
        }
        let deadline = Deadline::after(self.control.timeout);
        let found = self.poll(need, &deadline, look);
        let found = found.and_then(|found| found.ok_or_else(|| self.control.give_up(need, &deadline)));
        found.inspect_err(|_| self.wake())
    }

    #[inline]
    pub fn with_plane<T>(&self, change: impl FnOnce(&mut Plane) -> T) -> T {
        let mut plane = self.plane.lock();
        let result = change(&mut plane);
        self.release(plane);
        result
    }

    /// Ends the progress thread's nap.
    pub fn wake(&self) {
        self.progress_thread.get().into_iter().for_each(Thread::unpark);
    }

    /// The progress thread: keeps transfers moving and watches NCCL while the program computes.
    pub fn make_progress(&self) {
        const SHORTEST_NAP: Duration = Duration::from_micros(20);
        const LONGEST_NAP: Duration = Duration::from_millis(1);
        /// Waking it costs more than a small message, so it takes this many naps before it sleeps for good.
        const IDLE_NAPS: u32 = 20;
        let (mut nap, mut idle_naps, mut noticed) = (SHORTEST_NAP, 0, None);
        loop {
            let is_watching = self.nccl.as_ref().is_some_and(Nccl::watch);
            let is_broken = self.control.check_pending(Need::Anyone, &mut noticed).is_err();
            if let Some(nccl) = self.nccl.as_ref().filter(|_| is_broken) {
                nccl.abort();
            }
            // A caller that has it may be on this very core, and would then have to wake us.
            let Some(mut plane) = self.plane.try_lock_politely() else {
                std::thread::park_timeout(LONGEST_NAP);
                continue;
            };
            if plane.is_closed {
                return;
            }
            let (is_active, before) = (plane.needs_thread() && !is_broken, plane.channels.events);
            if is_active
                && self.waiters.load(Relaxed) == 0
                && let Err(fault) = catch_panic(|| plane.advance_all())
            {
                drop(plane);
                self.control.fail_engine(Need::Anyone, fault);
                continue;
            }
            let has_moved = plane.channels.events != before;
            let cache = plane.channels.one_sided.as_mut().filter(|one_sided| one_sided.has_cached());
            let has_cache = cache
                .map(|one_sided| (!has_moved || SpareKeeper::is_memory_short()).then(|| one_sided.trim()))
                .is_some();
            let is_needed = is_active || is_watching || (noticed.is_some() && !is_broken);
            idle_naps = if is_needed || has_cache { 0 } else { idle_naps + 1 };
            self.is_parked.store(idle_naps > IDLE_NAPS, Relaxed);
            drop(plane);
            if idle_naps > IDLE_NAPS {
                std::thread::park();
                self.is_parked.store(false, Relaxed);
                (nap, idle_naps) = (SHORTEST_NAP, 0);
            } else if has_moved {
                nap = SHORTEST_NAP;
            } else {
                let start = Instant::now();
                std::thread::park_timeout(if is_needed { nap } else { LONGEST_NAP });
                nap = if start.elapsed() < nap { SHORTEST_NAP } else { (nap + nap / 4).min(LONGEST_NAP) };
            }
        }
    }

    /// Waits until `ranks` have what was sent to them, and gives those that do.
    pub fn deliver(&self, ranks: impl Iterator<Item = usize>, patience: Duration) -> Vec<usize> {
        let deadline = Deadline::after(patience);
        let has_all = |&peer: &usize| {
            let delivered = deadline.poll(|| {
                self.control.check(Need::Peer(peer))?;
                let mut plane = self.plane.lock();
                if plane.channels.is_busy(Some(peer)) {
                    plane.advance_all()?;
                }
                Ok(plane.channels.fault(peer).is_some() || plane.channels.flush(peer))
            });
            delivered.unwrap_or(true)
        };
        ranks.filter(|&peer| peer != self.control.rank).filter(has_all).collect()
    }

    /// Delivers what was sent, says goodbye, and ends the progress thread's loop.
    pub fn close(&self) {
        self.deliver(0..self.control.size(), self.control.timeout);
        // The progress thread must not use a communicator that has been freed.
        self.plane.lock().is_closed = true;
        self.wake();
        if let Some(nccl) = &self.nccl {
            nccl.wait(None, &Deadline::after(Duration::MAX));
            // NCCL may wait for other ranks, which must not wait for this one meanwhile.
            self.control.leave();
            nccl.world.finalize();
        }
        let is_broken = self.control.check(Need::Anyone).is_err();
        self.control.close();
        let channels = &mut self.plane.lock().channels;
        if let Some(slots) = channels.mailboxes.on_gpu.take().filter(|_| is_broken) {
            // A rank that was stopped within a collective may still fill them.
            abandon(slots, self.control.members.clone());
        }
        channels.close();
    }
}
