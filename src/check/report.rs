//! What a check found, as text.

use std::fmt;

use chandler_crds::text::sanitize;

/// Lists of objects are cut here; their count is always given.
const LONGEST_LIST: usize = 20;

#[derive(Default)]
pub(super) struct Report {
    lines: Vec<String>,
    pub problems: usize,
    has_unknowns: bool,
}

impl Report {
    pub fn heading(&mut self, heading: impl fmt::Display) {
        if !self.lines.is_empty() {
            self.lines.push(String::new());
        }
        self.lines.push(heading.to_string());
    }

    pub fn line(&mut self, line: impl fmt::Display) {
        self.lines.push(format!("  {line}"));
    }

    /// Reports something that must be fixed before Chandler can replace the sidecars.
    pub fn problem(&mut self, line: impl fmt::Display) {
        self.problems += 1;
        self.line(format_args!("PROBLEM: {line}"));
    }

    /// Reports something that may be a mistake, and does not fail the check.
    pub fn warning(&mut self, line: impl fmt::Display) {
        self.line(format_args!("WARNING: {line}"));
    }

    /// Reports a right that the check cannot see. That does not fail it either.
    pub fn unknown(&mut self, line: impl fmt::Display) {
        self.has_unknowns = true;
        self.line(format_args!("UNKNOWN: {line}"));
    }

    pub fn list(&mut self, items: &[String]) {
        for item in items.iter().take(LONGEST_LIST) {
            self.line(format_args!("  {item}"));
        }
        if items.len() > LONGEST_LIST {
            self.line(format_args!("  and {} more", items.len() - LONGEST_LIST));
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.lines.iter().try_for_each(|line| writeln!(f, "{}", sanitize(line, 1024)))?;
        match self.problems {
            0 if self.has_unknowns => {
                writeln!(f, "\nNo problems found, but some rights are unknown.")
            }
            0 => writeln!(f, "\nNo problems found."),
            1 => writeln!(f, "\n1 problem found."),
            count => writeln!(f, "\n{count} problems found."),
        }
    }
}
