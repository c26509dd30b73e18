//! Publishing capacity, and placing pods by it.

use std::time::Instant;

use chandler_e2e::burst::{Burst, PUBLISH, STOCK_SCHEDULER};
use chandler_e2e::prelude::*;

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
