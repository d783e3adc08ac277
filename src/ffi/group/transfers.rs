//! Tagged messages, and windows for one-sided access.

use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::object::gpurdma_group;
use super::payload::{gpurdma_payload, resolve};
use super::request::{deliver, gpurdma_envelope, gpurdma_request};
use crate::device::{Access, heap};
use crate::error::{Result, bail, ensure};
use crate::ffi::args;
use crate::ffi::guard::{create, guard};
use crate::ffi::handle::{self, handle_kind};
use crate::ffi::status::gpurdma_status;
use crate::group::{Buffer, Envelope, Group, GroupWindow, MAX_OPEN, TransferKind};

type Transfers = SmallVec<[(TransferKind, Buffer); 1]>;

/// Runs them, or with `request` starts them.
#[inline]
fn issue(
    group: &Arc<Group>,
    transfers: Transfers,
    request: Option<&mut *mut gpurdma_request>,
) -> Result<Envelope> {
    match request {
        None => group.run_transfers(&transfers),
        Some(out) => deliver(group.start_transfers(transfers)?, out).map(|()| Envelope::default()),
    }
}

/// # Safety
/// The payload is as the header asks.
#[inline]
unsafe fn message(
    group: &Arc<Group>,
    transfer: TransferKind,
    payload: Option<&gpurdma_payload>,
    request: Option<&mut *mut gpurdma_request>,
) -> Result<Envelope> {
    // SAFETY: the payload's memory is valid until the operation ends.
    issue(group, smallvec![(transfer, unsafe { resolve(group, payload, transfer.access()) }?)], request)
}

/// Sends a message to `peer`, which may be this rank. Sends and receives are matched by peer and tag, in
/// order.
///
/// Even a small send completes only once it has been delivered, so two ranks that swap data must use requests
/// or a batch. Blocks until earlier work on the stream has finished and, unless you pass `request`, until the
/// send has.
///
/// Errors: MISMATCH on both ranks if the counts or types differ, and the group stays usable; PEER_LOST;
/// TIMEOUT; QUEUE_FULL if 65536 operations are unfinished; SHAPE; WRONG_STATE; INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_group_send(
    group: *mut gpurdma_group,
    peer: u32,
    tag: u64,
    input: Option<&gpurdma_payload>,
    request: Option<&mut *mut gpurdma_request>,
) -> gpurdma_status {
    guard(|| {
        let (request, group) = (args::cleared(request), handle::get(group)?);
        // SAFETY: the header asks for a valid payload.
        unsafe { message(&group, group.send_to(peer as usize, tag)?, input, request) }.map(drop)
    })
}

/// Receives what `peer` sends with `tag`.
///
/// Blocks as gpurdma_group_send() does. Errors: as for that call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_group_receive(
    group: *mut gpurdma_group,
    peer: u32,
    tag: u64,
    output: Option<&gpurdma_payload>,
    request: Option<&mut *mut gpurdma_request>,
) -> gpurdma_status {
    guard(|| {
        let (request, group) = (args::cleared(request), handle::get(group)?);
        // SAFETY: the header asks for a valid payload.
        unsafe {
            message(&group, group.receive_from(Some(peer as usize), Some(tag), false)?, output, request)
        }
        .map(drop)
    })
}

/// Accept a message from any rank, and ignore `peer`.
pub const GPURDMA_RECEIVE_ANY_RANK: u32 = 1;
/// Accept a message with any tag, and ignore `tag`. Messages from one rank arrive in the order in which it
/// sent them.
pub const GPURDMA_RECEIVE_ANY_TAG: u32 = 2;
/// Also accept a message that is shorter than the payload. The rest of the payload is left unchanged.
pub const GPURDMA_RECEIVE_UP_TO: u32 = 4;

#[inline]
fn parse_receive(group: &Group, peer: u32, tag: u64, flags: u32) -> Result<TransferKind> {
    let flags = args::flags(
        flags,
        GPURDMA_RECEIVE_ANY_RANK | GPURDMA_RECEIVE_ANY_TAG | GPURDMA_RECEIVE_UP_TO,
        "flags",
    )?;
    let peer = (flags & GPURDMA_RECEIVE_ANY_RANK == 0).then_some(peer as usize);
    group.receive_from(
        peer,
        (flags & GPURDMA_RECEIVE_ANY_TAG == 0).then_some(tag),
        flags & GPURDMA_RECEIVE_UP_TO != 0,
    )
}

