//! Logs an error that keeps repeating only once.

use std::error::Error;

use parking_lot::Mutex;

/// Remembers the last error of a task that retries, and logs an error only if it differs.
#[derive(Debug, Default)]
pub(crate) struct ErrorReporter(Mutex<Option<String>>);

impl ErrorReporter {
    pub fn report(&self, fault: &str) {
        let mut last = self.0.lock();
        if last.as_deref() != Some(fault) {
            tracing::warn!("API server: {}", chandler_crds::text::sanitize(fault, 1024));
            *last = Some(fault.to_owned());
        }
    }

    pub fn clear(&self) {
        *self.0.lock() = None;
    }

    pub fn current(&self) -> Option<String> {
        self.0.lock().clone()
    }
}

/// One line about a failed request to kube-apiserver, which names the right if that is missing.
pub(crate) fn describe(verb: &str, resource: &str, error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) if status.is_forbidden() => {
            format!("missing right: cannot {verb} {resource}")
        }
        kube::Error::Api(status) => format!("cannot {verb} {resource}: {}", status.message),
        other => format!("waiting for kube-apiserver to {verb} {resource}: {}", root_cause(other)),
    }
}

fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    error.source().map_or(error, root_cause)
}
