//! Letting the peer at this side's publications, and copying for it where it cannot reach them itself.

use std::sync::Arc;

use super::connection::Carrier;
use super::{PeerState, Resources};
use crate::device::cpu::{Anchor, shared_file};
use crate::device::{Fence, Span};
use crate::error::{Result, Status, bail, ensure, error};
use crate::rdma::export_gpu_memory;
use crate::transfer::control::{AccessGrant, ControlMessage, Grant, RemoteKey};
use crate::transfer::copy::{Slots, gpu_of};
use crate::transfer::frame::{self, Serve};
use crate::transfer::network::{AccessScope, MemoryKeys, Network};
use crate::transfer::publications::{AccessPath, Holder, PublicationState};
use crate::transfer::{Direction, MAX_PUBLICATIONS, SLOTS};

/// A GPU's copy for the peer.
pub struct Serving {
    pub fence: Fence,
    slot: usize,
    _span: Arc<Span>,
}

fn remote_keys(keys: Vec<MemoryKeys>) -> Vec<RemoteKey> {
    keys.into_iter().map(|keys| keys.remote).collect()
}

impl Carrier {
    /// Those for the peer's transfers, or for this side's.
    pub(super) fn slots(&mut self, for_peer: bool) -> Result<&mut Slots> {
        match self {
            Self::Shm(channel) => Ok(if for_peer { &mut channel.peer_slots } else { &mut channel.own_slots }),
            Self::Network(session) => Ok(&mut session.staging(for_peer)?.slots),
            _ => unreachable!("nothing is staged before there is a carrier"),
        }
    }

    /// Gives `Unsupported` for memory that has to be served.
    fn lend(
        &mut self,
        id: u64,
        published: &mut PublicationState,
        network: &mut Network,
    ) -> Result<(AccessGrant, AccessPath)> {
        ensure!(!published.memory.is_staged, Unsupported, "its options ask");
        let span = &*published.span;
        let (address, len) = (span.address(), span.len());
        match (self, gpu_of(span).and_then(|device| device.gpu())) {
            (Self::Network(session), _) => {
                let memory =
                    remote_keys(session.keys(id, span, AccessScope::Remote(published.rights), network)?);
                let slots = session.is_tcp(network).then(|| session.staging_keys(true, network));
                let slots = remote_keys(slots.transpose()?.unwrap_or_default());
                Ok((AccessGrant::Keys { memory, slots }, AccessPath::Keys(session.transport)))
            }
            (Self::Shm(channel), Some(gpu)) => {
                let exported = export_gpu_memory(gpu, address as u64, len as u64);
                let (handle, offset) =
                    exported.map_err(|cause| error!(Unsupported, "CUDA IPC refuses it: {cause}"))?;
                let reach = AccessGrant::CudaIpc {
                    handle: bytemuck::cast(handle),
                    offset,
                    gpu: gpu.index,
                    address: address as u64,
                };
                Ok((reach, AccessPath::CudaIpc(Arc::clone(&channel.borrower))))
            }
            (Self::Shm(channel), None) => {
                published.anchor = published.anchor.take().or_else(|| Anchor::new(address..address + len));
                let Some(start) = span.storage.file_offset() else {
                    bail!(Unsupported, "it is private; a peer can map what gpurdma_memory_allocate gives")
                };
                Ok((
                    AccessGrant::File { offset: start + span.bytes.start as u64 },
                    AccessPath::Mapped(Arc::clone(&channel.borrower)),
                ))
            }
            _ => unreachable!("nothing is opened before there is a carrier"),
        }
    }

    fn slot_keys(&mut self, network: &mut Network) -> Result<Vec<MemoryKeys>> {
        if let Self::Network(session) = self { session.staging_keys(true, network) } else { Ok(Vec::new()) }
    }
}

