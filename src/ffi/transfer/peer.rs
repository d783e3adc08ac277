//! Peers.

use std::ffi::{c_char, c_void};

use super::endpoint::{gpurdma_endpoint, gpurdma_endpoint_address};
use super::gpurdma_transfer_counters;
use crate::ffi::args;
use crate::ffi::guard::{allocating, create, guard};
use crate::ffi::handle::{self, handle_kind};
use crate::ffi::rdma::growable;
use crate::ffi::status::gpurdma_status;
use crate::ffi::stream::gpurdma_stream;
use crate::transfer::{EndpointAddress, Peer};

/// A connection to another endpoint.
///
/// Once the peer is lost, all calls on it and on its remotes and transfers give PEER_LOST. If no transport
/// can connect the two endpoints, they give UNAVAILABLE or MISMATCH. To reconnect, or to reach a restarted
/// process, add the peer again and use the new handle.
pub struct gpurdma_peer;
handle_kind!(gpurdma_peer => Peer);

/// Adds the endpoint at `address` as a peer, and outputs a handle that the caller destroys. Never blocks.
///
/// The peer connects when you first use it, and then replaces any other peer with the same name. The other
/// side does not have to add this one. If the peer has already been added, you just get another handle to it.
///
/// Errors: FORMAT if the address is corrupted; MISMATCH if it has a different version; LIMIT beyond
/// GPURDMA_MAX_PEERS.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_endpoint_add_peer(
    endpoint: *mut gpurdma_endpoint,
    address: Option<&gpurdma_endpoint_address>,
    peer: Option<&mut *mut gpurdma_peer>,
) -> gpurdma_status {
    create(peer, || {
        handle::get(endpoint)?
            .add_peer(EndpointAddress::from_bytes(&args::required(address, "address")?.bytes)?)
    })
}

/// Like gpurdma_endpoint_add_peer(), for the endpoint that listens at `host` and `port`. Blocks until that
/// endpoint answers.
///
/// Both endpoints need the same token.
///
/// Errors: TIMEOUT; MISMATCH if the tokens or the versions differ; INVALID_ARGUMENT without a token; IO if
/// the host is unknown; FORMAT; LIMIT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_endpoint_connect(
    endpoint: *mut gpurdma_endpoint,
    host: *const c_char,
    port: u32,
    timeout_ms: i64,
    peer: Option<&mut *mut gpurdma_peer>,
) -> gpurdma_status {
    create(peer, || {
        // SAFETY: the header asks for a C string.
        let (endpoint, host) = (handle::get(endpoint)?, unsafe { args::text(host, "the host") }?);
        endpoint.connect(host, args::port(port)?, &args::deadline(timeout_ms, endpoint.timeout())?)
    })
}

/// Looks up a peer by name, and outputs a handle that the caller destroys. Never blocks.
///
/// It also finds peers that connected to this endpoint without being added here.
///
/// Errors: UNAVAILABLE if there is no such peer, or it has been lost.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_endpoint_find_peer(
    endpoint: *mut gpurdma_endpoint,
    name: *const c_char,
    peer: Option<&mut *mut gpurdma_peer>,
) -> gpurdma_status {
    // SAFETY: the header asks for a C string.
    create(peer, || handle::get(endpoint)?.find_peer(unsafe { args::text(name, "the name") }?))
}

/// Destroys the handle. This does not disconnect or remove the peer. Never blocks. Errors: INVALID_HANDLE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_peer_destroy(peer: *mut gpurdma_peer) -> gpurdma_status {
    guard(|| handle::destroy(peer))
}

/// Closes the connection and forgets the peer. Unfinished transfers fail on both sides with PEER_LOST.
///
/// Blocks for up to 2 s while notifications are still being delivered, and while this side's GPU finishes its
/// copies.
///
/// Errors: INVALID_HANDLE; TIMEOUT if the peer may have missed notifications. It is removed all the same.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_peer_remove(peer: *mut gpurdma_peer) -> gpurdma_status {
    guard(|| handle::get(peer)?.remove())
}

