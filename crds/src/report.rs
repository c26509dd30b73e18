//! What the API server and the taker of reports agree on.

/// The subresource of `storagecontrollers` to which a central instance reports.
pub const CENTRAL: &str = "report";
/// The one for a per-node instance. A central pod's token names a node too, so only a separate
/// right can keep a per-node instance from speaking for its whole driver.
pub const PER_NODE: &str = "nodereport";
/// The namespace in the path of a reporter's watch. Priority and fairness charges a write for every
/// watch on the same name and namespace, so each report would pay for all of its driver's nodes.
pub const WATCH_NAMESPACE: &str = "kube-system";

/// A request to one of the two subresources, whose caller has the right to make it.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct ReportCall<'a> {
    /// The name in the path.
    pub driver: &'a str,
    /// Whether the subresource is [`PER_NODE`].
    pub is_per_node: bool,
    /// The node that the caller's credential names.
    pub caller_node: Option<&'a str>,
    /// The query string.
    pub query: &'a str,
    /// The report, or `None` for the watch that an instance holds.
    pub body: Option<&'a [u8]>,
}
