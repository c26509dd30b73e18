//! Faults between Chandler and kube-apiserver.
