//! The query parameters of get, list and watch, and the rules between them.

use std::collections::HashMap;
use std::str::FromStr;
use std::time::Duration;

use super::ContinueToken;
use crate::status::ApiError;
use crate::store::Version;

const VERSION_MATCH: &str = "resourceVersionMatch";

/// A decoded query string. Of a repeated parameter the first counts, as in kube-apiserver.
pub(crate) struct Query(HashMap<String, String>);

impl Query {
    pub fn parse(query: &str) -> Self {
        let mut parameters = HashMap::new();
        for (name, value) in form_urlencoded::parse(query.as_bytes()).into_owned() {
            parameters.entry(name).or_insert(value);
        }
        Self(parameters)
    }

    /// The parameter, unless it is missing or empty.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Anything but `0` and `false` is true, the empty value included.
    pub fn flag(&self, name: &str) -> Option<bool> {
        self.0.get(name).map(|value| value != "0" && !value.eq_ignore_ascii_case("false"))
    }

    fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>, ApiError> {
        let parse = |text: &str| {
            text.parse().map_err(|_| ApiError::bad_request(format!("invalid {name}: {text:?}")))
        };
        self.text(name).map(parse).transpose()
    }

    /// The `resourceVersion`, where `0` means any.
    pub fn version(&self) -> Result<Option<Version>, ApiError> {
        self.number("resourceVersion")
    }

    pub fn include_object(&self) -> Result<IncludeObject, ApiError> {
        match self.text("includeObject") {
            None | Some("Metadata") => Ok(IncludeObject::Metadata),
            Some("Object") => Ok(IncludeObject::Object),
            Some("None") => Ok(IncludeObject::None),
            Some(other) => {
                Err(ApiError::bad_request(format!("unrecognized includeObject value: {other:?}")))
            }
        }
    }
}

/// What each row of a Table carries beside its cells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IncludeObject {
    None,
    Metadata,
    Object,
}

/// Which state a list shows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Freshness {
    /// The latest, provided that it is no older than this.
    AtLeast(Version),
    Exactly(Version),
    /// That of the list's first page.
    Continue(ContinueToken),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ListOptions {
    pub freshness: Freshness,
    pub limit: Option<usize>,
}

impl ListOptions {
    pub fn parse(query: &Query) -> Result<Self, ApiError> {
        let invalid = |fault| Err(ApiError::invalid_options(VERSION_MATCH, fault));
        if query.flag("sendInitialEvents").is_some() {
            return Err(ApiError::invalid_options("sendInitialEvents", "forbidden for a list"));
        }
        let limit = query.number::<i64>("limit")?.and_then(|limit| limit.try_into().ok());
        let limit = limit.filter(|limit| *limit > 0);
        let freshness = match (query.text("continue"), query.text(VERSION_MATCH), query.version()?)
        {
            (Some(_), Some(_), _) => return invalid("forbidden when continue is provided"),
            (Some(_), None, Some(1..)) => {
                let fault = "specifying resource version is not allowed when using continue";
                return Err(ApiError::bad_request(fault));
            }
            (Some(token), None, _) => Freshness::Continue(
                ContinueToken::decode(token)
                    .ok_or_else(|| ApiError::bad_request("invalid continue token"))?,
            ),
            (_, Some(_), None) => return invalid("forbidden unless resourceVersion is provided"),
            (_, Some("Exact"), Some(0)) => return invalid("Exact is forbidden for version 0"),
            (_, Some("Exact"), Some(version)) => Freshness::Exactly(version),
            (_, None, Some(version @ 1..)) if limit.is_some() => Freshness::Exactly(version),
            (_, None | Some("NotOlderThan"), version) => Freshness::AtLeast(version.unwrap_or(0)),
            (_, Some(_), _) => return invalid("supported values are Exact and NotOlderThan"),
        };
        Ok(Self { freshness, limit })
    }
}

/// What a watch sends first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WatchStart {
    /// `ADDED` for each row, and then, if `marked`, the bookmark that ends the initial events.
    Snapshot { at_least: Version, marked: bool },
    /// The changes after this version.
    After(Version),
    /// The changes from now on.
    Now,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WatchOptions {
    pub start: WatchStart,
    pub bookmarks: bool,
    pub timeout: Option<Duration>,
}

