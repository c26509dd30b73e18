//! Renders the flag table as `--help` and as `docs/flags.md`.

use super::flag::Flag;
use super::gates::GATES;
use super::table::SECTIONS;
use super::{Program, ProgramName, hub};

const WIDTH: usize = 100;

const COMMANDS: &str = "\
Runs a CSI driver's provisioner, attacher and resizer in one process, and its snapshotter if asked.

Usage:
  chandler [FLAGS]         Run beside the driver's controller
  chandler hub [FLAGS]     Serve the cluster-wide API with no driver; see chandler hub --help
  chandler check [FLAGS]   Plan or verify a swap; see chandler check --help
  chandler why KIND/NAME   Explain what a pod, claim or snapshot waits for; see chandler why --help
  chandler ui [FLAGS]      Open a live page of pools, claims and operations
  chandler completion SH   Print completions for a shell
  chandler crds            Print the CustomResourceDefinitions as YAML
";

const HUB: &str = "\
Serves one API for the whole cluster: the rows that instances report, and the claims and capacity
of the drivers that report none. It has no driver, and changes no claim or volume.

Usage: chandler hub [FLAGS]
";

const SPELLINGS: &str = "\
A flag takes one dash or two. Its value follows `=` or a space; a switch takes one only after `=`.
Durations are written as in Go: `90s`, `1m30s`. The last of a repeated flag counts.
";

const PER_PART: &str = "\
The provisioner, the attacher, the resizer and the snapshotter are Chandler's parts.
A shared flag applies to each part. With a part's name in front (`--attacher-timeout`,
`--resizer-kube-api-qps`) it applies to that part, and wins over the shared form.
";

const NAMES: &str = "\
Started as `csi-provisioner`, `csi-attacher`, `csi-resizer` or `csi-snapshotter`, the binary runs
that part alone and refuses the flags of the others. An unknown flag or a bad value ends the process
with status 2.
";

const VARIABLES: &[(&str, &str)] = &[
    ("POD_NAMESPACE", "The namespace of the Leases and the journal. Unset, the service account's."),
    (
        "NAMESPACE",
        "The namespace of capacity objects, and of the journal if POD_NAMESPACE is unset.",
    ),
    ("POD_NAME", "The pod from which the owner of capacity objects is found."),
    ("POD_IP", "The default of --advertise-address."),
    ("NODE_NAME", "The node, in per-node mode."),
    ("HOSTNAME", "This replica's name in Leases and events. Unset, the kernel's hostname."),
    (
        "KUBECONFIG",
        "Kubeconfigs to merge. --kubeconfig wins, except under the name csi-provisioner.",
    ),
    ("HTTPS_PROXY", "A proxy for kube-apiserver, unless NO_PROXY exempts it or it is on loopback."),
];

/// The text of `--help`.
pub fn help(program: Program) -> String {
    help_of(program.into())
}

/// The same under any name.
pub fn help_of(program: ProgramName) -> String {
    let mut text = match program {
        ProgramName::Chandler => format!("{COMMANDS}\n{SPELLINGS}{PER_PART}"),
        ProgramName::Sidecar(part) => {
            format!("Runs Chandler's {part} alone.\n\nUsage: {program} [FLAGS]\n\n{SPELLINGS}")
        }
    };
    for section in SECTIONS.iter().filter(|section| program.takes(section)) {
        text += &format!("\n{}:\n", section.title);
        for flag in section.flags {
            text += &entry(&usage(flag), flag.default, flag.help);
        }
    }
    text += "\nFeature gates:\n";
    text.extend(GATES.iter().map(|gate| entry(gate.name, Some(gate.default), gate.help)));
    text += "\nEnvironment:\n";
    text.extend(VARIABLES.iter().map(|(name, help)| entry(name, None, help)));
    text
}

/// The text of `chandler hub --help`.
pub fn hub_help() -> String {
    let flags = SECTIONS.iter().flat_map(|section| section.flags).filter(|flag| hub::takes(flag));
    let entries: String = flags.map(|flag| entry(&usage(flag), flag.default, flag.help)).collect();
    format!("{HUB}\n{SPELLINGS}\nFlags:\n{entries}")
}

/// The text of `docs/flags.md`.
pub fn reference() -> String {
    let mut text = format!(
        "<!-- Written from src/flags/table.rs by `make generate`. -->\n\n\
         # Flags\n\n{SPELLINGS}\n{PER_PART}\n{NAMES}"
    );
    let row =
        |name: &str, default: &str, help: &str| format!("| `{name}` | {default} | {help} |\n");
    for section in &SECTIONS {
        text += &format!("\n## {}\n\n| Flag | Default | Meaning |\n|---|---|---|\n", section.title);
        for flag in section.flags {
            text += &row(&usage(flag), flag.default.unwrap_or_default(), flag.help);
        }
    }
    let hubs = hub::FLAGS.map(|name| format!("`--{name}`")).join(", ");
    text += &format!("\n## The hub\n\n`chandler hub` takes only these: {hubs}.\n");
    text += "\n## Feature gates\n\n| Gate | Default | Meaning |\n|---|---|---|\n";
    text.extend(GATES.iter().map(|gate| row(gate.name, gate.default, gate.help)));
    text += "\n## Environment\n\n| Variable | Meaning |\n|---|---|\n";
    text.extend(VARIABLES.iter().map(|(name, help)| format!("| `{name}` | {help} |\n")));
    text
}

fn usage(flag: &Flag) -> String {
    match flag.kind.placeholder() {
        Some(placeholder) => format!("--{}={placeholder}", flag.name),
        None => format!("--{}", flag.name),
    }
}

fn entry(name: &str, default: Option<&str>, help: &str) -> String {
    const INDENT: &str = "     ";
    let default = default.map(|default| format!("  (default {default})")).unwrap_or_default();
    let mut text = format!("  {name}{default}\n{INDENT}");
    let mut column = INDENT.len();
    for word in help.split(' ') {
        if column + 1 + word.len() > WIDTH {
            text += &format!("\n{INDENT}");
            column = INDENT.len();
        }
        text += &format!(" {word}");
        column += 1 + word.len();
    }
    text + "\n"
}
