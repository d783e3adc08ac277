//! NVRTC, found at run time: which options it gets, and in which process it runs.

mod library;
mod worker;

use library::{Job, Library, check};

use crate::device::cuda::{open_library, usable_versions};
use crate::device::{OptionalLibrary, heap};
use crate::diagnostics::fault::{self, FaultSite};
use crate::error::{Result, error};
use crate::os::pages;

/// No contraction: a value must round the same in every kernel that computes it.
pub const OPTIONS: [&str; 3] = ["--std=c++17", "--fmad=false", "-w"];

/// What saves compile time and changes no result, with the version that has it.
const QUICKER: [((i32, i32), &str); 2] = [((12, 4), "--minimal"), ((12, 9), "--no-cache")];

/// The most heap that a kernel's code and its copies take, for each byte of source.
const CODE_BYTES: usize = 32;

struct Compiler {
    library: Library,
    version: (i32, i32),
    /// As in `sm_90`.
    architectures: Vec<u32>,
}

fn compiler() -> Result<&'static Compiler> {
    static COMPILER: OptionalLibrary<Compiler> = OptionalLibrary::new("NVRTC", 256 << 20);
    COMPILER.get_or_load(|| {
        let remedy = "install the CUDA toolkit or the nvidia-cuda-nvrtc wheel, and put its folder on LD_LIBRARY_PATH or in CUDA_HOME";
        let versions = usable_versions();
        let library = open_library("nvrtc", versions).and_then(Library::of).ok_or_else(|| {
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
    })
}

/// The major and minor version, or why there is none.
pub fn version() -> Result<(i32, i32)> {
    compiler().map(|compiler| compiler.version)
}

impl Compiler {
    fn job<'a>(&self, source: &'a str, architecture: u32) -> Job<'a> {
        let newest = self.architectures.iter().filter(|&&known| known <= architecture).max();
        let older = newest.filter(|&&known| known != architecture);
        let target =
            older.map_or(format!("-arch=sm_{architecture}"), |older| format!("-arch=compute_{older}"));
        let quicker =
            QUICKER.into_iter().filter_map(|(since, option)| (self.version >= since).then_some(option));
        let options = OPTIONS.into_iter().chain(quicker).map(String::from).chain([target]).collect();
        Job { source, options, wants_ptx: older.is_some() }
    }
}

/// Machine code for `sm_<architecture>`. For a GPU that NVRTC does not know, PTX of an older one, which the
/// driver compiles. It needs no GPU.
pub fn compile(source: &str, architecture: u32) -> Result<Vec<u8>> {
    heap::check_room(source.len(), CODE_BYTES)?;
    let compiler = compiler()?;
    fault::check(FaultSite::Compilation)?;
    let (job, (major, minor)) = (compiler.job(source, architecture), compiler.version);
    // NVRTC aborts its process when `malloc` fails. A worker costs time, so it is kept for where that can happen.
    // The unit tests are a program, and so cannot be started as one.
    let code = if pages::are_limited() && !cfg!(test) {
        worker::command().and_then(|command| worker::compile(command, &compiler.library, job))
    } else {
        compiler.library.run(&job).map_err(Into::into)
    };
    code.map_err(|cause| {
        cause.context(format_args!("NVRTC {major}.{minor} cannot compile a kernel for sm_{architecture}"))
    })
}

#[cfg(test)]
mod tests;
