//! Feeds the capacity tracker, and acts on what it says. The tracker itself is in the model.

mod placement;
mod poll;
mod publishing;
#[cfg(test)]
mod tests;
mod tracking;
mod upkeep;

pub use placement::admission::{MAX_CLAIMS, MAX_PODS};
pub use placement::admit::admit;
pub use placement::extender::{ExtenderError, ExtenderRequest, FilterReply, HostScore, rank};
pub use placement::follow::with_trials;
pub use placement::outlook::{lack_of_room, obstacle};
pub use publishing::owner::{OwnerError, find_owner};
pub use tracking::{begin, driver_returned, end, end_promise, entry_closed, entry_opened, observe};
pub use upkeep::run;

use crate::engine::State;

/// Whether anything asks the driver for its capacity.
pub fn is_polled(state: &State) -> bool {
    let settings = &state.settings;
    settings.capabilities.capacity
        && (state.rows.sinks.is_some() || settings.config.capacity.publish.is_some())
}
