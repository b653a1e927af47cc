//! With the feature `capi`, writes `adverb.h` into cargo's output folder. `make header` copies it to `include/`.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "capi")]
    write_header();
}

#[cfg(feature = "capi")]
fn write_header() {
    const CONFIG: &str = "src/ffi/cbindgen.toml";
    const SOURCES: [&str; 4] =
        ["src/types/address.rs", "src/types/request.rs", "src/types/completion.rs", "src/ffi/mod.rs"];
    println!("cargo::rerun-if-changed=src/ffi\ncargo::rerun-if-changed=src/types");

    let mut config = cbindgen::Config::from_file(CONFIG).expect(CONFIG);
    config.after_includes = Some(format!(
        "\n#define ADV_VERSION_MAJOR {}\n#define ADV_VERSION_MINOR {}\n#define ADV_VERSION_PATCH {}",
        env!("CARGO_PKG_VERSION_MAJOR"),
        env!("CARGO_PKG_VERSION_MINOR"),
        env!("CARGO_PKG_VERSION_PATCH"),
    ));
    let builder =
        SOURCES.iter().fold(cbindgen::Builder::new().with_config(config), cbindgen::Builder::with_src);
    let mut header = Vec::new();
    match builder.generate() {
        Ok(bindings) => bindings.write(&mut header),
        // rustc explains a syntax error better.
        Err(error) => println!("cargo::warning=adverb.h was not generated: {error}"),
    }
    let folder = std::path::PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    std::fs::write(folder.join("adverb.h"), header).expect("cannot write adverb.h");
}
