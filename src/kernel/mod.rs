//! Runs the steps of a plan on a device.

mod arguments;
pub mod cpu;
pub mod cuda;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

pub use arguments::Arguments;
use arguments::StepArguments;

use crate::device::{Access, Device, Queue, Span, Storage, Stream, heap};
use crate::diagnostics::fault::{self, FaultSite};
use crate::error::Result;
use crate::fuse::Work;
use crate::graph::small_list::CollectSmall;

/// Work that is ready to be launched on one device, any number of times.
#[derive(Clone)]
pub enum Compiled {
    Cpu(Arc<cpu::Job>),
    Cuda(Arc<cuda::Launcher>),
}

impl Compiled {
    /// Several at once, so that equal ones compile once, and a GPU's side by side.
    fn all(device: &'static Device, works: &[&Work]) -> Result<Vec<Self>> {
        let (mut numbers, mut distinct) = (FxHashMap::default(), Vec::new());
        let number = |work| {
            *numbers.entry(work).or_insert_with(|| {
                distinct.push(work);
                distinct.len() - 1
            })
        };
        let picks: Vec<usize> = works.iter().copied().map(number).collect();
        let compiled: Vec<_> = match device.gpu() {
            Some(_) => {
                cuda::Launcher::all(device, &distinct)?.into_iter().map(Arc::new).map(Self::Cuda).collect()
            }
            None => {
                let compile = |work| heap::check().map(|()| Self::Cpu(Arc::new(cpu::Job::new(work))));
                distinct.into_iter().map(compile).collect::<Result<_>>()?
            }
        };
        Ok(picks.into_iter().map(|pick| compiled[pick].clone()).collect())
    }

    pub fn new(device: &'static Device, work: &Work) -> Result<Self> {
        Ok(Self::all(device, &[work])?.remove(0))
    }

    fn scratch_bytes(&self) -> usize {
        match self {
            Self::Cpu(job) => job.scratch_bytes(),
            Self::Cuda(launcher) => launcher.scratch_bytes(),
        }
    }

    fn needs(&self) -> cpu::ScratchNeeds {
        if let Self::Cpu(job) = self { job.needs } else { cpu::ScratchNeeds::default() }
    }

    /// # Safety
    /// The queue is of its device, and the addresses cover all that the work touches until it ends.
    unsafe fn start(
        &self,
        device: &Device,
        queue: Queue,
        arguments: StepArguments,
        reserved: &cpu::ScratchReservation,
        is_first: bool,
    ) -> Result<()> {
        fault::check(FaultSite::Launch)?;
        match (self, queue) {
            (Self::Cpu(work), Queue::Cpu(queue)) => {
                let (cost, work, scratch) = (work.cost, Arc::clone(work), arguments.scratch);
                let buffers = SmallVec::<[usize; 8]>::from_slice(arguments.buffers);
                let scalars = SmallVec::<[u64; 4]>::from_slice(arguments.scalars);
                let reserved = reserved.clone();
                let job = move || {
                    let _reserved = reserved;
                    // SAFETY: the addresses cover all that the job touches until it ends.
                    unsafe { work.run(&buffers, scratch, &scalars) }
                };
                device.counters.launches.add(1);
                queue.push_kernel(cost, job)
            }
            (Self::Cuda(launcher), Queue::Cuda(stream)) => {
                device.counters.launches.add(launcher.launches());
                // SAFETY: the addresses cover all that the work touches, and a queue's context is current.
                unsafe { launcher.launch(stream, arguments, is_first, || Ok(())) }
            }
            _ => unreachable!("work runs on the device that it was compiled for"),
        }
    }

