//! Generates the test driver's side of kubelet plugin registration.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(["registration.proto"], ["proto"])?;
    Ok(tonic_prost_build::configure().build_client(false).compile_fds(files)?)
}
