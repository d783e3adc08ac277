//! Endpoints, and the notifications that they receive.

use std::ffi::{c_char, c_int};
use std::time::Duration;

use super::gpurdma_transfer_counters;
use crate::error::{Result, bail, error};
use crate::ffi::args;
use crate::ffi::context::gpurdma_context;
use crate::ffi::guard::{create, guard};
use crate::ffi::handle::{self, handle_kind};
use crate::ffi::rdma::growable;
use crate::ffi::status::gpurdma_status;
use crate::rdma::abi::gpurdma_qp_attributes;
use crate::sync::wait::Deadline;
use crate::transfer::{self, Config, Endpoint, Notification, PeerEvent, Transport};

/// A process's end of one-sided transfers. It has a name, a listening socket and a background thread. Its
/// peers can come and go.
pub struct gpurdma_endpoint;
handle_kind!(gpurdma_endpoint => Endpoint);

/// What carries the data between two endpoints: a GPURDMA_TRANSPORT_*.
pub type gpurdma_transport = i32;
/// The transport that the environment variable GPURDMA_TRANSPORT names. If that is unset, each peer uses the
/// first of SHM, VERBS and LIBFABRIC that can reach it.
pub const GPURDMA_TRANSPORT_AUTO: gpurdma_transport = 0;
/// Shared memory and CUDA IPC, between the processes of one user on one host.
pub const GPURDMA_TRANSPORT_SHM: gpurdma_transport = 1;
/// InfiniBand and RoCE cards, through libibverbs.
pub const GPURDMA_TRANSPORT_VERBS: gpurdma_transport = 2;
/// EFA, Slingshot or plain TCP, through libfabric.
pub const GPURDMA_TRANSPORT_LIBFABRIC: gpurdma_transport = 3;

/// The most peers of an endpoint.
pub const GPURDMA_MAX_PEERS: u32 = 4096;
/// The most pieces in a list.
pub const GPURDMA_MAX_PIECES: u32 = 4194304;
/// The most bytes in a notification.
pub const GPURDMA_MAX_NOTIFICATION_BYTES: u32 = 4096;
/// The most notifications that you can have sent to one peer before it receives them. Room is freed 256 at a
/// time.
pub const GPURDMA_MAX_PENDING_NOTIFICATIONS: u32 = 4096;

const _: () = assert!(
    GPURDMA_MAX_PEERS as usize == transfer::MAX_PEERS
        && GPURDMA_MAX_PIECES as usize == transfer::MAX_PIECES
        && GPURDMA_MAX_NOTIFICATION_BYTES as usize == transfer::MAX_NOTIFICATION_BYTES
        && GPURDMA_MAX_PENDING_NOTIFICATIONS as u64 == transfer::MAX_PENDING_NOTIFICATIONS
);

/// Options. Leave a field zero to get its default.
#[repr(C)]
pub struct gpurdma_endpoint_options {
    /// Set this to the struct's sizeof.
    pub struct_size: usize,
    /// Requires this transport for all peers.
    pub transport: gpurdma_transport,
    /// The TCP port to listen on. 0 means any free port.
    pub port: u32,
    /// The interface, host name or IP address to listen on. Null means GPURDMA_LISTEN, or else all.
    pub listen: *const c_char,
    /// The secret that both sides of gpurdma_endpoint_connect() must share. Null means GPURDMA_TOKEN, or else
    /// no token.
    pub token: *const c_char,
    /// The RDMA cards to use, such as "mlx5_0,mlx5_1". Null means GPURDMA_NIC, or else all.
    pub cards: *const c_char,
    /// Prefers the cards closest to this context's GPU. May be null.
    pub near: *mut gpurdma_context,
    /// The endpoint's own timeout, for calls that pass GPURDMA_TIMEOUT_DEFAULT or have no timeout argument. 0
    /// means the environment variable GPURDMA_TIMEOUT_MS, or five minutes if that is unset.
    pub timeout_ms: i64,
    /// How long a peer's host may be unreachable before the peer counts as lost. The default is 30 s.
    pub outage_ms: i64,
    /// Attributes for the endpoint's queue pairs, as in gpurdma_qp_connect(). May be null.
    pub overrides: *const gpurdma_qp_attributes,
}
growable!(gpurdma_endpoint_options);

