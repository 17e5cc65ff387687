//! An engine's page in Prometheus's text format, as one value for each replica of a metric.

use std::collections::BTreeMap;
use std::sync::Arc;

use prometheus_scraper::borrowed::{Metric, MetricValue};
use prometheus_scraper::{TextFormat, text_parse_family};

use super::figures::is_wanted;
use crate::export::printable;

/// The labels that tell apart the parts of a server that have requests of their own: vLLM's, then SGLang's.
const REPLICA_LABELS: [&str; 2] = ["engine", "dp_rank"];
/// As on the wire.
const LONGEST_MODEL_NAME: usize = 256;
const LONGEST_LINE: usize = 4096;

#[derive(Default)]
pub(super) struct Page {
    /// By name, with `_` for `:`, and then by replica.
    samples: BTreeMap<String, BTreeMap<[String; 2], f64>>,
    model: Option<String>,
}

impl Page {
    /// Only the lines that are wanted are parsed, and one that cannot be is left out.
    pub(super) fn parse(text: &str) -> Self {
        let mut page = Self::default();
        for line in text.lines().map(str::trim).filter(|line| line.len() <= LONGEST_LINE) {
            let name = line.split(['{', ' ', '\t']).next().unwrap_or_default().replace(':', "_");
            if is_wanted(&name)
                && let Ok(family) = text_parse_family(line, TextFormat::Prometheus)
            {
                family.metric.iter().for_each(|sample| page.add(&name, sample));
            }
        }
        page
    }

    fn add(&mut self, name: &str, sample: &Metric<'_>) {
        let label = |name| sample.label.iter().find(|label| label.name == name).map_or("", |label| &label.value);
        let MetricValue::Untyped(value) = sample.value else { return };
        let value = value.as_f64();
        // SGLang gives the total with an empty priority, and then the same requests again by priority.
        if !value.is_finite() || value < 0.0 || !label("priority").is_empty() {
            return;
        }
        if self.model.is_none() && !label("model_name").is_empty() {
            self.model = Some(label("model_name").chars().take(LONGEST_MODEL_NAME).collect());
        }
        // Tensor- and pipeline-parallel ranks each report the same requests.
        let replicas = self.samples.entry(name.to_owned()).or_default();
        let most = replicas.entry(REPLICA_LABELS.map(|name| label(name).to_owned())).or_default();
        *most = most.max(value);
    }

    /// Those of the first of these names that the page has.
    pub(super) fn values(&self, names: &[&str]) -> Vec<f64> {
        let replicas = names.iter().find_map(|&name| self.samples.get(name));
        replicas.into_iter().flat_map(BTreeMap::values).copied().collect()
    }

    pub(super) fn model(&self) -> Option<Arc<str>> {
        self.model.as_deref().map(|name| printable(name).into())
    }
}
