//! Publishing capacity, the memory that its rows take, and placing pods by it.

use std::time::Instant;

use chandler_e2e::burst::{Burst, PUBLISH, STOCK_SCHEDULER};
use chandler_e2e::prelude::*;
use chandler_e2e::rest::Rest;

use super::api::{direct, served};
use super::contender::Contender::*;
use super::figure::Figure;
use super::load::{self, Watch};
use super::{Bench, burst};

/// A pod that has no node by now is stuck: this is the target for the whole burst.
const PLACEMENT_LIMIT: Duration = Duration::from_secs(30);

pub async fn publishing(bench: &mut Bench) -> Result<()> {
    const NODES: usize = 1000;
    const CLASSES: usize = 2;
    Bed::run_alone(load::cluster(true).await?, "bench", async |bed| {
        let _driver = load::stage(bed, NODES).await?;
        late_classes(bed, CLASSES).await?;
        for contender in bench.turns(&[Chandler, GoUnthrottled]) {
            let mut objects = Watch::open(bed, CAPACITY).await?;
            let start = Instant::now();
            let running = bench.start(bed, contender, &PUBLISH).await?;
            objects.collect(NODES * CLASSES, |_| true).await?;
            bench.report.record(Figure::Publish, contender, start.elapsed().as_secs_f64());
            drop(running);
            if contender == Chandler {
                // A restart polls everything again, and finds nothing changed.
                let running = bench.start(bed, contender, &PUBLISH).await?;
                running.replicas[0].ready().await?;
                burst::sent(bed, &running).await?;
                let requests = bed.cluster.requests(&running.replicas[0].user)?;
                let writes = requests.iter().filter(|request| {
                    request.resource == CAPACITY.plural
                        && !matches!(request.verb.as_str(), "get" | "list" | "watch")
                });
                bench.report.record(Figure::IdleWrites, contender, writes.count() as f64);
            }
            delete_published(bed).await?;
        }
        Ok(())
    })
    .await
}

/// What the classes add to the anonymous memory of a process that has only the nodes.
pub async fn row_memory(bench: &mut Bench) -> Result<()> {
    const NODES: usize = 3000;
    const CLASSES: usize = 10;
    const ROWS: usize = NODES * CLASSES;
    Bed::run_alone(load::cluster(false).await?, "bench", async |bed| {
        bed.cluster.controller_manager.kill();
        bed.cluster.scheduler.kill();
        let _driver = load::stage(bed, NODES).await?;
        bed.delete(CLASS, load::CLASS_NAME).await?;
        let bare = memory_with(bench, bed, [NODES, 0, 0]).await?;
        for (figure, pools) in [(Figure::CapacityRow, 1), (Figure::CapacityAndPoolRow, CLASSES)] {
            let mut classes = Vec::new();
            for n in 0..CLASSES {
                let tier = json!({ "parameters": { "tier": (n % pools).to_string() } });
                classes.push(bed.create(bed.late_class(&format!("late-{n}")).with(tier)).await?);
            }
            for contender in bench.turns(&[Chandler]) {
                let full = memory_with(bench, bed, [NODES, ROWS, NODES * pools]).await?;
                bench.report.record(figure, contender, (full - bare) * 1024.0 / ROWS as f64);
            }
            load::each(&classes, async |class| bed.delete(CLASS, class.name()).await).await?;
        }
        Ok(())
    })
    .await
}

/// The anonymous MiB of a new process, once it serves this many segments, capacities and pools.
async fn memory_with(bench: &Bench, bed: &Bed, counts: [usize; 3]) -> Result<f64> {
    let running = bench.start(bed, Chandler, &["--capacity-poll-interval=1h"]).await?;
    let api = Rest::new(direct(bed, &running.replicas[0]).await?, &bed.namespace);
    let plurals = ["topologysegments", CAPACITY.plural, "storagepools"];
    eventually_within(Duration::from_mins(10), "every row", async || {
        running.rest().await?;
        for (plural, count) in plurals.into_iter().zip(counts) {
            let first = format!("{}?limit=1", served(bed, plural));
            let page = api.request(http::Method::GET, &first, None).await?;
            let others = page["metadata"]["remainingItemCount"].as_u64().unwrap_or(0);
            let found = page.items("/items").len() + others as usize;
            ensure!(found == count, "there are {found} {plural}");
        }
        for plural in &plurals[1..] {
            let path = served(bed, plural);
            let unpolled = format!("{path}?limit=1&fieldSelector=status.state!=Fresh");
            ensure!(api.list_at(&unpolled).await?.is_empty(), "some {plural} are not fresh");
        }
        Ok(())
    })
    .await?;
    let anonymous = running.memory()?.anonymous;
    eprintln!("With {counts:?} segments, capacities and pools: {anonymous:.1} MiB");
    Ok(anonymous)
}

/// A contender's last creates can land after it is gone, and the next one would adopt them.
async fn delete_published(bed: &Bed) -> Result<()> {
    wait("the capacity objects to be gone", async || {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let objects = bed.list(CAPACITY).await?;
        load::each(&objects, async |object| bed.delete(CAPACITY, object.name()).await).await?;
        Ok(objects.is_empty())
    })
    .await
}

/// WaitForFirstConsumer classes `late-0` and on, each with a pool of its own.
pub async fn late_classes(bed: &Bed, count: usize) -> Result<()> {
    let class = |n| {
        bed.late_class(&format!("late-{n}"))
            .with(json!({ "parameters": { "tier": format!("{n}") } }))
    };
    load::each(0..count, async |n| bed.create(class(n)).await.map(drop)).await
}

pub async fn placement(bench: &mut Bench) -> Result<()> {
    let bursts = [
        (Burst::SINGLES, Figure::PlaceSingles, Figure::StuckSingles, Figure::RefusedSingles),
        (Burst::PAIRS, Figure::PlacePairs, Figure::StuckPairs, Figure::RefusedPairs),
    ];
    let cluster = load::cluster(false).await?;
    for contender in bench.turns(&[Chandler, WithExtender, PerNode, GoUnthrottled]) {
        for (burst, time, stuck, refused) in bursts {
            let outcome = Bed::run(cluster.clone(), async |bed| {
                let driver = burst.prepare(bed).await?;
                let replicas = if contender == PerNode {
                    let launch = bed.chandler().binary(&bench.chandler).args(PUBLISH);
                    bed.start_on_each_node(&driver, launch).await?
                } else {
                    bench.start(bed, contender, &PUBLISH).await?.replicas
                };
                let own = match contender {
                    WithExtender => Some(bed.scheduler_calling(&replicas[0]).await?),
                    _ => None,
                };
                let scheduler = own.as_ref().map_or(STOCK_SCHEDULER, |own| &own.name);
                burst.run(bed, &driver, scheduler, PLACEMENT_LIMIT).await
            })
            .await?;
            if outcome.placed == burst.pods {
                bench.report.record(time, contender, outcome.took.as_secs_f64());
            }
            bench.report.record(stuck, contender, (burst.pods - outcome.placed) as f64);
            bench.report.record(refused, contender, outcome.refused as f64);
        }
    }
    Ok(())
}
