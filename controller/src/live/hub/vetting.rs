//! Decides whether a reporter may say what it says, and cleans its text.

use chandler_crds::report::ReportCall;
use chandler_crds::text::sanitize;
use chandler_crds::{ControllerSpec, DRIVER_LABEL, Live, Reason, SOURCE_ANNOTATION, quantity};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::Value;
use smol_str::SmolStr;

use super::cluster::Cluster;
use super::instances::{Batch, Edit, InstanceId};
use super::provisions::provision_uid;
use super::refusal::Refusal;
use crate::cache::topology::Segment;
use crate::live::kind::{Kind, Row, RowKey};
use crate::live::report::{Change, MAX_REPORT_BYTES, MAX_ROW_BYTES, Report};

/// A driver's 1,024 bytes, and our sentences around them.
const MAX_TEXT: usize = 2048;
const MAX_NAME: usize = 253;
/// For a driver's name, a process's, a part's and a capability's.
const MAX_WORD: usize = 63;
const MAX_WORDS: usize = 32;

/// Whom a request speaks for.
pub fn sender(call: &ReportCall) -> Result<InstanceId, Refusal> {
    let parameter = |wanted: &str, limit: usize| {
        let mut pairs = form_urlencoded::parse(call.query.as_bytes());
        let Some((_, value)) = pairs.find(|(name, _)| name == wanted) else { return Ok(None) };
        match is_name(&value, limit) {
            true => Ok(Some(SmolStr::from(value))),
            false => Err(Refusal::malformed(format!("the parameter {wanted} is no valid name"))),
        }
    };
    if !is_name(call.driver, MAX_WORD) {
        return Err(Refusal::malformed("the path has no valid name of a CSI driver"));
    }
    let process = parameter("process", MAX_WORD)?;
    let process = process.ok_or_else(|| Refusal::malformed("the parameter process is required"))?;
    let node = parameter("node", MAX_NAME)?;
    if node.is_some() != call.is_per_node {
        return Err(Refusal::malformed(
            "the parameter node goes with nodereport, and only with it",
        ));
    }
    if let Some((node, own)) = node.as_ref().zip(call.caller_node).filter(|(node, own)| node != own)
    {
        let message = format!("a caller on node {own} cannot report for node {node}");
        return Err(Refusal::forbidden(message));
    }
    Ok(InstanceId { driver: call.driver.into(), node, process: Some(process) })
}

/// Reads a report, and checks all that needs no knowledge of the cluster.
pub fn read(sender: &InstanceId, body: &[u8]) -> Result<Batch, Refusal> {
    if body.len() > MAX_REPORT_BYTES {
        return Err(Refusal::too_large(MAX_REPORT_BYTES, "bytes in a report"));
    }
    let mut report: Report = serde_json::from_slice(body).map_err(not_a("report"))?;
    clean_head(sender, &mut report.controller)?;
    let edits = report.take_changes().map(|change| {
        let key = change.key();
        let edit = read_change(sender, &change).map_err(|refusal| refusal.about(&key))?;
        Ok((key, edit))
    });
    Ok(Batch { edits: edits.collect::<Result<_, _>>()?, head: report })
}

/// Refuses a row that the cluster shows to be another's. The hub's cache may lag, so only what is
/// certain is refused; a Provision is shown only while the cache agrees.
pub fn check_owner(sender: &InstanceId, batch: &Batch, cluster: &Cluster) -> Result<(), Refusal> {
    for (key, edit) in &batch.edits {
        let Edit::Put(row, ..) = edit else { continue };
        if let Some(fault) = foreign_claim(sender, key, row, cluster)
            .or_else(|| foreign_segment(sender, row, cluster))
        {
            return Err(Refusal::forbidden(fault).about(key));
        }
    }
    Ok(())
}

fn foreign_claim(
    sender: &InstanceId,
    key: &RowKey,
    row: &Row,
    cluster: &Cluster,
) -> Option<String> {
    let Row::Provision(row) = row else { return None };
    let claim = cluster.claims.get(&key.object())?;
    let is_same_claim = row.metadata.uid == provision_uid(&sender.driver, claim);
    // A row for an earlier claim of this name has another UID, and is not shown anyway.
    let driver = cluster.driver_of(claim).filter(|driver| **driver != sender.driver)?;
    (is_same_claim || claim.provisioner.as_ref() == Some(driver))
        .then(|| format!("the claim belongs to driver {driver}"))
}

fn foreign_segment(sender: &InstanceId, row: &Row, cluster: &Cluster) -> Option<String> {
    let labels = match row {
        Row::Capacity(row) => {
            let class = cluster.classes.named(&row.storage_class_name.as_str().into());
            if let Some(class) = class.filter(|class| class.provisioner != sender.driver) {
                return Some(format!("the class belongs to driver {}", class.provisioner));
            }
            row.node_topology.match_labels.as_ref()?
        }
        Row::Segment(row) => &row.spec.labels,
        Row::Pool(row) => &row.spec.labels,
        Row::Provision(_)
        | Row::Operation(_)
        | Row::Snapshot(_)
        | Row::Queue(_)
        | Row::Controller(_) => return None,
    };
    let name = sender.node.as_ref()?;
    let node: &Segment = &cluster.nodes.named(name)?.labels;
    let differs =
        |(key, value): &(&String, &String)| node.get(key).is_some_and(|own| own != *value);
    let (key, value) = labels.iter().find(differs)?;
    Some(format!("node {name} does not have the label {key}={value}"))
}

