//! Splits arguments into flags and values as Go's `flag` and `pflag` packages do.

use std::fmt;

use chandler_controller::Part;

use super::flag::{Flag, Kind, Section};
use super::table::SECTIONS;
use super::{Error, ProgramName};

/// A flag as it was given.
#[derive(Clone)]
pub(crate) struct Given {
    pub section: &'static Section,
    pub flag: &'static Flag,
    /// The part that a per-part form names.
    pub part: Option<Part>,
    pub value: String,
}

impl Given {
    /// The flag's name with its dashes and its part.
    pub fn spelling(&self) -> String {
        match self.part {
            Some(part) => format!("--{part}-{}", self.flag.name),
            None => format!("--{}", self.flag.name),
        }
    }
}

impl fmt::Display for Given {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.flag.kind, self.value.as_str()) {
            (Kind::Switch, "true") => f.write_str(&self.spelling()),
            (_, value) => write!(f, "{}={value}", self.spelling()),
        }
    }
}

/// A command line, split.
#[derive(Default)]
pub(crate) struct Scanned {
    pub flags: Vec<Given>,
    /// Arguments that are neither a flag nor its value.
    pub stray: Vec<String>,
    pub help: bool,
}

pub(crate) fn scan(program: impl Into<ProgramName>, args: &[String]) -> Result<Scanned, Error> {
    let program = program.into();
    let mut scanned = Scanned::default();
    let mut args = args.iter();
    while let Some(arg) = args.next() {
        let body = match arg.strip_prefix("--").or_else(|| arg.strip_prefix('-')) {
            _ if arg == "--" => break,
            Some("h" | "help") => return Ok(Scanned { help: true, ..Scanned::default() }),
            Some(body) if !body.is_empty() => body,
            _ => {
                scanned.stray.push(arg.clone());
                continue;
            }
        };
        let (name, inline) = split(body);
        let mut given = find(program, name).ok_or_else(|| unknown(program, name))?;
        let value = match (inline, given.flag.kind) {
            (Some(value), _) => value,
            (None, Kind::Switch) => "true",
            (None, _) => args.next().ok_or_else(|| Error::NoValue(given.spelling()))?,
        };
        value.clone_into(&mut given.value);
        scanned.flags.push(given);
    }
    scanned.stray.extend(args.cloned());
    Ok(scanned)
}

fn split(body: &str) -> (&str, Option<&str>) {
    match (body.split_once('='), body.strip_prefix('v')) {
        (Some((name, value)), _) => (name, Some(value)),
        // pflag reads `-v5` as `-v 5`.
        (None, Some(level)) if level.starts_with(|c: char| c.is_ascii_digit()) => {
            ("v", Some(level))
        }
        (None, _) => (body, None),
    }
}

/// The flags that `program` takes, in the table's order.
pub(crate) fn known(
    program: impl Into<ProgramName>,
) -> impl Iterator<Item = (&'static Section, &'static Flag)> {
    let program: ProgramName = program.into();
    let sections = SECTIONS.iter().filter(move |section| program.takes(section));
    sections.flat_map(|section| section.flags.iter().map(move |flag| (section, flag)))
}

fn find(program: ProgramName, name: &str) -> Option<Given> {
    let prefixed = Part::ALL
        .into_iter()
        .filter(|&part| program.can_run(part))
        .find_map(|part| Some((Some(part), name.strip_prefix(part.as_str())?.strip_prefix('-')?)));
    let (part, name) = prefixed.unwrap_or((None, name));
    let (section, flag) = known(program).find(|(_, flag)| flag.name == name)?;
    let fits = part.is_none_or(|part| section.parts.contains(&part));
    fits.then(|| Given { section, flag, part, value: String::new() })
}

fn unknown(program: ProgramName, name: &str) -> Error {
    let distances = known(program).map(|(_, flag)| (distance(name, flag.name), flag.name));
    let hint = match distances.min() {
        _ if find(ProgramName::Chandler, name).is_some() => format!("{program} does not take it"),
        Some((distance, near)) if distance * 3 <= name.len() => format!("did you mean --{near}?"),
        _ => "--help lists the flags".to_owned(),
    };
    Error::Unknown { name: name.to_owned(), hint }
}

/// The number of single-byte edits that turn `a` into `b`.
fn distance(a: &str, b: &str) -> usize {
    let mut row: Vec<usize> = (0..=b.len()).collect();
    for (i, x) in a.bytes().enumerate() {
        let mut diagonal = std::mem::replace(&mut row[0], i + 1);
        for (j, y) in b.bytes().enumerate() {
            let best = (diagonal + usize::from(x != y)).min(row[j] + 1).min(row[j + 1] + 1);
            diagonal = std::mem::replace(&mut row[j + 1], best);
        }
    }
    row[b.len()]
}
