//! Moving elements between tensors and plain host memory, and between devices.

use std::fmt::Display;
use std::sync::Arc;

use super::{Context, Tensor};
use crate::autograd::{CustomRule, Evaluate, Var};
use crate::device::{Access, MemoryKind, Span, Storage, Stream, heap};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::graph::Node;
use crate::shape::Dims;

/// CUDA would wait without a limit for a copy with pageable memory, so those go through pinned pieces.
const PIECE: usize = 4 << 20;

/// Heap memory as large as a tensor, whose lack is an error and no abort.
pub(super) fn host_zeros<T: bytemuck::Pod>(count: usize, purpose: impl Display) -> Result<Vec<T>> {
    let mut elements = Vec::new();
    heap::reserve(&mut elements, count)
        .map_err(|_| error!(OutOfMemory, "the host has no room for {purpose}"))?;
    elements.resize(count, T::zeroed());
    Ok(elements)
}

/// Lets `fill` write each piece of `to`, given its offset, in stream order.
pub(super) fn upload_with(
    stream: &Arc<Stream>,
    to: &Span,
    mut fill: impl FnMut(usize, &mut [u8]) -> Result<()>,
) -> Result<()> {
    let mut fill = |offset, host: &Span| {
        host.storage.wait_for_streams(Access::Write, &stream.deadline())?;
        // SAFETY: it is host memory that no stream is using, and the caller has announced the write.
        fill(offset, unsafe { std::slice::from_raw_parts_mut(host.address() as *mut u8, host.len()) })
    };
    if to.storage.memory() != MemoryKind::Device {
        return if to.len() == 0 { Ok(()) } else { fill(0, to) };
    }
    let stages = (0..to.len().div_ceil(PIECE).min(2))
        .map(|_| Storage::pinned(stream.device(), to.len().min(PIECE)).map(Span::whole));
    for (offset, stage) in
        (0..to.len()).step_by(PIECE).zip(stages.collect::<Result<Vec<_>>>()?.iter().cycle())
    {
        let stage = stage.part(0..PIECE.min(to.len() - offset));
        fill(offset, &stage)?;
        stream.copy(&stage, &to.part(offset..offset + stage.len()))?;
    }
    Ok(())
}

pub(super) fn upload(stream: &Arc<Stream>, from: &[u8], to: &Span) -> Result<()> {
    upload_with(stream, to, |offset, piece| {
        piece.copy_from_slice(&from[offset..offset + piece.len()]);
        Ok(())
    })
}

fn download(stream: &Arc<Stream>, from: &Span, to: &mut [u8]) -> Result<()> {
    let take = |host: &Span, to: &mut [u8]| {
        host.storage.wait_for_streams(Access::Read, &stream.deadline())?;
        // SAFETY: it is host memory of that length that no stream is writing. The caller's buffer may be the tensor's own.
        unsafe { std::ptr::copy(host.address() as *const u8, to.as_mut_ptr(), to.len()) };
        Ok(())
    };
    if from.storage.memory() != MemoryKind::Device {
        return if to.is_empty() { Ok(()) } else { take(from, to) };
    }
    let mut earlier: Option<(Span, &mut [u8])> = None;
    for (offset, piece) in (0..).step_by(PIECE).zip(to.chunks_mut(PIECE)) {
        let stage = Span::whole(Storage::pinned(stream.device(), piece.len())?);
        stream.copy(&from.part(offset..offset + piece.len()), &stage)?;
        earlier.replace((stage, piece)).map_or(Ok(()), |(stage, piece)| take(&stage, piece))?;
    }
    earlier.map_or(Ok(()), |(stage, piece)| take(&stage, piece))
}

/// The gradient of a move to another device is the move back.
struct Move {
    from: Arc<Context>,
    to: Arc<Context>,
}

impl Move {
    fn apply(self, value: &Var) -> Result<Var> {
        let source = Tensor::from_var(&self.from, value.detached())?.dense_span(&self.from, Access::Read)?;
        let target = Span::whole(Storage::on_stream(self.to.stream(), source.len())?);
        let mover = if self.to.device().gpu().is_some() { &self.to } else { &self.from };
        mover.stream().copy(&source, &target)?;
        Ok(Var::custom(Node::stored(target, *value.shape(), value.dtype(), true), &[value], Arc::new(self)))
    }
}

impl CustomRule for Move {
    fn backward(&self, _: &[Var], _: &Var, upstream: &Var, _: &[bool]) -> Result<Vec<Option<Var>>> {
        Ok(vec![Some(Self { from: Arc::clone(&self.to), to: Arc::clone(&self.from) }.apply(upstream)?)])
    }

    fn is_differentiable(&self) -> bool {
        true
    }

    fn evaluator(&self) -> Option<Arc<dyn Evaluate>> {
        Some(Arc::clone(&self.from) as _)
    }
}

impl Tensor {
    fn check_size(&self, bytes: usize) -> Result<()> {
        ensure!(
            bytes == self.bytes(),
            Shape,
            "{self} has {} bytes, but the host buffer has {bytes}",
            self.bytes()
        );
        Ok(())
    }

    /// `data` is in row-major order, and is copied before this returns.
    pub fn from_host(context: &Arc<Context>, dtype: DType, shape: Dims, data: &[u8]) -> Result<Arc<Self>> {
        let tensor = Self::empty(context, dtype, shape)?;
        tensor.write(context, data)?;
        Ok(tensor)
    }

    pub fn write(&self, context: &Arc<Context>, data: &[u8]) -> Result<()> {
        self.check_size(data.len())?;
        self.check_writable(context)?;
        heap::check()?;
        if self.layout().is_dense() {
            let span = self.dense_span(context, Access::Write)?;
            upload(context.stream(), data, &span)?;
            span.clear_cuts();
            Ok(())
        } else {
            self.assign(context, &*Self::from_host(context, self.dtype(), *self.shape(), data)?)
        }
    }

    /// Waits for its value, and copies that out in row-major order.
    pub fn read(&self, context: &Context, data: &mut [u8]) -> Result<()> {
        self.check_size(data.len())?;
        Span::begin_writing_at(data.as_ptr() as usize, data.len())?;
        download(context.stream(), &self.dense_span(context, Access::Read)?, data)
    }

    /// Its elements, cast to `dtype`, for which `T` stands.
    pub fn to_vec<T: bytemuck::Pod>(&self, context: &Arc<Context>, dtype: DType) -> Result<Vec<T>> {
        let value = Self::from_var(context, self.operand(context, dtype, dtype)?.detached())?;
        let mut elements = host_zeros(value.bytes() / size_of::<T>(), self)?;
        value.read(context, bytemuck::cast_slice_mut(&mut elements))?;
        Ok(elements)
    }

    /// A copy on the context's device.
    pub fn to_device(&self, context: &Arc<Context>) -> Result<Arc<Self>> {
        let value = Var { node: self.node()?, tape: self.tape_in(context) };
        let moved = if self.device() == context.device() {
            value.copy()
        } else {
            Move { from: Arc::clone(self.context()), to: Arc::clone(context) }.apply(&value)?
        };
        Self::from_var(context, moved)
    }
}
