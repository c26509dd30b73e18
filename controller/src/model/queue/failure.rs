//! Why an operation cannot go on, and when to try it again.

use std::fmt;
use std::time::Duration;

use chandler_crds::Reason;
use chandler_crds::text::sanitize;

use crate::cache::topology::NodeProblem;
use crate::clients::cluster::{ApiError, ErrorKind};
use crate::clients::driver::DriverError;

/// The bound on a message, which ends up in rows, events and conditions.
const MAX_MESSAGE: usize = 900;

/// A reason, with its details as a clause.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub reason: Reason,
    pub message: String,
}

/// How an attempt ended. Either way the operation is planned again.
pub type Outcome = Result<(), Failure>;

/// A failed attempt.
#[derive(Clone, Debug)]
pub struct Failure {
    pub problem: Problem,
    /// Set when the driver failed.
    pub driver: Option<DriverError>,
    pub again: Again,
}

/// When a failed operation runs again, unless what it aims at changes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Again {
    /// After the part's back-off.
    Backoff,
    After(Duration),
    /// The attempt acted on an outdated record, which is nobody's fault and is not reported.
    WhenFresh,
}

impl Problem {
    pub fn new(reason: Reason, message: impl AsRef<str>) -> Self {
        Self { reason, message: sanitize(message.as_ref(), MAX_MESSAGE) }
    }
}

impl Failure {
    pub fn new(reason: Reason, message: impl AsRef<str>) -> Self {
        Problem::new(reason, message).into()
    }

    /// The cluster has moved on from what the plan read.
    pub fn stale() -> Self {
        Self {
            again: Again::WhenFresh,
            ..Self::new(Reason::UpdatingCluster, "the object changed meanwhile")
        }
    }

    pub fn is_stale(&self) -> bool {
        self.again == Again::WhenFresh
    }

    pub fn retry_after(self, gap: Duration) -> Self {
        Self { again: Again::After(gap), ..self }
    }

    pub fn code(&self) -> Option<tonic::Code> {
        self.driver.as_ref().map(|error| error.code)
    }

    /// The same failure under another reason.
    pub fn because(self, reason: Reason) -> Self {
        Self { problem: Problem { reason, ..self.problem }, ..self }
    }

    /// The same failure, with one more clause.
    pub fn and(self, clause: &str) -> Self {
        // The clause says what to do, so the error's text is shortened to make room for it.
        let kept = sanitize(&self.problem.message, MAX_MESSAGE.saturating_sub(clause.len() + 2));
        Self { problem: Problem::new(self.problem.reason, format!("{kept}; {clause}")), ..self }
    }

    /// Whether it lacked another object, which makes it `Blocked` rather than `Backoff`.
    pub fn awaits_object(&self) -> bool {
        use Reason::*;
        matches!(
            self.problem.reason,
            SecretMissing
                | SourceMissing
                | SourceNotReady
                | SourceNotGranted
                | AttributesMissing
                | NodeLacksDriver
                | VolumeMissing
                | InTreeVolume
                | AwaitingTakeover
                | NoSegment
                | AwaitingRelease
        )
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.problem.message)
    }
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        Self { problem, driver: None, again: Again::Backoff }
    }
}

impl From<NodeProblem> for Problem {
    fn from(problem: NodeProblem) -> Self {
        Self::new(Reason::NodeLacksDriver, problem.to_string())
    }
}

impl From<DriverError> for Failure {
    fn from(error: DriverError) -> Self {
        let problem = Problem::new(Reason::DriverError, error.to_string());
        Self { problem, driver: Some(error), again: Again::Backoff }
    }
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        let failure = Self::new(Reason::ClusterError, error.redacted());
        match error.kind {
            ErrorKind::Conflict | ErrorKind::NotFound => {
                Self { again: Again::WhenFresh, ..failure }
            }
            _ => failure,
        }
    }
}
