//! cuDNN's entry points.

use std::ffi::{c_char, c_void};

use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t as Name, cudnnBackendAttributeType_t as Type,
    cudnnBackendDescriptor_t as Raw, cudnnBackendDescriptorType_t as Kind, cudnnHandle_t as Handle,
};
use cudarc::driver::sys::CUstream;

use crate::device::OptionalLibrary;
use crate::device::cuda::{entry_points, open_library};
use crate::error::{Result, ensure, error};
use crate::settings;

entry_points! {
    version = "cudnnGetVersion" () -> usize;
    last_error = "cudnnGetLastErrorString" (*mut c_char, usize) -> ();
    create_handle = "cudnnCreate" (*mut Handle) -> u32;
    set_stream = "cudnnSetStream" (Handle, CUstream) -> u32;
    create = "cudnnBackendCreateDescriptor" (Kind, *mut Raw) -> u32;
    destroy = "cudnnBackendDestroyDescriptor" (Raw) -> u32;
    set = "cudnnBackendSetAttribute" (Raw, Name, Type, i64, *const c_void) -> u32;
    get = "cudnnBackendGetAttribute" (Raw, Name, Type, i64, *mut i64, *mut c_void) -> u32;
    finalize = "cudnnBackendFinalize" (Raw) -> u32;
    execute = "cudnnBackendExecute" (Handle, Raw, Raw) -> u32;
}

pub fn library() -> Result<&'static Library> {
    // This part only forwards calls, and loads the others when a plan needs them.
    static LIBRARY: OptionalLibrary<Library> = OptionalLibrary::new("cuDNN", 16 << 20);
    LIBRARY.get_or_load(|| {
        ensure!(
            settings::flag("GPURDMA_CUDNN")? != Some(false),
            Unavailable,
            "GPURDMA_CUDNN turns cuDNN off"
        );
        let remedy = "install cuDNN 9 or the nvidia-cudnn-cu13 wheel, and put its folder on LD_LIBRARY_PATH";
        // SAFETY: the types are those of cudnn.h.
        let library = open_library("cudnn", &[9]).and_then(|loaded| unsafe { Library::bind(loaded) }.ok());
        library.ok_or_else(|| error!(Unavailable, "libcudnn.so.9 was not found; {remedy}"))
    })
}

/// As `10000 * major + 100 * minor + patch`, or why there is none.
pub fn version() -> Result<usize> {
    // SAFETY: it takes nothing.
    library().map(|library| unsafe { (library.version)() })
}
