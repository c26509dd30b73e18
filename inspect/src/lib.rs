//! The client tools, `chandler why` and `chandler ui`. They read only the public API.
