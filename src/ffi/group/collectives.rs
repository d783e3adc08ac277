//! Collectives on payloads.

use super::object::gpurdma_group;
use super::payload::{gpurdma_payload, gpurdma_reduction, parse_reduction, resolve};
use super::request::{deliver, gpurdma_request};
use crate::device::Access;
use crate::error::{Result, ensure};
use crate::ffi::guard::guard;
use crate::ffi::status::gpurdma_status;
use crate::ffi::{args, handle};
use crate::group::{Collective, CollectiveOp, Group};

#[inline]
fn issue(
    group: *mut gpurdma_group,
    request: Option<&mut *mut gpurdma_request>,
    make: impl FnOnce(&Group) -> Result<Collective>,
) -> Result<()> {
    let (request, group) = (args::cleared(request), handle::get(group)?);
    let mut made = make(&group);
    made.iter_mut().for_each(|collective| collective.note_own_history(group.rank(), request.is_some()));
    match request {
        None => group.run(&made),
        Some(out) => deliver(group.start(&made)?, out),
    }
}

/// # Safety
/// The payloads are as the header asks.
unsafe fn apart(
    group: &Group,
    operation: CollectiveOp,
    input: Option<&gpurdma_payload>,
    output: Option<&gpurdma_payload>,
) -> Result<Collective> {
    // SAFETY: each payload is null or a valid struct, whose memory lasts as long as the collective.
    unsafe {
        Ok(Collective::new(
            operation,
            resolve(group, input, Access::Read)?,
            resolve(group, output, Access::Write)?,
        ))
    }
}

/// Only the root's `whole` is looked at.
///
/// # Safety
/// The payloads are as the header asks.
unsafe fn rooted(
    group: &Group,
    operation: CollectiveOp,
    share: (Option<&gpurdma_payload>, Access),
    whole: (Option<&gpurdma_payload>, Access),
) -> Result<Collective> {
    // SAFETY: the payloads' memory is valid until the operation ends.
    let buffer = |(payload, access)| unsafe { resolve(group, payload, access) };
    Ok(Collective::rooted(operation, (group.rank(), group.size()), buffer(share)?, || buffer(whole)))
}

/// # Safety
/// `numbers` has `count` elements.
pub(super) unsafe fn per_rank<'a>(
    group: &Group,
    numbers: *const usize,
    count: usize,
    name: &str,
) -> Result<&'a [usize]> {
    let size = group.size();
    ensure!(count == size, InvalidArgument, "{name} has {count} numbers, but the group has {size} ranks");
    // SAFETY: the list is that long.
    unsafe { args::array(numbers, count, name) }
}

/// Reduces all ranks' `input` into every rank's `output`, or in place if `output` is null. All ranks get
/// identical bits.
///
/// All ranks must call it. Blocks unless you pass `request`.
///
/// Errors: MISMATCH, PEER_LOST, TIMEOUT and NETWORK, which break the group; SHAPE, WRONG_STATE and
/// INVALID_ARGUMENT, which do not. Collectives are numbered, and a rejected call still uses up its number. So
/// if it is rejected on only some ranks, their next collective gives MISMATCH.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_group_all_reduce(
    group: *mut gpurdma_group,
    reduction: gpurdma_reduction,
    input: Option<&gpurdma_payload>,
    output: Option<&gpurdma_payload>,
    request: Option<&mut *mut gpurdma_request>,
) -> gpurdma_status {
    guard(|| {
        issue(group, request, |group| {
            let operation = CollectiveOp::AllReduce(parse_reduction(reduction)?);
            // SAFETY: the header asks for valid payloads.
            unsafe {
                match output {
                    None => Ok(Collective::in_place(operation, resolve(group, input, Access::Write)?)),
                    Some(_) => apart(group, operation, input, output),
                }
            }
        })
    })
}

