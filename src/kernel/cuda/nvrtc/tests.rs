use std::process::Command;

use super::{compile, compiler, worker};
use crate::error::{Result, Status};
use crate::os::mappings;

const SOURCE: &str = "extern \"C\" __global__ void kernel(float *x) { x[threadIdx.x] = expf(x[0]); }";

fn built_library() -> String {
    std::env::var("GPURDMA_LIBRARY").expect("ctest names the built library")
}

/// `setup` is for a shell, which then becomes the worker.
fn compile_in_worker(setup: &str, library: &str, source: &str, architecture: u32) -> Result<Vec<u8>> {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{setup}; exec \"$0\" \"$1\"")]);
    command.arg(mappings::dynamic_loader()?).arg(library);
    worker::compile(command, &compiler()?.library, compiler()?.job(source, architecture))
}

#[test]
#[ignore = "needs NVRTC"]
fn a_worker_gives_the_same_code_and_log() {
    // Longer than a socket's buffer, both ways.
    let long = format!("__device__ char text[] = \"{}\"; {SOURCE}", "x".repeat(1 << 19));
    for (source, architecture) in [(SOURCE, 90), (SOURCE, 95), (&long, 90)] {
        let code = compile_in_worker(":", &built_library(), source, architecture).unwrap();
        assert!(code == compile(source, architecture).unwrap());
    }
    let failure = compile_in_worker(":", &built_library(), "int x = undeclared;", 90).unwrap_err();
    assert!(failure.status() == Status::Device && failure.to_string().contains("undeclared"), "{failure}");
}

#[test]
#[ignore = "needs NVRTC"]
fn a_worker_without_room_gives_out_of_memory() {
    // So long that the limit also falls in the middle of its compilation.
    let source = &SOURCE.replace("x[threadIdx.x] =", &"x[0] = logf(x[threadIdx.x]); x[1] =".repeat(150));
    let mut failures = Vec::new();
    let code = (16..1024).step_by(2).find_map(|mebibytes| {
        let limit = format!("ulimit -v {}", mebibytes << 10);
        compile_in_worker(&limit, &built_library(), source, 90).map_err(|failure| failures.push(failure)).ok()
    });
    assert!(code == Some(compile(source, 90).unwrap()));
    failures.iter().for_each(|failure| assert_eq!(failure.status(), Status::OutOfMemory, "{failure}"));
    assert!(failures.iter().any(|failure| failure.to_string().contains("signal")), "{failures:?}");
}

#[test]
#[ignore = "needs NVRTC"]
fn a_worker_that_cannot_load_names_the_file() {
    let failure = compile_in_worker(":", "/absent/libgpurdma.so", &" ".repeat(1 << 20), 90).unwrap_err();
    assert!(failure.status() == Status::Unavailable && failure.to_string().contains("/absent/"), "{failure}");
}
