//! The command line.
//!
//! `scan` splits the arguments by the rows of `table`; each row writes its value into a `draft`,
//! which is then checked as a whole and becomes the [`Settings`]. The parser is our own because
//! drivers' charts use Go's spellings (`-timeout 1m`, `--leader-election=true`).

mod draft;
pub(crate) mod flag;
mod gates;
mod help;
mod hub;
pub(crate) mod scan;
mod settings;
mod table;
#[cfg(test)]
mod tests;
pub(crate) mod value;

use std::fmt;
use std::path::Path;

use chandler_controller::{Part, config};
pub use help::{help, help_of, hub_help, reference};
pub use hub::parse_hub;
pub(crate) use settings::Sharing;
pub use settings::{
    ApiSettings, Certificate, ClusterSettings, Endpoint, Environment, LogFormat, Note, Settings,
    Tuning,
};

use draft::Draft;
use flag::{Effect, Kind, Section};
use scan::{Given, Scanned};

/// The name that the binary was started under. [`ProgramName`] has `csi-snapshotter` too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    /// `chandler`, or any name that is not a sidecar's.
    Chandler,
    /// `csi-provisioner`, `csi-attacher` or `csi-resizer`.
    Sidecar(config::Part),
}

impl Program {
    /// The program that a path to the binary stands for.
    pub fn from_path(path: &str) -> Self {
        match ProgramName::from_path(path) {
            ProgramName::Sidecar(part) => part.in_config().map_or(Self::Chandler, Self::Sidecar),
            ProgramName::Chandler => Self::Chandler,
        }
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        ProgramName::from(*self).fmt(f)
    }
}

/// Any name that the binary may be started under.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProgramName {
    /// `chandler`, or any name that is not a sidecar's.
    Chandler,
    /// `csi-` and the name of a part.
    Sidecar(Part),
}

impl ProgramName {
    /// The name that a path to the binary stands for.
    pub fn from_path(path: &str) -> Self {
        let name = Path::new(path).file_name().and_then(|name| name.to_str());
        let part = name.and_then(|name| name.strip_prefix("csi-"));
        let part = Part::ALL.into_iter().find(|known| Some(known.as_str()) == part);
        part.map_or(Self::Chandler, Self::Sidecar)
    }

    fn can_run(self, part: Part) -> bool {
        self == Self::Chandler || self == Self::Sidecar(part)
    }

    fn takes(self, section: &Section) -> bool {
        section.parts.iter().any(|&part| self.can_run(part))
    }
}

impl From<Program> for ProgramName {
    fn from(program: Program) -> Self {
        match program {
            Program::Chandler => Self::Chandler,
            Program::Sidecar(part) => Self::Sidecar(part.into()),
        }
    }
}

impl fmt::Display for ProgramName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Chandler => f.write_str("chandler"),
            Self::Sidecar(part) => write!(f, "csi-{part}"),
        }
    }
}

/// What the flags ask for.
#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    /// Run the parts.
    Run(Box<Settings>),
    /// Print [`help`].
    Help,
    /// Print the version.
    Version,
}

/// Why a command line is refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// No such flag.
    #[error("unknown flag --{name}: {hint}")]
    Unknown {
        /// The flag, without dashes.
        name: String,
        /// What to try.
        hint: String,
    },
    /// The arguments end where this flag's value should be.
    #[error("{0} needs a value")]
    NoValue(String),
    /// A value that its flag does not take.
    #[error("invalid value {value:?} for {flag}: {expected}")]
    Invalid {
        /// The flag.
        flag: String,
        /// What it was given.
        value: String,
        /// What it takes.
        expected: String,
    },
    /// An argument that is neither a flag nor a value.
    #[error(
        "unexpected argument {0:?}: the commands are check, crds and hub, and a switch takes its value after ="
    )]
    Stray(String),
    /// Flags or variables that do not fit together.
    #[error("{0}")]
    Conflict(String),
}

/// Reads the arguments that follow the program's name.
pub fn parse(program: Program, args: &[String], env: &Environment) -> Result<Request, Error> {
    parse_tuned(program, args, env).map(|(request, _)| request)
}

/// Like [`parse`], but for a [`Request::Run`] also returns the flags that [`Settings`] has no field
/// for.
pub fn parse_tuned(
    program: impl Into<ProgramName>,
    args: &[String],
    env: &Environment,
) -> Result<(Request, Option<Tuning>), Error> {
    let program: ProgramName = program.into();
    read(program, scan::scan(program, args)?, Draft::default(), env)
}

fn read(
    program: ProgramName,
    mut scanned: Scanned,
    mut draft: Draft,
    env: &Environment,
) -> Result<(Request, Option<Tuning>), Error> {
    if scanned.help {
        return Ok((Request::Help, None));
    }
    for stray in scanned.stray {
        // The Go sidecars ignore stray arguments, so a chart that has one must keep working.
        if program == ProgramName::Chandler {
            return Err(Error::Stray(stray));
        }
        draft.notes.push(Note::Warning(format!("argument {stray:?} is not a flag and is ignored")));
    }
    check_process_flags(&scanned.flags)?;
    // A per-part flag, such as `--attacher-timeout`, overrides the general one in any order.
    scanned.flags.sort_by_key(|given| given.part.is_some());
    for given in &scanned.flags {
        apply(&mut draft, given).map_err(|expected| Error::Invalid {
            flag: given.spelling(),
            value: given.value.clone(),
            expected,
        })?;
    }
    if draft.version {
        return Ok((Request::Version, None));
    }
    let (settings, tuning) = draft.finish(program, env)?;
    Ok((Request::Run(Box::new(settings)), Some(tuning)))
}

fn apply(draft: &mut Draft, given: &Given) -> value::Parsed<()> {
    match given.flag.effect {
        Effect::Process(set) => set(draft, &given.value),
        Effect::EachPart(set) => (given.section.parts.iter())
            .filter(|part| given.part.is_none_or(|only| only == **part))
            .try_for_each(|part| set(draft, *part, &given.value)),
        Effect::None => {
            let note =
                Note::Info(format!("{} has no effect. {}", given.spelling(), given.flag.help));
            if !draft.notes.contains(&note) {
                draft.notes.push(note);
            }
            given.flag.kind.check(&given.value)
        }
    }
}

/// Refuses different values for a setting that all parts share, such as the socket.
fn check_process_flags(flags: &[Given]) -> Result<(), Error> {
    let single = flags.iter().filter(|given| {
        matches!(given.flag.effect, Effect::Process(_))
            && !matches!(given.flag.kind, Kind::List(_))
            && given.part.is_some()
    });
    let mut pairs = single.clone().flat_map(|a| single.clone().map(move |b| (a, b)));
    match pairs.find(|(a, b)| a.flag.name == b.flag.name && a.part < b.part && a.value != b.value) {
        Some((a, b)) => Err(Error::Conflict(format!("{a} and {b} differ, but the parts share it"))),
        None => Ok(()),
    }
}
