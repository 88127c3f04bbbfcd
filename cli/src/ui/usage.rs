//! Recent use, for the plots. The cluster keeps no history, so this begins when the command does.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use moorline::Health;

use super::reading::Reading;
use super::widgets::Plot;
use crate::output::size;

/// With so much between two samples, they cover eight minutes.
const SPACING: Duration = Duration::from_secs(3);
const SAMPLES: usize = 160;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Gauge {
    HostCpu,
    HostMemory,
    WorkloadCpu,
    WorkloadMemory,
    ReadyReplicas,
    BytesCopied,
    RunningJobs,
    QueuedJobs,
}

#[derive(Clone, Default)]
pub struct Usage {
    /// When the first sample was taken, and the last.
    span: Option<(Instant, Instant)>,
    /// By what is measured and of whom. A sample's time is in seconds since the first.
    series: BTreeMap<(Gauge, String), VecDeque<(u32, f32)>>,
}

impl Gauge {
    fn title(self) -> &'static str {
        match self {
            Self::HostCpu | Self::WorkloadCpu => "CPU",
            Self::HostMemory | Self::WorkloadMemory => "Memory",
            Self::ReadyReplicas => "Ready replicas",
            Self::BytesCopied => "Copied",
            Self::RunningJobs => "Running jobs",
            Self::QueuedJobs => "Queued jobs",
        }
    }

    fn words(self, value: f32) -> String {
        match self {
            Self::HostCpu => format!("{value:.0}%"),
            Self::WorkloadCpu => format!("{value:.2} cores"),
            Self::HostMemory | Self::WorkloadMemory | Self::BytesCopied => size(value as u64),
            Self::ReadyReplicas | Self::RunningJobs | Self::QueuedJobs => format!("{value:.0}"),
        }
    }
}

fn samples(reading: &Reading) -> BTreeMap<(Gauge, &str), f32> {
    let mut samples = BTreeMap::new();
    let mut add = |gauge, name, value: Option<f32>| {
        if let Some(value) = value {
            *samples.entry((gauge, name)).or_default() += value;
        }
    };
    for node in reading.nodes.iter().filter(|node| node.health == Health::Healthy) {
        add(Gauge::HostCpu, &*node.name, node.vitals.as_ref().map(|vitals| vitals.cpu_percent));
        add(Gauge::HostMemory, &node.name, node.vitals.as_ref().map(|vitals| vitals.memory_used as f32));
    }
    for one in &reading.instances {
        add(Gauge::WorkloadCpu, &one.workload, one.cpu.map(|cores| cores as f32));
        add(Gauge::WorkloadMemory, &one.workload, one.memory.map(|bytes| bytes as f32));
    }
    for workload in &reading.workloads {
        add(Gauge::ReadyReplicas, &workload.name, Some(workload.ready as f32));
    }
    for volume in &reading.volumes {
        add(Gauge::BytesCopied, &volume.name, volume.bytes_copied.map(|bytes| bytes as f32));
    }
    add(Gauge::RunningJobs, "", Some(reading.queue.running as f32));
    add(Gauge::QueuedJobs, "", Some(reading.queue.queued as f32));
    samples
}

impl Usage {
    pub fn record(usage: &mut Arc<Self>, reading: &Reading) {
        let now = reading.began;
        if usage.span.is_some_and(|(_, last)| now - last < SPACING) {
            return;
        }
        let usage = Arc::make_mut(usage);
        let first = usage.span.map_or(now, |(first, _)| first);
        usage.span = Some((first, now));
        let seconds = (now - first).as_secs() as u32;
        for ((gauge, name), value) in samples(reading) {
            usage.series.entry((gauge, name.into())).or_default().push_back((seconds, value));
        }
        let oldest = seconds.saturating_sub(SPACING.as_secs() as u32 * SAMPLES as u32);
        usage.series.retain(|_, series| {
            series.retain(|(time, _)| *time >= oldest);
            !series.is_empty()
        });
    }

    /// Nothing, if it has not been measured lately.
    pub fn plot(&self, gauge: Gauge, name: &str) -> Option<Plot> {
        let series = self.series.get(&(gauge, name.into()))?;
        let (first, last) = self.span?;
        let now = (last - first).as_secs() as u32;
        let latest = series.back().filter(|(time, _)| *time == now);
        Some(Plot {
            title: if name.is_empty() {
                gauge.title().into()
            } else {
                format!("{} of {name}", gauge.title())
            },
            latest: latest.map_or("none now".into(), |(_, value)| gauge.words(*value)),
            peak: gauge.words(series.iter().map(|(_, value)| *value).fold(0.0, f32::max)),
            points: series.iter().map(|(time, value)| (now - time, *value)).collect(),
        })
    }
}
