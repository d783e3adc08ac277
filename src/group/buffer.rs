//! The memory that operations work on, and copies within it.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::device::{Access, Device, MemoryKind, Span, Storage, Stream, cuda};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::shape::MAX_ELEMENTS;
use crate::sync::wait::Deadline;
use crate::tensor::{Lineage, Tensor};

/// Host or GPU bytes that something else keeps alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bytes {
    address: usize,
    len: usize,
    on_gpu: bool,
}

impl Bytes {
    pub const EMPTY: Self = Self { address: 0, len: 0, on_gpu: false };

    /// # Safety
    /// The range stays valid while the result or any part of it is in use.
    pub unsafe fn new(address: usize, len: usize, on_gpu: bool) -> Self {
        Self { address, len, on_gpu }
    }

    /// # Safety
    /// The storage outlives every use of the result.
    pub unsafe fn of(storage: &Storage) -> Self {
        Self {
            address: storage.address(),
            len: storage.len(),
            on_gpu: storage.memory() == MemoryKind::Device,
        }
    }

    /// # Safety
    /// The words stay where they are while the result is in use.
    #[inline]
    pub unsafe fn of_words(words: &mut [u64]) -> Self {
        Self { address: words.as_mut_ptr() as usize, len: size_of_val(words), on_gpu: false }
    }

    pub fn address(&self) -> usize {
        self.address
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn on_gpu(&self) -> bool {
        self.on_gpu
    }

    #[inline]
    pub fn part(&self, bytes: Range<usize>) -> Self {
        assert!(bytes.start <= bytes.end && bytes.end <= self.len, "a part lies inside its whole");
        Self { address: self.address + bytes.start, len: bytes.len(), ..*self }
    }

    /// At most `most` bytes from `start` on, and none past the end.
    #[inline]
    pub fn clipped(&self, start: usize, most: usize) -> Self {
        self.part(start.min(self.len)..start.saturating_add(most).min(self.len))
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.address.max(other.address) < (self.address + self.len).min(other.address + other.len)
    }

    pub fn clear(&self) {
        assert!(!self.on_gpu, "only host memory is cleared");
        // SAFETY: valid host memory, by the constructor's promise.
        unsafe { (self.address as *mut u8).write_bytes(0, self.len) };
    }
}

/// The elements that a caller hands to an operation.
#[derive(Clone)]
pub struct Buffer {
    pub bytes: Bytes,
    pub dtype: DType,
    /// None for a plain pointer.
    pub span: Option<Span>,
    pub lineage: Lineage,
    /// Where a write to it in the background stands among the writes that may leave a history behind.
    pub cut: Option<u64>,
}

impl Buffer {
    pub fn over(span: Span, dtype: DType) -> Self {
        // SAFETY: the span is kept beside it, and work that outlives it is marked on the storage.
        let bytes = unsafe { Bytes::of(&span.storage) }.part(span.bytes.clone());
        Self { bytes, dtype, span: Some(span), lineage: Lineage::Constant, cut: None }
    }

    /// Memory that no storage stands for.
    #[inline]
    pub fn plain(bytes: Bytes, dtype: DType) -> Self {
        Self { bytes, dtype, span: None, lineage: Lineage::Constant, cut: None }
    }

    /// Uninitialised memory for `count` elements, on the GPU if `self` is.
    pub fn beside(&self, device: &'static Device, count: usize, dtype: DType) -> Result<Self> {
        let device = if self.bytes.on_gpu() { device } else { Device::cpu() };
        Ok(Self::over(Span::whole(Storage::idle(device, count * dtype.size())?), dtype))
    }

    pub fn part(&self, elements: Range<usize>) -> Self {
        let bytes = elements.start * self.dtype.size()..elements.end * self.dtype.size();
        let span = self.span.as_ref().map(|span| span.part(bytes.clone()));
        Self { bytes: self.bytes.part(bytes), span, ..*self }
    }

    /// A tensor's elements, made ready for `access`.
    pub fn of_tensor(tensor: &Tensor, access: Access) -> Result<Self> {
        if access == Access::Write {
            tensor.check_no_history(tensor.context())?;
        }
        let span = tensor.dense_span(tensor.context(), access)?;
        Ok(Self { lineage: tensor.lineage(), ..Self::over(span, tensor.dtype()) })
    }

