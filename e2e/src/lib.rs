//! A real control plane, a test CSI driver, and the tests that run Chandler between them.

pub mod driver;
