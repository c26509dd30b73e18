//! Answers kubectl when it completes `kubectl chandler ...`.

use clap::{Arg, Command, FromArgMatches};
use kube::api::ListParams;

use crate::command::{Access, Connect};
use crate::objects::Named;
use crate::subject::{Kind, is_name};

/// The last line tells the shell what else to do. These are Cobra's numbers for that.
const OFFER_FILES: u8 = 0;
const NO_SPACE: u8 = 2;
const NO_FILES: u8 = 4;

/// The last of `args` is the word that is being typed.
pub async fn for_kubectl(command: Command, args: &[String], connect: Connect<'_>) -> String {
    let (typed, before) = args.split_last().map_or(("", args), |(typed, before)| (typed, before));
    let (words, directive) = match before.first().and_then(|name| command.find_subcommand(name)) {
        None => {
            (command.get_subcommands().map(|tool| tool.get_name().to_owned()).collect(), NO_FILES)
        }
        Some(tool) => match before.last().and_then(|word| flag_with_value(tool, word)) {
            Some(flag) if flag.get_id() == "kubeconfig" || flag.get_id() == "filename" => {
                (Vec::new(), OFFER_FILES)
            }
            Some(flag) => (values(flag), NO_FILES),
            None if typed.starts_with('-') => (
                tool.get_arguments()
                    .filter_map(Arg::get_long)
                    .map(|name| format!("--{name}"))
                    .collect(),
                NO_FILES,
            ),
            None if tool.get_name() != "why" => {
                (tool.get_positionals().flat_map(values).collect(), NO_FILES)
            }
            None => match typed.split_once('/') {
                Some((kind, _)) => {
                    (objects(&command, before, kind, connect).await.unwrap_or_default(), NO_FILES)
                }
                None => (Kind::ALL.map(|kind| format!("{kind}/")).into(), NO_FILES | NO_SPACE),
            },
        },
    };
    let mut lines: Vec<String> = words;
    lines.retain(|word| word.starts_with(typed));
    lines.push(format!(":{directive}\n"));
    lines.join("\n")
}

fn flag_with_value<'a>(tool: &'a Command, word: &str) -> Option<&'a Arg> {
    tool.get_opts().find(|flag| {
        flag.get_long().is_some_and(|long| word == format!("--{long}"))
            || flag.get_short().is_some_and(|short| word == format!("-{short}"))
    })
}

fn values(arg: &Arg) -> Vec<String> {
    arg.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect()
}

/// A shell has no place for an error, so any failure gives no names.
async fn objects(
    command: &Command,
    before: &[String],
    kind: &str,
    connect: Connect<'_>,
) -> Option<Vec<String>> {
    let matches = command.clone().ignore_errors(true).try_get_matches_from(before).ok()?;
    let access = Access::from_arg_matches(matches.subcommand()?.1).ok()?;
    let reader = access.reader(&connect(&access).ok()?);
    let path =
        Kind::parse(kind)?.path(Some(access.namespace(&reader)).filter(|name| is_name(name))?);
    let found = reader.list(&path, ListParams::default(), |_: &Named| true).await.ok()?;
    Some(found.iter().map(|object| format!("{kind}/{}", object.metadata.name)).collect())
}
