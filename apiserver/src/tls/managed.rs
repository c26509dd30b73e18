//! Keeps our own certificate in a Secret, and its CA in the APIService.
//!
//! Every replica runs the same loop, with no leader. Each write carries the resource version that
//! was read, so of two racing replicas one wins and the other takes up its result.

use std::time::Duration;

use chandler_crds::VERSION;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::kube_aggregator::pkg::apis::apiregistration::v1::APIService;
use kube::Api;
use kube::api::{Patch, PatchParams, PostParams};
use rustls::pki_types::UnixTime;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::Keyring;
use super::authority::{BUNDLE, SecretData};
use crate::error_reporter::{ErrorReporter, describe};

/// The Secret and the APIService are polled, so that no right to list or watch Secrets is needed.
const PERIOD: Duration = Duration::from_secs(15);
const RETRY: Duration = Duration::from_secs(2);
const PASS_TIME: Duration = Duration::from_secs(30);

/// Where a self-managed certificate is kept, and what it is for.
#[derive(Clone, Debug)]
pub struct ManagedCertificate {
    /// The namespace of the Secret and the Service.
    pub namespace: String,
    /// The Secret that the replicas share. It is filled if it is empty, and created if missing.
    pub secret: String,
    /// The Service that the APIService names.
    pub service: String,
}

/// Why one pass of the loop failed.
enum PassError {
    /// Another replica wrote first.
    Raced,
    Fault(String),
}

impl PassError {
    fn of(verb: &str, resource: &str, error: &kube::Error) -> Self {
        match error {
            kube::Error::Api(status) if status.code == 409 => Self::Raced,
            _ => Self::Fault(describe(verb, resource, error)),
        }
    }
}

pub(crate) struct Manager {
    settings: ManagedCertificate,
    secrets: Api<Secret>,
    api_services: Api<APIService>,
    api_service: String,
}

impl Manager {
    pub fn new(settings: ManagedCertificate, group: &str, client: kube::Client) -> Self {
        Self {
            secrets: Api::namespaced(client.clone(), &settings.namespace),
            api_services: Api::all(client),
            api_service: format!("{VERSION}.{group}"),
            settings,
        }
    }

    /// Runs for ever. After an error, the current certificate stays in use.
    pub async fn run(self, keyring: &Keyring) {
        let errors = ErrorReporter::default();
        loop {
            let outcome = timeout(PASS_TIME, self.pass(keyring)).await;
            let silent = || PassError::Fault("kube-apiserver does not answer".to_owned());
            let pause = match outcome.unwrap_or_else(|_| Err(silent())) {
                Ok(()) => {
                    errors.clear();
                    PERIOD
                }
                Err(PassError::Raced) => Duration::from_millis(fastrand::u64(50..250)),
                Err(PassError::Fault(fault)) => {
                    errors.report(&fault);
                    RETRY
                }
            };
            sleep(pause).await;
        }
    }

    async fn pass(&self, keyring: &Keyring) -> Result<(), PassError> {
        // Read the APIService before the Secret, so that we never overwrite a `caBundle` that came
        // from a newer Secret than the one that we read.
        let registration = self.registration().await;
        let published = registration.as_ref().map_or(&[][..], published_bundle);
        let data = self.renew(published).await?;
        let outcome = match registration {
            Ok(registration) => self.publish(&registration, data.get(BUNDLE)).await,
            Err(setback) => Err(setback),
        };
        keyring.install(data.identity().map_err(PassError::Fault)?);
        outcome
    }

    /// The APIService, if it points at our Service.
    async fn registration(&self) -> Result<APIService, PassError> {
        let resource = format!("apiservices {}", self.api_service);
        let found = self.api_services.get_opt(&self.api_service).await;
        let found = found.map_err(|error| PassError::of("get", &resource, &error))?;
        let found = found.ok_or_else(|| PassError::Fault(format!("waiting for {resource}")))?;
        let ManagedCertificate { namespace, service, .. } = &self.settings;
        let target = found.spec.as_ref().and_then(|spec| spec.service.as_ref());
        let target = target.map(|target| (target.namespace.as_ref(), target.name.as_ref()));
        if target != Some((Some(namespace), Some(service))) {
            return Err(PassError::Fault(format!(
                "{resource} does not point at the Service {namespace}/{service}, so its caBundle \
                 is left alone; a second driver needs --report, or an API group of its own"
            )));
        }
        Ok(found)
    }

    /// The Secret's contents, once they are up to date and stored.
    async fn renew(&self, published: &[u8]) -> Result<SecretData, PassError> {
        let ManagedCertificate { namespace, secret: name, service } = &self.settings;
        let resource = format!("secrets {namespace}/{name}");
        let found =
            self.secrets.get_opt(name).await.map_err(|e| PassError::of("get", &resource, &e))?;
        let exists = found.is_some();
        let mut secret = found.unwrap_or_default();
        let stored = SecretData(secret.data.take().unwrap_or_default());
        if stored.is_foreign() {
            return Err(PassError::Fault(format!(
                "{resource} holds a certificate that is not ours; mount it and pass its files, \
                 or name another Secret"
            )));
        }
        let mut data = stored.clone();
        data.renew(&format!("{service}.{namespace}.svc"), published, UnixTime::now().as_secs())
            .map_err(|error| PassError::Fault(format!("cannot issue a certificate: {error}")))?;
        if data != stored {
            secret.metadata.name = Some(name.clone());
            secret.data = Some(data.0.clone());
            let (verb, written) = if exists {
                ("update", self.secrets.replace(name, &PostParams::default(), &secret).await)
            } else {
                ("create", self.secrets.create(&PostParams::default(), &secret).await)
            };
            written.map_err(|error| PassError::of(verb, &resource, &error))?;
            tracing::info!("API server: stored new certificates in {resource}");
        }
        Ok(data)
    }

    async fn publish(&self, registration: &APIService, bundle: &[u8]) -> Result<(), PassError> {
        if published_bundle(registration) == bundle {
            return Ok(());
        }
        let patch = Patch::Merge(json!({
            "metadata": {"resourceVersion": registration.metadata.resource_version},
            "spec": {"caBundle": ByteString(bundle.to_vec()), "insecureSkipTLSVerify": null},
        }));
        let resource = format!("apiservices {}", self.api_service);
        let patched =
            self.api_services.patch(&self.api_service, &PatchParams::default(), &patch).await;
        patched.map_err(|error| PassError::of("patch", &resource, &error))?;
        tracing::info!("API server: set the caBundle of {resource}");
        Ok(())
    }
}

fn published_bundle(registration: &APIService) -> &[u8] {
    let bundle = registration.spec.as_ref().and_then(|spec| spec.ca_bundle.as_ref());
    bundle.map_or(&[], |bundle| &bundle.0)
}
