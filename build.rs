fn main() {
    let major = std::env::var("CARGO_PKG_VERSION_MAJOR").expect("cargo sets the version");
    // `nodelete`: our threads and thread-local destructors outlive a dlclose.
    println!("cargo:rustc-cdylib-link-arg=-Wl,-soname,libgpurdma.so.{major},-z,nodelete");
    // See src/kernel/cuda/nvrtc/worker.rs.
    println!("cargo:rustc-cdylib-link-arg=-Wl,--entry=gpurdma_worker_start");
    // See src/os/reserve/malloc.rs.
    for name in ["malloc", "calloc", "posix_memalign", "realloc", "free"] {
        println!("cargo:rustc-cdylib-link-arg=-Wl,--wrap={name}");
    }
    // glibc ends the process if it has no memory to list a thread-local's destructor. std refers to that function
    // weakly, and keeps a list of its own when it is missing, as it is under this name.
    println!("cargo:rustc-cdylib-link-arg=-Wl,--wrap=__cxa_thread_atexit_impl");
    // `defs`: rdma-mummy-sys declares verbs that it has no stub for, which would only fail at load.
    // A sanitizer's runtime is the program's to bring.
    if std::env::var_os("CARGO_CFG_SANITIZE").is_none() {
        println!("cargo:rustc-cdylib-link-arg=-Wl,-z,defs");
    }
    println!("cargo:rerun-if-changed=build.rs");
}
