//! The handles of registered memory, of its publications and of the transfers on it.

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::address::check_name;
use super::copy::{GpuCopier, gpu_of};
use super::engine::ProgressEngine;
use super::peer::{PeerState, Resources, TransferJob};
use super::publications::Local;
use super::signal::Signal;
use super::{Direction, Endpoint, Peer, Pieces, Remote, Rights};
use crate::device::{Access, Fence, Span, Stream};
use crate::diagnostics::fault::{self, FaultSite};
use crate::error::{Error, Result, Status, bail, ensure, error};
use crate::sync::wait::Deadline;

/// The longest that a peer gets to answer a revocation.
const MAX_GRACE: Duration = Duration::from_secs(5);
/// The longest that destroying something waits for a peer.
const PATIENCE: Duration = Duration::from_secs(10);
/// From this size on, a transfer is worth waking the endpoint's thread for.
const URGENT_BYTES: usize = 4 << 20;

/// When to stop asking peers, so that there is time left to lock them out. A poll does not hurry them.
fn force_time(deadline: &Deadline) -> Instant {
    if deadline.is_poll() {
        return Instant::now() + MAX_GRACE;
    }
    let remaining = deadline.remaining();
    deadline.instant() - (remaining - (remaining / 2).min(MAX_GRACE))
}

impl Endpoint {
    /// For the calls that destroy something, and take no time-out.
    pub fn patience(&self) -> Deadline {
        Deadline::after(self.timeout().min(PATIENCE))
    }
}

/// A read or a write.
pub struct TransferRequest<'a> {
    pub direction: Direction,
    pub pieces: Pieces,
    /// Added to the offsets of all pieces.
    pub local_offset: usize,
    pub remote_offset: usize,
    /// It reaches the peer after the transfer has succeeded.
    pub notification: Option<&'a [u8]>,
    /// Stream work that has to end first.
    pub after: Vec<Fence>,
    /// The peer is likely to transfer as much in the other direction meanwhile.
    pub is_duplex: bool,
}

/// A card registers it when a transfer first needs that. Dropping it lets its transfers go on.
pub struct Memory {
    local: ManuallyDrop<Arc<Local>>,
    endpoint: Arc<Endpoint>,
}

impl Memory {
    /// `is_staged` keeps cards and peers off the memory itself, which spares short-lived memory its registration.
    pub fn new(
        endpoint: &Arc<Endpoint>,
        span: Span,
        is_writable: bool,
        is_staged: bool,
    ) -> Result<Arc<Self>> {
        ensure!(span.len() > 0, InvalidArgument, "registered memory cannot be empty");
        fault::check(FaultSite::Registration)?;
        let is_new =
            |device: &&_| endpoint.driver.look(|engine| engine.resources.copiers.find(device).is_none());
        let copier = gpu_of(&span).filter(is_new).map(GpuCopier::new).transpose()?;
        let id = endpoint.driver.call(|engine| {
            copier.into_iter().for_each(|copier| engine.resources.copiers.add(copier));
            engine.resources.new_ids(1)
        });
        let is_writable = is_writable && !span.storage.is_constant();
        let local = Arc::new(Local { id, span, is_writable, is_staged, is_closed: false.into() });
        Ok(Arc::new(Self { local: ManuallyDrop::new(local), endpoint: Arc::clone(endpoint) }))
    }

    pub fn span(&self) -> &Span {
        &self.local.span
    }

    pub fn endpoint(&self) -> &Arc<Endpoint> {
        &self.endpoint
    }

    fn usable(&self) -> Result<&Arc<Local>> {
        self.local.check_open()?;
        Ok(&self.local)
    }

    pub(super) fn usable_with(&self, remote: &Remote) -> Result<&Arc<Local>> {
        let is_ours = Arc::ptr_eq(&self.endpoint, &remote.peer.endpoint);
        ensure!(is_ours, InvalidArgument, "the memory and the remote belong to different endpoints");
        self.usable()
    }

    pub fn publish(self: &Arc<Self>, name: &str, bytes: Range<usize>, rights: Rights) -> Result<Publication> {
        check_name(name, "the publication's name")?;
        let (span, len) = (self.span(), self.span().len());
        ensure!(
            !bytes.is_empty() && bytes.end <= len,
            InvalidArgument,
            "the bytes {bytes:?} are no part of memory that has {len}"
        );
        ensure!(
            rights.read || rights.write,
            InvalidArgument,
            "a publication needs REMOTE_READ or REMOTE_WRITE"
        );
        ensure!(self.local.is_writable || !rights.write, WrongState, "the memory is read-only");
        if rights.write && span.storage.is_shared() {
            crate::rdma::check_pages_writable(span)?;
        }
        let id = self.endpoint.driver.call(|engine| {
            let (id, local) = (engine.resources.new_ids(1), Arc::clone(self.usable()?));
            engine.resources.publications.add(id, name, local, span.part(bytes), rights).map(|()| id)
        })?;
        Ok(Publication { id, memory: Arc::clone(self) })
    }

