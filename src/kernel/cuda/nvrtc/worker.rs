//! One compilation in a process of its own, whose end is only an error here.
//!
//! The worker is this library, which the dynamic loader runs as a program, so there is no second file to install.
//! Its standard input is a socket, which carries the job one way and the outcome the other.

use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use super::library::{Job, Library, Outcome};
use crate::error::{Error, Result, bail, ensure};
use crate::os::fork::Uninherited;
use crate::os::{mappings, pages};
use crate::sync::threads;
use crate::sync::wait::{Deadline, uncancelled};

const LONGEST_COMPILATION: Duration = Duration::from_secs(600);
/// With less left, a failure counts as a lack of memory.
const AMPLE_BYTES: usize = 64 << 20;

/// The path of NVRTC, and what to compile with it.
type Request<'a> = (&'a [u8], Job<'a>);

/// The entry point that build.rs names. The loader jumps to it, and `main` expects the stack of a call.
macro_rules! entry_point {
    ($call:literal) => {
        std::arch::global_asm!(
            ".globl gpurdma_worker_start",
            ".hidden gpurdma_worker_start",
            ".balign 4",
            concat!("gpurdma_worker_start: ", $call, " {}"),
            sym main,
        );
    };
}
#[cfg(target_arch = "x86_64")]
entry_point!("call");
#[cfg(target_arch = "aarch64")]
entry_point!("bl");

extern "C" fn main() -> ! {
    // SAFETY: the first keeps an abort from leaving a core file. The second ends a process that has nothing to save.
    unsafe {
        libc::prctl(libc::PR_SET_DUMPABLE, 0);
        libc::_exit(serve().is_err().into())
    }
}

fn serve() -> io::Result<()> {
    let (mut parent, mut request) = (UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?), Vec::new());
    parent.read_to_end(&mut request)?;
    let (path, job): Request = postcard::from_bytes(&request).map_err(io::Error::other)?;
    // SAFETY: loading runs only NVRTC's own initialisers.
    let nvrtc = unsafe { libloading::Library::new(OsStr::from_bytes(path)) }.ok().and_then(Library::of);
    let mut outcome = nvrtc.as_ref().ok_or(io::ErrorKind::NotFound)?.run(&job);
    if let Err(failure) = &mut outcome {
        // NVRTC blames whatever it could not allocate, such as its built-ins.
        failure.is_out_of_memory |= !pages::are_free(AMPLE_BYTES);
    }
    parent.write_all(&postcard::to_stdvec(&outcome).map_err(io::Error::other)?)
}

/// What starts a worker.
pub fn command() -> Result<Command> {
    let mut command = Command::new(mappings::dynamic_loader()?);
    command.arg(mappings::file_at(main as *const () as usize)?);
    Ok(command)
}

pub fn compile(mut command: Command, nvrtc: &Library, job: Job) -> Result<Vec<u8>> {
    let path = mappings::file_at(nvrtc.compile as usize)?;
    let request: Request = (path.as_os_str().as_bytes(), job);
    let request = postcard::to_stdvec(&request).expect("a job has only text and flags");
    // NVRTC finds its built-ins by name, and this process may have them from a search path of its own.
    let mut folders = path.parent().expect("it is a file's path").as_os_str().to_owned();
    if let Some(more) = std::env::var_os("LD_LIBRARY_PATH").filter(|more| !more.is_empty()) {
        folders.extend([OsStr::new(":"), &more]);
    }
    command.env("LD_LIBRARY_PATH", folders).env_remove("LD_PRELOAD");

    let mut worker = Worker::start(&mut command)
        .map_err(|cause| Error::os(format_args!("start {:?} to run it", command.get_program()), cause))?;
    let (reply, status) = uncancelled(|| worker.exchange(&request))?;
    if let Ok(outcome) = postcard::from_bytes::<Outcome>(&reply) {
        return Ok(outcome?);
    }
    for file in [Path::new(command.get_args().last().unwrap_or_default()), &path] {
        ensure!(file.exists(), Unavailable, "its process needs {}, which has been removed", file.display());
    }
    let status = status.map_or_else(String::new, |status| format!(" with {status}"));
    bail!(OutOfMemory, "its process has ended{status}, most likely for lack of memory; raise `ulimit -v`")
}

struct Worker {
    process: Child,
    socket: Uninherited<UnixStream>,
    /// While this is open, writing to a worker that has died raises no SIGPIPE.
    _far_end: Uninherited<UnixStream>,
}

impl Worker {
    fn start(command: &mut Command) -> io::Result<Self> {
        let (socket, far_end) = UnixStream::pair()?;
        let (socket, far_end) = (Uninherited::new(socket)?, Uninherited::new(far_end)?);
        socket.set_nonblocking(true)?;
        command.stdin(OwnedFd::from(far_end.try_clone()?)).stdout(Stdio::null()).stderr(Stdio::null());
        // A signal to the whole job, such as Ctrl-C, is the program's to act on.
        let process = threads::with_signals_blocked(|| command.spawn())?;
        Ok(Self { process, socket, _far_end: far_end })
    }

    /// All that it has written when it ends, and its status unless the program has reaped it.
    fn exchange(&mut self, mut unsent: &[u8]) -> Result<(Vec<u8>, Option<ExitStatus>)> {
        let (deadline, mut socket) = (Deadline::after(LONGEST_COMPILATION), &*self.socket);
        let (mut reply, mut end) = (Vec::new(), None);
        deadline.poll(|| {
            end = self.process.try_wait().transpose();
            if !unsent.is_empty() {
                unsent = &unsent[socket.write(unsent).unwrap_or(0)..];
                _ = unsent.is_empty().then(|| socket.shutdown(Shutdown::Write));
            }
            // It stops at what has not arrived yet.
            _ = socket.read_to_end(&mut reply);
            Ok(end.is_some())
        })?;
        let Some(status) = end else {
            _ = self.process.kill().and_then(|()| self.process.wait());
            return Err(deadline.missed("its process"));
        };
        Ok((reply, status.ok()))
    }
}
