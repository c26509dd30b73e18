//! Tells a kubelet where the driver listens, which is node-driver-registrar's job elsewhere.

use std::path::PathBuf;

use tonic::{Request, Response, Status, service::Routes};

use self::proto::{
    InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse,
    registration_server::{self, RegistrationServer},
};
use super::Registration;

mod proto {
    tonic::include_proto!("pluginregistration");
}

impl Registration {
    /// The kubelet sends this path, percent-encoded, as the HTTP/2 authority. hyper refuses a `%`
    /// in a host name, but not in the user name that an `@` turns the folders into.
    pub(super) fn socket(&self, driver: &str) -> PathBuf {
        self.dir.join(format!("{driver}@registration.sock"))
    }

    pub(super) fn routes(&self, driver: &str) -> Routes {
        Routes::new(RegistrationServer::new(PluginInfo {
            r#type: "CSIPlugin".to_owned(),
            name: driver.to_owned(),
            endpoint: self.csi_socket.clone(),
            supported_versions: vec!["1.0.0".to_owned()],
        }))
    }
}

#[tonic::async_trait]
impl registration_server::Registration for PluginInfo {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<Self>, Status> {
        Ok(Response::new(self.clone()))
    }

    async fn notify_registration_status(
        &self,
        request: Request<RegistrationStatus>,
    ) -> Result<Response<RegistrationStatusResponse>, Status> {
        match request.get_ref() {
            RegistrationStatus { plugin_registered: true, .. } => eprintln!("registered"),
            RegistrationStatus { error, .. } => {
                eprintln!("the kubelet refused the driver: {error}")
            }
        }
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}