fn clean_head(sender: &InstanceId, spec: &mut ControllerSpec) -> Result<(), Refusal> {
    if spec.driver != sender.driver || spec.node_name.as_deref() != sender.node.as_deref() {
        return Err(Refusal::forbidden(format!("the report's controller is not {sender}")));
    }
    if spec.parts.is_empty() {
        return Err(Refusal::malformed("the report's controller leads no part"));
    }
    for words in [&spec.parts, &spec.awaited_parts, &spec.capabilities] {
        if words.len() > MAX_WORDS || !words.iter().all(|word| is_name(word, MAX_WORD)) {
            let message = format!("parts and capabilities are at most {MAX_WORDS} plain words");
            return Err(Refusal::malformed(message));
        }
    }
    spec.hostname = sanitize(&spec.hostname, MAX_NAME);
    spec.version = sanitize(&spec.version, MAX_WORD);
    Ok(())
}

fn read_change(sender: &InstanceId, change: &Change) -> Result<Edit, Refusal> {
    let has_right_scope = match change.kind {
        Kind::Provision | Kind::SnapshotOperation => is_name(&change.namespace, MAX_WORD),
        Kind::StorageController => return Err(Refusal::malformed("this kind is not reported")),
        _ => change.namespace.is_empty(),
    };
    if !has_right_scope || !is_name(&change.name, MAX_NAME) {
        return Err(Refusal::malformed("the name or the namespace is invalid"));
    }
    let figure = change.figure.map(|figure| Live::new(move || Some(figure)));
    let Some(json) = &change.row else { return Ok(figure.map_or(Edit::Remove, Edit::Move)) };
    if json.get().len() > MAX_ROW_BYTES {
        return Err(Refusal::too_large(MAX_ROW_BYTES, "bytes in a row"));
    }
    let mut value: Value = serde_json::from_str(json.get()).map_err(not_a("row"))?;
    clean_text(&mut value);
    if let Some(reason) = value.pointer_mut("/status/reason")
        && !Reason::ALL.iter().any(|known| reason == known.as_str())
    {
        *reason = Reason::Unrecognized.as_str().into();
    }
    let mut row = Row::decode(change.kind, &value.to_string()).map_err(not_a("row"))?;
    check_row(sender, &row)?;
    let metadata = row.metadata_mut();
    let mut labels = metadata.labels.take().unwrap_or_default();
    labels.insert(DRIVER_LABEL.to_owned(), sender.driver.to_string());
    // No owner, finalizer or annotation of a reporter's may reach other controllers.
    *metadata = ObjectMeta {
        namespace: Some(change.namespace.to_string()).filter(|namespace| !namespace.is_empty()),
        name: Some(change.name.to_string()),
        uid: metadata.uid.take(),
        creation_timestamp: metadata.creation_timestamp.take(),
        labels: Some(labels),
        annotations: Some([(SOURCE_ANNOTATION.to_owned(), sender.source())].into()),
        ..ObjectMeta::default()
    };
    Ok(Edit::Put(row, figure.unwrap_or_default(), None))
}

fn check_row(sender: &InstanceId, row: &Row) -> Result<(), Refusal> {
    let driver =
        row.field("spec.driver").or_else(|| row.field("status.driver")).unwrap_or_default();
    if driver != sender.driver.as_str() {
        return Err(Refusal::forbidden(format!("{sender} cannot report for driver {driver}")));
    }
    if let Some(own) = &sender.node {
        let node = match row {
            Row::Provision(row) => Some(row.spec.selected_node.as_deref().unwrap_or("<none>")),
            Row::Operation(row) => row.spec.node_name.as_deref(),
            _ => None,
        };
        if let Some(node) = node.filter(|node| node != own) {
            return Err(Refusal::forbidden(format!("{sender} cannot report for node {node}")));
        }
    }
    // One bad quantity would make a typed client fail on the whole list.
    let sizes = match row {
        Row::Provision(row) => vec![row.spec.size.as_ref()],
        Row::Capacity(row) => {
            let (reported, reserved) = (row.status.reported.as_ref(), Some(&row.status.reserved));
            vec![row.capacity.as_ref(), row.maximum_volume_size.as_ref(), reported, reserved]
        }
        Row::Segment(row) => vec![Some(&row.status.volume_bytes)],
        Row::Pool(row) => {
            let users = row.status.top_namespaces.iter().map(|user| Some(&user.used));
            users
                .chain([
                    row.status.free.as_ref(),
                    row.status.total.as_ref(),
                    Some(&row.status.used),
                ])
                .collect()
        }
        Row::Operation(_) | Row::Snapshot(_) | Row::Queue(_) | Row::Controller(_) => Vec::new(),
    };
    match sizes.into_iter().flatten().find(|size| quantity::parse(&size.0).is_err()) {
        Some(size) => Err(Refusal::malformed(format!("{:?} is no size", size.0))),
        None => Ok(()),
    }
}

/// The JSON parser has bounded the depth.
fn clean_text(value: &mut Value) {
    match value {
        Value::String(text) => *text = sanitize(text, MAX_TEXT),
        Value::Array(items) => items.iter_mut().for_each(clean_text),
        Value::Object(fields) => {
            let cleaned = std::mem::take(fields).into_iter().map(|(key, mut field)| {
                clean_text(&mut field);
                (sanitize(&key, MAX_TEXT), field)
            });
            *fields = cleaned.collect();
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}

fn is_name(text: &str, limit: usize) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'.' | b'_');
    text.len() <= limit
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.bytes().all(is_allowed)
}

fn not_a(what: &str) -> impl Fn(serde_json::Error) -> Refusal {
    move |error| {
        Refusal::malformed(format!("this is no {what}: {}", sanitize(&error.to_string(), 200)))
    }
}
