//! NVRTC, found at run time.

use std::ffi::{CString, c_char, c_int};
use std::sync::LazyLock;

use cudarc::nvrtc::sys::{nvrtcProgram, nvrtcResult};

use crate::device::cuda::{entry_points, open_library, usable_versions};
use crate::device::heap;
use crate::diagnostics::fault::{self, FaultSite};
use crate::error::{Error, Result, ensure, error};

/// No contraction: a value must round the same in every kernel that computes it.
pub const OPTIONS: [&str; 3] = ["--std=c++17", "--fmad=false", "-w"];

/// What saves compile time and changes no result, with the version that has it.
const QUICKER: [((i32, i32), &str); 2] = [((12, 4), "--minimal"), ((12, 9), "--no-cache")];

/// NVRTC may end the process if it runs out of memory. A third of this is what `malloc` may waste on a thread's heap.
const COMPILER_BYTES: usize = 384 << 20;

entry_points! {
    version = "nvrtcVersion" (*mut c_int, *mut c_int) -> nvrtcResult;
    architecture_count = "nvrtcGetNumSupportedArchs" (*mut c_int) -> nvrtcResult;
    architectures = "nvrtcGetSupportedArchs" (*mut u32) -> nvrtcResult;
    create = "nvrtcCreateProgram" (*mut nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char) -> nvrtcResult;
    destroy = "nvrtcDestroyProgram" (*mut nvrtcProgram) -> nvrtcResult;
    compile = "nvrtcCompileProgram" (nvrtcProgram, c_int, *const *const c_char) -> nvrtcResult;
    log_size = "nvrtcGetProgramLogSize" (nvrtcProgram, *mut usize) -> nvrtcResult;
    log = "nvrtcGetProgramLog" (nvrtcProgram, *mut c_char) -> nvrtcResult;
    cubin_size = "nvrtcGetCUBINSize" (nvrtcProgram, *mut usize) -> nvrtcResult;
    cubin = "nvrtcGetCUBIN" (nvrtcProgram, *mut c_char) -> nvrtcResult;
    ptx_size = "nvrtcGetPTXSize" (nvrtcProgram, *mut usize) -> nvrtcResult;
    ptx = "nvrtcGetPTX" (nvrtcProgram, *mut c_char) -> nvrtcResult;
}

struct Compiler {
    library: Library,
    version: (i32, i32),
    /// As in `sm_90`.
    architectures: Vec<u32>,
}

fn compiler() -> Result<&'static Compiler> {
    static COMPILER: LazyLock<Result<Compiler>> = LazyLock::new(|| {
        let remedy = "install the CUDA toolkit or the nvidia-cuda-nvrtc wheel, and put its folder on LD_LIBRARY_PATH or in CUDA_HOME";
        let versions = usable_versions();
        // SAFETY: the types are those of nvrtc.h.
        let library = open_library("nvrtc", versions)
            .and_then(|loaded| unsafe { Library::bind(loaded) }.ok())
            .ok_or_else(|| {
                error!(
                    Unavailable,
                    "libnvrtc was not found for CUDA {versions:?}, so no GPU kernel can be compiled; {remedy}"
                )
            })?;
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: the outputs are live, and the list is as long as NVRTC has said.
        unsafe {
            check((library.version)(&mut major, &mut minor))?;
            check((library.architecture_count)(&mut count))?;
            let mut architectures = vec![0; count as usize];
            check((library.architectures)(architectures.as_mut_ptr()))?;
            Ok(Compiler { library, version: (major, minor), architectures })
        }
    });
    COMPILER.as_ref().map_err(Error::clone)
}

/// The major and minor version, or why there is none.
pub fn version() -> Result<(i32, i32)> {
    compiler().map(|compiler| compiler.version)
}

fn check(code: nvrtcResult) -> Result<()> {
    ensure!(code != nvrtcResult::NVRTC_ERROR_OUT_OF_MEMORY, OutOfMemory, "NVRTC has run out of memory");
    ensure!(code == nvrtcResult::NVRTC_SUCCESS, Device, "NVRTC failed with {code:?}");
    Ok(())
}

struct NvrtcProgram(nvrtcProgram, &'static Library);

impl NvrtcProgram {
    fn fetch(
        &self,
        size: unsafe extern "C" fn(nvrtcProgram, *mut usize) -> nvrtcResult,
        get: unsafe extern "C" fn(nvrtcProgram, *mut c_char) -> nvrtcResult,
    ) -> Result<Vec<u8>> {
        let mut len = 0;
        // SAFETY: the program is live, and the buffer has the size that NVRTC asked for.
        unsafe {
            check(size(self.0, &mut len))?;
            let mut bytes = vec![0_u8; len];
            check(get(self.0, bytes.as_mut_ptr().cast())).map(|()| bytes)
        }
    }
}

impl Drop for NvrtcProgram {
    fn drop(&mut self) {
        // SAFETY: the program is ours.
        let _ = unsafe { (self.1.destroy)(&mut self.0) };
    }
}

/// Machine code for `sm_<architecture>`. For a GPU that NVRTC does not know, PTX of an older one, which the
/// driver compiles. It needs no GPU.
pub fn compile(source: &str, architecture: u32) -> Result<Vec<u8>> {
    heap::check_free(COMPILER_BYTES)?;
    let &Compiler { ref library, version: (major, minor), ref architectures } = compiler()?;
    let older = architectures
        .iter()
        .filter(|&&known| known <= architecture)
        .max()
        .filter(|&&known| known != architecture);
    fault::check(FaultSite::Compilation)?;
    let text = |text: &str| CString::new(text).expect("generated text has no NUL");
    let (target, quicker) = (
        older.map_or(format!("-arch=sm_{architecture}"), |older| format!("-arch=compute_{older}")),
        QUICKER.into_iter(),
    );
    let quicker = quicker.filter_map(|(since, option)| ((major, minor) >= since).then_some(option));
    let options: Vec<_> = OPTIONS.into_iter().chain(quicker).chain([target.as_str()]).map(text).collect();
    let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
    let (mut raw, none) = (std::ptr::null_mut(), std::ptr::null());
    // SAFETY: NVRTC is present, and copies the text.
    check(unsafe {
        (library.create)(&mut raw, text(source).as_ptr(), c"gpurdma.cu".as_ptr(), 0, none, none)
    })?;
    let program = NvrtcProgram(raw, library);
    // SAFETY: the program and the options are live.
    let code = unsafe { (library.compile)(program.0, pointers.len() as i32, pointers.as_ptr()) };
    if let Err(cause) = check(code) {
        let log = program.fetch(library.log_size, library.log)?;
        let log = String::from_utf8_lossy(&log[..log.len().saturating_sub(1).min(2000)]).into_owned();
        return Err(cause.context(format_args!(
            "NVRTC {major}.{minor} cannot compile a kernel for sm_{architecture} ({})",
            log.trim()
        )));
    }
    if older.is_some() {
        program.fetch(library.ptx_size, library.ptx)
    } else {
        program.fetch(library.cubin_size, library.cubin)
    }
}
