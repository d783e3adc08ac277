//! Sending and receiving frames, and keeping notifications within their limit.

use std::collections::VecDeque;
use std::sync::Arc;

use super::connection::Carrier;
use super::{Notification, PeerEvent, PeerState, Resources};
use crate::error::{Error, Result, ensure};
use crate::transfer::MAX_PENDING_NOTIFICATIONS;
use crate::transfer::control::ControlMessage;
use crate::transfer::frame::{self, Frame};
use crate::transfer::signal::Signal;

/// The sender hears of taken notifications in steps of this many.
const TAKEN_STEP: u64 = 256;

#[derive(Default)]
pub struct Frames {
    /// Those that the carrier had no room for: the body, the kind, and whether someone waits for it.
    backlog: VecDeque<(Vec<u8>, u8, bool)>,
    /// Those in the backlog count too.
    sent: u64,
    /// Signals for when that many frames are at the peer.
    awaited: VecDeque<(u64, Arc<Signal>)>,
    /// The carrier has been given some since the last flush.
    has_sent: bool,
    pub received: u64,
    /// The count of those sent as of the latest notification, and as of the latest that is known to be at the peer.
    latest_notification: u64,
    confirmed: u64,

    taken_by_peer: u64,
    taken_here: u64,
    /// Signals for when that many notifications have arrived.
    expected: Vec<(u64, Arc<Signal>)>,
}

impl Frames {
    pub fn is_backed_up(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// That many frames are at the peer.
    pub fn confirm(&mut self, count: u64, resources: &mut Resources) {
        while let Some((needed, signal)) = self.awaited.front().filter(|(needed, _)| *needed <= count) {
            signal.set(Ok(()));
            self.confirmed = *needed;
            self.awaited.pop_front();
            resources.has_news = true;
        }
    }

    pub fn abandon(&mut self, cause: &Error) {
        self.awaited
            .drain(..)
            .chain(self.expected.drain(..))
            .for_each(|(_, signal)| signal.set(Err(cause.clone())));
    }
}

impl Carrier {
    #[inline]
    fn send(&mut self, body: &[u8], kind: u8, is_awaited: bool) -> bool {
        match self {
            Self::Shm(channel) => channel.send(body, kind),
            Self::Network(session) => session.send(body, kind, is_awaited),
            _ => false,
        }
    }

    #[inline]
    fn receive(&mut self) -> Result<Option<Frame>> {
        let bytes = match self {
            Self::Shm(channel) => channel.receive()?,
            Self::Network(session) => session.receive(),
            _ => None,
        };
        bytes.map(Frame::parse).transpose()
    }
}

impl PeerState {
    /// Queues a frame, which [`PeerState::flush`] gets under way. `signal` is set once it is at the peer.
    #[inline]
    pub(super) fn send_frame(&mut self, body: &[u8], kind: u8, signal: Option<Arc<Signal>>) {
        let frames = &mut self.frames;
        if frames.backlog.is_empty() && self.carrier.send(body, kind, signal.is_some()) {
            frames.has_sent = true;
        } else {
            frames.backlog.push_back((body.into(), kind, signal.is_some()));
        }
        frames.sent += 1;
        frames.awaited.extend(signal.map(|signal| (frames.sent, signal)));
    }

    /// Returns whether anything went out or was confirmed.
    #[inline]
    pub fn flush(&mut self, resources: &mut Resources) -> bool {
        let frames = &mut self.frames;
        while frames
            .backlog
            .front()
            .is_some_and(|(body, kind, is_awaited)| self.carrier.send(body, *kind, *is_awaited))
        {
            frames.backlog.pop_front();
            frames.has_sent = true;
        }
        let has_sent = std::mem::take(&mut frames.has_sent);
        let delivered = match (&mut self.carrier, &mut self.link) {
            (Carrier::Shm(channel), Some(link)) if has_sent => {
                if channel.take_sleeper() {
                    link.send(&ControlMessage::Wake);
                }
                frames.sent - frames.backlog.len() as u64
            }
            (Carrier::Network(session), Some(link)) => {
                session.flush(&mut resources.network);
                session.unsent.drain(..).for_each(|message| link.send(&message));
                session.frames_delivered()
            }
            _ => return false,
        };
        let awaited = frames.awaited.len();
        frames.confirm(delivered, resources);
        has_sent || frames.awaited.len() < awaited
    }

    pub(super) fn send_reserved(&mut self, bytes: &[u8], signal: Option<Arc<Signal>>) {
        self.counters.notifications_sent += 1;
        self.send_frame(bytes, frame::NOTIFICATION, signal);
        self.frames.latest_notification = self.frames.sent;
    }

