//! The client tools, `chandler why` and `chandler ui`. They read only the public API, under the
//! user's own rights.
//!
//! ```text
//! command, completion   the command line
//! why, ui/              a story on a terminal, and the live page
//! story/                what the facts mean, as pure functions
//! facts                 what is read about one object
//! reader, objects       requests, and the fields that are read
//! ```

mod command;
mod completion;
mod facts;
mod objects;
mod reader;
mod story;
mod subject;
mod ui;
mod why;

pub use command::{Access, Connection, is_tool, run};
