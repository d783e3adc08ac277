//! Optimisers.

use std::ffi::c_char;

use super::args::{self, Growable};
use super::context::gpurdma_context;
use super::group::gpurdma_group;
use super::guard::{allocating, create, guard};
use super::handle::{self, handle_kind};
use super::status::gpurdma_status;
use super::tensor::archive::{gpurdma_archive, gpurdma_archive_save_options, parse_metadata, parse_path};
use super::tensor::{gpurdma_scope, gpurdma_tensor, statement};
use crate::error::Result;
use crate::optimizer::{Optimizer, Progress, Settings, UpdateRule};

/// Updates named weights from their gradients. It also saves and loads the weights together with its own
/// state.
pub struct gpurdma_optimizer;
handle_kind!(gpurdma_optimizer => Optimizer);

/// Options. Leave a field zero to get its default.
#[repr(C)]
pub struct gpurdma_optimizer_options {
    /// Set this to the struct's sizeof.
    pub struct_size: usize,
    /// Clips the gradients so that their global L2 norm is at most this. By default there is no clipping.
    pub max_gradient_norm: f64,
    /// The initial loss scale for f16 training, such as 65536. A step whose gradients are not finite is then
    /// skipped, and the scale is halved. It stays between 2^-14 and 2^127. By default there is no loss
    /// scaling.
    pub loss_scale: f64,
    /// The loss scale doubles after this many steps in a row that were not skipped; by default 2000.
    pub growth_interval: u64,
    /// Shards the moments and master weights over this group's ranks. By default each rank stores all of
    /// them. The ranks must add the same tensors and have the same gradients. All ranks must then call step
    /// and save, which block.
    pub group: *mut gpurdma_group,
    /// If it is not 0, bf16 weights get moments in bf16 and no master copy, as in PyTorch. That takes a third of
    /// the memory, but rounds small updates away. By default all state is in f32 or f64.
    pub bf16_state: u64,
}
// SAFETY: plain numbers and a handle.
unsafe impl Growable for gpurdma_optimizer_options {}

/// Describes an optimiser's progress.
#[repr(C)]
pub struct gpurdma_optimizer_info {
    /// Set this to the struct's sizeof.
    pub struct_size: usize,
    /// The number of steps so far, including skipped ones and those from a loaded file.
    pub steps: u64,
    /// How many of them loss scaling has skipped.
    pub skipped_steps: u64,
    /// The next step's loss scale, or 1.
    pub loss_scale: f64,
    /// The global norm of the last step's gradients, before clipping. It is 0 if neither clipping nor loss
    /// scaling is on.
    pub gradient_norm: f64,
    /// The memory of its moments and master weights, on this rank.
    pub state_bytes: usize,
}
// SAFETY: plain numbers.
unsafe impl Growable for gpurdma_optimizer_info {}

/// # Safety
/// `options` is null or valid.
unsafe fn with_rule(
    context: *mut gpurdma_context,
    rule: UpdateRule,
    options: *const gpurdma_optimizer_options,
) -> Result<Optimizer> {
    // SAFETY: `options` is null or valid.
    let gpurdma_optimizer_options {
        max_gradient_norm, loss_scale, growth_interval, group, bf16_state, ..
    } = unsafe { args::options(options) }?;
    let scaling = (loss_scale != 0.0)
        .then_some((loss_scale, if growth_interval == 0 { 2000 } else { growth_interval }));
    let group = handle::get_optional(group)?.map(|group| std::sync::Arc::clone(&group));
    Optimizer::new(
        &*handle::get(context)?,
        Settings {
            rule,
            max_norm: (max_gradient_norm != 0.0).then_some(max_gradient_norm),
            scaling,
            group,
            has_bf16_state: bf16_state != 0,
        },
    )
}

/// Creates an SGD optimiser with PyTorch's formula, without dampening. The caller destroys it. `options` may
/// be null.
///
/// With a momentum of 0 it stores no momentum buffers. Never blocks.
///
/// Errors: INVALID_ARGUMENT, INVALID_HANDLE, OUT_OF_MEMORY.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_optimizer_create_sgd(
    context: *mut gpurdma_context,
    momentum: f64,
    nesterov: bool,
    options: *const gpurdma_optimizer_options,
    optimizer: Option<&mut *mut gpurdma_optimizer>,
) -> gpurdma_status {
    // SAFETY: the header asks for a valid struct.
    create(optimizer, || unsafe { with_rule(context, UpdateRule::Sgd { momentum, nesterov }, options) })
}

/// Creates an AdamW optimiser with PyTorch's formula. The usual `beta1`, `beta2` and `epsilon` are 0.9, 0.999
/// and 1e-8. The caller destroys it.
///
/// `options` may be null. Never blocks. Errors: INVALID_ARGUMENT, INVALID_HANDLE, OUT_OF_MEMORY.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_optimizer_create_adamw(
    context: *mut gpurdma_context,
    beta1: f64,
    beta2: f64,
    epsilon: f64,
    options: *const gpurdma_optimizer_options,
    optimizer: Option<&mut *mut gpurdma_optimizer>,
) -> gpurdma_status {
    // SAFETY: the header asks for a valid struct.
    create(optimizer, || unsafe {
        with_rule(context, UpdateRule::AdamW { betas: [beta1, beta2], epsilon }, options)
    })
}

