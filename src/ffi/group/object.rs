//! Joining, describing, shrinking and leaving a group.

use std::ffi::c_char;
use std::sync::Arc;

use crate::error::{Result, bail, error};
use crate::ffi::args::{self, Growable};
use crate::ffi::context::{gpurdma_context, gpurdma_device_kind, own_timeout, parse_kind};
use crate::ffi::guard::{create, guard};
use crate::ffi::handle::{self, handle_kind};
use crate::ffi::status::gpurdma_status;
use crate::group::{Engine, Group, GroupOptions};

/// A fixed set of processes, called ranks, that run collectives and exchange messages, like an NCCL or MPI
/// communicator.
///
/// All ranks must make the same collective calls in the same order, so make them from one thread at a time. A
/// lost rank, a timeout or mismatched calls break the group: every later call on every rank gives that error.
/// To recover, call gpurdma_group_shrink().
///
/// A failed call leaves its inputs unchanged, so you can repeat it. Its outputs are unspecified. An in-place
/// reduction needs extra memory to preserve its input. If that could not be allocated, the error message
/// tells you to fill the input again.
pub struct gpurdma_group;
handle_kind!(gpurdma_group => Group);

/// The back end that moves a group's data: a GPURDMA_ENGINE_*.
pub type gpurdma_engine = i32;
/// The engine that the environment variable GPURDMA_ENGINE names. If that is unset, the first of NCCL, the
/// built-in engine and MPI that can connect all ranks. A group made with gpurdma_mpi.h prefers MPI to
/// libfabric.
pub const GPURDMA_ENGINE_AUTO: gpurdma_engine = 0;
/// The built-in engine: shared memory within a host, and verbs or libfabric between hosts.
pub const GPURDMA_ENGINE_QUEUE_PAIRS: gpurdma_engine = 1;
/// NCCL, loaded at run time. Each rank needs its own GPU.
pub const GPURDMA_ENGINE_NCCL: gpurdma_engine = 2;
/// The program's MPI library, through gpurdma_mpi.h.
pub const GPURDMA_ENGINE_MPI: gpurdma_engine = 3;

const ENGINES: [(gpurdma_engine, Engine); 3] = [
    (GPURDMA_ENGINE_QUEUE_PAIRS, Engine::QueuePairs),
    (GPURDMA_ENGINE_NCCL, Engine::Nccl),
    (GPURDMA_ENGINE_MPI, Engine::Mpi),
];

/// Pass collectives to NCCL without checking that all ranks made the same call. That check costs a blocking call a
/// round of messages, and a non-blocking call a copy of its output.
pub const GPURDMA_GROUP_UNCHECKED_NCCL: u32 = 1;

/// Options. Leave a field zero to get its default.
#[repr(C)]
pub struct gpurdma_group_options {
    /// Set this to the struct's sizeof.
    pub struct_size: usize,
    /// The context whose device and stream the group uses. If it is null, the group creates one.
    pub context: *mut gpurdma_context,
    /// The kind of device for a context that the group creates. A GPU is chosen by local rank.
    pub device: gpurdma_device_kind,
    /// The engine, which must be the same on all ranks.
    pub engine: gpurdma_engine,
    /// The timeout for joining, and for each wait within an operation. 0 and GPURDMA_TIMEOUT_DEFAULT mean the
    /// environment variable GPURDMA_TIMEOUT_MS, or five minutes if that is unset.
    pub timeout_ms: i64,
    /// Rank 0's host. Overrides MASTER_ADDR.
    pub address: *const c_char,
    /// The secret that a rank must know to join. Overrides GPURDMA_TOKEN.
    pub token: *const c_char,
    /// Rank 0's port. Overrides MASTER_PORT.
    pub port: u32,
    /// GPURDMA_GROUP_* flags, the same on all ranks.
    pub flags: u32,
}
// SAFETY: plain integers and pointers.
unsafe impl Growable for gpurdma_group_options {}