    /// Starts a transfer, after the stream work that the library knows to conflict with it.
    /// It waits for nothing, not even for the engine's lock.
    pub fn post(&self, remote: &Remote, request: TransferRequest) -> Result<Transfer> {
        let TransferRequest {
            direction,
            pieces,
            local_offset,
            remote_offset,
            notification,
            mut after,
            is_duplex,
        } = request;
        let (span, extent, bytes) = (self.span(), pieces.extents().0, pieces.bytes());
        let (end, len) = (extent.end.saturating_add(local_offset), span.len());
        ensure!(
            end <= len,
            InvalidArgument,
            "the pieces end at byte {end} of the local memory, which has {len}"
        );
        let access = if direction == Direction::Read { Access::Write } else { Access::Read };
        ensure!(
            self.local.is_writable || access == Access::Read,
            WrongState,
            "the local memory is read-only"
        );
        // First, so that no move of an exchange can start between the check of the gate and the hold.
        let _hold = span.storage.hold(access);
        span.part(extent.start + local_offset..end).begin(access)?;
        after.extend(span.storage.fences_before(access)?);
        let (memory, peer) = (self.usable_with(remote)?, &remote.peer);
        peer.check()?;
        remote.record.check(direction, &pieces, remote_offset)?;
        let (id, signal) = (peer.record.reserve_transfer(notification)?, Arc::<Signal>::default());
        let job = TransferJob {
            id,
            direction,
            memory: Arc::clone(memory),
            remote: remote.record.id,
            pieces,
            local_offset,
            remote_offset,
            notification: notification.map(Vec::from),
            after,
            is_duplex,
            _hold,
            signal: Arc::clone(&signal),
        };
        if bytes >= URGENT_BYTES {
            self.endpoint.driver.announce_post();
        }
        self.endpoint.driver.post(job, &peer.record, &remote.record);
        if bytes >= URGENT_BYTES && gpu_of(span).is_none() {
            self.endpoint.driver.hurry();
        }
        Ok(Transfer { job: id, signal, peer: peer.clone(), has_waited: false.into() })
    }

    /// Cancels its transfers and revokes its publications. After a success nothing touches it again.
    pub fn close(&self, deadline: &Deadline) -> Result<()> {
        let (driver, local, force_at) = (&self.endpoint.driver, &*self.local, force_time(deadline));
        let release = |engine: &mut ProgressEngine| {
            (Arc::strong_count(local) == 1).then(|| engine.resources.network.deregister(local.id))
        };
        driver.call(|engine| engine.close_memory(local, force_at));
        let grace =
            Deadline::after(force_at.saturating_duration_since(Instant::now()).min(deadline.remaining()));
        let released = driver.wait(&grace, release).or_else(|| {
            driver.call(|engine| engine.with_jobs_on(local, PeerState::cut_off));
            driver.wait(deadline, release)
        });
        released.unwrap_or_else(|| Err(still_in_use(deadline)))
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        let local = unsafe { ManuallyDrop::take(&mut self.local) };
        // The last owner may run the caller's deleter, which must not happen under the lock.
        let _span = local.span.clone();
        self.endpoint.driver.call(|engine| engine.retire(local));
    }
}

fn still_in_use(deadline: &Deadline) -> Error {
    deadline.missed("a peer to finish its copy; it may be stopped, and the memory stays in its use until it continues or dies")
}

/// Dropping it starts its revocation.
pub struct Publication {
    id: u64,
    memory: Arc<Memory>,
}

impl Publication {
    pub fn endpoint(&self) -> &Arc<Endpoint> {
        &self.memory.endpoint
    }

    /// After a success no peer touches the memory through it. After a time-out the revocation goes on.
    pub fn revoke(&self, deadline: &Deadline) -> Result<()> {
        let (driver, force_at) = (&self.endpoint().driver, force_time(deadline));
        driver.call(|engine| engine.revoke(self.id, force_at));
        driver
            .wait(deadline, |engine| (!engine.is_published(self.id)).then_some(()))
            .ok_or_else(|| still_in_use(deadline))
    }
}

impl Drop for Publication {
    fn drop(&mut self) {
        self.endpoint().driver.call(|engine| engine.revoke(self.id, Instant::now() + MAX_GRACE));
    }
}

/// Dropping it lets it go on.
pub struct Transfer {
    job: u64,
    signal: Arc<Signal>,
    peer: Peer,
    /// A cancel has waited for it in vain.
    has_waited: AtomicBool,
}