/// Like gpurdma_group_receive(), with GPURDMA_RECEIVE_* `flags`. A message goes to the oldest receive that
/// matches it.
///
/// A blocking call describes the message in `envelope`, which may be null. If you pass `request`, call
/// gpurdma_request_envelope() instead.
///
/// Blocks as gpurdma_group_send() does. Errors: as for that call; PEER_LOST also once all the other ranks
/// have left.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_group_receive_matching(
    group: *mut gpurdma_group,
    peer: u32,
    tag: u64,
    flags: u32,
    output: Option<&gpurdma_payload>,
    envelope: *mut gpurdma_envelope,
    request: Option<&mut *mut gpurdma_request>,
) -> gpurdma_status {
    guard(|| {
        let (request, group) = (args::cleared(request), handle::get(group)?);
        let (transfer, is_asked) =
            (parse_receive(&group, peer, tag, flags)?, !envelope.is_null() && request.is_none());
        // SAFETY: the header asks for a valid payload.
        let receive = || unsafe { message(&group, transfer, output, request) };
        if !is_asked {
            return receive().map(drop);
        }
        // SAFETY: the header asks for a valid struct.
        unsafe { args::answer(envelope, || Ok(group.in_own_ranks(receive()?).into())) }
    })
}

/// One of the GPURDMA_MESSAGE_* constants.
pub type gpurdma_message_kind = i32;
/// As gpurdma_group_send().
pub const GPURDMA_MESSAGE_SEND: gpurdma_message_kind = 1;
/// As gpurdma_group_receive().
pub const GPURDMA_MESSAGE_RECEIVE: gpurdma_message_kind = 2;

/// A send or a receive in a batch.
#[repr(C)]
pub struct gpurdma_message {
    /// GPURDMA_MESSAGE_SEND or GPURDMA_MESSAGE_RECEIVE.
    pub kind: gpurdma_message_kind,
    /// The other rank.
    pub peer: u32,
    /// The tag, which must be the same on both sides.
    pub tag: u64,
    /// What is sent, or where it arrives.
    pub payload: gpurdma_payload,
}

/// Starts a batch of sends and receives in order, and runs them concurrently, so that ranks that swap data
/// cannot deadlock. They can also match other ranks' single sends and receives.
///
/// A receive's memory must not overlap another message's. If any message has invalid arguments, none is
/// started. The batch finishes when all its messages have, with the status of the first that failed.
///
/// Blocks as gpurdma_group_send() does. Errors: as for that call; LIMIT for more than 65536 messages.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_group_send_receive(
    group: *mut gpurdma_group,
    messages: *const gpurdma_message,
    count: usize,
    request: Option<&mut *mut gpurdma_request>,
) -> gpurdma_status {
    guard(|| {
        let (request, group) = (args::cleared(request), handle::get(group)?);
        ensure!(count <= MAX_OPEN, Limit, "a batch holds at most {MAX_OPEN} messages, not {count}");
        let parse = |&gpurdma_message { kind, peer, tag, ref payload }: &gpurdma_message| {
            let transfer = match kind {
                GPURDMA_MESSAGE_SEND => group.send_to(peer as usize, tag)?,
                GPURDMA_MESSAGE_RECEIVE => parse_receive(&group, peer, tag, 0)?,
                _ => bail!(InvalidArgument, "{kind} is not a GPURDMA_MESSAGE_*"),
            };
            // SAFETY: the header asks for valid payloads.
            Ok((transfer, unsafe { resolve(&group, Some(payload), transfer.access()) }?))
        };
        // SAFETY: the header asks for `count` messages.
        let messages = unsafe { args::array(messages, count, "messages") }?.iter().enumerate();
        heap::check_room(count, 1 << 10)?;
        let transfers = messages.map(|(index, message)| {
            parse(message).map_err(|cause| cause.context(format_args!("message {index}")))
        });
        issue(&group, transfers.collect::<Result<_>>()?, request).map(drop)
    })
}

