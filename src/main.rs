//! The `chandler` binary: picks the command, and turns its outcome into an exit status.

use std::io::{self, Write};
use std::process::ExitCode;
use std::{env, fs, panic};

use anyhow::Result;
use chandler::flags::{self, ClusterSettings, Environment, ProgramName, Request, Settings, Tuning};
use chandler::{check, cluster, logging, run};
use chandler_crds::text::sanitize;
use chandler_inspect::{Access, Connection};
use clap::{CommandFactory, Parser};
use kube::config::Kubeconfig;

/// The kubelet shows this file's text in the pod's status.
const TERMINATION_LOG: &str = "/dev/termination-log";

/// What Go's flag packages exit with.
const USAGE: u8 = 2;

fn main() -> ExitCode {
    let mut args = env::args_os().map(|arg| arg.to_string_lossy().into_owned());
    let path = args.next().unwrap_or_default();
    let program = ProgramName::from_path(&path);
    let args: Vec<String> = args.collect();
    dispatch(program, &path, &args, &Environment::current()).unwrap_or_else(|error| {
        writeln!(io::stderr(), "{program}: {}", record_cause(&error)).ok();
        if error.is::<flags::Error>() { ExitCode::from(USAGE) } else { ExitCode::FAILURE }
    })
}

fn dispatch(
    program: ProgramName,
    path: &str,
    args: &[String],
    env: &Environment,
) -> Result<ExitCode> {
    match (program, args) {
        (ProgramName::Chandler, _) if chandler_inspect::is_tool(path, args) => {
            let check = check::Options::command()
                .name("check")
                .about("Plan or verify a swap of a driver's sidecars");
            chandler_inspect::run(path, args, vec![check], |access| connect(access, env))?;
            Ok(ExitCode::SUCCESS)
        }
        (ProgramName::Chandler, [command]) if command == "crds" => print(&chandler::crds()?),
        (ProgramName::Chandler, [command, ..]) if command == "check" => {
            let outcome = check::run(&check::Options::parse_from(args), env)?;
            print(&outcome.text).map(|code| if outcome.passed { code } else { ExitCode::FAILURE })
        }
        (ProgramName::Chandler, [command, args @ ..]) if command == "hub" => {
            obey(program, flags::parse_hub(args, env)?, flags::hub_help, env)
        }
        _ => {
            obey(program, flags::parse_tuned(program, args, env)?, || flags::help_of(program), env)
        }
    }
}

fn connect(access: &Access, env: &Environment) -> Result<Connection> {
    let settings = ClusterSettings::of_user(access.kubeconfig.clone(), access.context.clone(), env);
    let config = cluster::configure(&settings, env)?;
    let current = |path| Kubeconfig::read_from(path).ok()?.current_context;
    let name = settings.context.or_else(|| settings.kubeconfigs.iter().find_map(current));
    let name = name.or_else(|| config.cluster_url.host().map(str::to_owned));
    Ok(Connection::new(cluster::client(&config)?, name.unwrap_or_default()))
}

fn obey(
    program: ProgramName,
    (request, tuning): (Request, Option<Tuning>),
    help: impl Fn() -> String,
    env: &Environment,
) -> Result<ExitCode> {
    match request {
        Request::Help => print(&help()),
        Request::Version => print(&format!("{program} {}\n", env!("CARGO_PKG_VERSION"))),
        Request::Run(settings) => serve(*settings, tuning, env),
    }
}

fn serve(settings: Settings, tuning: Option<Tuning>, env: &Environment) -> Result<ExitCode> {
    logging::init(settings.log_format, settings.verbosity)?;
    panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
    let Err(error) = run::run_tuned(settings, tuning, env) else { return Ok(ExitCode::SUCCESS) };
    tracing::error!("{}", record_cause(&error));
    Ok(ExitCode::FAILURE)
}

fn print(text: &str) -> Result<ExitCode> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}

/// Returns the cause as one line, and leaves it for the kubelet too when in a pod.
fn record_cause(error: &anyhow::Error) -> String {
    let cause = sanitize(&format!("{error:#}"), 2048);
    if let Ok(mut file) = fs::File::options().write(true).truncate(true).open(TERMINATION_LOG) {
        file.write_all(cause.as_bytes()).ok();
    }
    cause
}
