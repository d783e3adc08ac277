//! A short cut for a blocking call with tiny messages to and from ranks of this host.
//!
//! It sends the same frames as any other message, but keeps no records while the answers come at once. If anything
//! else comes first, or nothing does, the operations go on in the usual way.

use super::matching::MatchKey;
use super::messages::{extent, offer_header};
use super::{Envelope, Outcome, PointToPoint, TransferKind, TransferSummary};
use crate::error::Result;
use crate::group::buffer::Buffer;
use crate::group::channels::{Channels, NextFrame};
use crate::group::frame::{Arrival, FrameKind, Header, INLINE, Ring};

/// How far the short cut has come.
#[derive(Default)]
pub struct HeadStart {
    /// The id under which the send has been offered.
    send_id: Option<u32>,
    is_delivered: bool,
    received: Option<Envelope>,
    /// A frame that has been taken, and is about something else.
    pub stray: Option<(usize, Arrival)>,
}

impl HeadStart {
    #[inline]
    pub fn result_of(&self, transfer: &TransferKind) -> Option<Envelope> {
        match transfer {
            TransferKind::Send { .. } => self.is_delivered.then(Envelope::default),
            _ => self.received,
        }
    }
}

type KeyedBuffer<'a> = Option<(MatchKey, &'a Buffer)>;

/// The send and the receive, if there is at most one of each and they suit the short cut.
#[inline]
fn sides<'a>(channels: &Channels, transfers: &'a [(TransferKind, Buffer)]) -> Option<[KeyedBuffer<'a>; 2]> {
    let mut sides = [None, None];
    for (transfer, buffer) in transfers {
        let (side, key) = match *transfer {
            TransferKind::Send { context, peer, tag } => (0, MatchKey { context, peer, tag }),
            TransferKind::Receive { filter, .. } => (1, filter.key()?),
            _ => return None,
        };
        let is_plain =
            !buffer.bytes.on_gpu() && !buffer.span.as_ref().is_some_and(|span| span.storage.is_gated());
        let suits = is_plain && buffer.bytes.len() <= INLINE && channels.mailboxes.has(key.peer);
        if !suits || sides[side].replace((key, buffer)).is_some() {
            return None;
        }
    }
    Some(sides)
}

/// Whether it carries the whole of a message that the receive can simply take, and no history.
#[inline]
fn is_message_for((key, buffer): (MatchKey, &Buffer), peer: usize, header: &Header) -> bool {
    header.kind() == Some(FrameKind::Eager)
        && key == MatchKey { context: header.context, peer, tag: header.position }
        && (header.amount, header.other) == extent(buffer)
        && (u64::from(header.len), header.ring, header.claim) == (header.amount, 0, 0)
}

impl PointToPoint {
    /// Runs `transfers` for as long as that is simple, and for at most `looks` looks at the mailbox.
    #[inline]
    pub fn take_head_start(
        &mut self,
        channels: &mut Channels,
        transfers: &[(TransferKind, Buffer)],
        looks: usize,
        head: &mut HeadStart,
    ) -> Result<()> {
        let is_idle = self.open.is_empty() && self.matching.is_empty();
        let Some([mut send, mut receive]) = sides(channels, transfers).filter(|_| is_idle) else {
            return Ok(());
        };
        if let Some((key, buffer)) = send {
            self.last_id = self.last_id.wrapping_add(1);
            let header = offer_header(FrameKind::Eager, self.last_id, key, buffer);
            head.send_id =
                channels.try_send(key.peer, header, Ring::Message, buffer.bytes)?.then_some(self.last_id);
        }
        for _ in 0..looks {
            let NextFrame::PointToPoint(peer, mut arrival) = channels.next()? else { continue };
            let header = arrival.header;
            let is_done = header.kind() == Some(FrameKind::Done) && Some(header.id) == head.send_id;
            if let Some((key, buffer)) = receive.take_if(|side| is_message_for(*side, peer, &header)) {
                channels.copier.copy(arrival.payload(), buffer.bytes)?;
                buffer.note_history(buffer.bytes.len(), false);
                channels.tell(peer, Header::new(FrameKind::Done, header.id))?;
                head.received = Some(Envelope { peer, tag: key.tag, count: buffer.count() });
            } else if send.take_if(|(key, _)| is_done && key.peer == peer).is_some() {
                head.is_delivered = true;
            } else {
                head.stray = Some((peer, arrival));
                break;
            }
            if let (None, None, Some((transfer, buffer))) = (send, receive, transfers.last()) {
                self.last = Some((channels.events, TransferSummary::of(*transfer, buffer)));
                break;
            }
        }
        Ok(())
    }

    /// [`PointToPoint::start`] for a blocking call that has had a head start.
    pub fn resume(
        &mut self,
        channels: &mut Channels,
        (transfer, buffer): &(TransferKind, Buffer),
        head: &HeadStart,
        outcome: Outcome<Envelope>,
    ) -> Result<u32> {
        match (head.result_of(transfer), transfer, head.send_id) {
            (Some(envelope), ..) => {
                outcome.get_or_init(|| Ok(envelope));
                Ok(0)
            }
            (None, TransferKind::Send { .. }, Some(id)) => {
                self.insert(id, *transfer, buffer.clone(), false, outcome).send.is_ready = true;
                Ok(id)
            }
            _ => self.start(channels, *transfer, buffer.clone(), false, outcome),
        }
    }
}
