//! Histories with lasting faults and restores, in which Chandler must do no worse than Go.
