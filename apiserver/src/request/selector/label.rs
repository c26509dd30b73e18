//! The `labelSelector` syntax.

/// One term.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Requirement {
    pub key: String,
    pub operator: Operator,
}

/// What a term asks of a label. `=` and `!=` are sets of one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Operator {
    In(Vec<String>),
    NotIn(Vec<String>),
    Exists,
    DoesNotExist,
    GreaterThan(i64),
    LessThan(i64),
}

impl Operator {
    pub fn passes(&self, value: Option<&str>) -> bool {
        let among = |values: &[String]| values.iter().any(|v| Some(v.as_str()) == value);
        let number = || value?.parse::<i64>().ok();
        match self {
            Self::In(values) => among(values),
            Self::NotIn(values) => !among(values),
            Self::Exists => value.is_some(),
            Self::DoesNotExist => value.is_none(),
            Self::GreaterThan(bound) => number().is_some_and(|n| n > *bound),
            Self::LessThan(bound) => number().is_some_and(|n| n < *bound),
        }
    }
}

pub(crate) fn parse(selector: &str) -> Result<Vec<Requirement>, String> {
    let mut parser = Parser(selector.trim_ascii_start());
    if parser.0.is_empty() {
        return Ok(Vec::new());
    }
    let terms = parser.separated(Parser::requirement)?;
    if parser.0.is_empty() { Ok(terms) } else { Err(parser.expected("a comma")) }
}

/// The text that is left, never with a leading blank.
struct Parser<'a>(&'a str);

impl<'a> Parser<'a> {
    fn requirement(&mut self) -> Result<Requirement, String> {
        let negated = self.eat("!");
        let key = self.word();
        if !is_key(key) {
            return Err(format!("{key:?} is not a valid label key"));
        }
        let operator = if negated { Operator::DoesNotExist } else { self.operator()? };
        Ok(Requirement { key: key.to_owned(), operator })
    }

    fn operator(&mut self) -> Result<Operator, String> {
        Ok(if self.0.is_empty() || self.0.starts_with(',') {
            Operator::Exists
        } else if self.eat("==") || self.eat("=") {
            Operator::In(vec![self.value()?])
        } else if self.eat("!=") {
            Operator::NotIn(vec![self.value()?])
        } else if self.eat(">") {
            Operator::GreaterThan(self.number()?)
        } else if self.eat("<") {
            Operator::LessThan(self.number()?)
        } else if self.eat("in") {
            Operator::In(self.set()?)
        } else if self.eat("notin") {
            Operator::NotIn(self.set()?)
        } else {
            return Err(self.expected("one of =, ==, !=, in, notin, > and <"));
        })
    }

    fn set(&mut self) -> Result<Vec<String>, String> {
        self.require("(")?;
        let values = self.separated(Self::value)?;
        self.require(")")?;
        Ok(values)
    }

