//! Writes each event as one line on stderr, with the fields of the spans around it.
//!
//! tracing's own formatters let a newline in a value start a new line, and nest span fields in
//! JSON. Names and messages here come from users and drivers, so each value is sanitized.

use std::fmt::{self, Write as _};
use std::io::{self, Write as _};

use chandler_crds::text::sanitize;
use k8s_openapi::jiff::Timestamp;
use serde_json::Value;
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::{SubscriberInitExt, TryInitError};

use crate::flags::LogFormat;

const LONGEST_VALUE: usize = 4096;

/// Opens the log for this process.
pub fn init(format: LogFormat, verbosity: i32) -> Result<(), TryInitError> {
    let level = match verbosity {
        ..4 => LevelFilter::INFO,
        4..6 => LevelFilter::DEBUG,
        6.. => LevelFilter::TRACE,
    };
    // Other crates stay silent at any level: they repeat errors that we handle, and kube quotes
    // the replies that it cannot parse, which may be Secrets.
    let targets = Targets::new()
        .with_target("chandler", level)
        .with_target("kube_client::client::tls", LevelFilter::WARN);
    tracing_subscriber::registry().with(targets).with(Lines(format)).try_init()
}

struct Lines(LogFormat);

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Lines {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(fields);
        }
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        if let Some(span) = context.span(id)
            && let Some(fields) = span.extensions_mut().get_mut::<Fields>()
        {
            values.record(fields);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut fields = Fields::default();
        for span in context.event_scope(event).into_iter().flat_map(|scope| scope.from_root()) {
            for (name, value) in span.extensions().get::<Fields>().iter().flat_map(|f| &f.values) {
                fields.set(name, value.clone());
            }
        }
        event.record(&mut fields);
        let line = fields.line(self.0, Timestamp::now(), *event.metadata().level());
        // There is nowhere to report a log that cannot be written.
        io::stderr().write_all(line.as_bytes()).ok();
    }
}

#[derive(Default)]
struct Fields {
    message: String,
    values: Vec<(&'static str, Value)>,
}

impl Fields {
    fn set(&mut self, name: &'static str, value: Value) {
        self.values.retain(|(other, _)| *other != name);
        self.values.push((name, value));
    }

    fn set_text(&mut self, name: &'static str, text: &str) {
        match sanitize(text, LONGEST_VALUE) {
            text if name == "message" => self.message = text,
            text => self.set(name, text.into()),
        }
    }

    fn line(&self, format: LogFormat, time: Timestamp, level: Level) -> String {
        let mut line = match format {
            LogFormat::Text => format!("{time:.3} {level:<5} {}", self.message),
            LogFormat::Json => {
                let level = level.as_str().to_ascii_lowercase();
                let message = Value::from(self.message.as_str());
                format!(r#"{{"ts":"{time:.3}","level":"{level}","msg":{message}"#)
            }
        };
        for (name, value) in &self.values {
            let bare = |text: &&str| !text.is_empty() && !text.contains([' ', '"', '=']);
            match (format, value.as_str().filter(bare)) {
                (LogFormat::Json, _) => write!(line, r#","{name}":{value}"#),
                (LogFormat::Text, Some(text)) => write!(line, " {name}={text}"),
                (LogFormat::Text, None) => write!(line, " {name}={value}"),
            }
            .ok();
        }
        line + if format == LogFormat::Json { "}\n" } else { "\n" }
    }
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.set_text(field.name(), &format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.set_text(field.name(), value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.set(field.name(), value.into());
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field.name(), value.into());
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.set(field.name(), value.into());
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn line(format: LogFormat, message: &str, claim: &str) -> String {
        let mut fields = Fields::default();
        fields.set_text("claim", claim);
        fields.set_text("message", message);
        fields.set("attempt", 2.into());
        fields.line(format, Timestamp::UNIX_EPOCH, Level::WARN)
    }

    #[test]
    fn text_quotes_only_the_values_that_need_it() {
        let start = "1970-01-01T00:00:00.000Z WARN  failed";
        let line = |claim| line(LogFormat::Text, "failed", claim);
        assert_eq!(line("web/data"), format!("{start} claim=web/data attempt=2\n"));
        assert_eq!(line("a\nb"), format!("{start} claim=\"a b\" attempt=2\n"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn any_text_makes_one_line_of_flat_json(chars: Vec<char>) {
            let text = String::from_iter(chars);
            let line = line(LogFormat::Json, &text, &text);
            let object: Value = serde_json::from_str(&line).unwrap();
            prop_assert_eq!(line.lines().count(), 1);
            prop_assert_eq!(&object["claim"], &Value::from(sanitize(&text, LONGEST_VALUE)));
            prop_assert_eq!(&object["attempt"], &Value::from(2));
        }
    }
}
