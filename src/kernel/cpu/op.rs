//! What all steps share: their signature, and loops over blocks that the compiler turns into vectors.

use super::isa::Isa;
use super::pattern::Pattern;
use super::shuffle::ShuffleWindow;

/// Elements that a step handles at once. Every register holds at least one block.
pub const BLOCK: usize = 32;

/// A step's code. The arguments are the addresses of its result and of up to three operands.
///
/// # Safety
/// The addresses must be valid for what the [`Extent`] describes, and the result must overlap no operand.
pub type StepFn = unsafe fn(isize, isize, isize, isize, &Extent);

/// How much a step covers.
#[derive(Clone, Debug)]
#[repr(C)]
pub struct Extent {
    /// Elementwise steps round this up to one block.
    pub len: usize,
    /// For each operand, all ones. Zero marks a uniform one: a single block of equal elements.
    pub masks: [usize; 3],
    /// For steps that move or combine elements.
    pub pattern: Pattern,
    pub windows: Vec<ShuffleWindow>,
}

impl Extent {
    pub fn flat(len: usize) -> Self {
        Self { len, masks: [usize::MAX; 3], pattern: Pattern::POINT, windows: Vec::new() }
    }

    pub fn over(pattern: Pattern) -> Self {
        Self { pattern, ..Self::flat(pattern.count()) }
    }
}

/// A step, written once for all instruction sets.
pub trait StepCode {
    /// # Safety
    /// As for [`StepFn`], and the CPU must have `I`.
    unsafe fn run<I: Isa>(out: isize, operands: [StepOperand; 3], extent: &Extent);
}

/// # Safety
/// As for [`StepCode::run`].
#[inline(always)]
pub unsafe fn entry<I: Isa, W: StepCode>(out: isize, a: isize, b: isize, c: isize, extent: &Extent) {
    let source = |address, operand: usize| StepOperand { address, mask: extent.masks[operand] };
    // SAFETY: the addresses cover `extent`, and the CPU has `I`.
    unsafe { W::run::<I>(out, [source(a, 0), source(b, 1), source(c, 2)], extent) }
}

/// An operand: consecutive elements, or one block that stands for all.
#[derive(Clone, Copy)]
pub struct StepOperand {
    pub address: isize,
    mask: usize,
}

impl StepOperand {
    #[inline(always)]
    pub fn dense(address: isize) -> Self {
        Self { address, mask: usize::MAX }
    }

    /// Moves on by `count` elements, or back.
    #[inline(always)]
    pub fn skip<T>(&mut self, count: isize) {
        self.address += (count * size_of::<T>() as isize) & self.mask as isize;
        // SAFETY: it is no instruction at all. It keeps the compiler from indexing all operands by
        // one counter, which takes x86 twice the micro-operations.
        unsafe {
            std::arch::asm!("/* {} */", inout(reg) self.address, options(nomem, nostack, preserves_flags))
        };
    }

    /// # Safety
    /// The next `N` elements must be readable.
    #[inline(always)]
    pub unsafe fn read<T: Copy, const N: usize>(self) -> [T; N] {
        // SAFETY: the caller's elements are readable.
        unsafe { read(self.address, 0) }
    }
}

/// # Safety
/// The `N` elements from `index` must be readable.
#[inline(always)]
pub unsafe fn read<T: Copy, const N: usize>(address: isize, index: usize) -> [T; N] {
    // SAFETY: the caller's elements are readable.
    unsafe { (address as *const T).add(index).cast::<[T; N]>().read_unaligned() }
}

/// # Safety
/// The `N` elements from `index` must be writable.
#[inline(always)]
pub unsafe fn write<T: Copy, const N: usize>(address: isize, index: usize, block: [T; N]) {
    // SAFETY: the caller's elements are writable.
    unsafe { (address as *mut T).add(index).cast::<[T; N]>().write_unaligned(block) }
}

/// `std::array::from_fn`, but always inlined, so that `element` gets the caller's instruction set.
#[inline(always)]
pub fn block<T: Copy + Default, const N: usize>(mut element: impl FnMut(usize) -> T) -> [T; N] {
    let mut block = [T::default(); N];
    for (lane, slot) in block.iter_mut().enumerate() {
        *slot = element(lane);
    }
    block
}

/// Calls `body` with the start of each block of `N` in `0..len.max(N)`.
///
/// The last block steps back to end at `len`. So tails take the same instructions as the rest, and
/// `body` must not mind seeing an element twice.
#[inline(always)]
pub fn cover<const N: usize>(len: usize, mut body: impl FnMut(usize)) {
    let (last, mut at) = (len.saturating_sub(N), 0);
    loop {
        loop {
            body(at);
            keep_loop();
            at += N;
            if at > last {
                break;
            }
        }
        if at >= len {
            return;
        }
        at = last;
    }
}

/// Writes `len` elements at `out`, in blocks as [`cover`] does, each computed from the blocks of `ARITY` operands.
///
/// # Safety
/// All hold `len` elements, and at least a block.
#[inline(always)]
pub unsafe fn map_blocks<From: Copy, To: Copy, const ARITY: usize>(
    out: isize,
    mut operands: [StepOperand; 3],
    len: usize,
    compute: impl Fn([[From; BLOCK]; 3]) -> [To; BLOCK],
) {
    let (size, last) =
        (size_of::<To>() as isize, out + (len.saturating_sub(BLOCK) * size_of::<To>()) as isize);
    let mut out = StepOperand::dense(out);
    let skip = |out: &mut StepOperand, operands: &mut [StepOperand; 3], count: isize| {
        out.skip::<To>(count);
        for operand in &mut operands[..ARITY] {
            operand.skip::<From>(count);
        }
    };
    loop {
        // SAFETY: the result and the operands hold `len` elements, and at least a block.
        unsafe {
            let blocks = [operands[0].read(), operands[1 % ARITY].read(), operands[2 % ARITY].read()];
            write(out.address, 0, compute(blocks));
        }
        skip(&mut out, &mut operands, BLOCK as isize);
        if out.address > last {
            let excess = (out.address - last) / size;
            if excess == BLOCK as isize {
                return;
            }
            skip(&mut out, &mut operands, -excess);
        }
    }
}

/// Stops the compiler from vectorising across the iterations of a loop whose body is vectors already.
#[inline(always)]
pub fn keep_loop() {
    // SAFETY: it is no instruction at all.
    unsafe { std::arch::asm!("", options(nomem, nostack, preserves_flags)) };
}
