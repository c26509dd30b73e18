//! The `fieldSelector` syntax.

pub(crate) const NAME: &str = "metadata.name";
pub(crate) const NAMESPACE: &str = "metadata.namespace";

/// One term. An unset field counts as the empty string.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Requirement {
    pub path: String,
    pub value: String,
    /// True for `=` and `==`, false for `!=`.
    pub equal: bool,
}

pub(crate) fn parse(selector: &str) -> Result<Vec<Requirement>, String> {
    let mut escaped = false;
    let terms = selector.split(move |c| {
        let separates = c == ',' && !escaped;
        escaped = c == '\\' && !escaped;
        separates
    });
    terms.filter(|term| !term.is_empty()).map(parse_term).collect()
}

fn parse_term(term: &str) -> Result<Requirement, String> {
    let (left, right) = term.split_once('=').ok_or_else(|| format!("{term:?} has no operator"))?;
    let (path, value, equal) = match left.strip_suffix('!') {
        Some(path) => (path, right, false),
        None => (left, right.strip_prefix('=').unwrap_or(right), true),
    };
    Ok(Requirement { path: path.to_owned(), value: unescape(value)?, equal })
}

fn unescape(text: &str) -> Result<String, String> {
    let mut value = String::with_capacity(text.len());
    let mut chars = text.chars();
    while let Some(c) = chars.next() {
        value.push(match c {
            '\\' => chars
                .next()
                .filter(|c| matches!(c, '\\' | ',' | '='))
                .ok_or_else(|| format!("{text:?} has an invalid escape"))?,
            '=' => return Err(format!("{text:?} has an unescaped =")),
            plain => plain,
        });
    }
    Ok(value)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn print(Requirement { path, value, equal }: &Requirement, doubled: bool) -> String {
        let value = value.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
        let operator = [["!=", "!="], ["=", "=="]][usize::from(*equal)][usize::from(doubled)];
        format!("{path}{operator}{value}")
    }

    #[test]
    fn malformed_terms_are_refused() {
        for selector in ["a", "a=b=c", "a===b", r"a=\b", "a=b\\", "a in (b)"] {
            assert!(parse(selector).is_err(), "{selector}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]
        #[test]
        fn any_value_survives_escaping(
            terms in prop::collection::vec(("[a-z.]{1,6}", r"[a ,=!\\é]{0,6}", any::<bool>()), 0..4),
            doubled: bool,
        ) {
            let terms: Vec<_> =
                terms.into_iter().map(|(path, value, equal)| Requirement { path, value, equal }).collect();
            let text: String = terms.iter().map(|term| print(term, doubled) + ",").collect();
            prop_assert_eq!(parse(&text), Ok(terms));
        }

        #[test]
        fn whatever_parses_prints_back_to_the_same_terms(text in r"[a,=!\\é]{0,10}") {
            if let Ok(terms) = parse(&text) {
                let printed: Vec<_> = terms.iter().map(|term| print(term, false)).collect();
                prop_assert_eq!(parse(&printed.join(",")), Ok(terms));
            }
        }
    }
}