/// # Safety
/// `name` is a C string. `options` is null or a valid struct, and so is all that it points at.
unsafe fn parse_config(name: *const c_char, options: *const gpurdma_endpoint_options) -> Result<Config> {
    // SAFETY: the options are null or a valid struct, and so is all that they point at.
    unsafe {
        let options = args::options(options)?;
        let text = |text: *const c_char, what| {
            (!text.is_null()).then(|| args::text(text, what).map(String::from)).transpose()
        };
        let time = |milliseconds| args::timeout(milliseconds).map(|time| time.filter(|time| !time.is_zero()));
        let transport = match options.transport {
            GPURDMA_TRANSPORT_AUTO => None,
            GPURDMA_TRANSPORT_SHM => Some(Transport::Shm),
            GPURDMA_TRANSPORT_VERBS => Some(Transport::Verbs),
            GPURDMA_TRANSPORT_LIBFABRIC => Some(Transport::Libfabric),
            other => bail!(InvalidArgument, "{other} is not a GPURDMA_TRANSPORT_*"),
        };
        Ok(Config {
            name: args::text(name, "the name")?.into(),
            transport,
            listen: text(options.listen, "listen")?,
            port: args::port(options.port)?,
            token: text(options.token, "the token")?,
            cards: text(options.cards, "cards")?,
            near: handle::get_optional(options.near)?.map(|context| context.device()),
            timeout: time(options.timeout_ms)?,
            outage: time(options.outage_ms)?,
            attributes: args::options(options.overrides)?,
        })
    }
}

/// Creates an endpoint, which the caller destroys. Its name has 1 to 63 bytes. Blocks briefly.
///
/// Errors: INVALID_ARGUMENT, LIMIT; IO if it cannot listen; UNAVAILABLE if the transport that was asked for
/// is missing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_endpoint_create(
    name: *const c_char,
    options: *const gpurdma_endpoint_options,
    endpoint: Option<&mut *mut gpurdma_endpoint>,
) -> gpurdma_status {
    // SAFETY: the header asks for C strings, and for valid structs or null.
    create(endpoint, || Endpoint::new(unsafe { parse_config(name, options) }?))
}

/// Destroys the handle. The endpoint closes once all objects that were created from it have been destroyed
/// too.
///
/// Closing blocks for up to 2 s while notifications are still being delivered.
///
/// Errors: INVALID_HANDLE; TIMEOUT if this call closed the endpoint, and a peer may have missed notifications.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_endpoint_destroy(endpoint: *mut gpurdma_endpoint) -> gpurdma_status {
    guard(|| handle::destroy_with(endpoint, Endpoint::close_unless_shared))
}

/// Describes an endpoint.
#[repr(C)]
pub struct gpurdma_endpoint_info {
    /// Set this to the struct's sizeof.
    pub struct_size: usize,
    /// The TCP port that it listens on, or 0 if it takes only peers on this host.
    pub port: u32,
    /// The number of its peers, whether connected or not. Lost peers are not counted.
    pub peer_count: u32,
    /// The number of network cards that it has opened. It opens them when a peer first needs them.
    pub card_count: u32,
    /// Its name.
    pub name: [c_char; 64],
    /// Reserved. Leave it zero.
    pub reserved: u32,
}
growable!(gpurdma_endpoint_info);

/// Describes the endpoint. Never blocks. Errors: INVALID_HANDLE, INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_endpoint_query(
    endpoint: *mut gpurdma_endpoint,
    info: *mut gpurdma_endpoint_info,
) -> gpurdma_status {
    guard(|| {
        let endpoint = handle::get(endpoint)?;
        let answer = gpurdma_endpoint_info {
            struct_size: 0,
            reserved: 0,
            port: endpoint.address().port().into(),
            peer_count: endpoint.peer_count() as u32,
            card_count: endpoint.card_counters().len() as u32,
            name: args::text_field(endpoint.address().name()),
        };
        // SAFETY: the header asks for a valid struct.
        unsafe { args::answer(info, || Ok(answer)) }
    })
}

/// The name of a card, or of a network interface.
#[repr(C)]
pub struct gpurdma_card_name {
    /// Such as "mlx5_0" or "eth0".
    pub name: [c_char; 64],
}

/// Gets the name and the counters of one card. `index` must be less than the endpoint's `card_count`. Never
/// blocks.
///
/// Errors: INVALID_HANDLE, INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_endpoint_card_counters(
    endpoint: *mut gpurdma_endpoint,
    index: u32,
    name: Option<&mut gpurdma_card_name>,
    counters: *mut gpurdma_transfer_counters,
) -> gpurdma_status {
    guard(|| {
        let (all, name) = (handle::get(endpoint)?.card_counters(), args::required(name, "name")?);
        // SAFETY: the header asks for a valid struct.
        unsafe {
            args::answer(counters, || {
                let missing = || {
                    error!(InvalidArgument, "there is no card {index}; the endpoint has opened {}", all.len())
                };
                let (text, found) = all.get(index as usize).ok_or_else(missing)?;
                name.name = args::text_field(text);
                Ok((*found).into())
            })
        }
    })
}