/// # Safety
/// `options` is a valid struct or null.
pub(super) unsafe fn parse_options(options: *const gpurdma_group_options) -> Result<GroupOptions> {
    // SAFETY: `options` is null or has `struct_size` bytes.
    let options = unsafe { args::options(options) }?;
    let text = |pointer: *const c_char, name| {
        // SAFETY: the header asks for C strings.
        (!pointer.is_null())
            .then(|| unsafe { args::text(pointer, name) }.map(|text| text.trim().to_owned()))
            .transpose()
    };
    let engine = match ENGINES.iter().find(|(code, _)| *code == options.engine) {
        None if options.engine != GPURDMA_ENGINE_AUTO => {
            bail!(InvalidArgument, "{} is not a GPURDMA_ENGINE_*", options.engine)
        }
        found => found.map(|&(_, engine)| engine),
    };
    let port = u16::try_from(options.port)
        .map_err(|_| error!(InvalidArgument, "the port {} is above 65535", options.port))?;
    let flags = args::flags(options.flags, GPURDMA_GROUP_UNCHECKED_NCCL, "flags")?;
    Ok(GroupOptions {
        context: handle::get_optional(options.context)?.map(|context| Arc::clone(&context)),
        device: parse_kind(options.device)?,
        engine,
        timeout: own_timeout(options.timeout_ms)?,
        address: text(options.address, "the address")?,
        token: text(options.token, "the token")?,
        port: (port != 0).then_some(port),
        checks_nccl_calls: flags & GPURDMA_GROUP_UNCHECKED_NCCL == 0,
    })
}

/// Joins the other processes of this job. It finds them from the environment variables of torchrun, mpirun or
/// srun, or from RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT. If none are set, the process forms a group of
/// one.
///
/// Blocks until all ranks are connected. The caller destroys the group. `options` may be null.
///
/// Errors: TIMEOUT and PEER_LOST, which name the rank; UNAVAILABLE if no engine can connect the ranks;
/// MISMATCH; LIMIT above 1024 ranks; INVALID_ARGUMENT; IO; NETWORK; DEVICE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_group_join(
    options: *const gpurdma_group_options,
    group: Option<&mut *mut gpurdma_group>,
) -> gpurdma_status {
    // SAFETY: the header asks for a valid struct or null.
    create(group, || Group::join(unsafe { parse_options(options) }?))
}

/// Creates a new group from the surviving ranks, in the same order and on the same context.
///
/// All survivors must call it, and it blocks until they have. A rank is left out if it has not called within
/// twice the timeout, or fails in the meantime. The old group is unusable afterwards, even if this call
/// fails. The caller destroys both groups.
///
/// The new group needs a majority: more than half of the ranks that are not known to have died or left. So at
/// most one group continues after a network partition.
///
/// Errors: PEER_LOST without that majority, or if the others have left this rank out; WRONG_STATE on a second
/// call; UNSUPPORTED on the MPI engine and for a subgroup; those of gpurdma_group_join().
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_group_shrink(
    group: *mut gpurdma_group,
    survivors: Option<&mut *mut gpurdma_group>,
) -> gpurdma_status {
    create(survivors, || handle::get(group)?.shrink())
}

/// Pass this as the `color` to join no subgroup.
pub const GPURDMA_NO_COLOR: u32 = 0xffff_ffff;

/// Like MPI_Comm_split, creates a subgroup from the ranks that pass the same `color`, ordered by `key` and
/// then by rank. With GPURDMA_NO_COLOR the output is null. The caller destroys the subgroup.
///
/// A subgroup has its own rank numbers, tags and windows, and shares its parent's connections, threads and
/// context. Call collectives from one thread at a time, across the parent and all its subgroups. Two ranks
/// that are both in several of these groups must use them in the same order. A failure breaks them all.
/// Errors and reports use the rank numbers of the top-level group.
///
/// All ranks must call it, and it blocks.
///
/// Errors: as for gpurdma_group_all_reduce().
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_group_split(
    group: *mut gpurdma_group,
    color: u32,
    key: i64,
    subgroup: Option<&mut *mut gpurdma_group>,
) -> gpurdma_status {
    guard(|| {
        let (out, group) = (args::cleared(subgroup), handle::get(group)?);
        let out = group.prepare(|| args::required(out, "the output handle"))?;
        let made = group.split(Some(color).filter(|&color| color != GPURDMA_NO_COLOR), key)?;
        made.map_or(Ok(()), |made| handle::insert(made).map(|handle| *out = handle))
    })
}

