//! Queue pairs and their states.

use std::ffi::c_void;
use std::sync::Arc;

use super::cq::gpurdma_cq;
use super::domain::{gpurdma_domain, gpurdma_xrc_domain};
use super::srq::gpurdma_srq;
use super::{growable, parse_kind};
use crate::error::{Result, error};
use crate::ffi::args;
use crate::ffi::guard::{create, guard};
use crate::ffi::handle::{self, HandleKind, handle_kind};
use crate::ffi::status::gpurdma_status;
use crate::rdma::abi::*;
use crate::rdma::{
    Attributes, QpOptions, QpType, QueuePair, Queues, TransitionError, attributes_from_raw, rule,
};

/// A queue pair: a send queue and a receive queue.
pub struct gpurdma_qp;
handle_kind!(gpurdma_qp => QueuePair, biased: true);

/// Every send request gives a completion, as if it had GPURDMA_SEND_SIGNALED.
pub const GPURDMA_QP_SIGNAL_ALL: u32 = 1;

/// Options. Leave a field zero to get its default.
#[repr(C)]
pub struct gpurdma_qp_options {
    /// Set this to the struct's sizeof.
    pub struct_size: usize,
    /// One of GPURDMA_QP_RC to GPURDMA_QP_XRC_RECEIVE.
    pub qp_type: u32,
    /// One of the GPURDMA_KIND_* constants.
    pub kind: u32,
    /// The most send requests in flight. The default is 128.
    pub send_depth: u32,
    /// The most receives in flight. The default is 128.
    pub receive_depth: u32,
    /// The most buffers in one send request. The default is 1.
    pub max_send_buffers: u32,
    /// The most buffers in one receive. The default is 1.
    pub max_receive_buffers: u32,
    /// The most bytes of inline data in one request.
    pub max_inline: u32,
    /// The most bytes in a TSO header.
    pub max_tso_header: u32,
    /// The opcodes to allow, as `1 << opcode` for each GPURDMA_WR_*. The default allows all except FLUSH,
    /// ATOMIC_WRITE, and memory window operations on UC. On an RDMA card it also leaves out BIND and
    /// INVALIDATE, which make every request larger.
    pub operations: u32,
    /// GPURDMA_QP_SIGNAL_ALL, or 0.
    pub flags: u32,
    /// The completion queue for receives. Null means the same one as for sends.
    pub receive_cq: *mut gpurdma_cq,
    /// For RC and UD, a shared receive queue to use instead of the queue pair's own. May be null.
    pub srq: *mut gpurdma_srq,
    /// For XRC_RECEIVE, the queue pair's XRC domain.
    pub xrc_domain: *mut gpurdma_xrc_domain,
    /// Any value. It is returned in this queue's asynchronous events.
    pub tag: u64,
}
growable!(gpurdma_qp_options);

fn parse_type(qp_type: u32) -> Result<QpType> {
    let known = QpType::ALL.get(qp_type as usize).copied();
    known.ok_or_else(|| error!(InvalidArgument, "{qp_type} is not a type of queue pair"))
}

fn shared<K: HandleKind>(handle: *mut K) -> Result<Option<Arc<K::Object>>> {
    Ok(handle::get_optional(handle)?.as_deref().cloned())
}

/// Creates a queue pair in RESET, which the caller destroys. Blocks briefly.
///
/// `options` may be null, and for XRC_RECEIVE so may `cq`.
///
/// Errors: LIMIT, also if a completion queue does not have enough entries; UNSUPPORTED, INVALID_ARGUMENT,
/// OUT_OF_MEMORY, NETWORK.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_qp_create(
    domain: *mut gpurdma_domain,
    cq: *mut gpurdma_cq,
    options: *const gpurdma_qp_options,
    qp: Option<&mut *mut gpurdma_qp>,
) -> gpurdma_status {
    create(qp, || {
        let (domain, send) = (handle::get(domain)?, shared(cq)?);
        // SAFETY: the header asks for a valid struct or null.
        let given = unsafe { args::options(options) }?;
        let queues = Queues {
            send,
            receive: shared(given.receive_cq)?,
            shared: shared(given.srq)?,
            xrc: shared(given.xrc_domain)?,
        };
        let options = QpOptions {
            qp_type: parse_type(given.qp_type)?,
            kind: parse_kind(given.kind)?,
            send_depth: given.send_depth,
            receive_depth: given.receive_depth,
            max_send_buffers: given.max_send_buffers,
            max_receive_buffers: given.max_receive_buffers,
            max_inline: given.max_inline,
            max_tso_header: given.max_tso_header,
            operations: given.operations,
            signal_all: args::flags(given.flags, GPURDMA_QP_SIGNAL_ALL, "flags")? != 0,
            tag: given.tag,
        };
        QueuePair::new(&domain, &queues, &options)
    })
}

/// Destroys the queue pair, and blocks until nothing can access the buffers of its requests.
///
/// Unfinished requests may produce no completions. A receive that it has already taken from a shared receive
/// queue still completes.
///
/// Errors: INVALID_HANDLE; TIMEOUT if an shm peer is stopped in the middle of a copy on GPU memory. The
/// handle is then destroyed, but the peer may still access that memory.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_qp_destroy(qp: *mut gpurdma_qp) -> gpurdma_status {
    guard(|| handle::destroy_last(qp, |pair| pair.close()))
}