/// Reduces all ranks' `input`, splits the result into equal parts, and gives part r to rank r. To work in
/// place, make `output` this rank's part of `input`.
///
/// All ranks must call it. Blocks unless you pass `request`. Errors: as for gpurdma_group_all_reduce().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_group_reduce_scatter(
    group: *mut gpurdma_group,
    reduction: gpurdma_reduction,
    input: Option<&gpurdma_payload>,
    output: Option<&gpurdma_payload>,
    request: Option<&mut *mut gpurdma_request>,
) -> gpurdma_status {
    guard(|| {
        // SAFETY: the header asks for valid payloads.
        issue(group, request, |group| unsafe {
            apart(group, CollectiveOp::ReduceScatter(parse_reduction(reduction)?), input, output)
        })
    })
}

/// Concatenates all ranks' `input` in rank order, into every rank's `output`. To work in place, make `input`
/// this rank's part of `output`.
///
/// All ranks must call it. Blocks unless you pass `request`. Errors: as for gpurdma_group_all_reduce().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_group_all_gather(
    group: *mut gpurdma_group,
    input: Option<&gpurdma_payload>,
    output: Option<&gpurdma_payload>,
    request: Option<&mut *mut gpurdma_request>,
) -> gpurdma_status {
    // SAFETY: the header asks for valid payloads.
    guard(|| issue(group, request, |group| unsafe { apart(group, CollectiveOp::AllGather, input, output) }))
}

/// Copies the root's `payload` to every other rank's. If a receiver's payload is readable but not writable,
/// the call fails on all ranks and the group stays usable.
///
/// All ranks must call it. Blocks unless you pass `request`. Errors: as for gpurdma_group_all_reduce().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_group_broadcast(
    group: *mut gpurdma_group,
    root: u32,
    payload: Option<&gpurdma_payload>,
    request: Option<&mut *mut gpurdma_request>,
) -> gpurdma_status {
    guard(|| {
        issue(group, request, |group| {
            // SAFETY: the header asks for a valid payload.
            Collective::broadcast(root as usize, group.rank(), |access| unsafe {
                resolve(group, payload, access)
            })
        })
    })
}

/// Completes once every rank has made this call, and has finished the work that was queued on its stream
/// before the call.
///
/// All ranks must call it. Blocks unless you pass `request`. Errors: as for gpurdma_group_all_reduce().
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_group_barrier(
    group: *mut gpurdma_group,
    request: Option<&mut *mut gpurdma_request>,
) -> gpurdma_status {
    guard(|| issue(group, request, |_| Ok(Collective::barrier())))
}

/// Reduces all ranks' `input` into the root's `output`, or into the root's `input` if its `output` is null.
/// The other ranks' `output` is ignored. If the root's is invalid, the call fails on all ranks and the group
/// stays usable.
///
/// All ranks must call it. Blocks unless you pass `request`. Errors: as for gpurdma_group_all_reduce().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_group_reduce(
    group: *mut gpurdma_group,
    reduction: gpurdma_reduction,
    root: u32,
    input: Option<&gpurdma_payload>,
    output: Option<&gpurdma_payload>,
    request: Option<&mut *mut gpurdma_request>,
) -> gpurdma_status {
    guard(|| {
        issue(group, request, |group| {
            let operation =
                CollectiveOp::Reduce { reduction: parse_reduction(reduction)?, root: root as usize };
            // SAFETY: the header asks for valid payloads.
            unsafe { rooted(group, operation, (input, Access::Read), (output.or(input), Access::Write)) }
        })
    })
}

/// Concatenates all ranks' `input` in rank order, into the root's `output`. The root's `input` may be its own
/// part of `output`. The other ranks' `output` is ignored, and may be null.
///
/// All ranks must call it. Blocks unless you pass `request`. Errors: as for gpurdma_group_reduce().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_group_gather(
    group: *mut gpurdma_group,
    root: u32,
    input: Option<&gpurdma_payload>,
    output: Option<&gpurdma_payload>,
    request: Option<&mut *mut gpurdma_request>,
) -> gpurdma_status {
    let operation = CollectiveOp::Gather { root: root as usize };
    guard(|| {
        // SAFETY: the header asks for valid payloads.
        issue(group, request, |group| unsafe {
            rooted(group, operation, (input, Access::Read), (output, Access::Write))
        })
    })
}

