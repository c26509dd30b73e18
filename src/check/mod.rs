//! `chandler check`: shows how Chandler would replace a driver's sidecars, and what prevents that.
//! It changes nothing.

mod arguments;
mod grants;
mod images;
mod live;
mod liveness;
mod manifest;
mod merge;
mod ports;
mod report;
mod rights;
mod storage;
mod swap;
#[cfg(test)]
mod tests;
mod workload;

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use chandler_controller::in_tree::InTreePlugin;
use chandler_crds::text::sanitize;
use serde_json::Value;

use crate::cluster;
use crate::flags::{ClusterSettings, Environment, value};
use grants::Grants;
use live::{ClusterReader, Forbidden};
use merge::ApiChoice;
use report::Report;
use rights::{Gaps, Right, Verdict};
use swap::{Choices, Route, Swap};
use workload::{Extra, Workload};

/// Turns a driver's sidecar arguments into Chandler's, and lists missing rights, in-tree objects
/// and open journal entries. It changes nothing, and exits with 1 if it finds a problem.
#[derive(Debug, clap::Parser)]
#[command(name = "chandler check", bin_name = "chandler check")]
#[command(group = clap::ArgGroup::new("api").args(["api_service", "report"]))]
pub struct Options {
    /// The driver's controller, such as deployment/ebs-csi-controller; needed if there are several
    #[arg(value_name = "[KIND/]NAME")]
    workload: Option<String>,
    /// Read the workload and its roles from manifests (- is standard input), and use no cluster
    #[arg(short, long, value_name = "FILE")]
    filename: Vec<PathBuf>,
    /// The workload's namespace
    #[arg(short, long, value_parser = value::name)]
    namespace: Option<String>,
    /// The kubeconfig [default: KUBECONFIG, else ~/.kube/config, else the pod's account]
    #[arg(long, value_name = "FILE", conflicts_with = "filename")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context
    #[arg(long, conflicts_with = "filename")]
    context: Option<String>,
    /// The CSI driver's name, where it cannot be told from the workload
    #[arg(long)]
    driver: Option<String>,
    /// Print a strategic merge patch that swaps in this image, in place of the report
    #[arg(long, value_name = "IMAGE")]
    patch: Option<String>,
    /// Also replace these sidecars, which otherwise stay; separate them with a comma
    #[arg(long, value_name = "SIDECARS", value_delimiter = ',')]
    merge: Vec<Extra>,
    /// Serve the API, behind the Service of this name
    #[arg(long, value_name = "NAME", value_parser = value::name)]
    api_service: Option<String>,
    /// Serve it for the whole cluster, and take other drivers' reports
    #[arg(long, requires = "api_service", conflicts_with = "report")]
    cluster_wide: bool,
    /// The port on which to serve it
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    #[arg(default_value_t = 8443, requires = "api_service", conflicts_with = "report")]
    secure_port: u16,
    /// Report to the hub or driver that serves the API, which needs no port
    #[arg(long)]
    report: bool,
    /// The API's group
    #[arg(long, value_name = "GROUP", value_parser = value::api_group, requires = "api")]
    #[arg(default_value = chandler_crds::DEFAULT_GROUP)]
    api_group: String,
    /// Check only the journal: wait this long for it to empty, and fail if it does not
    #[arg(long, value_name = "DURATION", value_parser = value::duration)]
    #[arg(conflicts_with_all = ["workload", "filename", "patch", "merge", "api"])]
    wait_for_journal: Option<Duration>,
}

/// What a check prints, and whether it found no problem.
#[derive(Debug)]
pub struct Outcome {
    /// The report or the patch.
    pub text: String,
    /// Whether nothing stands in the way.
    pub passed: bool,
}

impl From<Report> for Outcome {
    fn from(report: Report) -> Self {
        Self { text: report.to_string(), passed: report.problems == 0 }
    }
}

/// Runs the check.
pub fn run(options: &Options, env: &Environment) -> Result<Outcome> {
    if options.filename.is_empty() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        return runtime.block_on(check_cluster(options, env));
    }
    let files = options.filename.iter().map(|path| manifest::read(path));
    check_manifests(options, &files.collect::<Result<Vec<_>>>()?.concat())
}

