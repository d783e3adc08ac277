//! NVRTC's entry points, and one compilation with them.

use std::ffi::{CString, c_char, c_int};

use cudarc::nvrtc::sys::{nvrtcProgram, nvrtcResult};
use serde::{Deserialize, Serialize};

use crate::device::cuda::entry_points;
use crate::error::{Cause, Status};

const MAX_LOG_BYTES: usize = 2000;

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

#[derive(Serialize, Deserialize)]
pub struct Job<'a> {
    pub source: &'a str,
    pub options: Vec<String>,
    pub wants_ptx: bool,
}

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub is_out_of_memory: bool,
    pub message: String,
}

impl Cause for Failure {
    fn status(&self) -> Status {
        if self.is_out_of_memory { Status::OutOfMemory } else { Status::Device }
    }
}

pub type Outcome = Result<Vec<u8>, Failure>;

pub fn check(code: nvrtcResult) -> Result<(), Failure> {
    match code {
        nvrtcResult::NVRTC_SUCCESS => Ok(()),
        _ => Err(Failure {
            is_out_of_memory: code == nvrtcResult::NVRTC_ERROR_OUT_OF_MEMORY,
            message: format!("NVRTC failed with {code:?}"),
        }),
    }
}

struct Program<'a>(nvrtcProgram, &'a Library);

impl Program<'_> {
    fn fetch(
        &self,
        size: unsafe extern "C" fn(nvrtcProgram, *mut usize) -> nvrtcResult,
        get: unsafe extern "C" fn(nvrtcProgram, *mut c_char) -> nvrtcResult,
    ) -> Outcome {
        let mut len = 0;
        // SAFETY: the program is live, and the buffer has the size that NVRTC asked for.
        unsafe {
            check(size(self.0, &mut len))?;
            let mut bytes = vec![0_u8; len];
            check(get(self.0, bytes.as_mut_ptr().cast())).map(|()| bytes)
        }
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: the program is ours.
        let _ = unsafe { (self.1.destroy)(&mut self.0) };
    }
}

impl Library {
    pub fn of(nvrtc: libloading::Library) -> Option<Self> {
        // SAFETY: the types are those of nvrtc.h.
        unsafe { Self::bind(nvrtc) }.ok()
    }

    pub fn run(&self, job: &Job) -> Outcome {
        let text = |text: &str| CString::new(text).expect("generated text has no NUL");
        let options: Vec<_> = job.options.iter().map(|option| text(option)).collect();
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let (mut raw, none) = (std::ptr::null_mut(), std::ptr::null());
        // SAFETY: the output is live, and NVRTC copies the text.
        check(unsafe {
            (self.create)(&mut raw, text(job.source).as_ptr(), c"gpurdma.cu".as_ptr(), 0, none, none)
        })?;
        let program = Program(raw, self);
        // SAFETY: the program and the options are live.
        if let Err(cause) = check(unsafe { (self.compile)(raw, pointers.len() as i32, pointers.as_ptr()) }) {
            let log = program.fetch(self.log_size, self.log)?;
            let log = String::from_utf8_lossy(&log[..log.len().saturating_sub(1).min(MAX_LOG_BYTES)]);
            return Err(Failure { message: format!("{cause} ({})", log.trim()), ..cause });
        }
        if job.wants_ptx {
            program.fetch(self.ptx_size, self.ptx)
        } else {
            program.fetch(self.cubin_size, self.cubin)
        }
    }
}