/// Gets the queue pair's number, its current state and its actual sizes. Blocks briefly.
/// Errors: INVALID_ARGUMENT, NETWORK.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_qp_query(qp: *mut gpurdma_qp, info: *mut gpurdma_qp_info) -> gpurdma_status {
    // SAFETY: the header asks for a valid struct.
    guard(|| handle::get(qp).and_then(|pair| unsafe { args::answer(info, || pair.info()) }))
}

/// Reads at least the GPURDMA_ATTR_* attributes in `mask`. Blocks briefly. Errors: INVALID_ARGUMENT, NETWORK.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_qp_query_attributes(
    qp: *mut gpurdma_qp,
    mask: u32,
    attributes: *mut gpurdma_qp_attributes,
) -> gpurdma_status {
    // SAFETY: the header asks for a valid struct.
    guard(|| handle::get(qp).and_then(|pair| unsafe { args::answer(attributes, || pair.query(mask)) }))
}

fn modify(
    qp: *mut gpurdma_qp,
    attributes: impl FnOnce() -> Result<Attributes>,
    outputs: [Option<&mut u32>; 2],
) -> Result<()> {
    let mut refusal = None;
    let result = handle::get(qp).and_then(|pair| pair.modify(&attributes()?, &mut refusal));
    let masks = if let Some(TransitionError::Attributes { missing, forbidden, .. }) = refusal {
        [missing, forbidden]
    } else {
        [0; 2]
    };
    outputs
        .into_iter()
        .zip(masks)
        .for_each(|(output, mask)| output.into_iter().for_each(|output| *output = mask));
    result
}

/// Sets the attributes that the struct's `mask` selects, following Linux's rules for state transitions.
/// Blocks while a route is resolved.
///
/// If the call is rejected, `missing` and `forbidden` get the masks of the offending attributes. Otherwise
/// they get 0. Either may be null.
///
/// A transition to ERR or RESET blocks and times out like gpurdma_qp_destroy(). You can repeat it after a
/// timeout.
///
/// Errors: WRONG_STATE if there is no such transition; INVALID_ARGUMENT; TIMEOUT or NETWORK if there is no
/// route.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_qp_modify(
    qp: *mut gpurdma_qp,
    attributes: *const gpurdma_qp_attributes,
    missing: Option<&mut u32>,
    forbidden: Option<&mut u32>,
) -> gpurdma_status {
    guard(|| {
        let read = || {
            args::required((!attributes.is_null()).then_some(()), "attributes")?;
            // SAFETY: the header asks for a valid struct.
            unsafe { args::options(attributes) }
        };
        modify(qp, read, [missing, forbidden])
    })
}

/// Like gpurdma_qp_modify(), but takes a `struct ibv_qp_attr` and its mask, such as those from
/// rdma_init_qp_attr.
///
/// Errors: as for gpurdma_qp_modify().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_qp_modify_raw(
    qp: *mut gpurdma_qp,
    ibv_qp_attr: *const c_void,
    mask: u32,
    missing: Option<&mut u32>,
    forbidden: Option<&mut u32>,
) -> gpurdma_status {
    // SAFETY: the header asks for that struct.
    guard(|| modify(qp, || unsafe { attributes_from_raw(ibv_qp_attr, mask) }, [missing, forbidden]))
}

/// Gets the masks of the GPURDMA_ATTR_* attributes that a state transition requires, and of those that it
/// also allows. Never blocks.
///
/// Errors: WRONG_STATE if there is no such transition; INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_qp_transition(
    qp_type: u32,
    from_state: u32,
    to_state: u32,
    required: Option<&mut u32>,
    optional: Option<&mut u32>,
) -> gpurdma_status {
    guard(|| {
        let (required, optional) =
            (args::required(required, "required")?, args::required(optional, "optional")?);
        let (qp_type, from, to) = (parse_type(qp_type)?, from_state, to_state);
        (*required, *optional) =
            rule(qp_type, from, to).ok_or(TransitionError::NoSuchTransition { qp_type, from, to })?;
        Ok(())
    })
}

fn set_multicast(qp: *mut gpurdma_qp, group: Option<&gpurdma_route>, member: bool) -> Result<()> {
    let (pair, group) = (handle::get(qp)?, args::required(group, "group")?);
    pair.set_multicast(&group.gid, group.lid, member)
}

/// Attaches a UD queue pair to the multicast group that has this route's `gid` and `lid`. Blocks briefly.
///
/// Errors: UNSUPPORTED, INVALID_ARGUMENT, NETWORK.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_qp_attach_multicast(
    qp: *mut gpurdma_qp,
    group: Option<&gpurdma_route>,
) -> gpurdma_status {
    guard(|| set_multicast(qp, group, true))
}

/// Undoes gpurdma_qp_attach_multicast(), as destroying the queue pair does. Errors: as for that call.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_qp_detach_multicast(
    qp: *mut gpurdma_qp,
    group: Option<&gpurdma_route>,
) -> gpurdma_status {
    guard(|| set_multicast(qp, group, false))
}

/// Lets a raw packet queue pair receive the frames that are sent to the 6-byte address `mac`, until it is
/// destroyed.
///
/// The queue pair must be in INIT or a later state. Blocks briefly. Errors: WRONG_STATE, UNSUPPORTED,
/// INVALID_ARGUMENT, NETWORK.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_qp_attach_mac(qp: *mut gpurdma_qp, mac: *const u8) -> gpurdma_status {
    // SAFETY: the header asks for 6 bytes.
    guard(|| handle::get(qp)?.steer(args::required(unsafe { mac.cast::<[u8; 6]>().as_ref() }, "mac")?))
}
