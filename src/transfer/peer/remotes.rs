//! The peer's publications that this side has open, and the route to each.

use std::fmt::Arguments;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use super::connection::Carrier;
use super::{PeerState, Resources};
use crate::device::Device;
use crate::error::{Error, Result, Status, bail, ensure, error};
use crate::rdma::MappedRegion;
use crate::transfer::control::{AccessGrant, ControlMessage, Grant, RemoteKey};
use crate::transfer::copy::gpu_of;
use crate::transfer::network::AccessScope;
use crate::transfer::pieces::MAX_OFFSET;
use crate::transfer::publications::Local;
use crate::transfer::signal::Signal;
use crate::transfer::{Direction, MAX_PUBLICATIONS, Pieces, Rights, Transport};

const PACKED_FROM_COUNT: usize = 16;
const PACKED_BELOW_BYTES: usize = 16 << 10;

/// What its handle can see without the engine's lock.
pub struct RemoteRecord {
    pub id: u64,
    pub name: String,
    pub opened: Signal,
    /// Its length and rights.
    pub granted: OnceLock<(usize, Rights)>,
    pub is_revoked: AtomicBool,
}

impl RemoteRecord {
    fn revoked(&self) -> Error {
        error!(WrongState, "its owner has revoked {:?}", self.name)
    }

    pub fn check_usable(&self) -> Result<()> {
        self.opened.get().transpose()?;
        if self.is_revoked.load(Ordering::Relaxed) { Err(self.revoked()) } else { Ok(()) }
    }

    /// Refuses a transfer that goes past its end or its rights, as far as they are known.
    pub fn check(&self, direction: Direction, pieces: &Pieces, offset: usize) -> Result<()> {
        self.check_usable()?;
        let (Some(&(len, rights)), name) = (self.granted.get(), &self.name) else { return Ok(()) };
        let end = pieces.extents().1.end.saturating_add(offset);
        ensure!(end <= len, InvalidArgument, "the pieces end at byte {end} of {name:?}, which has {len}");
        let verb = if direction == Direction::Write { "writing" } else { "reading" };
        ensure!(rights.allow(direction), InvalidArgument, "{name:?} was not published for {verb}");
        Ok(())
    }
}

enum GrantedAccess {
    Mapped(MappedRegion),
    CudaIpc {
        handle: [u8; 64],
        offset: u64,
        /// The GPU and the address, if the peer is in this process.
        own: Option<(usize, u64)>,
        mappings: Vec<(&'static Device, Result<MappedRegion>)>,
    },
    Keys {
        memory: Vec<RemoteKey>,
        slots: Vec<RemoteKey>,
    },
    Served {
        slots: Vec<RemoteKey>,
        why: String,
    },
}

pub struct RemoteState {
    pub record: Arc<RemoteRecord>,
    access: Option<GrantedAccess>,
    pub jobs: usize,
    is_closing: bool,
}

impl RemoteState {
    pub fn is_open(&self) -> bool {
        self.access.is_some()
    }

    fn offers_packing(&self) -> bool {
        matches!(&self.access, Some(GrantedAccess::Keys { slots, .. }) if !slots.is_empty())
    }

    /// The route for pieces that are better packed into slots at both ends, if these are.
    pub fn packed_route(&self, pieces: &Pieces) -> Option<DataPath> {
        let count = pieces.as_slice().len();
        let is_worth_it = self.offers_packing()
            && count >= PACKED_FROM_COUNT
            && pieces.bytes() / count < PACKED_BELOW_BYTES;
        is_worth_it.then_some(DataPath::Sliced { stages_local: true, stages_remote: true })
    }

    /// That of the memory, or of the peer's slots.
    pub fn key(&self, lane: usize, is_staged: bool) -> RemoteKey {
        match &self.access {
            Some(GrantedAccess::Keys { memory, .. }) if !is_staged => memory[lane],
            Some(GrantedAccess::Keys { slots, .. } | GrantedAccess::Served { slots, .. }) => slots[lane],
            _ => unreachable!("on a network, a grant has keys"),
        }
    }

    /// Whether a route from that GPU needs no call to the driver.
    pub fn is_mapped_on(&self, device: &Device) -> bool {
        let is_it = |(other, mapping): &(&Device, Result<_>)| *other == device && mapping.is_ok();
        matches!(&self.access, Some(GrantedAccess::CudaIpc { mappings, .. }) if mappings.iter().any(is_it))
    }