/// It has been added, and has not connected yet.
pub const GPURDMA_PEER_ADDED: u32 = 1;
/// It is connected. A process that is merely stopped still counts as connected.
pub const GPURDMA_PEER_CONNECTED: u32 = 2;
/// It has died, left or been removed.
pub const GPURDMA_PEER_LOST: u32 = 3;

/// Describes a peer.
#[repr(C)]
pub struct gpurdma_peer_info {
    /// Set this to the struct's sizeof.
    pub struct_size: usize,
    /// An ID that is unique within this endpoint. A restarted peer with the same name gets a new one.
    pub id: u64,
    /// One of the GPURDMA_PEER_* constants.
    pub state: u32,
    /// The name of its endpoint.
    pub name: [c_char; 64],
    /// Reserved. Leave it zero.
    pub reserved: u32,
}
growable!(gpurdma_peer_info);

/// Describes the peer, even if it has been lost. Never blocks. Errors: INVALID_HANDLE, INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_peer_query(
    peer: *mut gpurdma_peer,
    info: *mut gpurdma_peer_info,
) -> gpurdma_status {
    guard(|| {
        let peer = handle::get(peer)?;
        let state = match (peer.is_connected(), peer.check()) {
            (true, _) => GPURDMA_PEER_CONNECTED,
            (false, Ok(())) => GPURDMA_PEER_ADDED,
            (false, Err(_)) => GPURDMA_PEER_LOST,
        };
        let (id, name) = (peer.record().id, args::text_field(&peer.record().name));
        // SAFETY: the header asks for a valid struct.
        unsafe {
            args::answer(info, || Ok(gpurdma_peer_info { struct_size: 0, reserved: 0, id, state, name }))
        }
    })
}

/// Reads the peer's counters, even if it has been lost. Never blocks. Errors: INVALID_HANDLE,
/// INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_peer_counters(
    peer: *mut gpurdma_peer,
    counters: *mut gpurdma_transfer_counters,
) -> gpurdma_status {
    guard(|| {
        let peer = handle::get(peer)?;
        // SAFETY: the header asks for a valid struct.
        unsafe { args::answer(counters, || Ok(peer.counters().into())) }
    })
}

/// Sends a copy of `data` to the peer as a notification, without waiting for any transfer. Never blocks.
///
/// Notifications that you send this way arrive exactly once, and in order.
///
/// Errors: LIMIT beyond GPURDMA_MAX_NOTIFICATION_BYTES; QUEUE_FULL beyond GPURDMA_MAX_PENDING_NOTIFICATIONS;
/// PEER_LOST.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_peer_notify(
    peer: *mut gpurdma_peer,
    data: *const c_void,
    bytes: usize,
) -> gpurdma_status {
    // SAFETY: the header asks for that many bytes.
    guard(|| handle::get(peer)?.notify(unsafe { args::array(data.cast::<u8>(), bytes, "data") }?))
}

/// Connects if necessary, and blocks until the notifications that you have sent so far are certain to arrive,
/// even if this process dies.
///
/// Errors: TIMEOUT, PEER_LOST, UNAVAILABLE, MISMATCH.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_peer_flush(peer: *mut gpurdma_peer, timeout_ms: i64) -> gpurdma_status {
    guard(|| {
        let peer = handle::get(peer)?;
        peer.flush(&args::deadline(timeout_ms, peer.timeout())?)
    })
}

/// Makes later work on `stream` wait until a total of `count` notifications have arrived from the peer. Never
/// blocks.
///
/// The stream also continues if the peer is lost, or after the endpoint's timeout. So receive the
/// notifications before you trust the results.
///
/// Errors: PEER_LOST, DEVICE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_peer_precede_stream(
    peer: *mut gpurdma_peer,
    count: u64,
    stream: *mut gpurdma_stream,
) -> gpurdma_status {
    allocating(|| handle::get(peer)?.precede_stream(count, &*handle::get(stream)?))
}