impl WatchOptions {
    pub fn parse(query: &Query) -> Result<Self, ApiError> {
        let invalid = |fault| Err(ApiError::invalid_options(VERSION_MATCH, fault));
        let bookmarks = query.flag("allowWatchBookmarks").unwrap_or(false);
        let version = query.version()?.unwrap_or(0);
        let start = match (query.flag("sendInitialEvents"), query.text(VERSION_MATCH), version) {
            (None, None, 0) => WatchStart::Snapshot { at_least: 0, marked: false },
            (Some(true), Some("NotOlderThan"), at_least) => {
                WatchStart::Snapshot { at_least, marked: bookmarks }
            }
            (Some(false), Some("NotOlderThan"), 0) => WatchStart::Now,
            (None, None, _) | (Some(false), Some("NotOlderThan"), _) => WatchStart::After(version),
            (None, Some(_), _) => return invalid("forbidden for watch without sendInitialEvents"),
            (Some(_), ..) => return invalid("sendInitialEvents requires NotOlderThan"),
        };
        let seconds = query.number::<u64>("timeoutSeconds")?.filter(|seconds| *seconds > 0);
        // The cap keeps the deadline within what a clock can hold.
        let timeout = seconds.map(|seconds| Duration::from_secs(seconds.min(u32::MAX.into())));
        Ok(Self { start, bookmarks, timeout })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn list_parameters_choose_a_state_or_are_refused() {
        let cases = [
            ("", Ok(Freshness::AtLeast(0))),
            ("resourceVersion=0&limit=500", Ok(Freshness::AtLeast(0))),
            ("resourceVersion=7&resourceVersion=8", Ok(Freshness::AtLeast(7))),
            ("resourceVersion=7&limit=5", Ok(Freshness::Exactly(7))),
            ("resourceVersion=7&limit=-1", Ok(Freshness::AtLeast(7))),
            (
                "resourceVersion=7&limit=5&resourceVersionMatch=NotOlderThan",
                Ok(Freshness::AtLeast(7)),
            ),
            ("resourceVersion=7&resourceVersionMatch=Exact", Ok(Freshness::Exactly(7))),
            ("resourceVersion=x", Err(400)),
            ("limit=many", Err(400)),
            ("continue=x", Err(400)),
            ("continue=MS9hL2I&resourceVersion=7", Err(400)),
            ("continue=MS9hL2I&resourceVersion=0&resourceVersionMatch=Exact", Err(422)),
            ("resourceVersionMatch=NotOlderThan", Err(422)),
            ("resourceVersion=0&resourceVersionMatch=Exact", Err(422)),
            ("resourceVersion=7&resourceVersionMatch=Newest", Err(422)),
            ("sendInitialEvents=true", Err(422)),
        ];
        for (query, expected) in cases {
            let parsed = ListOptions::parse(&Query::parse(query));
            assert_eq!(parsed.map(|o| o.freshness).map_err(|e| e.code()), expected, "{query}");
        }
    }

    #[test]
    fn watch_parameters_choose_a_start_or_are_refused() {
        let streamed = "resourceVersionMatch=NotOlderThan&allowWatchBookmarks&sendInitialEvents";
        let cases = [
            ("resourceVersion=0".into(), Ok(WatchStart::Snapshot { at_least: 0, marked: false })),
            ("resourceVersion=7".into(), Ok(WatchStart::After(7))),
            (
                format!("{streamed}=true&resourceVersion=7"),
                Ok(WatchStart::Snapshot { at_least: 7, marked: true }),
            ),
            (format!("{streamed}=false"), Ok(WatchStart::Now)),
            (format!("{streamed}=false&resourceVersion=7"), Ok(WatchStart::After(7))),
            ("sendInitialEvents=true".into(), Err(422)),
            ("resourceVersionMatch=NotOlderThan".into(), Err(422)),
            ("timeoutSeconds=-1".into(), Err(400)),
        ];
        for (query, expected) in cases {
            let parsed = WatchOptions::parse(&Query::parse(&query));
            assert_eq!(parsed.map(|o| o.start).map_err(|e| e.code()), expected, "{query}");
        }
    }
}
