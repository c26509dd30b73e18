//! What the ledger shows: the native objects, and the rows of the API.

pub mod objects;
pub mod rows;
