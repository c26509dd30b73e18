//! Builds a [`State`] from JSON, so that decisions can be tested with no cluster.

use crate::cluster::Resource;
use crate::config::Config;
use crate::driver::Capabilities;
use crate::settings::Settings;

pub const DRIVER: &str = "test.csi.chandler.dev";

/// The default settings for a driver that can do everything, after `change`.
pub fn settings(change: impl FnOnce(&mut Config, &mut Capabilities)) -> Settings {
    let mut config = Config::default();
    let mut capabilities = Capabilities {
        create_delete: true,
        topology: true,
        publish: true,
        clone: true,
        snapshot: true,
        controller_expand: true,
        modify: true,
        capacity: true,
        ..Capabilities::default()
    };
    change(&mut config, &mut capabilities);
    Settings::new(config, DRIVER.into(), capabilities, Some(Resource::ATTRIBUTES_CLASSES), None)
}
