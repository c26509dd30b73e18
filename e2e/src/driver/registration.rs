//! Tells a kubelet where the driver listens, which is node-driver-registrar's job elsewhere.

use tonic::{Request, Response, Status, service::Routes};

use self::proto::{
    InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse,
    registration_server::{self, RegistrationServer},
};
use super::{Config, Registration};

mod proto {
    tonic::include_proto!("pluginregistration");
}

pub(super) fn routes(config: &Config, registration: &Registration) -> Routes {
    Routes::new(RegistrationServer::new(PluginInfo {
        r#type: "CSIPlugin".to_owned(),
        name: config.name.clone(),
        endpoint: registration.csi_socket.clone(),
        supported_versions: vec!["1.0.0".to_owned()],
    }))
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