fn check_manifests(options: &Options, objects: &[Value]) -> Result<Outcome> {
    let namespace = options.namespace.as_deref().unwrap_or("default");
    let plan = options.plan(objects, namespace)?;
    if options.patch.is_some() {
        return patch(&plan.first);
    }
    let driver = options.driver.clone().or_else(|| storage::driver_of(&plan.first.0, objects, &[]));
    let mut report = plan.start_report();
    for (workload, swap) in plan.steps() {
        describe(workload, swap, driver.as_deref(), &mut report);
        match Grants::of(objects, workload) {
            None => report.unknown("the manifests bind no role to this account"),
            Some(grants) => {
                rights_in_manifests(&grants, workload, swap, driver.as_deref(), &mut report)
            }
        }
    }
    report.heading("In-tree objects and the journal are listed only in a cluster, without -f.");
    Ok(report.into())
}

fn rights_in_manifests(
    grants: &Grants<'_>,
    workload: &Workload,
    swap: &Swap,
    driver: Option<&str>,
    report: &mut Report,
) {
    let mut gaps = Gaps::default();
    for right in rights::needed(swap, &workload.namespace, driver) {
        for &verb in &right.verbs {
            gaps.note(&right, verb, grants.verdict(&right, verb));
        }
    }
    gaps.list(report);
    if gaps.has_unknowns() {
        for role in grants.unseen_roles() {
            report
                .line(format_args!("The rules of the role {role} are not here; add them with -f."));
        }
    }
    if let Some(right) = rights::excessive(swap, driver)
        && grants.verdict(&right, "create") == Verdict::Granted
    {
        warn_of_excess(&right, report);
    }
}

async fn check_cluster(options: &Options, env: &Environment) -> Result<Outcome> {
    let settings =
        ClusterSettings::of_user(options.kubeconfig.clone(), options.context.clone(), env);
    let config = cluster::configure(&settings, env)?;
    let live = ClusterReader(cluster::client(&config)?);
    let namespace = options.namespace.as_deref().unwrap_or(&config.default_namespace);
    if let wait @ Some(_) = options.wait_for_journal {
        let mut report = Report::default();
        storage::journal(&live, namespace, options.driver.as_deref(), wait, &mut report).await?;
        return Ok(report.into());
    }
    let plan = options.plan(&live.workloads(namespace).await?, namespace)?;
    if options.patch.is_some() {
        return patch(&plan.first);
    }
    let (workload, swap) = &plan.first;
    let mut driver = options.driver.clone();
    if driver.is_none() {
        let drivers = live.list("/apis/storage.k8s.io/v1/csidrivers", |_| true).await?;
        driver = storage::driver_of(workload, &drivers, &live.leases(workload).await?);
    }
    let mut report = plan.start_report();
    for (workload, swap) in plan.steps() {
        describe(workload, swap, driver.as_deref(), &mut report);
        match rights_in_cluster(&live, workload, swap, driver.as_deref(), &mut report).await {
            Err(error) if error.is::<Forbidden>() => report.unknown(format_args!("{error:#}")),
            outcome => outcome?,
        }
    }

    report.heading("In-tree objects:");
    let are_ignored = swap.parsed.settings.controller.ignore_in_tree_volumes;
    match driver.as_deref().map(InTreePlugin::migrated_to) {
        None => report.line("Not listed: give the driver's name with --driver."),
        Some(None) => report.line("None: this driver replaces no in-tree plugin."),
        Some(Some(plugin)) => storage::in_tree(&live, plugin, are_ignored, &mut report).await?,
    }
    storage::journal(&live, namespace, driver.as_deref(), None, &mut report).await?;
    Ok(report.into())
}

async fn rights_in_cluster(
    live: &ClusterReader,
    workload: &Workload,
    swap: &Swap,
    driver: Option<&str>,
    report: &mut Report,
) -> Result<()> {
    let mut gaps = Gaps::default();
    for right in rights::needed(swap, &workload.namespace, driver) {
        for &verb in &right.verbs {
            gaps.note(&right, verb, live.verdict(workload, &right, verb).await?);
        }
    }
    gaps.list(report);
    if let Some(right) = rights::excessive(swap, driver)
        && live.verdict(workload, &right, "create").await? == Verdict::Granted
    {
        warn_of_excess(&right, report);
    }
    Ok(())
}

