//! Compares the attachments with what the backend says is published, and repairs the difference.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use chandler_csi::ListVolumesRequest;
use smol_str::SmolStr;
use tracing::warn;

use super::plan::{node_id, source};
use crate::cache::{Attachment, Owner, Volume, in_tree};
use crate::clients::cluster::Version;
use crate::clients::driver::DriverError;
use crate::clients::election::Term;
use crate::engine::{Context, State, View};
use crate::model::queue::Key;

/// An attachment as it stood before the pass. One that changes during the pass is skipped.
struct Expectation {
    name: SmolStr,
    version: Version,
    node_id: SmolStr,
    is_published: bool,
}

/// By volume handle.
type Expectations = BTreeMap<SmolStr, Vec<Expectation>>;

/// Runs one pass after another, so that they never overlap.
pub async fn run_reconciliation(context: &Context, term: &Term) -> Infallible {
    let interval = context.settings.config.attacher.reconcile_interval;
    if !context.settings.capabilities.list_published_nodes || !context.settings.capabilities.publish
    {
        return std::future::pending().await;
    }
    loop {
        let mut expectations = context.with(|state| expectations(state));
        if !expectations.is_empty() {
            match read_backend(context, term, &mut expectations).await {
                Ok(()) => context.with(|state| force_mismatches(state, expectations)),
                Err(error) => warn!("attachments were not compared with the backend: {error}"),
            }
        }
        tokio::time::sleep(interval).await;
    }
}

fn expectations(state: &State) -> Expectations {
    let mut all = Expectations::new();
    for attachment in
        state.cache.attachments.iter().filter(|attachment| is_settled(state, attachment))
    {
        let view = View::new(state);
        let node_id = node_id(&view, &attachment.node).or(attachment.node_id.as_ref());
        if let Some(((volume, csi), node_id)) = source(&view, attachment).ok().zip(node_id)
            && let Some(handle) = listed_handle(state, volume, &csi.handle, node_id)
        {
            let (name, version) = (attachment.meta.name().clone(), attachment.meta.version.clone());
            all.entry(handle).or_default().push(Expectation {
                name,
                version,
                node_id: node_id.clone(),
                is_published: false,
            });
        }
    }
    all
}

/// The handle under which the driver lists a volume, if that can be known. An inline volume, which
/// has no PV, is always a translation.
fn listed_handle(
    state: &State,
    volume: Option<&Arc<Volume>>,
    handle: &SmolStr,
    node_id: &str,
) -> Option<SmolStr> {
    match state.settings.in_tree {
        Some(plugin) if volume.is_none_or(|volume| volume.owner == Owner::InTree) => {
            in_tree::handle::completed(plugin, handle, node_id)
        }
        _ => Some(handle.clone()),
    }
}

/// An attachment with an unfinished operation gets its driver call anyway.
fn is_settled(state: &State, attachment: &Attachment) -> bool {
    attachment.is_ours
        && state.queue.get(&Key::Attachment(attachment.meta.name().clone())).is_none()
}

/// Pages through the backend's volumes, keeping only what concerns an attachment.
async fn read_backend(
    context: &Context,
    term: &Term,
    expectations: &mut Expectations,
) -> Result<(), DriverError> {
    let config = &context.settings.config.attacher;
    let stopped =
        |message: &str| DriverError { code: tonic::Code::Aborted, message: message.to_owned() };
    let mut token = String::new();
    loop {
        if !term.is_valid() {
            return Err(stopped("the Lease has run out"));
        }
        let request =
            ListVolumesRequest { max_entries: config.max_entries, starting_token: token.clone() };
        let page = context.driver.list_volumes(request, config.common.timeout).await?;
        for (volume, status) in
            page.entries.into_iter().filter_map(|entry| entry.volume.zip(entry.status))
        {
            for expectation in expectations.get_mut(volume.volume_id.as_str()).into_iter().flatten()
            {
                expectation.is_published |=
                    status.published_node_ids.iter().any(|id| *id == expectation.node_id);
            }
        }
        match page.next_token {
            next if next.is_empty() => return Ok(()),
            next if next == token => {
                return Err(stopped("ListVolumes returned the next_token that it was given"));
            }
            next => token = next,
        }
    }
}

fn force_mismatches(state: &mut State, expectations: Expectations) {
    for Expectation { name, version, is_published, .. } in expectations.into_values().flatten() {
        let unchanged = state
            .cache
            .attachments
            .named(&name)
            .filter(|attachment| attachment.meta.version == version);
        if unchanged.is_some_and(|attachment| attachment.attached != is_published) {
            let key = Key::Attachment(name.clone());
            warn!(object = %key, is_published, "the backend disagrees with the attachment");
            state.attacher.forced.insert(name);
            state.replan(&key);
        }
    }
}
