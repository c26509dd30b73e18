//! The command line of `chandler hub`: those of `chandler`'s flags that need no driver.

use chandler_controller::Part;

use super::draft::Draft;
use super::flag::Flag;
use super::settings::Sharing;
use super::{Environment, Error, ProgramName, Request, Tuning, scan};

const DEFAULT_PORT: u16 = 8443;

pub(super) const FLAGS: [&str; 24] = [
    "kubeconfig",
    "master",
    "event-refresh",
    "version",
    "leader-election",
    "leader-election-namespace",
    "leader-election-lease-duration",
    "leader-election-renew-deadline",
    "leader-election-retry-period",
    "extender-scoring",
    "secure-port",
    "bind-address",
    "advertise-address",
    "api-group",
    "api-service",
    "tls-secret",
    "tls-cert-file",
    "tls-private-key-file",
    "unregister-with-namespace",
    "cluster-wide",
    "http-endpoint",
    "metrics-path",
    "v",
    "logging-format",
];

pub(super) fn takes(flag: &Flag) -> bool {
    FLAGS.contains(&flag.name)
}

/// Like [`super::parse_tuned`], for the arguments that follow `chandler hub`.
pub fn parse_hub(args: &[String], env: &Environment) -> Result<(Request, Option<Tuning>), Error> {
    let scanned = scan::scan(ProgramName::Chandler, args)?;
    if let Some(given) = scanned.flags.iter().find(|it| it.part.is_some() || !takes(it.flag)) {
        let name = given.spelling().trim_start_matches('-').to_owned();
        return Err(Error::Unknown { name, hint: "chandler hub does not take it".to_owned() });
    }
    // The hub's election has the settings of one part.
    let mut draft = Draft::default();
    (draft.parts, draft.api.port) = (Some(vec![Part::Provisioner]), DEFAULT_PORT);
    let (request, mut tuning) = super::read(ProgramName::Chandler, scanned, draft, env)?;
    if matches!(&request, Request::Run(settings) if settings.api.is_none()) {
        return Err(Error::Conflict("chandler hub needs a --secure-port above 0".to_owned()));
    }
    if let Some(tuning) = &mut tuning {
        tuning.sharing = Sharing::Hub;
    }
    Ok((request, tuning))
}
