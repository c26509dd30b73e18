//! `docs/api.md` says what the code says.

use chandler_crds::{
    CSIStorageCapacity, Provision, Reason, Served, SnapshotOperation, StorageController,
    StoragePool, TopologySegment, VolumeOperation, WorkQueue,
};

pub const REFERENCE: &str = include_str!("../../../../docs/api.md");

fn assert_has_table(heading: &str, rows: impl Iterator<Item = String>) {
    let rule = "|---".repeat(heading.matches('|').count() - 1);
    let table = format!("{heading}\n{rule}|\n{}\n\n", rows.collect::<Vec<_>>().join("\n"));
    assert!(REFERENCE.contains(&table), "docs/api.md must have this table:\n{table}");
}

#[test]
fn every_reason_is_listed_with_its_advice() {
    let row =
        |reason: &Reason| format!("| `{reason}` | {} | {} |", reason.meaning(), reason.advice());
    assert_has_table("| Reason | Meaning | What to do |", Reason::ALL.iter().map(row));
}

#[test]
fn every_selectable_field_is_listed() {
    fn row<T: Served>() -> String {
        format!("| `{}` | `{}` |", T::PLURAL, T::FIELDS.join("`, `"))
    }
    let rows = [
        row::<Provision>(),
        row::<VolumeOperation>(),
        row::<SnapshotOperation>(),
        row::<CSIStorageCapacity>(),
        row::<StoragePool>(),
        row::<TopologySegment>(),
        row::<WorkQueue>(),
        row::<StorageController>(),
    ];
    assert_has_table("| Resource | Fields |", rows.into_iter());
}