/// As in MPI, memory on each rank that the other ranks can read and write without any call by its owner.
///
/// Use notifications, messages or collectives to order the accesses. Lazy tensors over a window respect that
/// order: peers see every assignment made before such a call, and ops recorded before it do not see the
/// peers' later puts.
pub struct gpurdma_window;
handle_kind!(gpurdma_window => GroupWindow);

/// Lets the other ranks access this rank's `memory` until the caller destroys the window. Each rank's memory
/// can have any size.
///
/// All ranks must call it, and it blocks. Errors: as for gpurdma_group_all_reduce().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_window_create(
    group: *mut gpurdma_group,
    memory: Option<&gpurdma_payload>,
    window: Option<&mut *mut gpurdma_window>,
) -> gpurdma_status {
    create(window, || {
        let group = handle::get(group)?;
        // SAFETY: the header asks for a valid payload.
        GroupWindow::open(&group, || unsafe { resolve(&group, memory, Access::Write) })
    })
}

/// Destroys this rank's window, and ends all access to its memory. The other ranks need not call it. It waits
/// only for a peer that is in the middle of a copy, or whose direct access has to be revoked.
///
/// Errors: INVALID_HANDLE; TIMEOUT after 10 s if a stopped peer is in the middle of a copy that cannot be locked
/// out, such as one on a GPU. That copy may still land.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_window_destroy(window: *mut gpurdma_window) -> gpurdma_status {
    guard(|| handle::destroy_with(window, |window| window.close()))
}

/// Writes `input` to the peer's window, at the byte `offset`. It finishes when the data has arrived.
///
/// If `notification` is not null, the peer then receives that value from gpurdma_window_wait(). Puts to one
/// peer arrive in order. Blocks until earlier work on the stream has finished and, unless you pass `request`,
/// until the put has.
///
/// Errors: INVALID_ARGUMENT if the range extends past the window's end, or if `input` partly overlaps it;
/// WRONG_STATE if the peer has destroyed its window; QUEUE_FULL if 65536 notifications are waiting there;
/// PEER_LOST; TIMEOUT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_window_put(
    window: *mut gpurdma_window,
    peer: u32,
    offset: usize,
    input: Option<&gpurdma_payload>,
    notification: Option<&u64>,
    request: Option<&mut *mut gpurdma_request>,
) -> gpurdma_status {
    guard(|| {
        let (request, window) = (args::cleared(request), handle::get(window)?);
        // SAFETY: the header asks for a valid payload.
        let source = unsafe { resolve(&window.group, input, Access::Read) }?;
        issue(
            &window.group,
            smallvec![window.put(source, peer as usize, offset, notification.copied())?],
            request,
        )
        .map(drop)
    })
}

/// Reads from the peer's window, at the byte `offset`, into `output`.
///
/// Blocks as gpurdma_window_put() does. Errors: as for that call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_window_get(
    window: *mut gpurdma_window,
    peer: u32,
    offset: usize,
    output: Option<&gpurdma_payload>,
    request: Option<&mut *mut gpurdma_request>,
) -> gpurdma_status {
    guard(|| {
        let (request, window) = (args::cleared(request), handle::get(window)?);
        // SAFETY: the header asks for a valid payload.
        let target = unsafe { resolve(&window.group, output, Access::Write) }?;
        issue(&window.group, smallvec![window.get(peer as usize, offset, target)?], request).map(drop)
    })
}

/// Blocks until a put with a notification has arrived, and outputs the oldest notification and its sender.
/// Either output may be null.
///
/// Errors: TIMEOUT, which does not break the group; PEER_LOST, also once all the other ranks have left.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_window_wait(
    window: *mut gpurdma_window,
    timeout_ms: i64,
    peer: Option<&mut u32>,
    notification: Option<&mut u64>,
) -> gpurdma_status {
    guard(|| {
        let window = handle::get(window)?;
        let (sender, value) = window.wait(&args::deadline(timeout_ms, window.group.timeout())?)?;
        peer.into_iter().for_each(|peer| *peer = sender as u32);
        notification.into_iter().for_each(|notification| *notification = value);
        Ok(())
    })
}
