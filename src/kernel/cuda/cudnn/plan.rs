//! From a graph to an engine that runs it, by way of the disk cache or cuDNN's heuristics.

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::*;
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::*;
use cudarc::cudnn::sys::cudnnBackendHeurMode_t::{CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK};
use cudarc::cudnn::sys::{self, cudnnBackendNumericalNote_t};
use cudarc::driver::sys::CUstream;
use parking_lot::Mutex;

use super::accepted_or_declined;
use super::descriptor::{Descriptor, Note, check, list, one};
use super::graph::{OperationGraph, TensorBinding};
use super::library::library;
use crate::device::cuda::Gpu;
use crate::error::{Result, error};
use crate::kernel::StepArguments;
use crate::kernel::cuda::disk_cache::{self, CachedKernel};

/// The handles that no thread is using, with the index of each one's GPU.
static SPARE_HANDLES: Mutex<Vec<(usize, usize)>> = Mutex::new(Vec::new());

/// Lends `work` a handle of `gpu`, whose context is current.
fn with_handle<T>(gpu: &Gpu, work: impl FnOnce(sys::cudnnHandle_t) -> Result<T>) -> Result<T> {
    let spare = SPARE_HANDLES.lock().extract_if(.., |(owner, _)| *owner == gpu.index).next();
    let mut handle = spare.map_or(std::ptr::null_mut(), |(_, handle)| handle as sys::cudnnHandle_t);
    if handle.is_null() {
        // SAFETY: the output is live.
        check(unsafe { (library()?.create_handle)(&mut handle) }, "cudnnCreate")?;
    }
    let result = work(handle);
    SPARE_HANDLES.lock().push((gpu.index, handle as usize));
    result
}

/// What rules an engine out.
pub struct Limits<'a> {
    pub notes: &'a [cudnnBackendNumericalNote_t],
    pub workspace_bytes: usize,
}

pub struct ExecutionPlan {
    gpu: &'static Gpu,
    engine: Descriptor,
    workspace_bytes: usize,
    graph: OperationGraph,
}

fn workspace_bytes(engine: &Descriptor) -> Result<usize> {
    let mut bytes = [0_i64];
    engine.get(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, &mut bytes).map(|_| bytes[0] as usize)
}

fn notes(config: &Descriptor) -> Result<Vec<Note>> {
    let (mut engine, mut notes) = ([Descriptor::empty(CUDNN_BACKEND_ENGINE_DESCRIPTOR)?], vec![Note(0); 32]);
    config.get(CUDNN_ATTR_ENGINECFG_ENGINE, &mut engine)?;
    let count = engine[0].get(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, &mut notes)?;
    notes.truncate(count);
    Ok(notes)
}

/// The first engine that the heuristics name, that is within `limits`, and that builds.
fn choose(handle: sys::cudnnHandle_t, graph: &OperationGraph, limits: &Limits) -> Result<Descriptor> {
    let whole = [
        (CUDNN_ATTR_OPERATIONGRAPH_OPS, list(&graph.operations)),
        (CUDNN_ATTR_OPERATIONGRAPH_HANDLE, one(&handle)),
    ];
    let whole = Descriptor::new(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, &whole)?;
    let mut failure = error!(Unsupported, "cuDNN has no engine for it");
    for mode in [CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK] {
        let query =
            [(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, one(&whole)), (CUDNN_ATTR_ENGINEHEUR_MODE, one(&mode))];
        let heuristics = Descriptor::new(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, &query);
        let Ok(heuristics) = accepted_or_declined(heuristics)? else { continue };
        let count = heuristics.get::<Descriptor>(CUDNN_ATTR_ENGINEHEUR_RESULTS, &mut []).unwrap_or(0);
        let mut configs = (0..count)
            .map(|_| Descriptor::empty(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR))
            .collect::<Result<Vec<_>>>()?;
        let count = if count > 0 { heuristics.get(CUDNN_ATTR_ENGINEHEUR_RESULTS, &mut configs)? } else { 0 };
        for config in configs.iter().take(count) {
            let notes = notes(config)?;
            if limits.notes.iter().any(|&note| notes.contains(&Note(note as u32))) {
                continue;
            }
            let plan = [
                (CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, one(config)),
                (CUDNN_ATTR_EXECUTION_PLAN_HANDLE, one(&handle)),
            ];
            match accepted_or_declined(Descriptor::new(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, &plan))? {
                Ok(engine) if workspace_bytes(&engine)? <= limits.workspace_bytes => return Ok(engine),
                Ok(_) => {}
                Err(cause) => failure = cause,
            }
        }
    }
    Err(failure)
}

