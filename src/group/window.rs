//! Memory that the other ranks write and read without its owner's taking part.

use std::sync::Arc;

use super::buffer::Buffer;
use super::control::Need;
use super::p2p::{TransferKind, WindowTarget};
use super::{Group, Label};
use crate::device::Access;
use crate::error::{Result, ensure};
use crate::sync::wait::Deadline;

pub struct GroupWindow {
    pub group: Arc<Group>,
    id: u32,
    /// By rank: its length in bytes, and the key of its exposure.
    all: Vec<[u64; 2]>,
    memory: Buffer,
}

impl GroupWindow {
    /// All ranks call it together.
    pub fn open(group: &Arc<Group>, memory: impl FnOnce() -> Result<Buffer>) -> Result<Self> {
        let memory = group.prepare(|| {
            let memory = memory()?;
            group.check_reach(&memory)?;
            group.wait_for_stream()?;
            memory.wait_for_streams(Access::Write, group.timeout()).map(|()| memory)
        })?;
        memory.span.iter().for_each(|span| span.storage.share());
        let (context, id) = (group.team.message_context(), group.team.calls(&group.mesh().control) as u32);
        let mut window = Self { group: Arc::clone(group), id, all: Vec::new(), memory };
        let key = group
            .mesh()
            .with_plane(|plane| plane.p2p.open_window(&mut plane.channels, context, id, &window.memory));
        group.shared.windows.add((context, id), window.memory.clone());
        window.all = group.all_gather_words(Label::WINDOW, [window.memory.bytes.len() as u64, key])?;
        Ok(window)
    }

    fn context(&self) -> u32 {
        self.group.team.message_context()
    }

    fn target(&self, peer: usize, offset: usize, buffer: &Buffer) -> Result<WindowTarget> {
        let joined = self.group.joined_rank(peer)?;
        let (len, room, key) = (buffer.bytes.len(), self.all[peer][0] as usize, self.all[peer][1]);
        let fits = offset.checked_add(len).is_some_and(|end| end <= room);
        ensure!(
            fits,
            InvalidArgument,
            "{len} bytes at offset {offset} do not fit rank {peer}'s window of {room} bytes"
        );
        let own = self.memory.bytes.clipped(offset, len);
        ensure!(
            peer != self.group.rank() || own == buffer.bytes || !own.overlaps(&buffer.bytes),
            InvalidArgument,
            "the memory overlaps the {len} bytes at offset {offset} of this rank's own window"
        );
        Ok(WindowTarget { context: self.context(), window: self.id, peer: joined, key, offset })
    }

    pub fn put(
        &self,
        source: Buffer,
        peer: usize,
        offset: usize,
        notification: Option<u64>,
    ) -> Result<(TransferKind, Buffer)> {
        Ok((TransferKind::Put { target: self.target(peer, offset, &source)?, notification }, source))
    }

    pub fn get(&self, peer: usize, offset: usize, buffer: Buffer) -> Result<(TransferKind, Buffer)> {
        Ok((TransferKind::Get { target: self.target(peer, offset, &buffer)? }, buffer))
    }

    /// The oldest notification, after the rank that put it.
    pub fn wait(&self, deadline: &Deadline) -> Result<(usize, u64)> {
        let (mesh, need) = (self.group.mesh(), Need::Notification { team: self.group.team.id });
        let found =
            mesh.poll(need, deadline, |plane| Ok(plane.p2p.next_notification(self.context(), self.id)))?;
        let (peer, notification) = found.ok_or_else(|| mesh.control.suspect(need, deadline))?;
        Ok((self.group.team.rank_of(peer), notification))
    }

    /// Ends all use of its memory.
    pub fn close(&self) -> Result<()> {
        self.group.shared.windows.remove((self.context(), self.id));
        self.group
            .mesh()
            .with_plane(|plane| plane.p2p.close_window(&mut plane.channels, self.context(), self.id))
    }
}

impl Drop for GroupWindow {
    fn drop(&mut self) {
        self.close().unwrap_or_else(|cause| log::error!("{cause}"));
    }
}
