//! gRPC bindings for the part of the Container Storage Interface that Chandler uses.