/// The workloads of one driver, each with its swap. Only the image-only route has more than one.
struct Plan {
    first: (Workload, Swap),
    others: Vec<(Workload, Swap)>,
}

impl Plan {
    fn steps(&self) -> impl Iterator<Item = &(Workload, Swap)> {
        [&self.first].into_iter().chain(&self.others)
    }

    fn start_report(&self) -> Report {
        let mut report = Report::default();
        if !self.others.is_empty() {
            images::introduce(&mut report);
        }
        report
    }
}

impl Options {
    fn plan(&self, objects: &[Value], namespace: &str) -> Result<Plan> {
        let (wanted, api) = (self.workload.as_deref(), self.api());
        let mut apart = images::workloads(objects, wanted, namespace)?.into_iter();
        // A patch and a Service are for one workload, which can still be had by its name.
        let is_for_one = self.patch.is_some() || self.api_service.is_some();
        match apart.next() {
            Some(first) if !is_for_one => {
                let step = |workload: Workload| {
                    Swap::of_image(&workload, api).map(|swap| (workload, swap))
                };
                return Ok(Plan {
                    first: step(first)?,
                    others: apart.map(step).collect::<Result<_>>()?,
                });
            }
            Some(_) if wanted.is_none() => bail!(
                "each sidecar has a workload of its own, so there is nothing to merge: \
                 leave out --patch and --api-service to see how to change only their images"
            ),
            _ => {}
        }
        let workload = Workload::pick(objects, wanted, namespace)?;
        let image = self.patch.as_deref().unwrap_or_default();
        let swap = Swap::plan(&workload, &Choices { image, api, extras: &self.merge })?;
        Ok(Plan { first: (workload, swap), others: Vec::new() })
    }

    fn api(&self) -> ApiChoice<'_> {
        let group = &self.api_group;
        match &self.api_service {
            Some(service) => ApiChoice::Serve {
                service,
                group,
                port: self.secure_port,
                is_cluster_wide: self.cluster_wide,
            },
            None if self.report => ApiChoice::Report { group },
            None => ApiChoice::Unchanged,
        }
    }
}

fn patch((workload, swap): &(Workload, Swap)) -> Result<Outcome> {
    let mut text = serde_saphyr::to_string(&swap.patch(workload)?)?;
    if let Some(component) = swap.component() {
        text.insert_str(0, &format!("# This patch goes with the component in {component}.\n"));
    }
    // The patch itself is as a rule sent to a file.
    for warning in &swap.warnings {
        writeln!(io::stderr(), "Warning: {}", sanitize(warning, 1024)).ok();
    }
    Ok(Outcome { text, passed: true })
}

/// Reports on one workload, up to the heading of its rights.
fn describe(workload: &Workload, swap: &Swap, driver: Option<&str>, report: &mut Report) {
    let whose = driver.map(|name| format!(", for the driver {name}")).unwrap_or_default();
    report.heading(format_args!("{workload} in {}{whose}", workload.namespace));
    let mut show_args = |heading: String| {
        report.heading(heading);
        swap.container.args.iter().for_each(|arg| report.line(arg));
    };
    match &swap.route {
        Route::Running => show_args("Chandler runs with:".to_owned()),
        Route::Merge(names) => show_args(format!("Chandler replaces {}, with:", names.join(", "))),
        Route::Image(added) => images::describe(workload, added, report),
    }
    if !swap.notes.is_empty() || !swap.warnings.is_empty() {
        report.heading("Notes:");
        swap.warnings.iter().for_each(|warning| report.warning(warning));
        swap.notes.iter().for_each(|note| report.line(note));
    }
    report.heading(format_args!("Rights of the service account {}:", workload.service_account));
    if swap.reports_to().is_some() && driver.is_none() {
        report.line("The right to report is not checked: give the driver's name with --driver.");
    }
}

fn warn_of_excess(right: &Right, report: &mut Report) {
    report.warning(format_args!("it can {right}, so any node can speak for the whole driver"));
}
