//! CUDA graphs: the caller's, into which we launch, and our own.

use std::sync::LazyLock;

use cudarc::driver::sys::{self, CUgraph, CUgraphNode, CUresult, CUstream, CUstreamCaptureStatus};

use super::stream::{HostWork, hand_over};
use super::{Gpu, Stream, check};
use crate::error::{Result, ensure, error};

/// The graph that `stream` is being captured into, and its latest node if there is just one.
fn capture_info(stream: CUstream) -> Result<(CUgraph, Option<CUgraphNode>)> {
    type Query = unsafe extern "C" fn(
        CUstream,
        *mut CUstreamCaptureStatus,
        *mut u64,
        *mut CUgraph,
        *mut *const CUgraphNode,
        *mut usize,
    ) -> CUresult;
    // SAFETY: the driver is loaded for good, and has had this form since CUDA 11.3. cudarc has only a later one.
    static QUERY: LazyLock<Option<Query>> =
        LazyLock::new(|| unsafe { sys::culib().get(c"cuStreamGetCaptureInfo_v2").ok().map(|query| *query) });
    let query = QUERY.ok_or_else(|| error!(Unsupported, "the driver lacks cuStreamGetCaptureInfo_v2"))?;
    let (mut status, mut id) = (CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE, 0);
    let (mut graph, mut latest, mut count) = (std::ptr::null_mut(), std::ptr::null(), 0);
    // SAFETY: the stream is valid and the outputs are live.
    let code = unsafe { query(stream, &mut status, &mut id, &mut graph, &mut latest, &mut count) };
    check(code, "cuStreamGetCaptureInfo")?;
    ensure!(
        status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE,
        Unsupported,
        "an earlier call has broken the stream's capture"
    );
    // SAFETY: the driver's list has `count` nodes until the next call on the stream.
    Ok((graph, (count == 1).then(|| unsafe { *latest })))
}

/// Runs `work` once the graph that `stream` is being captured into is gone, with all its copies and launches.
/// It must not call CUDA.
pub fn when_graph_is_gone(stream: CUstream, work: HostWork) -> Result<()> {
    let (graph, mut object) = (capture_info(stream)?.0, std::ptr::null_mut());
    let flags = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
    hand_over(work, |run, work| {
        // SAFETY: the function takes that pointer, and the output is live.
        check(unsafe { sys::cuUserObjectCreate(&mut object, work, run, 1, flags) }, "cuUserObjectCreate")
    })?;
    // SAFETY: the graph is live, and we own one reference to the object.
    unsafe {
        let retained = check(sys::cuGraphRetainUserObject(graph, object, 1, 0), "cuGraphRetainUserObject");
        retained.and(check(sys::cuUserObjectRelease(object, 1), "cuUserObjectRelease"))
    }
}

/// A kernel's launch within a [`CudaGraph`].
#[derive(Clone, Copy)]
pub struct KernelNode(usize);

impl KernelNode {
    /// The kernel that was launched last into a stream that is being captured.
    pub fn latest(stream: CUstream) -> Result<Self> {
        capture_info(stream)?
            .1
            .map(|node| Self(node as usize))
            .ok_or_else(|| error!(Unsupported, "a launch has left no single node"))
    }
}

/// Launches that were captured once, and can be replayed with one call.
pub struct CudaGraph {
    gpu: &'static Gpu,
    /// Its nodes name those of the executable.
    template: usize,
    executable: usize,
}

impl CudaGraph {
    /// Of what `launch` does to a stream. None of it runs.
    pub fn capture(gpu: &'static Gpu, launch: impl FnOnce(CUstream) -> Result<()>) -> Result<Self> {
        let (_current, stream) = (gpu.make_current_beside_captures()?, Stream::new(gpu)?);
        let (mut template, mut executable) = (std::ptr::null_mut(), std::ptr::null_mut());
        // SAFETY: the stream is ours alone, the context is current, and the outputs are live.
        unsafe {
            let relaxed = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
            check(sys::cuStreamBeginCapture_v2(stream.raw(), relaxed), "cuStreamBeginCapture")?;
            let launched = crate::error::catch_panic(|| launch(stream.raw()));
            let ended = check(sys::cuStreamEndCapture(stream.raw(), &mut template), "cuStreamEndCapture");
            let mut graph = Self { gpu, template: template as usize, executable: 0 };
            launched.and(ended)?;
            check(sys::cuGraphInstantiateWithFlags(&mut executable, template, 0), "cuGraphInstantiate")?;
            graph.executable = executable as usize;
            Ok(graph)
        }
    }

    /// Changes a kernel's arguments for later launches.
    ///
    /// # Safety
    /// The context is current, the node is this graph's, and `launch` has that kernel with arguments of its types.
    pub unsafe fn update(&self, node: KernelNode, launch: &sys::CUDA_KERNEL_NODE_PARAMS) -> Result<()> {
        // SAFETY: the node is this graph's, and the arguments, which the driver copies, fit its kernel.
        let code =
            unsafe { sys::cuGraphExecKernelNodeSetParams_v2(self.executable as _, node.0 as _, launch) };
        check(code, "cuGraphExecKernelNodeSetParams")
    }

    /// # Safety
    /// The context is current, and all memory that its kernels touch is valid until they end.
    pub unsafe fn launch(&self, stream: CUstream) -> Result<()> {
        // SAFETY: all memory that its kernels touch is valid until they end.
        check(unsafe { sys::cuGraphLaunch(self.executable as _, stream) }, "cuGraphLaunch")
    }
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        if self.executable != 0 {
            // SAFETY: it is ours, and the driver lets its launches finish.
            self.gpu
                .clean_up("cuGraphExecDestroy", || unsafe { sys::cuGraphExecDestroy(self.executable as _) });
        }
        if self.template != 0 {
            // SAFETY: it is ours.
            self.gpu.clean_up("cuGraphDestroy", || unsafe { sys::cuGraphDestroy(self.template as _) });
        }
    }
}
