//! The limits on what can be pending with one peer. They hold without the engine's lock, which a post does not await.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::PeerRecord;
use crate::device::heap;
use crate::error::{Result, bail, ensure};
use crate::transfer::{MAX_NOTIFICATION_BYTES, MAX_PENDING_NOTIFICATIONS, MAX_TRANSFERS};

#[derive(Default)]
pub struct Quota {
    /// The transfers so far, and those of them that have ended.
    posted: AtomicU64,
    ended: AtomicU64,
    room: heap::TableRoom,
    /// Those that were sent and not taken, or that a transfer will send.
    notifications: AtomicU64,
}

impl PeerRecord {
    #[inline]
    pub(super) fn reserve_notification(&self, len: usize) -> Result<()> {
        ensure!(
            len <= MAX_NOTIFICATION_BYTES,
            Limit,
            "a notification holds at most {MAX_NOTIFICATION_BYTES} bytes, not {len}"
        );
        heap::check()?;
        let one_more = |count| (count < MAX_PENDING_NOTIFICATIONS).then_some(count + 1);
        ensure!(
            self.quota.notifications.fetch_update(Relaxed, Relaxed, one_more).is_ok(),
            QueueFull,
            "{MAX_PENDING_NOTIFICATIONS} notifications wait for {:?} to take them; try again later",
            self.name
        );
        Ok(())
    }

    /// Returns whether there was no room before.
    pub(super) fn release_notifications(&self, count: u64) -> bool {
        self.quota.notifications.fetch_sub(count, Relaxed) == MAX_PENDING_NOTIFICATIONS
    }

    /// Takes a place for a transfer and for its notification. Gives the job's id, which is not 0.
    #[inline]
    pub(in crate::transfer) fn reserve_transfer(&self, notification: Option<&[u8]>) -> Result<u64> {
        let Quota { posted, ended, room, .. } = &self.quota;
        let unfinished = posted.load(Relaxed).saturating_sub(ended.load(Relaxed));
        heap::check().and_then(|()| room.check(unfinished as usize))?;
        let one_more = |count| (count < ended.load(Relaxed) + MAX_TRANSFERS).then_some(count + 1);
        let Ok(earlier) = posted.fetch_update(Relaxed, Relaxed, one_more) else {
            bail!(Limit, "at most {MAX_TRANSFERS} transfers with one peer can be unfinished")
        };
        let reserved = notification.map_or(Ok(()), |bytes| self.reserve_notification(bytes.len()));
        reserved.inspect_err(|_| self.release_transfer())?;
        Ok(earlier + 1)
    }

    pub(super) fn release_transfer(&self) {
        self.quota.ended.fetch_add(1, Relaxed);
    }
}