impl Transfer {
    pub fn timeout(&self) -> Duration {
        self.peer.timeout()
    }

    /// `None` until it has ended. It does none of the work.
    #[inline]
    pub fn result(&self) -> Option<Result<()>> {
        self.signal.get()
    }

    /// `None` if the deadline comes first.
    #[inline]
    pub fn poll(&self, deadline: &Deadline) -> Option<Result<()>> {
        self.result().or_else(|| self.peer.endpoint.driver.wait(deadline, |_| self.result()))
    }

    pub fn wait(&self, deadline: &Deadline) -> Result<()> {
        self.poll(deadline).unwrap_or_else(|| Err(self.missed(deadline)))
    }

    fn missed(&self, deadline: &Deadline) -> Error {
        deadline.missed(format_args!("a transfer with {:?}", self.peer.record.name))
    }

    /// Waits for it as a blocking call does: after a time-out it is given up.
    pub fn finish(&self) -> Result<()> {
        /// A peer that is merely slow ends its part sooner than a lane connects again.
        const GRACE: Duration = Duration::from_secs(1);
        let deadline = Deadline::after(self.timeout());
        self.poll(&deadline).unwrap_or_else(|| {
            let missed = self.missed(&deadline);
            match self.give_up(&Deadline::after(self.timeout().min(GRACE))) {
                Ok(()) if matches!(self.result(), Some(Ok(()))) => Ok(()),
                Ok(()) => Err(missed),
                Err(cause) => Err(error!(Timeout, "{missed}; {cause}")),
            }
        })
    }

    /// Starts no more of it, and waits for what is under way. After a success no byte of it lands on either side.
    pub fn cancel(&self, deadline: &Deadline) -> Result<()> {
        let Peer { record, endpoint } = &self.peer;
        if matches!(self.result(), Some(Ok(()))) {
            return Ok(());
        }
        let cause = error!(WrongState, "the transfer was cancelled");
        self.with_peer(|peer, resources| peer.fail_job(self.job, cause, resources));
        let is_over = |engine: &mut ProgressEngine| {
            engine.peer(record.id).is_none_or(|peer| !peer.is_unsettled(self.job)).then_some(())
        };
        if endpoint.driver.wait(deadline, is_over).is_none() {
            self.has_waited.store(true, Ordering::Relaxed);
            let name = &record.name;
            return Err(deadline
                .missed(format_args!("{name:?} to finish a part that is under way, which may still land")));
        }
        match record.end.get() {
            Some(end) if end.unsettled.contains(&self.job) => {
                bail!(PeerLost, "a part may still land: {}", end.cause)
            }
            _ => Ok(()),
        }
    }

    /// A lost peer has no jobs.
    fn with_peer(&self, work: impl FnOnce(&mut PeerState, &mut Resources)) {
        let Peer { record, endpoint } = &self.peer;
        let work = |peer: &mut PeerState, resources: &mut Resources| {
            work(peer, resources);
            Ok(())
        };
        let _ = endpoint.driver.call(|engine| engine.with_peer(record, work));
    }

    /// Cancels it, and after `grace` takes the local memory back by force. A lost peer is no failure.
    fn give_up(&self, grace: &Deadline) -> Result<()> {
        if !self.cancel(grace).is_err_and(|cause| cause.status() == Status::Timeout) {
            return Ok(());
        }
        self.with_peer(|peer, resources| peer.cut_off(self.job, resources));
        let (Peer { record, endpoint }, patience) = (&self.peer, self.peer.endpoint.patience());
        let may_land = |engine: &mut ProgressEngine| match engine.peer(record.id) {
            Some(peer) => (!peer.has_job(self.job)).then(|| peer.is_unsettled(self.job)),
            None => Some(false),
        };
        match endpoint.driver.wait(&patience, may_land) {
            None => Err(patience.missed("the GPU to finish a copy, which still uses the local memory")),
            Some(true) => {
                bail!(Timeout, "the local memory is free, but a part may still land at {:?}", record.name)
            }
            Some(false) => Ok(()),
        }
    }

    /// For a caller that gives it up. It waits for the peer only if no cancel has.
    pub fn close(&self) -> Result<()> {
        if self.result().is_some() {
            return Ok(());
        }
        let has_waited = self.has_waited.load(Ordering::Relaxed);
        self.give_up(&if has_waited {
            Deadline::after(Duration::ZERO)
        } else {
            self.peer.endpoint.patience()
        })
    }

    /// Holds up later work on `stream` until it has ended, however it ends.
    pub fn precede_stream(&self, stream: &Arc<Stream>) -> Result<()> {
        self.peer.endpoint.driver.hurry();
        self.signal.precede(stream, Deadline::after(self.timeout()))
    }
}
