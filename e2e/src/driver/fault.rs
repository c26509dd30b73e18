//! Scripted misbehaviour.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};

use super::{Method, Segment, backend::is_subset, calls::code_number};

/// Which calls go wrong, and how. A call suffers only the oldest fault that matches it.
///
/// Effects combine, in this order: a wait, then a failure or the real work, another wait, and a
/// lost or false reply. As in real drivers, a call goes on after its caller has given up, and a
/// second one of its kind on that volume is `Aborted` meanwhile.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fault {
    method: Method,
    filter: Subject,
    remaining: Option<u32>,
    one_in: u32,
    effects: Effects,
}

/// Identifies an injected fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FaultId(u64);

/// What a call is about. As a filter, an empty field matches anything.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Subject {
    pub endpoint: String,
    pub volume: String,
    pub node: String,
    pub parameters: BTreeMap<String, String>,
    pub segment: Segment,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Effects {
    before: Option<Wait>,
    failure: Option<Failure>,
    after: Option<Wait>,
    loss: Option<Failure>,
    lie: Option<Lie>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Wait {
    For(Duration),
    UpTo(Duration),
    UntilCleared,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Failure {
    #[serde(with = "code_number")]
    code: Code,
    message: String,
}

/// A reply that reports success and is wrong.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Lie {
    Size(i64),
    NoId,
    NoSource,
    NotReady,
    HugeContext,
    InvalidTopology,
    OtherZone,
    Forgetful,
}

impl Fault {
    /// Matches every call of `method` until it is cleared, and has no effect yet.
    pub fn on(method: Method) -> Self {
        let (filter, effects) = Default::default();
        Self { method, filter, remaining: None, one_in: 1, effects }
    }

    /// Only calls about the volume with this name, even if they refer to it by ID.
    pub fn volume(mut self, name: &str) -> Self {
        self.filter.volume = name.to_owned();
        self
    }

    /// Only calls whose request or volume has this parameter, mutable or not.
    pub fn parameter(mut self, key: &str, value: &str) -> Self {
        self.filter.parameters.insert(key.to_owned(), value.to_owned());
        self
    }

    /// Only calls about this segment; for a create, that is its first preference.
    pub fn segment(mut self, segment: Segment) -> Self {
        self.filter.segment = segment;
        self
    }

    /// Only calls that attach to or detach from the node with this ID.
    pub fn node(mut self, id: &str) -> Self {
        self.filter.node = id.to_owned();
        self
    }

    /// Only calls that arrive at this endpoint.
    pub fn endpoint(mut self, name: &str) -> Self {
        self.filter.endpoint = name.to_owned();
        self
    }

    /// Only the next `count` matching calls.
    pub fn times(self, count: u32) -> Self {
        Self { remaining: Some(count), ..self }
    }

    /// Only a random share of the matching calls.
    pub fn one_in(self, calls: u32) -> Self {
        Self { one_in: calls.max(1), ..self }
    }

    /// Fails without doing the work. `{n}` in the text counts the calls that the fault has hit.
    pub fn fail(mut self, code: Code, message: &str) -> Self {
        self.effects.failure = Some(Failure { code, message: message.to_owned() });
        self
    }

    /// Waits before doing the work.
    pub fn delay(self, time: Duration) -> Self {
        self.before(Wait::For(time))
    }

    /// Waits for a random time before doing the work.
    pub fn delay_up_to(self, time: Duration) -> Self {
        self.before(Wait::UpTo(time))
    }

    /// Does the work only once the fault is cleared.
    pub fn hang(self) -> Self {
        self.before(Wait::UntilCleared)
    }

    /// Does the work, then waits before replying.
    pub fn delay_reply(self, time: Duration) -> Self {
        self.after(Wait::For(time))
    }

    /// Does the work, and replies only once the fault is cleared.
    pub fn hold_reply(self) -> Self {
        self.after(Wait::UntilCleared)
    }

    /// Does the work, then reports this error.
    pub fn lose_reply(mut self, code: Code) -> Self {
        self.effects.loss = Some(Failure { code, message: "the reply was lost".to_owned() });
        self
    }

    /// A create or expansion reports this size, or `GetCapacity` this much room.
    pub fn wrong_size(self, bytes: i64) -> Self {
        self.lie(Lie::Size(bytes))
    }

    /// A create reports no ID.
    pub fn no_id(self) -> Self {
        self.lie(Lie::NoId)
    }

    /// A create reports no content source.
    pub fn no_source(self) -> Self {
        self.lie(Lie::NoSource)
    }

    /// A create reports 2 MB of volume context.
    pub fn huge_context(self) -> Self {
        self.lie(Lie::HugeContext)
    }

    /// A create reports a topology key that is no valid label.
    pub fn invalid_topology(self) -> Self {
        self.lie(Lie::InvalidTopology)
    }

    /// A create reports a place that it was not asked for.
    pub fn other_zone(self) -> Self {
        self.lie(Lie::OtherZone)
    }

    /// CreateSnapshot takes a new snapshot though it has one of that name, and reports it not ready.
    pub fn forgetful(self) -> Self {
        self.lie(Lie::Forgetful)
    }

    /// A probe reports that the driver is not ready, or a call about a snapshot that this is not.
    pub fn not_ready(self) -> Self {
        self.lie(Lie::NotReady)
    }

    fn before(mut self, wait: Wait) -> Self {
        self.effects.before = Some(wait);
        self
    }

    fn after(mut self, wait: Wait) -> Self {
        self.effects.after = Some(wait);
        self
    }

    fn lie(mut self, lie: Lie) -> Self {
        self.effects.lie = Some(lie);
        self
    }

    fn matches(&self, method: Method, subject: &Subject) -> bool {
        let admits = |wanted: &str, actual: &str| wanted.is_empty() || wanted == actual;
        self.method == method
            && self.remaining != Some(0)
            && admits(&self.filter.endpoint, &subject.endpoint)
            && admits(&self.filter.volume, &subject.volume)
            && admits(&self.filter.node, &subject.node)
            && is_subset(&self.filter.parameters, &subject.parameters)
            && is_subset(&self.filter.segment, &subject.segment)
            && fastrand::u32(..self.one_in) == 0
    }
}

/// A fault as it hits one call. The default does nothing.
#[derive(Clone, Default)]
pub(super) struct Hit {
    effects: Effects,
    count: u32,
    cleared: CancellationToken,
}

impl Hit {
    /// Wraps the fault's effects around a call's real work.
    pub async fn around<T>(
        self,
        work: impl FnOnce(Option<Lie>) -> Result<T, Status>,
    ) -> Result<T, Status> {
        self.wait(self.effects.before).await;
        self.raise(self.effects.failure.as_ref())?;
        let result = work(self.effects.lie);
        self.wait(self.effects.after).await;
        self.raise(self.effects.loss.as_ref())?;
        result
    }

    async fn wait(&self, wait: Option<Wait>) {
        let time = match wait {
            None => return,
            Some(Wait::UntilCleared) => return self.cleared.cancelled().await,
            Some(Wait::For(time)) => time,
            Some(Wait::UpTo(time)) => time.mul_f64(fastrand::f64()),
        };
        self.cleared.run_until_cancelled(tokio::time::sleep(time)).await;
    }

    fn raise(&self, failure: Option<&Failure>) -> Result<(), Status> {
        failure.map_or(Ok(()), |Failure { code, message }| {
            Err(Status::new(*code, message.replace("{n}", &self.count.to_string())))
        })
    }
}

/// The faults in force. A used-up one stays, so that clearing it still releases its calls.
#[derive(Default)]
pub(super) struct Script {
    faults: BTreeMap<FaultId, (Fault, Hit)>,
    injected: u64,
}

impl Script {
    pub fn inject(&mut self, fault: Fault) -> FaultId {
        self.injected += 1;
        let hit = Hit { effects: fault.effects.clone(), ..Hit::default() };
        self.faults.insert(FaultId(self.injected), (fault, hit));
        FaultId(self.injected)
    }

    /// Clears one fault, or all of them.
    pub fn clear(&mut self, which: Option<FaultId>) {
        for (_, (_, hit)) in self.faults.extract_if(.., |id, _| which.is_none_or(|one| one == *id))
        {
            hit.cleared.cancel();
        }
    }

    pub fn hit(&mut self, method: Method, subject: &Subject) -> Hit {
        let matching = self.faults.values_mut().find(|(fault, _)| fault.matches(method, subject));
        matching.map_or_else(Hit::default, |(fault, hit)| {
            fault.remaining = fault.remaining.map(|remaining| remaining - 1);
            hit.count += 1;
            hit.clone()
        })
    }
}