/// Everything that another endpoint needs to add this one as a peer. It contains a secret: anyone who has it
/// can access the published memory.
#[repr(C)]
pub struct gpurdma_endpoint_address {
    /// A versioned format with a checksum. You can send it to any machine, in any way.
    pub bytes: [u8; 256],
}

/// Gets the endpoint's address, which is valid for as long as the endpoint lives. Never blocks.
///
/// Errors: INVALID_HANDLE, INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_endpoint_export(
    endpoint: *mut gpurdma_endpoint,
    address: Option<&mut gpurdma_endpoint_address>,
) -> gpurdma_status {
    guard(|| {
        args::required(address, "address")?.bytes = handle::get(endpoint)?.address().to_bytes();
        Ok(())
    })
}

/// A peer has sent these bytes.
pub const GPURDMA_NOTIFICATION_MESSAGE: u32 = 1;
/// A peer has been lost. This comes after all of its delivered messages. `bytes` holds a C string that gives
/// the reason.
pub const GPURDMA_NOTIFICATION_PEER_LOST: u32 = 2;

/// A message from a peer, or the news that a peer has been lost.
#[repr(C)]
pub struct gpurdma_notification {
    /// The `id` in the peer's gpurdma_peer_info.
    pub peer_id: u64,
    /// One of the GPURDMA_NOTIFICATION_* constants.
    pub kind: u32,
    /// The number of valid bytes in `bytes`.
    pub length: u32,
    /// The peer's name.
    pub peer_name: [c_char; 64],
    /// What the peer sent.
    pub bytes: [u8; 4096],
}

fn receive(endpoint: &Endpoint, deadline: &Deadline, out: &mut gpurdma_notification) -> bool {
    let Some(Notification { peer, event }) = endpoint.receive_unless(deadline, || false) else {
        return false;
    };
    let (kind, bytes) = match event {
        PeerEvent::Message(bytes) => (GPURDMA_NOTIFICATION_MESSAGE, bytes),
        PeerEvent::PeerLost(cause) => {
            let text = args::text_field::<1024>(&cause.to_string()).map(|byte| byte as u8);
            (
                GPURDMA_NOTIFICATION_PEER_LOST,
                text.split_inclusive(|&byte| byte == 0).next().unwrap_or(&[]).into(),
            )
        }
    };
    (out.peer_id, out.kind, out.length) = (peer.id, kind, bytes.len() as u32);
    out.peer_name = args::text_field(&peer.name);
    out.bytes[..bytes.len()].copy_from_slice(&bytes);
    true
}

/// Blocks until there is a notification from any peer, and takes it.
///
/// If it was attached to a transfer, that transfer's data has arrived, and is visible to kernels that you
/// launch from now on.
///
/// Errors: TIMEOUT, INVALID_HANDLE, INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_endpoint_receive(
    endpoint: *mut gpurdma_endpoint,
    timeout_ms: i64,
    notification: Option<&mut gpurdma_notification>,
) -> gpurdma_status {
    guard(|| {
        let (endpoint, out) = (handle::get(endpoint)?, args::required(notification, "notification")?);
        let deadline = args::deadline(timeout_ms, endpoint.timeout())?;
        if receive(&endpoint, &deadline, out) { Ok(()) } else { Err(deadline.missed("a notification")) }
    })
}

/// Takes a notification if there is one, and sets `found` to whether there was. Never blocks.
///
/// Errors: INVALID_HANDLE, INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_endpoint_poll(
    endpoint: *mut gpurdma_endpoint,
    notification: Option<&mut gpurdma_notification>,
    found: Option<&mut bool>,
) -> gpurdma_status {
    guard(|| {
        let (endpoint, found) = (handle::get(endpoint)?, args::required(found, "found")?);
        *found = receive(
            &endpoint,
            &Deadline::after(Duration::ZERO),
            args::required(notification, "notification")?,
        );
        Ok(())
    })
}

/// Gets a file descriptor for an event loop. The endpoint owns it. Never blocks.
///
/// It becomes readable when a notification arrives, a transfer finishes, or a peer that was full has room for
/// notifications again. Then call gpurdma_endpoint_poll() until it finds nothing, which clears the descriptor,
/// and after that poll your transfers. Do not read it.
///
/// Errors: INVALID_HANDLE, INVALID_ARGUMENT, IO.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_endpoint_fd(
    endpoint: *mut gpurdma_endpoint,
    fd: Option<&mut c_int>,
) -> gpurdma_status {
    guard(|| {
        *args::required(fd, "fd")? = handle::get(endpoint)?.fd()?;
        Ok(())
    })
}
