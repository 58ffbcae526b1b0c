//! Gathers samples into metric families, for the `prometheus` crate to write.

use std::collections::BTreeMap;

use prometheus::proto::{self, LabelPair, Metric, MetricFamily, MetricType};
use prometheus::{Encoder, TextEncoder};
use rdmatrace_common::catalogue::Class;

use crate::model::{Counter, Known, Values};

/// Names and values. An empty value is the same as none to Prometheus.
pub type Labels = Vec<(&'static str, String)>;

/// `labels`, and one more.
pub fn with(labels: &Labels, name: &'static str, value: impl ToString) -> Labels {
    labels.iter().cloned().chain([(name, value.to_string())]).collect()
}

/// The families of one scrape. A value that is unknown has no sample.
#[derive(Default)]
pub struct Families(BTreeMap<String, MetricFamily>);

impl Families {
    fn add(&mut self, name: &str, help: &str, kind: MetricType, labels: &Labels, mut metric: Metric) {
        let pair = |(name, value): &(&str, String)| {
            let mut pair = LabelPair::default();
            pair.set_name((*name).to_owned());
            pair.set_value(value.clone());
            pair
        };
        metric.set_label(labels.iter().map(pair).collect());
        let family = self.0.entry(format!("rdmatrace_{name}")).or_insert_with_key(|name| {
            let mut family = MetricFamily::default();
            family.set_name(name.clone());
            family.set_help(help.to_owned());
            family.set_field_type(kind);
            family
        });
        family.mut_metric().push(metric);
    }

    /// Adds a sample of `name`_total.
    pub fn counter(&mut self, name: &str, help: &str, labels: &Labels, value: Option<f64>) {
        let Some(value) = value else { return };
        let (mut counter, mut metric) = (proto::Counter::default(), Metric::default());
        counter.set_value(value);
        metric.set_counter(counter);
        self.add(&format!("{name}_total"), help, MetricType::COUNTER, labels, metric);
    }

    /// Adds a sample of `name`.
    pub fn gauge(&mut self, name: &str, help: &str, labels: &Labels, value: Option<f64>) {
        let Some(value) = value else { return };
        let mut gauge = proto::Gauge::default();
        gauge.set_value(value);
        self.add(name, help, MetricType::GAUGE, labels, Metric::from_gauge(gauge));
    }

    /// Adds a histogram, whose `buckets` are upper bounds with the counts up to them.
    pub fn histogram(
        &mut self,
        name: &str,
        help: &str,
        labels: &Labels,
        buckets: &[(f64, u64)],
        all: (u64, f64),
    ) {
        let bucket = |&(bound, count): &(f64, u64)| {
            let mut bucket = proto::Bucket::default();
            bucket.set_upper_bound(bound);
            bucket.set_cumulative_count(count);
            bucket
        };
        let (mut histogram, mut metric) = (proto::Histogram::default(), Metric::default());
        histogram.set_bucket(buckets.iter().map(bucket).collect());
        histogram.set_sample_count(all.0);
        histogram.set_sample_sum(all.1);
        metric.set_histogram(histogram);
        self.add(name, help, MetricType::HISTOGRAM, labels, metric);
    }

    /// Adds each counter of the catalogue, its name after `prefix`.
    pub fn values<C: Counter, const N: usize>(
        &mut self,
        prefix: &str,
        labels: &Labels,
        values: &Values<C, N>,
    ) {
        for (counter, known) in values.iter() {
            let row = counter.definition();
            self.known(row.class, &format!("{prefix}_{}", row.name), row.help, labels, known);
        }
    }

    /// Adds a value under `name` if it is exact, and else under a name that says how well it is known.
    pub fn known(&mut self, class: Class, name: &str, help: &str, labels: &Labels, known: Known) {
        let add = if class == Class::Counter { Self::counter } else { Self::gauge };
        add(
            self,
            &format!("{name}{}", known.certainty.suffix()),
            help,
            labels,
            known.best().map(|value| value as f64),
        );
    }

    /// The text format, version 0.0.4.
    pub fn encode(self) -> prometheus::Result<Vec<u8>> {
        let mut text = Vec::new();
        TextEncoder::new().encode(&self.0.into_values().collect::<Vec<_>>(), &mut text)?;
        Ok(text)
    }
}
