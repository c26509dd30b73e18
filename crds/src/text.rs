//! Makes text from users and drivers safe for tables, logs and events.

/// Replaces control characters by spaces and cuts the text to at most `max_bytes`.
pub fn sanitize(text: &str, max_bytes: usize) -> String {
    const CUT: &str = "...";
    let printable = text.chars().take(max_bytes + 1).map(|c| if is_control(c) { ' ' } else { c });
    let mut clean: String = printable.collect();
    if clean.len() > max_bytes {
        clean.truncate(clean.floor_char_boundary(max_bytes.saturating_sub(CUT.len())));
        clean.push_str(&CUT[..CUT.len().min(max_bytes)]);
    }
    clean
}

/// Cuts `text` to `width` characters by dropping its middle: generated names differ at the ends.
pub fn clip(text: &str, width: usize) -> String {
    let length = text.chars().count();
    if length <= width {
        return text.to_owned();
    }
    let kept = width.saturating_sub(2);
    let head = text.chars().take(kept - kept / 2);
    let tail = text.chars().skip(length - kept / 2);
    head.chain("..".chars()).chain(tail).collect()
}

/// Control characters proper, line separators, and the marks that reorder a terminal's line.
fn is_control(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn escape_sequences_and_newlines_become_spaces() {
        assert_eq!(sanitize("a\x1b[2Jb\nc\u{202e}", 100), "a [2Jb c ");
    }

    #[test]
    fn a_long_name_keeps_both_ends() {
        assert_eq!(clip("ip-10-0-12-34.ec2.internal", 12), "ip-10..ernal");
        assert_eq!(clip("node-1", 12), "node-1");
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn sanitized_text_is_bounded_and_printable(chars: Vec<char>, max in 0usize..40) {
            let clean = sanitize(&String::from_iter(chars), max);
            prop_assert!(clean.len() <= max);
            prop_assert!(!clean.chars().any(char::is_control));
        }
    }
}