/// Destroys the handle. The rank leaves the group once its requests and windows have been destroyed too,
/// and disconnects once it has also left all subgroups. A rank that exits before that counts as lost.
///
/// Blocks until everything that this rank has sent is delivered, or the group is broken. It also finalises
/// NCCL, which may wait for the other ranks on this host, for at most the group's timeout, and then up to 10
/// s for NCCL to free its communicator.
///
/// Errors: INVALID_HANDLE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_group_destroy(group: *mut gpurdma_group) -> gpurdma_status {
    guard(|| handle::destroy(group))
}

/// Gets a new handle to the context whose device and stream the group uses. The caller destroys that handle.
///
/// Never blocks. Errors: INVALID_HANDLE, INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_group_context(
    group: *mut gpurdma_group,
    context: Option<&mut *mut gpurdma_context>,
) -> gpurdma_status {
    create(context, || Ok(Arc::clone(&handle::get(group)?.context)))
}

/// Describes a group, and this rank's position in it.
#[repr(C)]
pub struct gpurdma_group_info {
    /// Set this to the struct's sizeof.
    pub struct_size: usize,
    /// This process's rank, from 0 to size - 1.
    pub rank: u32,
    /// The number of ranks.
    pub size: u32,
    /// The rank among those on this host.
    pub local_rank: u32,
    /// The number of ranks on this host.
    pub local_size: u32,
    /// The engine in use, which is never GPURDMA_ENGINE_AUTO.
    pub engine: gpurdma_engine,
    /// Reserved. Leave it zero.
    pub reserved: u32,
    /// "queue-pairs", "nccl" or "mpi".
    pub engine_name: [c_char; 32],
    /// How this rank reaches the others: "shm", "verbs", "libfabric", "shm+verbs", "shm+libfabric" or "none".
    pub provider_name: [c_char; 32],
    /// The launcher that started the job, such as "torchrun", or "none".
    pub launcher: [c_char; 32],
    /// Why this engine was picked.
    pub reason: [c_char; 256],
}
// SAFETY: plain integers.
unsafe impl Growable for gpurdma_group_info {}

/// Describes the group. Never blocks.
///
/// Errors: INVALID_HANDLE, INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_group_query(
    group: *mut gpurdma_group,
    info: *mut gpurdma_group_info,
) -> gpurdma_status {
    guard(|| {
        let group = handle::get(group)?;
        let (choice, (local_rank, local_size)) = (group.choice(), group.local_place());
        let answer = gpurdma_group_info {
            struct_size: 0,
            rank: group.rank() as u32,
            size: group.size() as u32,
            local_rank: local_rank as u32,
            local_size: local_size as u32,
            engine: ENGINES.iter().find(|(_, engine)| *engine == choice.engine).map_or(0, |&(code, _)| code),
            reserved: 0,
            engine_name: args::text_field(choice.engine.name()),
            provider_name: args::text_field(&choice.providers),
            launcher: args::text_field(group.launcher()),
            reason: args::text_field(&choice.reason),
        };
        // SAFETY: the header asks for a valid struct.
        unsafe { args::answer(info, || Ok(answer)) }
    })
}

/// Maps `rank` to the number that it had before the group was shrunk. For a subgroup, maps it to its number
/// in the top-level group. In any other group, the result is `rank` itself.
///
/// Never blocks.
///
/// Errors: INVALID_HANDLE, INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_group_former_rank(
    group: *mut gpurdma_group,
    rank: u32,
    former: Option<&mut u32>,
) -> gpurdma_status {
    guard(|| {
        *args::required(former, "former")? = handle::get(group)?.former_rank(rank as usize)? as u32;
        Ok(())
    })
}

/// Returns the error that broke the group, or GPURDMA_OK if it is not broken. Never blocks.
///
/// Errors: PEER_LOST, TIMEOUT, MISMATCH, NETWORK, WRONG_STATE, INVALID_HANDLE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_group_check(group: *mut gpurdma_group) -> gpurdma_status {
    guard(|| handle::get(group)?.check())
}

