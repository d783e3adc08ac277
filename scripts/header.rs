//! Prints `gpurdma.h` as cbindgen makes it. Run through `scripts/header`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let config = cbindgen::Config::from_file("cbindgen.toml")?;
    cbindgen::Builder::new()
        .with_config(config)
        .with_src("src/ffi/mod.rs")
        .with_src("src/rdma/abi/mod.rs")
        .generate()?
        .write(std::io::stdout());
    Ok(())
}