    /// Enqueues the work, whose buffers are `reads` and then `writes`. It tells neither gates nor watchers.
    ///
    /// # Safety
    /// The stream is of the device that it was compiled for. Each span is memory of that device,
    /// holds all the elements that the work touches in it, and is as aligned as the work says.
    pub unsafe fn launch(
        &self,
        stream: &Arc<Stream>,
        reads: &[&Span],
        writes: &[&Span],
        scalars: &[u64],
    ) -> Result<()> {
        let reserved = self.needs().reserve()?;
        let scratch = Some(self.scratch_bytes()).filter(|&bytes| bytes > 0);
        let scratch = scratch.map(|bytes| Storage::on_stream(stream, bytes)).transpose()?;
        let buffers: SmallVec<[usize; 8]> = reads.iter().chain(writes).map(|span| span.address()).gather();
        let written = writes.iter().map(|span| &span.storage).chain(&scratch);
        let written = written.map(|storage| (&**storage, Access::Write));
        let uses = reads.iter().map(|span| (&*span.storage, Access::Read)).chain(written).gather::<[_; 12]>();
        let arguments = StepArguments {
            buffers: &buffers,
            scratch: scratch.as_ref().map_or(0, |own| own.address()),
            scalars,
        };
        // SAFETY: the spans and the scratch hold all that the work touches, and the stream keeps them.
        stream
            .enqueue(&uses, |queue| unsafe { self.start(stream.device(), queue, arguments, &reserved, true) })
    }
}

/// The steps of a plan. On a GPU, one that repeats is replayed as a CUDA graph.
pub struct Sequence {
    /// None for a step at which nothing runs.
    steps: Vec<Option<Compiled>>,
    replay: Option<Mutex<cuda::Replay>>,
    needs: cpu::ScratchNeeds,
    /// Whether a step is cuBLAS's or cuDNN's and has not run yet. They load their kernels at the first launch.
    will_load_kernels: AtomicBool,
}

impl Sequence {
    /// The most host memory that they take for that.
    const LOADING_BYTES: usize = 512 << 20;

    pub fn new(device: &'static Device, works: &[&Work]) -> Result<Self> {
        let runs = |work: &&Work| !matches!(work, Work::Output { .. });
        let mut compiled =
            Compiled::all(device, &Vec::from_iter(works.iter().copied().filter(runs)))?.into_iter();
        let steps: Vec<_> = works.iter().map(|work| runs(work).then(|| compiled.next()).flatten()).collect();
        let launchers = steps.iter().enumerate().filter_map(|(number, step)| match step {
            Some(Compiled::Cuda(launcher)) => Some((number, Arc::clone(launcher))),
            _ => None,
        });
        let will_load_kernels = launchers.clone().any(|(_, launcher)| launcher.functions().is_none()).into();
        let replay = cuda::Replay::of(device, launchers.collect())?.map(Mutex::new);
        let needs = cpu::ScratchNeeds::of_all(steps.iter().flatten().map(Compiled::needs));
        Ok(Self { steps, replay, needs, will_load_kernels })
    }

    /// For each step.
    pub fn scratch_bytes(&self) -> Vec<usize> {
        self.steps.iter().map(|step| step.as_ref().map_or(0, Compiled::scratch_bytes)).collect()
    }

    /// Enqueues the steps, and counts those that have `started`. It tells neither gates nor watchers.
    ///
    /// # Safety
    /// The stream is of the device that it was compiled for. Each address lies in one of `uses`, has all the
    /// elements that its step touches, and is as aligned as that says.
    pub unsafe fn launch<'a>(
        &self,
        stream: &Arc<Stream>,
        uses: impl Iterator<Item = (&'a Arc<Storage>, Access)> + Clone,
        arguments: &Arguments,
        started: &mut usize,
    ) -> Result<()> {
        let reserved = self.needs.reserve()?;
        if self.will_load_kernels.load(Relaxed) {
            heap::check_free(Self::LOADING_BYTES, "cuBLAS or cuDNN")?;
            self.will_load_kernels.store(false, Relaxed);
        }
        stream.enqueue_or_capture(uses, |queue, is_captured| {
            if let (Some(replay), Queue::Cuda(raw), false) = (&self.replay, queue, is_captured || fault::is_armed(FaultSite::Launch))
                // SAFETY: each address has the elements that its step touches, and the stream keeps their memory.
                && unsafe { replay.lock().launch(raw, arguments) }?
            {
                *started = self.steps.len();
                return Ok(());
            }
            for (number, step) in self.steps.iter().enumerate() {
                if let Some(step) = step {
                    // SAFETY: each address has the elements that its step touches, and the stream keeps their memory.
                    unsafe { step.start(stream.device(), queue, arguments.of(number), &reserved, number == 0) }?;
                }
                *started += 1;
            }
            Ok(())
        })
    }
}
