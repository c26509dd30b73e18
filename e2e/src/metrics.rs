//! Reads Prometheus's text format.

/// One scrape.
pub struct Metrics {
    /// The text as served.
    pub text: String,
}

impl Metrics {
    /// The values of the series of this name that have all these labels.
    pub fn values(&self, name: &str, labels: &[(&str, &str)]) -> Vec<f64> {
        let samples =
            self.text.lines().filter_map(|line| line.strip_prefix(name)?.rsplit_once(' '));
        samples
            .filter(|(series, _)| series.is_empty() || series.starts_with('{'))
            .filter(|(series, _)| labels.iter().all(|(key, value)| has_label(series, key, value)))
            .filter_map(|(_, value)| value.parse().ok())
            .collect()
    }

    /// The sum of those values.
    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        self.values(name, labels).iter().sum()
    }

    /// Whether there is such a series.
    pub fn has(&self, name: &str, labels: &[(&str, &str)]) -> bool {
        !self.values(name, labels).is_empty()
    }
}

fn has_label(series: &str, key: &str, value: &str) -> bool {
    ['{', ','].iter().any(|before| series.contains(&format!("{before}{key}=\"{value}\"")))
}
