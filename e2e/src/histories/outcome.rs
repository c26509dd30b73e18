//! How a history ended, and which of two ends is the better.

use std::fmt;
use std::time::Duration;

/// How much later than Go still counts as "as soon". It covers a busy machine, the luck of
/// back-off, and the one more try that Chandler gives an unanswered request.
const NOISE: Duration = Duration::from_secs(10);

/// How a history ended.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    /// How soon the work was done once it could be; `None` if it was not done.
    pub served: Option<Duration>,
    /// Each time that data was deleted, shared between claims, or taken from a node that used it.
    pub lost: Vec<String>,
    /// The backend's volumes that have no PV, and its attachments that have no VolumeAttachment.
    pub leaked: Vec<String>,
    /// The promises that only Chandler makes, and that it broke.
    pub broken: Vec<String>,
}

impl Outcome {
    /// Whether the work was done, and nothing went wrong.
    pub fn is_right(&self) -> bool {
        self.served.is_some()
            && self.lost.is_empty()
            && self.leaked.is_empty()
            && self.broken.is_empty()
    }

    /// Whether this is no worse than `other` in any respect.
    pub fn is_as_good_as(&self, other: &Self) -> bool {
        let is_as_soon = match (self.served, other.served) {
            (_, None) => true,
            (None, Some(_)) => false,
            (Some(ours), Some(theirs)) => ours <= theirs + NOISE,
        };
        is_as_soon
            && self.lost.len() <= other.lost.len()
            && self.leaked.len() <= other.leaked.len()
            && self.broken.len() <= other.broken.len()
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.served {
            Some(time) => write!(f, "served in {:.1} s", time.as_secs_f64())?,
            None => write!(f, "not served")?,
        }
        write!(f, ", {} lost, {} leaked", self.lost.len(), self.leaked.len())?;
        for detail in [&self.lost, &self.leaked, &self.broken].into_iter().flatten() {
            write!(f, "; {detail}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn served(seconds: u64) -> Outcome {
        Outcome { served: Some(Duration::from_secs(seconds)), ..Outcome::default() }
    }

    #[test]
    fn being_worse_in_one_respect_is_being_worse() {
        let one = || vec!["a volume".to_owned()];
        for worse in [
            Outcome::default(),
            served(16),
            Outcome { lost: one(), ..served(1) },
            Outcome { leaked: one(), ..served(1) },
            Outcome { broken: one(), ..served(1) },
        ] {
            assert!(!worse.is_as_good_as(&served(5)), "{worse}");
            assert!(worse.is_as_good_as(&worse), "{worse}");
        }
        assert!(served(14).is_as_good_as(&served(5)));
        assert!(served(39).is_as_good_as(&Outcome::default()));
    }
}
