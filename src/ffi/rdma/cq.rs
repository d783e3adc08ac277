//! Completion queues.

use std::ffi::{c_char, c_int, c_void};
use std::os::fd::AsRawFd;

use super::nic::gpurdma_nic;
use super::{growable, parse_kind};
use crate::ffi::args;
use crate::ffi::guard::{create, guard, quick_guard};
use crate::ffi::handle::{self, handle_kind};
use crate::ffi::status::gpurdma_status;
use crate::rdma::abi::*;
use crate::rdma::{CompletionQueue, CqOptions, status_text};

/// A completion queue. It has an entry for every slot in its work queues, so it never overflows.
pub struct gpurdma_cq;
handle_kind!(gpurdma_cq => CompletionQueue, biased: true);

/// Put the card's timestamp in each completion.
pub const GPURDMA_CQ_TIMESTAMPS: u32 = 1;

/// Options. Leave a field zero to get its default.
#[repr(C)]
pub struct gpurdma_cq_options {
    /// Set this to the struct's sizeof.
    pub struct_size: usize,
    /// The number of entries, which must be at least the sum of its work queues' depths. With 0, it grows as
    /// you create them.
    pub depth: u32,
    /// One of the GPURDMA_KIND_* constants.
    pub kind: u32,
    /// The completion vector, which selects the interrupt for its events.
    pub vector: u32,
    /// GPURDMA_CQ_* flags.
    pub flags: u32,
    /// Any value. It is returned in this queue's asynchronous events.
    pub tag: u64,
}

/// Describes a completion queue.
#[repr(C)]
pub struct gpurdma_cq_info {
    /// Set this to the struct's sizeof.
    pub struct_size: usize,
    /// The number of entries.
    pub depth: u32,
    /// How many of them are reserved for its work queues.
    pub taken: u32,
    /// GPURDMA_KIND_BASIC or GPURDMA_KIND_EXTENDED.
    pub kind: u32,
    /// Reserved. Leave it zero.
    pub reserved: u32,
    /// The `struct ibv_cq *`, valid while the handle is. Null on shm.
    pub raw: *mut c_void,
}
growable!(gpurdma_cq_options, gpurdma_cq_info);

/// Creates a completion queue, which the caller destroys. `options` may be null. Blocks briefly.
///
/// Errors: LIMIT, UNSUPPORTED, INVALID_ARGUMENT, OUT_OF_MEMORY, IO, NETWORK.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_cq_create(
    nic: *mut gpurdma_nic,
    options: *const gpurdma_cq_options,
    cq: Option<&mut *mut gpurdma_cq>,
) -> gpurdma_status {
    create(cq, || {
        let nic = handle::get(nic)?;
        // SAFETY: the header asks for a valid struct or null.
        let gpurdma_cq_options { depth, kind, vector, flags, tag, .. } = unsafe { args::options(options) }?;
        let timestamps = args::flags(flags, GPURDMA_CQ_TIMESTAMPS, "flags")? != 0;
        CompletionQueue::new(&nic, &CqOptions { depth, kind: parse_kind(kind)?, timestamps, vector, tag })
    })
}

/// Destroys the handle. Its queue pairs keep the queue alive. May block briefly. Errors: INVALID_HANDLE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_cq_destroy(cq: *mut gpurdma_cq) -> gpurdma_status {
    guard(|| handle::destroy(cq))
}

/// Describes the queue. Never blocks. Errors: INVALID_HANDLE, INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_cq_query(cq: *mut gpurdma_cq, info: *mut gpurdma_cq_info) -> gpurdma_status {
    guard(|| {
        let cq = handle::get(cq)?;
        let (room, kind) = (cq.room(), cq.kind() as u32);
        let answer = gpurdma_cq_info {
            struct_size: 0,
            depth: room.depth,
            taken: room.reserved,
            kind,
            reserved: 0,
            raw: cq.raw(),
        };
        // SAFETY: the header asks for a valid struct.
        unsafe { args::answer(info, || Ok(answer)) }
    })
}

