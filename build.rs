fn main() {
    let major = std::env::var("CARGO_PKG_VERSION_MAJOR").expect("cargo sets the version");
    // `defs`: rdma-mummy-sys declares verbs that it has no stub for, which would only fail at load.
    // `nodelete`: our threads and thread-local destructors outlive a dlclose.
    println!("cargo:rustc-cdylib-link-arg=-Wl,-soname,libgpurdma.so.{major},-z,defs,-z,nodelete");
    println!("cargo:rerun-if-changed=build.rs");
}
