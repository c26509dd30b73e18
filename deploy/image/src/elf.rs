//! Reads the little that an image needs to know about a program.

use anyhow::{Context, Result, bail, ensure};

const MAGIC_64_BIT_LITTLE_ENDIAN: &[u8] = b"\x7fELF\x02\x01";
const PT_INTERP: usize = 3;
pub(crate) const X86_64: usize = 62;
pub(crate) const AARCH64: usize = 183;

/// The OCI name of a statically linked program's architecture. Any other program is refused.
pub(crate) fn static_architecture(program: &[u8]) -> Result<&'static str> {
    ensure!(program.starts_with(MAGIC_64_BIT_LITTLE_ENDIAN), "it is not a 64-bit Linux program");
    let field = |at: usize, size: usize| {
        let bytes =
            program.get(at..).and_then(|rest| rest.get(..size)).context("it is cut short")?;
        anyhow::Ok(bytes.iter().rev().fold(0, |value, byte| value << 8 | usize::from(*byte)))
    };
    let (headers, size, count) = (field(32, 8)?, field(54, 2)?, field(56, 2)?);
    for index in 0..count {
        let kind = field(headers.saturating_add(index * size), 4)?;
        ensure!(kind != PT_INTERP, "it is linked dynamically; build it with `make image`");
    }
    Ok(match field(18, 2)? {
        21 => "ppc64le",
        X86_64 => "amd64",
        AARCH64 => "arm64",
        243 => "riscv64",
        other => bail!("its machine type {other} is not known"),
    })
}

/// The headers of a program for this machine, with one segment of this type.
#[cfg(test)]
pub(crate) fn sample(machine: usize, segment: u8) -> Vec<u8> {
    let mut program = MAGIC_64_BIT_LITTLE_ENDIAN.to_vec();
    program.resize(120, 0);
    for (at, value) in [(18, machine as u8), (32, 64), (54, 56), (56, 1), (64, segment)] {
        program[at] = value;
    }
    program
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_complete_statically_linked_program_is_accepted() {
        let cause = |program: &[u8]| static_architecture(program).unwrap_err().to_string();
        assert_eq!(static_architecture(&sample(X86_64, 1)).unwrap(), "amd64");
        assert_eq!(static_architecture(&sample(AARCH64, 1)).unwrap(), "arm64");
        assert!(cause(&sample(X86_64, 3)).contains("dynamically"));
        assert!(cause(&sample(X86_64, 1)[..66]).contains("cut short"));
        assert!(cause(b"#!/bin/sh").contains("not a 64-bit"));
    }
}
