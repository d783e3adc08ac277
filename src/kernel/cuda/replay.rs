//! Runs a plan that repeats as a CUDA graph.
//!
//! Before each launch, all arguments are compared with those that the graph has, so nothing stale is replayed.
//! Our own kernels take new ones in place. A library's cannot, so other addresses there need another graph.

use std::collections::VecDeque;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use cudarc::driver::sys::CUstream;
use rustc_hash::FxBuildHasher;

use super::Launcher;
use crate::device::cuda::{CudaGraph, KernelNode};
use crate::device::{Device, heap};
use crate::error::Result;
use crate::kernel::Arguments;
use crate::settings;

/// Fewer launches start sooner one by one.
const MIN_LAUNCHES: u64 = 8;
/// A loop's addresses usually take turns among two or three sets.
const MAX_GRAPHS: usize = 8;
const MAX_FAILURES: u32 = 3;

struct Captured {
    graph: CudaGraph,
    /// Launches of one graph wait for each other, which would tie two streams together.
    stream: usize,
    arguments: Arguments,
    /// Of each launcher's functions.
    nodes: Vec<Vec<KernelNode>>,
}

pub struct Replay {
    device: &'static Device,
    /// Each with the number of its step.
    launchers: Vec<(usize, Arc<Launcher>)>,
    launches: u64,
    graphs: VecDeque<Captured>,
    /// Hashes of the latest arguments that had no graph. Only those that come again get one.
    misses: VecDeque<u64>,
    failures: u32,
}

impl Replay {
    /// `None` if these launches are never to be replayed.
    pub fn of(device: &'static Device, launchers: Vec<(usize, Arc<Launcher>)>) -> Result<Option<Self>> {
        let launches = launchers.iter().map(|(_, launcher)| launcher.launches()).sum();
        let is_wanted = launches >= MIN_LAUNCHES && settings::flag("GPURDMA_REPLAY")? != Some(false);
        Ok(is_wanted.then(|| Self {
            device,
            launchers,
            launches,
            graphs: VecDeque::new(),
            misses: VecDeque::new(),
            failures: 0,
        }))
    }

    fn library_steps(&self) -> impl Iterator<Item = usize> {
        self.launchers.iter().filter(|(_, launcher)| launcher.functions().is_none()).map(|&(step, _)| step)
    }

    /// Whether the libraries have had these arguments lately.
    fn comes_again(&mut self, stream: CUstream, arguments: &Arguments) -> bool {
        let mut hasher = FxBuildHasher.build_hasher();
        stream.hash(&mut hasher);
        self.library_steps().for_each(|step| arguments.of(step).hash(&mut hasher));
        let is_known = self.misses.contains(&hasher.finish());
        self.misses.truncate(MAX_GRAPHS - 1);
        self.misses.push_front(hasher.finish());
        is_known
    }

    fn capture(&self, stream: CUstream, arguments: &Arguments) -> Result<Captured> {
        let mut nodes = vec![Vec::new(); self.launchers.len()];
        let graph = CudaGraph::capture(self.device.gpu().expect("a GPU"), |captured| {
            self.launchers.iter().zip(&mut nodes).enumerate().try_for_each(
                |(number, ((step, launcher), nodes))| {
                    let launched = || KernelNode::latest(captured).map(|node| nodes.push(node));
                    // SAFETY: the context is current, and a captured launch touches no memory.
                    unsafe { launcher.launch(captured, arguments.of(*step), number == 0, launched) }
                },
            )
        })?;
        Ok(Captured { graph, stream: stream as usize, arguments: arguments.clone(), nodes })
    }

    /// A graph that has exactly these arguments, if one is there or is worth making.
    fn graph(&mut self, stream: CUstream, arguments: &Arguments) -> Result<Option<Captured>> {
        let fits = |known: &Captured| {
            known.stream == stream as usize
                && self.library_steps().all(|step| known.arguments.of(step) == arguments.of(step))
        };
        let Some(mut known) = self.graphs.iter().position(fits).and_then(|at| self.graphs.remove(at)) else {
            let is_due = self.failures < MAX_FAILURES && self.comes_again(stream, arguments)
                // A lack of room may pass, so it must not count as a failure.
                && heap::check_for_driver().is_ok();
            return is_due.then(|| self.capture(stream, arguments)).transpose();
        };
        for ((step, launcher), nodes) in self.launchers.iter().zip(&known.nodes) {
            if known.arguments.of(*step) != arguments.of(*step) {
                for (function, &node) in launcher.functions().into_iter().flatten().zip(nodes) {
                    // SAFETY: the node was captured from this function, and a launch's context is current.
                    unsafe { function.update(&known.graph, node, arguments.of(*step)) }?;
                }
            }
        }
        known.arguments.clone_from(arguments);
        Ok(Some(known))
    }

    /// Says whether it has launched. If not, the steps are to be launched one by one.
    ///
    /// # Safety
    /// The GPU's context is current, and the addresses cover what the steps touch until they end.
    pub unsafe fn launch(&mut self, stream: CUstream, arguments: &Arguments) -> Result<bool> {
        let graph = self.graph(stream, arguments).unwrap_or_else(|cause| {
            log::warn!("a repeated step runs without a CUDA graph: {cause}");
            self.failures += 1;
            None
        });
        let Some(captured) = graph else { return Ok(false) };
        // SAFETY: the graph has these addresses, which cover what its steps touch until they end.
        unsafe { captured.graph.launch(stream) }?;
        self.device.counters.launches.add(self.launches);
        self.device.counters.replays.add(1);
        self.graphs.truncate(MAX_GRAPHS - 1);
        self.graphs.push_front(captured);
        Ok(true)
    }
}