/// Changes the queue's depth, without losing completions. Blocks briefly.
///
/// Errors: INVALID_ARGUMENT if its work queues need more entries; LIMIT, UNSUPPORTED, NETWORK.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_cq_resize(cq: *mut gpurdma_cq, depth: u32) -> gpurdma_status {
    guard(|| handle::get(cq)?.resize(depth))
}

/// Takes up to `capacity` completions, oldest first, and frees their requests' queue slots. Never blocks.
///
/// A failed request does not make this call fail, so check each completion's `status`.
///
/// Errors: NETWORK, DEVICE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_cq_poll(
    cq: *mut gpurdma_cq,
    capacity: usize,
    completions: *mut gpurdma_completion,
    count: Option<&mut usize>,
) -> gpurdma_status {
    quick_guard(move || {
        let (cq, count) = (handle::get_biased(cq)?, args::required(count, "count")?);
        // SAFETY: the header asks for that much room.
        *count = cq.poll(unsafe { args::array_mut(completions, capacity, "completions") }?)?;
        Ok(())
    })
}

/// Like gpurdma_cq_poll(), but blocks until there is at least one completion. It spins for 0.1 ms, and then
/// sleeps.
///
/// `count` may be null if `capacity` is 1. It uses the queue's file descriptor, so if you also wait on that
/// yourself, call gpurdma_cq_arm() again afterwards.
///
/// Errors: TIMEOUT, NETWORK, DEVICE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_cq_wait(
    cq: *mut gpurdma_cq,
    timeout_ms: i64,
    capacity: usize,
    completions: *mut gpurdma_completion,
    count: Option<&mut usize>,
) -> gpurdma_status {
    guard(|| {
        let (cq, mut unasked) = (handle::get(cq)?, 0);
        let count = args::required(count.or((capacity == 1).then_some(&mut unasked)), "count")?;
        *count = 0;
        // SAFETY: the header asks for that much room.
        let completions = unsafe { args::array_mut(completions, capacity, "completions") }?;
        *count = cq.wait(completions, &args::deadline(timeout_ms, cq.timeout())?)?;
        Ok(())
    })
}

/// Gets a file descriptor for poll(). After gpurdma_cq_arm(), the next completion makes it readable. Do not
/// read or close it.
///
/// Never blocks. Errors: INVALID_HANDLE, IO.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_cq_fd(cq: *mut gpurdma_cq, fd: Option<&mut c_int>) -> gpurdma_status {
    guard(|| {
        *args::required(fd, "fd")? = handle::get(cq)?.fd()?.as_raw_fd();
        Ok(())
    })
}

/// Only failures and messages sent with GPURDMA_SEND_SOLICITED make the file descriptor readable.
pub const GPURDMA_ARM_SOLICITED_ONLY: u32 = 1;

/// Clears the queue's file descriptor, and arms it so that the next completion makes it readable. Never
/// blocks.
///
/// It also becomes readable when a send queue that gave QUEUE_FULL has room again. To miss no completion, arm
/// the queue, poll until it is empty, and only then sleep. Wake-ups can be spurious.
///
/// Errors: INVALID_ARGUMENT, NETWORK, IO.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_cq_arm(cq: *mut gpurdma_cq, flags: u32) -> gpurdma_status {
    guard(|| handle::get(cq)?.arm(args::flags(flags, GPURDMA_ARM_SOLICITED_ONLY, "flags")? != 0))
}

/// Returns the meaning and the likely cause of a GPURDMA_WC_* status. The text is static. Never blocks or
/// fails.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_completion_status_text(status: u32) -> *const c_char {
    status_text(status).as_ptr()
}

/// Turns a failed completion into a status and a message. Never blocks.
///
/// Errors: PEER_LOST if the peer does not answer; NETWORK for any other failure.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_completion_check(completion: Option<&gpurdma_completion>) -> gpurdma_status {
    guard(|| args::required(completion, "completion")?.check())
}