/// Destroys the optimiser and frees its state. The weights stay valid. Never blocks.
///
/// Errors: INVALID_HANDLE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_optimizer_destroy(optimizer: *mut gpurdma_optimizer) -> gpurdma_status {
    guard(|| handle::destroy(optimizer))
}

/// Adds a tensor to train under `name`, and allocates its state. The optimiser keeps the tensor alive.
///
/// The tensor's learning rate is the step's rate times `rate_factor`. Weights in f16 or bf16 are updated
/// through an f32 master copy by default. A tensor that does not require a gradient, such as a running mean or a
/// frozen weight, is saved and loaded. It gets its state and is updated once it has a gradient. Never blocks.
///
/// Errors: INVALID_ARGUMENT if the name or any element of the tensor has already been added, or if the name
/// is "__metadata__" or starts with "optimizer."; those of gpurdma_tensor_assign().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_optimizer_add(
    optimizer: *mut gpurdma_optimizer,
    name: *const c_char,
    tensor: *mut gpurdma_tensor,
    weight_decay: f64,
    rate_factor: f64,
) -> gpurdma_status {
    allocating(|| {
        // SAFETY: the header asks for a C string.
        let name = unsafe { args::text(name, "name") }?;
        handle::get(optimizer)?.add(name, &*handle::get(tensor)?, weight_decay, rate_factor)
    })
}

/// Runs backward from `loss` times the loss scale. With loss scaling, call this instead of
/// gpurdma_tensor_backward().
///
/// Blocks as that call does. Errors: as for that call.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_optimizer_backward(
    scope: *mut gpurdma_scope,
    optimizer: *mut gpurdma_optimizer,
    loss: *mut gpurdma_tensor,
) -> gpurdma_status {
    statement(scope, |context| handle::get(optimizer)?.backward(context, &*handle::get(loss)?))
}

/// Enqueues the pending backward pass and the update of every weight that has a gradient, and clears the
/// gradients. Changing the learning rate does not recompile anything. It blocks as gpurdma_tensor_eval()
/// does, and until the device has checked the indices that the gradients depend on.
///
/// If the arguments are rejected, an index is out of range or memory runs out, the weights and the state are
/// unchanged, but the gradients may have been cleared. With sharded state, the call blocks until every rank has
/// all the new weights. A failure then breaks the group, and may leave the weights partly updated.
///
/// Errors: SHAPE for a bad index; as for gpurdma_tensor_eval(), gpurdma_tensor_assign() and gpurdma_group_all_gather().
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_optimizer_step(
    scope: *mut gpurdma_scope,
    optimizer: *mut gpurdma_optimizer,
    learning_rate: f64,
) -> gpurdma_status {
    statement(scope, |context| handle::get(optimizer)?.step(context, learning_rate))
}

/// Describes the optimiser. Blocks until its last step has run.
///
/// Errors: as for gpurdma_tensor_read().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_optimizer_query(
    optimizer: *mut gpurdma_optimizer,
    info: *mut gpurdma_optimizer_info,
) -> gpurdma_status {
    guard(|| {
        let Progress { steps, skipped, loss_scale, gradient_norm, state_bytes } =
            handle::get(optimizer)?.progress()?;
        let answer = gpurdma_optimizer_info {
            struct_size: 0,
            steps,
            skipped_steps: skipped,
            loss_scale,
            gradient_norm,
            state_bytes,
        };
        // SAFETY: the header asks for a valid struct.
        unsafe { args::answer(info, || Ok(answer)) }
    })
}

/// Saves the optimiser's tensors and state to one safetensors file. The tensors keep their names, and the
/// names of the state start with "optimizer.".
///
/// With sharded state, all ranks must call it. Rank 0 writes the same file as an unsharded optimiser would.
///
/// `options` may be null. Blocks until the file is on disk. Errors: as for gpurdma_archive_save().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_optimizer_save(
    optimizer: *mut gpurdma_optimizer,
    path: *const c_char,
    options: *const gpurdma_archive_save_options,
) -> gpurdma_status {
    // SAFETY: the header asks for C strings and a valid struct.
    guard(|| unsafe { handle::get(optimizer)?.save(parse_path(path)?, &parse_metadata(options)?) })
}

/// Restores the optimiser's tensors and state from a file that gpurdma_optimizer_save() wrote, and clears
/// their gradients. Later steps are bit-identical to those of the run that saved it.
///
/// Everything is first read into host memory, so a bad file changes nothing. Blocks while it reads.
///
/// Errors: INVALID_ARGUMENT if the file lacks a tensor, or has one that was not added; SHAPE if a shape or
/// type differs; IO; OUT_OF_MEMORY.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_optimizer_load(
    optimizer: *mut gpurdma_optimizer,
    archive: *mut gpurdma_archive,
) -> gpurdma_status {
    guard(|| handle::get(optimizer)?.load(&*handle::get(archive)?))
}