/// With any code that cuDNN has compiled for it.
fn serialised(engine: &Descriptor) -> Result<Vec<u8>> {
    let mut text = vec![0; engine.get::<u8>(CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, &mut [])?];
    engine.get(CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, &mut text).map(|_| text)
}

impl ExecutionPlan {
    /// `description` says all that the graph was made from.
    pub(super) fn new(
        gpu: &'static Gpu,
        description: &str,
        graph: OperationGraph,
        limits: &Limits,
    ) -> Result<Self> {
        let (_current, start) = (gpu.make_current_beside_captures()?, std::time::Instant::now());
        let key = format!("cuDNN {} on {}: {description} {:?}", super::version()?, gpu.name, graph.bindings);
        let cached = disk_cache::folder().map(|folder| CachedKernel::new(&folder, &key, gpu.architecture));
        let engine = with_handle(gpu, |handle| {
            let stored = cached.as_ref().and_then(CachedKernel::read).and_then(|text| {
                let plan = [
                    (CUDNN_ATTR_EXECUTION_PLAN_HANDLE, one(&handle)),
                    (CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, list(&text)),
                ];
                Descriptor::new(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, &plan).ok()
            });
            stored.map_or_else(
                // A plan that cannot be kept only costs its time again.
                || {
                    choose(handle, &graph, limits).inspect(|engine| {
                        drop(cached.as_ref().map(|cached| serialised(engine).map(|text| cached.write(&text))))
                    })
                },
                Ok,
            )
        })?;
        log::debug!("made a cuDNN plan in {} ms", start.elapsed().as_millis());
        Ok(Self { gpu, workspace_bytes: workspace_bytes(&engine)?, engine, graph })
    }

    pub fn scratch_bytes(&self) -> usize {
        self.graph.scratch_bytes + self.workspace_bytes
    }

    /// # Safety
    /// The GPU's context is current, and the addresses cover the tensors and the scratch until the work ends.
    pub unsafe fn launch(
        &self,
        stream: CUstream,
        StepArguments { buffers, scratch, .. }: StepArguments,
    ) -> Result<()> {
        let address = |binding: &TensorBinding| match binding {
            TensorBinding::Buffer(buffer, bytes) => buffers[*buffer] + bytes,
            TensorBinding::Scratch(bytes) => scratch + bytes,
            TensorBinding::Number(number) => std::ptr::from_ref(number) as usize,
        };
        let (ids, addresses): (Vec<_>, Vec<_>) =
            self.graph.bindings.iter().map(|(id, binding)| (*id, address(binding))).unzip();
        let workspace = scratch + self.graph.scratch_bytes;
        let pack = [
            (CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, list(&addresses)),
            (CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, list(&ids)),
            (CUDNN_ATTR_VARIANT_PACK_WORKSPACE, one(&workspace)),
        ];
        let pack = Descriptor::new(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, &pack)?;
        // SAFETY: the handle is ours meanwhile, the descriptors are live, and the addresses cover the arrays.
        with_handle(self.gpu, |handle| unsafe {
            check((library()?.set_stream)(handle, stream), "cudnnSetStream")?;
            let code = (library()?.execute)(handle, self.engine.raw(), pack.raw());
            // The stream may be gone by the handle's next use.
            check(code, "cudnnBackendExecute")
                .and(check((library()?.set_stream)(handle, std::ptr::null_mut()), "cudnnSetStream"))
        })
    }
}