    /// `count` elements of `span` from `first` on, or else all, made ready for `access`.
    pub fn within(
        span: &Span,
        first: usize,
        count: Option<usize>,
        dtype: DType,
        access: Access,
    ) -> Result<Self> {
        let (size, len) = (dtype.size(), span.len());
        let end = count.map_or(len.div_ceil(size).max(first), |count| first.saturating_add(count));
        ensure!(
            end <= len / size,
            Shape,
            "the buffer has {len} bytes, which do not hold {dtype} elements {first} to {end}"
        );
        check_alignment(span.address(), dtype)?;
        let part = span.part(first * size..end * size);
        let lineage = if part.is_cut(0) { Lineage::Computed } else { Lineage::Constant };
        part.begin(access).map(|()| Self { lineage, ..Self::over(part, dtype) })
    }

    /// The caller's memory: on the host, or on `device`.
    ///
    /// # Safety
    /// It holds `count` elements until the operation ends.
    #[inline]
    pub unsafe fn at(device: &'static Device, address: usize, count: usize, dtype: DType) -> Result<Self> {
        ensure!(
            count as u64 <= MAX_ELEMENTS as u64,
            Limit,
            "the count {count} is above the limit of {MAX_ELEMENTS}"
        );
        ensure!(address != 0 || count == 0, InvalidArgument, "the data is null, with a count of {count}");
        ensure!(
            address.checked_add(count * dtype.size()).is_some(),
            InvalidArgument,
            "{address:#x} is not an address"
        );
        check_alignment(address, dtype)?;
        let on_gpu = count > 0 && device.gpu().map_or(Ok(false), |gpu| is_on_gpu(gpu, address))?;
        Ok(Self::plain(Bytes { address, len: count * dtype.size(), on_gpu }, dtype))
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.bytes.len() >> self.dtype.size().ilog2()
    }

    /// For a job on a stream. The caller's memory waits for that job when it is dropped, so the
    /// job must not hold it.
    pub fn for_job(&self) -> Self {
        Self { span: self.span.clone().filter(|span| !span.storage.is_borrowed()), ..*self }
    }

    #[inline]
    pub fn wait_for_streams(&self, access: Access, timeout: Duration) -> Result<()> {
        match &self.span {
            Some(Span { storage, .. }) if !storage.is_free_for(access) => {
                storage.wait_for_streams(access, &Deadline::after(timeout))
            }
            _ => Ok(()),
        }
    }
}

#[inline]
fn check_alignment(address: usize, dtype: DType) -> Result<()> {
    let size = dtype.size();
    ensure!(
        address & (size - 1) == 0,
        InvalidArgument,
        "the address {address:#x} is not a multiple of {size}, the size of {dtype}"
    );
    Ok(())
}

fn is_on_gpu(gpu: &cuda::Gpu, address: usize) -> Result<bool> {
    let cuda::Residence::Gpu(index) = gpu.residence(address)? else { return Ok(false) };
    let own = gpu.index;
    ensure!(index == own, InvalidArgument, "the memory is on GPU {index}, but the group is on GPU {own}");
    Ok(true)
}

/// Copies that have ended when they return.
#[derive(Clone)]
pub struct BlockingCopier {
    /// A GPU stream of the group's own.
    stream: Option<Arc<Stream>>,
}

impl BlockingCopier {
    pub fn new(device: &'static Device, timeout: Duration) -> Result<Self> {
        Ok(Self { stream: device.gpu().map(|_| Stream::new(device, timeout)).transpose()? })
    }

    pub fn stream(&self) -> Result<&Arc<Stream>> {
        let refusal = || error!(InvalidArgument, "the memory is on a GPU, but the group's device is the CPU");
        self.stream.as_ref().ok_or_else(refusal)
    }

    /// Both have one length, and are the same bytes or lie apart.
    #[inline]
    pub fn copy(&self, from: Bytes, to: Bytes) -> Result<()> {
        assert_eq!(from.len, to.len, "a copy keeps its length");
        if from.len == 0 || from == to {
            return Ok(());
        }
        if from.on_gpu || to.on_gpu {
            return self.copy_on_gpu(from, to);
        }
        // SAFETY: valid host memory, by the constructor's promise.
        unsafe { std::ptr::copy(from.address as *const u8, to.address as *mut u8, from.len) };
        Ok(())
    }

    fn copy_on_gpu(&self, from: Bytes, to: Bytes) -> Result<()> {
        let stream = self.stream()?;
        // SAFETY: both are valid, and the copy ends before we return.
        stream.enqueue(&[], |queue| unsafe { stream.copy_raw(queue, from.address, to.address, from.len) })?;
        self.finish()
    }

    /// Waits for the work on its stream. A GPU cannot take back a copy, so a time-out would hand the caller memory
    /// that is still in use. The work waits for nothing but the GPU itself, whose failure ends it too.
    pub fn finish(&self) -> Result<()> {
        self.stream()?.synchronize(&Deadline::after(Duration::MAX))
    }
}
