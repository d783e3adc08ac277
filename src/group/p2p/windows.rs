//! Puts and gets. They reach a window's memory directly where its owner has exposed it, and otherwise go in frames,
//! which a thread of the owner's serves.

use std::collections::VecDeque;
use std::sync::atomic::{Ordering, fence};

use rustc_hash::FxHashSet;

use super::{
    Envelope, MAX_OPEN, OutgoingPayload, PayloadOwner, PointToPoint, TransferKind, out_of_turn, within,
};
use crate::device::Access;
use crate::error::{Error, Result, error};
use crate::group::buffer::{Buffer, Bytes};
use crate::group::channels::Channels;
use crate::group::frame::{FrameKind, Header};
use crate::group::network::Exposure;
use crate::transfer::Direction;

/// A place in a peer's window.
#[derive(Clone, Copy)]
pub struct WindowTarget {
    pub context: u32,
    pub window: u32,
    pub peer: usize,
    /// Of its exposure, or 0.
    pub key: u64,
    pub offset: usize,
}

impl WindowTarget {
    fn header(&self, kind: FrameKind, id: u32, position: u64, amount: u64) -> Header {
        Header { context: self.context, other: self.window, position, amount, ..Header::new(kind, id) }
    }

    fn seal(&self, id: u32, notification: Option<u64>) -> Header {
        self.header(FrameKind::Seal, id, notification.unwrap_or(0), notification.is_some().into())
    }
}

pub struct LocalWindow {
    exposure: Option<Exposure>,
    memory: Buffer,
    notifications: VecDeque<(usize, u64)>,
}

/// Keeps the puts and gets for one peer in order. Frames keep their order, but a direct access can overtake anything.
#[derive(Default)]
pub struct WindowQueue {
    pub waiting: VecDeque<u32>,
    direct: Option<u32>,
    /// Those in frames, until the peer has answered, even if they are forgotten.
    in_frames: FxHashSet<u32>,
}

/// The side that puts and gets.
impl PointToPoint {
    pub(super) fn start_waiting(&mut self, channels: &mut Channels, peer: usize) -> Result<()> {
        while let Some(queue) = self.window_queues.get_mut(&peer).filter(|queue| queue.direct.is_none())
            && let Some(&id) = queue.waiting.front()
        {
            let open = self.open.get(&id);
            let Some((open, TransferKind::Put { target, .. } | TransferKind::Get { target })) =
                open.map(|open| (open, open.transfer))
            else {
                queue.waiting.pop_front();
                continue;
            };
            let is_direct = target.key != 0 && open.buffer.bytes.len() > 0 && peer != channels.rank();
            if is_direct && !queue.in_frames.is_empty() {
                break;
            }
            queue.waiting.pop_front();
            let direction =
                if open.transfer.access() == Access::Read { Direction::Write } else { Direction::Read };
            let place = [target.key, target.offset as u64];
            match is_direct.then(|| channels.access(peer, place, &open.buffer, direction, false)).flatten() {
                Some(access) => {
                    queue.direct = Some(id);
                    self.accesses.push((id, access));
                }
                None => self.start_in_frames(channels, id, target)?,
            }
        }
        Ok(())
    }

    fn start_in_frames(&mut self, channels: &mut Channels, id: u32, target: WindowTarget) -> Result<()> {
        let (open, offset) = (&self.open[&id], target.offset as u64);
        let rest = open.buffer.bytes;
        match open.transfer {
            TransferKind::Put { notification, .. } => {
                let (header, seal) =
                    (target.header(FrameKind::Put, id, offset, 0), Some(target.seal(id, notification)));
                self.queue(
                    target.peer,
                    OutgoingPayload { owner: PayloadOwner::Transfer(id), header, rest, seal },
                );
            }
            _ if rest.len() == 0 => {
                self.finish(channels, id, Ok(Envelope::default()));
                return Ok(());
            }
            _ => {
                channels.tell(target.peer, target.header(FrameKind::Fetch, id, offset, rest.len() as u64))?
            }
        }
        self.window_queues.entry(target.peer).or_default().in_frames.insert(id);
        Ok(())
    }

    pub(super) fn end_access(
        &mut self,
        channels: &mut Channels,
        id: u32,
        target: WindowTarget,
        has_worked: bool,
    ) -> Result<()> {
        self.window_queues.entry(target.peer).or_default().direct = None;
        let open = &self.open[&id];
        if has_worked && open.transfer.access() == Access::Read {
            channels.traffic(target.peer).bytes_sent += open.buffer.bytes.len() as u64;
        }
        match open.transfer {
            _ if !has_worked => self.start_in_frames(channels, id, target)?,
            TransferKind::Put { notification: notification @ Some(_), .. } => {
                channels.tell(target.peer, target.seal(id, notification))?
            }
            _ => self.finish(channels, id, Ok(Envelope::default())),
        }
        self.start_waiting(channels, target.peer)
    }

    pub(super) fn forget_access(
        &mut self,
        channels: &mut Channels,
        id: u32,
        target: WindowTarget,
        cause: Error,
    ) -> Result<()> {
        let is_put = self.open[&id].transfer.access() == Access::Read;
        self.finish(channels, id, Err(cause));
        let queue = self.window_queues.entry(target.peer).or_default();
        queue.direct.take_if(|direct| *direct == id);
        if !is_put {
            queue.in_frames.remove(&id);
        } else if queue.in_frames.contains(&id) {
            // Its answer says that none of its frames can land on a later put.
            channels.tell(target.peer, target.seal(id, None))?;
        }
        self.start_waiting(channels, target.peer)
    }

