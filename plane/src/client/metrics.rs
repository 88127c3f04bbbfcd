//! The node and its cluster, in Prometheus's text format.

use std::fmt;

use moorline_kernel::api::{
    Health, InstanceInfo, LocalInfo, NodeInfo, NodeVitals, Role, ScheduleInfo, Status, VolumeInfo,
    VolumeState, WorkloadInfo,
};
use moorline_kernel::base::{Error, ErrorCode};
use moorline_kernel::model::Tier;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use super::Plane;

/// Nodes, workloads and instances that have series of their own. All of them count in the totals.
const LISTED: usize = 10_000;

/// The readings of one scrape.
#[derive(Debug, Default)]
struct Page(Vec<Family>);

/// The series that share a name.
#[derive(Debug)]
struct Family {
    name: String,
    help: &'static str,
    samples: Vec<(Vec<(&'static str, String)>, f64)>,
}

type Labels<'a> = Vec<(&'static str, &'a str)>;

impl Plane {
    /// Readings in Prometheus's text format, for an application to serve as `text/plain; version=0.0.4`.
    ///
    /// Any node gives its own. A controller adds the cluster's, while it has a quorum.
    pub async fn metrics(&self) -> Result<String, Error> {
        let local = self.this_node().await?;
        let mut page = Page::default();
        page.local(&local);
        if local.role == Role::Controller {
            // A stale read would report a quorum where there is none.
            let confirmed = Self { stale: false, ..self.impatient() };
            let cluster = match confirmed.cluster_metrics().await {
                Ok(Page(families)) => Some(families),
                Err(error) if matches!(error.code(), ErrorCode::NoQuorum | ErrorCode::Io) => None,
                Err(error) => return Err(error),
            };
            page.one("quorum", "Whether this controller has a quorum.", u8::from(cluster.is_some()));
            page.0.extend(cluster.unwrap_or_default());
        }
        Ok(page.render())
    }

    async fn cluster_metrics(&self) -> Result<Page, Error> {
        let (controllers, nodes, workloads, instances, volumes, schedules, queue) = futures::try_join!(
            self.controllers(),
            self.nodes(),
            self.workloads(),
            self.instances(None),
            self.volumes(),
            self.schedules(),
            self.queue().into_future()
        )?;
        let mut page = Page::default();
        let reachable = controllers.iter().map(|one| (vec![("node", &*one.name)], u8::from(one.reachable)));
        page.family(
            "controller_reachable",
            "Whether the leader has just heard from the controller.",
            reachable,
        );
        page.nodes(&nodes);
        page.workloads(&workloads);
        page.instances(&instances);
        page.volumes(&volumes);
        page.schedules(&schedules);
        let states = [
            ("queued", queue.queued),
            ("running", queue.running),
            ("succeeded", queue.succeeded),
            ("failed", queue.failed),
            ("cancelled", queue.cancelled),
        ];
        page.family(
            "jobs",
            "Jobs that are kept.",
            states.map(|(state, count)| (vec![("state", state)], count as f64)),
        );
        page.one("jobs_finished_total", "Jobs that have ever finished.", queue.finished as f64);
        page.one("jobs_capacity", "Jobs that can be unfinished.", queue.capacity);
        page.one("blob_bytes", "Packages, inputs and outputs on each controller.", queue.blob_bytes as f64);
        Ok(page)
    }
}

/// What a silent node last said would pass for a present reading.
fn fresh_vitals(node: &NodeInfo) -> Option<&NodeVitals> {
    node.vitals.as_ref().filter(|_| node.health != Health::Offline)
}

impl Page {
    fn local(&mut self, local: &LocalInfo) {
        let id = local.id.to_string();
        let role = local.role.to_string();
        let labels = vec![("id", &*id), ("role", &role), ("version", &local.version)];
        self.family("local_info", "The node that answers.", [(labels, 1)]);
        self.one("local_leads", "Whether it is the leader.", u8::from(local.leader == Some(local.id)));
        let connected = local.controllers.iter().filter(|link| link.connected).count();
        self.one(
            "local_controllers_connected",
            "Controllers that it is connected to, or is.",
            connected as f64,
        );
        self.one("local_instances", "Instances that it holds.", local.instances);
        self.one("local_jobs", "Claims on jobs that it holds.", local.jobs);
        self.one(
            "local_disk_failing",
            "Whether its disk is full, refuses writes, or hangs.",
            u8::from(local.disk_failing),
        );
        self.one(
            "local_refused_messages_total",
            "Messages that it has refused.",
            local.refused_messages as f64,
        );
    }

    fn nodes(&mut self, nodes: &[NodeInfo]) {
        // An alert on these must end once the operator has dealt with the node.
        let present =
            || nodes.iter().filter(|node| !matches!(node.status, Status::Revoked | Status::Retired));
        let count =
            |health| present().filter(|node| node.tier > Tier::Discovered && node.health == health).count();
        let healths = [("healthy", Health::Healthy), ("stale", Health::Stale), ("offline", Health::Offline)];
        self.family(
            "nodes",
            "Trusted nodes.",
            healths.map(|(word, health)| (vec![("health", word)], count(health) as f64)),
        );
        let problems = present().filter(|node| node.problem.is_some()).count();
        self.one("nodes_with_problems", "Nodes that need the operator.", problems as f64);

        let nodes = &nodes[..nodes.len().min(LISTED)];
        let words = Vec::from_iter(nodes.iter().map(|node| [node.tier.to_string(), node.status.to_string()]));
        let infos = nodes.iter().zip(&words).map(|(node, [tier, status])| {
            let version = node.vitals.as_ref().map_or("", |vitals| &vitals.version);
            (vec![("node", &*node.name), ("tier", tier), ("status", status), ("version", version)], 1)
        });
        self.family("node_info", "What each node is.", infos);
        let mut each = |name: &str, help, value: &dyn Fn(&NodeInfo) -> Option<f64>| {
            let samples = nodes.iter().filter_map(|node| Some((vec![("node", &*node.name)], value(node)?)));
            self.family(&format!("node_{name}"), help, samples);
        };
        let vital = |read: fn(&NodeVitals) -> f64| move |node: &NodeInfo| fresh_vitals(node).map(read);
        each("healthy", "Whether it is on time.", &|node| Some((node.health == Health::Healthy).into()));
        each("instances", "Instances that it holds.", &|node| Some(node.instances.into()));
        each("jobs", "Claims on jobs that it holds.", &|node| Some(node.jobs.into()));
        each("cpu_cores", "Cores that it offers.", &|node| Some(node.capacity.cpu));
        each("cpu_reserved_cores", "Cores that its work reserves.", &|node| Some(node.reserved.cpu));
        each("memory_bytes", "Memory that it offers.", &|node| Some(node.capacity.memory as f64));
        each("memory_reserved_bytes", "Memory that its work reserves.", &|node| {
            Some(node.reserved.memory as f64)
        });
        each("cpu_used_ratio", "Use of all its cores.", &vital(|v| f64::from(v.cpu_percent) / 100.0));
        each("memory_used_bytes", "Memory in use.", &vital(|v| v.memory_used as f64));
        each("disk_free_bytes", "Room for its state directory.", &vital(|v| v.disk_free as f64));
        each("restarts_total", "Local restarts of its instances.", &vital(|v| v.restarts as f64));
        let extra = nodes.iter().flat_map(|node| {
            let extra = fresh_vitals(node).into_iter().flat_map(|vitals| &vitals.extra);
            extra.map(|(key, value)| (vec![("node", &*node.name), ("key", key)], *value))
        });
        self.family("node_vital", "The application's own numbers.", extra);
    }

    fn schedules(&mut self, schedules: &[ScheduleInfo]) {
        let each = |value: fn(&ScheduleInfo) -> Option<f64>| {
            schedules.iter().filter_map(move |one| Some((vec![("schedule", &*one.name)], value(one)?)))
        };
        self.family(
            "schedule_last_success_timestamp_seconds",
            "When one of its jobs last succeeded, or 0.",
            each(|one| Some(one.last_success_ms.unwrap_or(0) as f64 / 1000.0)),
        );
        self.family(
            "schedule_next_timestamp_seconds",
            "Its next slot, unless it is paused.",
            each(|one| Some(one.next_ms? as f64 / 1000.0)),
        );
        self.family(
            "schedule_skipped_total",
            "Slots that overlapped, and made no job.",
            each(|one| Some(one.skipped as f64)),
        );
    }

    fn workloads(&mut self, workloads: &[WorkloadInfo]) {
        self.one("workloads", "Workloads.", workloads.len() as f64);
        let behind = workloads.iter().filter(|workload| workload.ready < workload.replicas).count();
        self.one("workloads_behind", "Workloads with fewer ready replicas than are wanted.", behind as f64);
        let each = |value: fn(&WorkloadInfo) -> u32| {
            workloads
                .iter()
                .take(LISTED)
                .map(move |workload| (vec![("workload", &*workload.name)], value(workload)))
        };
        self.family("workload_replicas", "Replicas that are wanted.", each(|workload| workload.replicas));
        self.family(
            "workload_ready_replicas",
            "Replicas that are ready, at any revision.",
            each(|workload| workload.ready),
        );
        self.family(
            "workload_updated_replicas",
            "Replicas that are ready at the newest revision.",
            each(|workload| workload.updated),
        );
    }

    fn instances(&mut self, instances: &[InstanceInfo]) {
        let placed =
            instances.iter().filter_map(|one| Some((one, [one.replica.to_string(), one.fence?.to_string()])));
        let placed: Vec<_> = placed.take(LISTED).collect();
        let mut each = |name: &str, help, value: fn(&InstanceInfo) -> Option<f64>| {
            let samples = placed.iter().filter_map(|(one, [replica, fence])| {
                let node = one.node_name.as_deref()?;
                let labels = vec![
                    ("workload", &*one.workload),
                    ("replica", replica),
                    ("fence", fence),
                    ("node", node),
                ];
                Some((labels, value(one)?))
            });
            self.family(&format!("instance_{name}"), help, samples);
        };
        each("cpu_seconds_total", "Processor time of its present run.", |one| one.cpu_seconds);
        each("memory_bytes", "Its memory, without mapped files.", |one| one.memory.map(|bytes| bytes as f64));
        each("restarts_total", "How often its host has restarted it.", |one| Some(one.restarts.into()));
    }

    fn volumes(&mut self, volumes: &[VolumeInfo]) {
        let in_use = || {
            volumes
                .iter()
                .filter(|volume| !matches!(volume.state, VolumeState::Unknown | VolumeState::Deleting))
        };
        let bare = in_use().filter(|volume| volume.last_snapshot_ms.is_none()).count();
        self.one("volumes_without_snapshot", "Volumes with no snapshot on another host.", bare as f64);
        let now_ms = crate::sys::machine::now().wall_ms;
        let ages = in_use().filter_map(|volume| {
            Some((
                vec![("volume", &*volume.name)],
                (now_ms.saturating_sub(volume.last_snapshot_ms?) / 1000) as f64,
            ))
        });
        self.family(
            "volume_snapshot_age_seconds",
            "The age of its newest snapshot on another host.",
            ages.take(LISTED),
        );
    }

    fn one(&mut self, name: &str, help: &'static str, value: impl Into<f64>) {
        self.family(name, help, [(Vec::new(), value)]);
    }

    fn family<'a>(
        &mut self,
        name: &str,
        help: &'static str,
        samples: impl IntoIterator<Item = (Labels<'a>, impl Into<f64>)>,
    ) {
        let owned = |labels: Labels| labels.into_iter().map(|(key, text)| (key, text.to_owned())).collect();
        let samples = samples.into_iter().map(|(labels, value)| (owned(labels), value.into())).collect();
        self.0.push(Family { name: name.to_owned(), help, samples });
    }

    fn render(self) -> String {
        let mut registry = Registry::with_prefix("moorline");
        registry.register_collector(Box::new(self));
        let mut page = String::new();
        text::encode_registry(&mut page, &registry).expect("a string takes every write");
        page
    }
}

impl Collector for Page {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for Family { name, help, samples } in &self.0 {
            let kind = if name.ends_with("_total") { MetricType::Counter } else { MetricType::Gauge };
            let mut family = encoder.encode_descriptor(name, help, None, kind)?;
            for (labels, value) in samples {
                if labels.is_empty() {
                    encode_sample(&mut family, *value)?;
                } else {
                    encode_sample(&mut family.encode_family(labels)?, *value)?;
                }
            }
        }
        Ok(())
    }
}

/// A counter's sample is written as a gauge's is. `encode_counter` follows OpenMetrics, where `_total` is added to
/// the sample alone, but in Prometheus's format the `TYPE` line must have the sample's whole name.
fn encode_sample(encoder: &mut MetricEncoder, value: f64) -> fmt::Result {
    let whole = value as i64;
    if whole as f64 == value { encoder.encode_gauge(&whole) } else { encoder.encode_gauge(&value) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hosts_text_cannot_end_its_label() {
        let mut page = Page::default();
        page.family("x", "X.", [(vec![("version", "a\"} 1\nforged{b=\\")], 1)]);
        assert_eq!(
            page.render().lines().skip(2).collect::<Vec<_>>(),
            [r#"moorline_x{version="a\"} 1\nforged{b=\\"} 1"#]
        );
    }
}
