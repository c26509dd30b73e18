//! What a row of the flag table says.

use chandler_controller::Part;

use super::draft::Draft;
use super::value::{self, Parsed};

type SetProcess = fn(&mut Draft, &str) -> Parsed<()>;
type SetPart = fn(&mut Draft, Part, &str) -> Parsed<()>;

/// Flags that `--help` shows together.
pub(crate) struct Section {
    pub title: &'static str,
    /// The parts that take these flags.
    pub parts: &'static [Part],
    pub flags: &'static [Flag],
}

/// One flag: its spelling, its help and its effect.
pub(crate) struct Flag {
    pub name: &'static str,
    pub kind: Kind,
    /// The default, as help shows it. The value itself is the `Default` of the settings.
    pub default: Option<&'static str>,
    pub help: &'static str,
    pub effect: Effect,
}

/// What follows a flag.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Nothing, or `=true` or `=false`.
    Switch,
    Duration,
    Integer,
    /// Text, with the placeholder that help shows for it.
    Text(&'static str),
    /// Like `Text`, but repeats add up rather than replace each other.
    List(&'static str),
}

#[derive(Clone, Copy)]
pub(crate) enum Effect {
    /// Sets something for the whole process.
    Process(SetProcess),
    /// Sets something for each part that it is given to.
    EachPart(SetPart),
    /// Does nothing; the help says why.
    None,
}

impl Flag {
    pub(super) const fn process(name: &'static str, kind: Kind, set: SetProcess) -> Self {
        Self { name, kind, default: None, help: "", effect: Effect::Process(set) }
    }

    pub(super) const fn each(name: &'static str, kind: Kind, set: SetPart) -> Self {
        Self { name, kind, default: None, help: "", effect: Effect::EachPart(set) }
    }

    pub(super) const fn ignored(name: &'static str, kind: Kind, why: &'static str) -> Self {
        Self { name, kind, default: None, help: why, effect: Effect::None }
    }

    pub(super) const fn help(self, help: &'static str) -> Self {
        Self { help, ..self }
    }

    pub(super) const fn default(self, default: &'static str) -> Self {
        Self { default: Some(default), ..self }
    }
}

impl Kind {
    pub(super) fn placeholder(self) -> Option<&'static str> {
        match self {
            Self::Switch => None,
            Self::Duration => Some("DURATION"),
            Self::Integer => Some("N"),
            Self::Text(placeholder) | Self::List(placeholder) => Some(placeholder),
        }
    }

    /// Checks the form of a value that will not be used.
    pub(super) fn check(self, text: &str) -> Parsed<()> {
        match self {
            Self::Switch => value::boolean(text).map(drop),
            Self::Duration => value::duration(text).map(drop),
            Self::Integer => value::integer::<i64>(text).map(drop),
            Self::Text(_) | Self::List(_) => Ok(()),
        }
    }
}
