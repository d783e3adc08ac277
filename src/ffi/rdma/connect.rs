//! Addresses, connecting, and the destinations of datagrams.

use std::ffi::c_void;

use super::domain::gpurdma_domain;
use super::growable;
use super::nic::gpurdma_nic;
use super::qp::gpurdma_qp;
use crate::error::Result;
use crate::ffi::args;
use crate::ffi::guard::{allocating, create, guard};
use crate::ffi::handle::{self, handle_kind};
use crate::ffi::status::gpurdma_status;
use crate::rdma::abi::*;
use crate::rdma::{AddressHandle, QpAddress};

/// Everything that a peer needs to connect to a queue pair. You can send these bytes to any machine, in any
/// way.
#[repr(C)]
pub struct gpurdma_address {
    /// A versioned format with a checksum.
    pub bytes: [u8; 64],
}

fn parse(address: Option<&gpurdma_address>) -> Result<QpAddress> {
    QpAddress::from_bytes(&args::required(address, "the address")?.bytes)
}

/// Gets the queue pair's address, to send to a peer. Allowed in any state. Blocks briefly.
/// Errors: UNAVAILABLE if the port has no GID; NETWORK.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_qp_export(
    qp: *mut gpurdma_qp,
    address: Option<&mut gpurdma_address>,
) -> gpurdma_status {
    guard(|| {
        args::required(address, "address")?.bytes = handle::get(qp)?.address()?.to_bytes();
        Ok(())
    })
}

/// Connects a queue pair to `peer`, taking it from RESET or INIT to RTS. The library chooses the port, GID
/// and MTU. The peer must make the same call. Blocks while the route is resolved.
///
/// `peer` may be null for UD and raw packet queue pairs. On UD, it is the destination of requests that have
/// no `ah`.
///
/// The attributes that the mask of `overrides` selects replace the library's choices. `overrides` may be
/// null. Of its route, only the service level, rate, flow label, hop limit and traffic class are used. By
/// default, an RC send retries for about 4 s if the peer has not connected yet, and indefinitely if the peer
/// has not posted a receive.
///
/// Errors: FORMAT; MISMATCH if the peer has a different type, provider, link layer or version; those of
/// gpurdma_qp_modify().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_qp_connect(
    qp: *mut gpurdma_qp,
    peer: Option<&gpurdma_address>,
    overrides: *const gpurdma_qp_attributes,
) -> gpurdma_status {
    allocating(|| {
        // SAFETY: the header asks for a valid struct or null.
        let (pair, overrides) = (handle::get(qp)?, unsafe { args::options(overrides) }?);
        if peer.is_some() { pair.connect(&parse(peer)?, &overrides) } else { pair.activate(&overrides) }
    })
}

/// The decoded contents of a queue pair's address.
#[repr(C)]
pub struct gpurdma_address_info {
    /// Set this to the struct's sizeof.
    pub struct_size: usize,
    /// One of GPURDMA_QP_RC to GPURDMA_QP_XRC_RECEIVE.
    pub qp_type: u32,
    /// The queue pair's number.
    pub qp_number: u32,
    /// Its first packet sequence number, if it is connected with gpurdma_qp_connect().
    pub psn: u32,
    /// UD: its Q_Key.
    pub qkey: u32,
    /// Its port's MTU, in bytes.
    pub mtu: u32,
    /// How many incoming reads and atomics it can serve at once.
    pub max_dest_rd_atomic: u32,
    /// The route to it from the device that you passed.
    pub route: gpurdma_route,
}
growable!(gpurdma_address_info);

/// Decodes a peer's address, for gpurdma_qp_modify(), gpurdma_ah_create() and datagrams. Blocks briefly.
///
/// Errors: FORMAT; MISMATCH if it has a different provider, link layer or version.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_address_parse(
    nic: *mut gpurdma_nic,
    address: Option<&gpurdma_address>,
    info: *mut gpurdma_address_info,
) -> gpurdma_status {
    guard(|| {
        let (nic, peer) = (handle::get(nic)?, parse(address)?);
        let answer = gpurdma_address_info {
            struct_size: 0,
            qp_type: peer.qp_type as u32,
            qp_number: peer.qp_number,
            psn: peer.psn,
            qkey: peer.qkey,
            mtu: peer.mtu.into(),
            max_dest_rd_atomic: peer.max_dest_rd_atomic.into(),
            route: nic.route_to(&peer)?,
        };
        // SAFETY: the header asks for a valid struct.
        unsafe { args::answer(info, || Ok(answer)) }
    })
}

handle_kind!(gpurdma_ah => AddressHandle);

/// Creates an address handle, which the caller destroys. Blocks while the route is resolved.
///
/// Errors: INVALID_ARGUMENT; TIMEOUT or NETWORK if there is no route.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_ah_create(
    domain: *mut gpurdma_domain,
    route: Option<&gpurdma_route>,
    ah: Option<&mut *mut gpurdma_ah>,
) -> gpurdma_status {
    create(ah, || AddressHandle::new(&*handle::get(domain)?, args::required(route, "route")?))
}

/// Creates an address handle for replying to a datagram, from its completion and the first GPURDMA_GRH_BYTES
/// of its receive buffer.
///
/// `header` points to those bytes, and must be in host memory.
///
/// Errors: as for gpurdma_ah_create().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_ah_create_reply(
    domain: *mut gpurdma_domain,
    completion: Option<&gpurdma_completion>,
    header: *const c_void,
    ah: Option<&mut *mut gpurdma_ah>,
) -> gpurdma_status {
    create(ah, || {
        let (domain, completion) = (handle::get(domain)?, args::required(completion, "completion")?);
        // SAFETY: the header asks for that many bytes.
        AddressHandle::reply(
            &domain,
            completion,
            args::required(unsafe { header.cast::<[u8; 40]>().as_ref() }, "header")?,
        )
    })
}

/// Destroys the address handle. Poll the completions of its requests first: some cards read it until then.
///
/// Blocks briefly. Errors: INVALID_HANDLE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_ah_destroy(ah: *mut gpurdma_ah) -> gpurdma_status {
    guard(|| handle::destroy(ah))
}

/// Gets the `struct ibv_ah *`, which is valid while the handle is. It is null on shm. Never blocks.
/// Errors: INVALID_HANDLE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_ah_raw(ah: *mut gpurdma_ah, raw: Option<&mut *mut c_void>) -> gpurdma_status {
    guard(|| {
        *args::required(raw, "raw")? = handle::get(ah)?.raw();
        Ok(())
    })
}