    fn map_on(&mut self, device: &'static Device) -> Option<&Result<MappedRegion>> {
        let Some(GrantedAccess::CudaIpc { handle, offset, own, mappings }) = &mut self.access else {
            return None;
        };
        if mappings.iter().all(|(other, _)| *other != device) {
            let len = self.record.granted.get()?.0 as u64;
            let mapping = match *own {
                None => MappedRegion::of_gpu(device.gpu()?, handle, *offset, len),
                Some((gpu, address)) if gpu == device.index() => Ok(MappedRegion::of_own(address, len)),
                Some(_) => Err(error!(Unsupported, "it is on another GPU of this process")),
            };
            mappings.push((device, mapping));
        }
        mappings.iter().find(|(other, _)| *other == device).map(|(_, mapping)| mapping)
    }
}

#[derive(Clone, Copy)]
pub enum DataPath {
    /// With the address of the peer's memory in this process.
    Mapped(usize),
    CudaIpc(usize),
    Sliced {
        stages_local: bool,
        stages_remote: bool,
    },
}

/// How the bytes of some memory travel to and from a remote.
pub struct Path {
    pub transport: Transport,
    pub stages_local: bool,
    pub stages_remote: bool,
    pub cards: usize,
    pub reason: String,
}

impl PeerState {
    pub fn open_remote(&mut self, name: &str, resources: &mut Resources) -> Result<Arc<RemoteRecord>> {
        ensure!(
            self.remotes.len() < MAX_PUBLICATIONS,
            Limit,
            "at most {MAX_PUBLICATIONS} of a peer's publications can be open"
        );
        self.room.check(self.remotes.len() + self.grants.len())?;
        let (id, opened, granted, is_revoked) =
            (resources.new_ids(1), Signal::default(), OnceLock::new(), false.into());
        let record = Arc::new(RemoteRecord { id, name: name.into(), opened, granted, is_revoked });
        self.remotes.insert(
            id,
            RemoteState { record: Arc::clone(&record), access: None, jobs: 0, is_closing: false },
        );
        self.want_connection();
        if matches!(self.carrier, Carrier::Shm(_) | Carrier::Network(_)) {
            self.tell(&ControlMessage::Open { remote: id, name: name.into() });
        }
        Ok(record)
    }

    /// For those that were opened before there was a carrier.
    pub(super) fn ask_for_remotes(&mut self) {
        let link = self.link.as_mut().expect("it is connected");
        for (&remote, RemoteState { record, .. }) in &self.remotes {
            link.send(&ControlMessage::Open { remote, name: record.name.clone() });
        }
    }

    pub(super) fn accept_grant(&mut self, id: u64, grant: Grant, resources: &Resources) -> Result<()> {
        let remote = self.remotes.get_mut(&id).filter(|remote| !remote.is_open() && grant.len <= MAX_OFFSET);
        let (Some(remote), Some(link)) = (remote, &mut self.link) else {
            bail!(Format, "it sent a grant out of turn")
        };
        let lanes = if let Carrier::Network(session) = &self.carrier { session.lane_count() } else { 0 };
        remote.access = Some(match grant.reach {
            AccessGrant::File { offset } if lanes == 0 => {
                let map = |file| MappedRegion::of_file(&file, offset, grant.len as u64, grant.rights.write);
                let served = |cause| GrantedAccess::Served {
                    slots: Vec::new(),
                    why: format!("it cannot be mapped: {cause}"),
                };
                link.take_file().and_then(map).map_or_else(served, GrantedAccess::Mapped)
            }
            AccessGrant::CudaIpc { handle, offset, gpu, address } if lanes == 0 => {
                let own = self.is_same_process.then_some((gpu, address));
                GrantedAccess::CudaIpc { handle: bytemuck::cast(handle), offset, own, mappings: Vec::new() }
            }
            AccessGrant::Keys { memory, slots }
                if lanes > 0 && memory.len() == lanes && [0, lanes].contains(&slots.len()) =>
            {
                GrantedAccess::Keys { memory, slots }
            }
            AccessGrant::Served { slots, why } if slots.len() == lanes => {
                GrantedAccess::Served { slots, why }
            }
            _ => bail!(Format, "it sent a grant that does not fit the transport"),
        });
        let _ = remote.record.granted.set((grant.len, grant.rights));
        // Later, mapping could wait for a stream which is waiting for a transfer.
        let mut devices = resources.copiers.devices();
        if let (Some(only), None) = (devices.next(), devices.next()) {
            remote.map_on(only);
        }
        remote.record.opened.set(Ok(()));
        self.release_if_unused(id, resources);
        Ok(())
    }

    pub(super) fn refuse_remote(&mut self, id: u64, why: Option<String>, resources: &mut Resources) {
        let Some(record) = self.remotes.get(&id).map(|remote| Arc::clone(&remote.record)) else { return };
        let (peer, name) = (&self.record.name, &record.name);
        let cause = match why {
            None => error!(Unavailable, "{peer:?} has published nothing as {name:?}"),
            Some(why) => error!(Network, "{peer:?} cannot give access to {name:?}: {why}"),
        };
        record.opened.set(Err(cause.clone()));
        self.fail_jobs(|job| job.remote == id, &cause, resources);
        self.remotes.retain(|&other, remote| other != id || remote.is_open());
    }

    pub(super) fn hear_revocation(&mut self, id: u64, resources: &mut Resources) {
        if let Carrier::Shm(channel) = &mut self.carrier {
            channel.note_revocation();
        }
        let Some(RemoteState { record, .. }) = self.remotes.get(&id) else { return };
        record.is_revoked.store(true, Ordering::Relaxed);
        let cause = record.revoked();
        self.fail_jobs(|job| job.remote == id, &cause, resources);
        self.close_remote(id, resources);
    }

