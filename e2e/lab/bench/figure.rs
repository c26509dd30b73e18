//! What is measured, and the target for each figure.

use serde::{Deserialize, Serialize};

use super::contender::Contender::{self, *};

/// A bound on Chandler's figure.
#[derive(Clone, Copy)]
pub enum Target {
    /// On the median of its ratios to another contender, run by run.
    Times(f64, Contender),
    /// On its median.
    AtMost(f64),
}

macro_rules! figures {
    ($($name:ident: $title:literal, $unit:literal, [$($target:expr),*];)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum Figure {
            $($name,)*
        }

        impl Figure {
            pub fn title(self) -> &'static str {
                match self { $(Self::$name => $title,)* }
            }

            pub fn unit(self) -> &'static str {
                match self { $(Self::$name => $unit,)* }
            }

            pub fn targets(self) -> Vec<Target> {
                use Target::*;
                match self { $(Self::$name => vec![$($target),*],)* }
            }
        }
    };
}

figures! {
    Provision300: "Provision 300 claims", "s", [];
    Attach300: "Attach 300 volumes", "s", [];
    Provision1000: "Provision 1,000 claims", "s", [Times(0.75, GoUnthrottled)];
    Attach1000: "Attach 1,000 volumes", "s", [Times(0.75, GoUnthrottled)];
    Cpu: "CPU for one volume, provisioned and attached", "ms", [Times(0.25, GoUnthrottled)];
    Detach1000: "Detach 1,000 volumes", "s", [Times(1.0, GoUnthrottled)];
    Delete1000: "Delete 1,000 volumes", "s", [Times(1.0, GoUnthrottled)];
    RemovalCpu: "CPU for one volume, detached and deleted", "ms", [];
    StatefulSets: "Attach the volumes of 200 new pods, on the EBS chart's flags but for the rate limit", "s", [Times(1.0, GoUnthrottled)];
    StatefulSetsLimited: "The same with the chart's rate limit", "s", [Times(1.0, GoEbs)];
    StatefulSetsOnDefaults: "The same with no flags", "s", [];
    ProvisionRequests: "Requests to provision one volume", "", [AtMost(2.2)];
    AttachRequests: "Requests to attach one volume", "", [AtMost(3.0)];
    Snapshot80: "Take 80 snapshots", "s", [Times(1.0, GoUnthrottled)];
    SnapshotRequests: "Requests to take one snapshot", "", [AtMost(3.0)];
    UploadLateness: "From the end of a 35 s upload until its snapshot is ready", "s", [AtMost(5.0)];
    OneClaim: "One claim on an idle cluster", "ms", [Times(1.0, GoUnthrottled)];
    IdleMemory: "Resident memory, idle", "MiB", [Times(0.1, GoUnthrottled)];
    IdleAnonymous: "Anonymous memory, idle", "MiB", [Times(0.25, GoUnthrottled)];
    IdleWithSnapshotter: "Resident memory, idle, with the snapshotter", "MiB", [Times(1.0 / 14.0, GoUnthrottled)];
    Memory1000: "Resident memory beside 1,000 volumes", "MiB", [];
    Memory10000: "Resident memory beside 10,000 volumes", "MiB", [Times(1.0 / 12.0, GoUnthrottled)];
    Peak10000: "Peak memory there, relist included", "MiB", [Times(0.125, GoUnthrottled)];
    ColdStart: "Cold start there, until the first new volume", "s", [Times(0.6, GoUnthrottled)];
    OneClaim1000: "One claim beside 1,000 volumes", "ms", [];
    OneClaim10000: "One claim beside 10,000 volumes", "ms", [];
    PerNodeAlone: "Resident memory of a per-node instance, beside no volumes", "MiB", [];
    PerNode1000: "The same beside 1,000 volumes of other nodes", "MiB", [];
    PerNode10000: "The same beside 10,000", "MiB", [];
    PerNodeGrowth: "Memory that the last 9,000 of them add", "MiB", [AtMost(1.0)];
    UnrelatedPods: "Memory that 10,000 unrelated running pods add", "MiB", [AtMost(1.0)];
    ChurnGrowth: "Memory after ten rounds of 1,000 claims, over that after one", "x", [AtMost(1.1)];
    FedMemory: "Resident memory, fed 150,000 volumes on 5,000 nodes", "MiB", [AtMost(160.0)];
    FedAnonymous: "Anonymous memory there", "MiB", [];
    FedEvent: "One event there", "µs", [];
    FedEventGrowth: "One event there, over one beside 15,000 volumes", "x", [AtMost(1.5)];
    Publish: "Publish capacity for 1,000 nodes and 2 classes", "s", [Times(1.0, GoUnthrottled)];
    IdleWrites: "Capacity writes while nothing changes", "", [AtMost(0.0)];
    CapacityRow: "Memory for one capacity row, where 10 classes share a pool", "KiB", [AtMost(1.5)];
    CapacityAndPoolRow: "The same with its pool's row, where each class has a pool", "KiB", [];
    PlaceSingles: "Place 45 pods with one claim", "s", [];
    StuckSingles: "Pods with no node there after 30 s", "", [AtMost(0.0)];
    RefusedSingles: "Creates that the driver refuses there", "", [AtMost(0.0)];
    PlacePairs: "Place 18 pods with two claims", "s", [AtMost(30.0)];
    StuckPairs: "Pods with no node there after 30 s", "", [AtMost(0.0)];
    RefusedPairs: "Creates that the driver refuses there", "", [AtMost(0.0)];
    List: "List 10,000 capacity rows", "ms", [Times(0.5, KubeApiserver)];
    WatchDelay: "Delay to 500 watchers, 99th percentile", "ms", [AtMost(100.0)];
    WatchSlowdown: "Time of a burst with those watchers, over that without", "x", [AtMost(1.25)];
    Filter: "Extender filter over 5,000 nodes", "ms", [AtMost(5.0)];
    HubMemory: "Resident memory of a hub with 5,000 reporters and 20,000 rows", "MiB", [AtMost(100.0)];
    ReportDelay: "From a change on a reporter to a watcher, 99th percentile", "ms", [AtMost(250.0)];
    HubReturn: "From that hub's start until it has every row again", "s", [AtMost(15.0)];
    RestRequests: "Requests a minute from one reporter at rest", "", [AtMost(1.0)];
}
