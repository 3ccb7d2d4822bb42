//! Compresses the shaders, which are a megabyte of SPIR-V in every program that embeds them.

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=spirv");
    let folder = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
    for entry in fs::read_dir("spirv")? {
        let entry = entry?;
        let deflated = miniz_oxide::deflate::compress_to_vec(&fs::read(entry.path())?, 6);
        fs::write(folder.join(entry.file_name()), deflated)?;
    }
    Ok(())
}