    fn separated<T>(&mut self, item: fn(&mut Self) -> Result<T, String>) -> Result<Vec<T>, String> {
        let mut items = vec![item(self)?];
        while self.eat(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn number(&mut self) -> Result<i64, String> {
        let value = self.value()?;
        value.parse().map_err(|_| format!("{value:?} is not an integer"))
    }

    fn value(&mut self) -> Result<String, String> {
        match self.word() {
            value if value.is_empty() || is_name(value) => Ok(value.to_owned()),
            value => Err(format!("{value:?} is not a valid label value")),
        }
    }

    fn word(&mut self) -> &'a str {
        let end = self.0.find(|c: char| c.is_ascii_whitespace() || "=!(),<>".contains(c));
        let (word, rest) = self.0.split_at(end.unwrap_or(self.0.len()));
        self.0 = rest.trim_ascii_start();
        word
    }

    fn eat(&mut self, token: &str) -> bool {
        self.0.strip_prefix(token).map(|rest| self.0 = rest.trim_ascii_start()).is_some()
    }

    fn require(&mut self, token: &str) -> Result<(), String> {
        if self.eat(token) { Ok(()) } else { Err(self.expected(token)) }
    }

    fn expected(&self, what: &str) -> String {
        format!("found {:?}, expected {what}", self.0)
    }
}

fn is_key(key: &str) -> bool {
    match key.split_once('/') {
        Some((prefix, name)) => is_subdomain(prefix) && is_name(name),
        None => is_name(key),
    }
}

/// Whether `text` is a lower-case DNS name, as label prefixes and API groups must be.
pub(crate) fn is_subdomain(text: &str) -> bool {
    text.len() <= 253
        && !text.contains(|c: char| c.is_ascii_uppercase())
        && text.split('.').all(|label| is_alphanumeric_around(label, "-"))
}

fn is_name(text: &str) -> bool {
    text.len() <= 63 && is_alphanumeric_around(text, "-_.")
}

fn is_alphanumeric_around(text: &str, inner: &str) -> bool {
    let alphanumeric = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(alphanumeric)
        && text.ends_with(alphanumeric)
        && text.chars().all(|c| alphanumeric(c) || inner.contains(c))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn print(terms: &[Requirement], gap: &str) -> String {
        let set = |values: &[String]| values.join(&format!("{gap},{gap}"));
        let terms = terms.iter().map(|Requirement { key, operator }| match operator {
            Operator::In(values) if values.len() == 1 => format!("{key}{gap}={gap}{}", values[0]),
            Operator::NotIn(values) if values.len() == 1 => format!("{key}{gap}!={}", values[0]),
            Operator::In(values) => format!("{key} in{gap}({})", set(values)),
            Operator::NotIn(values) => format!("{key} notin{gap}({})", set(values)),
            Operator::Exists => format!("{gap}{key}{gap}"),
            Operator::DoesNotExist => format!("!{gap}{key}"),
            Operator::GreaterThan(bound) => format!("{key}>{gap}{bound}"),
            Operator::LessThan(bound) => format!("{key}{gap}<{bound}"),
        });
        terms.collect::<Vec<_>>().join(",")
    }

    fn requirement() -> impl Strategy<Value = Requirement> {
        let values = || prop::collection::vec("|in|[a-zA-Z0-9]([-_.][a-z0-9])?", 1..4);
        let operator = prop_oneof![
            values().prop_map(Operator::In),
            values().prop_map(Operator::NotIn),
            Just(Operator::Exists),
            Just(Operator::DoesNotExist),
            (0..i64::MAX).prop_map(Operator::GreaterThan),
            (0..i64::MAX).prop_map(Operator::LessThan),
        ];
        (r"notin|([a-z]\.io/)?[a-zA-Z]{1,3}", operator)
            .prop_map(|(key, operator)| Requirement { key, operator })
    }

    #[test]
    fn malformed_selectors_are_refused() {
        let long = format!("a={}", "b".repeat(64));
        let cases = [
            "a,",
            ",a",
            "a b",
            "!a=b",
            "a=b=c",
            "a in b",
            "a in (b",
            "a in (b c)",
            "a>x",
            "a>-1",
            "A.io/a",
            "a/b/c",
            "-a",
            "a=é",
            "a inx (b)",
            &long,
        ];
        for selector in cases {
            assert!(parse(selector).is_err(), "{selector}");
        }
    }

    #[test]
    fn only_negative_terms_match_a_missing_label() {
        let cases = [
            ("a", [false, true, true]),
            ("!a", [true, false, false]),
            ("a==2", [false, true, false]),
            ("a=", [false, false, true]),
            ("a!=2", [true, false, true]),
            ("a notin (2,)", [true, false, false]),
            ("a>1", [false, true, false]),
            ("a<2", [false, false, false]),
        ];
        for (selector, expected) in cases {
            let operator = parse(selector).unwrap().remove(0).operator;
            assert_eq!(
                [None, Some("2"), Some("")].map(|v| operator.passes(v)),
                expected,
                "{selector}"
            );
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]
        #[test]
        fn a_printed_selector_parses_back(
            terms in prop::collection::vec(requirement(), 0..4), gap in "[ \t]{0,2}",
        ) {
            prop_assert_eq!(parse(&print(&terms, &gap)), Ok(terms));
        }

        #[test]
        fn whatever_parses_prints_back_to_the_same_terms(text in "(a|1| in|[=!(),<> é/]){0,8}") {
            if let Ok(terms) = parse(&text) {
                prop_assert_eq!(parse(&print(&terms, "")), Ok(terms));
            }
        }
    }
}