/// Splits the root's `input` into equal parts, and gives part r to rank r. The root's `output` may be its own
/// part of `input`. The other ranks' `input` is ignored, and may be null.
///
/// All ranks must call it. Blocks unless you pass `request`. Errors: as for gpurdma_group_reduce().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_group_scatter(
    group: *mut gpurdma_group,
    root: u32,
    input: Option<&gpurdma_payload>,
    output: Option<&gpurdma_payload>,
    request: Option<&mut *mut gpurdma_request>,
) -> gpurdma_status {
    let operation = CollectiveOp::Scatter { root: root as usize };
    guard(|| {
        // SAFETY: the header asks for valid payloads.
        issue(group, request, |group| unsafe {
            rooted(group, operation, (output, Access::Write), (input, Access::Read))
        })
    })
}

/// Splits `input` and `output` into equal parts. Sends part r of `input` to rank r, and receives part r of
/// `output` from it. The two payloads must not overlap.
///
/// All ranks must call it. Blocks unless you pass `request`. Errors: as for gpurdma_group_all_reduce().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_group_all_to_all(
    group: *mut gpurdma_group,
    input: Option<&gpurdma_payload>,
    output: Option<&gpurdma_payload>,
    request: Option<&mut *mut gpurdma_request>,
) -> gpurdma_status {
    // SAFETY: the header asks for valid payloads.
    guard(|| issue(group, request, |group| unsafe { apart(group, CollectiveOp::AllToAll, input, output) }))
}

/// Like gpurdma_group_all_to_all(), with parts of any size. This rank sends `input_counts[r]` elements to
/// rank r, and receives `output_counts[r]` from it. The parts are contiguous and in rank order. `count` is
/// the number of ranks.
///
/// All ranks must call it. Blocks unless you pass `request`.
///
/// Errors: MISMATCH, naming both ranks, if a sender and a receiver disagree on a count; those of
/// gpurdma_group_reduce().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_group_all_to_all_v(
    group: *mut gpurdma_group,
    input: Option<&gpurdma_payload>,
    output: Option<&gpurdma_payload>,
    input_counts: *const usize,
    output_counts: *const usize,
    count: usize,
    request: Option<&mut *mut gpurdma_request>,
) -> gpurdma_status {
    guard(|| {
        // SAFETY: the header asks for valid payloads, and for `count` numbers in each list.
        issue(group, request, |group| unsafe {
            let sent = per_rank(group, input_counts, count, "input_counts")?;
            let received = per_rank(group, output_counts, count, "output_counts")?;
            let (input, output) =
                (resolve(group, input, Access::Read)?, resolve(group, output, Access::Write)?);
            Ok(Collective::uneven((group.rank(), group.size()), (input, Some(sent)), (output, received)))
        })
    })
}

/// Like gpurdma_group_all_gather(), but rank r contributes `counts[r]` elements. `count` is the number of
/// ranks.
///
/// All ranks must call it. Blocks unless you pass `request`. Errors: as for gpurdma_group_all_to_all_v().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_group_all_gather_v(
    group: *mut gpurdma_group,
    input: Option<&gpurdma_payload>,
    output: Option<&gpurdma_payload>,
    counts: *const usize,
    count: usize,
    request: Option<&mut *mut gpurdma_request>,
) -> gpurdma_status {
    guard(|| {
        // SAFETY: the header asks for valid payloads, and for `count` numbers.
        issue(group, request, |group| unsafe {
            let received = per_rank(group, counts, count, "counts")?;
            let (input, output) =
                (resolve(group, input, Access::Read)?, resolve(group, output, Access::Write)?);
            Ok(Collective::uneven((group.rank(), group.size()), (input, None), (output, received)))
        })
    })
}
