//! A read-only Kubernetes aggregated API server for rows held in memory.
