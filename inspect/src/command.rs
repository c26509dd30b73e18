//! The client tools' command line, under the binary's own name or as a kubectl plugin.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::{CommandFactory, FromArgMatches, Subcommand};

use crate::reader::Reader;
use crate::subject::{Subject, is_name};
use crate::{completion, ui, why};

const PLUGIN: &str = "kubectl-chandler";
/// kubectl asks the program of this name to complete the plugin's arguments.
const PLUGIN_COMPLETION: &str = "kubectl_complete-chandler";

/// Shows why storage waits. It only reads, under your own kubeconfig and rights.
#[derive(Debug, clap::Parser)]
#[command(name = "chandler", version)]
enum Tool {
    /// Explain what a pod, claim, StatefulSet or snapshot waits for
    #[command(
        after_help = "Examples:\n  chandler why pod/web-0 -n shop\n  chandler why pvc data --watch"
    )]
    Why {
        /// A pod, pvc, statefulset or volumesnapshot
        #[arg(value_name = "KIND/NAME")]
        object: String,
        /// Its name, if the first argument is only the kind
        name: Option<String>,
        /// The form of the output
        #[arg(short, long, value_name = "FORMAT", default_value = "text")]
        output: why::Format,
        /// Print the answer again whenever it changes
        #[arg(short, long)]
        watch: bool,
        #[command(flatten)]
        access: Access,
    },
    /// Open a live page of pools, waiting claims and stuck operations
    Ui {
        /// The port on 127.0.0.1 [default: a free one]
        #[arg(long, default_value_t = 0, hide_default_value = true)]
        port: u16,
        /// Only print the address, as is done whenever the output is no terminal
        #[arg(long)]
        no_browser: bool,
        #[command(flatten)]
        access: Access,
    },
    /// Print a script that completes chandler's commands in a shell
    Completion { shell: clap_complete::Shell },
}

/// The flags that choose the cluster, and what is read there.
#[derive(Debug, clap::Args)]
#[non_exhaustive]
pub struct Access {
    /// The namespace [default: the context's; for ui, all that you may list]
    #[arg(short, long, value_parser = name)]
    pub(crate) namespace: Option<String>,
    /// The kubeconfig [default: KUBECONFIG, else ~/.kube/config, else the pod's account]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context
    #[arg(long)]
    pub context: Option<String>,
    /// Read only this group of Chandler's API; may be repeated [default: all that are served]
    #[arg(long, value_name = "GROUP", value_parser = name)]
    api_group: Vec<String>,
}

/// Gives the client for a set of flags.
pub(crate) type Connect<'a> = &'a dyn Fn(&Access) -> Result<Connection>;

/// A client, and the name by which the user knows its cluster.
#[non_exhaustive]
pub struct Connection {
    client: kube::Client,
    cluster: String,
}

impl Connection {
    /// The page shows `cluster` in its title.
    pub fn new(client: kube::Client, cluster: String) -> Self {
        Self { client, cluster }
    }
}

impl Access {
    pub(crate) fn reader(&self, connection: &Connection) -> Reader {
        Reader { client: connection.client.clone(), named_groups: self.api_group.clone() }
    }

    pub(crate) fn namespace<'a>(&'a self, reader: &'a Reader) -> &'a str {
        self.namespace.as_deref().unwrap_or(reader.client.default_namespace())
    }
}

/// Whether a command line is for [`run`]. The plugin's names never start a sidecar, and the one
/// other command that they reach is `check`.
pub fn is_tool(program: &str, args: &[String]) -> bool {
    let command = args.first().map_or("", String::as_str);
    match file_name(program) {
        PLUGIN => command != "check",
        PLUGIN_COMPLETION => true,
        _ => Tool::has_subcommand(command),
    }
}

/// Runs a tool. `others` are the binary's other commands, for the help and for completions.
/// A bad command line ends the process with status 2.
pub fn run(
    program: &str,
    args: &[String],
    others: Vec<clap::Command>,
    connect: impl Fn(&Access) -> Result<Connection>,
) -> Result<()> {
    let shown = if file_name(program) == PLUGIN { "kubectl chandler" } else { "chandler" };
    let command = Tool::command().subcommands(others).no_binary_name(true).bin_name(shown);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        if file_name(program) == PLUGIN_COMPLETION {
            return print(completion::for_kubectl(command, args, &connect).await.as_bytes());
        }
        let tool = Tool::from_arg_matches(&command.clone().get_matches_from(args))?;
        run_tool(tool, command, &connect).await
    });
    let is_closed_pipe = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    match outcome {
        Err(error) if error.downcast_ref().is_some_and(is_closed_pipe) => Ok(()),
        outcome => outcome,
    }
}

async fn run_tool(tool: Tool, mut command: clap::Command, connect: Connect<'_>) -> Result<()> {
    match tool {
        Tool::Why { mut object, name, output, watch, access } => {
            object.extend(name.map(|name| format!("/{name}")));
            let reader = access.reader(&connect(&access)?);
            let subject = Subject::parse(&object, access.namespace(&reader))?;
            why::run(&reader, &subject, output, watch).await
        }
        Tool::Ui { port, no_browser, access } => {
            let connection = connect(&access)?;
            let reader = access.reader(&connection);
            let settings = ui::Settings {
                port,
                no_browser,
                namespace: access.namespace,
                cluster: connection.cluster,
            };
            ui::run(reader, settings).await
        }
        Tool::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command, "chandler", &mut script);
            print(&script)
        }
    }
}

fn print(text: &[u8]) -> Result<()> {
    Ok(io::stdout().write_all(text)?)
}

fn file_name(program: &str) -> &str {
    Path::new(program).file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

fn name(text: &str) -> Result<String> {
    ensure!(is_name(text), "a name has only lowercase letters, digits, hyphens and dots");
    Ok(text.to_owned())
}
