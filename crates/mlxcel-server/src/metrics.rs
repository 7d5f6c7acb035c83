//! Counters for Prometheus.

use axum::http::StatusCode;
use mlxcel::serving::ExpertCounts;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::models::ModelStats;

pub(crate) struct Metrics {
    requests: Family<[(&'static str, String); 2], Counter>,
    pub prompt_tokens: Counter,
    pub cached_tokens: Counter,
    pub generated_tokens: Counter,
    pub draft_tokens: Counter,
    pub accepted_draft_tokens: Counter,
    pub first_token: Histogram,
}

impl Metrics {
    pub fn new() -> Self {
        Self {
            requests: Family::default(),
            prompt_tokens: Counter::default(),
            cached_tokens: Counter::default(),
            generated_tokens: Counter::default(),
            draft_tokens: Counter::default(),
            accepted_draft_tokens: Counter::default(),
            first_token: Histogram::new(exponential_buckets(0.01, 2.0, 15)),
        }
    }

    pub fn count_request(&self, route: String, status: StatusCode) {
        self.requests.get_or_create(&[("route", route), ("status", status.as_str().into())]).inc();
    }

    /// These counters and the models' gauges, in OpenMetrics' text format.
    pub fn report(&self, stats: &ModelStats) -> String {
        let status = &stats.engines;
        let mut registry = Registry::with_prefix("mlxcel");
        registry.register("requests", "Requests by route and status", self.requests.clone());
        registry.register(
            "prompt_tokens",
            "Prompt tokens of finished requests",
            self.prompt_tokens.clone(),
        );
        registry.register(
            "cached_tokens",
            "Those of them that the prefix cache held",
            self.cached_tokens.clone(),
        );
        registry.register("generated_tokens", "Generated tokens", self.generated_tokens.clone());
        registry.register(
            "draft_tokens",
            "Draft tokens of speculative decoding",
            self.draft_tokens.clone(),
        );
        registry.register(
            "accepted_draft_tokens",
            "Those of them that were right",
            self.accepted_draft_tokens.clone(),
        );
        registry.register(
            "time_to_first_token_seconds",
            "From a request to its first token",
            self.first_token.clone(),
        );
        registry.register(
            "model_loads",
            "Times a model was loaded",
            ConstCounter::new(stats.loads),
        );
        let ExpertCounts { hits, misses } = ExpertCounts::of_process();
        registry.register(
            "expert_hits",
            "Uses of a streamed expert that was in memory",
            ConstCounter::new(hits),
        );
        registry.register(
            "expert_misses",
            "Uses of one that waited for the disk",
            ConstCounter::new(misses),
        );
        for (name, help, value) in [
            ("loaded_models", "Models in memory", stats.loaded_models as u64),
            (
                "requests_awaiting_model",
                "Requests that wait for a load",
                stats.waiting_requests as u64,
            ),
            ("running_sequences", "Sequences in the batch", status.running as u64),
            ("waiting_sequences", "Sequences in the queue", status.waiting as u64),
            ("prefix_cache_bytes", "Memory of the prefix cache", status.prefix_cache_bytes),
            ("memory_bytes", "Memory in use by MLX", stats.memory_bytes),
        ] {
            registry.register(name, help, ConstGauge::new(value as i64));
        }
        let mut text = String::new();
        encode(&mut text, &registry).expect("a string takes any text");
        text
    }
}
