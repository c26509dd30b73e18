//! `chandler why`: prints an object's story.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anstyle::{AnsiColor, Style};
use anyhow::Result;
use k8s_openapi::jiff::Timestamp;

use crate::facts::gather;
use crate::reader::Reader;
use crate::story::{State, Step, Story, tell};
use crate::subject::Subject;

/// A story spans up to ten kinds, some of which a tenant may not watch, so it is read again.
const PAUSE: Duration = Duration::from_secs(2);
/// Added for each object, which keeps a large story to some twenty requests a second.
const PAUSE_PER_OBJECT: Duration = Duration::from_millis(200);
const WIDTH: usize = 80;

const BOLD: Style = Style::new().bold();
const DIM: Style = Style::new().dimmed();

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

pub async fn read_story(reader: &Reader, subject: &Subject) -> Result<Story> {
    Ok(tell(subject, &gather(reader, subject).await?, Timestamp::now()))
}

/// How long to wait before a story is read again.
pub fn pause_after(story: Option<&Story>) -> Duration {
    let objects = story.map_or(0, |story| story.objects.len());
    PAUSE + PAUSE_PER_OBJECT * u32::try_from(objects).unwrap_or_default()
}

pub async fn run(reader: &Reader, subject: &Subject, format: Format, watch: bool) -> Result<()> {
    let first = read_story(reader, subject).await?;
    print(&first, format)?;
    if !watch {
        return Ok(());
    }
    let reader = &reader.knowing(reader.groups().await.unwrap_or_default());
    // The object may go and come back, and so may the cluster.
    let mut last = Ok(first);
    loop {
        tokio::time::sleep(pause_after(last.as_ref().ok())).await;
        let next = read_story(reader, subject).await.map_err(|error| format!("{error:#}"));
        match &next {
            _ if next == last => {}
            Ok(story) => {
                if format == Format::Text {
                    let time = Timestamp::now().strftime("%H:%M:%S UTC");
                    writeln!(anstream::stdout(), "\n{DIM}--- {time} ---{DIM:#}")?;
                }
                print(story, format)?;
            }
            Err(error) => writeln!(io::stderr(), "Still watching, but {error}")?,
        }
        last = next;
    }
}

fn print(story: &Story, format: Format) -> Result<()> {
    // In a pipe each sentence stays on one line, for grep.
    let width = if io::stdout().is_terminal() { WIDTH } else { usize::MAX };
    let text = match format {
        Format::Text => render(story, width, Timestamp::now()),
        Format::Json => serde_json::to_string_pretty(story)? + "\n",
    };
    Ok(anstream::stdout().write_all(text.as_bytes())?)
}

fn render(story: &Story, width: usize, now: Timestamp) -> String {
    let style = colour(story.state).bold();
    let mut text = format!("{style}{}{style:#}\n", story.summary);
    for object in &story.objects {
        text += &format!("\n{BOLD}{}/{}{BOLD:#}", object.kind, object.name);
        if !object.detail.is_empty() {
            text += &format!("  {DIM}{}{DIM:#}", object.detail);
        }
        text.push('\n');
        text.extend(object.steps.iter().map(|step| render_step(step, width, now)));
    }
    text.extend(story.notes.iter().map(|note| format!("\n{}", paragraph("Note: ", note, width))));
    text
}

fn render_step(step: &Step, width: usize, now: Timestamp) -> String {
    let (style, symbol) = (colour(step.state), step.state.symbol());
    let mut text =
        format!("  {style}{symbol}{style:#} {:<9}  {style}{}{style:#}", step.action, step.state);
    text.extend(step.reason.iter().map(|reason| format!(": {BOLD}{reason}{BOLD:#}")));
    let figures = step.figures(now);
    if !figures.is_empty() {
        text += &format!(" {DIM}({figures}){DIM:#}");
    }
    text.push('\n');
    if !step.message.is_empty() {
        text += &paragraph("      ", &step.message, width);
    }
    text.extend(step.advice.iter().map(|advice| paragraph("      Next: ", advice, width)));
    text
}

fn paragraph(lead: &str, text: &str, width: usize) -> String {
    let indent = " ".repeat(lead.len());
    let options = textwrap::Options::new(width).initial_indent(lead).subsequent_indent(&indent);
    // A name stays whole, so that it can be copied.
    let options = options.break_words(false).word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::fill(text, options) + "\n"
}

fn colour(state: State) -> Style {
    match state {
        State::Done => AnsiColor::Green.on_default(),
        State::Unknown | State::Waiting => Style::new(),
        State::Running => AnsiColor::Cyan.on_default(),
        State::Stuck => AnsiColor::Red.on_default(),
    }
}