impl PeerState {
    pub(super) fn grant(&mut self, remote: u64, name: &str, resources: &mut Resources) -> Result<()> {
        let is_new =
            remote != 0 && !self.grants.contains_key(&remote) && self.grants.len() < MAX_PUBLICATIONS;
        ensure!(is_new, Format, "it asked to open a publication out of turn");
        let Resources { publications, network, .. } = resources;
        let Some(&id) = publications.by_name.get(name) else {
            self.tell(&ControlMessage::Unpublished { remote });
            return Ok(());
        };
        let published = publications.by_id.get_mut(&id).expect("a name has its publication");
        let has_room = self.room.check(self.remotes.len() + self.grants.len());
        let lent = has_room.and_then(|()| self.carrier.lend(id, published, network)).or_else(|cause| {
            if cause.status() != Status::Unsupported {
                return Err(cause);
            }
            let slots = remote_keys(self.carrier.slot_keys(network)?);
            Ok((AccessGrant::Served { slots, why: cause.to_string() }, AccessPath::Served))
        });
        let (reach, loan) = match lent {
            Ok(lent) => lent,
            Err(cause) => {
                self.tell(&ControlMessage::Denied { remote, why: cause.to_string() });
                return Ok(());
            }
        };
        let file = matches!(reach, AccessGrant::File { .. }).then(shared_file).transpose()?;
        published.holders.push(Holder { peer: self.record.id, remote, loan, is_connected: true });
        self.grants.insert(remote, id);
        let message = ControlMessage::Granted {
            remote,
            grant: Grant { len: published.span.len(), rights: published.rights, reach },
        };
        match (file, &mut self.link) {
            (Some(file), Some(link)) => link.send_with_file(&message, Arc::new(file)),
            _ => self.tell(&message),
        }
        Ok(())
    }

    pub fn revoke(&mut self, remote: u64) {
        if let Carrier::Shm(channel) = &self.carrier {
            channel.announce_revocation();
        }
        self.tell(&ControlMessage::Revoke { remote });
    }

    fn answer(&mut self, slot: usize, outcome: Result<()>) {
        let mut body = smallvec::SmallVec::<[u8; 8]>::from_slice(&[slot as u8]);
        outcome.err().inspect(|cause| body.extend(cause.to_string().bytes().take(1024)));
        self.send_frame(&body, frame::SERVED, None);
    }

    pub(super) fn serve(
        &mut self,
        request: Serve,
        ranges: &[(usize, usize)],
        resources: &Resources,
    ) -> Result<()> {
        ensure!(self.serving.len() < SLOTS, Format, "it made more requests than it has slots");
        let Serve { remote, slot, direction, is_large } = request;
        let published = self.grants.get(&remote).and_then(|id| resources.publications.by_id.get(id));
        let Some(PublicationState { span, rights, .. }) = published.filter(|published| !published.is_revoked)
        else {
            self.answer(slot, Err(error!(WrongState, "it has revoked the memory")));
            return Ok(());
        };
        let is_allowed =
            rights.allow(direction) && ranges.iter().all(|(offset, len)| offset + len <= span.len());
        ensure!(is_allowed, Format, "it asked for more than was published");
        let ours = if direction == Direction::Write { Direction::Read } else { Direction::Write };
        // SAFETY: the ranges lie in the span, which is kept until the copy ends, and the frame's fit a slot.
        match unsafe {
            self.carrier.slots(true)?.copy(slot, ours, span, ranges, is_large, &resources.copiers)
        } {
            Ok(Some(fence)) => self.serving.push_back(Serving { fence, slot, _span: Arc::clone(span) }),
            ended => self.answer(slot, ended.map(drop)),
        }
        self.counters.bytes_staged += ranges.iter().map(|&(_, len)| len as u64).sum::<u64>();
        Ok(())
    }

    /// Answers the requests whose copies have ended, and returns whether there were any.
    pub(super) fn finish_serving(&mut self) -> bool {
        let before = self.serving.len();
        while let Some(Serving { fence, slot, .. }) = self.serving.front() {
            let (slot, outcome) = (*slot, fence.is_done());
            if matches!(outcome, Ok(false)) {
                break;
            }
            self.serving.pop_front();
            self.answer(slot, outcome.map(drop));
        }
        self.serving.len() < before
    }
}