    /// Its transfers go on.
    pub fn close_remote(&mut self, id: u64, resources: &Resources) {
        self.remotes.entry(id).and_modify(|remote| remote.is_closing = true);
        self.release_if_unused(id, resources);
    }

    pub(super) fn release_if_unused(&mut self, id: u64, resources: &Resources) {
        if self
            .remotes
            .get(&id)
            .is_some_and(|remote| remote.is_closing && remote.jobs == 0 && remote.is_open())
        {
            match self.remotes.remove(&id).and_then(|remote| remote.access) {
                Some(GrantedAccess::CudaIpc { mappings, .. }) if !mappings.is_empty() => {
                    self.unmapping.push_back((id, resources.copiers.dispose(mappings)))
                }
                _ => self.tell(&ControlMessage::Close { remote: id }),
            }
        }
    }

    /// Returns whether any remote has closed.
    pub(super) fn finish_unmapping(&mut self) -> bool {
        let before = self.unmapping.len();
        while let Some(&(remote, _)) = self.unmapping.front().filter(|(_, signal)| signal.get().is_some()) {
            self.unmapping.pop_front();
            self.tell(&ControlMessage::Close { remote });
        }
        self.unmapping.len() < before
    }

    /// Maps and registers what the route needs. The remote is open. `explain` hears why bytes are staged.
    pub(super) fn route(
        &mut self,
        memory: &Local,
        remote: u64,
        resources: &mut Resources,
        mut explain: impl FnMut(Arguments),
    ) -> Result<DataPath> {
        let (remote, gpu) =
            (self.remotes.get_mut(&remote).expect("the remote is open"), gpu_of(&memory.span));
        let stages_remote = matches!(remote.access, Some(GrantedAccess::Served { .. }));
        if let Some(GrantedAccess::Served { why, .. }) = &remote.access {
            explain(format_args!("the peer's memory is staged, as {why}"));
        }
        if let Carrier::Network(session) = &self.carrier {
            let register = || {
                session.keys(
                    memory.id,
                    &memory.span,
                    AccessScope::Local(memory.is_writable),
                    &mut resources.network,
                )
            };
            let refusal = match (!memory.is_staged).then(register) {
                Some(Ok(_)) => return Ok(DataPath::Sliced { stages_local: false, stages_remote }),
                Some(Err(cause)) if cause.status() != Status::Unsupported => return Err(cause),
                refusal => refusal.and_then(Result::err),
            };
            match refusal {
                Some(cause) => explain(format_args!("this memory is staged, as {cause}")),
                None => explain(format_args!("this memory is staged, as its options ask")),
            }
            return Ok(DataPath::Sliced { stages_local: true, stages_remote });
        }
        match (&remote.access, gpu) {
            (Some(GrantedAccess::Mapped(mapping)), None) => return Ok(DataPath::Mapped(mapping.address())),
            (Some(GrantedAccess::CudaIpc { .. }), Some(gpu)) => {
                match remote.map_on(gpu).expect("it is CUDA IPC") {
                    Ok(mapping) => return Ok(DataPath::CudaIpc(mapping.address())),
                    Err(cause) => explain(format_args!("both sides stage, as CUDA IPC fails: {cause}")),
                }
            }
            _ if stages_remote => {}
            _ => explain(format_args!("both sides stage, as one memory is the host's and the other a GPU's")),
        }
        Ok(DataPath::Sliced { stages_local: true, stages_remote: true })
    }

    pub fn path(&mut self, memory: &Local, remote: &RemoteRecord, resources: &mut Resources) -> Result<Path> {
        remote.check_usable()?;
        let mut reasons = Vec::new();
        let route = self.route(memory, remote.id, resources, |reason| reasons.push(reason.to_string()))?;
        let (transport, cards, way) = match (&self.carrier, route) {
            (Carrier::Network(session), _) => {
                let (cards, transport) = (session.cards(&resources.network), session.transport);
                if self.remotes[&remote.id].offers_packing() {
                    reasons.push(format!(
                        "lists of pieces under {PACKED_BELOW_BYTES} bytes are packed into slots"
                    ));
                }
                reasons.extend_from_slice(&session.obstacles);
                let names = if cards.is_empty() { "no link that is up".into() } else { cards.join(", ") };
                (transport, cards.len(), format!("{} through {names}", transport.name()))
            }
            (_, DataPath::Mapped(_)) => {
                (Transport::Shm, 0, "one copy, as the peer's memory is mapped here".into())
            }
            (_, DataPath::CudaIpc(_)) => (Transport::Shm, 0, "one copy on the GPU, by CUDA IPC".into()),
            _ => (Transport::Shm, 0, "two copies at once, through shared memory".into()),
        };
        let obstacle = resources.copiers.of(&memory.span).and_then(|copier| copier.obstacle());
        reasons.extend(obstacle.map(|cause| format!("the GPU copies each piece by itself, as {cause}")));
        reasons.insert(0, way);
        let (stages_local, stages_remote) = match route {
            DataPath::Sliced { stages_local, stages_remote } => (stages_local, stages_remote),
            _ => (false, false),
        };
        Ok(Path { transport, stages_local, stages_remote, cards, reason: reasons.join("; ") })
    }
}