    pub fn notify(&mut self, bytes: &[u8], resources: &mut Resources) -> Result<()> {
        self.record.reserve_notification(bytes.len())?;
        self.want_connection();
        self.send_reserved(bytes, None);
        self.flush(resources);
        Ok(())
    }

    /// A signal for when all frames so far are at the peer.
    pub fn mark_frames(&mut self, resources: &mut Resources) -> Arc<Signal> {
        let signal = Arc::<Signal>::default();
        self.want_connection();
        self.send_frame(&[], frame::EMPTY, Some(Arc::clone(&signal)));
        self.flush(resources);
        signal
    }

    /// Whether a notification may not have reached it yet.
    pub fn may_miss_notifications(&self) -> bool {
        self.frames.latest_notification > self.frames.confirmed
            && (self.frames.is_backed_up() || !matches!(self.carrier, Carrier::Shm(_)))
    }

    /// A signal for when `count` notifications in all have arrived from it.
    pub fn expect_notifications(&mut self, count: u64) -> Arc<Signal> {
        let signal = Arc::<Signal>::default();
        if self.counters.notifications_received >= count {
            signal.set(Ok(()));
        } else {
            self.frames.expected.retain(|(_, other)| Arc::strong_count(other) > 1);
            self.frames.expected.push((count, Arc::clone(&signal)));
        }
        signal
    }

    /// The program has taken one of its notifications. Returns whether it had to be told.
    pub fn note_taken(&mut self, resources: &mut Resources) -> bool {
        self.frames.taken_here += 1;
        let is_due = self.frames.taken_here.is_multiple_of(TAKEN_STEP);
        if is_due {
            self.send_frame(&self.frames.taken_here.to_le_bytes(), frame::TAKEN, None);
            self.flush(resources);
        }
        is_due
    }

    fn deliver(&mut self, bytes: Vec<u8>, resources: &mut Resources) -> Result<()> {
        let count = self.counters.notifications_received + 1;
        ensure!(
            count - self.frames.taken_here <= MAX_PENDING_NOTIFICATIONS,
            Format,
            "it sent too many notifications"
        );
        resources.inbox_room.check(resources.inbox.len())?;
        self.counters.notifications_received = count;
        resources
            .inbox
            .push_back(Notification { peer: Arc::clone(&self.record), event: PeerEvent::Message(bytes) });
        resources.has_news = true;
        self.frames
            .expected
            .extract_if(.., |(needed, _)| *needed <= count)
            .for_each(|(_, signal)| signal.set(Ok(())));
        Ok(())
    }

    /// Returns whether there were any.
    #[inline]
    pub(super) fn receive_frames(&mut self, resources: &mut Resources) -> Result<bool> {
        const BATCH: u64 = 64;
        let before = self.frames.received;
        while let Some(frame) = self.carrier.receive()? {
            self.frames.received += 1;
            let is_slow = matches!(frame, Frame::Serve(..) | Frame::Served { .. });
            match frame {
                Frame::Notification(bytes) => self.deliver(bytes, resources)?,
                Frame::Empty => {}
                Frame::Taken(count) => {
                    ensure!(
                        (self.frames.taken_by_peer..=self.counters.notifications_sent).contains(&count),
                        Format,
                        "it took notifications that were never sent"
                    );
                    // An event loop may be waiting for room.
                    resources.has_news |=
                        self.record.release_notifications(count - self.frames.taken_by_peer);
                    self.frames.taken_by_peer = count;
                }
                Frame::Serve(request, ranges) => self.serve(request, &ranges, resources)?,
                Frame::Served { slot, refusal } => self.hear_served(slot, refusal, resources)?,
            }
            // A ring is looked at again in the next pass. The lock is not held for long, and replies go out early.
            if matches!(self.carrier, Carrier::Shm(_)) && (is_slow || self.frames.received - before == BATCH)
            {
                break;
            }
        }
        Ok(self.frames.received != before)
    }

    /// Takes what the peer sent before the connection ended, and serves it no more.
    pub(super) fn drain_frames(&mut self, resources: &mut Resources) {
        for _ in 0..2 * MAX_PENDING_NOTIFICATIONS {
            let heard = match self.carrier.receive() {
                Ok(Some(Frame::Notification(bytes))) => self.deliver(bytes, resources),
                Ok(Some(Frame::Served { slot, refusal })) => self.hear_served(slot, refusal, resources),
                Ok(Some(_)) => Ok(()),
                Ok(None) | Err(_) => return,
            };
            if heard.is_err() {
                return;
            }
            self.frames.received += 1;
        }
    }
}
