//! Churns volumes on a real control plane while faults strike two replicas, and audits the result.
//!
//! The seed fixes what the users and the faults do, though not how the processes interleave.

mod audit;
mod churn;
mod faults;

use std::collections::BTreeMap;

use chandler_e2e::pair::{Pair, SHORT_LEASE, caller_of};
use chandler_e2e::prelude::*;
use fastrand::Rng;
use futures::future::try_join_all;
use parking_lot::Mutex;
use tokio::time::Instant;

use self::audit::Audit;

/// A call's deadline, which is also how long a leader waits after an unclean takeover.
const CALL_TIMEOUT: Duration = Duration::from_secs(2);

/// What a run can be told.
#[derive(clap::Args)]
pub struct Options {
    /// Fixes what the users and the faults do.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How long the faults go on, such as 90s or 20m.
    #[arg(long, default_value = "1m")]
    duration: kube::core::Duration,
    /// How many claims are in play at once.
    #[arg(long, default_value_t = 6, value_parser = clap::value_parser!(u16).range(1..=100))]
    users: u16,
}

/// What the users, the faults and the audit share.
struct Run<'a> {
    bed: &'a Bed,
    pair: Pair,
    ends: Instant,
    audit: Audit,
    operations: Tally,
    faults: Tally,
}

#[derive(Default)]
struct Tally(Mutex<BTreeMap<String, usize>>);

impl Tally {
    fn count(&self, what: impl Into<String>) {
        *self.0.lock().entry(what.into()).or_default() += 1;
    }

    fn print(&self, title: &str) {
        let counts = self.0.lock();
        println!("{title}: {}", counts.values().sum::<usize>());
        counts.iter().for_each(|(what, count)| println!("{count:>8}  {what}"));
    }
}

/// Fails if an invariant was violated.
pub async fn run(options: Options) -> Result<()> {
    let cluster = Cluster::start(ClusterOptions::default()).await?;
    Bed::run(cluster, async |bed| {
        churn::prepare(bed).await?;
        let timeout = format!("--timeout={}s", CALL_TIMEOUT.as_secs());
        let launch = bed.chandler().api().args(SHORT_LEASE);
        let pair = Pair::start(bed, launch.args([&timeout, "--retry-interval-max=4s", "-v=4"]));
        let run = Run {
            bed,
            pair: pair.await?,
            ends: Instant::now() + options.duration.into(),
            audit: Audit::default(),
            operations: Tally::default(),
            faults: Tally::default(),
        };
        println!("Seed {}: {} users for {}", options.seed, options.users, options.duration);
        tokio::select! {
            played = run.play(&options) => played?,
            never = churn::kubelets(bed) => match never {},
            never = run.audit.keep_watch(&run) => match never {},
        }
        run.report().await
    })
    .await
}

impl Run<'_> {
    async fn play(&self, options: &Options) -> Result<()> {
        let mut seeds = Rng::with_seed(options.seed);
        let faults = faults::strike(self, seeds.fork());
        let users = (0..options.users).map(|user| churn::user(self, user, seeds.fork()));
        tokio::try_join!(faults, try_join_all(users))?;
        self.audit.settle(self).await;
        Ok(())
    }

    async fn report(&self) -> Result<()> {
        let calls = self.pair.driver.calls().await?;
        let tally = Tally::default();
        let changes = calls.iter().filter(|call| caller_of(call).is_some());
        changes.for_each(|call| tally.count(format!("{:?}", call.method)));
        self.operations.print("Operations");
        tally.print("Driver calls");
        self.faults.print("Faults");

        let (mut throttled, mut expired) = (0, 0);
        for member in &self.pair.members {
            let requests = self.bed.cluster.requests(&member.user)?;
            throttled += requests.iter().filter(|request| request.code == 429).count();
            expired += member.log().matches("watch expired").count();
        }
        println!("The replicas met {throttled} 429s and {expired} expired watches");
        self.audit.conclude(self.bed, &calls)
    }
}
