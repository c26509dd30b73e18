//! A bed with the driver and Chandler running, and the steps that these tests share.

use std::ops::Deref;

pub use chandler_e2e::driver::Config as DriverConfig;
use chandler_e2e::driver::{Call, Volume};
use chandler_e2e::prelude::*;

pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
pub const PROVISIONER_FINALIZER: &str = "external-provisioner.volume.kubernetes.io/finalizer";
/// With these, whatever waits for a timer never happens.
pub const NO_TIMERS: [&str; 6] = [
    "--retry-interval-start=1h",
    "--retry-interval-max=1h",
    "--resync=1h",
    "--resync-period=1h",
    "--reconcile-sync=1h",
    "--snapshot-orphan-sweep-interval=1h",
];
const QUICK_RETRIES: [&str; 2] = ["--retry-interval-start=100ms", "--retry-interval-max=1s"];
/// Long enough for a quick retry to show, were there one.
pub const A_WHILE: Duration = Duration::from_millis(1500);

pub fn stock_rights() -> Rights {
    Rights::stock(&Sidecar::ALL).with_opt_ins()
}

/// Has the Immediate class `plain`, and the node `n1` in zone `a`.
pub struct Rig<'a> {
    bed: &'a Bed,
    pub driver: RunningDriver,
    pub chandler: Replica,
}

impl Deref for Rig<'_> {
    type Target = Bed;

    fn deref(&self) -> &Bed {
        self.bed
    }
}

impl<'a> Rig<'a> {
    pub fn test(flags: &[&str], body: impl AsyncFnOnce(&mut Rig) -> Result<()>) -> Result<()> {
        Self::test_with(flags, |_| {}, body)
    }

    pub fn test_with(
        flags: &[&str],
        driver: impl FnOnce(&mut DriverConfig),
        body: impl AsyncFnOnce(&mut Rig) -> Result<()>,
    ) -> Result<()> {
        Bed::test(async |bed| body(&mut Rig::start(bed, launch(bed, flags), driver).await?).await)
    }

    pub async fn start(
        bed: &'a Bed,
        chandler: Launch<'_>,
        driver: impl FnOnce(&mut DriverConfig),
    ) -> Result<Self> {
        let driver = bed.driver_with(driver).await?;
        bed.create(bed.class("plain")).await?;
        bed.add_node("n1", "a").await?;
        let chandler = chandler.start().await?;
        chandler.ready().await?;
        Ok(Self { bed, driver, chandler })
    }

    /// Kills Chandler and starts it with other flags.
    pub async fn relaunch(&mut self, flags: &[&str]) -> Result<()> {
        self.chandler.kill();
        self.chandler = launch(self.bed, flags).start().await?;
        self.chandler.ready().await
    }

    pub async fn add_class(&self, name: &str, parameters: Value) -> Result<Value> {
        self.create(self.class(name).with(json!({"parameters": parameters}))).await
    }

    /// Creates a claim and returns its PersistentVolume.
    pub async fn provision(&self, claim: Value) -> Result<Value> {
        self.bound(self.create(claim).await?.name()).await
    }

    /// A 1Gi claim whose node is chosen, as if by the scheduler.
    pub fn claim_on(&self, name: &str, class: &str, node: &str) -> Value {
        self.claim(name, class, "1Gi").with(annotated(SELECTED_NODE, self.name(node)))
    }

    /// Makes a 1Gi volume by hand, with a PersistentVolume that `patch` changes.
    pub async fn add_static(&self, name: &str, patch: Value) -> Result<Value> {
        let volume = self.driver.add_volume(&self.name(name), GIB, self.zone("a")).await?;
        self.create(self.volume(name, &volume.id, "1Gi").with(patch)).await
    }

    /// Attaches a PersistentVolume to `n1`, and returns the VolumeAttachment.
    pub async fn attach(&self, volume: &Value) -> Result<Value> {
        let attachment = self.create(self.attachment(volume.name(), volume.name(), "n1")).await?;
        self.until(ATTACHMENT, attachment.name(), is_attached).await
    }

