//! Keeps the samples, and shows their medians, spreads and ratios.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::{fmt, fs, io};

use chandler_e2e::prelude::*;

use super::chart;
use super::contender::Contender;
use super::figure::{Figure, Target};

pub struct Report {
    folder: PathBuf,
    samples: BTreeMap<Figure, BTreeMap<Contender, Vec<f64>>>,
    /// The figures of this invocation. An earlier one's samples are never mixed with them.
    measured: BTreeSet<Figure>,
}

impl Report {
    pub fn open(folder: PathBuf) -> Result<Self> {
        let path = folder.join("bench.json");
        let samples = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => BTreeMap::new(),
            json => serde_json::from_slice(&json?)
                .with_context(|| format!("reading {}", path.display()))?,
        };
        Ok(Self { folder, samples, measured: BTreeSet::new() })
    }

    pub fn record(&mut self, figure: Figure, contender: Contender, value: f64) {
        eprintln!("{}: {contender}: {} {}", figure.title(), rounded(value), figure.unit());
        if self.measured.insert(figure) {
            self.samples.remove(&figure);
        }
        self.samples.entry(figure).or_default().entry(contender).or_default().push(value);
    }

    pub fn median(&self, figure: Figure, contender: Contender) -> Option<f64> {
        percentile(self.samples.get(&figure)?.get(&contender)?.clone(), 50.0)
    }

    pub fn save(&self) -> Result<()> {
        fs::create_dir_all(&self.folder)?;
        fs::write(self.folder.join("bench.json"), serde_json::to_vec_pretty(&self.samples)?)?;
        Ok(fs::write(self.folder.join("bench.svg"), chart::svg(self))?)
    }

    /// The median of Chandler's samples over another contender's. Neighbouring turns are paired,
    /// since the machine's speed drifts.
    fn ratio(&self, figure: Figure, other: Contender) -> Option<f64> {
        let samples = self.samples.get(&figure)?;
        let pairs = samples.get(&Contender::Chandler)?.iter().zip(samples.get(&other)?);
        percentile(pairs.map(|(ours, theirs)| ours / theirs).collect(), 50.0)
    }

    fn verdict(&self, figure: Figure, target: Target) -> String {
        let (value, limit, unit) = match target {
            Target::AtMost(limit) => {
                (self.median(figure, Contender::Chandler), limit, figure.unit().to_owned())
            }
            Target::Times(limit, other) => {
                (self.ratio(figure, other), limit, format!("of {other}"))
            }
        };
        let Some(value) = value else {
            return format!("not judged: the target is at most {limit:.3} {unit}");
        };
        let word = if value <= limit { "met" } else { "MISSED" };
        let found = format!("{value:.3} {unit}");
        format!("{word}: {}; the target is at most {limit:.3}", found.trim_end())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (&figure, contenders) in &self.samples {
            let age = if self.measured.contains(&figure) { "" } else { " (measured earlier)" };
            writeln!(f, "{}{age}", figure.title())?;
            let ours = self.median(figure, Contender::Chandler).filter(|&ours| ours > 0.0);
            for (&contender, samples) in contenders {
                let [least, median, most] = [0.0, 50.0, 100.0]
                    .map(|rank| percentile(samples.clone(), rank).unwrap_or(f64::NAN));
                let ratio = ours
                    .filter(|_| contender != Contender::Chandler)
                    .map(|ours| format!("{:.2}x Chandler", median / ours));
                let spread =
                    format!("{} to {} in {} runs", rounded(least), rounded(most), samples.len());
                writeln!(
                    f,
                    "  {:<24}{:>8} {:<4} {spread:<28}{}",
                    contender.to_string(),
                    rounded(median),
                    figure.unit(),
                    ratio.unwrap_or_default()
                )?;
            }
            for target in figure.targets() {
                writeln!(f, "  {}", self.verdict(figure, target))?;
            }
        }
        write!(f, "\nThe samples and the chart are in {}.", self.folder.display())
    }
}

/// Interpolated between the two nearest values; `None` of nothing.
pub fn percentile(mut values: Vec<f64>, rank: f64) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let place = values.len().checked_sub(1)? as f64 * rank / 100.0;
    let (below, above) = (values[place.floor() as usize], values[place.ceil() as usize]);
    Some(below + (above - below) * place.fract())
}

/// Three significant digits, which is more than any of these figures has.
pub fn rounded(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().position(|&limit| value.abs() >= limit).unwrap_or(2);
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_is_judged_pair_by_pair_and_only_within_one_invocation() -> Result<()> {
        let (folder, figure) = (tempfile::tempdir()?, Figure::ColdStart);
        let target = |limit| Target::Times(limit, Contender::GoUnthrottled);
        let mut report = Report::open(folder.path().to_owned())?;
        // The ratio of the medians is 1.
        for (ours, theirs) in [(1.0, 2.0), (4.0, 8.0), (5.0, 4.0)] {
            report.record(figure, Contender::Chandler, ours);
            report.record(figure, Contender::GoUnthrottled, theirs);
        }
        assert!(report.verdict(figure, target(0.6)).starts_with("met: 0.500 of Go"));
        assert!(report.verdict(figure, target(0.4)).starts_with("MISSED: 0.500 of Go"));
        report.save()?;

        let mut report = Report::open(folder.path().to_owned())?;
        report.record(figure, Contender::Chandler, 1.0);
        assert!(report.verdict(figure, target(0.6)).starts_with("not judged"));
        Ok(())
    }
}