    pub(super) fn answer_to_access(
        &mut self,
        channels: &mut Channels,
        peer: usize,
        kind: FrameKind,
        header: &Header,
        payload: Bytes,
    ) -> Result<()> {
        let id = header.id;
        let open = self.open.get_mut(&id).filter(|open| open.transfer.peer() == Some(peer));
        let result = match (kind, open) {
            (FrameKind::Data, Some(open)) if open.transfer.access() == Access::Write => {
                channels.copier.copy(payload, within(open.buffer.bytes, header, payload.len(), peer)?)?;
                open.receive.arrived += payload.len();
                if open.receive.arrived < open.buffer.bytes.len() {
                    return Ok(());
                }
                Some(Ok(Envelope::default()))
            }
            (_, None) => None,
            (FrameKind::Done, _) => Some(Ok(Envelope::default())),
            (FrameKind::NoWindow, _) => Some(Err(error!(WrongState, "rank {peer} has destroyed its window"))),
            (FrameKind::NoRoom, _) => Some(Err(error!(
                QueueFull,
                "the data arrived, but rank {peer} has {MAX_OPEN} notifications that it has not taken"
            ))),
            _ => return Err(out_of_turn(peer)),
        };
        result.into_iter().for_each(|result| self.finish(channels, id, result));
        self.window_queues.get_mut(&peer).map(|queue| queue.in_frames.remove(&id));
        self.start_waiting(channels, peer)
    }
}

/// The side that owns a window.
impl PointToPoint {
    /// Gives the key by which peers reach it directly, or 0.
    pub fn open_window(&mut self, channels: &mut Channels, context: u32, id: u32, memory: &Buffer) -> u64 {
        // An exchange has to hear of each write.
        let is_gated = memory.span.as_ref().is_some_and(|span| span.storage.is_gated());
        let one_sided = channels.one_sided.as_mut().filter(|_| !is_gated && memory.bytes.len() > 0);
        let exposure = one_sided.and_then(|one_sided| one_sided.expose(memory, Access::Write));
        let key = exposure.as_ref().map_or(0, |exposure| exposure.key);
        let window = LocalWindow { exposure, memory: memory.clone(), notifications: VecDeque::new() };
        self.windows.insert((context, id), window);
        key
    }

    /// Ends all use of a window's memory.
    pub fn close_window(&mut self, channels: &mut Channels, context: u32, id: u32) -> Result<()> {
        let Some(LocalWindow { mut exposure, memory, .. }) = self.windows.remove(&(context, id)) else {
            return Ok(());
        };
        channels.one_sided.iter_mut().for_each(|one_sided| one_sided.unpublish(&memory));
        let peers: Vec<_> = self.outgoing.keys().copied().collect();
        let gets: Vec<_> = peers
            .into_iter()
            .map(|peer| (peer, self.purge(peer, PayloadOwner::Window(context, id))))
            .collect();
        for (peer, get) in gets.iter().flat_map(|(peer, gets)| gets.iter().map(move |get| (*peer, get))) {
            // A broken group has nobody to tell.
            let _ = channels.tell(peer, Header::new(FrameKind::NoWindow, get.header.id));
        }
        exposure.as_mut().map_or(Ok(()), Exposure::close)
    }

    pub fn next_notification(&mut self, context: u32, window: u32) -> Option<(usize, u64)> {
        self.windows.get_mut(&(context, window))?.notifications.pop_front()
    }

    pub(super) fn serve(
        &mut self,
        channels: &mut Channels,
        peer: usize,
        kind: FrameKind,
        header: &Header,
        payload: Bytes,
    ) -> Result<()> {
        let answer = match (kind, self.windows.get_mut(&(header.context, header.other))) {
            (FrameKind::Put, None) => return Ok(()),
            (_, None) => FrameKind::NoWindow,
            (FrameKind::Put, Some(LocalWindow { memory, .. })) => {
                let (target, start) =
                    (within(memory.bytes, header, payload.len(), peer)?, header.position as usize);
                // So that an exchange's next move takes these bytes along.
                memory.span.iter().for_each(|span| span.part(start..start + target.len()).log_write());
                // A thread that polls for this put's bytes must find those of earlier puts too.
                fence(Ordering::Release);
                return channels.copier.copy(payload, target);
            }
            (FrameKind::Fetch, Some(window)) => {
                let rest = within(window.memory.bytes, header, header.amount as usize, peer)?;
                let owner = PayloadOwner::Window(header.context, header.other);
                self.queue(
                    peer,
                    OutgoingPayload {
                        owner,
                        header: Header::new(FrameKind::Data, header.id),
                        rest,
                        seal: None,
                    },
                );
                return Ok(());
            }
            _ if header.amount == 0 => FrameKind::Done,
            (_, Some(window)) if window.notifications.len() == MAX_OPEN => FrameKind::NoRoom,
            (_, Some(window)) => {
                window.notifications.push_back((peer, header.position));
                FrameKind::Done
            }
        };
        channels.tell(peer, Header::new(answer, header.id))
    }
}
