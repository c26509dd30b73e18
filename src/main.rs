//! The `chandler` binary.

fn main() {}
