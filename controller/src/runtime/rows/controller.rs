//! This instance's own row: what it leads, and for which driver.

use chandler_crds::StorageController;

use crate::base::part::Part;
use crate::engine::State;
use crate::runtime::parts;

/// Shows the row, or closes its sink if nothing is led. `leaving` is a part whose term is ending.
pub fn show(state: &State, leaving: Option<Part>) {
    let Some(sink) = &state.rows.controller else { return };
    let settings = &state.settings;
    let lead = |part: Part| state.lead(part).filter(|_| Some(part) != leaving);
    let epochs = settings.parts.iter().filter_map(|&part| Some(lead(part)?.epoch));
    let Some(epoch) = epochs.max() else { return sink.close() };
    let names = |is_led: bool| {
        let parts = settings.parts.iter().filter(|&&part| lead(part).is_some() == is_led);
        let parts = parts.filter(|&&part| is_led || !parts::is_off(state, part));
        parts.map(|part| part.as_str().to_owned()).collect()
    };
    let driver = settings.capabilities;
    let capabilities = [
        (driver.create_delete, "CREATE_DELETE_VOLUME"),
        (driver.topology, "VOLUME_ACCESSIBILITY_CONSTRAINTS"),
        (driver.publish, "PUBLISH_UNPUBLISH_VOLUME"),
        (driver.publish_readonly, "PUBLISH_READONLY"),
        (driver.list_published_nodes, "LIST_VOLUMES_PUBLISHED_NODES"),
        (driver.clone, "CLONE_VOLUME"),
        (driver.snapshot, "CREATE_DELETE_SNAPSHOT"),
        (driver.controller_expand || driver.node_expand, "EXPAND_VOLUME"),
        (driver.modify, "MODIFY_VOLUME"),
        (driver.capacity, "GET_CAPACITY"),
        (driver.single_node_multi_writer, "SINGLE_NODE_MULTI_WRITER"),
    ];
    let mut row = StorageController::default();
    let spec = &mut row.spec;
    spec.driver = settings.driver.to_string();
    spec.node_name = settings.node.as_ref().map(|node| node.name.to_string());
    spec.hostname.clone_from(&settings.config.hostname);
    (spec.parts, spec.awaited_parts) = (names(true), names(false));
    env!("CARGO_PKG_VERSION").clone_into(&mut spec.version);
    spec.capabilities =
        capabilities.iter().filter(|(has, _)| *has).map(|(_, name)| (*name).to_owned()).collect();
    spec.journal = lead(Part::Provisioner).is_some() && state.provisioner.journal.is_available();
    sink.open(epoch, vec![row]);
}