    pub async fn remove(&self, kind: Kind, name: &str) -> Result<()> {
        self.delete(kind, name).await?;
        self.gone(kind, name).await
    }

    /// What the driver knows about a PersistentVolume.
    pub async fn backend(&self, volume: &Value) -> Result<Volume> {
        self.driver.volume(volume.name()).await?.context("the driver has no such volume")
    }

    /// The calls of one method for the volume of this name.
    pub async fn calls(&self, method: Method, volume: &str) -> Result<Vec<Call>> {
        let mut calls = self.driver.calls_of(method).await?;
        calls.retain(|call| call.volume == volume);
        Ok(calls)
    }

    /// Waits for the `nth` such call, counted from 1, and returns its request.
    pub async fn request(&self, method: Method, volume: &str, nth: usize) -> Result<Value> {
        eventually(&format!("{method:?} number {nth} for {volume}"), async || {
            let mut calls = self.calls(method, volume).await?.into_iter();
            Ok(calls.nth(nth - 1).context("it has not come")?.request)
        })
        .await
    }

    pub async fn count(&self, method: Method) -> Result<usize> {
        Ok(self.driver.calls_of(method).await?.len())
    }

    /// Checks that the driver gets no further call of this method for a while. That proves
    /// something only once Chandler has shown that it has seen whatever might cause a call.
    pub async fn no_more(&self, method: Method, than: usize) -> Result<()> {
        let what = format!("{method:?} was called {than} times");
        stays(A_WHILE, &what, async || Ok(self.count(method).await? == than)).await
    }
}

/// Every version that a claim has had since `start`.
pub async fn history(bed: &Bed, start: &Value) -> Result<Vec<Value>> {
    let path = format!(
        "{}?watch=true&timeoutSeconds=1&resourceVersion={}&fieldSelector=metadata.name={}",
        bed.path(CLAIM),
        start.text("/metadata/resourceVersion"),
        start.name(),
    );
    let version = |line| Ok(serde_json::from_str::<Value>(line)?["object"].take());
    let events = bed.get_text(&path).await?;
    let versions: Vec<_> = events.lines().map(version).collect::<Result<_>>()?;
    ensure!(versions.last().is_some_and(|last| last.uid() == start.uid()), "{events}");
    Ok(versions)
}

pub fn launch<'a>(bed: &'a Bed, flags: &[&str]) -> Launch<'a> {
    bed.chandler().rights(stock_rights()).args(QUICK_RETRIES).args(flags.iter().copied())
}

/// The name that a claim's volume gets.
pub fn volume_name(claim: &Value) -> String {
    format!("pvc-{}", claim.uid())
}

pub fn is_attached(attachment: &Value) -> bool {
    attachment["status"]["attached"] == true
}

pub fn annotated(key: &str, value: impl Into<Value>) -> Value {
    json!({"metadata": {"annotations": {key: value.into()}}})
}

pub fn spec(fields: Value) -> Value {
    json!({"spec": fields})
}

/// The `spec` of a claim that is filled from the object `name`.
pub fn from_source(kind: Kind, name: &str) -> Value {
    let group = kind.api_version.split_once('/').map(|(group, _)| group);
    spec(json!({"dataSource": {"apiGroup": group, "kind": kind.kind, "name": name}}))
}

/// A CSI volume capability for a file system.
pub fn mount(fs_type: &str, flags: &[&str], mode: chandler_csi::AccessMode) -> Value {
    let mount = json!({"fs_type": fs_type, "mount_flags": flags});
    json!({"access_type": {"mount": mount}, "access_mode": {"mode": mode as i32}})
}

/// Asserts that `actual` has each top-level field of `expected`, with exactly that value.
#[track_caller]
pub fn assert_fields(actual: &Value, expected: Value) {
    for (field, value) in expected.as_object().into_iter().flatten() {
        assert_eq!(&actual[field], value, "{field} of {actual}");
    }
}
