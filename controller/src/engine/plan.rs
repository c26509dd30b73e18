//! What a decision can be.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use chandler_crds::{Phase, Reason};
use smol_str::SmolStr;

use super::View;
use super::events::Notice;
use crate::base::config::Retry;
use crate::model::queue::{Flow, Key, Now, Problem, Readiness};

/// The next step, or why there is none. It is a `Result` so that a plan can stop with `?`.
pub type Plan<S> = Result<Work<S>, Halt>;

/// Plans any operation. The queue needs only the outcome, and the step is planned again to run it.
pub type Planner = fn(&View, &Key) -> Result<Readiness, Halt>;

#[derive(Debug)]
pub enum Halt {
    /// Nothing is left to do.
    Idle,
    /// Nothing can be done until something that the plan read changes.
    Wait {
        phase: Phase,
        problem: Problem,
        /// An event to write when the wait begins.
        notice: Option<Box<Notice>>,
        /// When to plan again even if nothing has changed.
        until: Option<Box<Now>>,
    },
}

#[derive(Debug)]
pub struct Work<S> {
    pub step: S,
    pub readiness: Readiness,
}

impl Halt {
    pub fn wait(phase: Phase, problem: Problem) -> Self {
        Self::Wait { phase, problem, notice: None, until: None }
    }

    pub fn blocked(reason: Reason, message: impl AsRef<str>) -> Self {
        Problem::new(reason, message).into()
    }

    /// Blocked for at most this long, which the row shows.
    pub fn blocked_for(length: Duration, reason: Reason, message: impl AsRef<str>) -> Self {
        Self::Wait {
            phase: Phase::Blocked,
            problem: Problem::new(reason, message),
            notice: None,
            until: Some(Box::new(Now::read().plus(length))),
        }
    }

    /// Blocked, and announced by an event that `notice` makes from the message.
    pub fn announced(problem: Problem, notice: impl FnOnce(&str) -> Notice) -> Self {
        Self::Wait {
            phase: Phase::Blocked,
            notice: Some(Box::new(notice(&problem.message))),
            problem,
            until: None,
        }
    }
}

impl From<Problem> for Halt {
    fn from(problem: Problem) -> Self {
        Self::wait(Phase::Blocked, problem)
    }
}

impl<S> Work<S> {
    /// `intent` is what the step aims at and depends on; see [`Readiness::intent`]. It must not
    /// change with the step's own writes.
    pub fn new(step: S, intent: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        intent.hash(&mut hasher);
        Self { step, readiness: Readiness { intent: hasher.finish(), ..Readiness::default() } }
    }

    /// Takes its turn among the operations of this class and namespace.
    pub fn in_flow(mut self, class: Option<&SmolStr>, namespace: Option<&SmolStr>) -> Self {
        let [class, namespace] = [class, namespace].map(|name| name.cloned().unwrap_or_default());
        self.readiness.flow = Flow { class, namespace };
        self
    }

    /// See [`Readiness::delay`].
    pub fn delayed(mut self, delay: Retry) -> Self {
        self.readiness.delay = Some(delay);
        self
    }

    pub fn map<T>(self, wrap: impl FnOnce(S) -> T) -> Work<T> {
        Work { step: wrap(self.step), readiness: self.readiness }
    }
}
