//! Finding the driver, and turning its result codes into errors.

use std::ffi::CStr;

use cudarc::driver::sys::{self, CUresult};

use crate::device::OptionalLibrary;
use crate::error::{Error, Result, Status, bail, ensure};

const OLDEST_DRIVER: i32 = 12_000;

/// The error, if any, of the driver call `name`.
#[inline]
pub fn check(code: CUresult, name: &str) -> Result<()> {
    if code == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(describe(code, name)) }
}

#[cold]
fn describe(code: CUresult, name: &str) -> Error {
    let text = |lookup: unsafe fn(CUresult, *mut *const std::ffi::c_char) -> CUresult| {
        let mut text = std::ptr::null();
        // SAFETY: a code exists only once the driver is loaded, and it returns static strings.
        unsafe {
            (lookup(code, &mut text) == CUresult::CUDA_SUCCESS)
                .then(|| CStr::from_ptr(text).to_string_lossy())
        }
        .unwrap_or_default()
    };
    let (status, advice) = match code {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => (Status::OutOfMemory, ""),
        CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT | CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED => {
            (Status::Unsupported, "; a CUDA graph is being captured; make this call outside the capture")
        }
        CUresult::CUDA_ERROR_ILLEGAL_ADDRESS
        | CUresult::CUDA_ERROR_MISALIGNED_ADDRESS
        | CUresult::CUDA_ERROR_ILLEGAL_INSTRUCTION
        | CUresult::CUDA_ERROR_INVALID_ADDRESS_SPACE
        | CUresult::CUDA_ERROR_INVALID_PC
        | CUresult::CUDA_ERROR_HARDWARE_STACK_ERROR
        | CUresult::CUDA_ERROR_LAUNCH_TIMEOUT
        | CUresult::CUDA_ERROR_ASSERT
        | CUresult::CUDA_ERROR_LAUNCH_FAILED => (
            Status::Device,
            "; a kernel of this process has faulted and CUDA stays unusable until it exits; compute-sanitizer finds the kernel",
        ),
        CUresult::CUDA_ERROR_STUB_LIBRARY => {
            (Status::Device, "; take the CUDA toolkit's stubs folder off LD_LIBRARY_PATH")
        }
        CUresult::CUDA_ERROR_CONTEXT_IS_DESTROYED => {
            (Status::Device, "; call cudaDeviceReset() only after the last use of gpurdma")
        }
        _ => (Status::Device, ""),
    };
    let (symbol, meaning) = (text(sys::cuGetErrorName), text(sys::cuGetErrorString));
    Error::new(status, format_args!("{name} failed with {symbol} ({}): {meaning}{advice}", code as u32))
}

struct Driver {
    version: i32,
    device_count: usize,
}

fn probe() -> Result<Driver> {
    // SAFETY: loading the driver runs only its own initialisers.
    let present = unsafe { sys::is_culib_present() };
    ensure!(
        present,
        Unavailable,
        "no GPU: libcuda.so.1 was not found; install the NVIDIA driver, or start the container with its GPUs"
    );
    let (mut version, mut count) = (0, 0);
    // SAFETY: the driver is present, and the outputs are live integers.
    let started = unsafe {
        check(sys::cuInit(0), "cuInit")
            .and_then(|()| check(sys::cuDriverGetVersion(&mut version), "cuDriverGetVersion"))
            .and_then(|()| check(sys::cuDeviceGetCount(&mut count), "cuDeviceGetCount"))
    };
    if let Err(cause) = started {
        bail!(Unavailable, "no GPU: {cause}; check nvidia-smi, CUDA_VISIBLE_DEVICES and `ulimit -v`");
    }
    ensure!(
        version >= OLDEST_DRIVER,
        Unavailable,
        "no GPU: the driver supports CUDA {}, and 12.0 is needed; upgrade it",
        version / 1000
    );
    ensure!(count > 0, Unavailable, "no GPU: the driver reports none; check CUDA_VISIBLE_DEVICES");
    Ok(Driver { version, device_count: count as usize })
}

fn driver() -> Result<&'static Driver> {
    static DRIVER: OptionalLibrary<Driver> = OptionalLibrary::new("the CUDA driver", 128 << 20);
    DRIVER.get_or_load(probe)
}

/// How many GPUs there are, or why there is none. No other driver call may come before it succeeds.
pub fn device_count() -> Result<usize> {
    driver().map(|driver| driver.device_count)
}

/// As `1000 * major + 10 * minor`.
pub fn driver_version() -> Result<i32> {
    driver().map(|driver| driver.version)
}
