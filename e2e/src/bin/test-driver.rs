//! The test CSI driver as a program.

use chandler_e2e::driver::{Flags, serve};
use clap::Parser;

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    serve(Flags::parse().into_config()?).await
}