/// Lists what every rank is doing: its current calls with their peers and tags, its last call, and which
/// ranks wait for each other. In a broken group it lists what they were doing when it broke.
///
/// Any thread on any rank can call it, even while that rank is in another call, and the other ranks need not
/// call anything. It blocks for about 100 ms. As with snprintf, `text` is truncated to fit `capacity`, and
/// the optional `length` gets its full length.
///
/// Errors: INVALID_HANDLE, INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_group_report(
    group: *mut gpurdma_group,
    capacity: usize,
    text: *mut c_char,
    length: Option<&mut usize>,
) -> gpurdma_status {
    // SAFETY: the header asks for `capacity` bytes.
    guard(|| unsafe { args::write_text(&handle::get(group)?.report(), capacity, text, length) })
}

/// Counts this rank's traffic in a group, including the parent and subgroups that share its connections. Data
/// that NCCL's collectives move is not counted.
#[repr(C)]
pub struct gpurdma_traffic_counters {
    /// Set this to the struct's sizeof.
    pub struct_size: usize,
    /// Collective calls, in this group alone.
    pub collectives: u64,
    /// Sequential rounds of communication in collectives.
    pub steps: u64,
    /// Messages to other ranks.
    pub messages_sent: u64,
    /// Bytes of data that went from this rank's memory to another's.
    pub bytes_sent: u64,
    /// Bytes that this rank copied through the library's host buffers, because there was no direct path or
    /// the message was small.
    pub bytes_staged: u64,
    /// How often memory was registered for direct access. Tensors stay registered while they are in use.
    pub registrations: u64,
    /// The number of ranks that this rank is connected to.
    pub connections: u64,
    /// The most host and GPU memory that this rank's mailbox can use. The mailbox receives data from ranks on
    /// the same host.
    pub mailbox_bytes: u64,
}
// SAFETY: plain integers.
unsafe impl Growable for gpurdma_traffic_counters {}

/// Reads the group's counters. Never blocks.
///
/// Errors: INVALID_HANDLE, INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_group_counters(
    group: *mut gpurdma_group,
    traffic: *mut gpurdma_traffic_counters,
) -> gpurdma_status {
    guard(|| {
        let counted = handle::get(group)?.counters();
        let answer = gpurdma_traffic_counters {
            struct_size: 0,
            collectives: counted.collectives,
            steps: counted.steps,
            messages_sent: counted.traffic.messages_sent,
            bytes_sent: counted.traffic.bytes_sent,
            bytes_staged: counted.bytes_staged,
            registrations: counted.registrations,
            connections: counted.connections as u64,
            mailbox_bytes: counted.mailbox_bytes as u64,
        };
        // SAFETY: the header asks for a valid struct.
        unsafe { args::answer(traffic, || Ok(answer)) }
    })
}

/// Counts this rank's traffic with one peer.
#[repr(C)]
pub struct gpurdma_rank_counters {
    /// Set this to the struct's sizeof.
    pub struct_size: usize,
    /// Messages sent to the peer.
    pub messages_sent: u64,
    /// Bytes of data that went from this rank's memory to the peer's.
    pub bytes_sent: u64,
    /// The time that this rank's calls have waited for the peer, not counting the first few microseconds of
    /// each wait.
    pub nanoseconds_waited: u64,
}
// SAFETY: plain integers.
unsafe impl Growable for gpurdma_rank_counters {}

/// Reads the counters for one `peer`. To find a slow rank, compare the peers' `nanoseconds_waited`. Never
/// blocks.
///
/// Errors: INVALID_HANDLE, INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_group_rank_counters(
    group: *mut gpurdma_group,
    peer: u32,
    counters: *mut gpurdma_rank_counters,
) -> gpurdma_status {
    guard(|| {
        let (traffic, waited) = handle::get(group)?.peer_counters(peer as usize)?;
        let answer = gpurdma_rank_counters {
            struct_size: 0,
            messages_sent: traffic.messages_sent,
            bytes_sent: traffic.bytes_sent,
            nanoseconds_waited: waited.as_nanos() as u64,
        };
        // SAFETY: the header asks for a valid struct.
        unsafe { args::answer(counters, || Ok(answer)) }
    })
}
